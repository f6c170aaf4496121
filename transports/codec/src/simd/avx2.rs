//! AVX2: Haswell, Zen and later. A vector is two registers.

use std::arch::x86_64::*;

use super::shuffles::{COMPRESS, expand_16, packed_before};
use super::{LANES, Row, Simd};

type Vector = [__m256i; 2];

/// Made only by [`Self::detect`].
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt");
        present.then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type Vector = Vector;

    #[inline(always)]
    fn outlined<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: `self` proves the features, and a prefetch cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    fn load(self, row: &Row) -> Vector {
        // SAFETY: `self` proves the features, and a row is two registers long.
        unsafe {
            let halves = row.as_ptr().cast::<__m256i>();
            [_mm256_loadu_si256(halves), _mm256_loadu_si256(halves.add(1))]
        }
    }

    #[inline(always)]
    fn store(self, vector: Vector, row: &mut Row) {
        // SAFETY: `self` proves the features, and a row is two registers long.
        unsafe {
            let halves = row.as_mut_ptr().cast::<__m256i>();
            _mm256_storeu_si256(halves, vector[0]);
            _mm256_storeu_si256(halves.add(1), vector[1]);
        }
    }

    #[inline(always)]
    fn splat(self, byte: u8) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_set1_epi8(byte as i8); 2] }
    }

    #[inline(always)]
    fn and(self, a: Vector, b: Vector) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_and_si256(a[0], b[0]), _mm256_and_si256(a[1], b[1])] }
    }

    #[inline(always)]
    fn or(self, a: Vector, b: Vector) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_or_si256(a[0], b[0]), _mm256_or_si256(a[1], b[1])] }
    }

    #[inline(always)]
    fn equal(self, a: Vector, b: Vector) -> u64 {
        // SAFETY: `self` proves the features.
        unsafe { top_bits([_mm256_cmpeq_epi8(a[0], b[0]), _mm256_cmpeq_epi8(a[1], b[1])]) }
    }

    #[inline(always)]
    fn bit(self, vector: Vector, bit: usize) -> u64 {
        // SAFETY: `self` proves the features.
        unsafe {
            let count = _mm_cvtsi32_si128(7 - bit as i32);
            top_bits([_mm256_sll_epi16(vector[0], count), _mm256_sll_epi16(vector[1], count)])
        }
    }

    #[inline(always)]
    fn or_where(self, vector: Vector, mask: u64, bits: u8) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe {
            let chosen = [spread(mask as u32), spread((mask >> 32) as u32)];
            self.or(vector, self.and(chosen, self.splat(bits)))
        }
    }

    #[inline(always)]
    fn or_where_equal(self, vector: Vector, keys: Vector, key: u8, bits: u8) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe {
            let key = self.splat(key);
            let chosen = [_mm256_cmpeq_epi8(keys[0], key[0]), _mm256_cmpeq_epi8(keys[1], key[1])];
            self.or(vector, self.and(chosen, self.splat(bits)))
        }
    }

    #[inline(always)]
    fn lookup(self, table: &[u8; 16], indices: Vector) -> Vector {
        // SAFETY: `self` proves the features, and the table has the 16 bytes that are read.
        unsafe {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            [_mm256_shuffle_epi8(table, indices[0]), _mm256_shuffle_epi8(table, indices[1])]
        }
    }

    #[inline(always)]
    fn compress(self, vector: Vector, mask: u64, row: &mut Row) {
        // SAFETY: `self` proves the features.
        // Each access is of 8 bytes, and at most 56 are packed before the last store.
        unsafe {
            let mut bytes = [0; LANES];
            self.store(vector, &mut bytes);
            let mut packed = 0;
            for (eight, mask) in bytes.as_chunks::<8>().0.iter().zip(mask.to_le_bytes()) {
                let shuffle = _mm_loadl_epi64(COMPRESS[usize::from(mask)].as_ptr().cast());
                let kept = _mm_shuffle_epi8(_mm_loadl_epi64(eight.as_ptr().cast()), shuffle);
                _mm_storel_epi64(row.as_mut_ptr().add(packed).cast(), kept);
                packed += mask.count_ones() as usize;
            }
        }
    }

    #[inline(always)]
    fn expand(self, row: &Row, mask: u64) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe {
            [
                _mm256_set_m128i(expand_quarter::<16>(row, mask), expand_quarter::<0>(row, mask)),
                _mm256_set_m128i(expand_quarter::<48>(row, mask), expand_quarter::<32>(row, mask)),
            ]
        }
    }

    #[inline(always)]
    fn unzip(self, a: Vector, b: Vector) -> [Vector; 2] {
        // SAFETY: `self` proves the features.
        unsafe {
            let (a, b) = (unzip_halves(a), unzip_halves(b));
            [[a[0], b[0]], [a[1], b[1]]]
        }
    }

    #[inline(always)]
    fn zip(self, even: Vector, odd: Vector) -> [Vector; 2] {
        // SAFETY: `self` proves the features.
        unsafe { [zip_halves(even[0], odd[0]), zip_halves(even[1], odd[1])] }
    }

    #[inline(always)]
    fn rotate_words(self, vector: Vector, counts: [u16; 4]) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe {
            // No shift takes a count for each word, but a product's two halves are a rotation.
            let [a, b, c, d] = counts.map(|count| 1i64 << count);
            let factors = _mm256_set1_epi64x(a | b << 16 | c << 32 | d << 48);
            self.or(
                [_mm256_mullo_epi16(vector[0], factors), _mm256_mullo_epi16(vector[1], factors)],
                [_mm256_mulhi_epu16(vector[0], factors), _mm256_mulhi_epu16(vector[1], factors)],
            )
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn top_bits([low, high]: Vector) -> u64 {
    u64::from(_mm256_movemask_epi8(low) as u32) | u64::from(_mm256_movemask_epi8(high) as u32) << 32
}

/// All ones in the lanes of `mask`.
#[inline]
#[target_feature(enable = "avx2")]
fn spread(mask: u32) -> __m256i {
    const EACH: i64 = 0x0101_0101_0101_0101;
    let own_byte = _mm256_setr_epi64x(0, EACH, 2 * EACH, 3 * EACH);
    let own_bit = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
    let bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(mask as i32), own_byte);
    _mm256_cmpeq_epi8(_mm256_and_si256(bytes, own_bit), own_bit)
}

/// The 16 lanes of [`Simd::expand`] from `FIRST` on.
#[inline]
#[target_feature(enable = "avx2,popcnt")]
fn expand_quarter<const FIRST: usize>(row: &Row, mask: u64) -> __m128i {
    let packed = &row[packed_before(mask, FIRST)..][..16];
    // SAFETY: the slice has the 16 bytes that are read.
    let packed = unsafe { _mm_loadu_si128(packed.as_ptr().cast()) };
    let [low, high] = expand_16((mask >> FIRST) as u16);
    _mm_shuffle_epi8(packed, _mm_set_epi64x(high as i64, low as i64))
}

/// Swaps the middle quarters of a register, since packing and unpacking stay within its halves.
const ACROSS_HALVES: i32 = 0b11_01_10_00;

#[inline]
#[target_feature(enable = "avx2")]
fn unzip_halves([a, b]: Vector) -> [__m256i; 2] {
    let low = _mm256_set1_epi16(0xff);
    let even = _mm256_packus_epi16(_mm256_and_si256(a, low), _mm256_and_si256(b, low));
    let odd = _mm256_packus_epi16(_mm256_srli_epi16::<8>(a), _mm256_srli_epi16::<8>(b));
    [
        _mm256_permute4x64_epi64::<ACROSS_HALVES>(even),
        _mm256_permute4x64_epi64::<ACROSS_HALVES>(odd),
    ]
}

#[inline]
#[target_feature(enable = "avx2")]
fn zip_halves(even: __m256i, odd: __m256i) -> Vector {
    let even = _mm256_permute4x64_epi64::<ACROSS_HALVES>(even);
    let odd = _mm256_permute4x64_epi64::<ACROSS_HALVES>(odd);
    [_mm256_unpacklo_epi8(even, odd), _mm256_unpackhi_epi8(even, odd)]
}
