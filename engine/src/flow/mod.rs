//! Matching, credits, acknowledgements and replay, as two state machines with no link, thread or
//! clock. `docs/protocol.md` argues why both ends pair messages with buffers alike.

mod backlog;
mod credits;
mod inbound;
mod outbound;

pub use inbound::{Inbound, Urgency};
pub use outbound::{Admission, Outbound};

use crate::wire::record::Eager;
use weft_core::transport::Region;
use weft_core::{Error, MemoryKind, error};

/// The longest message: NCCL's `test` reports sizes as `int`.
pub const MAX_MESSAGE: usize = i32::MAX as usize;

/// A caller's buffer, for as long as a request holds it.
#[derive(Clone, Copy, Debug)]
pub struct Loan {
    pub address: usize,
    pub len: u32,
    pub kind: MemoryKind,
    /// Covers the buffer, if present.
    pub region: Option<Region>,
}

impl Loan {
    pub const NONE: Self = Self { address: 0, len: 0, kind: MemoryKind::Host, region: None };

    pub fn pointer(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

/// What ends a connection from within the flow.
#[derive(Clone, Debug)]
pub enum Fault {
    Oversize { len: u32, room: u32 },
    Other(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

#[cold]
fn violation(what: &str) -> Error {
    error!(Remote, "the peer broke the protocol: {what}")
}

/// The bytes of eager records that either end holds: the sender for replay, the receiver for
/// messages that came before their buffers.
fn window(eager_limit: usize) -> usize {
    (3 * eager_limit).max(48 << 10)
}

/// What an eager message counts against the window. The floor bounds the number of messages, and
/// with it the time that a search of a backlog takes.
#[inline]
fn cost(payload: usize) -> u64 {
    (Eager::HEADER + payload).max(256) as u64
}

/// How a flow spends its time just now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Idle,
    /// The peer has not made the matching call.
    WaitingForPeer,
    /// Bytes are on their way.
    Moving,
}

/// The requests that a flow has not finished.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unfinished {
    pub requests: usize,
    pub bytes: u64,
}
