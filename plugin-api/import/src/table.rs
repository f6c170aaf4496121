//! One function table for all ABI versions.

use crate::log::{LOGGER, check};
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use weft_abi::{self as abi, CommConfig, DeviceHandle, PropertiesV12};
use weft_core::transport::MAX_GROUP;
use weft_core::{Result, error};

pub type Raw = *mut c_void;

/// Fills the structs that a plugin must write in full, so that what it skips can be seen.
pub const POISON: u8 = 0xa5;

/// A copy of a plugin's table. Every method calls the plugin, so all are unsafe: their pointers
/// must be what NCCL's interface says.
#[derive(Clone, Copy)]
pub enum Table {
    V6(abi::NetV6),
    V7(abi::NetV7),
    V8(abi::NetV8),
    V9(abi::NetV9),
    V10(abi::NetV10),
    V11(abi::NetV11),
    V12(abi::NetV12),
}

/// Evaluates one expression for each group of versions that share a signature.
macro_rules! by_version {
    ($table:expr, $net:ident: $($($version:ident)|+ => $body:expr,)+) => {
        match $table { $($(Table::$version($net) => $body,)+)+ }
    };
}

/// A slot whose type never changed.
macro_rules! slot {
    ($table:expr, $slot:ident) => {
        $crate::table::by_version!($table, net: V6 | V7 | V8 | V9 | V10 | V11 | V12 => net.$slot,)
    };
}
pub(crate) use {by_version, slot};

/// Calls a slot by its name in NCCL's header, failing if it is null or returns an error.
macro_rules! call {
    ($name:literal, $slot:expr $(, $argument:expr)*) => {
        match $slot {
            Some(function) => $crate::log::check($name, function($($argument),*)),
            None => Err(weft_core::error!(Internal, "the plugin's {} is NULL", $name)),
        }
    };
}
pub(crate) use call;

/// The arrays of one `irecv` or `iflush`.
#[derive(Default)]
pub struct Group {
    pub count: c_int,
    pub data: [Raw; MAX_GROUP],
    pub sizes: [usize; MAX_GROUP],
    pub narrow_sizes: [c_int; MAX_GROUP],
    pub tags: [c_int; MAX_GROUP],
    pub mhandles: [Raw; MAX_GROUP],
}

#[inline]
pub fn narrow(len: usize) -> Result<c_int> {
    len.try_into().map_err(|_| error!(Argument, "{len} bytes exceed what this ABI can express"))
}

impl Table {
    /// `address` is that of the symbol for `version`, one of [`ABI_VERSIONS`](crate::ABI_VERSIONS).
    pub unsafe fn read(address: NonNull<c_void>, version: u32) -> Self {
        // SAFETY: the symbol's name gives its layout.
        unsafe {
            match version {
                6 => Self::V6(address.cast().read()),
                7 => Self::V7(address.cast().read()),
                8 => Self::V8(address.cast().read()),
                9 => Self::V9(address.cast().read()),
                10 => Self::V10(address.cast().read()),
                11 => Self::V11(address.cast().read()),
                _ => Self::V12(address.cast().read()),
            }
        }
    }

    pub unsafe fn name(&self) -> String {
        let name = slot!(self, name);
        if name.is_null() {
            return String::new();
        }
        // SAFETY: a table's name is a constant string.
        unsafe { CStr::from_ptr(name) }.to_string_lossy().into()
    }

    /// Returns the context, which is null before v11.
    pub unsafe fn init(&self, communicator: u64) -> Result<Raw> {
        unsafe extern "C" fn no_profiler(_: *mut Raw, _: c_int, _: Raw, _: i64, _: Raw) -> c_int {
            abi::SUCCESS
        }
        let profiler: abi::ProfilerCallback = Some(no_profiler);
        let mut context = null_mut();
        let mut config = CommConfig { traffic_class: abi::TRAFFIC_CLASS_UNSET };
        // SAFETY: the pointers are to locals, which the plugin may use during the call.
        unsafe {
            by_version!(self, net:
                V6 | V7 | V8 | V9 => call!("init", net.init, LOGGER),
                V10 => call!("init", net.init, LOGGER, profiler),
                V11 | V12 => {
                    call!("init", net.init, &mut context, communicator, &mut config, LOGGER, profiler)
                },
            )?;
        }
        Ok(context)
    }

    pub unsafe fn finalize(&self, context: Raw) -> Result<()> {
        // SAFETY: the caller passes a live context.
        unsafe {
            match self {
                Self::V11(net) => call!("finalize", net.finalize, context),
                Self::V12(net) => call!("finalize", net.finalize, context),
                _ => Ok(()),
            }
        }
    }

    /// What the plugin leaves unwritten holds [`POISON`].
    pub unsafe fn properties(&self, device: c_int) -> Result<PropertiesV12> {
        unsafe fn ask<P: Into<PropertiesV12>>(
            slot: Option<unsafe extern "C" fn(c_int, *mut P) -> abi::Code>,
            device: c_int,
        ) -> Result<PropertiesV12> {
            let mut properties = std::mem::MaybeUninit::<P>::uninit();
            // SAFETY: each layout holds only numbers and raw pointers, so any bytes are valid.
            unsafe {
                properties.as_mut_ptr().write_bytes(POISON, 1);
                call!("getProperties", slot, device, properties.as_mut_ptr())?;
                Ok(properties.assume_init().into())
            }
        }
        // SAFETY: the slot is the plugin's own.
        unsafe {
            by_version!(self, net:
                V6 | V7 | V8 | V9 | V10 | V11 | V12 => ask(net.get_properties, device),
            )
        }
    }

    /// The new device, or `None` if this table cannot fuse so many.
    pub unsafe fn fuse(&self, mut members: abi::VDevicePropsV12) -> Result<Option<c_int>> {
        let mut device = -1;
        let fits_v9 = members.ndevs as usize <= abi::MAX_FUSED_V9;
        // SAFETY: the pointers are to locals.
        let code = unsafe {
            match *self {
                Self::V9(abi::NetV9 { make_v_device: Some(fuse), .. })
                | Self::V10(abi::NetV10 { make_v_device: Some(fuse), .. })
                | Self::V11(abi::NetV11 { make_v_device: Some(fuse), .. })
                    if fits_v9 =>
                {
                    fuse(&mut device, &mut members.into())
                }
                Self::V12(abi::NetV12 { make_v_device: Some(fuse), .. }) => {
                    fuse(&mut device, &mut members)
                }
                _ => return Ok(None),
            }
        };
        check("makeVDevice", code).map(|()| Some(device))
    }

    pub unsafe fn listen(&self, context: Raw, device: c_int, handle: Raw) -> Result<Raw> {
        let mut listener = null_mut();
        // SAFETY: the caller passes a live context and room for a handle.
        unsafe {
            by_version!(self, net:
                V6 | V7 | V8 | V9 | V10 => call!("listen", net.listen, device, handle, &mut listener),
                V11 | V12 => call!("listen", net.listen, context, device, handle, &mut listener),
            )?;
        }
        Ok(listener)
    }

    pub unsafe fn connect(
        &self,
        context: Raw,
        device: c_int,
        mut config: CommConfig,
        handle: Raw,
    ) -> Result<Raw> {
        let mut comm = null_mut();
        let mut offload: *mut DeviceHandle = null_mut();
        // SAFETY: the caller passes a live context and a writable handle.
        unsafe {
            by_version!(self, net:
                V6 => call!("connect", net.connect, device, handle, &mut comm),
                V7 | V8 | V9 => call!("connect", net.connect, device, handle, &mut comm, &mut offload),
                V10 => {
                    call!("connect", net.connect, device, &mut config, handle, &mut comm, &mut offload)
                },
                V11 | V12 => {
                    call!("connect", net.connect, context, device, handle, &mut comm, &mut offload)
                },
            )?;
        }
        Ok(comm)
    }

    pub unsafe fn accept(&self, listener: Raw) -> Result<Raw> {
        let mut comm = null_mut();
        let mut offload: *mut DeviceHandle = null_mut();
        // SAFETY: the caller passes a live listener.
        unsafe {
            by_version!(self, net:
                V6 => call!("accept", net.accept, listener, &mut comm),
                V7 | V8 | V9 | V10 | V11 | V12 => {
                    call!("accept", net.accept, listener, &mut comm, &mut offload)
                },
            )?;
        }
        Ok(comm)
    }

    pub unsafe fn register(&self, comm: Raw, data: Raw, len: usize, kind: c_int) -> Result<Raw> {
        let mut mhandle = null_mut();
        // SAFETY: the caller passes a live comm and mapped memory.
        unsafe {
            by_version!(self, net:
                V6 | V7 => call!("regMr", net.reg_mr, comm, data, narrow(len)?, kind, &mut mhandle),
                V8 | V9 | V10 | V11 | V12 => {
                    call!("regMr", net.reg_mr, comm, data, len, kind, &mut mhandle)
                },
            )?;
        }
        Ok(mhandle)
    }

    #[inline]
    pub unsafe fn send(
        &self,
        comm: Raw,
        (data, len): (Raw, usize),
        tag: c_int,
        mhandle: Raw,
        request: &mut Raw,
    ) -> Result<()> {
        // SAFETY: the caller passes a live comm, and memory that `mhandle` covers.
        unsafe {
            by_version!(self, net:
                V6 | V7 | V8 => {
                    call!("isend", net.isend, comm, data, narrow(len)?, tag, mhandle, request)
                },
                V9 => call!("isend", net.isend, comm, data, len, tag, mhandle, request),
                V10 | V11 | V12 => {
                    call!("isend", net.isend, comm, data, len, tag, mhandle, null_mut(), request)
                },
            )
        }
    }

    #[inline]
    pub unsafe fn receive(&self, comm: Raw, group: &mut Group, request: &mut Raw) -> Result<()> {
        let (count, data, tags) = (group.count, group.data.as_mut_ptr(), group.tags.as_mut_ptr());
        let (sizes, narrow_sizes) = (group.sizes.as_mut_ptr(), group.narrow_sizes.as_mut_ptr());
        let mhandles = group.mhandles.as_mut_ptr();
        let mut phandles = [null_mut(); MAX_GROUP];
        // SAFETY: the caller passes a live comm, and memory that the mhandles cover.
        unsafe {
            by_version!(self, net:
                V6 | V7 | V8 => {
                    call!("irecv", net.irecv, comm, count, data, narrow_sizes, tags, mhandles, request)
                },
                V9 => call!("irecv", net.irecv, comm, count, data, sizes, tags, mhandles, request),
                V10 | V11 | V12 => {
                    let phandles = phandles.as_mut_ptr();
                    call!("irecv", net.irecv, comm, count, data, sizes, tags, mhandles, phandles, request)
                },
            )
        }
    }
}
