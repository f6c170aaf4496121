//! The two seams of Weft.
//!
//! * [`fabric`] is what a vendor implements: place bytes, report completions.
//! * [`transport`] has NCCL's semantics. The engine builds one from any fabric, and the plugin
//!   shim, the benchmark, the conformance suite and the collectives consume it.
//!
//! A vendor reaches this crate through `nccl-weft-kit`. Code above the second seam works on any
//! transport:
//!
//! ```
//! use weft_core::transport::{Receiver, Sender, Transport};
//! use weft_core::{Qos, Result};
//!
//! /// Connects the first device to itself. No call waits, so one thread drives both ends.
//! fn loop_back(transport: &dyn Transport) -> Result<(Box<dyn Sender>, Box<dyn Receiver>)> {
//!     let (mut listener, mut handle) = transport.listen(0)?;
//!     let (mut sender, mut receiver) = (None, None);
//!     while sender.is_none() || receiver.is_none() {
//!         if sender.is_none() {
//!             sender = transport.connect(0, &mut handle, Qos::default())?;
//!         }
//!         if receiver.is_none() {
//!             receiver = listener.accept()?;
//!         }
//!     }
//!     Ok(sender.zip(receiver).expect("the loop waited for both"))
//! }
//! ```

mod accept_queue;
mod descriptors;
mod device;
mod error;
pub mod fabric;
mod fork;
mod guid;
mod liveness;
pub mod log;
mod memory;
mod ordered_copy;
mod per_process;
mod queue;
mod random;
mod report;
pub mod settings;
pub mod staging;
mod sync;
mod thread;
pub mod transport;
pub mod wire;

pub use accept_queue::AcceptQueue;
pub use descriptors::descriptors_are_scarce;
pub use device::{Device, DeviceId, Qos, bus_id, pci_function};
pub use error::{Context, Error, ErrorKind, Result};
pub use fork::{CloseOnFork, Process};
pub use guid::guid_on_this_host;
pub use liveness::{Liveness, LivenessAction};
pub use memory::{DmaBuf, LINE, Memory, MemoryKind};
pub use ordered_copy::copy_in_order;
pub use per_process::PerProcess;
pub use queue::ByteQueue;
pub use random::random_bytes;
pub use report::{Finding, Report, Verdict};
pub use settings::Env;
pub use thread::spawn;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` even if a holder panicked, so that teardown still runs after a caught panic.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
