//! A peer's lock. The threads of several communicators may spin on it, and the service thread
//! never waits for it.

use crate::sync::{AtomicBool, AtomicUsize, Mutex, MutexGuard, YIELDS_BEFORE_SLEEP, lock};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{TryLockError, TryLockResult};

/// About a microsecond's worth, which is as long as most calls hold the lock.
const SPINS: usize = 32;

pub struct PeerLock<T> {
    /// Locking it directly is unfair, and leaves a deferred visit to a later call.
    pub mutex: Mutex<T>,
    waiters: AtomicUsize,
    /// The service thread found the lock taken. Cleared before a visit, so that what arrives
    /// during one gets another.
    is_visit_due: AtomicBool,
}

impl<T> PeerLock<T> {
    pub fn new(value: T) -> Self {
        Self { mutex: value.into(), waiters: 0.into(), is_visit_due: false.into() }
    }

    /// For a caller, who first makes the `visit` that was deferred, if one was.
    #[inline(always)]
    pub fn lock(&self, visit: impl FnOnce(&mut T)) -> MutexGuard<'_, T> {
        let mut value = self.lock_fairly();
        if self.is_visit_due.load(Relaxed) {
            self.is_visit_due.store(false, Relaxed);
            visit(&mut value);
        }
        value
    }

    /// A thread that polls would take a plain mutex again before a waiter had woken, for ever.
    #[inline(always)]
    pub fn lock_fairly(&self) -> MutexGuard<'_, T> {
        if self.waiters.load(Relaxed) == 0
            && let Ok(value) = self.mutex.try_lock()
        {
            return value;
        }
        self.wait()
    }

    #[cold]
    fn wait(&self) -> MutexGuard<'_, T> {
        let is_first = self.waiters.fetch_add(1, Relaxed) == 0;
        let try_lock = |_| {
            std::hint::spin_loop();
            self.mutex.try_lock().ok()
        };
        let spin = |round| {
            // Yielding first gives earlier waiters their turn.
            if round > 0 || !is_first {
                std::thread::yield_now();
            }
            (0..SPINS).find_map(try_lock)
        };
        let value = (0..YIELDS_BEFORE_SLEEP).find_map(spin).unwrap_or_else(|| lock(&self.mutex));
        self.waiters.fetch_sub(1, Relaxed);
        value
    }

    /// For the service thread, which makes its visit if it gets the lock.
    pub fn try_lock_or_defer(&self) -> TryLockResult<MutexGuard<'_, T>> {
        let value = self.mutex.try_lock();
        self.is_visit_due.store(matches!(value, Err(TryLockError::WouldBlock)), Relaxed);
        value
    }
}
