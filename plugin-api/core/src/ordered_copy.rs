use crate::LINE;
use crate::sync::{STORES_KEEP_ORDER, fence, store_volatile};
use std::sync::atomic::Ordering;

const WORD: usize = size_of::<u64>();

/// Copies into a receive buffer so that no flag becomes visible before the data that it guards.
///
/// The GPU reads these buffers while they fill. `memcpy` may store the tail first; this stores
/// whole aligned words in address order, with a barrier before the end of each [`LINE`].
///
/// # Safety
/// `destination` must be valid for writing `source.len()` bytes of host memory.
#[inline(always)]
pub unsafe fn copy_in_order(source: &[u8], destination: *mut u8) {
    // SAFETY: both calls write exactly `source.len()` bytes from `destination`, and the first is
    // made only if that is aligned.
    unsafe {
        match source.as_chunks() {
            (words, []) if destination.addr().is_multiple_of(WORD) => {
                copy_words(words, destination)
            }
            _ => copy_unaligned(source, destination),
        }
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
#[inline(never)]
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
