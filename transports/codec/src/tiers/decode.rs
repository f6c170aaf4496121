//! Reads a chain of tiers, and then decodes it from the last to the first.

use std::{array, mem};

use super::{MAX_CODE_BITS, MAX_TIERS, Symbols, Tier, escaping};
use crate::Malformed;
use crate::chunk::Workspace;
use crate::cursor::Reader;
use crate::prefetch::Prefetcher;
use crate::simd::{LANES, Row, Simd, row_at};
use crate::slices::{self, Word};

/// A tier as it lies in a block.
#[derive(Clone, Copy, Default)]
struct Stored<'a> {
    tier: Tier,
    count: usize,
    literals: &'a [u8],
    codes: &'a [u8],
    /// What the block claims, which is at most `count`.
    escapes: usize,
}

impl<'a> Stored<'a> {
    /// Reads a tier that `count` bytes reached.
    #[inline]
    fn read(reader: &mut Reader<'a>, count: usize) -> Result<Self, Malformed> {
        let literal_bits = reader.byte()?;
        let literals = reader.take(slices::len(count, literal_bits.count_ones()))?;
        let code_bits = reader.byte()?;
        if code_bits > MAX_CODE_BITS {
            return Err(Malformed);
        }
        let symbols = reader.take(Tier::capacity(code_bits))?;
        let codes = reader.take(slices::len(count, code_bits.into()))?;
        let escapes = if code_bits == 0 { 0 } else { reader.count()? };
        if escapes > count {
            return Err(Malformed);
        }
        let tier = Tier::new(literal_bits, code_bits, symbols.iter().copied());
        Ok(Self { tier, count, literals, codes, escapes })
    }
}

#[inline(always)]
pub fn decode(
    simd: impl Simd,
    reader: &mut Reader,
    Workspace { escapes: [escaped, spare], prefetcher }: &mut Workspace,
    plane: &mut [Row],
) -> Result<(), Malformed> {
    let mut chain = [Stored::default(); MAX_TIERS + 1];
    let mut count = size_of_val(plane);
    let mut depth = 0;
    loop {
        let stored = chain.get_mut(depth).ok_or(Malformed)?;
        *stored = Stored::read(reader, count)?;
        count = stored.escapes;
        depth += 1;
        if stored.tier.code_bits == 0 {
            break;
        }
    }

    let (mut escaped, mut spare) = (escaped, spare);
    for (level, stored) in chain[..depth].iter().enumerate().rev() {
        let out = if level == 0 { &mut *plane } else { spare.as_chunks_mut().0 };
        let out = &mut out[..stored.count.div_ceil(LANES)];
        match stored.tier.code_bits {
            0 => out.fill([0; LANES]),
            1 => read_codes::<1>(simd, stored, escaped, out, prefetcher)?,
            2 => read_codes::<2>(simd, stored, escaped, out, prefetcher)?,
            3 => read_codes::<3>(simd, stored, escaped, out, prefetcher)?,
            _ => read_codes::<4>(simd, stored, escaped, out, prefetcher)?,
        }
        slices::insert(simd, out, stored.count, stored.tier.literals, stored.literals);
        mem::swap(&mut escaped, &mut spare);
    }
    Ok(())
}

/// Whatever the codes are, no more bytes have escaped than have been decoded. So a whole row can
/// always be loaded after them, and their count need only be checked at the end.
#[inline(always)]
fn read_codes<const BITS: usize>(
    simd: impl Simd,
    stored: &Stored,
    escaped: &[u8],
    out: &mut [Row],
    prefetcher: &mut Prefetcher,
) -> Result<(), Malformed> {
    let symbols = stored.tier.symbols;
    let (whole, len) = (stored.count / LANES, slices::len(stored.count, 1));
    let slices: [(&[Word], &[u8]); BITS] = array::from_fn(|bit| {
        let (words, last) = stored.codes[bit * len..][..len].split_at(whole * size_of::<Word>());
        (words.as_chunks().0, last)
    });

    let mut escapes = 0;
    for (index, row) in out[..whole].iter_mut().enumerate() {
        prefetcher.step(simd);
        let words: [u64; BITS] = array::from_fn(|bit| u64::from_le_bytes(slices[bit].0[index]));
        decode_row(simd, &symbols, words, row_at(escaped, escapes), row);
        escapes += escaping(words).count_ones() as usize;
    }
    if let Some(row) = out.get_mut(whole) {
        let words = slices.map(|(_, last)| slices::read_last(last));
        decode_row(simd, &symbols, words, row_at(escaped, escapes), row);
        escapes += (escaping(words) & slices::last_lanes(stored.count)).count_ones() as usize;
    }
    if escapes == stored.escapes { Ok(()) } else { Err(Malformed) }
}

#[inline(always)]
fn decode_row<const BITS: usize>(
    simd: impl Simd,
    symbols: &Symbols,
    words: [u64; BITS],
    escaped: &Row,
    row: &mut Row,
) {
    let mut codes = simd.splat(0);
    for (bit, word) in words.into_iter().enumerate() {
        codes = simd.or_where(codes, word, 1 << bit);
    }
    simd.store(simd.or(simd.lookup(symbols, codes), simd.expand(escaped, escaping(words))), row);
}
