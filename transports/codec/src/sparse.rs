//! A plane in which nearly every byte is the same, so that even one bit for each is too much.

use crate::Malformed;
use crate::cursor::{Reader, TooLong, Writer};
use crate::simd::{LANES, Row, Simd};

const MAX_GAP: usize = u8::MAX as usize;

/// The only byte in `plane`, if there is only one.
#[inline(always)]
pub fn constant(simd: impl Simd, plane: &[Row]) -> Option<u8> {
    let first = plane.first()?[0];
    for row in plane {
        if simd.equal(simd.load(row), simd.splat(first)) != u64::MAX {
            return None;
        }
    }
    Some(first)
}

#[inline(always)]
pub fn encode(
    simd: impl Simd,
    usual: u8,
    plane: &[Row],
    writer: &mut Writer,
) -> Result<(), TooLong> {
    let (header, room) = writer.spare(usize::MAX).split_first_chunk_mut().ok_or(TooLong)?;
    let mut pairs = Writer::new(room);
    let mut covered = 0;
    for (index, row) in plane.iter().enumerate() {
        let mut exceptions = !simd.equal(simd.load(row), simd.splat(usual));
        while exceptions != 0 {
            let lane = exceptions.trailing_zeros() as usize;
            exceptions &= exceptions - 1;
            let position = index * LANES + lane;
            while position - covered > MAX_GAP {
                pairs.put(&[MAX_GAP as u8, usual])?;
                covered += MAX_GAP + 1;
            }
            pairs.put(&[(position - covered) as u8, row[lane]])?;
            covered = position + 1;
        }
    }
    let len = pairs.position();
    let [low, high] = ((len / 2) as u16).to_le_bytes();
    *header = [usual, low, high];
    let len = header.len() + len;
    writer.reserve(len).map(drop)
}

pub fn decode(reader: &mut Reader, plane: &mut [u8]) -> Result<(), Malformed> {
    plane.fill(reader.byte()?);
    let count = reader.count()?;
    let mut covered = 0;
    for &[gap, byte] in reader.take(2 * count)?.as_chunks().0 {
        let position = covered + usize::from(gap);
        *plane.get_mut(position).ok_or(Malformed)? = byte;
        covered = position + 1;
    }
    Ok(())
}
