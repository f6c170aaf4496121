//! Checked traffic on one connection, posted and polled as NCCL's proxy does it.
//!
//! A [`Source`] and a [`Sink`] follow the same [`Plan`], in one process or in two. They repeat it
//! up to their `limit`, with new contents in each lap. Every byte is checked, and so is the memory
//! around and between the messages.

mod sink;
mod source;

pub use sink::Sink;
pub use source::Source;

use crate::Pages;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use weft_core::transport::{Buffer, Connection, Region};
use weft_core::{Error, Memory, MemoryKind, Result};

/// The requests that NCCL keeps in flight on one stream.
pub const DEPTH: usize = 8;
/// The blank bytes after each buffer.
const GAP: usize = 128;
/// What a size holds until the transport reports it.
const UNREPORTED: usize = usize::MAX;

/// Why traffic has stopped.
#[derive(Clone, Debug)]
pub enum Failure {
    /// The transport got a byte or a size wrong.
    Wrong(String),
    /// One of its calls failed.
    Call(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Call(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wrong(fault) => f.write_str(fault),
            Self::Call(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Failure {}

/// The shape of one message.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// Its length in bytes.
    pub len: usize,
    /// The size of its receive buffer.
    pub room: usize,
    /// Its tag.
    pub tag: i32,
    /// How far its buffers lie from a multiple of 128.
    pub skew: usize,
}

impl Message {
    /// One that fills its buffer.
    pub fn of(len: usize) -> Self {
        Self { len, room: len, tag: 3, skew: 0 }
    }
}

/// A series of messages, each with a place of its own in the memory of both ends.
#[derive(Clone, Debug)]
pub struct Plan {
    messages: Vec<Message>,
    offsets: Vec<usize>,
    /// The messages of each receive.
    groups: Vec<Range<usize>>,
    bytes: usize,
    seed: usize,
}

impl Plan {
    /// One receive for each group. Plans with different seeds have different contents, so that a
    /// message on the wrong connection shows.
    pub fn new(groups: &[Vec<Message>], seed: usize) -> Self {
        let mut plan = Self { messages: vec![], offsets: vec![], groups: vec![], bytes: GAP, seed };
        for group in groups {
            plan.groups.push(plan.messages.len()..plan.messages.len() + group.len());
            for &message in group {
                let offset = plan.bytes + message.skew;
                plan.bytes = (offset + message.len.max(message.room) + GAP).next_multiple_of(GAP);
                plan.messages.push(message);
                plan.offsets.push(offset);
            }
        }
        plan
    }

    /// Messages of each of `sizes` in turn, enough of them to keep [`DEPTH`] in flight.
    pub fn cycling(sizes: &[usize], seed: usize) -> Self {
        let sizes = sizes.iter().cycle().take(DEPTH.next_multiple_of(sizes.len()));
        Self::new(&sizes.map(|&len| vec![Message::of(len)]).collect::<Vec<_>>(), seed)
    }

    /// The messages of one lap.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// The place of message `number` within its lap.
    fn slot(&self, number: usize) -> usize {
        number % self.messages.len()
    }

    /// The shape of message `number`, and its offset in memory.
    pub fn place(&self, number: usize) -> (Message, usize) {
        (self.messages[self.slot(number)], self.offsets[self.slot(number)])
    }

    /// The contents of message `number`.
    pub fn pattern(&self, number: usize) -> crate::Pattern {
        crate::Pattern(self.seed + number)
    }

    /// Fails unless `reported` is the length of message `number`.
    fn check_size(&self, number: usize, reported: Option<usize>) -> Result<(), Failure> {
        let len = self.place(number).0.len;
        if reported == Some(len) {
            return Ok(());
        }
        Err(Failure::Wrong(format!("message {number} of {len} bytes has the size {reported:?}")))
    }
}

/// Registered memory. It is leaked unless it is freed, so that a late access harms nothing else.
pub struct Arena {
    /// The memory.
    pub pages: ManuallyDrop<Pages>,
    /// Its registration.
    pub region: Region,
}

impl Arena {
    /// Maps and registers `len` bytes. Any `kind` but the host's is a pretence, for a stand-in.
    pub fn new(connection: &dyn Connection, len: usize, kind: MemoryKind) -> Result<Self> {
        let pages = ManuallyDrop::new(Pages::new(len)?);
        // SAFETY: the pages are unmapped only by `free`.
        let region = unsafe { connection.register(Memory { kind, ..pages.memory() }) }?;
        Ok(Self { pages, region })
    }

    /// Ends the registration.
    ///
    /// # Safety
    /// `connection` must be the one that made it, and the arena is not posted or deregistered again.
    pub unsafe fn deregister(&self, connection: &dyn Connection) -> Result<()> {
        // SAFETY: `connection` made the region, which is not used again.
        unsafe { connection.deregister(self.region) }
    }

    /// Ends the registration, and unmaps the memory.
    ///
    /// # Safety
    /// As for [`deregister`](Self::deregister).
    pub unsafe fn free(self, connection: &dyn Connection) -> Result<()> {
        // SAFETY: `connection` made the region, and `self` is consumed.
        unsafe { self.deregister(connection) }?;
        drop(ManuallyDrop::into_inner(self.pages));
        Ok(())
    }

    /// Overwrites all of it.
    ///
    /// # Safety
    /// Every request on it must be done or abandoned.
    pub unsafe fn fill(&self, byte: u8) {
        // SAFETY: no request is pending, so the transport does not touch these bytes.
        unsafe { self.pages.bytes(0, self.pages.memory().len) }.fill(byte);
    }

    /// Lends a part of it.
    pub fn buffer(&self, offset: usize, len: usize, tag: i32) -> Buffer {
        Buffer { address: self.pages.at(offset, len), len, tag, region: Some(self.region) }
    }
}
