//! The C kit: a [`Fabric`](weft_core::fabric::Fabric) over a vendor's table of functions, exported
//! as a plugin. `include/weft_kit.h` is generated from [`table`] and [`services`].
//!
//! The vendor's code is trusted for what C cannot check: it keeps the promises that the header
//! states, and a pointer that it passes is valid for what the header says.

mod fabric;
mod link;
pub mod services;
mod sockets;
mod status;
pub mod table;

use std::ffi::c_char;

// `WEFT_KIT_PLUGIN` defines both.
unsafe extern "C" {
    static weft_kit_name: c_char;
    static weft_kit_fabric: *const table::Fabric;
}

weft_export::export_plugin!(@named &raw const weft_kit_name, weft_export::open_fabric::<fabric::Vendor>);
