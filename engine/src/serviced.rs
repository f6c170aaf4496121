//! A peer of either direction and any fabric, as the service thread and the exit handler see it.

use crate::poller::{PeerKey, Poller};
use crate::status::ConnectionStatus;

/// When a peer next needs a visit, unless it is woken or one of its links becomes ready.
#[derive(Clone, Copy, PartialEq)]
pub enum NextVisit {
    FastTick,
    /// `is_armed` says that a note would wake the service thread sooner.
    Tick {
        is_armed: bool,
    },
    /// It has nothing under way, and its links are armed and quiet.
    Never,
    /// It has ended, and may be forgotten.
    Retired,
}

pub trait Serviced: Send + Sync {
    fn key(&self) -> PeerKey;
    /// Does whatever is due. `poller` is absent in a simulation.
    fn visit(&self, poller: Option<&Poller>) -> NextVisit;
    /// Ends the closed connections without the other end's answer, unless that would lose by it.
    /// Returns whether there is one left to wait for.
    fn finish_closing(&self) -> bool;
    /// The process is exiting. Returns [`holds_exit`](Self::holds_exit).
    fn begin_exit(&self) -> bool;
    /// Whether the exit must wait for this peer.
    fn holds_exit(&self) -> bool;
    fn status(&self) -> Vec<ConnectionStatus>;
}
