//! The counters that an engine publishes, and how another process finds and reads them.
//!
//! Each engine rewrites one anonymous file, its [`Page`]. Others reach it only through
//! `/proc/PID/fd`, so it needs no port and no directory, and goes away with its process.

mod format;
mod page;
mod source;

pub use format::{Encoder, decode};
pub use page::Page;
pub use source::Source;

use std::time::{Duration, SystemTime};

/// How often an engine that has connections publishes.
pub const INTERVAL: Duration = Duration::from_millis(500);

/// What an engine published at one moment. Its names may hold any character.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// The publisher's process id, in its own PID namespace.
    pub pid: u32,
    /// The process's rank, if its launcher told it.
    pub rank: Option<u32>,
    /// The name of the engine's fabric.
    pub transport: String,
    /// When it was published.
    pub time: SystemTime,
    /// Every peer that the engine has had, in the order of their names.
    pub peers: Vec<Peer>,
}

/// The totals over all connections with one process, open and closed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    /// Its host's name and its process id.
    pub name: String,
    /// The connections to it.
    pub send: Flow,
    /// The connections from it.
    pub receive: Flow,
    /// The local devices that have had a link with it or should have, in the order of their names.
    pub rails: Vec<(String, Rail)>,
}

/// The connections with one peer in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    /// Messages finished.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Connections that ended with messages pending.
    pub failures: u64,
    /// Time in which the peer had not made the matching call, summed over connections.
    pub waiting_for_peer: Duration,
    /// Time in which bytes were on their way, summed likewise.
    pub on_the_wire: Duration,
    /// The connections that are open now.
    pub connections: u64,
    /// Their unfinished messages.
    pub pending: u64,
    /// The bytes of those.
    pub pending_bytes: u64,
    /// The request that has waited longest.
    pub oldest: Option<Wait>,
}

/// The next request of a connection that is finishing none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// How long the connection has had requests and finished none.
    pub time: Duration,
    /// How many messages the connection finished before.
    pub after_messages: u64,
    /// What it waits for.
    pub cause: Cause,
}

/// What a request waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The peer has not made the matching call.
    Peer = 1,
    /// Bytes are on their way.
    Wire = 2,
    /// The connection has no link.
    Path = 3,
}

/// The links with one peer through one local device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rail {
    /// Payload bytes sent, replays included.
    pub sent_bytes: u64,
    /// Payload bytes received, replays included.
    pub received_bytes: u64,
    /// Packets that the fabric sent again.
    pub retransmits: u64,
    /// Links opened in place of lost ones.
    pub reconnects: u64,
    /// Links lost while their connection was open.
    pub losses: u64,
    /// Losses after which another rail carried on.
    pub failovers: u64,
    /// The links that work now.
    pub links_up: u64,
    /// The links that are lost and not yet replaced, never opened, or keep stopping.
    pub links_down: u64,
    /// The links that are far slower than another to the peer.
    pub links_slow: u64,
    /// The links that lose far more packets than another to the peer.
    pub links_lossy: u64,
    /// The links that full-sized packets do not cross.
    pub links_mtu: u64,
    /// The payload bytes that were sent compressed.
    pub bytes_before_compression: u64,
    /// What those came to on the wire.
    pub bytes_after_compression: u64,
    /// Frames received with a bad checksum or authentication tag.
    pub corrupt_frames: u64,
}
