//! Chooses how to code a plane, from a histogram of a sample of it.
//!
//! It uses only integers, so that every CPU makes the same choice.

mod histogram;
mod mantissa;
mod ranking;

#[cfg(test)]
pub use histogram::{SAMPLE, sampled_position};

use crate::simd::Simd;
use crate::tiers::{Chain, Tier};
use histogram::Histogram;
use ranking::Ranking;

/// Costs are in sixteenths of a bit, for the sample as a whole.
const BIT: u32 = 16;

/// What the time to pass a byte through one more tier is worth.
const TIER_TOLL: u32 = 1;

/// The most low bits that are tried as literals: fp8's mantissa and a sign.
const MAX_NOISY_BITS: u32 = 4;

pub enum Plan {
    Sparse { usual: u8 },
    Tiered(Chain),
}

struct Candidate {
    chain: Chain,
    cost: u32,
}

impl Plan {
    /// `None` if `plane`, which is not empty, is best left raw.
    #[inline(always)]
    pub fn from_sample(simd: impl Simd, plane: &[u8]) -> Option<Self> {
        let mut histogram = Histogram::of(plane);
        let sampled = histogram.total();
        let prices = Prices { byte: 8 * BIT * sampled / plane.len() as u32 };
        let ranking = Ranking::of(simd, &histogram);
        // A pair costs 16 bits, against a tier's one for every byte and eight for an escape. The
        // two are level at an eighth, but pairs are slower.
        let (usual, count) = ranking.commonest();
        if sampled - count <= sampled / 14 {
            return Some(Self::Sparse { usual });
        }

        // The end of a mantissa is only worth looking for where the commonest byte ends in zeros.
        let mut best = ranking.cheapest_chain(0, prices);
        if usual.trailing_zeros() >= 3
            && let as_mantissa = mantissa::cheapest_chain(&histogram, prices)
            && as_mantissa.cost < best.cost
        {
            best = as_mantissa;
        } else {
            for noisy_bits in 1..=MAX_NOISY_BITS {
                // Exponents take two or three bits, so a code this short holds no more noise.
                if best.cost <= (noisy_bits.max(2) + 2) * BIT * sampled {
                    break;
                }
                histogram.forget_bit(noisy_bits - 1);
                let other = Ranking::of(simd, &histogram).cheapest_chain(noisy_bits, prices);
                if other.cost < best.cost {
                    best = other;
                }
            }
        }
        (best.cost < (8 * BIT - BIT / 4) * sampled).then_some(Self::Tiered(best.chain))
    }
}

#[derive(Clone, Copy)]
struct Prices {
    /// The sample's share of one byte of a header.
    byte: u32,
}

impl Prices {
    /// The cost of a tier that `count` bytes of the sample reach, less its literals.
    fn tier(self, code_bits: u8, count: u32) -> u32 {
        // The padding of its bit slices is about two bytes more.
        let fixed = Tier::overhead(code_bits) as u32 + 2;
        (u32::from(code_bits) * BIT + TIER_TOLL) * count + fixed * self.byte
    }
}
