//! Chains of tiers that give the commonest bytes the shortest codes. They suit exponents.

use super::{BIT, Candidate, Histogram, Prices};
use crate::simd::{LANES, Simd};
use crate::tiers::{Chain, MAX_CODE_BITS, Tier};

/// How many of the commonest bytes are considered.
const RANKS: usize = 40;

/// The bytes of a sample, commonest first.
pub struct Ranking {
    /// A count above a byte.
    entries: [u32; 256],
    len: usize,
    total: u32,
}

impl Ranking {
    #[inline(always)]
    pub fn of(simd: impl Simd, histogram: &Histogram) -> Self {
        let counts = histogram.counts();
        let mut ranking = Self { entries: [0; 256], len: 0, total: histogram.total() };
        // Sorting is the slowest part of planning, so where many bytes were seen, the rarest are
        // dropped before it.
        let seen = counts.iter().map(|&count| u16::from(count > 0)).sum::<u16>();
        let least = 1 + seen / RANKS as u16;
        for (index, row) in counts.as_chunks::<LANES>().0.iter().enumerate() {
            let mut common = simd.bit(simd.load(&row.map(|count| u8::from(count >= least))), 0);
            while common != 0 {
                let byte = index * LANES + common.trailing_zeros() as usize;
                common &= common - 1;
                ranking.entries[ranking.len] = u32::from(counts[byte]) << 8 | byte as u32;
                ranking.len += 1;
            }
        }
        ranking.entries[..ranking.len].sort_unstable_by(|a, b| b.cmp(a));
        ranking
    }

    /// A byte and its count, which is zero if no byte stands out.
    pub fn commonest(&self) -> (u8, u32) {
        (self.symbol(0), self.count(0))
    }

    fn symbol(&self, rank: usize) -> u8 {
        self.entries[rank] as u8
    }

    fn count(&self, rank: usize) -> u32 {
        self.entries[rank] >> 8
    }

    /// The histogram must have forgotten the low `noisy_bits`, which become literals.
    pub fn cheapest_chain(&self, noisy_bits: u32, prices: Prices) -> Candidate {
        let ranks = self.len.min(RANKS);
        let ranked: u32 = (0..ranks).map(|rank| self.count(rank)).sum();
        // Bytes that were seen once stand partly for others, which were missed and will escape.
        let missed = (0..ranks).filter(|&rank| self.count(rank) == 1).count() as u32 / 2;
        let mut remaining = self.total - ranked + missed;
        let uncoded = (8 - noisy_bits) * BIT;

        // For each rank, the cost of the bytes from there on, and the bits of their first tier.
        let mut best = [(uncoded * remaining, 0); RANKS + Tier::capacity(MAX_CODE_BITS)];
        for rank in (0..ranks).rev() {
            remaining += self.count(rank);
            best[rank] = (uncoded * remaining, 0);
            for bits in 1..=MAX_CODE_BITS {
                let cost = prices.tier(bits, remaining) + best[rank + Tier::capacity(bits)].0;
                best[rank] = best[rank].min((cost, bits));
            }
        }

        let mut chain = Chain::default();
        let mut symbols = self.symbols(noisy_bits);
        let mut rank = 0;
        for tier in &mut chain {
            let bits = best[rank].1;
            *tier = Tier::new((1 << noisy_bits) - 1, bits, &mut symbols);
            rank += Tier::capacity(bits);
        }
        Candidate { chain, cost: best[0].0 + noisy_bits * BIT * self.total }
    }

    /// Distinct bytes, enough for any chain: the ranked ones, and then the likeliest of the rest.
    fn symbols(&self, noisy_bits: u32) -> impl Iterator<Item = u8> {
        let ranked = (0..self.len).map(|rank| self.symbol(rank));
        // Exponents thin out slowly below the commonest, and stop short above it. Rotating the
        // distance keeps the noisy bits clear for as long as such bytes last.
        let below = (1..=u8::MAX)
            .map(move |distance| self.symbol(0).wrapping_sub(distance.rotate_left(noisy_bits)));
        let taken = ranked.clone();
        ranked.chain(below.filter(move |&byte| taken.clone().all(|symbol| symbol != byte)))
    }
}
