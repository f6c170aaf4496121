//! A flow is one connection's share of the protocol: opening, matching, credits, replay and
//! closing. Its two ends are state machines with no link, lock or clock. `handle_*` methods take
//! what has happened, and `poll_*` methods give what to send. `docs/protocol.md` argues why both
//! ends pair messages with buffers alike.
#![forbid(unsafe_code)]

mod backlog;
mod credits;
mod end;
mod flushes;
mod inbound;
mod outbound;
mod parts;
mod pieces;
mod receive_buffer;
mod receiver;
mod send_request;
mod sender;
mod window;

pub use end::{Activity, Fault, FlowEnd, Unfinished, violation};
pub use flushes::Flushes;
pub use inbound::{Inbound, Urgency};
pub use outbound::{Admission, Outbound};
pub use parts::{Allowance, Burst, RunOfPuts};
pub use pieces::{Piece, PieceSizes, PutId};
pub use receiver::ReceiveFlow;
pub use sender::{SendEvent, SendFlow};
pub use window::EagerLimits;
