//! What a plugin says: its log lines and its result codes.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::Mutex;
use weft_abi as abi;
use weft_core::{Error, ErrorKind, Result, info, lock, warn};

unsafe extern "C" {
    fn weft_foreign_logger(
        level: c_int,
        flags: c_ulong,
        file: *const c_char,
        line: c_int,
        format: *const c_char,
        ...
    );
}

pub const LOGGER: abi::Logger = Some(weft_foreign_logger);

/// A failed call is explained by its own thread's warning, or else by one from a helper thread.
static LAST_WARNING: Mutex<Option<String>> = Mutex::new(None);
thread_local! {
    static OWN_WARNING: Cell<Option<String>> = const { Cell::new(None) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn weft_foreign_log_line(level: c_int, line: *const c_char) {
    // SAFETY: the only caller, in logger.c, passes what `vsnprintf` terminated.
    let line = unsafe { CStr::from_ptr(line) }.to_string_lossy();
    let line = line.trim();
    match level {
        abi::LOG_WARN | abi::LOG_ABORT => {
            *lock(&LAST_WARNING) = Some(line.into());
            // A thread that is exiting has no call left to explain.
            let _ = OWN_WARNING.try_with(|own| own.set(Some(line.into())));
            warn!("{line}");
        }
        abi::LOG_TRACE => {}
        _ => info!("{line}"),
    }
}

/// Turns the result of the plugin's function `call` into ours.
#[inline]
pub fn check(call: &str, code: abi::Code) -> Result<()> {
    if code == abi::SUCCESS { Ok(()) } else { Err(failure(call, code)) }
}

#[cold]
fn failure(call: &str, code: abi::Code) -> Error {
    let (kind, name) = match code {
        abi::UNHANDLED_CUDA_ERROR => (ErrorKind::System, "ncclUnhandledCudaError"),
        abi::SYSTEM_ERROR => (ErrorKind::System, "ncclSystemError"),
        abi::INTERNAL_ERROR => (ErrorKind::Internal, "ncclInternalError"),
        abi::INVALID_ARGUMENT => (ErrorKind::Argument, "ncclInvalidArgument"),
        abi::INVALID_USAGE => (ErrorKind::Usage, "ncclInvalidUsage"),
        abi::REMOTE_ERROR => (ErrorKind::Remote, "ncclRemoteError"),
        abi::IN_PROGRESS => (ErrorKind::Internal, "ncclInProgress, which NCCL takes for success"),
        abi::TIMEOUT => (ErrorKind::Remote, "ncclTimeout"),
        _ => (ErrorKind::Internal, "an unknown result"),
    };
    let own = OWN_WARNING.try_with(Cell::take).ok().flatten();
    let warning = own.or_else(|| lock(&LAST_WARNING).clone());
    let warning = warning.map(|text| format!("; its last warning: {text}")).unwrap_or_default();
    Error::new(kind, format!("{call} returned {name} ({code}){warning}"))
}
