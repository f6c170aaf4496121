//! Bit slices: one bit of each of many bytes, packed together.

use crate::simd::{LANES, Row, Simd};

/// The bits of one row.
pub type Word = [u8; LANES / 8];

/// The length of `slices` bit slices of `count` bytes.
pub fn len(count: usize, slices: u32) -> usize {
    count.div_ceil(8) * slices as usize
}

/// The lanes of the row after the last whole one that are among the first `count` bytes.
pub fn last_lanes(count: usize) -> u64 {
    (1 << (count % LANES)) - 1
}

/// Reads the end of a slice, after its whole rows.
#[inline]
pub fn read_last(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// Writes the end of a slice, after its whole rows.
#[inline]
pub fn write_last(mut word: u64, bytes: &mut [u8]) {
    for byte in bytes {
        *byte = word as u8;
        word >>= 8;
    }
}

/// The numbers of the bits that are set, lowest first.
fn numbers(mut bits: u8) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let number = (bits != 0).then_some(bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(number)
    })
}

/// Fills `slices` with one for each of `bits` of the first `count` bytes of `rows`.
#[inline(always)]
pub fn extract(simd: impl Simd, rows: &[Row], count: usize, bits: u8, slices: &mut [u8]) {
    let whole = count / LANES;
    for (bit, slice) in numbers(bits).zip(slices.chunks_mut(len(count, 1).max(1))) {
        let (words, last) = slice.split_at_mut(whole * size_of::<Word>());
        for (word, row) in words.as_chunks_mut().0.iter_mut().zip(rows) {
            *word = simd.bit(simd.load(row), bit).to_le_bytes();
        }
        if !last.is_empty() {
            write_last(simd.bit(simd.load(&rows[whole]), bit) & last_lanes(count), last);
        }
    }
}

/// Undoes [`extract`], into rows in which `bits` are clear.
#[inline(always)]
pub fn insert(simd: impl Simd, rows: &mut [Row], count: usize, bits: u8, slices: &[u8]) {
    for (bit, slice) in numbers(bits).zip(slices.chunks(len(count, 1).max(1))) {
        let (words, last) = slice.as_chunks();
        for (&word, row) in words.iter().zip(&mut *rows) {
            simd.store(simd.or_where(simd.load(row), u64::from_le_bytes(word), 1 << bit), row);
        }
        if !last.is_empty() {
            let row = &mut rows[words.len()];
            simd.store(simd.or_where(simd.load(row), read_last(last), 1 << bit), row);
        }
    }
}
