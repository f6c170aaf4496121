//! Guesses about bytes from a few cache lines of them. A wrong guess costs only ratio or time.
//!
//! All rest on one observation: in a tensor, bytes a whole number of elements apart often agree.

use crate::layout::{Layout, MAX_WIDTH};
use crate::simd::{LANES, Row, Simd, row_at};

/// The bits that belong to the exponent in the top byte of every floating-point type. Comparing
/// only these finds fp8 and fp16, in which that byte also holds noise.
const EXPONENT_BITS: u8 = 0x78;

/// A probe reads a row, and the rows that start up to an element later.
const WINDOW: usize = LANES + MAX_WIDTH;

const PROBES: usize = 8;

/// Whether a block's source is not worth a closer look.
#[inline(always)]
pub fn source_is_noise(simd: impl Simd, source: &[u8]) -> bool {
    is_noise(simd, source, EXPONENT_BITS)
}

/// Whether a plane is not worth a histogram. An exponent may lie above noise in a byte, and the
/// zeros that end a sum's mantissa lie below it.
#[inline(always)]
pub fn plane_is_noise(simd: impl Simd, plane: &[u8]) -> bool {
    is_noise(simd, plane, 0xf0) && is_noise(simd, plane, 0x0f)
}

/// Whether `bytes` are too few to tell, or look random in the four `bits`.
#[inline(always)]
fn is_noise(simd: impl Simd, bytes: &[u8], bits: u8) -> bool {
    let Some(span) = bytes.len().checked_sub(WINDOW) else { return true };
    let mut agreements = 0;
    for probe in 0..PROBES {
        let window = &bytes[span * (2 * probe + 1) / (2 * PROBES)..];
        agreements += agreeing(simd, window, MAX_WIDTH, bits).count_ones();
    }
    // Of the 512 pairs, 32 ± 5.5 agree in noise, and about 107 in Gaussian fp8, the least
    // compressible type.
    agreements < 56
}

/// The layout that suits `chunk`.
#[inline(always)]
pub fn layout(simd: impl Simd, chunk: &[u8]) -> Layout {
    // How many bytes differ from those 2, 4 and 8 bytes on. Counting differences, and comparing
    // the counts by ratio, keeps zeros from diluting the evidence.
    let mut by_distance = [0; 3];
    // The same at the last distance, for each offset in the widest element.
    let mut by_offset = [0; MAX_WIDTH];
    let stretch = chunk.len().div_ceil(PROBES).next_multiple_of(LANES);
    for stretch in chunk.chunks(stretch) {
        let Some(window) = first_nonzero(simd, stretch) else { continue };
        for (count, distance) in by_distance.iter_mut().zip([2, 4, 8]) {
            *count += agreeing(simd, window, distance, EXPONENT_BITS).count_zeros();
        }
        let differing = !agreeing(simd, window, MAX_WIDTH, u8::MAX);
        for (offset, count) in by_offset.iter_mut().enumerate() {
            *count += (differing & 0x0101_0101_0101_0101 << offset).count_ones();
        }
    }
    choose_layout(by_distance, by_offset)
}

fn choose_layout([at_2, at_4, at_8]: [u32; 3], by_offset: [u32; MAX_WIDTH]) -> Layout {
    // The narrowest width that explains the data has the fewest planes to plan and describe.
    let explains = |differences: u32| differences <= at_8 + at_8 / 8;
    let width = match (explains(at_2), explains(at_4)) {
        (true, true) => 2,
        (false, true) => 4,
        (_, false) => 8,
    };
    let differences = |byte: usize| by_offset[byte..].iter().step_by(width).sum::<u32>();
    let mut rotated = 0;
    for word in 0..width / 2 {
        // Rotation moves a word's top bit into its low byte. That is free if the byte is noise,
        // and would spoil one that is mostly zero, as at the end of a sum of widened values.
        if 4 * differences(2 * word) > 3 * differences(2 * word + 1) {
            rotated |= 1 << word;
        }
    }
    Layout { width, rotated }
}

/// The first [`WINDOW`] that starts at a row of `bytes` which is not all zeros.
#[inline(always)]
fn first_nonzero(simd: impl Simd, bytes: &[u8]) -> Option<&[u8]> {
    let rows: &[Row] = bytes.as_chunks().0;
    for (index, row) in rows.iter().enumerate() {
        if simd.equal(simd.load(row), simd.splat(0)) != u64::MAX {
            return bytes[index * LANES..].get(..WINDOW);
        }
    }
    None
}

/// Which of the first [`LANES`] bytes of `window` have the same `bits` as the byte `distance` on.
#[inline(always)]
fn agreeing(simd: impl Simd, window: &[u8], distance: usize, bits: u8) -> u64 {
    let bits = simd.splat(bits);
    let here = simd.and(simd.load(row_at(window, 0)), bits);
    let there = simd.and(simd.load(row_at(window, distance)), bits);
    simd.equal(here, there)
}
