//! A link's data streams, which exist only while long puts flow.
//!
//! 1. The end that dialled connects a few sockets to the listener, and names the link in each.
//! 2. The listener passes each to that link, which answers with an [`Acceptance`]. Only then does
//!    a stream carry puts, so one that is refused or unanswered loses nothing.
//! 3. After [`IDLE_TIME`] without a put, the sender writes an end frame on each stream. The receiver
//!    reads it after the last put and closes the stream, which tells the sender that all was read.
//!
//! While no stream is open for puts, they take the control socket.

mod arrivals;
mod inbound;
mod opening;
mod outbound;
mod receiving;
mod sending;
mod shared;
mod transfer;
mod width;

pub use arrivals::{Arrival, Arrivals};
pub use inbound::InboundStreams;
pub use outbound::OutboundStreams;
pub use shared::StreamShared;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use weft_core::{Error, info};

/// Longer than the pause in an ordinary training step.
pub const IDLE_TIME: Duration = Duration::from_secs(15);

/// Every busy link may try again every few seconds, so this logs ever more rarely.
pub fn log_failure_to_open(cause: &Error) {
    static FAILURES: AtomicU64 = AtomicU64::new(0);
    let failures = FAILURES.fetch_add(1, Relaxed) + 1;
    if failures.is_power_of_two() {
        info!("a data stream did not open, which costs only speed ({failures} so far): {cause}");
    }
}

/// The only byte that the receiver writes on a stream.
#[derive(Clone, Copy, PartialEq)]
pub enum Acceptance {
    Plain = 1,
    /// It checks the sender's [`Revocation`](crate::lending::Revocation) on this stream.
    WithPage = 2,
}

impl Acceptance {
    fn decode(byte: u8) -> Option<Self> {
        [Self::Plain, Self::WithPage].into_iter().find(|&known| known as u8 == byte)
    }
}
