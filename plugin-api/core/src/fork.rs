//! Keeps a forked child, such as a data loader, out of its parent's job.
//!
//! A child inherits every descriptor and a copy of every object, but no thread. If it kept the
//! descriptors, peers would not see the parent die. If it used or dropped the objects, it would
//! act on the parent's connections. So a `pthread_atfork` handler closes the descriptors, and
//! the objects can tell that they were inherited.

use crate::{Result, error, lock};
use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once};

/// How many forks lie between this process and the one that loaded the library.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// Locked while one of them opens or closes, and during a fork, so that a child inherits exactly
/// the descriptors that are listed.
static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

type Locked = ManuallyDrop<MutexGuard<'static, BTreeSet<RawFd>>>;
thread_local!(static LOCKED_FOR_FORK: Cell<Option<Locked>> = const { Cell::new(None) });

extern "C" fn before_fork() {
    LOCKED_FOR_FORK.set(Some(ManuallyDrop::new(lock(&DESCRIPTORS))));
}

extern "C" fn in_parent() {
    drop(LOCKED_FOR_FORK.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    let Some(mut descriptors) = LOCKED_FOR_FORK.take().map(ManuallyDrop::into_inner) else {
        return;
    };
    // The allocator may not be usable yet, so the set is not freed.
    for &descriptor in ManuallyDrop::new(std::mem::take(&mut *descriptors)).iter() {
        // SAFETY: its owner is a `CloseOnFork`, which never closes it in this process.
        unsafe { libc::close(descriptor) };
    }
}

/// How many descriptors are held in a [`CloseOnFork`].
pub(crate) fn open_descriptors() -> usize {
    lock(&DESCRIPTORS).len()
}

/// The process that made something. Checking it costs no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// This one.
    pub fn current() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers only lock, count and close, and the C library forgets them if this
        // library is unloaded.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// False in its forked children.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Ordering::Relaxed)
    }

    /// Fails in its forked children.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(inherited()) }
    }

    /// A number that differs from that of each of its ancestors.
    pub fn generation(self) -> u32 {
        self.0
    }
}

#[cold]
fn inherited() -> crate::Error {
    error!(Usage, "a forked child cannot use its parent's communicator; create one in the child")
}

/// A socket, or any other descriptor, that a forked child does not keep.
///
/// Peers learn that a process has died from its sockets closing, which a child would prevent.
pub struct CloseOnFork<T: AsRawFd> {
    owner: ManuallyDrop<T>,
    process: Process,
}

impl<T: AsRawFd> CloseOnFork<T> {
    /// Takes what `open` returns. A fork waits for `open`, so it must not block.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let (process, mut descriptors) = (Process::current(), lock(&DESCRIPTORS));
        let owner = ManuallyDrop::new(open()?);
        descriptors.insert(owner.as_raw_fd());
        Ok(Self { owner, process })
    }
}

impl<T: AsRawFd> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.owner
    }
}

impl<T: AsRawFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        // In a child the number is closed, and may by now name something else.
        if self.process.is_current() {
            let mut descriptors = lock(&DESCRIPTORS);
            descriptors.remove(&self.owner.as_raw_fd());
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.owner) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PerProcess;
    use std::fs::File;

    #[test]
    fn a_child_loses_the_descriptor_and_gets_its_own_statics() {
        static COUNT: PerProcess<AtomicU32> = PerProcess::new(AtomicU32::default);
        COUNT.get().store(7, Ordering::Relaxed);
        let (parent, file) = (Process::current(), CloseOnFork::open(|| File::open("/dev/null")));
        let file = file.unwrap();
        let number = file.as_raw_fd();
        // SAFETY: the child takes no lock but the allocator's, which the C library resets, and
        // leaves through `_exit`.
        unsafe {
            let is_open = || libc::fcntl(number, libc::F_GETFD) >= 0;
            let child = libc::fork();
            if child == 0 {
                let was_closed = !is_open();
                libc::dup2(libc::STDERR_FILENO, number);
                drop(file);
                let is_fresh = COUNT.get().load(Ordering::Relaxed) == 0 && parent.check().is_err();
                libc::_exit(i32::from(!(was_closed && is_open() && is_fresh)));
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            assert_eq!(status, 0);
            assert!(is_open() && parent.is_current());
        }
        assert_eq!(COUNT.get().load(Ordering::Relaxed), 7);
    }
}
