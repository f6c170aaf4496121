//! Gives up on a plugin whose call never returns.

use crate::exit::{Failure, Result};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

static FED: AtomicBool = AtomicBool::new(false);

/// Says that the work is still getting its turns.
#[inline]
pub fn feed() {
    FED.store(true, Relaxed);
}

/// Runs `work` on another thread, and fails if it goes `patience` without a [`feed`]. The first
/// feed may take any time.
pub fn guard<T: Send + 'static>(
    patience: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (finished, result) = mpsc::channel();
    // A plugin may count on the stack that C gives a thread.
    let worker =
        thread::Builder::new().stack_size(8 << 20).spawn(move || finished.send(work()).is_ok());
    worker.map_err(|cause| Failure::failed(format!("cannot start a thread: {cause}")))?;
    let mut started = false;
    loop {
        match result.recv_timeout(patience) {
            Ok(result) => return result,
            Err(RecvTimeoutError::Timeout) if FED.swap(false, Relaxed) => started = true,
            Err(RecvTimeoutError::Timeout) if !started => {}
            Err(RecvTimeoutError::Timeout) => {
                return Err(Failure::failed(format!(
                    "a call into the plugin has not returned for {patience:?}; `weft check` says \
                     which, and --timeout allows longer"
                )));
            }
            Err(RecvTimeoutError::Disconnected) => return Err(Failure::failed("internal error")),
        }
    }
}
