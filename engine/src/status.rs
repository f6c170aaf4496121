//! What an engine can say about its connections.

use crate::ids::RailId;
use crate::rails::quality::Symptom;
use std::time::Duration;
use weft_core::DeviceId;
use weft_core::fabric::{Link, WireCounts};

/// What one rail to a peer has done, over all of its links.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RailCounters {
    /// Payload bytes, replays included.
    pub bytes: u64,
    /// Packets that the fabric sent again.
    pub retransmits: u64,
    /// Links opened after the first.
    pub reconnects: u64,
    /// Links lost while the peer had connections.
    pub losses: u64,
    /// Losses after which another rail carried on.
    pub failovers: u64,
    /// What its links compressed, and found corrupt.
    pub wire: WireCounts,
}

impl RailCounters {
    /// Adds what `link` counts for itself, which may cost system calls.
    pub(crate) fn add_link(&mut self, link: &impl Link) {
        self.retransmits += link.retransmits();
        self.wire += link.wire_counts();
    }
}

/// One rail to a peer.
#[derive(Clone, Debug, PartialEq)]
pub struct RailStatus {
    /// The local device.
    pub device: String,
    /// Whether it has a link.
    pub up: bool,
    /// What the sender has reported of it.
    pub symptom: Option<Symptom>,
    /// What it has done.
    pub counters: RailCounters,
}

/// A rail that has had a link or should have one, as its end sees it.
pub struct RailView<'a, L> {
    pub rail: RailId,
    pub device: DeviceId,
    /// These leave out what `link` counts for itself.
    pub counters: RailCounters,
    pub link: Option<&'a L>,
    /// If it has no link, that is a loss. It was not dropped on purpose, as far as is known yet.
    pub is_missed: bool,
    pub symptom: Option<Symptom>,
}

impl<L: Link> RailView<'_, L> {
    /// All the counters, which may cost system calls.
    pub fn totals(&self) -> RailCounters {
        let mut totals = self.counters;
        if let Some(link) = self.link {
            totals.add_link(link);
        }
        totals
    }

    /// All the counters but the retransmits of `link`, which alone cost system calls.
    pub fn cheap_totals(&self) -> RailCounters {
        let wire = self.counters.wire + self.link.map(Link::wire_counts).unwrap_or_default();
        RailCounters { wire, ..self.counters }
    }
}

/// What one end of a connection has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Messages finished.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Time in which the peer had not made the matching call, sampled ten times a second.
    pub waiting_for_peer: Duration,
    /// Time in which bytes were on their way, sampled likewise.
    pub on_the_wire: Duration,
}

impl Counters {
    /// Adds what other counters have gained from `before` to `after`.
    pub(crate) fn add_growth(&mut self, before: &Self, after: &Self) {
        self.messages += after.messages - before.messages;
        self.bytes += after.bytes - before.bytes;
        self.waiting_for_peer += after.waiting_for_peer - before.waiting_for_peer;
        self.on_the_wire += after.on_the_wire - before.on_the_wire;
    }
}

/// One end of a connection.
#[derive(Clone, Debug, PartialEq)]
pub struct ConnectionStatus {
    /// Whether this end sends.
    pub sends: bool,
    /// The peer's host name and process id.
    pub peer: String,
    /// The address of the device that the peer chose.
    pub peer_address: String,
    /// What it has done.
    pub counters: Counters,
    /// The rails to its peer that have ever had a link. It shares them with other connections.
    pub rails: Vec<RailStatus>,
    /// The messages that are not finished.
    pub pending: usize,
    /// Their bytes.
    pub pending_bytes: u64,
    /// How long requests have been pending with none finishing.
    pub stalled_for: Duration,
    /// Whether it holds the tables that messages need, which an idle connection gives up.
    pub has_tables: bool,
    /// Why the connection ended, if it has.
    pub failure: Option<String>,
}
