//! How a chunk's elements are taken apart into byte planes, and put together again.

use crate::Malformed;
use crate::simd::{LANES, Row, Simd};

pub const MIN_WIDTH: usize = 2;
pub const MAX_WIDTH: usize = 8;

/// A bit for each group of [`LANES`] elements in a chunk, set if the group is all zeros.
pub type ZeroMap = u128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The bytes in an element: 2, 4 or 8. One-byte types are taken in pairs.
    pub width: usize,
    /// A bit for each 16-bit word of an element, set if the word is rotated left by one.
    pub rotated: u8,
}

impl Layout {
    pub fn to_byte(self) -> u8 {
        self.rotated << 4 | self.width as u8
    }

    pub fn from_byte(byte: u8) -> Result<Self, Malformed> {
        let layout = Self { width: usize::from(byte & 15), rotated: byte >> 4 };
        let valid = matches!(layout.width, 2 | 4 | 8) && layout.rotated >> (layout.width / 2) == 0;
        if valid { Ok(layout) } else { Err(Malformed) }
    }

    /// How many whole groups `len` bytes hold.
    pub fn groups(self, len: usize) -> usize {
        len / (self.width * LANES)
    }

    /// Splits the whole groups of `chunk` into planes, which start at equal distances in `planes`.
    #[inline(always)]
    pub fn split(self, simd: impl Simd, chunk: &[u8], planes: &mut [Row]) -> ZeroMap {
        let (rows, counts) = (chunk.as_chunks().0, self.rotation(1));
        match self.width {
            2 => split::<_, 2>(simd, rows, counts, planes),
            4 => split::<_, 4>(simd, rows, counts, planes),
            _ => split::<_, 8>(simd, rows, counts, planes),
        }
    }

    /// Fills the whole groups of `chunk`. Each plane has a row for every group not in `zeros`.
    #[inline(always)]
    pub fn join(self, simd: impl Simd, planes: &[&[Row]], zeros: ZeroMap, chunk: &mut [u8]) {
        let (rows, counts) = (chunk.as_chunks_mut().0, self.rotation(15));
        match self.width {
            2 => join::<_, 2>(simd, planes, zeros, counts, rows),
            4 => join::<_, 4>(simd, planes, zeros, counts, rows),
            _ => join::<_, 8>(simd, planes, zeros, counts, rows),
        }
    }

    /// The counts for [`Simd::rotate_words`] that turn the rotated words by `count`.
    fn rotation(self, count: u16) -> [u16; 4] {
        let last_word = self.width / 2 - 1;
        std::array::from_fn(|word| count * u16::from(self.rotated >> (word & last_word) & 1))
    }
}

#[inline(always)]
fn split<S: Simd, const WIDTH: usize>(
    simd: S,
    rows: &[Row],
    counts: [u16; 4],
    planes: &mut [Row],
) -> ZeroMap {
    let pitch = planes.len() / WIDTH;
    let zero = simd.splat(0);
    let mut zeros = 0;
    let mut kept = 0;
    for (index, group) in rows.as_chunks::<WIDTH>().0.iter().enumerate() {
        let mut vectors = [zero; WIDTH];
        let mut any = zero;
        for (vector, row) in vectors.iter_mut().zip(group) {
            *vector = simd.rotate_words(simd.load(row), counts);
            any = simd.or(any, *vector);
        }
        if simd.equal(any, zero) == u64::MAX {
            zeros |= 1 << index;
            continue;
        }
        // Each round sorts the bytes by one more bit of their offset in the element.
        for _ in 0..WIDTH.ilog2() {
            let before = vectors;
            for pair in 0..WIDTH / 2 {
                [vectors[pair], vectors[WIDTH / 2 + pair]] =
                    simd.unzip(before[2 * pair], before[2 * pair + 1]);
            }
        }
        for (plane, &vector) in vectors.iter().enumerate() {
            simd.store(vector, &mut planes[plane * pitch + kept]);
        }
        kept += 1;
    }
    zeros
}

#[inline(always)]
fn join<S: Simd, const WIDTH: usize>(
    simd: S,
    planes: &[&[Row]],
    mut zeros: ZeroMap,
    counts: [u16; 4],
    rows: &mut [Row],
) {
    let planes = &planes[..WIDTH];
    let mut kept = 0;
    for group in rows.as_chunks_mut::<WIDTH>().0 {
        let mut vectors = [simd.splat(0); WIDTH];
        if zeros & 1 == 0 {
            for (vector, plane) in vectors.iter_mut().zip(planes) {
                *vector = simd.load(&plane[kept]);
            }
            kept += 1;
            for _ in 0..WIDTH.ilog2() {
                let before = vectors;
                for pair in 0..WIDTH / 2 {
                    [vectors[2 * pair], vectors[2 * pair + 1]] =
                        simd.zip(before[pair], before[WIDTH / 2 + pair]);
                }
            }
        }
        zeros >>= 1;
        for (&vector, row) in vectors.iter().zip(group) {
            simd.store(simd.rotate_words(vector, counts), row);
        }
    }
}
