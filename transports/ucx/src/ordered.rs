//! A datatype with which UCX leaves the copy into a receive buffer to us.
//!
//! UCX cuts a message at any byte and places each part with `memcpy`, which may store the upper half
//! of a word first. Under LL the GPU would then take a flag for data that has not arrived.

use crate::api::Ucp;
use crate::sys::*;
use std::ffi::c_void;
use std::{ptr, slice};
use weft_core::{Result, copy_in_order};

/// The room of NCCL's LL receives. Longer ones are left to UCX, which may place them with no copy.
pub const LL_ROOM: usize = 64 << 10;

/// What a receive of this datatype passes as its buffer. It must stay in place until the receive ends.
#[derive(Clone, Copy)]
pub struct Room {
    pub address: *mut u8,
    pub len: usize,
}

impl Room {
    pub const NONE: Self = Self { address: ptr::null_mut(), len: 0 };
}

pub struct Datatype {
    pub raw: ucp_datatype_t,
    destroy: unsafe extern "C" fn(ucp_datatype_t),
}

impl Datatype {
    /// It serves receives only.
    pub fn new(ucp: &Ucp) -> Result<Self> {
        let calls = ucp_generic_dt_ops_t {
            start_pack: None,
            start_unpack: Some(start),
            packed_size: Some(room),
            pack: None,
            unpack: Some(place),
            finish: Some(finish),
        };
        let mut raw = 0;
        // SAFETY: UCX copies the table, and stores one handle.
        let status = unsafe { (ucp.ucp_dt_create_generic)(&calls, ptr::null_mut(), &mut raw) };
        ucp.check("ucp_dt_create_generic", status)?;
        Ok(Self { raw, destroy: ucp.ucp_dt_destroy })
    }
}

impl Drop for Datatype {
    fn drop(&mut self) {
        // SAFETY: its owner has ended the worker whose receives used it.
        unsafe { (self.destroy)(self.raw) };
    }
}

extern "C" fn start(_: *mut c_void, room: *mut c_void, _: usize) -> *mut c_void {
    room
}

extern "C" fn finish(_: *mut c_void) {}

unsafe extern "C" fn room(room: *mut c_void) -> usize {
    // SAFETY: UCX passes back the receive's `Room`.
    unsafe { room.cast::<Room>().read().len }
}

unsafe extern "C" fn place(
    room: *mut c_void,
    offset: usize,
    part: *const c_void,
    len: usize,
) -> ucs_status_t {
    // SAFETY: UCX passes back the receive's `Room`, which is writable, and `len` bytes of its own.
    unsafe {
        let room = room.cast::<Room>().read();
        if offset > room.len || len > room.len - offset {
            return UCS_ERR_MESSAGE_TRUNCATED;
        }
        if len > 0 {
            copy_in_order(slice::from_raw_parts(part.cast(), len), room.address.add(offset));
        }
    }
    UCS_OK
}
