//! A plane: its kinds, and when the plan for it is made afresh.

use crate::chunk::Workspace;
use crate::cursor::{Reader, TooLong, Writer};
use crate::plan::Plan;
use crate::simd::{Row, Simd};
use crate::{Malformed, probe, sparse, tiers};

const RAW: u8 = 0;
const SPARSE: u8 = 1;
const TIERED: u8 = 2;

/// A plan is kept while a row's cost stays this close to what it first was, in bytes. Planning
/// takes longer than coding a plane, and a fresh sample would be about this far from the truth.
const DRIFT: usize = 2;

/// Codes the same plane of successive chunks.
#[derive(Default)]
pub struct Encoder {
    last: Option<Proven>,
}

/// A plan, and what it achieved on the plane that it was made for.
struct Proven {
    plan: Plan,
    len: usize,
    rows: usize,
}

impl Proven {
    fn still_fits(&self, len: usize, rows: usize) -> bool {
        len.abs_diff(self.len * rows / self.rows) <= DRIFT * rows
    }
}

impl Encoder {
    /// Never takes more than the plane's length and one byte, whatever a sample suggested.
    #[inline(always)]
    pub fn encode(
        &mut self,
        simd: impl Simd,
        plane: &[Row],
        workspace: &mut Workspace,
        writer: &mut Writer,
    ) -> Result<(), TooLong> {
        if let Some(usual) = sparse::constant(simd, plane) {
            return writer.put(&[SPARSE, usual, 0, 0]);
        }
        let bytes = plane.as_flattened();
        if let Some(last) = &self.last
            && let Ok(len) = attempt(simd, &last.plan, plane, workspace, writer.spare(bytes.len()))
            && last.still_fits(len, plane.len())
        {
            return writer.reserve(len).map(drop);
        }
        self.last = None;
        if !probe::plane_is_noise(simd, bytes)
            && let Some(plan) = Plan::from_sample(simd, bytes)
            && let Ok(len) = attempt(simd, &plan, plane, workspace, writer.spare(bytes.len()))
        {
            self.last = Some(Proven { plan, len, rows: plane.len() });
            return writer.reserve(len).map(drop);
        }
        writer.put(&[RAW])?;
        writer.put(bytes)
    }
}

/// Codes `plane` into `room` by `plan`, and returns the length.
#[inline(always)]
fn attempt(
    simd: impl Simd,
    plan: &Plan,
    plane: &[Row],
    workspace: &mut Workspace,
    room: &mut [u8],
) -> Result<usize, TooLong> {
    simd.outlined(
        #[inline(always)]
        || {
            let mut writer = Writer::new(room);
            match plan {
                Plan::Sparse { usual } => {
                    writer.put(&[SPARSE])?;
                    sparse::encode(simd, *usual, plane, &mut writer)?;
                }
                Plan::Tiered(chain) => {
                    writer.put(&[TIERED])?;
                    tiers::encode(simd, chain, plane, workspace, &mut writer)?;
                }
            }
            Ok(writer.position())
        },
    )
}

/// Returns a plane as long as `room`: in the block if it is raw, and otherwise in `room`.
#[inline(always)]
pub fn decode<'plane, 'block: 'plane>(
    simd: impl Simd,
    reader: &mut Reader<'block>,
    workspace: &mut Workspace,
    room: &'plane mut [Row],
) -> Result<&'plane [Row], Malformed> {
    match reader.byte()? {
        RAW => return Ok(reader.take(size_of_val(room))?.as_chunks().0),
        SPARSE => sparse::decode(reader, room.as_flattened_mut())?,
        TIERED => tiers::decode(simd, reader, workspace, room)?,
        _ => return Err(Malformed),
    }
    Ok(room)
}
