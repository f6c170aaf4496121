//! The synchronisation of the files that `tests/loom` checks, where it is replaced by a model's.

pub use std::sync::Mutex;
pub use std::sync::MutexGuard;
pub use std::sync::atomic::AtomicBool;
pub use weft_core::lock;
