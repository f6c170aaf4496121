//! A plane coded by a chain of small dictionaries, each taking what the one before let escape.

mod decode;
mod encode;

pub use decode::decode;
pub use encode::encode;

/// How many tiers of a plane may have a dictionary.
pub const MAX_TIERS: usize = 6;

/// A dictionary must fit one byte shuffle.
pub const MAX_CODE_BITS: u8 = 4;

/// The byte for each code. That for the escape, code 0, is zero.
type Symbols = [u8; 1 << MAX_CODE_BITS];

/// How to code a plane. The first tier with no code bits ends it.
pub type Chain = [Tier; MAX_TIERS];

#[derive(Clone, Copy, Default)]
pub struct Tier {
    /// The bits of each byte that are noise, and are taken out before it is looked up.
    literals: u8,
    code_bits: u8,
    symbols: Symbols,
}

impl Tier {
    /// Takes as many of `symbols` as have a code. To encode, they must be distinct.
    pub fn new(literals: u8, code_bits: u8, symbols: impl Iterator<Item = u8>) -> Self {
        let mut tier = Self { literals, code_bits, ..Self::default() };
        for (slot, symbol) in tier.symbols[1..1 << code_bits].iter_mut().zip(symbols) {
            *slot = symbol;
        }
        tier
    }

    /// How many bytes have a code of `code_bits` bits.
    pub const fn capacity(code_bits: u8) -> usize {
        (1 << code_bits) - 1
    }

    /// The bytes that a tier takes beside its bit slices.
    pub const fn overhead(code_bits: u8) -> usize {
        2 + Self::capacity(code_bits) + 2
    }
}

/// The lanes whose code is 0, given each bit of the codes.
#[inline(always)]
fn escaping<const BITS: usize>(words: [u64; BITS]) -> u64 {
    !words.iter().fold(0, |any, word| any | word)
}
