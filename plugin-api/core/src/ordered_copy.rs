use crate::LINE;
use crate::sync::{STORES_KEEP_ORDER, fence, store_volatile};
use std::sync::atomic::Ordering;

/// Copies into a receive buffer so that no flag becomes visible before the data that it guards.
///
/// The GPU reads these buffers while they fill. `memcpy` may store the tail first; this stores
/// whole aligned words in address order, with a barrier before the end of each [`LINE`].
///
/// # Safety
/// `destination` must be valid for writing `source.len()` bytes of host memory.
#[inline]
pub unsafe fn copy_in_order(source: &[u8], destination: *mut u8) {
    const WORD: usize = size_of::<u64>();
    let (head, rest) = source.split_at(destination.align_offset(WORD).min(source.len()));
    let (words, tail) = rest.as_chunks::<WORD>();
    let mut next = destination;
    // SAFETY: `next` advances by exactly `source.len()` bytes in all, and `head` aligns it for
    // the word stores.
    unsafe {
        for &byte in head {
            fence(Ordering::Release);
            store_volatile(next, byte);
            next = next.add(1);
        }
        for &word in words {
            if !STORES_KEEP_ORDER && next.addr() % LINE == LINE - WORD {
                fence(Ordering::Release);
            }
            store_volatile(next.cast::<u64>(), u64::from_ne_bytes(word));
            next = next.add(WORD);
        }
        for &byte in tail {
            fence(Ordering::Release);
            store_volatile(next, byte);
            next = next.add(1);
        }
    }
}
