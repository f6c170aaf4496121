//! A lock that the service thread never waits for, because a caller that spins would starve it.

use crate::sync::{AtomicBool, Mutex, MutexGuard, lock};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{TryLockError, TryLockResult};

pub struct DeferringLock<T> {
    /// Locking it directly leaves a deferred visit to a later call.
    pub mutex: Mutex<T>,
    /// The service thread found the lock taken. Cleared before a visit, so that what arrives
    /// during one gets another.
    is_due: AtomicBool,
}

impl<T> DeferringLock<T> {
    pub fn new(value: T) -> Self {
        Self { mutex: value.into(), is_due: false.into() }
    }

    /// For the caller, who first makes the `visit` that was deferred, if one was.
    #[inline(always)]
    pub fn lock(&self, visit: impl FnOnce(&mut T)) -> MutexGuard<'_, T> {
        let mut value = lock(&self.mutex);
        if self.is_due.load(Relaxed) {
            self.is_due.store(false, Relaxed);
            visit(&mut value);
        }
        value
    }

    /// For the service thread, which makes its visit if it gets the lock.
    pub fn try_lock_or_defer(&self) -> TryLockResult<MutexGuard<'_, T>> {
        let value = self.mutex.try_lock();
        self.is_due.store(matches!(value, Err(TryLockError::WouldBlock)), Relaxed);
        value
    }
}
