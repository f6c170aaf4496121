//! What a benchmark sends. A transport that compresses is only as fast as its data allows.

use serde::{Deserialize, Serialize};
use std::f64::consts::TAU;
use std::sync::LazyLock;
use weft_collectives::{DataType, bf16};

const WORD: usize = size_of::<u64>();

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Data {
    /// Random bits, which do not compress
    #[default]
    Random,
    /// Gaussian bf16, like weights and activations
    Bf16,
    /// The same values widened to fp32, like gradients under bf16 autocast
    Bf16InFp32,
    /// Gaussian fp32, like gradients with no autocast
    Fp32,
    /// Zeros, which compress best of all
    Zeros,
}

impl Data {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Random => "random bits, which do not compress",
            Self::Bf16 => "Gaussian bf16",
            Self::Bf16InFp32 => "Gaussian bf16 widened to fp32",
            Self::Fp32 => "Gaussian fp32",
            Self::Zeros => "zeros",
        }
    }

    /// The type of its elements, unless it suits any.
    pub fn datatype(self) -> Option<DataType> {
        match self {
            Self::Random | Self::Zeros => None,
            Self::Bf16 => Some(DataType::Bf16),
            Self::Bf16InFp32 | Self::Fp32 => Some(DataType::F32),
        }
    }

    /// An endless sequence of it. The two ends of a connection get the same one from one `seed`.
    pub fn sequence(self, seed: usize) -> Sequence {
        Sequence { data: self, key: hash(seed as u64) }
    }
}

#[derive(Clone, Copy)]
pub struct Sequence {
    data: Data,
    key: u64,
}

impl Sequence {
    /// Eight bytes of elements, the first in the lowest bits.
    pub fn word(self, index: usize) -> u64 {
        const UPPER_HALVES: u64 = 0xffff_0000_ffff_0000;
        let noise = hash(self.key.wrapping_add(index as u64));
        match self.data {
            Data::Random => noise,
            Data::Bf16 => to_gaussians(noise),
            Data::Bf16InFp32 => to_gaussians(noise) & UPPER_HALVES,
            Data::Fp32 => to_gaussians(noise) & UPPER_HALVES | noise & !UPPER_HALVES,
            Data::Zeros => 0,
        }
    }

    /// Fills `bytes` from the sequence's start.
    pub fn write(self, bytes: &mut [u8]) {
        let (words, tail) = bytes.as_chunks_mut::<WORD>();
        for (index, word) in words.iter_mut().enumerate() {
            *word = self.word(index).to_le_bytes();
        }
        tail.copy_from_slice(&self.word(words.len()).to_le_bytes()[..tail.len()]);
    }

    pub fn starts_with(self, bytes: &[u8]) -> bool {
        let (words, tail) = bytes.as_chunks::<WORD>();
        words.iter().enumerate().all(|(index, word)| *word == self.word(index).to_le_bytes())
            && self.word(words.len()).to_le_bytes().starts_with(tail)
    }
}

/// SplitMix64's output for a counter.
pub fn hash(counter: u64) -> u64 {
    let mut bits = counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// Turns each 16 bits of `noise` into a Gaussian bf16.
fn to_gaussians(noise: u64) -> u64 {
    let table = &**GAUSSIANS;
    let lane = |shift: u32| u64::from(table[usize::from((noise >> shift) as u16)]) << shift;
    lane(0) | lane(16) | lane(32) | lane(48)
}

/// Drawn by Box and Muller's method. Two hosts' logarithms may differ in their last bit, which is
/// 45 bits below any that a bf16 keeps.
static GAUSSIANS: LazyLock<Vec<u16>> = LazyLock::new(|| {
    /// The spread that GPT-2's weights start with.
    const DEVIATION: f64 = 0.02;
    let uniform = |bits: u32| (f64::from(bits) + 0.5) / 2f64.powi(32);
    let draw = |bits: u64| {
        let (radius, angle) = (uniform((bits >> 32) as u32), uniform(bits as u32));
        let value = DEVIATION * (-2.0 * radius.ln()).sqrt() * (TAU * angle).cos();
        bf16::from_f32(value as f32).to_bits()
    };
    (0..1 << 16).map(hash).map(draw).collect()
});

/// The most that `bytes` shrink by if each byte of a `width`-byte element is coded by its frequency.
#[cfg(test)]
pub fn ratio_by_planes(bytes: &[u8], width: usize) -> f64 {
    let count = (bytes.len() / width) as f64;
    let bits_of_plane = |plane: usize| {
        let mut seen = [0u32; 256];
        bytes[plane..].iter().step_by(width).for_each(|&byte| seen[usize::from(byte)] += 1);
        let shares = seen.into_iter().filter(|&n| n > 0).map(|n| f64::from(n) / count);
        shares.map(|share| share * share.recip().log2()).sum::<f64>()
    };
    8.0 * width as f64 / (0..width).map(bits_of_plane).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::ValueEnum;

    #[test]
    fn each_kind_compresses_as_its_tensors_do() {
        for (data, width, ratios) in [
            (Data::Random, 4, 1.0..1.001),
            (Data::Bf16, 2, 1.45..1.55),
            (Data::Bf16InFp32, 4, 2.9..3.1),
            (Data::Fp32, 4, 1.17..1.23),
        ] {
            let mut bytes = vec![0; 1 << 20];
            data.sequence(1).write(&mut bytes);
            let ratio = ratio_by_planes(&bytes, width);
            assert!(ratios.contains(&ratio), "{data:?}: {ratio}");
        }
    }

    #[test]
    fn any_changed_byte_and_any_other_seed_shows() {
        for &data in Data::value_variants() {
            for len in 0..20 {
                let (sequence, mut bytes) = (data.sequence(7), vec![0xfe; len]);
                sequence.write(&mut bytes);
                assert!(sequence.starts_with(&bytes));
                assert!(len < WORD || data == Data::Zeros || !data.sequence(8).starts_with(&bytes));
                for at in 0..len {
                    bytes[at] ^= 1;
                    assert!(!sequence.starts_with(&bytes), "{data:?}: byte {at} of {len}");
                    bytes[at] ^= 1;
                }
            }
        }
    }

    /// Hosts check each other's messages, so this must hold on every platform and in every release.
    #[test]
    fn the_gaussians_are_the_same_everywhere() {
        let digest = GAUSSIANS.iter().fold(0, |digest, &bits| hash(digest ^ u64::from(bits)));
        assert_eq!(digest, 10_182_349_581_006_965_694);
    }
}
