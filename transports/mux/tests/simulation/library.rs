//! The library's endpoints, and the connections between them.
//!
//! Nothing is ordered. What has left a source outlives its endpoint, as in a kernel's socket. A
//! connection may stall until one of its endpoints closes, stall and then deliver late, lose what
//! it holds or only one tagged put in silence, or be reported lost. A write's signal may come long
//! after its bytes, and after its sender has heard that it is done.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{ptr, slice};
use weft_core::fabric::Target;
use weft_core::lock;
use weft_mux::{Buffer, Region, Work};
use weft_sim::Rng;
use weft_testing::simulation::{Clock, Medium};

pub type EndpointId = u64;

pub enum Event {
    Message(Vec<u8>),
    Done { token: usize, len: usize, stamp: u32 },
    Signal { signal: u32, len: usize },
    Cancelled(usize),
    Failed(usize),
    Lost(EndpointId),
}

/// A tagged message at its destination.
struct Tagged {
    tag: u32,
    stamp: u32,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct EndpointState {
    pub events: Vec<Event>,
    /// The work that has yet to end, by its token.
    pub pending: BTreeMap<usize, (Work, Buffer)>,
    /// The tokens of the receives that have not matched, oldest first.
    pub unmatched: Vec<usize>,
    unexpected: Vec<Tagged>,
    /// Receives that have matched, and cannot be cancelled.
    matched: Vec<(usize, Tagged)>,
    /// The signals of writes that are in place.
    signals: Vec<Event>,
    /// The tokens of the flushes that will end.
    pub reads: Vec<usize>,
    /// The receives whose cancellation has yet to take effect.
    pub cancelling: Vec<usize>,
}

impl EndpointState {
    pub fn finish(&mut self, token: usize, len: usize, stamp: u32) {
        self.pending.remove(&token).expect("work ends once");
        self.cancelling.retain(|&other| other != token);
        self.events.push(Event::Done { token, len, stamp });
    }

    pub fn apply_cancels(&mut self) {
        for token in std::mem::take(&mut self.cancelling) {
            if let Some(position) = self.unmatched.iter().position(|&other| other == token) {
                self.pending.remove(&self.unmatched.remove(position));
                self.events.push(Event::Cancelled(token));
            }
        }
    }

    pub fn match_receives(&mut self) {
        for message in std::mem::take(&mut self.unexpected) {
            let wants = |token: &usize| matches!(self.pending[token].0, Work::Receive(tag) if tag == message.tag);
            match self.unmatched.iter().position(wants) {
                Some(position) => self.matched.push((self.unmatched.remove(position), message)),
                None => self.unexpected.push(message),
            }
        }
    }

    /// Returns the buffer that it has filled.
    fn fill_one(&mut self) -> Option<Buffer> {
        let (token, Tagged { stamp, bytes, .. }) = self.matched.pop()?;
        let buffer = self.pending[&token].1;
        assert!(bytes.len() <= buffer.len, "a put matched another's receive");
        // SAFETY: a pending receive's buffer is valid, and the bytes fit.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), buffer.address, bytes.len()) };
        self.finish(token, bytes.len(), stamp);
        Some(buffer)
    }
}

pub enum Packet {
    /// Work that has not read its source yet.
    Unread(usize),
    Read {
        token: usize,
        work: Work,
        bytes: Vec<u8>,
    },
    /// The write with this token is in place.
    Placed(usize),
}

#[derive(Default)]
pub struct Connection {
    pub packets: Vec<Packet>,
    /// In microseconds.
    stalled_until: u64,
}

pub struct State {
    pub endpoints: BTreeMap<EndpointId, EndpointState>,
    /// By source and destination.
    pub connections: BTreeMap<(EndpointId, EndpointId), Connection>,
    /// The address range of each registration.
    pub regions: BTreeMap<usize, std::ops::Range<usize>>,
    pub last_id: u64,
    pub rng: Rng,
    /// The regions that have been written since their last flush.
    pub unflushed: BTreeSet<usize>,
    pub unsignalled_writes: usize,
    pub loses_next_read: bool,
    /// No cancellation takes effect, as with a provider that has no room for one.
    pub defers_cancels: bool,
    loses_next_put: bool,
}

fn target_of(work: Work) -> Option<Target> {
    match work {
        Work::Write(_, target) | Work::SignalledWrite(_, target, _) => Some(target),
        _ => None,
    }
}

impl State {
    fn advance(&mut self, (from, to): (EndpointId, EndpointId), packet: Packet) -> Option<Packet> {
        match packet {
            Packet::Unread(token) => {
                let source = self.endpoints.get_mut(&from)?;
                let (work, Buffer { address, len, .. }) = source.pending[&token];
                // SAFETY: the buffer of pending work is valid.
                let bytes = unsafe { slice::from_raw_parts(address, len) }.to_vec();
                if target_of(work).is_none() {
                    source.finish(token, len, 0);
                }
                return Some(Packet::Read { token, work, bytes });
            }
            Packet::Read { token, work, bytes } => {
                let destination = self.endpoints.get_mut(&to)?;
                match work {
                    Work::Message(_) => destination.events.push(Event::Message(bytes)),
                    Work::Send { .. } if std::mem::take(&mut self.loses_next_put) => {}
                    Work::Send { tag, stamp, .. } => {
                        destination.unexpected.push(Tagged { tag, stamp, bytes });
                        destination.match_receives();
                    }
                    Work::Write(_, target) | Work::SignalledWrite(_, target, _) => {
                        let (start, region) =
                            (target.address as usize, self.regions.get(&(target.key as usize))?);
                        assert!(region.start <= start && start + bytes.len() <= region.end);
                        let place = ptr::with_exposed_provenance_mut(start);
                        // SAFETY: the range is registered, and so is mapped.
                        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), place, bytes.len()) };
                        self.unflushed.insert(target.key as usize);
                        if let Work::SignalledWrite(.., signal) = work {
                            destination.signals.push(Event::Signal { signal, len: bytes.len() });
                        } else {
                            self.unsignalled_writes += 1;
                        }
                        self.connections
                            .entry((to, from))
                            .or_default()
                            .packets
                            .push(Packet::Placed(token));
                    }
                    Work::Receive(_) | Work::Flush => unreachable!("it sends nothing"),
                }
            }
            Packet::Placed(token) => self.endpoints.get_mut(&to)?.finish(token, 0, 0),
        }
        None
    }

    /// Whether a write to `region` has left its source for an endpoint that is still open.
    pub fn may_write(&self, region: Region) -> bool {
        let open = self.connections.iter().filter(|((_, to), _)| self.endpoints.contains_key(to));
        open.flat_map(|(_, connection)| &connection.packets).any(|packet| {
            let Packet::Read { work, .. } = packet else { return false };
            target_of(*work).is_some_and(|target| target.key == region.0 as u64)
        })
    }

    /// Drops what two endpoints have under way, and fails the work that waited for it.
    fn disconnect(&mut self, ends: [EndpointId; 2], is_reported: bool) {
        for (here, there) in [(ends[0], ends[1]), (ends[1], ends[0])] {
            self.connections.remove(&(here, there));
            let Some(endpoint) = self.endpoints.get_mut(&here) else { continue };
            let is_cut = |_: &usize, (work, _): &mut (Work, Buffer)| {
                crate::endpoint::peer_of(*work) == Some(there)
            };
            let failed =
                endpoint.pending.extract_if(.., is_cut).map(|(token, _)| Event::Failed(token));
            endpoint.events.extend(failed.chain(is_reported.then_some(Event::Lost(there))));
        }
    }
}

#[derive(Clone)]
pub struct Library {
    state: Arc<Mutex<State>>,
    pub clock: Clock,
}

impl Library {
    pub fn new(seed: u64, clock: Clock) -> Self {
        let state = State {
            endpoints: BTreeMap::new(),
            connections: BTreeMap::new(),
            regions: BTreeMap::new(),
            last_id: 0,
            rng: Rng(seed ^ 0x5eed),
            unflushed: BTreeSet::new(),
            unsignalled_writes: 0,
            loses_next_read: false,
            defers_cancels: false,
            loses_next_put: false,
        };
        Self { state: Arc::new(state.into()), clock }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl Medium for Library {
    fn step(&self) {
        let (state, now) = (&mut *self.lock(), self.clock.load(Relaxed));
        let is_moving = |(_, connection): &(_, &Connection)| {
            connection.stalled_until <= now && !connection.packets.is_empty()
        };
        let moving: Vec<_> =
            state.connections.iter().filter(is_moving).map(|(&ends, _)| ends).collect();
        for ends in moving.into_iter().flat_map(|ends| [ends; 4]) {
            let packets = &mut state.connections.get_mut(&ends).unwrap().packets;
            if !packets.is_empty() {
                // Any of the oldest few may go first.
                let position = state.rng.below(packets.len().min(4));
                let packet = packets.remove(position);
                if let Some(packet) = state.advance(ends, packet) {
                    state.connections.get_mut(&ends).unwrap().packets.insert(position, packet);
                }
            }
        }
        for endpoint in state.endpoints.values_mut() {
            state.unflushed.extend(endpoint.fill_one().map(|buffer| buffer.region.0));
            if !endpoint.signals.is_empty() && state.rng.one_in(2) {
                let any = state.rng.below(endpoint.signals.len());
                endpoint.events.push(endpoint.signals.swap_remove(any));
            }
        }
    }

    fn fail(&self) {
        let (state, now) = (&mut *self.lock(), self.clock.load(Relaxed));
        let busiest =
            state.connections.iter().max_by_key(|(_, connection)| connection.packets.len());
        let Some((&(from, to), _)) = busiest else { return };
        let stall = match state.rng.below(5) {
            0 => u64::MAX,
            1 => now + state.rng.below(3_000_000) as u64,
            2 => return state.loses_next_put = true,
            other => return state.disconnect([from, to], other == 3),
        };
        // As into a socket's buffer, most of it has left its sources.
        let packets = std::mem::take(&mut state.connections.get_mut(&(from, to)).unwrap().packets);
        let read = |packet| match packet {
            Packet::Unread(_) if !state.rng.one_in(4) => state.advance((from, to), packet),
            packet => Some(packet),
        };
        let packets = packets.into_iter().filter_map(read).collect();
        state.connections.insert((from, to), Connection { packets, stalled_until: stall });
    }

    fn heal(&self) {
        self.lock().connections.values_mut().for_each(|connection| connection.stalled_until = 0);
    }
}
