//! The entry points that start CollNet and form a group.

use super::calls::Comm;
use super::offer;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use weft_abi::{self as abi, Code, Logger};
use weft_collectives::pipeline::{Member, Pipeline};
use weft_core::transport::Handle;
use weft_core::{Context, error};
use weft_export::shared::{self, TakenListener, guarded, null, output};

/// Lends the communicator the context that it has just had from the net table. A failure is how
/// NCCL learns that there is no CollNet, and no cause for a warning.
pub unsafe extern "C" fn init(context: *mut *mut c_void, id: u64, _: Logger) -> Code {
    let mut is_offered = true;
    let code = guarded(|| {
        // SAFETY: the caller's pointer is valid or null.
        let context = unsafe { output(context, null_mut(), "init's context")? };
        match offer::get().and_then(|_| shared::context_of(id)) {
            Some(of_net) => *context = of_net,
            None => is_offered = false,
        }
        Ok(())
    });
    if is_offered { code } else { abi::INVALID_USAGE }
}

/// The context is the net table's to end.
pub extern "C" fn finalize(_: *mut c_void) -> Code {
    abi::SUCCESS
}

pub unsafe extern "C" fn devices(count: *mut c_int) -> Code {
    // SAFETY: the caller's pointer is valid or null.
    unsafe {
        match offer::get() {
            Some(_) => shared::devices(count),
            None => guarded(|| output(count, 0, "the device count").map(drop)),
        }
    }
}

/// It consumes the listener, which NCCL does not close after a failure.
pub unsafe extern "C" fn connect(
    handles: *mut *mut c_void,
    ranks: c_int,
    rank: c_int,
    listener: *mut c_void,
    comm: *mut *mut c_void,
) -> Code {
    guarded(|| {
        // SAFETY: the caller's pointer is valid or null.
        let comm = unsafe { output(comm, null_mut(), "connect's output")? };
        let offer = offer::get().ok_or_else(|| {
            error!(Usage, "CollNet was used after its init had failed; set NCCL_COLLNET_ENABLE=1")
        })?;
        let TakenListener { listener, transport, device, qos } = shared::take_listener(listener)?;
        if !(0..ranks).contains(&rank) {
            return Err(error!(Argument, "there is no rank {rank} in a group of {ranks}"));
        }
        if handles.is_null() {
            return Err(null("connect's array of handles"));
        }
        // SAFETY: the array has an entry for each rank, and a `Handle` needs no alignment.
        let handle = |rank| unsafe { (*handles.add(rank)).cast::<Handle>().as_ref().copied() };
        let handles: Option<Vec<_>> = (0..ranks as usize).map(handle).collect();
        let handles = &handles.ok_or_else(|| null("one of connect's handles"))?;
        let (rank, timeout) = (rank as usize, offer.timeout);
        let member = Member { transport, device, qos, rank, handles, timeout };
        *comm = Comm::create(Pipeline::connect(&member, listener).context(|| "CollNet")?);
        Ok(())
    })
}
