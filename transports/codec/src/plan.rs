//! Chooses how to code a plane, from a histogram of a sample of it.

use crate::simd::{LANES, Simd};
use crate::tiers::{Code, Dictionary, MAX_CODE_BITS, MAX_LITERAL_BITS};

/// About how many bytes of a plane are counted.
const SAMPLE: usize = 384;

/// How many of the commonest bytes a plan considers.
const RANKS: usize = 40;

/// Costs are in sixteenths of a bit, for the sample as a whole.
const BIT: u32 = 16;

/// What the time to pass a byte through one more tier is worth.
const TIER_TOLL: u32 = 1;

pub enum Plan {
    Sparse { usual: u8 },
    Tiered(Code),
}

impl Plan {
    /// `None` if `plane` is best left raw.
    #[inline(always)]
    pub fn from_sample(simd: impl Simd, plane: &[u8]) -> Option<Self> {
        // An odd step visits every column of a matrix whose rows are a power of two long.
        let step = (plane.len() / SAMPLE) | 1;
        let sampled = plane.len().div_ceil(step) as u32;
        if let Some(usual) = constant(simd, plane) {
            return Some(Self::Sparse { usual });
        }
        let mut histogram = Histogram::of(plane, step);
        let ranking = histogram.ranking(simd);
        // A pair costs 16 bits, against a tier's one for every byte and eight for an escape. The
        // two are level at an eighth, but pairs are slower.
        if sampled - ranking.count(0) <= sampled / 14 {
            return Some(Self::Sparse { usual: ranking.symbol(0) });
        }

        let (mut cost, mut code) = ranking.cheapest_code(0, sampled, plane.len());
        for literal_bits in 1..=MAX_LITERAL_BITS {
            // What is left needs two bits or so, and a code this short has little noise in it.
            if cost <= (u32::from(literal_bits).max(2) + 2) * BIT * sampled {
                break;
            }
            histogram.forget_bit(literal_bits - 1);
            let other = histogram.ranking(simd).cheapest_code(literal_bits, sampled, plane.len());
            if other.0 < cost {
                (cost, code) = other;
            }
        }
        (cost < (8 * BIT - BIT / 4) * sampled).then_some(Self::Tiered(code))
    }
}

/// The only byte in `plane`, if there is only one. This is common, and far quicker than counting.
#[inline(always)]
fn constant(simd: impl Simd, plane: &[u8]) -> Option<u8> {
    let first = *plane.first()?;
    for row in plane.as_chunks().0 {
        if simd.equal(simd.load(row), simd.splat(first)) != u64::MAX {
            return None;
        }
    }
    Some(first)
}

struct Histogram {
    counts: [u16; 256],
}

impl Histogram {
    fn of(plane: &[u8], step: usize) -> Self {
        // Two tables halve the chains of increments to one counter, which wait for each other.
        let mut tables = [[0u16; 256]; 2];
        let mut pairs = plane.chunks_exact(2 * step);
        for pair in &mut pairs {
            tables[0][usize::from(pair[0])] += 1;
            tables[1][usize::from(pair[step])] += 1;
        }
        for &byte in pairs.remainder().iter().step_by(step) {
            tables[0][usize::from(byte)] += 1;
        }
        Self { counts: std::array::from_fn(|byte| tables[0][byte] + tables[1][byte]) }
    }

    /// Counts every byte as if `bit` were clear. The bits below it must have been forgotten.
    fn forget_bit(&mut self, bit: u8) {
        for class in self.counts.chunks_exact_mut(2 << bit) {
            class[0] += std::mem::take(&mut class[1 << bit]);
        }
    }

    #[inline(always)]
    fn ranking(&self, simd: impl Simd) -> Ranking {
        let mut ranking = Ranking { entries: [0; 256], len: 0 };
        for (index, counts) in self.counts.as_chunks::<LANES>().0.iter().enumerate() {
            let seen = counts.map(|count| u8::from(count != 0));
            let mut seen = simd.bit(simd.load(&seen), 0);
            while seen != 0 {
                let byte = index * LANES + seen.trailing_zeros() as usize;
                seen &= seen - 1;
                ranking.entries[ranking.len] = u32::from(self.counts[byte]) << 8 | byte as u32;
                ranking.len += 1;
            }
        }
        ranking.entries[..ranking.len].sort_unstable_by(|a, b| b.cmp(a));
        ranking
    }
}

/// The bytes of a sample, commonest first.
struct Ranking {
    /// A count above a byte.
    entries: [u32; 256],
    len: usize,
}

impl Ranking {
    fn symbol(&self, rank: usize) -> u8 {
        self.entries[rank] as u8
    }

    fn count(&self, rank: usize) -> u32 {
        self.entries[rank] >> 8
    }

    /// The cheapest chain of tiers for a plane of `len` bytes, and its cost.
    fn cheapest_code(&self, literal_bits: u8, sampled: u32, len: usize) -> (u32, Code) {
        let ranks = self.len.min(RANKS);
        // Bytes that were seen once stand partly for others, which were missed and will escape.
        let missed = (0..ranks).filter(|&rank| self.count(rank) == 1).count() as u32 / 2;
        let mut remaining = missed + (ranks..self.len).map(|rank| self.count(rank)).sum::<u32>();
        let header_byte = 8 * BIT * sampled / len as u32;

        // For each rank, the cost of the bytes from there on, and the bits of their first tier.
        let mut best = [(8 * BIT * remaining, 0); RANKS + Dictionary::capacity(MAX_CODE_BITS)];
        for rank in (0..ranks).rev() {
            remaining += self.count(rank);
            best[rank] = (8 * BIT * remaining, 0);
            for bits in 1..=MAX_CODE_BITS {
                let cost = (u32::from(bits) * BIT + TIER_TOLL) * remaining
                    + Dictionary::overhead(bits) as u32 * header_byte
                    + best[rank + Dictionary::capacity(bits)].0;
                if cost < best[rank].0 {
                    best[rank] = (cost, bits);
                }
            }
        }

        let mut code = Code { literal_bits, ..Code::default() };
        let mut symbols = self.symbols(literal_bits);
        let mut rank = 0;
        for dictionary in &mut code.tiers {
            dictionary.bits = best[rank].1;
            let capacity = Dictionary::capacity(dictionary.bits);
            for (slot, symbol) in dictionary.symbols[1..][..capacity].iter_mut().zip(&mut symbols) {
                *slot = symbol;
            }
            rank += capacity;
        }
        (best[0].0 + u32::from(literal_bits) * BIT * sampled, code)
    }

    /// Every byte once: those of the sample in order, and then the likeliest of the others.
    fn symbols(&self, literal_bits: u8) -> impl Iterator<Item = u8> {
        let seen = (0..self.len).map(|rank| self.symbol(rank));
        // Exponents thin out slowly below the commonest, and stop short above it. Rotating the
        // distance keeps the literal bits clear for as long as such bytes last.
        let below = (1..=u8::MAX).map(move |distance| {
            self.symbol(0).wrapping_sub(distance.rotate_left(literal_bits.into()))
        });
        let unseen = seen.clone();
        seen.chain(below.filter(move |&byte| unseen.clone().all(|symbol| symbol != byte)))
    }
}
