//! The state of a shared endpoint, and the table of operations that it has started.

use super::backoff::Backoff;
use super::grace::Grace;
use super::link_state::{LinkState, MAX_OUTGOING};
use super::pool::Pool;
use super::unflushed::UnflushedRegions;
use crate::frame::{Control, Frame, Header, LinkId, Signal, Tag, longest_message};
use crate::monitor::Activity;
use crate::provider::{Buffer, Endpoint, PeerHandle, Plan, Start, Transfer, Work};
use slab::Slab;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use weft_core::fabric::Posted;
use weft_core::wire::Writer;
use weft_core::{Error, Result, error, random_bytes};

/// The operations and completions for which there is room from the start.
const EXPECTED_OPS: usize = 1024;

pub type EndpointRef<E> = Arc<Mutex<SharedEndpoint<E>>>;

/// An endpoint of a peer's.
#[derive(Default)]
pub struct PeerEntry {
    /// `None` once it is lost.
    pub peer: Option<PeerHandle>,
    /// Counts the puts that finished with it. They show a live path while pings queue behind them.
    pub transfers: u64,
    /// Counts the times that it said, on an out-of-band channel, that writes to this endpoint had
    /// finished.
    pub reports: u64,
    /// How many links lead to it.
    pub link_count: usize,
    /// It has let a close go unanswered, so that others need not wait as long.
    pub is_unresponsive: bool,
}

/// Why some work was started.
#[derive(Clone, Copy)]
pub enum Purpose {
    Message,
    Put {
        op: u32,
        stamp: u32,
    },
    /// The receive at the start of the buffer in this slot.
    Waiting {
        slot: u8,
        ordinal: u8,
    },
    /// Such a receive, after it was cancelled. It could still match until it ends.
    Withdrawn {
        slot: u8,
        ordinal: u8,
    },
    /// A receive for a part of the buffer in this slot.
    Announced(u8),
    /// The engine's flush with this `op`.
    Flush(u32),
}

pub struct Op {
    /// A message may outlive its link.
    pub link: Option<usize>,
    pub purpose: Purpose,
    pub work: Work,
    pub buffer: Buffer,
}

/// A completion that may need the endpoint, and so waits until the endpoint has returned.
pub enum Deferred {
    Control(usize, Control),
    Signal(Signal, usize),
    Done { token: usize, len: usize, stamp: u32 },
    Cancelled(usize),
    Failed(usize, Error),
    Lost(PeerHandle, Error),
}

/// The links are being closed, so that the endpoint can be.
pub struct Reopening {
    pub deadline: Duration,
    pub cause: Error,
}

pub struct SharedEndpoint<E> {
    // Declared first, so that it is dropped before the memory that it uses.
    pub endpoint: E,
    /// For outgoing frames.
    pub(super) frames: Pool,
    /// What the library fills in place of a buffer of up to `polled_bytes`.
    pub(super) staging: Pool,
    pub(super) polled_bytes: usize,
    pub links: Slab<LinkState>,
    pub(super) ops: Slab<Op>,
    pub(super) peers: Vec<PeerEntry>,
    /// Positions in `peers`.
    pub(super) peer_by_address: HashMap<Vec<u8>, usize>,
    /// The links whose backlog may not be empty.
    pub(super) backlogged: Vec<usize>,
    pub(super) deferred: Vec<Deferred>,
    pub(super) transfer: Transfer,
    pub(super) signals_writes: bool,
    /// What links that have been removed may have left unflushed.
    pub(super) orphaned: UnflushedRegions,
    /// Why some of that could not be flushed.
    pub(super) flush_failure: Option<Error>,
    /// How many receives wait for a put that may never come.
    pub(super) waiting: usize,
    /// The links' serial numbers.
    pub(super) serials: HashSet<u32>,
    pub(super) last_serial: u32,
    pub(super) reopening: Option<Reopening>,
    pub(super) backoff: Backoff,
    /// `None` beside other devices. Striping makes puts short, and a rail that drops only long
    /// packets must be left quickly.
    pub(super) grace: Option<Grace>,
    /// How many links have been aborted with puts in doubt, since the endpoint opened.
    pub(super) aborted_links: usize,
}

impl<E: Endpoint> SharedEndpoint<E> {
    pub fn new(endpoint: E, plan: &Plan) -> Result<Self> {
        // SAFETY: `self.endpoint` is declared before both pools, and so is dropped first.
        let [frames, staging] = [longest_message(plan.eager_limit), plan.polled_bytes]
            .map(|size| unsafe { Pool::new(size) });
        let mut shared = Self {
            endpoint,
            frames,
            staging,
            polled_bytes: plan.polled_bytes,
            links: Slab::new(),
            ops: Slab::with_capacity(EXPECTED_OPS),
            peers: Vec::new(),
            peer_by_address: HashMap::new(),
            backlogged: Vec::with_capacity(EXPECTED_OPS),
            deferred: Vec::with_capacity(EXPECTED_OPS),
            transfer: plan.transfer,
            signals_writes: plan.signals_writes,
            orphaned: UnflushedRegions::default(),
            flush_failure: None,
            waiting: 0,
            serials: HashSet::new(),
            last_serial: 0,
            reopening: None,
            backoff: Backoff::default(),
            grace: (plan.devices.len() == 1).then(|| Grace::new(plan.patience)),
            aborted_links: 0,
        };
        shared.frames.grow(&mut shared.endpoint).map(|()| shared)
    }

    /// Adds a link, which can be sent to at once and can send after [`join`](Self::join).
    pub fn add(&mut self, accepted: bool) -> Result<LinkId> {
        let secret = u32::from_le_bytes(random_bytes()?);
        let mut serials = (1..=Tag::SERIALS).map(|step| (self.last_serial + step) % Tag::SERIALS);
        let unused = |serial: &u32| *serial != 0 && !self.serials.contains(serial);
        self.last_serial = serials.find(unused).ok_or_else(|| error!(System, "too many links"))?;
        self.serials.insert(self.last_serial);
        let index = self.links.insert(LinkState::new(secret, self.last_serial, accepted));
        Ok(LinkId { index: index as u32, secret })
    }

    /// Tells `link` where its other end is.
    pub fn join(&mut self, link: usize, address: &[u8], remote: LinkId) -> Result<()> {
        self.links[link].failure.clone().map_or(Ok(()), Err)?;
        let entry = *self.peer_by_address.entry(address.to_vec()).or_insert_with(|| {
            self.peers.push(PeerEntry::default());
            self.peers.len() - 1
        });
        let peer = self.peers[entry].peer.map_or_else(|| self.endpoint.connect(address), Ok)?;
        self.peers[entry].peer = Some(peer);
        self.peers[entry].is_unresponsive = false;
        self.peers[entry].link_count += 1;
        let state = &mut self.links[link];
        (state.remote, state.peer, state.entry) = (remote, peer, Some(entry));
        Ok(())
    }

    pub fn activity(&mut self, link: usize) -> Activity {
        let state = &mut self.links[link];
        let entry = state.entry.map(|entry| &self.peers[entry]);
        Activity {
            frames: state.frames_received,
            transfers: entry.map_or(0, |entry| entry.transfers),
            reports: entry.map_or(0, |entry| entry.reports),
            longest_queue: entry.map_or(0, |entry| (entry.link_count * MAX_OUTGOING) as u64),
            grace: self
                .grace
                .as_ref()
                .map(|grace| grace.at(self.endpoint.now()))
                .unwrap_or_default(),
            misses_frame: state.sequencer.has_gap(),
            misses_put: state.misses_puts(),
            pending_flush: (state.flushes > 0).then_some(state.flushed),
        }
    }

    /// How many RMA writes `link` has finished. It wraps.
    pub fn finished_writes(&self, link: usize) -> u32 {
        let state = &self.links[link];
        if self.transfer == Transfer::Rma { state.puts_sent() } else { 0 }
    }

    pub fn on_writes_reported(&mut self, link: usize) {
        self.links[link].entry.inspect(|&entry| self.peers[entry].reports += 1);
    }

    /// A link has been silent for half of the patience.
    pub fn on_silence(&mut self) {
        self.grace.iter_mut().for_each(|grace| grace.on_silence(self.endpoint.now()));
    }

    pub fn ping(&mut self, link: usize) {
        let sent = self.links[link].puts_sent();
        self.send(link, Frame::Control(Control::Ping { sent }));
    }

    /// Sends a note, unless the link is busy or the peer has no room for it.
    #[inline]
    pub fn send_note(&mut self, link: usize, note: &[u8]) -> Posted {
        let state = &mut self.links[link];
        if state.is_busy() || !state.note_window.try_send(note.len()) {
            return Posted::Busy;
        }
        self.send(link, Frame::Note(note));
        Posted::Yes
    }

    /// Passes the link's notes to `sink`, and gives the peer their room back.
    #[inline]
    pub fn deliver_notes(&mut self, link: usize, sink: impl FnMut(&[u8])) {
        let state = &mut self.links[link];
        let freed = state.notes.drain(sink);
        if let Some(bytes) = state.note_window.on_delivered(freed) {
            self.send(link, Frame::Control(Control::Credit { bytes }));
        }
    }

    /// Sends `frame` after the link's earlier ones. A failure shows in the link.
    #[inline]
    pub fn send(&mut self, link: usize, frame: Frame<'_>) {
        let state = &mut self.links[link];
        if state.entry.is_none() {
            return;
        }
        let mut buffer = match self.frames.take(&mut self.endpoint) {
            Ok(buffer) => buffer,
            Err(error) => return state.fail(error),
        };
        // SAFETY: the buffer is initialised memory that is ours alone until it is started.
        let bytes = unsafe { std::slice::from_raw_parts_mut(buffer.address, buffer.len) };
        let writer = &mut Writer::new(bytes);
        Header { to: state.remote, sequence: state.next_sequence }.write(writer);
        frame.write(writer);
        buffer.len = writer.written().len();
        state.next_sequence = state.next_sequence.wrapping_add(1);
        let work = Work::Message(state.peer);
        // SAFETY: the buffer is given back only when the operation ends.
        unsafe { self.submit(link, Purpose::Message, work, buffer) };
    }

    /// Starts `work`, or keeps it until the endpoint has room. Returns its token.
    ///
    /// # Safety
    /// The buffer must stay valid until the operation ends, or until the link is removed.
    #[inline]
    pub(super) unsafe fn submit(
        &mut self,
        link: usize,
        purpose: Purpose,
        work: Work,
        buffer: Buffer,
    ) -> usize {
        let token = self.ops.insert(Op { link: Some(link), purpose, work, buffer });
        *Self::pending_count(&mut self.links[link], purpose) += 1;
        if !self.links[link].backlog.is_empty() || !self.start(token) {
            self.links[link].backlog.push_back(token);
            if !std::mem::replace(&mut self.links[link].is_backlogged, true) {
                self.backlogged.push(link);
            }
        }
        token
    }

    #[inline]
    fn pending_count(state: &mut LinkState, purpose: Purpose) -> &mut usize {
        match purpose {
            Purpose::Message => &mut state.messages,
            Purpose::Put { .. } => &mut state.puts,
            Purpose::Flush(_) => &mut state.flushes,
            Purpose::Waiting { .. } | Purpose::Withdrawn { .. } | Purpose::Announced(_) => {
                &mut state.receives
            }
        }
    }

    /// Offers an operation to the endpoint. Returns false if it must be offered again.
    #[inline]
    fn start(&mut self, token: usize) -> bool {
        let Op { work, buffer, .. } = self.ops[token];
        // SAFETY: `submit` requires the buffer to stay valid until the operation ends.
        match unsafe { self.endpoint.start(token, work, buffer) } {
            Ok(Start::Busy) => return false,
            Ok(Start::Pending) => {}
            Ok(Start::Done) => self.on_done(token, buffer.len, 0),
            Err(error) => self.on_failed(token, error),
        }
        true
    }

    pub(super) fn start_backlogs(&mut self) {
        for position in (0..self.backlogged.len()).rev() {
            let link = self.backlogged[position];
            while let Some(token) = self.links[link].backlog.pop_front() {
                if !self.start(token) {
                    self.links[link].backlog.push_front(token);
                    break;
                }
            }
            if self.links[link].backlog.is_empty() {
                self.links[link].is_backlogged = false;
                self.backlogged.swap_remove(position);
            }
        }
    }

    /// Forgets an operation that the endpoint no longer holds.
    #[inline]
    pub(super) fn retire(&mut self, token: usize) -> Option<Op> {
        let op = self.ops.try_remove(token)?;
        if let Purpose::Message = op.purpose {
            self.frames.give_back(op.buffer);
        }
        let state = &mut self.links[op.link?];
        *Self::pending_count(state, op.purpose) -= 1;
        match op.purpose {
            Purpose::Waiting { slot, .. } => {
                self.waiting -= 1;
                if let Some(exposure) = &mut state.exposures[usize::from(slot)] {
                    exposure.waiting = None;
                }
            }
            Purpose::Withdrawn { slot, ordinal } => {
                state.withdrawn[usize::from(slot)] &= !(1 << ordinal)
            }
            _ => {}
        }
        Some(op)
    }
}
