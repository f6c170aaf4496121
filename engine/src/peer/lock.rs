//! A peer's lock. The threads that take it poll without pause, so they spin for it, and the service
//! thread never waits for it at all.

use crate::sync::{AtomicUsize, SpinMutex, SpinMutexGuard, back_off};
use std::sync::atomic::Ordering::Relaxed;

/// The service thread found the lock taken. It is cleared before a visit, so that what arrives
/// during one gets another.
const VISIT_DUE: usize = 1;
const WAITER: usize = 2;

pub struct PeerLock<T> {
    mutex: SpinMutex<T>,
    /// [`VISIT_DUE`], and a [`WAITER`] for each thread that waits. One load tells a caller that
    /// there is neither.
    demands: AtomicUsize,
}

impl<T> PeerLock<T> {
    pub fn new(value: T) -> Self {
        Self { mutex: SpinMutex::new(value), demands: 0.into() }
    }

    /// For a caller that polls. It first makes the `visit` that was deferred, if one was.
    #[inline(always)]
    pub fn lock_and_catch_up(&self, visit: impl FnOnce(&mut T)) -> SpinMutexGuard<'_, T> {
        let uncontended =
            if self.demands.load(Relaxed) == 0 { self.mutex.try_lock() } else { None };
        uncontended.unwrap_or_else(|| self.catch_up(visit))
    }

    #[cold]
    fn catch_up(&self, visit: impl FnOnce(&mut T)) -> SpinMutexGuard<'_, T> {
        let mut value = self.lock();
        if self.demands.fetch_and(!VISIT_DUE, Relaxed) & VISIT_DUE != 0 {
            visit(&mut value);
        }
        value
    }

    /// Leaves a deferred visit to a later call.
    pub fn lock(&self) -> SpinMutexGuard<'_, T> {
        // A thread that polls would otherwise take the lock again before any waiter could, for ever.
        if self.demands.fetch_add(WAITER, Relaxed) >= WAITER {
            back_off(0);
        }
        let mut failures = 0;
        loop {
            if let Some(value) = self.mutex.try_lock() {
                self.demands.fetch_sub(WAITER, Relaxed);
                return value;
            }
            failures += 1;
            back_off(failures);
        }
    }

    pub fn try_lock(&self) -> Option<SpinMutexGuard<'_, T>> {
        self.mutex.try_lock()
    }

    /// For the service thread, which makes its visit if it gets the lock.
    pub fn try_lock_or_defer(&self) -> Option<SpinMutexGuard<'_, T>> {
        let value = self.mutex.try_lock();
        if value.is_some() {
            self.demands.fetch_and(!VISIT_DUE, Relaxed);
        } else {
            self.demands.fetch_or(VISIT_DUE, Relaxed);
        }
        value
    }
}
