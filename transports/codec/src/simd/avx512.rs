//! AVX-512 with VBMI2: Ice Lake, Zen 4 and later.

use std::arch::x86_64::*;

use super::{LANES, Row, Simd};

/// Made only by [`Self::detect`].
#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt");
        present.then_some(Self(()))
    }
}

/// Indices into two vectors, for the two results of [`Simd::unzip`] and of [`Simd::zip`].
const UNZIP: [Row; 2] = PERMUTATIONS.0;
const ZIP: [Row; 2] = PERMUTATIONS.1;

const PERMUTATIONS: ([Row; 2], [Row; 2]) = {
    let (mut unzip, mut zip) = ([[0; LANES]; 2], [[0; LANES]; 2]);
    let mut byte = 0;
    while byte < 2 * LANES {
        unzip[byte % 2][byte / 2] = byte as u8;
        zip[byte / LANES][byte % LANES] = (byte % 2 * LANES + byte / 2) as u8;
        byte += 1;
    }
    (unzip, zip)
};

impl Simd for Avx512 {
    type Vector = __m512i;

    #[inline(always)]
    fn outlined<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vbmi,avx512vbmi2,bmi1,bmi2,popcnt")]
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
    fn load(self, row: &Row) -> __m512i {
        // SAFETY: `self` proves the features, and a row is a vector long.
        unsafe { _mm512_loadu_si512(row.as_ptr().cast()) }
    }

    #[inline(always)]
    fn store(self, vector: __m512i, row: &mut Row) {
        // SAFETY: `self` proves the features, and a row is a vector long.
        unsafe { _mm512_storeu_si512(row.as_mut_ptr().cast(), vector) }
    }

    #[inline(always)]
    fn splat(self, byte: u8) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_set1_epi8(byte as i8) }
    }

    #[inline(always)]
    fn and(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_and_si512(a, b) }
    }

    #[inline(always)]
    fn or(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_or_si512(a, b) }
    }

    #[inline(always)]
    fn equal(self, a: __m512i, b: __m512i) -> u64 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cmpeq_epi8_mask(a, b) }
    }

    #[inline(always)]
    fn bit(self, vector: __m512i, bit: usize) -> u64 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_test_epi8_mask(vector, self.splat(1 << bit)) }
    }

    #[inline(always)]
    fn or_where(self, vector: __m512i, mask: u64, bits: u8) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_mask_mov_epi8(vector, mask, self.or(vector, self.splat(bits))) }
    }

    #[inline(always)]
    fn or_where_equal(self, vector: __m512i, keys: __m512i, key: u8, bits: u8) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe {
            let mask = _mm512_cmpeq_epi8_mask(keys, self.splat(key));
            self.or_where(vector, mask, bits)
        }
    }

    #[inline(always)]
    fn lookup(self, table: &[u8; 16], indices: __m512i) -> __m512i {
        // SAFETY: `self` proves the features, and the table has the 16 bytes that are read.
        unsafe {
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            _mm512_shuffle_epi8(table, indices)
        }
    }

    #[inline(always)]
    fn compress(self, vector: __m512i, mask: u64, row: &mut Row) {
        // SAFETY: `self` proves the features.
        unsafe {
            // Compressing straight to memory is microcoded on Zen 4, and the zeroing form waits for
            // the old value of its destination on Zen 4 and 5.
            self.store(_mm512_mask_compress_epi8(vector, mask, vector), row);
        }
    }

    #[inline(always)]
    fn expand(self, row: &Row, mask: u64) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_maskz_expand_epi8(mask, self.load(row)) }
    }

    #[inline(always)]
    fn unzip(self, a: __m512i, b: __m512i) -> [__m512i; 2] {
        // SAFETY: `self` proves the features.
        unsafe {
            [
                _mm512_permutex2var_epi8(a, self.load(&UNZIP[0]), b),
                _mm512_permutex2var_epi8(a, self.load(&UNZIP[1]), b),
            ]
        }
    }

    #[inline(always)]
    fn zip(self, even: __m512i, odd: __m512i) -> [__m512i; 2] {
        // SAFETY: `self` proves the features.
        unsafe {
            [
                _mm512_permutex2var_epi8(even, self.load(&ZIP[0]), odd),
                _mm512_permutex2var_epi8(even, self.load(&ZIP[1]), odd),
            ]
        }
    }

    #[inline(always)]
    fn rotate_words(self, vector: __m512i, counts: [u16; 4]) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe {
            let [a, b, c, d] = counts.map(i64::from);
            _mm512_shldv_epi16(vector, vector, _mm512_set1_epi64(a | b << 16 | c << 32 | d << 48))
        }
    }
}
