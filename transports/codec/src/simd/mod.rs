//! The vector operations that the codec is written in, and the choice of who performs them.
//!
//! All of the crate's `unsafe` is below this module.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
mod portable;
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
mod shuffles;

use crate::{Malformed, block};

/// The bytes in a vector. A `u64` mask has a bit for each, with the first byte's lowest.
pub const LANES: usize = 64;

/// A vector's bytes in memory.
pub type Row = [u8; LANES];

#[inline(always)]
pub fn row_at(bytes: &[u8], offset: usize) -> &Row {
    bytes[offset..offset + LANES].try_into().expect("the range is a row long")
}

#[inline(always)]
pub fn row_at_mut(bytes: &mut [u8], offset: usize) -> &mut Row {
    (&mut bytes[offset..offset + LANES]).try_into().expect("the range is a row long")
}

/// Operations on [`LANES`] bytes. A value of the type proves that the CPU has its instructions.
///
/// Those are only emitted in line within [`Self::outlined`]. So every function that takes a `Simd`
/// is `#[inline(always)]`, and does not use it in a closure that might stay out of line.
pub trait Simd: Copy {
    type Vector: Copy;

    /// Runs `body`, which must be `#[inline(always)]`, in a function with these instructions.
    fn outlined<R>(self, body: impl FnOnce() -> R) -> R;

    /// Hints that the cache line at `address`, which need not be valid, is wanted soon.
    fn prefetch(self, address: *const u8);

    fn load(self, row: &Row) -> Self::Vector;
    fn store(self, vector: Self::Vector, row: &mut Row);
    fn splat(self, byte: u8) -> Self::Vector;
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// The lanes in which `a` and `b` are equal.
    fn equal(self, a: Self::Vector, b: Self::Vector) -> u64;

    /// The lanes that have bit number `bit` set.
    fn bit(self, vector: Self::Vector, bit: usize) -> u64;

    /// Sets `bits` in the lanes of `mask`.
    fn or_where(self, vector: Self::Vector, mask: u64, bits: u8) -> Self::Vector;

    /// Sets `bits` in the lanes in which `keys` has `key`.
    fn or_where_equal(
        self,
        vector: Self::Vector,
        keys: Self::Vector,
        key: u8,
        bits: u8,
    ) -> Self::Vector;

    /// The entries of `table` at `indices`, which are below 16.
    fn lookup(self, table: &[u8; 16], indices: Self::Vector) -> Self::Vector;

    /// Packs the lanes of `mask` at the start of `row`, and may change the rest of it.
    fn compress(self, vector: Self::Vector, mask: u64, row: &mut Row);

    /// Spreads the first bytes of `row` over the lanes of `mask`. The other lanes are zero.
    fn expand(self, row: &Row, mask: u64) -> Self::Vector;

    /// The even bytes, and the odd bytes, of `a` followed by `b`.
    fn unzip(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];

    /// Undoes [`Self::unzip`].
    fn zip(self, even: Self::Vector, odd: Self::Vector) -> [Self::Vector; 2];

    /// Rotates little-endian 16-bit word `i` left by `counts[i % 4]`, which is below 16.
    fn rotate_words(self, vector: Self::Vector, counts: [u16; 4]) -> Self::Vector;
}

/// An implementation of the codec that this CPU can run. All of them write the same blocks.
///
/// [`compress`](crate::compress) and [`decompress`](crate::decompress) use the best. The others
/// are there to be tested and measured.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet(Proof);

#[derive(Clone, Copy, Debug)]
enum Proof {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    Neon(neon::Neon),
    Portable(portable::Portable),
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`] of an [`InstructionSet`].
macro_rules! dispatch {
    ($set:expr, $simd:ident => $body:expr) => {
        match $set.0 {
            #[cfg(target_arch = "x86_64")]
            Proof::Avx512($simd) => dispatch!($simd => $body),
            #[cfg(target_arch = "x86_64")]
            Proof::Avx2($simd) => dispatch!($simd => $body),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Proof::Neon($simd) => dispatch!($simd => $body),
            Proof::Portable($simd) => dispatch!($simd => $body),
        }
    };
    ($simd:ident => $body:expr) => {
        $simd.outlined(#[inline(always)] || $body)
    };
}

impl InstructionSet {
    const PORTABLE: Self = Self(Proof::Portable(portable::Portable));

    /// Those that this CPU has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let proofs = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Proof::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Proof::Avx2),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            neon::Neon::detect().map(Proof::Neon),
            Some(Self::PORTABLE.0),
        ];
        proofs.into_iter().flatten().map(Self)
    }

    /// The fastest that this CPU has.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::PORTABLE)
    }

    /// Its usual name, such as `AVX2`.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Proof::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Proof::Avx2(_) => "AVX2",
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Proof::Neon(_) => "NEON",
            Proof::Portable(_) => "portable",
        }
    }

    /// [`compress`](crate::compress) with these instructions.
    pub fn compress(self, source: &[u8], block: &mut [u8]) -> Option<usize> {
        dispatch!(self, simd => block::compress(simd, source, block))
    }

    /// [`decompress`](crate::decompress) with these instructions.
    pub fn decompress(self, block: &[u8], out: &mut [u8]) -> Result<(), Malformed> {
        dispatch!(self, simd => block::decompress(simd, block, out))
    }
}
