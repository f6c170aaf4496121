//! The entry points of a group that has formed. Those that move data do not allocate.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;
use weft_abi::{self as abi, Code};
use weft_collectives::pipeline::{AllReduce, Lent, Pipeline, Registration, Ticket};
use weft_collectives::{DataType, Operator};
use weft_core::{Context, Result, error, lock};
use weft_export::shared::{Guard, guarded, output, refuse_null};

/// What C holds as a comm. NCCL registers on one thread and reduces on another, hence the lock.
///
/// `test` gets nothing but a request, so a request is its comm's address plus its ticket, for which
/// the alignment leaves room.
#[repr(align(128))]
pub struct Comm {
    pipeline: Mutex<Pipeline>,
    guard: Guard,
}

const TICKET_MASK: usize = align_of::<Comm>() - 1;
const _: () = assert!(Ticket::LIMIT <= align_of::<Comm>());

/// NCCL stops testing a group of channels while its call is declined, so a decline that waited for
/// a `test` would never end. It has up to 8 calls in flight for each of 8 such groups.
const _: () = assert!(Ticket::LIMIT >= 8 * 8);

impl Comm {
    pub fn create(pipeline: Pipeline) -> *mut c_void {
        let comm = Self { pipeline: Mutex::new(pipeline), guard: Guard::default() };
        Box::into_raw(Box::new(comm)).cast()
    }
}

/// Runs a call on `comm` that yields one pointer, which is null unless the call succeeds.
///
/// # Safety
/// `comm` must be null or live, and `result` null or valid for writes.
unsafe fn call(
    comm: *mut c_void,
    result: *mut *mut c_void,
    body: impl FnOnce(&mut Pipeline) -> Result<*mut c_void>,
) -> Code {
    // SAFETY: the caller vouches for both pointers.
    let (comm, result) = unsafe {
        let result = output(result, null_mut(), "the output for a request or memory handle");
        (comm.cast::<Comm>().as_ref(), result)
    };
    let Some(comm) = comm else { return refuse_null("the comm") };
    comm.guard.run(|| {
        let result = result?;
        *result = body(&mut lock(&comm.pipeline)).context(|| "CollNet")?;
        Ok(())
    })
}

/// What NCCL's numbers stand for. It sends an average as a sum, and divides on the GPU.
fn reduction(datatype: c_int, operator: c_int) -> Option<(DataType, Operator)> {
    let datatype = *DataType::ALL.get(usize::try_from(datatype).ok()?)?;
    let operator = *Operator::ALL.get(usize::try_from(operator).ok()?)?;
    (operator != Operator::Average).then_some((datatype, operator))
}

pub unsafe extern "C" fn reduce_support(
    datatype: c_int,
    operator: c_int,
    supported: *mut c_int,
) -> Code {
    let answer = reduction(datatype, operator).is_some().into();
    // SAFETY: the caller's pointer is valid or null.
    guarded(|| unsafe { output(supported, answer, "reduceSupport's output") }.map(drop))
}

pub unsafe extern "C" fn reg_mr(
    comm: *mut c_void,
    address: *mut c_void,
    len: usize,
    kind: c_int,
    mhandle: *mut *mut c_void,
) -> Code {
    // SAFETY: the caller's pointers are valid or null, and its memory stays mapped until `deregMr`.
    unsafe {
        call(comm, mhandle, |pipeline| {
            if kind != abi::PTR_HOST {
                return Err(error!(
                    Argument,
                    "memory type {kind} is not host memory (1); set NCCL_COLLNET_ENABLE=0 where \
                     the topology has GPUDirect"
                ));
            }
            let Registration(number) = pipeline.register(address.cast(), len)?;
            Ok(std::ptr::without_provenance_mut(number))
        })
    }
}

/// Never fails, like `close`: an error would make NCCL skip the rest of its cleanup.
pub unsafe extern "C" fn dereg_mr(comm: *mut c_void, mhandle: *mut c_void) -> Code {
    // SAFETY: the comm is live or null.
    if let Some(comm) = unsafe { comm.cast::<Comm>().as_ref() }
        && !mhandle.is_null()
    {
        // The memory is freed next, so even a comm that panicked has to let go of it.
        comm.guard.run_regardless(|| lock(&comm.pipeline).deregister(Registration(mhandle.addr())));
    }
    abi::SUCCESS
}

pub unsafe extern "C" fn iallreduce(
    comm: *mut c_void,
    input: *mut c_void,
    output: *mut c_void,
    count: usize,
    datatype: c_int,
    operator: c_int,
    input_mhandle: *mut c_void,
    output_mhandle: *mut c_void,
    request: *mut *mut c_void,
) -> Code {
    let lent = |buffer: *mut c_void, mhandle: *mut c_void| Lent {
        address: buffer.expose_provenance(),
        registration: Registration(mhandle.addr()),
    };
    let (input, output) = (lent(input, input_mhandle), lent(output, output_mhandle));
    // SAFETY: the caller's pointers are valid or null, and it lends the buffers as `start` requires.
    unsafe {
        call(comm, request, |pipeline| {
            let (datatype, operator) = reduction(datatype, operator).ok_or_else(|| {
                error!(
                    Argument,
                    "type {datatype} cannot be reduced with operator {operator}; ask reduceSupport"
                )
            })?;
            let ticket = pipeline.start(AllReduce { input, output, count, datatype, operator })?;
            Ok(ticket.map_or(null_mut(), |Ticket(index)| comm.wrapping_byte_add(index)))
        })
    }
}

/// A result in host memory needs no flush.
pub unsafe extern "C" fn iflush(
    comm: *mut c_void,
    _data: *mut c_void,
    _size: c_int,
    _mhandle: *mut c_void,
    request: *mut *mut c_void,
) -> Code {
    // SAFETY: the caller's pointers are valid or null.
    unsafe { call(comm, request, |_| Ok(null_mut())) }
}

pub unsafe extern "C" fn test(request: *mut c_void, done: *mut c_int, size: *mut c_int) -> Code {
    let ticket = Ticket(request.addr() & TICKET_MASK);
    let comm = request.map_addr(|address| address & !TICKET_MASK).cast::<Comm>();
    // SAFETY: the caller's pointers are valid or null, and a live request's comm is live.
    let (done, comm) = unsafe { (output(done, 0, "test's done flag"), comm.as_ref()) };
    let Some(comm) = comm else { return refuse_null("the request") };
    comm.guard.run(|| {
        let done = done?;
        let Some(len) = lock(&comm.pipeline).test(ticket).context(|| "CollNet")? else {
            return Ok(());
        };
        if !size.is_null() {
            // SAFETY: the caller's pointer is valid.
            unsafe { size.write(len.try_into().unwrap_or(c_int::MAX)) };
        }
        *done = 1;
        Ok(())
    })
}
