//! A lossless codec for tensors, fast enough to sit in front of a network link.
//!
//! The mantissas of trained values are noise, but their exponents take few values, and numbers
//! that were widened from a shorter type end in zeros. So the codec finds the width of an element,
//! gathers the same byte of every element into a *plane*, and codes each plane on its own. Every
//! step works on 64 bytes at once.
//!
//! # Block format
//!
//! A block is the same on every instruction set, and does not record the length of its source,
//! which the caller carries. Integers are little-endian, and bit 0 of a map comes first.
//!
//! The source is cut into *chunks* of 16 KiB, the last of which may be shorter. Their encodings
//! follow one another, and nothing follows the last.
//!
//! | Field of a chunk | Bytes | Meaning |
//! |---|---|---|
//! | layout | 1 | Bits 0 to 3: the width of an element, which is 2, 4 or 8. Bit 4 + *i*: the element's 16-bit word *i* was rotated left by one, which moves a sign out of the way of its exponent. |
//! | map length | 1 | Up to 16. |
//! | zero map | map length | A bit for each *group* of 64 elements, set if it is all zeros and left out of the planes. Missing bits are clear. |
//! | planes | | One for each byte of an element, in order, unless every group was left out. |
//! | tail | | The bytes after the last whole group, as they are. |
//!
//! A plane begins with a byte that gives its kind.
//!
//! | Kind | What follows |
//! |---|---|
//! | 0, raw | The plane's bytes. |
//! | 1, sparse | The usual byte, a 16-bit count, and that many pairs: how many usual bytes to pass over, and the byte that comes next. |
//! | 2, tiered | Up to seven tiers. |
//!
//! A *tier* takes out the bits of each byte that are noise, and replaces the rest by a code of *b*
//! bits. Code 0 is an escape: the bytes that have it are the input of the next tier. The lengths
//! add up to nearly those of a Huffman code, but no code's position depends on the one before it.
//!
//! | Field of a tier | Bytes | Meaning |
//! |---|---|---|
//! | literal mask | 1 | The bits that are taken out. |
//! | literals | | A bit slice of the input for each bit of the mask, lowest first. |
//! | *b* | 1 | Up to 4. If it is 0, the plane ends here, and the literals are all there is of each byte. |
//! | dictionary | 2^*b* − 1 | The bytes for codes 1 and up. |
//! | codes | | A bit slice of the codes for each of their *b* bits, lowest first. |
//! | escapes | 2 | How many of the codes are 0. |
//!
//! A *bit slice* is a map of one bit from each of *n* values, padded to whole bytes. A byte is the
//! bitwise OR of its literals and of what its code stands for.

mod block;
mod chunk;
mod cursor;
mod layout;
mod plan;
mod plane;
mod prefetch;
mod probe;
#[cfg(test)]
mod samples;
mod simd;
mod slices;
mod sparse;
#[cfg(test)]
mod tests;
mod tiers;

use std::fmt;

pub use simd::InstructionSet;

/// The most bytes that one block can stand for.
pub const MAX_BLOCK: usize = 128 << 10;

/// A block is not the encoding of as many bytes as were asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

impl fmt::Display for Malformed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("malformed compressed block")
    }
}

impl std::error::Error for Malformed {}

/// Compresses `source` into the start of `block`, and returns the length that it took.
///
/// Returns `None` unless that saves a twelfth. Noise is recognised from a small sample, without
/// reading the rest. Either way, any of the first `source.len()` bytes of `block` may be changed.
///
/// # Panics
///
/// If `source` is longer than `block` or than [`MAX_BLOCK`].
pub fn compress(source: &[u8], block: &mut [u8]) -> Option<usize> {
    InstructionSet::best().compress(source, block)
}

/// Fills `out`, which must be as long as the source was, from exactly the bytes of one block.
///
/// No input makes it panic or take more than time linear in `out.len()`, and it never reads `out`.
/// After an error, part of `out` may have been written. A block has no checksum, so a damaged one
/// may also decode to other bytes.
pub fn decompress(block: &[u8], out: &mut [u8]) -> Result<(), Malformed> {
    InstructionSet::best().decompress(block, out)
}
