//! Anyone's NCCL net plugin as a [`Transport`](weft_core::transport::Transport), through ABI v6 to
//! v12. It adds nothing to the wire.
//!
//! ```no_run
//! use weft_core::transport::Transport;
//!
//! // SAFETY: the file is a plugin that we trust.
//! let plugin = unsafe { weft_foreign::Foreign::load("dist/lib/libnccl-net-weft.so", Some(8)) }?;
//! let (listener, handle) = plugin.listen(0)?;
//! # Ok::<(), weft_core::Error>(())
//! ```
//!
//! The plugin's log lines become `tracing` events, and the error of a failed call carries its last
//! warning. Where a plugin reports no size for a message, `test` leaves the caller's value.

mod connection;
mod library;
mod log;
mod plugin;
mod properties;
mod table;

pub use library::{ABI_VERSIONS, Library};
pub use plugin::{CallQuirks, Foreign};
