//! Chains of tiers for the byte in which a mantissa ends.
//!
//! A sum of widened values is longer than they are by as many bits as their exponents differ. So
//! the byte after their mantissas is some noise, then a one, then zeros. Call the number of bits
//! down to that one its *length*. Short bytes are commonest, but long ones are too many for any
//! dictionary. Here each tier takes out the top bits that are noise in every byte that reaches it,
//! after which all bytes of the next few lengths fit a small dictionary exactly.

use super::{BIT, Candidate, Histogram, Prices};
use crate::tiers::{Chain, MAX_CODE_BITS, Tier};

pub fn cheapest_chain(histogram: &Histogram, prices: Prices) -> Candidate {
    // How many bytes of the sample are longer than each length.
    let longer: [u32; 9] = std::array::from_fn(|length| {
        let within = histogram.counts().iter().step_by(256 >> length);
        histogram.total() - within.map(|&count| u32::from(count)).sum::<u32>()
    });

    // For each length, the cost of the longer bytes without that many top bits, and the bits of
    // their first tier.
    let mut best = [(0, 0); 9];
    for length in (0..8).rev() {
        best[length] = ((8 - length as u32) * BIT * longer[length], 0);
        for bits in 1..=MAX_CODE_BITS.min(8 - length as u8) {
            let next = length + usize::from(bits);
            let literals = u32::from(bits) * BIT * longer[next];
            let cost = prices.tier(bits, longer[length]) + literals + best[next].0;
            best[length] = best[length].min((cost, bits));
        }
    }

    // The first tier takes some top bits out of every byte, and tells whether the rest is zero.
    let first = prices.tier(1, histogram.total());
    let cost = |length: usize| first + length as u32 * BIT * histogram.total() + best[length].0;
    let shortest = (0..8).min_by_key(|&length| cost(length)).unwrap_or(0);

    let mut chain = Chain::default();
    chain[0] = Tier::new(top_bits(shortest), 1, [0].into_iter());
    let mut length = shortest;
    for tier in &mut chain[1..] {
        let bits = best[length].1;
        let next = length + usize::from(bits);
        *tier = Tier::new(top_bits(length), bits, (1..1 << bits).map(|code| code << (8 - next)));
        length = next;
    }
    Candidate { chain, cost: cost(shortest) }
}

fn top_bits(count: usize) -> u8 {
    !u8::MAX.unbounded_shr(count as u32)
}
