use crate::{Context, Result};
use std::{mem::MaybeUninit, ptr, thread};

/// Starts a thread that takes none of the host program's signals. It inherits the caller's network
/// namespace and CPU affinity.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<thread::JoinHandle<()>> {
    let run = || {
        let mut signals = MaybeUninit::uninit();
        // SAFETY: `sigfillset` initialises the set before the other calls read it, and the mask
        // is this thread's alone.
        unsafe {
            libc::sigfillset(signals.as_mut_ptr());
            // A blocked fault would kill the job without running its crash handler.
            for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
                libc::sigdelset(signals.as_mut_ptr(), fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), ptr::null_mut());
        }
        body();
    };
    thread::Builder::new()
        .name(name.into())
        .spawn(run)
        .context(|| format!("cannot start the thread {name} (check `ulimit -u`)"))
}
