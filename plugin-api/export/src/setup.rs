//! The entry points that start the plugin, describe devices and make connections.

use crate::Plugin;
use crate::comm::{Comm, End};
use crate::guard::{Guard, guarded, null, output};
use crate::plugin::{self, Communicator, Key, Listening};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use weft_abi::{self as abi, Code, CommConfig, DeviceHandle, Logger, ProfilerCallback};
use weft_abi::{PropertiesV12, VDevicePropsV9, VDevicePropsV12};
use weft_core::transport::Handle;
use weft_core::{Env, Qos, Result, error, lock};

const _: () = assert!(size_of::<Handle>() == abi::HANDLE_BYTES && align_of::<Handle>() == 1);

fn qos(config: Option<&CommConfig>) -> Qos {
    Qos::new(config.and_then(|config| config.traffic_class.try_into().ok()))
}

pub extern "C" fn init_v6<P: Plugin>(logger: Logger) -> Code {
    // Data Direct needs `forceFlush`, which came with v9, so here it would leave the card with host
    // memory only. With Data Direct off, the card keeps ordinary GPUDirect.
    let env = || Env::capture().with("NCCL_IB_DATA_DIRECT", 0);
    guarded(|| plugin::init::<P>(logger, None, env).map(drop))
}

pub extern "C" fn init_v9<P: Plugin>(logger: Logger) -> Code {
    guarded(|| plugin::init::<P>(logger, None, Env::capture).map(drop))
}

pub extern "C" fn init_v10<P: Plugin>(logger: Logger, _: ProfilerCallback) -> Code {
    init_v9::<P>(logger)
}

pub unsafe extern "C" fn init_v11<P: Plugin>(
    context: *mut *mut c_void,
    id: u64,
    config: *mut CommConfig,
    logger: Logger,
    _: ProfilerCallback,
) -> Code {
    guarded(|| {
        // SAFETY: the caller's pointers are valid or null.
        let (context, config) =
            unsafe { (output(context, null_mut(), "init's context")?, config.as_ref()) };
        let communicator = Communicator::new(id, qos(config));
        *context = plugin::init::<P>(logger, Some(communicator), Env::capture)?.pointer();
        Ok(())
    })
}

pub extern "C" fn finalize(context: *mut c_void) -> Code {
    guarded(|| {
        plugin::finalize(Key::of(context));
        Ok(())
    })
}

/// Counts the devices.
///
/// # Safety
/// Each pointer must be null, or valid for what NCCL's contract says.
pub unsafe extern "C" fn devices(count: *mut c_int) -> Code {
    guarded(|| {
        // SAFETY: the caller's pointer is valid or null.
        let count = unsafe { output(count, 0, "the device count")? };
        *count = plugin::with(|state| Ok(state.devices.count()))?;
        Ok(())
    })
}

static SPEED_FACTOR: AtomicU16 = AtomicU16::new(1);

/// Multiplies the speeds that NCCL is told, which makes it plan more channels. It is for a library
/// that also exports a tuner, so it applies only from v9, whose releases all look for one.
pub fn scale_speeds(factor: u16) {
    SPEED_FACTOR.store(factor, Relaxed);
}

static IS_HOST_ONLY: AtomicBool = AtomicBool::new(false);

/// Keeps every device's claim on GPU memory from the caller.
pub fn offer_host_memory_only() {
    IS_HOST_ONLY.store(true, Relaxed);
}

/// Describes a device in the layout `P`.
///
/// # Safety
/// Each pointer must be null, or valid for what NCCL's contract says.
pub unsafe extern "C" fn get_properties<P: From<PropertiesV12>>(
    device: c_int,
    properties: *mut P,
) -> Code {
    guarded(|| {
        let mut newest = plugin::with(|state| state.devices.properties(device))?;
        if IS_HOST_ONLY.load(Relaxed) {
            newest.ptr_support = abi::PTR_HOST;
        }
        if size_of::<P>() >= size_of::<weft_abi::PropertiesV9>() {
            newest.speed = newest.speed.saturating_mul(SPEED_FACTOR.load(Relaxed).into());
        } else if newest.force_flush != 0 && newest.ptr_support != abi::PTR_HOST {
            // With no `forceFlush`, NCCL skips the flush wherever the topology seems to need none.
            newest.ptr_support = abi::PTR_HOST;
            plugin::with(|state| state.devices.warn_of_missing_flush(device))?;
        }
        // SAFETY: the caller's pointer is valid or null.
        unsafe { output(properties, newest.into(), "getProperties' output") }.map(drop)
    })
}

/// What becomes of the members of a group that we decline to fuse.
#[derive(Clone, Copy, PartialEq)]
enum Declined {
    /// NCCL goes on with them.
    Kept,
    /// NCCL 2.24 and 2.25 hide every physical device once any fused one exists, and do not ask
    /// again. So each member needs a fused device of its own.
    Hidden,
}

pub unsafe extern "C" fn make_v_device_v9(device: *mut c_int, group: *mut VDevicePropsV9) -> Code {
    // SAFETY: the caller's pointers are valid or null.
    unsafe {
        make_v_device(device, group.as_ref().map(|g| (g.ndevs, &g.devs[..])), Declined::Hidden)
    }
}

/// Fuses devices, for v10 and v11.
///
/// # Safety
/// Each pointer must be null, or valid for what NCCL's contract says.
pub unsafe extern "C" fn make_v_device_v10(device: *mut c_int, group: *mut VDevicePropsV9) -> Code {
    // SAFETY: the caller's pointers are valid or null.
    unsafe { make_v_device(device, group.as_ref().map(|g| (g.ndevs, &g.devs[..])), Declined::Kept) }
}

/// Fuses devices, for v12.
///
/// # Safety
/// Each pointer must be null, or valid for what NCCL's contract says.
pub unsafe extern "C" fn make_v_device_v12(
    device: *mut c_int,
    group: *mut VDevicePropsV12,
) -> Code {
    // SAFETY: the caller's pointers are valid or null.
    unsafe { make_v_device(device, group.as_ref().map(|g| (g.ndevs, &g.devs[..])), Declined::Kept) }
}

/// The number of members, and the slots that hold them.
type Group<'a> = (c_int, &'a [c_int]);

unsafe fn make_v_device(device: *mut c_int, group: Option<Group>, declined: Declined) -> Code {
    let mut fused = true;
    // SAFETY: the caller's pointer is valid or null.
    let code = guarded(|| unsafe { fuse(device, group, declined) }.map(|done| fused = done));
    // Declining is routine, and NCCL goes on with the members, so it is no cause for a warning.
    // NCCL 2.24 and 2.25 would fail the communicator for `INVALID_USAGE`.
    if fused { code } else { weft_abi::INTERNAL_ERROR }
}

unsafe fn fuse(device: *mut c_int, group: Option<Group>, declined: Declined) -> Result<bool> {
    // SAFETY: the caller's pointer is valid or null.
    let device = unsafe { output(device, -1, "makeVDevice's output")? };
    let (count, slots) = group.ok_or_else(|| null("makeVDevice's group"))?;
    let members = usize::try_from(count).ok().filter(|&n| n > 0).and_then(|n| slots.get(..n));
    let members = members.ok_or_else(|| {
        error!(Argument, "cannot fuse {count} devices: choose 1 to {}", slots.len())
    })?;
    plugin::with(|state| {
        if !state.devices.can_be_placed(members) {
            weft_core::info!("not fusing the devices {members:?}, which share their load anyway");
            if declined == Declined::Hidden {
                state.devices.fuse_each_alone(state.transport, members)?;
            }
            return Ok(false);
        }
        *device = state.devices.fuse(state.transport, members)?;
        Ok(true)
    })
}

pub unsafe extern "C" fn listen_v6(
    device: c_int,
    handle: *mut c_void,
    listener: *mut *mut c_void,
) -> Code {
    // SAFETY: NCCL passes room for a handle, and a place for the listener. A null context is
    // allowed.
    unsafe { listen_v11(null_mut(), device, handle, listener) }
}

/// Makes a listener that lasts until it is closed or its context ends.
///
/// # Safety
/// Each pointer must be null, or valid for what NCCL's contract says.
pub unsafe extern "C" fn listen_v11(
    context: *mut c_void,
    device: c_int,
    handle: *mut c_void,
    listener: *mut *mut c_void,
) -> Code {
    guarded(|| {
        // SAFETY: the caller's pointers are valid or null, and a `Handle` needs no alignment.
        let (key, handle) = unsafe {
            (
                output(listener, null_mut(), "listen's output")?,
                output(handle.cast::<Handle>(), [0; _], "listen's handle")?,
            )
        };
        let (transport, id) =
            plugin::with(|state| Ok((state.transport, state.devices.id(device)?)))?;
        let listener;
        (listener, *handle) = transport.listen(id)?;
        let (listener, context) = (Mutex::new(listener), Key::of(context));
        let listening =
            Arc::new(Listening { listener, guard: Guard::default(), context, device: id });
        plugin::with(|state| {
            let new = state.new_key();
            state.listeners.insert(new, listening);
            *key = new.pointer();
            Ok(())
        })
    })
}

/// Closes a listener, which may be null or closed already.
pub extern "C" fn close_listen(listener: *mut c_void) -> Code {
    guarded(|| {
        // The listener is dropped here, outside the lock. Before `init` there is none to close.
        drop(plugin::with(|state| Ok(state.listeners.remove(&Key::of(listener)))));
        Ok(())
    });
    // An error would make NCCL skip the rest of its cleanup.
    abi::SUCCESS
}

pub unsafe extern "C" fn connect_v6(
    device: c_int,
    handle: *mut c_void,
    comm: *mut *mut c_void,
) -> Code {
    // SAFETY: NCCL passes a whole handle, and a place for the comm.
    guarded(|| unsafe { connect(Key::NONE, device, Qos::default(), handle, comm) })
}

pub unsafe extern "C" fn connect_v7(
    device: c_int,
    handle: *mut c_void,
    comm: *mut *mut c_void,
    _: *mut *mut DeviceHandle,
) -> Code {
    // SAFETY: NCCL passes a whole handle, and a place for the comm.
    unsafe { connect_v6(device, handle, comm) }
}

pub unsafe extern "C" fn connect_v10(
    device: c_int,
    config: *mut CommConfig,
    handle: *mut c_void,
    comm: *mut *mut c_void,
    _: *mut *mut DeviceHandle,
) -> Code {
    // SAFETY: the caller's pointers are valid or null.
    guarded(|| unsafe { connect(Key::NONE, device, qos(config.as_ref()), handle, comm) })
}

pub unsafe extern "C" fn connect_v11(
    context: *mut c_void,
    device: c_int,
    handle: *mut c_void,
    comm: *mut *mut c_void,
    _: *mut *mut DeviceHandle,
) -> Code {
    guarded(|| {
        let qos = plugin::with(|state| Ok(state.qos(Key::of(context)))).unwrap_or_default();
        // SAFETY: NCCL passes a whole handle, and a place for the comm.
        unsafe { connect(Key::of(context), device, qos, handle, comm) }
    })
}

unsafe fn connect(
    context: Key,
    device: c_int,
    qos: Qos,
    handle: *mut c_void,
    comm: *mut *mut c_void,
) -> Result<()> {
    // SAFETY: the caller's pointers are valid or null, and a `Handle` needs no alignment.
    let (comm, handle) = unsafe {
        (output(comm, null_mut(), "connect's output")?, handle.cast::<Handle>().as_mut())
    };
    let handle = handle.ok_or_else(|| null("connect's handle"))?;
    let (transport, id) = plugin::with(|state| Ok((state.transport, state.devices.id(device)?)))?;
    let outcome = transport.connect(id, handle, qos);
    plugin::with(|state| {
        state.track_connect(context, handle, matches!(outcome, Ok(None)));
        Ok(())
    })?;
    if let Some(sender) = outcome? {
        *comm = Comm::create(End::Sender(sender));
    }
    Ok(())
}

pub unsafe extern "C" fn accept_v6(listener: *mut c_void, comm: *mut *mut c_void) -> Code {
    let mut found = None;
    let lookup = guarded(|| {
        // SAFETY: the caller's pointer is valid or null.
        let comm = unsafe { output(comm, null_mut(), "accept's output")? };
        let listening = plugin::with(|state| Ok(state.listeners.get(&Key::of(listener)).cloned()))?;
        found = Some((
            comm,
            listening.ok_or_else(|| error!(Argument, "accept's listener is NULL or closed"))?,
        ));
        Ok(())
    });
    let Some((comm, listening)) = found else { return lookup };
    listening.guard.run(|| {
        if let Some(receiver) = lock(&listening.listener).accept()? {
            *comm = Comm::create(End::Receiver(receiver));
        }
        Ok(())
    })
}

pub unsafe extern "C" fn accept_v7(
    listener: *mut c_void,
    comm: *mut *mut c_void,
    _: *mut *mut DeviceHandle,
) -> Code {
    // SAFETY: NCCL passes a live listener, and a place for the comm.
    unsafe { accept_v6(listener, comm) }
}
