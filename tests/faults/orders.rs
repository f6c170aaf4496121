//! What a case tells a rank, and what it hears back. Each is one line of JSON.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// Names a connection, at both of its ends.
pub type Id = usize;

/// One end of a connection. It carries traffic as soon as it opens.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct EndPlan {
    pub id: Id,
    /// A context of the plugin, which is made at its first use.
    pub communicator: usize,
    pub device: usize,
    pub sizes: Vec<usize>,
    pub limit: usize,
}

/// What a forked child does with the job that it inherits.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Child {
    /// Nothing, and it outlives its parent, as a data loader may.
    Lingers,
    Exits,
    /// It goes on with the traffic, closes everything and exits.
    Meddles,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Order {
    Report,
    /// Makes a communicator, and no connection.
    Init(usize),
    Listen(EndPlan),
    Connect(EndPlan, Vec<u8>),
    /// Makes a communicator, calls `connect` once and finalizes it.
    AbortConnect(Vec<u8>),
    /// Carries the messages before this number.
    Limit(Id, usize),
    /// Deregisters the memory, overwrites it and closes the end, whatever it has pending.
    Close(Id),
    Finalize(usize),
    /// Checks that no idle receive buffer has been written, of an open end or a closed one.
    Watch,
    Fork(Child),
    /// Calls `exit` the moment that this end has carried `total` messages or failed, with or
    /// without closing everything first.
    ExitAfter {
        id: Id,
        total: usize,
        closes: bool,
    },
    /// Fills in [`Report::footprint`].
    Measure,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct EndReport {
    pub is_open: bool,
    pub posted: usize,
    pub done: usize,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Footprint {
    pub heap: usize,
    pub descriptors: usize,
    pub threads: usize,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Report {
    pub ends: BTreeMap<Id, EndReport>,
    /// From a `Listen`.
    pub handle: Vec<u8>,
    /// The forked children that are running.
    pub children: usize,
    /// The longest that one turn of posts and tests has taken, not counting waits for a processor.
    pub longest_turn: Duration,
    pub footprint: Footprint,
}
