use std::ffi::c_int;
use std::sync::Mutex;
use std::{mem, ptr};
use weft_core::lock;

/// How many calls are loading, and the dispositions from before the first of them. A later one
/// must not save its own, or it would take a library's handlers for the host's.
static LOADING: Mutex<(usize, Vec<(c_int, libc::sigaction)>)> = Mutex::new((0, Vec::new()));

fn disposition(signal: c_int) -> Option<libc::sigaction> {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action = mem::zeroed();
        (libc::sigaction(signal, ptr::null(), &mut action) == 0).then_some(action)
    }
}

/// One call's share of [`LOADING`]. Dropping it puts back the dispositions that have changed.
struct Window;

impl Window {
    fn open() -> Self {
        let (calls, saved) = &mut *lock(&LOADING);
        if *calls == 0 {
            let signals = 1..=libc::SIGRTMAX();
            *saved = signals.filter_map(|signal| Some((signal, disposition(signal)?))).collect();
        }
        *calls += 1;
        Self
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let (calls, saved) = &mut *lock(&LOADING);
        *calls -= 1;
        for (signal, before) in saved.iter() {
            if disposition(*signal).is_some_and(|now| now.sa_sigaction != before.sa_sigaction) {
                // SAFETY: this is the action that the host program itself had in place.
                unsafe { libc::sigaction(*signal, before, ptr::null_mut()) };
            }
        }
    }
}

/// Runs `load`, and then puts back every signal handler that changed meanwhile.
///
/// Several RDMA libraries install handlers from their constructors, which would replace those
/// that a training job uses to checkpoint or to report a crash. Wrap any call that may load more
/// of them. While `load` runs, the library's handlers are in place, and one that another thread
/// installs is undone with them.
pub fn keeping_signals<T>(load: impl FnOnce() -> T) -> T {
    let _window = Window::open();
    load()
}
