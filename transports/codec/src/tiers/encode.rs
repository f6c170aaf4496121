//! Writes a chain of tiers, from the first to the last.

use std::{array, mem};

use super::{Chain, Symbols, Tier, escaping};
use crate::chunk::Workspace;
use crate::cursor::{TooLong, Writer};
use crate::prefetch::Prefetcher;
use crate::simd::{LANES, Row, Simd, row_at_mut};
use crate::slices::{self, Word};

/// The bytes that reach a tier.
#[derive(Clone, Copy)]
struct Input<'a> {
    /// The first `count` bytes, and then anything.
    rows: &'a [Row],
    count: usize,
    /// The bits of each byte that have not been written as literals.
    bits: u8,
}

#[inline(always)]
pub fn encode(
    simd: impl Simd,
    chain: &Chain,
    plane: &[Row],
    Workspace { escapes: [escaped, spare], prefetcher }: &mut Workspace,
    writer: &mut Writer,
) -> Result<(), TooLong> {
    let (mut escaped, mut spare) = (escaped, spare);
    let mut input = Input { rows: plane, count: size_of_val(plane), bits: u8::MAX };
    for tier in chain {
        let codes_len = slices::len(input.count, tier.code_bits.into());
        if tier.code_bits == 0 || input.count <= Tier::overhead(tier.code_bits) + codes_len {
            break;
        }
        write_literals(simd, &mut input, tier.literals, writer)?;
        writer.put(&[tier.code_bits])?;
        writer.put(&tier.symbols[1..1 << tier.code_bits])?;
        let codes = writer.reserve(codes_len)?;
        let count = match tier.code_bits {
            1 => write_codes::<1>(simd, tier.symbols, input, codes, spare, prefetcher),
            2 => write_codes::<2>(simd, tier.symbols, input, codes, spare, prefetcher),
            3 => write_codes::<3>(simd, tier.symbols, input, codes, spare, prefetcher),
            _ => write_codes::<4>(simd, tier.symbols, input, codes, spare, prefetcher),
        };
        writer.put(&(count as u16).to_le_bytes())?;
        let bits = input.bits;
        mem::swap(&mut escaped, &mut spare);
        input = Input { rows: escaped.as_chunks().0, count, bits };
    }
    write_literals(simd, &mut input, u8::MAX, writer)?;
    writer.put(&[0])
}

/// Takes those of `literals` that it still has out of `input`.
#[inline(always)]
fn write_literals(
    simd: impl Simd,
    input: &mut Input,
    literals: u8,
    writer: &mut Writer,
) -> Result<(), TooLong> {
    let literals = literals & input.bits;
    input.bits &= !literals;
    writer.put(&[literals])?;
    let room = writer.reserve(slices::len(input.count, literals.count_ones()))?;
    slices::extract(simd, input.rows, input.count, literals, room);
    Ok(())
}

/// Fills `codes`, and returns how many bytes escaped. They are never more than have been read, so
/// a whole row can always be stored after them.
#[inline(always)]
fn write_codes<const BITS: usize>(
    simd: impl Simd,
    symbols: Symbols,
    Input { rows, count, bits }: Input,
    codes: &mut [u8],
    escaped: &mut [u8],
    prefetcher: &mut Prefetcher,
) -> usize {
    let whole = count / LANES;
    let mut codes = codes.chunks_exact_mut(slices::len(count, 1));
    let mut slices: [(&mut [Word], &mut [u8]); BITS] = array::from_fn(|_| {
        let slice = codes.next().expect("there is room for each bit");
        let (words, last) = slice.split_at_mut(whole * size_of::<Word>());
        (words.as_chunks_mut().0, last)
    });

    let mut escapes = 0;
    for (index, row) in rows[..whole].iter().enumerate() {
        prefetcher.step(simd);
        let bytes = simd.and(simd.load(row), simd.splat(bits));
        let words = code_row::<_, BITS>(simd, &symbols, bytes);
        for ((slice, _), word) in slices.iter_mut().zip(words) {
            slice[index] = word.to_le_bytes();
        }
        let lanes = escaping(words);
        simd.compress(bytes, lanes, row_at_mut(escaped, escapes));
        escapes += lanes.count_ones() as usize;
    }
    let present = slices::last_lanes(count);
    if present != 0 {
        let bytes = simd.and(simd.load(&rows[whole]), simd.splat(bits));
        let words = code_row::<_, BITS>(simd, &symbols, bytes);
        for ((_, last), word) in slices.into_iter().zip(words) {
            slices::write_last(word & present, last);
        }
        let lanes = escaping(words) & present;
        simd.compress(bytes, lanes, row_at_mut(escaped, escapes));
        escapes += lanes.count_ones() as usize;
    }
    escapes
}

/// Each bit of the codes for `bytes`.
#[inline(always)]
fn code_row<S: Simd, const BITS: usize>(
    simd: S,
    symbols: &Symbols,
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
