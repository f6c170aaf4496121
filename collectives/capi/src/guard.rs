//! What every C entry point shares: it checks arguments, stops panics and keeps the last error.

use crate::types::*;
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use weft_collectives::{Call, Communicator, DataType, Gpu, Launch, Location, Operation, Operator};
use weft_core::{Env, ErrorKind, Report, Result, error};

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

pub fn guarded(body: impl FnOnce() -> Result<()>) -> weftResult_t {
    let panicked = |_| Err(error!(Internal, "Weft panicked; please report the message above"));
    let Err(error) = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked) else {
        return weftSuccess;
    };
    let text = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
    // An exit handler may call after this thread's variables have gone.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
    match error.kind() {
        ErrorKind::Argument => weftInvalidArgument,
        ErrorKind::Usage => weftInvalidUsage,
        ErrorKind::System => weftSystemError,
        ErrorKind::Remote | ErrorKind::Refused => weftRemoteError,
        _ => weftInternalError,
    }
}

pub fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// # Safety
/// The pointer must be null or valid for `'a`.
pub unsafe fn required<'a, T>(name: &str, pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: the pointer is null, which `as_mut` handles, or valid for `'a`.
    unsafe { pointer.as_mut() }.ok_or_else(|| error!(Argument, "{name} is null"))
}

pub fn natural(name: &str, value: c_int) -> Result<usize> {
    usize::try_from(value)
        .map_err(|_| error!(Argument, "{name} is {value}, and cannot be negative"))
}

fn numbered<T: Copy>(name: &str, all: &[T], value: c_int) -> Result<T> {
    let found = usize::try_from(value).ok().and_then(|index| all.get(index));
    found.copied().ok_or_else(|| error!(Argument, "{value} is not a {name}"))
}

pub fn operator(op: weftRedOp_t) -> Result<Operator> {
    numbered("weftRedOp_t", Operator::ALL, op)
}

/// # Safety
/// `comm` must be null or writable.
pub unsafe fn create(
    comm: *mut weftComm_t,
    memory: weftMemory_t,
    launch: impl FnOnce(&Env) -> Result<Launch>,
) -> weftResult_t {
    guarded(|| {
        // SAFETY: `comm` is null or writable.
        let comm = unsafe { required("comm", comm) }?;
        *comm = std::ptr::null_mut();
        let env = Env::capture();
        let launch = launch(&env)?;
        let on_gpu = numbered("weftMemory_t", &[false, true], memory)?;
        // SAFETY: the header asks that the context outlive the communicator.
        let gpu = on_gpu.then(|| unsafe { Gpu::current() }).transpose()?;
        let transport = weft_bundle::open(&env, &mut Report::default())?;
        let communicator = Communicator::new(transport, launch)?;
        *comm = Box::into_raw(Box::new(weftComm { communicator, gpu }));
        Ok(())
    })
}

/// # Safety
/// `comm` must be null or a live communicator that no other thread is using. The buffers and the
/// stream must meet the terms of [`Communicator::run`].
pub unsafe fn run(
    operation: impl FnOnce() -> Result<Operation>,
    (input, output): (*const c_void, *mut c_void),
    (count, datatype): (usize, weftDataType_t),
    (comm, stream): (weftComm_t, weftStream_t),
) -> weftResult_t {
    guarded(|| {
        let datatype = numbered("weftDataType_t", DataType::ALL, datatype)?;
        let call = Call { operation: operation()?, datatype, count };
        // SAFETY: `comm` is null or live and used by this thread alone. The buffers hold what the
        // call needs, in the communicator's kind of memory, and the stream is live.
        unsafe {
            let weftComm { communicator, gpu } = required("comm", comm)?;
            let location = gpu.as_ref().map_or(Location::Host, |gpu| Location::Cuda(gpu, stream));
            communicator.run(call, input.cast(), output.cast(), location)
        }
    })
}
