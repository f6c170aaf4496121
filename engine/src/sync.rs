//! The synchronisation of the files that `tests/loom` checks, where it is replaced by a model's.

pub use std::sync::atomic::{AtomicBool, AtomicUsize};
pub use std::sync::{Mutex, MutexGuard};
pub use weft_core::lock;

/// How often a thread yields its core while it waits for a lock, before it sleeps.
pub const YIELDS_BEFORE_SLEEP: usize = 256;
