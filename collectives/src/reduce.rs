//! Reductions on the host. `kernels/reduce.cu` gives the same bits on a GPU.
//!
//! The loops are plain and branch-free, and compiled once for each instruction set.

use crate::call::{DataType, Operator};

/// One step of a reduction, without its buffers.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    pub datatype: DataType,
    /// `Average` is a sum that is then divided, so all but its last step are a `Sum`.
    pub operator: Operator,
    pub ranks: u32,
}

/// Combines `len` bytes of `left` and `right` into `to`.
///
/// # Safety
/// Each must be valid for `len` bytes. `to` may equal an operand, and must not otherwise overlap.
pub unsafe fn reduce(how: Reduction, to: *mut u8, left: *const u8, right: *const u8, len: usize) {
    // SAFETY: the buffers are valid for `len` bytes, and equal or apart.
    unsafe { by_processor(how, Nans::Win, Buffers { to, left, right, len }) }
}

/// As [`reduce`], except that the maximum or minimum of a NaN and a number is the number. That is
/// what NCCL's kernels give, and its results must not depend on which algorithm it picks.
///
/// # Safety
/// As for [`reduce`].
pub unsafe fn reduce_as_nccl(
    how: Reduction,
    to: *mut u8,
    left: *const u8,
    right: *const u8,
    len: usize,
) {
    // SAFETY: the buffers are valid for `len` bytes, and equal or apart.
    unsafe { by_processor(how, Nans::Lose, Buffers { to, left, right, len }) }
}

/// How a NaN fares against a number, in a maximum or minimum.
#[derive(Clone, Copy, PartialEq)]
enum Nans {
    Win,
    Lose,
}

/// The functions below are unsafe because they take these on the terms of [`reduce`].
#[derive(Clone, Copy)]
struct Buffers {
    to: *mut u8,
    left: *const u8,
    right: *const u8,
    len: usize,
}

impl Buffers {
    /// All but the first `bytes`.
    #[inline(always)]
    fn after(self, bytes: usize) -> Self {
        let (left, right) = (self.left.wrapping_add(bytes), self.right.wrapping_add(bytes));
        Self { to: self.to.wrapping_add(bytes), left, right, len: self.len - bytes }
    }
}

unsafe fn by_processor(how: Reduction, nans: Nans, buffers: Buffers) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        let is_f16_sum = how.datatype == DataType::F16 && how.operator == Operator::Sum;
        // SAFETY: the buffers are valid for `len` bytes, and equal or apart. The processor has each
        // feature that is used.
        return unsafe {
            if is_f16_sum && is_x86_feature_detected!("f16c") {
                sum_with_f16c(buffers)
            } else {
                with_avx2(how, nans, buffers)
            }
        };
    }
    // SAFETY: the buffers are valid for `len` bytes, and equal or apart.
    unsafe { by_type(how, nans, buffers) }
}

/// The compiler does not find these conversions, which take one instruction in place of a dozen.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn sum_with_f16c(buffers: Buffers) {
    use std::arch::x86_64::*;
    const VECTOR: usize = size_of::<__m128i>();
    let Buffers { to, left, right, len } = buffers;
    let (whole, nan) = (len - len % VECTOR, _mm256_castsi256_ps(_mm256_set1_epi32(i32::MAX)));
    // SAFETY: every offset is below `len`, and each vector is read before it is written.
    unsafe {
        for at in (0..whole).step_by(VECTOR) {
            let widen = |from: *const u8| _mm256_cvtph_ps(_mm_loadu_si128(from.add(at).cast()));
            let sum = _mm256_add_ps(widen(left), widen(right));
            let sum = _mm256_blendv_ps(sum, nan, _mm256_cmp_ps::<_CMP_UNORD_Q>(sum, sum));
            _mm_storeu_si128(to.add(at).cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(sum));
        }
        each(buffers.after(whole), F16::sum);
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn with_avx2(how: Reduction, nans: Nans, buffers: Buffers) {
    // SAFETY: the buffers are valid for `len` bytes, and equal or apart.
    unsafe { by_type(how, nans, buffers) }
}

#[inline(always)]
unsafe fn by_type(how: Reduction, nans: Nans, buffers: Buffers) {
    // SAFETY: the buffers are valid for `len` bytes, and equal or apart.
    unsafe {
        match how.datatype {
            DataType::I8 => by_operator::<i8>(how, nans, buffers),
            DataType::U8 => by_operator::<u8>(how, nans, buffers),
            DataType::I32 => by_operator::<i32>(how, nans, buffers),
            DataType::U32 => by_operator::<u32>(how, nans, buffers),
            DataType::I64 => by_operator::<i64>(how, nans, buffers),
            DataType::U64 => by_operator::<u64>(how, nans, buffers),
            DataType::F16 => by_operator::<F16>(how, nans, buffers),
            DataType::F32 => by_operator::<f32>(how, nans, buffers),
            DataType::F64 => by_operator::<f64>(how, nans, buffers),
            DataType::Bf16 if how.operator == Operator::Sum => sum_bf16(buffers),
            DataType::Bf16 => by_operator::<Bf16>(how, nans, buffers),
        }
    }
}

/// Two to a word, each widens where it lies, and no vector has to be shuffled.
#[inline(always)]
unsafe fn sum_bf16(buffers: Buffers) {
    let pair = |a: u32, b: u32| {
        let half = |shift: u32| {
            let sum = Bf16((a >> shift) as u16).sum(Bf16((b >> shift) as u16));
            u32::from(sum.0) << shift
        };
        half(0) | half(16)
    };
    let whole = buffers.len - buffers.len % size_of::<u32>();
    // SAFETY: the buffers are valid for `len` bytes, and equal or apart.
    unsafe {
        each(buffers, pair);
        each(buffers.after(whole), Bf16::sum);
    }
}

#[inline(always)]
unsafe fn by_operator<T: Number>(how: Reduction, nans: Nans, buffers: Buffers) {
    // SAFETY: the buffers are valid for `len` bytes, and equal or apart.
    unsafe {
        match how.operator {
            Operator::Sum => each(buffers, T::sum),
            Operator::Product => each(buffers, T::product),
            Operator::Max if nans == Nans::Lose => each(buffers, T::greater_number),
            Operator::Min if nans == Nans::Lose => each(buffers, T::lesser_number),
            Operator::Max => each(buffers, T::greater),
            Operator::Min => each(buffers, T::lesser),
            Operator::Average => each(buffers, |a: T, b| a.average(b, how.ranks)),
        }
    }
}

#[inline(always)]
unsafe fn each<T: Copy>(buffers: Buffers, combine: impl Fn(T, T) -> T) {
    /// Reading a whole batch before writing it spares the compiler from proving that `to` is apart.
    const BATCH: usize = 32;
    let (to, left, right) =
        (buffers.to.cast::<T>(), buffers.left.cast::<T>(), buffers.right.cast::<T>());
    let count = buffers.len / size_of::<T>();
    let batched = count - count % BATCH;
    // SAFETY: every index is below `count`, and any bits are a valid number.
    unsafe {
        for at in (0..batched).step_by(BATCH) {
            let mut batch = left.add(at).cast::<[T; BATCH]>().read_unaligned();
            let other = right.add(at).cast::<[T; BATCH]>().read_unaligned();
            for index in 0..BATCH {
                batch[index] = combine(batch[index], other[index]);
            }
            to.add(at).cast::<[T; BATCH]>().write_unaligned(batch);
        }
        for at in batched..count {
            let (a, b) = (left.add(at).read_unaligned(), right.add(at).read_unaligned());
            to.add(at).write_unaligned(combine(a, b));
        }
    }
}

trait Number: Copy {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
    fn lesser(self, other: Self) -> Self;
    fn average(self, other: Self, ranks: u32) -> Self;

    #[inline(always)]
    fn greater_number(self, other: Self) -> Self {
        self.greater(other)
    }

    #[inline(always)]
    fn lesser_number(self, other: Self) -> Self {
        self.lesser(other)
    }
}

macro_rules! integers {
    ($($integer:ty: $wide:ty),*) => {$(
        impl Number for $integer {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                self.max(other)
            }

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline(always)]
            fn average(self, other: Self, ranks: u32) -> Self {
                (self.wrapping_add(other) as $wide / ranks as $wide) as Self
            }
        }
    )*};
}
// Vector units divide only floats. These are wide enough that the quotient truncates correctly.
integers!(i8: f32, u8: f32, i32: f64, u32: f64, i64: i64, u64: u64);

/// A float that is computed as `Wide`. Processors disagree about the bits of a NaN, so `narrow`
/// gives only one: all ones but the sign.
trait Float: Copy {
    type Wide;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

macro_rules! floats {
    ($($float:ty: $wide:ty),*) => {$(
        impl Number for $float {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                Self::narrow(Float::widen(self) + Float::widen(other))
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                Self::narrow(Float::widen(self) * Float::widen(other))
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                let (a, b) = (Float::widen(self), Float::widen(other));
                Self::narrow(if (b > a) | b.is_nan() { b } else { a })
            }

            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                let (a, b) = (Float::widen(self), Float::widen(other));
                Self::narrow(if (b < a) | b.is_nan() { b } else { a })
            }

            #[inline(always)]
            fn greater_number(self, other: Self) -> Self {
                let (a, b) = (Float::widen(self), Float::widen(other));
                Self::narrow(if (b > a) | a.is_nan() { b } else { a })
            }

            #[inline(always)]
            fn lesser_number(self, other: Self) -> Self {
                let (a, b) = (Float::widen(self), Float::widen(other));
                Self::narrow(if (b < a) | a.is_nan() { b } else { a })
            }

            #[inline(always)]
            fn average(self, other: Self, ranks: u32) -> Self {
                Self::narrow((Float::widen(self) + Float::widen(other)) / ranks as $wide)
            }
        }
    )*};
}
floats!(F16: f32, Bf16: f32, f32: f32, f64: f64);

macro_rules! native_floats {
    ($($float:ty: $bits:ty),*) => {$(
        impl Float for $float {
            type Wide = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn narrow(wide: Self) -> Self {
                Self::from_bits(if wide.is_nan() { <$bits>::MAX >> 1 } else { wide.to_bits() })
            }
        }
    )*};
}
native_floats!(f32: u32, f64: u64);

const NAN_16: u16 = u16::MAX >> 1;

/// A `bf16`. The `half` crate converts with branches and calls, which stop vectorisation.
#[derive(Clone, Copy)]
struct Bf16(u16);

impl Float for Bf16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let bits = wide.to_bits();
        let to_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
        Self(if wide.is_nan() { NAN_16 } else { to_even as u16 })
    }
}

/// An `f16`.
#[derive(Clone, Copy)]
struct F16(u16);

impl F16 {
    /// The difference between the exponent biases of `f32` and `f16`, in place.
    const REBIAS: u32 = (127 - 15) << 23;
    /// In an `f32` of this size, the last bit is worth as much as that of a subnormal `f16`.
    const SUBNORMAL_SCALE: f32 = 0.5;
}

impl Float for F16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        let (sign, magnitude) = (u32::from(self.0 & 0x8000) << 16, u32::from(self.0 & 0x7fff));
        let scale = Self::SUBNORMAL_SCALE;
        let subnormal = (f32::from_bits(scale.to_bits() | magnitude) - scale).to_bits();
        let rebias = if magnitude >= 0x7c00 { 2 * Self::REBIAS } else { Self::REBIAS };
        f32::from_bits(
            sign | if magnitude < 0x400 { subnormal } else { (magnitude << 13) + rebias },
        )
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let (sign, magnitude) = (wide.to_bits() >> 16 & 0x8000, wide.abs().to_bits());
        let scale = Self::SUBNORMAL_SCALE;
        let subnormal = (wide.abs() + scale).to_bits().wrapping_sub(scale.to_bits());
        let to_even = (magnitude + 0xfff + (magnitude >> 13 & 1)).wrapping_sub(Self::REBIAS) >> 13;
        let is_subnormal = magnitude < Self::REBIAS + (1 << 23);
        let rounded = if is_subnormal { subnormal } else { to_even.min(0x7c00) };
        Self(if wide.is_nan() { NAN_16 } else { (sign | rounded) as u16 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use half::{bf16, f16};

    #[test]
    fn every_short_float_widens_as_in_the_half_crate() {
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
        for bits in 0..=u16::MAX {
            assert!(same(Float::widen(F16(bits)), f16::from_bits(bits).to_f32()), "{bits:#x}");
            assert!(same(Float::widen(Bf16(bits)), bf16::from_bits(bits).to_f32()), "{bits:#x}");
        }
    }

    #[test]
    fn the_quick_sums_of_short_floats_give_the_bits_of_the_plain_one() {
        // An odd number, so that some are left over for the plain loop.
        let left: Vec<u16> = (0..=u16::MAX).chain([0x3c01; 7]).collect();
        for turn in [0, 1, 0x3ff, 0x1401, 0x7fff, 0x8000, 0x8001, 0xabcd] {
            let right: Vec<_> = left.iter().map(|bits| bits.wrapping_add(turn)).collect();
            for datatype in [DataType::F16, DataType::Bf16] {
                let (how, mut sums) =
                    (Reduction { datatype, operator: Operator::Sum, ranks: 2 }, left.clone());
                let to = sums.as_mut_ptr().cast();
                // SAFETY: all three have this length, and `to` is the left one.
                unsafe { reduce(how, to, to, right.as_ptr().cast(), 2 * right.len()) };
                let plain = left.iter().zip(&right).map(|(&a, &b)| match datatype {
                    DataType::F16 => F16(a).sum(F16(b)).0,
                    _ => Bf16(a).sum(Bf16(b)).0,
                });
                assert!(plain.eq(sums), "{datatype:?}, {turn:#x}");
            }
        }
    }

    #[test]
    fn values_at_and_beside_every_tie_narrow_as_in_the_half_crate() {
        let ties = (0..=u32::MAX).step_by(1 << 12);
        for bits in ties.flat_map(|tie| [tie.wrapping_sub(1), tie, tie + 1]) {
            let wide = f32::from_bits(bits);
            let expected = match wide.is_nan() {
                true => (NAN_16, NAN_16),
                false => (f16::from_f32(wide).to_bits(), bf16::from_f32(wide).to_bits()),
            };
            assert_eq!((F16::narrow(wide).0, Bf16::narrow(wide).0), expected, "{bits:#x}");
        }
    }
}
