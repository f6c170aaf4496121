//! What the two ends of a flow have in common.

use crate::buffer::UserBuffer;
use crate::wire::record::Oversize;
use weft_core::{Error, error};

/// What a peer needs of a flow of either direction.
pub trait FlowEnd: Send + 'static {
    fn activity(&self) -> Activity;
    fn unfinished(&self) -> Unfinished;
    /// The caller's buffers that may yet be touched.
    fn buffers(&self) -> impl Iterator<Item = &UserBuffer>;
    /// Whether it has no request, and neither owes the other end a record nor awaits one.
    fn is_idle(&self) -> bool;
    /// Whether it holds the tables that messages need. They are most of its memory.
    fn has_tables(&self) -> bool;
    fn allocate_tables(&mut self);
    /// Only for a flow that [is idle](Self::is_idle).
    fn free_tables(&mut self);
    /// Whether its id is free, so that no record for it can come.
    fn is_released(&self) -> bool;
}

/// Why a flow cannot take a message or a record.
#[derive(Clone, Debug)]
pub enum Fault {
    /// Fails this flow alone.
    Oversize(Oversize),
    /// Fails the whole peer, none of whose records can be trusted now.
    Protocol(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Protocol(error)
    }
}

#[cold]
pub fn violation(what: &str) -> Error {
    error!(Remote, "the peer broke the protocol: {what}")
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

/// The requests that are not finished.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unfinished {
    pub requests: usize,
    pub bytes: u64,
}

impl std::ops::Add for Unfinished {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { requests: self.requests + other.requests, bytes: self.bytes + other.bytes }
    }
}

/// The state of a record that is sent once when it becomes due.
#[derive(Clone, Copy, PartialEq)]
pub enum SendState {
    Idle,
    Due,
    Sent,
}

impl SendState {
    /// Makes it due, unless it is that already or has been sent.
    #[inline]
    pub fn request(&mut self) {
        if *self == Self::Idle {
            *self = Self::Due;
        }
    }

    /// Makes it due if it has been sent, since it may have been lost.
    pub fn repeat(&mut self) {
        if *self == Self::Sent {
            *self = Self::Due;
        }
    }

    /// Whether it is due. From then on it counts as sent.
    #[inline]
    pub fn take(&mut self) -> bool {
        let is_due = *self == Self::Due;
        if is_due {
            *self = Self::Sent;
        }
        is_due
    }
}
