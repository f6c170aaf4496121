//! The one doorway from C: it stops panics, logs errors and picks NCCL's code for them.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use weft_abi::{self as abi, Code};
use weft_core::{Error, ErrorKind, Result, error, lock, warn};

/// One object logs at most this many different errors, however long its caller ignores them.
const MAX_LOGGED: usize = 8;

/// The health of one comm or listener.
#[derive(Default)]
pub struct Guard {
    panicked: AtomicBool,
    logged: Mutex<Vec<String>>,
}

impl Guard {
    /// Runs `body`, unless an earlier one panicked and may have left the object half changed.
    #[inline(always)]
    pub fn run(&self, body: impl FnOnce() -> Result<()>) -> Code {
        if self.panicked.load(Relaxed) {
            return abi::INTERNAL_ERROR;
        }
        self.run_regardless(body)
    }

    /// Runs `body` even after a panic, as teardown must.
    #[inline(always)]
    pub fn run_regardless(&self, body: impl FnOnce() -> Result<()>) -> Code {
        let reported = || body().map_or_else(|error| self.report(error), |()| abi::SUCCESS);
        catch_unwind(AssertUnwindSafe(reported)).unwrap_or_else(|payload| {
            // The panic hook has logged it. Dropping a payload could panic again.
            std::mem::forget(payload);
            self.panicked.store(true, Relaxed);
            abi::INTERNAL_ERROR
        })
    }

    #[cold]
    #[inline(never)]
    fn report(&self, error: Error) -> Code {
        let (mut logged, text) = (lock(&self.logged), error.to_string());
        if logged.len() < MAX_LOGGED && !logged.contains(&text) {
            warn!("{text}");
            logged.push(text);
        }
        match error.kind() {
            ErrorKind::Argument => abi::INVALID_ARGUMENT,
            ErrorKind::Usage => abi::INVALID_USAGE,
            ErrorKind::System => abi::SYSTEM_ERROR,
            ErrorKind::Remote | ErrorKind::Refused => abi::REMOTE_ERROR,
            _ => abi::INTERNAL_ERROR,
        }
    }
}

/// Runs a call that belongs to no comm or listener.
pub fn guarded(body: impl FnOnce() -> Result<()>) -> Code {
    Guard::default().run(body)
}

/// Stores `blank` through an output pointer, so that no later failure leaves it stale.
///
/// # Safety
/// `pointer` must be null, or valid for writes during `'a`.
#[inline(always)]
pub unsafe fn output<'a, T>(pointer: *mut T, blank: T, what: &'static str) -> Result<&'a mut T> {
    if pointer.is_null() {
        return Err(null(what));
    }
    // SAFETY: the caller vouches for the pointer, and the write initialises its target.
    unsafe {
        pointer.write(blank);
        Ok(&mut *pointer)
    }
}

/// Ends a comm. It never fails: an error would make NCCL skip the rest of its cleanup.
///
/// # Safety
/// `comm` must be null, or come from a `Box<Comm>` of which this is the last use.
pub unsafe extern "C" fn close<Comm>(comm: *mut c_void) -> Code {
    if !comm.is_null() {
        guarded(|| {
            // SAFETY: it came from a box of this type, and the caller will not use it again.
            drop(unsafe { Box::from_raw(comm.cast::<Comm>()) });
            Ok(())
        });
    }
    abi::SUCCESS
}

/// The error for a null pointer.
#[cold]
#[inline(never)]
pub fn null(what: &'static str) -> Error {
    error!(Argument, "{what} is NULL")
}

/// Logs that error, and returns its code.
#[cold]
#[inline(never)]
pub fn refuse_null(what: &'static str) -> Code {
    guarded(|| Err(null(what)))
}
