//! The synchronisation of the files that `tests/loom` checks, where it is replaced by a model's.

pub use std::sync::atomic::{AtomicPtr, fence};

/// Whether other processors see this one's stores in the order that it made them.
pub const STORES_KEEP_ORDER: bool = cfg!(target_arch = "x86_64");

/// One store, which the compiler neither merges nor reorders with another like it.
///
/// # Safety
/// `place` must be aligned, and valid for writes.
#[inline(always)]
pub unsafe fn store_volatile<T>(place: *mut T, value: T) {
    // SAFETY: the caller's promise.
    unsafe { place.write_volatile(value) }
}
