//! A plane coded by a chain of small dictionaries, each of which takes what the last one let escape.

use std::mem;

use crate::Malformed;
use crate::chunk::Escapes;
use crate::cursor::{Reader, TooLong, Writer};
use crate::simd::{LANES, Row, Simd, row_at, row_at_mut};

pub const MAX_TIERS: usize = 6;
/// A dictionary must fit one byte shuffle.
pub const MAX_CODE_BITS: u8 = 4;
pub const MAX_LITERAL_BITS: u8 = 4;

/// How to code a plane.
#[derive(Clone, Copy, Default)]
pub struct Code {
    /// How many low bits of each byte are noise, and stored as they are.
    pub literal_bits: u8,
    /// The tiers in use come first, and the rest have no bits.
    pub tiers: [Dictionary; MAX_TIERS],
}

#[derive(Clone, Copy, Default)]
pub struct Dictionary {
    pub bits: u8,
    /// The byte for each code. That for the escape, code 0, is zero.
    pub symbols: [u8; 1 << MAX_CODE_BITS],
}

impl Dictionary {
    /// How many bytes have a code of `bits` bits.
    pub const fn capacity(bits: u8) -> usize {
        (1 << bits) - 1
    }

    /// The bytes that a tier takes beside its codes.
    pub const fn overhead(bits: u8) -> usize {
        1 + Self::capacity(bits) + 2
    }
}

/// The length of the bit slices of `count` values.
fn slices_len(count: usize, bits: u8) -> usize {
    count.div_ceil(8) * usize::from(bits)
}

#[inline(always)]
pub fn encode(
    simd: impl Simd,
    code: &Code,
    plane: &[Row],
    [escaped, spare]: &mut Escapes,
    writer: &mut Writer,
) -> Result<(), TooLong> {
    let mut count = size_of_val(plane);
    if code.literal_bits > 0 {
        let literals = writer.reserve(slices_len(count, code.literal_bits))?;
        let literals = literals.as_chunks_mut().0.chunks_exact_mut(code.literal_bits.into());
        for (row, words) in plane.iter().zip(literals) {
            for (bit, word) in words.iter_mut().enumerate() {
                *word = simd.bit(simd.load(row), bit).to_le_bytes();
            }
        }
    }

    let coded_bits = simd.splat(u8::MAX << code.literal_bits);
    let (mut escaped, mut spare) = (escaped, spare);
    let mut input = plane.as_flattened();
    for dictionary in &code.tiers {
        let bits = dictionary.bits;
        if bits == 0 || count <= Dictionary::overhead(bits) + slices_len(count, bits) {
            break;
        }
        writer.put(&[bits])?;
        writer.put(&dictionary.symbols[1..=Dictionary::capacity(bits)])?;
        let slices = writer.reserve(slices_len(count, bits))?;
        count = match bits {
            1 => encode_tier::<_, 1>(simd, dictionary, coded_bits, input, count, slices, spare),
            2 => encode_tier::<_, 2>(simd, dictionary, coded_bits, input, count, slices, spare),
            3 => encode_tier::<_, 3>(simd, dictionary, coded_bits, input, count, slices, spare),
            _ => encode_tier::<_, 4>(simd, dictionary, coded_bits, input, count, slices, spare),
        };
        writer.put(&(count as u16).to_le_bytes())?;
        mem::swap(&mut escaped, &mut spare);
        input = escaped;
    }
    writer.put(&[0])?;
    writer.put(&input[..count])
}

/// Codes the first `count` bytes of `input`, which goes on to the end of their last row. Returns
/// how many escaped.
#[inline(always)]
fn encode_tier<S: Simd, const BITS: usize>(
    simd: S,
    dictionary: &Dictionary,
    coded_bits: S::Vector,
    input: &[u8],
    count: usize,
    slices: &mut [u8],
    escaped: &mut [u8],
) -> usize {
    // A copy, which the compiler can see that no store changes, and so keeps in registers.
    let symbols = dictionary.symbols;
    let (whole, part) = (count / LANES, count % LANES);
    let rows: &[Row] = input.as_chunks().0;
    let (slices, cut_words) = slices.split_at_mut(whole * BITS * 8);
    let slices = slices.as_chunks_mut::<8>().0.as_chunks_mut::<BITS>().0;
    let mut escapes = 0;
    for (row, slot) in rows.iter().zip(slices) {
        let bytes = simd.and(simd.load(row), coded_bits);
        let words = code_row::<S, BITS>(simd, &symbols, bytes);
        *slot = words.map(u64::to_le_bytes);
        let escaping = escaping(words);
        simd.compress(bytes, escaping, row_at_mut(escaped, escapes));
        escapes += escaping.count_ones() as usize;
    }
    if part > 0 {
        let present = (1 << part) - 1;
        let bytes = simd.and(simd.load(&rows[whole]), coded_bits);
        let words = code_row::<S, BITS>(simd, &symbols, bytes);
        for (word, slot) in words.iter().zip(cut_words.chunks_exact_mut(part.div_ceil(8))) {
            slot.copy_from_slice(&(word & present).to_le_bytes()[..slot.len()]);
        }
        let escaping = escaping(words) & present;
        simd.compress(bytes, escaping, row_at_mut(escaped, escapes));
        escapes += escaping.count_ones() as usize;
    }
    escapes
}

/// The bit slices of the codes for `bytes`. A byte that is in `symbols` twice gets the union of two
/// codes, so every symbol must be distinct.
#[inline(always)]
fn code_row<S: Simd, const BITS: usize>(
    simd: S,
    symbols: &[u8; 16],
    bytes: S::Vector,
) -> [u64; BITS] {
    let mut codes = simd.splat(0);
    for (code, &symbol) in symbols[..1 << BITS].iter().enumerate().skip(1) {
        codes = simd.or_where_equal(codes, bytes, symbol, code as u8);
    }
    let mut words = [0; BITS];
    for (bit, word) in words.iter_mut().enumerate() {
        *word = simd.bit(codes, bit);
    }
    words
}

/// The lanes whose code is 0.
#[inline(always)]
fn escaping<const BITS: usize>(words: [u64; BITS]) -> u64 {
    !words.iter().fold(0, |any, word| any | word)
}

/// A tier as it lies in a block.
#[derive(Clone, Copy, Default)]
struct Tier<'a> {
    dictionary: Dictionary,
    slices: &'a [u8],
    count: usize,
    /// At most `count`.
    escapes: usize,
}

impl<'a> Tier<'a> {
    /// The next tier, which has `count` codes, or `None` after the last.
    #[inline]
    fn read(reader: &mut Reader<'a>, count: usize) -> Result<Option<Self>, Malformed> {
        let bits = match reader.byte()? {
            0 => return Ok(None),
            bits @ 1..=MAX_CODE_BITS => bits,
            _ => return Err(Malformed),
        };
        let mut dictionary = Dictionary { bits, ..Dictionary::default() };
        let symbols = reader.take(Dictionary::capacity(bits))?;
        dictionary.symbols[1..=symbols.len()].copy_from_slice(symbols);
        let slices = reader.take(slices_len(count, bits))?;
        let escapes = reader.count()?;
        if escapes > count {
            return Err(Malformed);
        }
        Ok(Some(Self { dictionary, slices, count, escapes }))
    }
}

#[inline(always)]
pub fn decode(
    simd: impl Simd,
    literal_bits: u8,
    reader: &mut Reader,
    [escaped, spare]: &mut Escapes,
    plane: &mut [Row],
) -> Result<(), Malformed> {
    let mut count = size_of_val(plane);
    let literals = reader.take(slices_len(count, literal_bits))?;
    let mut tiers = [Tier::default(); MAX_TIERS];
    let mut depth = 0;
    while let Some(tier) = Tier::read(reader, count)? {
        *tiers.get_mut(depth).ok_or(Malformed)? = tier;
        depth += 1;
        count = tier.escapes;
    }

    let (mut escaped, mut spare) = (escaped, spare);
    let innermost = if depth == 0 { plane.as_flattened_mut() } else { &mut escaped[..count] };
    innermost.copy_from_slice(reader.take(count)?);
    for (level, tier) in tiers[..depth].iter().enumerate().rev() {
        let out = if level == 0 { &mut *plane } else { spare.as_chunks_mut().0 };
        let escapes = match tier.dictionary.bits {
            1 => decode_tier::<1>(simd, tier, escaped, out),
            2 => decode_tier::<2>(simd, tier, escaped, out),
            3 => decode_tier::<3>(simd, tier, escaped, out),
            _ => decode_tier::<4>(simd, tier, escaped, out),
        };
        if escapes != tier.escapes {
            return Err(Malformed);
        }
        mem::swap(&mut escaped, &mut spare);
    }

    if literal_bits > 0 {
        let literals = literals.as_chunks().0.chunks_exact(literal_bits.into());
        for (row, words) in plane.iter_mut().zip(literals) {
            simd.store(or_slices(simd, simd.load(row), words), row);
        }
    }
    Ok(())
}

/// Returns how many bytes it took from `escaped`. That is never more than it has decoded, so it
/// stays inside a buffer as long as a plane whatever the codes are.
#[inline(always)]
fn decode_tier<const BITS: usize>(
    simd: impl Simd,
    tier: &Tier,
    escaped: &[u8],
    out: &mut [Row],
) -> usize {
    let symbols = tier.dictionary.symbols;
    let (whole, part) = (tier.count / LANES, tier.count % LANES);
    let (slices, cut_words) = tier.slices.split_at(whole * BITS * 8);
    let slices = slices.as_chunks::<8>().0.as_chunks::<BITS>().0;
    let mut escapes = 0;
    for (row, words) in out.iter_mut().zip(slices) {
        escapes +=
            decode_row(simd, &symbols, *words, row_at(escaped, escapes), row).count_ones() as usize;
    }
    if part > 0 {
        let mut words = [[0; 8]; BITS];
        for (word, cut) in words.iter_mut().zip(cut_words.chunks_exact(part.div_ceil(8))) {
            word[..cut.len()].copy_from_slice(cut);
        }
        let escaping = decode_row(simd, &symbols, words, row_at(escaped, escapes), &mut out[whole]);
        escapes += (escaping & ((1 << part) - 1)).count_ones() as usize;
    }
    escapes
}

/// Returns the lanes that came from `escaped`.
#[inline(always)]
fn decode_row<const BITS: usize>(
    simd: impl Simd,
    symbols: &[u8; 16],
    words: [[u8; 8]; BITS],
    escaped: &Row,
    row: &mut Row,
) -> u64 {
    let coded = simd.lookup(symbols, or_slices(simd, simd.splat(0), &words));
    let escaping = escaping(words.map(u64::from_le_bytes));
    simd.store(simd.or(coded, simd.expand(escaped, escaping)), row);
    escaping
}

/// Sets the bits in `bytes` that are set in the bit slices `words`.
#[inline(always)]
fn or_slices<S: Simd>(simd: S, mut bytes: S::Vector, words: &[[u8; 8]]) -> S::Vector {
    for (bit, &word) in words.iter().enumerate() {
        bytes = simd.or_where(bytes, u64::from_le_bytes(word), 1 << bit);
    }
    bytes
}
