use crate::Process;
use crate::sync::AtomicPtr;
use std::ptr;
use std::sync::atomic::Ordering;

/// A static that a forked child gets afresh. The parent's may be locked by a thread that the
/// child does not have, and is left as it is.
pub struct PerProcess<T: 'static> {
    latest: AtomicPtr<(Process, T)>,
    create: fn() -> T,
}

impl<T: Sync> PerProcess<T> {
    /// `create` runs at the first use in each process.
    pub const fn new(create: fn() -> T) -> Self {
        Self { latest: AtomicPtr::new(ptr::null_mut()), create }
    }

    /// This process's value.
    pub fn get(&self) -> &'static T {
        loop {
            let seen = self.latest.load(Ordering::Acquire);
            // SAFETY: a value that has been published is never freed.
            if let Some((process, value)) = unsafe { seen.as_ref() }
                && process.is_current()
            {
                return value;
            }
            let new = Box::into_raw(Box::new((Process::current(), (self.create)())));
            let published =
                self.latest.compare_exchange(seen, new, Ordering::Release, Ordering::Relaxed);
            if published.is_err() {
                // SAFETY: it came from a box just above, and no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
