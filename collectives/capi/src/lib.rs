//! `libweft.so`: the collectives for C, shaped like NCCL's API. `include/weft.h` is generated from
//! this crate, and its opening comment holds the safety contract of every function.

#![allow(non_snake_case, non_camel_case_types, non_upper_case_globals, reason = "C's spelling")]
#![allow(clippy::missing_safety_doc, reason = "one contract covers them all")]

mod guard;
mod types;

use guard::{create, guarded, natural, operator, required, run};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
pub use types::*;
use weft_collectives::{Launch, Operation};
use weft_core::error;

/// Joins the job that mpirun, torchrun or Slurm started, which meets at MASTER_ADDR and
/// MASTER_PORT. It returns once every rank has arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftCommInitFromEnv(
    comm: *mut weftComm_t,
    memory: weftMemory_t,
) -> weftResult_t {
    // SAFETY: `weft.h` requires `comm` to be null or writable.
    unsafe { create(comm, memory, Launch::from_env) }
}

/// Joins a job as `rank` of `nranks`. Rank 0 listens at `host` and `port`, and the others call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftCommInitRank(
    comm: *mut weftComm_t,
    nranks: c_int,
    host: *const c_char,
    port: c_int,
    rank: c_int,
    memory: weftMemory_t,
) -> weftResult_t {
    let launch = |env: &_| {
        // SAFETY: `weft.h` requires a `host` that is not null to be a C string.
        let host = (!host.is_null()).then(|| unsafe { CStr::from_ptr(host) }.to_string_lossy());
        let host = host.ok_or_else(|| error!(Argument, "host is null"))?;
        let port = u16::try_from(port).map_err(|_| error!(Argument, "{port} is not a port"))?;
        Launch::new(natural("rank", rank)?, natural("nranks", nranks)?, &host, port)?
            .with_timeout_from(env)
    };
    // SAFETY: `weft.h` requires `comm` to be null or writable.
    unsafe { create(comm, memory, launch) }
}

/// Leaves the job and frees `comm`, which may be null. To its peers, a process that exits without
/// this has died.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftCommDestroy(comm: weftComm_t) -> weftResult_t {
    guarded(|| {
        // SAFETY: a `comm` that is not null is a box that `create` made, and is destroyed only
        // once.
        drop((!comm.is_null()).then(|| unsafe { Box::from_raw(comm) }));
        Ok(())
    })
}

/// Stores the number of ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftCommCount(comm: weftComm_t, count: *mut c_int) -> weftResult_t {
    guarded(|| {
        // SAFETY: `weft.h` requires each pointer to be null or valid, and not in use elsewhere.
        unsafe {
            *required("count", count)? = required("comm", comm)?.communicator.ranks() as c_int
        };
        Ok(())
    })
}

/// Stores this rank's number, from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftCommUserRank(comm: weftComm_t, rank: *mut c_int) -> weftResult_t {
    guarded(|| {
        // SAFETY: `weft.h` requires each pointer to be null or valid, and not in use elsewhere.
        unsafe { *required("rank", rank)? = required("comm", comm)?.communicator.rank() as c_int };
        Ok(())
    })
}

/// The cause of this thread's last error, and what to do about it. It is valid until the next.
#[unsafe(no_mangle)]
pub extern "C" fn weftGetLastError() -> *const c_char {
    guard::last_error()
}

/// Returns once every rank has called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftBarrier(comm: weftComm_t) -> weftResult_t {
    // SAFETY: `weft.h` requires `comm` to be null or live, and used by one thread at a time.
    guarded(|| unsafe { required("comm", comm) }?.communicator.barrier())
}

/// Gives every rank the combination of all `sendbuff`s, with the same bits on each. In place,
/// `sendbuff == recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftAllReduce(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: weftDataType_t,
    op: weftRedOp_t,
    comm: weftComm_t,
    stream: weftStream_t,
) -> weftResult_t {
    let operation = || operator(op).map(Operation::AllReduce);
    // SAFETY: `weft.h` requires a live `comm`, and sole use of two buffers of `count` elements.
    unsafe { run(operation, (sendbuff, recvbuff), (count, datatype), (comm, stream)) }
}

/// Puts the `sendcount` elements of rank i at `recvbuff + i * sendcount` on every rank. In place,
/// `sendbuff == recvbuff + rank * sendcount`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftAllGather(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    sendcount: usize,
    datatype: weftDataType_t,
    comm: weftComm_t,
    stream: weftStream_t,
) -> weftResult_t {
    let operation = || Ok(Operation::AllGather);
    // SAFETY: `weft.h` requires a live `comm`, and sole use of buffers of one block and of `nranks`
    // blocks.
    unsafe { run(operation, (sendbuff, recvbuff), (sendcount, datatype), (comm, stream)) }
}

/// Combines all `sendbuff`s of `nranks * recvcount` elements, and gives block i to rank i. In
/// place, `recvbuff == sendbuff + rank * recvcount`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftReduceScatter(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    recvcount: usize,
    datatype: weftDataType_t,
    op: weftRedOp_t,
    comm: weftComm_t,
    stream: weftStream_t,
) -> weftResult_t {
    let operation = || operator(op).map(Operation::ReduceScatter);
    // SAFETY: `weft.h` requires a live `comm`, and sole use of buffers of `nranks` blocks and of
    // one block.
    unsafe { run(operation, (sendbuff, recvbuff), (recvcount, datatype), (comm, stream)) }
}

/// Gives every rank the `sendbuff` of `root`; elsewhere that may be null. In place,
/// `sendbuff == recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftBroadcast(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: weftDataType_t,
    root: c_int,
    comm: weftComm_t,
    stream: weftStream_t,
) -> weftResult_t {
    let operation = || Ok(Operation::Broadcast { root: natural("root", root)? });
    // SAFETY: `weft.h` requires a live `comm`, and sole use of `count` elements in each buffer
    // used.
    unsafe { run(operation, (sendbuff, recvbuff), (count, datatype), (comm, stream)) }
}

/// Gives `root` the combination of all `sendbuff`s; elsewhere `recvbuff` may be null. In place,
/// `sendbuff == recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftReduce(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: weftDataType_t,
    op: weftRedOp_t,
    root: c_int,
    comm: weftComm_t,
    stream: weftStream_t,
) -> weftResult_t {
    let operation =
        || Ok(Operation::Reduce { operator: operator(op)?, root: natural("root", root)? });
    // SAFETY: `weft.h` requires a live `comm`, and sole use of `count` elements in each buffer
    // used.
    unsafe { run(operation, (sendbuff, recvbuff), (count, datatype), (comm, stream)) }
}

/// Makes block j of rank i's `sendbuff` block i of rank j's `recvbuff`. A block has `count`
/// elements. In place, `sendbuff == recvbuff`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftAlltoAll(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: weftDataType_t,
    comm: weftComm_t,
    stream: weftStream_t,
) -> weftResult_t {
    let operation = || Ok(Operation::AllToAll);
    // SAFETY: `weft.h` requires a live `comm`, and sole use of two buffers of `nranks` blocks.
    unsafe { run(operation, (sendbuff, recvbuff), (count, datatype), (comm, stream)) }
}

/// Sends to `peer`. It may wait until that rank receives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftSend(
    sendbuff: *const c_void,
    count: usize,
    datatype: weftDataType_t,
    peer: c_int,
    comm: weftComm_t,
    stream: weftStream_t,
) -> weftResult_t {
    let operation = || Ok(Operation::Send { to: natural("peer", peer)? });
    // SAFETY: `weft.h` requires a live `comm`, and sole use of `count` elements at `sendbuff`.
    unsafe { run(operation, (sendbuff, null_mut()), (count, datatype), (comm, stream)) }
}

/// Receives the next message from `peer`, which must have the same count and type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftRecv(
    recvbuff: *mut c_void,
    count: usize,
    datatype: weftDataType_t,
    peer: c_int,
    comm: weftComm_t,
    stream: weftStream_t,
) -> weftResult_t {
    let operation = || Ok(Operation::Receive { from: natural("peer", peer)? });
    // SAFETY: `weft.h` requires a live `comm`, and sole use of `count` elements at `recvbuff`.
    unsafe { run(operation, (null(), recvbuff), (count, datatype), (comm, stream)) }
}

/// Sends to `to` and receives from `from` at once, as an NCCL group of the two does. The buffers
/// must be apart.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftSendRecv(
    sendbuff: *const c_void,
    sendcount: usize,
    to: c_int,
    recvbuff: *mut c_void,
    recvcount: usize,
    from: c_int,
    datatype: weftDataType_t,
    comm: weftComm_t,
    stream: weftStream_t,
) -> weftResult_t {
    let operation = || {
        Ok(Operation::SendReceive {
            to: natural("to", to)?,
            from: natural("from", from)?,
            received: recvcount,
        })
    };
    // SAFETY: `weft.h` requires a live `comm`, and sole use of `sendcount` and `recvcount`
    // elements.
    unsafe { run(operation, (sendbuff, recvbuff), (sendcount, datatype), (comm, stream)) }
}
