//! The constants and structs that are newer than the headers from which `sys` is generated.
#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_void};

/// From 1.18.
pub const FI_OPT_CUDA_API_PERMITTED: c_int = 10;
pub const FI_OPT_EFA_EMULATED_READ: c_int = -(0xefa << 16) + 1;
pub const FI_OPT_EFA_EMULATED_WRITE: c_int = -(0xefa << 16) + 2;
pub const FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES: c_int = -(0xefa << 16) + 5;
pub const FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES: c_int = -(0xefa << 16) + 6;

/// From 1.20. With this flag, `fi_mr_attr::mr_iov` points to a [`fi_mr_dmabuf`].
pub const FI_MR_DMABUF: u64 = 1 << 40;

#[repr(C)]
pub struct fi_mr_dmabuf {
    pub fd: c_int,
    pub offset: u64,
    pub len: usize,
    pub base_addr: *mut c_void,
}

/// A struct to which later releases append fields, with zeros in their place.
#[repr(C)]
pub struct Grown<T>(pub T, [u64; 16]);

impl<T> Grown<T> {
    pub fn new(known: T) -> Self {
        Self(known, [0; _])
    }

    /// A pointer through which the library may reach the later fields too.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        std::ptr::from_mut(self).cast()
    }
}
