//! Writes the caller's memory to a data stream without copying it.
//!
//! `vmsplice` puts references to the caller's pages into a pipe, and `splice` moves those to the
//! socket. The kernel never says when it has finished with them; [`lending`](crate::lending) works
//! that out. `MSG_ZEROCOPY` would add a notification for each call, and counts against the memlock
//! limit.

use crate::wire::{iovec, moved};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use weft_core::Result;

/// A pipe that is empty between calls, so that one serves all streams.
pub struct Pipe {
    reader: PipeReader,
    writer: PipeWriter,
    /// Takes what a full socket leaves in the pipe.
    drain: File,
}

fn splice(from: RawFd, to: RawFd, len: usize) -> isize {
    // SAFETY: it takes no pointer but null offsets. A dead socket raises SIGPIPE in this thread,
    // which is a worker and blocks it, or else is within `without_sigpipe`.
    unsafe {
        libc::splice(from, ptr::null_mut(), to, ptr::null_mut(), len, libc::SPLICE_F_NONBLOCK)
    }
}

/// Runs `write` on a thread that is not ours. `splice` has no `MSG_NOSIGNAL`, so the signal is
/// held back meanwhile and then discarded, unless one of the host's own was waiting already.
pub fn without_sigpipe<T>(write: impl FnOnce() -> T) -> T {
    // SAFETY: all zeroes are valid sets and a valid time, and the mask is this thread's alone.
    unsafe {
        let [mut sigpipe, mut before, mut pending] = std::mem::zeroed::<[libc::sigset_t; 3]>();
        libc::sigaddset(&mut sigpipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &sigpipe, &mut before);
        if libc::sigismember(&before, libc::SIGPIPE) == 1 {
            libc::sigpending(&mut pending);
        }
        let outcome = write();
        // Even a call that returns a count may have raised it.
        if libc::sigismember(&pending, libc::SIGPIPE) == 0 {
            libc::sigtimedwait(&sigpipe, ptr::null_mut(), &std::mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        outcome
    }
}

impl Pipe {
    /// A user's pipes share a quota, so `bytes` should be no more than is needed.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        // SAFETY: it takes no pointer. If it is refused, the pipe works in smaller steps.
        unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_SETPIPE_SZ, bytes as libc::c_int) };
        Ok(Self { reader, writer, drain: File::options().write(true).open("/dev/null")? })
    }

    /// Lends the pipe as much of a range as fits. `None` if its pages cannot be lent.
    fn load(&self, address: usize, len: usize) -> Option<usize> {
        // SAFETY: the kernel checks the range, and only takes references to its pages.
        let loaded = unsafe {
            libc::vmsplice(
                self.writer.as_raw_fd(),
                &iovec(address, len),
                1,
                libc::SPLICE_F_NONBLOCK,
            )
        };
        usize::try_from(loaded).ok().filter(|&loaded| loaded > 0)
    }

    /// Returns whether the pipe is empty again.
    fn discard(&self, len: usize) -> bool {
        len == 0 || splice(self.reader.as_raw_fd(), self.drain.as_raw_fd(), len) == len as isize
    }
}

/// Writes `header`, and then as much of the `len` bytes at `address` as the socket takes, by lending
/// their pages. Returns how many bytes that was in all, or `None` if the pages cannot be lent.
pub fn lend(
    pipe: &mut Option<Pipe>,
    socket: RawFd,
    header: &[u8],
    (address, len): (usize, usize),
) -> Option<Result<usize>> {
    let lender = pipe.as_ref()?;
    let loaded = lender.load(address, len)?;
    let mut left = loaded;
    let mut write = || {
        if !header.is_empty() {
            let flags = libc::MSG_NOSIGNAL | libc::MSG_MORE;
            // SAFETY: the pointer and length describe `header`.
            let sent = unsafe { libc::send(socket, header.as_ptr().cast(), header.len(), flags) };
            let sent = moved(sent)?.unwrap_or(0);
            if sent < header.len() {
                return Ok(sent);
            }
        }
        left -= moved(splice(lender.reader.as_raw_fd(), socket, loaded))?.unwrap_or(0);
        Ok(header.len() + loaded - left)
    };
    let written = write();
    if !lender.discard(left) {
        // Whatever is left in it must never reach another stream.
        *pipe = None;
    }
    Some(written)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    /// A blocked SIGPIPE stays pending even in a Rust program, which ignores it.
    #[test]
    fn only_our_own_sigpipe_is_discarded_and_the_mask_is_put_back() {
        let raise = || assert!(io::pipe().map(|(_, writer)| writer).unwrap().write(b"x").is_err());
        // SAFETY: all zeroes are valid sets, and the mask is this test's thread's alone.
        unsafe {
            let mut set = std::mem::zeroed();
            let mut has = |read: &dyn Fn(*mut libc::sigset_t) -> i32| {
                read(&mut set) == 0 && libc::sigismember(&set, libc::SIGPIPE) == 1
            };
            let blocked = |set| libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), set);
            let pending = |set| libc::sigpending(set);
            assert!(without_sigpipe(|| has(&blocked)) && !has(&blocked));

            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
            without_sigpipe(raise);
            assert!(has(&blocked) && !has(&pending));
            raise();
            without_sigpipe(raise);
            assert!(has(&pending));
        }
    }
}
