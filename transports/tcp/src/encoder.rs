//! Cuts puts into frames, which it sums, and compresses while that pays.

use crate::frames::{HEADER, Header, Kind, MAX_ASIDE, QUANTUM};
use crate::put::Outgoing;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::{ptr, slice};

/// Fewer bytes fit in a few packets either way.
pub const MIN_COMPRESSED_BYTES: usize = 4 << 10;
/// After a block that did not shrink, this much goes as it is before the next is tried.
const SKIPPED_BYTES: usize = 2 * MAX_ASIDE;

/// How all the sockets of one link encode. Nothing else is ordered by its atomics.
#[derive(Default)]
pub struct Encoding {
    pub is_summed: bool,
    compresses: AtomicBool,
    /// The last block that was tried did not shrink.
    is_in_vain: AtomicBool,
    bytes_before: AtomicU64,
    bytes_after: AtomicU64,
}

impl Encoding {
    pub fn new(is_summed: bool, compresses: bool) -> Self {
        Self { is_summed, compresses: compresses.into(), ..Self::default() }
    }

    /// It applies from each socket's next frame.
    pub fn set_compression(&self, compresses: bool) {
        self.compresses.store(compresses, Relaxed);
    }

    fn compresses(&self) -> bool {
        self.compresses.load(Relaxed)
    }

    pub fn is_shrinking_puts(&self) -> bool {
        self.compresses() && !self.is_in_vain.load(Relaxed)
    }

    /// Whether `put` is likely to be one frame, and to keep a worker long with its checksum.
    pub fn is_worth_summing_early(&self, put: &Outgoing) -> bool {
        let is_one_long_frame =
            (MAX_ASIDE..=QUANTUM).contains(&(put.header.len as usize)) && !put.is_polled;
        is_one_long_frame && self.is_summed && !self.compresses()
    }

    /// The bytes that were compressed, before and after.
    pub fn compressed_bytes(&self) -> (u64, u64) {
        (self.bytes_before.load(Relaxed), self.bytes_after.load(Relaxed))
    }
}

/// One frame of a put.
pub struct Frame {
    pub header: [u8; HEADER],
    /// The address of the body, in the put's source or else in the encoder.
    pub body: usize,
    pub body_len: usize,
    /// How many bytes of the put it stands for.
    pub part_len: usize,
    pub is_compressed: bool,
}

/// Encodes for one socket.
pub struct Encoder {
    pub encoding: Arc<Encoding>,
    /// The body of the last compressed frame.
    block: Vec<u8>,
}

impl Encoder {
    pub fn new(encoding: Arc<Encoding>) -> Self {
        Self { encoding, block: Vec::new() }
    }

    /// The frame that follows the first `done` bytes of `put`. If it is compressed, its body lasts
    /// until the next call of this or of [`shrink`](Self::shrink).
    ///
    /// # Safety
    /// The put's source must be readable and unchanging, and longer than `done`.
    pub unsafe fn next_frame(&mut self, put: &Outgoing, done: usize) -> Frame {
        self.reserve();
        let (start, left) = (put.source + done, put.header.len as usize - done);
        // SAFETY: this is the part of the source after `done`.
        let rest = unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(start), left) };
        let is_summed = self.encoding.is_summed;
        let frame = |kind, part_len: usize, body: &[u8], known_sum: Option<u32>| {
            let header =
                Header { put: put.header, part_len: part_len as u32, ..Header::bare(kind) };
            let header = header.with_body(body, is_summed && known_sum.is_none());
            Frame {
                header: Header { checksum: header.checksum.or(known_sum), ..header }.encode(),
                body: body.as_ptr().expose_provenance(),
                body_len: body.len(),
                part_len,
                is_compressed: kind == Kind::CompressedPut,
            }
        };
        let mut limit = if put.is_polled { MAX_ASIDE } else { QUANTUM };
        if left >= MIN_COMPRESSED_BYTES && self.encoding.compresses() {
            let part = &rest[..left.min(MAX_ASIDE)];
            if let Some(block) = self.compress(part) {
                return frame(Kind::CompressedPut, part.len(), block, None);
            }
            limit = limit.min(SKIPPED_BYTES);
        }
        let part = &rest[..left.min(limit)];
        let is_whole = part.len() == put.header.len as usize;
        frame(Kind::Put, part.len(), part, put.checksum.filter(|_| is_whole))
    }

    fn compress(&mut self, part: &[u8]) -> Option<&[u8]> {
        if self.block.len() < part.len() {
            self.block.resize(part.len(), 0);
        }
        let len = weft_codec::compress(part, &mut self.block);
        self.encoding.is_in_vain.store(len.is_none(), Relaxed);
        let len = len?;
        self.encoding.bytes_before.fetch_add(part.len() as u64, Relaxed);
        self.encoding.bytes_after.fetch_add(len as u64, Relaxed);
        Some(&self.block[..len])
    }

    /// Makes room for any block, so that compression can start without allocating. Its pages stay
    /// untouched until then.
    pub fn reserve(&mut self) {
        self.block.reserve_exact(MAX_ASIDE - self.block.len());
    }

    pub fn has_buffer(&self) -> bool {
        self.block.capacity() > 0
    }

    pub fn shrink(&mut self) {
        self.block = Vec::new();
    }
}
