//! Turns what a vendor's function returns into a result.

use std::cell::Cell;
use std::ffi::c_int;
use std::io;
use weft_core::fabric::Posted;
use weft_core::{Error, Result, error};

thread_local! {
    /// The last errno that this thread's vendor code explained, and the explanation.
    static EXPLANATION: Cell<Option<(c_int, String)>> = const { Cell::new(None) };
}

pub fn explain(errno: c_int, message: String) {
    // A thread that is exiting has no call left to explain.
    let _ = EXPLANATION.try_with(|last| last.set(Some((errno, message))));
}

/// The status of `function`, which must finish.
#[inline]
pub fn done(function: &str, status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(failure(function, status)) }
}

/// The status of `function`, which may say "not yet".
#[inline]
pub fn ready(function: &str, status: c_int) -> Result<bool> {
    if status == -libc::EAGAIN { Ok(false) } else { done(function, status).map(|()| true) }
}

/// The status of `function`, which may say "full".
#[inline]
pub fn posted(function: &str, status: c_int) -> Result<Posted> {
    Ok(if ready(function, status)? { Posted::Yes } else { Posted::Busy })
}

#[cold]
fn failure(function: &str, status: c_int) -> Error {
    let explanation = EXPLANATION.try_with(Cell::take).ok().flatten();
    let Some(errno) = status.checked_neg().filter(|&errno| errno > 0) else {
        return error!(
            Internal,
            "the fabric's {function} returned {status}; it must return 0 or a negative errno"
        );
    };
    let cause = Error::from(io::Error::from_raw_os_error(errno));
    let explanation = explanation.filter(|(explained, _)| *explained == errno);
    let attempt = explanation.as_ref().map_or(function, |(_, message)| message);
    Error::new(cause.kind(), format!("{attempt}: {cause}"))
}
