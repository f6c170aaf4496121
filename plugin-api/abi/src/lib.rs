//! The C layouts of NCCL's net plugin interface, versions 6 to 12, for both sides of it.
//!
//! A library exports each table as the data symbol `ncclNetPlugin_vN`, or for CollNet
//! `ncclCollNetPlugin_vN`. `include/weft_net.h` is generated from these types.
//!
//! ```
//! use core::ffi::CStr;
//!
//! /// # Safety
//! /// `table` is a loaded plugin's `ncclNetPlugin_v12`.
//! unsafe fn net_name(table: &weft_abi::NetV12) -> &CStr {
//!     unsafe { CStr::from_ptr(table.name) }
//! }
//! ```

#![no_std]

mod calls;
mod collnet;
mod constants;
mod convert;
mod structs;
mod tables;

pub use calls::*;
pub use collnet::*;
pub use constants::*;
pub use structs::*;
pub use tables::*;
