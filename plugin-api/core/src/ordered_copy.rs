use crate::LINE;
use crate::sync::{STORES_KEEP_ORDER, fence, store_volatile};
use std::sync::atomic::Ordering;

const WORD: usize = size_of::<u64>();

/// The widest store that tears no aligned word, on every CPU of this architecture.
#[cfg(target_arch = "x86_64")]
type Block = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Block = u64;
const BLOCK: usize = size_of::<Block>();

/// Copies into a receive buffer so that no flag becomes visible before the data that it guards.
///
/// The GPU reads these buffers while they fill. `memcpy` may store the tail first; this makes
/// aligned stores that tear no word, in address order, with a barrier before the end of each
/// [`LINE`].
///
/// # Safety
/// `destination` must be valid for writing `source.len()` bytes of host memory.
#[inline(always)]
pub unsafe fn copy_in_order(source: &[u8], destination: *mut u8) {
    // SAFETY: both calls write exactly `source.len()` bytes from `destination`, and the first is
    // made only if that is aligned.
    unsafe {
        match source.as_chunks() {
            (words, []) if source.len() < LINE && destination.addr().is_multiple_of(WORD) => {
                copy_words(words, destination)
            }
            _ => copy_lines(source, destination),
        }
    }
}

/// # Safety
/// `destination` must be valid for writing all of `source`.
#[inline(never)]
unsafe fn copy_lines(source: &[u8], destination: *mut u8) {
    let (head, rest) = source.split_at(destination.align_offset(LINE).min(source.len()));
    let (lines, tail) = rest.as_chunks();
    // SAFETY: the three parts make up `source`, and `head` aligns the lines, if there are any.
    unsafe {
        copy_unaligned(head, destination);
        for (index, line) in lines.iter().enumerate() {
            copy_line(line, destination.add(head.len() + index * LINE));
        }
        copy_unaligned(tail, destination.add(source.len() - tail.len()));
    }
}

/// The words of one block may become visible in any order. So the last block, which ends in
/// LL128's flag, goes word by word.
///
/// # Safety
/// `destination` must be the start of a line that is valid for writing.
#[inline(always)]
unsafe fn copy_line(line: &[u8; LINE], destination: *mut u8) {
    let (blocks, last) = line.split_at(LINE - BLOCK);
    // SAFETY: each block is read within `line`, and all stores are aligned and within the line.
    unsafe {
        for at in (0..blocks.len()).step_by(BLOCK) {
            let block = blocks.as_ptr().add(at).cast::<Block>().read_unaligned();
            store_volatile(destination.add(at).cast::<Block>(), block);
        }
        copy_words(last.as_chunks().0, destination.add(blocks.len()));
    }
}

/// # Safety
/// `destination` must be aligned, and valid for writing all of `words`.
#[inline(always)]
unsafe fn copy_words(words: &[[u8; WORD]], destination: *mut u8) {
    for (index, &word) in words.iter().enumerate() {
        let next = destination.wrapping_add(index * WORD);
        if !STORES_KEEP_ORDER && next.addr() % LINE == LINE - WORD {
            fence(Ordering::Release);
        }
        // SAFETY: `next` is an aligned word within the destination.
        unsafe { store_volatile(next.cast::<u64>(), u64::from_ne_bytes(word)) };
    }
}

/// # Safety
/// `destination` must be valid for writing all of `bytes`.
unsafe fn copy_bytes(bytes: &[u8], destination: *mut u8) {
    for (index, &byte) in bytes.iter().enumerate() {
        fence(Ordering::Release);
        // SAFETY: `index` is within the destination.
        unsafe { store_volatile(destination.add(index), byte) };
    }
}

/// # Safety
/// `destination` must be valid for writing all of `source`.
#[inline(always)]
unsafe fn copy_unaligned(source: &[u8], destination: *mut u8) {
    let (head, rest) = source.split_at(destination.align_offset(WORD).min(source.len()));
    let (words, tail) = rest.as_chunks();
    // SAFETY: the three parts make up `source`, and `head` aligns the words, if there are any.
    unsafe {
        copy_bytes(head, destination);
        copy_words(words, destination.add(head.len()));
        copy_bytes(tail, destination.add(source.len() - tail.len()));
    }
}
