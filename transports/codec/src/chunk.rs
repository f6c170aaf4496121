//! A chunk: as much of a block as is coded at once, so that its planes stay in the L1 cache.

use crate::cursor::{Reader, TooLong, Writer};
use crate::layout::{Layout, MAX_WIDTH, MIN_WIDTH, ZeroMap};
use crate::prefetch::Prefetcher;
use crate::simd::{LANES, Row, Simd};
use crate::{Malformed, plane, probe};

pub const CHUNK: usize = 16 << 10;

/// The most bytes that a plane can have.
pub const MAX_PLANE: usize = CHUNK / MIN_WIDTH;

const _: () = assert!(MAX_PLANE / LANES <= ZeroMap::BITS as usize);

/// What tiers work with.
#[repr(C)]
pub struct Workspace {
    /// Room for the input of one tier, and for the bytes that escape from it.
    pub escapes: [[u8; MAX_PLANE]; 2],
    pub prefetcher: Prefetcher,
}

#[repr(C, align(64))]
pub struct Scratch {
    planes: [Row; CHUNK / LANES],
    workspace: Workspace,
}

impl Scratch {
    #[inline(always)]
    pub fn new() -> Self {
        Self {
            planes: [[0; LANES]; CHUNK / LANES],
            workspace: Workspace { escapes: [[0; MAX_PLANE]; 2], prefetcher: Prefetcher::IDLE },
        }
    }

    /// Has a chunk from the start of `memory` fetched while the next planes are coded.
    pub fn look_ahead(&mut self, memory: &[u8]) {
        self.workspace.prefetcher = Prefetcher::new(&memory[..memory.len().min(CHUNK)]);
    }
}

/// Carries what was learnt from one chunk to the next, which is usually of the same tensor.
#[derive(Default)]
pub struct Encoder {
    layout: Option<Layout>,
    planes: [plane::Encoder; MAX_WIDTH],
}

impl Encoder {
    #[inline(always)]
    pub fn encode(
        &mut self,
        simd: impl Simd,
        chunk: &[u8],
        scratch: &mut Scratch,
        writer: &mut Writer,
    ) -> Result<(), TooLong> {
        let layout = probe::layout(simd, chunk);
        if self.layout.replace(layout).is_some_and(|previous| previous != layout) {
            self.planes = Default::default();
        }
        let zeros = layout.split(simd, chunk, &mut scratch.planes);
        let map_len = (ZeroMap::BITS - zeros.leading_zeros()).div_ceil(8) as usize;
        writer.put(&[layout.to_byte(), map_len as u8])?;
        writer.put(&zeros.to_le_bytes()[..map_len])?;

        let groups = layout.groups(chunk.len());
        let kept = groups - zeros.count_ones() as usize;
        if kept > 0 {
            let planes = scratch.planes.chunks(scratch.planes.len() / layout.width);
            for (encoder, plane) in self.planes.iter_mut().zip(planes) {
                encoder.encode(simd, &plane[..kept], &mut scratch.workspace, writer)?;
            }
        }
        writer.put(&chunk[groups * layout.width * LANES..])
    }
}

#[inline(always)]
pub fn decode(
    simd: impl Simd,
    reader: &mut Reader,
    scratch: &mut Scratch,
    chunk: &mut [u8],
) -> Result<(), Malformed> {
    let layout = Layout::from_byte(reader.byte()?)?;
    let groups = layout.groups(chunk.len());
    let zeros = read_zero_map(reader, groups)?;
    let kept = groups - zeros.count_ones() as usize;

    let mut planes: [&[Row]; MAX_WIDTH] = Default::default();
    if kept > 0 {
        let rooms = scratch.planes.chunks_mut(kept).take(layout.width);
        for (plane, room) in planes.iter_mut().zip(rooms) {
            *plane = plane::decode(simd, reader, &mut scratch.workspace, room)?;
        }
    }
    layout.join(simd, &planes, zeros, chunk);
    let tail = &mut chunk[groups * layout.width * LANES..];
    tail.copy_from_slice(reader.take(tail.len())?);
    Ok(())
}

fn read_zero_map(reader: &mut Reader, groups: usize) -> Result<ZeroMap, Malformed> {
    let len = reader.byte()?.into();
    let mut bytes = [0; size_of::<ZeroMap>()];
    bytes.get_mut(..len).ok_or(Malformed)?.copy_from_slice(reader.take(len)?);
    let zeros = ZeroMap::from_le_bytes(bytes);
    if zeros.unbounded_shr(groups as u32) == 0 { Ok(zeros) } else { Err(Malformed) }
}
