//! Plain Rust, for any CPU. It is also the definition that the others are tested against.

use std::array::from_fn;

use super::{LANES, Row, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

/// The lowest bit of every byte.
const LOW_BITS: u64 = 0x0101_0101_0101_0101;

/// The lanes of `mask`, in order.
fn lanes(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(lane)
    })
}

impl Simd for Portable {
    type Vector = Row;

    #[inline(never)]
    fn outlined<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline]
    fn prefetch(self, _address: *const u8) {}

    #[inline]
    fn load(self, row: &Row) -> Row {
        *row
    }

    #[inline]
    fn store(self, vector: Row, row: &mut Row) {
        *row = vector;
    }

    #[inline]
    fn splat(self, byte: u8) -> Row {
        [byte; LANES]
    }

    #[inline]
    fn and(self, a: Row, b: Row) -> Row {
        from_fn(|lane| a[lane] & b[lane])
    }

    #[inline]
    fn or(self, a: Row, b: Row) -> Row {
        from_fn(|lane| a[lane] | b[lane])
    }

    #[inline]
    fn equal(self, a: Row, b: Row) -> u64 {
        self.bit(from_fn(|lane| u8::from(a[lane] == b[lane])), 0)
    }

    #[inline]
    fn bit(self, vector: Row, bit: usize) -> u64 {
        let eights = vector.as_chunks().0;
        u64::from_le_bytes(from_fn(|index| {
            // The product has the low bit of byte `i` at bit `56 + i`, and nothing carries.
            let bits = u64::from_le_bytes(eights[index]) >> bit & LOW_BITS;
            (bits.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8
        }))
    }

    #[inline]
    fn or_where(self, mut vector: Row, mask: u64, bits: u8) -> Row {
        for (eight, mask) in vector.as_chunks_mut().0.iter_mut().zip(mask.to_le_bytes()) {
            // Byte `i` keeps bit `i` of the mask, which the sum carries to the top of the byte.
            let own_bits = (u64::from(mask) * LOW_BITS) & 0x8040_2010_0804_0201;
            let chosen = (own_bits + 0x7f * LOW_BITS) >> 7 & LOW_BITS;
            *eight = (u64::from_le_bytes(*eight) | (chosen * u64::from(bits))).to_le_bytes();
        }
        vector
    }

    #[inline]
    fn or_where_equal(self, vector: Row, keys: Row, key: u8, bits: u8) -> Row {
        from_fn(|lane| vector[lane] | if keys[lane] == key { bits } else { 0 })
    }

    #[inline]
    fn lookup(self, table: &[u8; 16], indices: Row) -> Row {
        indices.map(|index| table[usize::from(index % 16)])
    }

    #[inline]
    fn compress(self, vector: Row, mask: u64, row: &mut Row) {
        for (byte, lane) in row.iter_mut().zip(lanes(mask)) {
            *byte = vector[lane];
        }
    }

    #[inline]
    fn expand(self, row: &Row, mask: u64) -> Row {
        let mut vector = [0; LANES];
        for (&byte, lane) in row.iter().zip(lanes(mask)) {
            vector[lane] = byte;
        }
        vector
    }

    #[inline]
    fn unzip(self, a: Row, b: Row) -> [Row; 2] {
        let both = [a, b];
        let words = both.as_flattened().as_chunks().0;
        let word = |lane: usize| u16::from_le_bytes(words[lane]);
        [from_fn(|lane| word(lane) as u8), from_fn(|lane| (word(lane) >> 8) as u8)]
    }

    #[inline]
    fn zip(self, even: Row, odd: Row) -> [Row; 2] {
        let mut both = [[0; LANES]; 2];
        for (lane, pair) in both.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
            *pair = [even[lane], odd[lane]];
        }
        both
    }

    #[inline]
    fn rotate_words(self, mut vector: Row, counts: [u16; 4]) -> Row {
        for (index, word) in vector.as_chunks_mut().0.iter_mut().enumerate() {
            *word = u16::from_le_bytes(*word).rotate_left(counts[index % 4].into()).to_le_bytes();
        }
        vector
    }
}
