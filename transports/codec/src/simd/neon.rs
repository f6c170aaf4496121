//! NEON on little-endian Arm64. A vector is four registers.
//!
//! NEON is part of that target's baseline, so closures here are compiled with it too.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::array::from_fn;

use super::shuffles::{COMPRESS, expand_16, packed_before};
use super::{Row, Simd};

type Vector = [uint8x16_t; 4];

/// In each of 8 lanes, its own bit of their mask.
const OWN_BITS: u64 = 0x8040_2010_0804_0201;

/// Made only by [`Self::detect`].
#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("neon");
        present.then_some(Self(()))
    }
}

impl Simd for Neon {
    type Vector = Vector;

    #[inline(always)]
    fn outlined<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch cannot fault, and changes nothing that a program can see.
        unsafe {
            asm!(
                "prfm pldl2keep, [{}]",
                in(reg) address,
                options(readonly, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn load(self, row: &Row) -> Vector {
        // SAFETY: `self` proves the features, and a row is four registers long.
        unsafe { from_fn(|i| vld1q_u8(row.as_ptr().add(16 * i))) }
    }

    #[inline(always)]
    fn store(self, vector: Vector, row: &mut Row) {
        // SAFETY: `self` proves the features, and a row is four registers long.
        unsafe {
            for (i, quarter) in vector.into_iter().enumerate() {
                vst1q_u8(row.as_mut_ptr().add(16 * i), quarter);
            }
        }
    }

    #[inline(always)]
    fn splat(self, byte: u8) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe { [vdupq_n_u8(byte); 4] }
    }

    #[inline(always)]
    fn and(self, a: Vector, b: Vector) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe { from_fn(|i| vandq_u8(a[i], b[i])) }
    }

    #[inline(always)]
    fn or(self, a: Vector, b: Vector) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe { from_fn(|i| vorrq_u8(a[i], b[i])) }
    }

    #[inline(always)]
    fn equal(self, a: Vector, b: Vector) -> u64 {
        // SAFETY: `self` proves the features.
        unsafe { to_mask(from_fn(|i| vceqq_u8(a[i], b[i]))) }
    }

    #[inline(always)]
    fn bit(self, vector: Vector, bit: usize) -> u64 {
        // SAFETY: `self` proves the features.
        unsafe { to_mask(from_fn(|i| vtstq_u8(vector[i], vdupq_n_u8(1 << bit)))) }
    }

    #[inline(always)]
    fn or_where(self, vector: Vector, mask: u64, bits: u8) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe {
            let mask = vreinterpretq_u8_u64(vdupq_n_u64(mask));
            let own_bit = vreinterpretq_u8_u64(vdupq_n_u64(OWN_BITS));
            let chosen = from_fn(|i| {
                let own_byte = vcombine_u8(vdup_n_u8(2 * i as u8), vdup_n_u8(2 * i as u8 + 1));
                vtstq_u8(vqtbl1q_u8(mask, own_byte), own_bit)
            });
            self.or(vector, self.and(chosen, self.splat(bits)))
        }
    }

    #[inline(always)]
    fn or_where_equal(self, vector: Vector, keys: Vector, key: u8, bits: u8) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe {
            let chosen = from_fn(|i| vceqq_u8(keys[i], vdupq_n_u8(key)));
            self.or(vector, self.and(chosen, self.splat(bits)))
        }
    }

    #[inline(always)]
    fn lookup(self, table: &[u8; 16], indices: Vector) -> Vector {
        // SAFETY: `self` proves the features, and the table has the 16 bytes that are read.
        unsafe {
            let table = vld1q_u8(table.as_ptr());
            from_fn(|i| vqtbl1q_u8(table, indices[i]))
        }
    }

    #[inline(always)]
    fn compress(self, vector: Vector, mask: u64, row: &mut Row) {
        // SAFETY: `self` proves the features.
        // Each access is of 8 bytes, and at most 56 are packed before the last store.
        unsafe {
            // One count of all eight bytes, and a product whose byte `i` sums those before `i`.
            let counts = vget_lane_u64::<0>(vreinterpret_u64_u8(vcnt_u8(vcreate_u8(mask))));
            let starts = counts.wrapping_mul(0x0101_0101_0101_0100).to_le_bytes();
            for (i, mask) in mask.to_le_bytes().into_iter().enumerate() {
                let quarter = vector[i / 2];
                let eight = if i % 2 == 0 { vget_low_u8(quarter) } else { vget_high_u8(quarter) };
                let kept = vtbl1_u8(eight, vld1_u8(COMPRESS[usize::from(mask)].as_ptr()));
                vst1_u8(row.as_mut_ptr().add(starts[i].into()), kept);
            }
        }
    }

    #[inline(always)]
    fn expand(self, row: &Row, mask: u64) -> Vector {
        // SAFETY: `self` proves the features.
        // Each load is of 16 bytes, and at most 48 are packed before the last.
        unsafe {
            from_fn(|i| {
                let packed = vld1q_u8(row.as_ptr().add(packed_before(mask, 16 * i)));
                let [low, high] = expand_16((mask >> (16 * i)) as u16);
                vqtbl1q_u8(packed, vcombine_u8(vcreate_u8(low), vcreate_u8(high)))
            })
        }
    }

    #[inline(always)]
    fn unzip(self, a: Vector, b: Vector) -> [Vector; 2] {
        // SAFETY: `self` proves the features.
        unsafe {
            let pairs = [(a[0], a[1]), (a[2], a[3]), (b[0], b[1]), (b[2], b[3])];
            [pairs.map(|(x, y)| vuzp1q_u8(x, y)), pairs.map(|(x, y)| vuzp2q_u8(x, y))]
        }
    }

    #[inline(always)]
    fn zip(self, even: Vector, odd: Vector) -> [Vector; 2] {
        // SAFETY: `self` proves the features.
        unsafe {
            [0, 2].map(|i| {
                let (first, second) =
                    (vzipq_u8(even[i], odd[i]), vzipq_u8(even[i + 1], odd[i + 1]));
                [first.0, first.1, second.0, second.1]
            })
        }
    }

    #[inline(always)]
    fn rotate_words(self, vector: Vector, counts: [u16; 4]) -> Vector {
        // SAFETY: `self` proves the features, and there are four counts to read.
        unsafe {
            let counts = vld1_u16(counts.as_ptr());
            let left = vreinterpretq_s16_u16(vcombine_u16(counts, counts));
            // A negative count shifts to the right.
            let right = vsubq_s16(left, vdupq_n_s16(16));
            vector.map(|quarter| {
                let words = vreinterpretq_u16_u8(quarter);
                vreinterpretq_u8_u16(vorrq_u16(vshlq_u16(words, left), vshlq_u16(words, right)))
            })
        }
    }
}

/// The mask of the lanes that are all ones. The others must be zero.
#[inline]
#[target_feature(enable = "neon")]
fn to_mask(chosen: Vector) -> u64 {
    let own_bit = vreinterpretq_u8_u64(vdupq_n_u64(OWN_BITS));
    let [a, b, c, d] = chosen.map(|quarter| vandq_u8(quarter, own_bit));
    let fours = vpaddq_u8(vpaddq_u8(a, b), vpaddq_u8(c, d));
    vgetq_lane_u64::<0>(vreinterpretq_u64_u8(vpaddq_u8(fours, fours)))
}
