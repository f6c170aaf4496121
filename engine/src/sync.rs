//! The synchronisation of the files that `tests/loom` checks, where it is replaced by a model's.

pub use spin::mutex::{SpinMutex, SpinMutexGuard};
pub use std::sync::atomic::AtomicUsize;
use std::time::Duration;

/// Lets a lock's holder get on, after `failures` attempts to take it.
pub fn back_off(failures: usize) {
    match failures {
        // Most calls hold a lock for about a microsecond.
        ..4096 if !failures.is_multiple_of(32) => std::hint::spin_loop(),
        ..4096 => std::thread::yield_now(),
        _ => std::thread::sleep(Duration::from_micros(50)),
    }
}
