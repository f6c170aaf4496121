//! The functions that libibverbs exports, at the versions whose layouts [`sys`](crate::sys) has.
//! The data path's calls are not exported: they sit in each device's table of operations.

use crate::sys::*;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::OnceLock;
use weft_core::Result;
use weft_loader::{Library, Symbol, Wanted};

const WANTED: Wanted = Wanted::new("libibverbs.so.1", "rdma-core (libibverbs1)");

/// A queue pair's options for enhanced connection establishment.
#[repr(C)]
#[derive(Default)]
#[allow(non_camel_case_types)]
pub struct ibv_ece {
    pub vendor_id: u32,
    pub options: u32,
    /// Reserved, and 0.
    pub comp_mask: u32,
}

macro_rules! functions {
    (
        required { $($required:ident = $name:literal: $type:ty;)+ }
        optional { $($optional:ident = $late:literal @ $version:literal: $late_type:ty;)+ }
    ) => {
        pub struct Api {
            pub path: PathBuf,
            $(pub $required: $type,)+
            $(pub $optional: Option<$late_type>,)+
        }

        impl Api {
            fn resolve(library: &Library) -> Result<Self> {
                // SAFETY: each type restates the function's prototype at that version.
                unsafe {
                    Ok(Self {
                        path: library.path().into(),
                        $($required: library.required(Symbol::versioned($name, c"IBVERBS_1.1"))?,)+
                        $($optional: library.optional(Symbol::versioned($late, $version)),)+
                    })
                }
            }
        }
    };
}

functions! {
    required {
        fork_init = c"ibv_fork_init": unsafe extern "C" fn() -> c_int;
        get_device_list = c"ibv_get_device_list":
            unsafe extern "C" fn(*mut c_int) -> *mut *mut ibv_device;
        free_device_list = c"ibv_free_device_list": unsafe extern "C" fn(*mut *mut ibv_device);
        open_device = c"ibv_open_device": unsafe extern "C" fn(*mut ibv_device) -> *mut ibv_context;
        close_device = c"ibv_close_device": unsafe extern "C" fn(*mut ibv_context) -> c_int;
        query_device = c"ibv_query_device":
            unsafe extern "C" fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        query_port = c"ibv_query_port":
            unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        get_async_event = c"ibv_get_async_event":
            unsafe extern "C" fn(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ack_async_event = c"ibv_ack_async_event": unsafe extern "C" fn(*mut ibv_async_event);
        alloc_pd = c"ibv_alloc_pd": unsafe extern "C" fn(*mut ibv_context) -> *mut ibv_pd;
        dealloc_pd = c"ibv_dealloc_pd": unsafe extern "C" fn(*mut ibv_pd) -> c_int;
        reg_mr = c"ibv_reg_mr":
            unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
        dereg_mr = c"ibv_dereg_mr": unsafe extern "C" fn(*mut ibv_mr) -> c_int;
        create_cq = c"ibv_create_cq":
            unsafe extern "C" fn(*mut ibv_context, c_int, *mut c_void, *mut c_void, c_int)
                -> *mut ibv_cq;
        destroy_cq = c"ibv_destroy_cq": unsafe extern "C" fn(*mut ibv_cq) -> c_int;
        create_qp = c"ibv_create_qp":
            unsafe extern "C" fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        modify_qp = c"ibv_modify_qp":
            unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
        destroy_qp = c"ibv_destroy_qp": unsafe extern "C" fn(*mut ibv_qp) -> c_int;
        wc_status_str = c"ibv_wc_status_str": unsafe extern "C" fn(ibv_wc_status) -> *const c_char;
    }
    optional {
        reg_mr_iova2 = c"ibv_reg_mr_iova2" @ c"IBVERBS_1.8":
            unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        query_ece = c"ibv_query_ece" @ c"IBVERBS_1.10":
            unsafe extern "C" fn(*mut ibv_qp, *mut ibv_ece) -> c_int;
        set_ece = c"ibv_set_ece" @ c"IBVERBS_1.10":
            unsafe extern "C" fn(*mut ibv_qp, *mut ibv_ece) -> c_int;
        reg_dmabuf_mr = c"ibv_reg_dmabuf_mr" @ c"IBVERBS_1.12":
            unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_uint) -> *mut ibv_mr;
        is_fork_initialized = c"ibv_is_fork_initialized" @ c"IBVERBS_1.13":
            unsafe extern "C" fn() -> ibv_fork_status;
    }
}

impl Api {
    /// Loads the library, once.
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        // SAFETY: libibverbs does nothing at load time but register its providers.
        let load = || Self::resolve(&unsafe { Library::open(&WANTED, None) }?);
        API.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    /// Keeps a forked data loader from taking registered pages away from this process, on kernels
    /// that do not see to it themselves.
    pub fn prepare_for_forks(&self) {
        // SAFETY: neither call has a precondition. The second fails, harmlessly, if another
        // library has registered memory already.
        unsafe {
            if self.is_fork_initialized.is_none_or(|status| status() == IBV_FORK_DISABLED) {
                (self.fork_init)();
            }
        }
    }
}

/// The outcome of a call that returns an object, or null and `errno`.
pub fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// The outcome of a call that returns an error number. Some providers return -1 and set `errno`.
#[inline]
pub fn succeeded(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// A C structure in which every field may be zero.
///
/// # Safety
/// All zeroes must be a value of the type.
pub unsafe trait Zeroed: Sized {
    #[inline]
    fn zeroed() -> Self {
        // SAFETY: the trait's promise.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! zeroed {
    ($($type:ty)+) => {$(
        // SAFETY: it holds only integers and raw pointers.
        unsafe impl Zeroed for $type {}
    )+};
}
zeroed!(ibv_ah_attr ibv_async_event ibv_device_attr ibv_port_attr ibv_qp_attr ibv_qp_init_attr);
zeroed!(ibv_send_wr);
