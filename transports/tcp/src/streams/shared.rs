//! What a link's data streams share with the thread that calls the link: the exposed buffers, the
//! puts that wait for a stream, and the events that wait for a poll.

use crate::put::{Destination, Outgoing, PutHeader};
use crate::sync::{AtomicBool, AtomicUsize, Mutex, lock};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use weft_core::fabric::{Event, SLOTS};
use weft_core::staging::{IncomingPut, Placer};
use weft_core::{Error, Result, error};

/// The puts that may wait for a stream.
const QUEUED_PUTS: usize = 64;
/// The least that [`StreamShared::fit_queue_to_rate`] lets them add up to.
const MIN_QUEUED_BYTES: usize = 2 << 20;
/// The puts that streams may hold, from the queue until a poll has reported them sent.
pub const MAX_UNREPORTED_PUTS: usize = 512;
/// The puts that can land between two polls: the engine cuts a buffer into 32 pieces at most.
const MAX_LANDED_PUTS: usize = SLOTS * 32;
/// A shorter put is soon read, and gains more from a socket that is in the caches than from a turn.
const LONG_PUT_BYTES: u32 = 128 << 10;
const CLOSE_GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default)]
struct Exposure {
    address: usize,
    len: u32,
    is_polled: bool,
    /// It has no address: the placer says where each put goes.
    is_staged: bool,
    /// The puts that it has taken, which bounds the reports that a peer can cause.
    puts: u8,
    /// The puts that are being written into it.
    writers: u8,
}

struct State {
    /// Empty on the end that dialled.
    exposures: Box<[Exposure]>,
    placer: Option<Arc<dyn Placer>>,
    queue: VecDeque<Outgoing>,
    queued_bytes: usize,
    queue_limit: usize,
    /// What streams have taken from the queue since its limit was set.
    taken_bytes: usize,
    /// A bit for each sending stream that has no put and is not armed.
    idle: u32,
    /// A bit for each that may take puts.
    in_use: u32,
    /// A bit for each that has been woken for a put, and has yet to take it.
    woken: u32,
    /// The position at which the search for an idle stream starts.
    next_position: u32,
    events: Vec<Event<'static>>,
    /// The room that a list of events needs while streams are open, and otherwise 0.
    event_capacity: usize,
    failure: Option<Error>,
    corrupt_frames: u64,
    /// A bit for each of the last puts, set if its stream ran dry in the middle of it.
    waited_for: u16,
    /// When the peer closed a stream that the sender had not ended, as a process that exits does.
    closed_at: Option<Instant>,
}

impl State {
    fn has_unclaimed_put(&self) -> bool {
        self.queue.len() > self.woken.count_ones() as usize
    }
}

/// What a sending stream does next.
pub enum NextPut {
    Now(Outgoing),
    /// It must take another turn.
    Later,
    /// It is idle, and will be woken.
    None,
}

pub struct StreamShared {
    state: Mutex<State>,
    /// There are events or a failure. It lets a poll skip the lock, and the lock orders the rest.
    has_reports: AtomicBool,
    /// The puts that were queued, and that no poll has reported sent. Only the caller touches it.
    unreported_puts: AtomicUsize,
    /// As of the last put. It orders nothing.
    is_network_bound: AtomicBool,
}

impl StreamShared {
    pub fn new(receives: bool) -> Self {
        let state = State {
            exposures: vec![Exposure::default(); if receives { SLOTS } else { 0 }].into(),
            placer: None,
            queue: VecDeque::new(),
            queued_bytes: 0,
            queue_limit: MIN_QUEUED_BYTES,
            taken_bytes: 0,
            idle: 0,
            in_use: u32::MAX,
            woken: 0,
            next_position: 0,
            events: Vec::new(),
            event_capacity: 0,
            failure: None,
            corrupt_frames: 0,
            waited_for: 0,
            closed_at: None,
        };
        Self {
            state: state.into(),
            has_reports: false.into(),
            unreported_puts: 0.into(),
            is_network_bound: false.into(),
        }
    }

    pub fn is_network_bound(&self) -> bool {
        self.is_network_bound.load(Relaxed)
    }

    /// A stream has read `put`, and `has_waited` for part of it or has not.
    ///
    /// A receiver that is slow to read also holds back TCP's acknowledgements, which its sender
    /// takes for a queue in the network. So that counts only while most puts are waited for.
    pub fn handle_read(&self, put: PutHeader, has_waited: bool) {
        let mut state = lock(&self.state);
        state.waited_for = state.waited_for << 1 | u16::from(has_waited);
        let is_starved = state.waited_for.count_ones() > u16::BITS / 2;
        self.is_network_bound.store(put.is_network_bound && is_starved, Relaxed);
    }

    /// Makes all the room that streams need, so that their puts allocate nothing.
    pub fn reserve(&self) {
        let state = &mut *lock(&self.state);
        if state.exposures.is_empty() {
            state.event_capacity = MAX_UNREPORTED_PUTS;
            state.queue.reserve_exact(QUEUED_PUTS - state.queue.len());
        } else {
            state.event_capacity = MAX_LANDED_PUTS;
        }
        state.events.reserve_exact(state.event_capacity.saturating_sub(state.events.len()));
    }

    /// Gives that room back, once the link has no stream.
    pub fn shrink(&self) {
        let mut state = lock(&self.state);
        state.idle = 0;
        state.woken = 0;
        state.event_capacity = 0;
        state.queue.shrink_to_fit();
        state.events.shrink_to_fit();
    }

    /// Queues `put` for the next free stream, if there is room.
    pub fn enqueue(&self, put: Outgoing) -> bool {
        self.is_network_bound.store(put.header.is_network_bound, Relaxed);
        let mut state = lock(&self.state);
        let fits = state.queue.len() < QUEUED_PUTS
            && state.queued_bytes < state.queue_limit
            && self.unreported_puts.load(Relaxed) < MAX_UNREPORTED_PUTS;
        if fits {
            state.queued_bytes += put.header.len as usize;
            state.queue.push_back(put);
            self.unreported_puts.fetch_add(1, Relaxed);
        }
        fits
    }

    /// Called at each tick, so the queue holds about 10 ms of work. That keeps the streams busy while
    /// the caller has no core. More would delay one flow's puts behind another's, which the engine
    /// otherwise has take turns.
    pub fn fit_queue_to_rate(&self) {
        let mut state = lock(&self.state);
        state.queue_limit = (std::mem::take(&mut state.taken_bytes) / 10).max(MIN_QUEUED_BYTES);
    }

    /// The position of an idle stream, if a put is waiting for one. The caller must wake it.
    ///
    /// They take turns, and a put is kept for the stream that was woken for it. Lending pages takes
    /// far less time than reading them, so otherwise one stream would take most puts, and one of
    /// the receiver's workers would have to copy them all.
    pub fn take_idle_stream(&self) -> Option<usize> {
        let mut state = lock(&self.state);
        let idle = state.idle & state.in_use;
        if idle == 0 || !state.has_unclaimed_put() {
            return None;
        }
        let is_long = state.queue.back().is_some_and(|put| put.header.len >= LONG_PUT_BYTES);
        let first = if is_long { state.next_position } else { 0 };
        let later = idle >> first << first;
        let position = if later == 0 { idle } else { later }.trailing_zeros();
        state.next_position = position + 1;
        state.idle &= !(1 << position);
        state.woken |= 1 << position;
        Some(position as usize)
    }

    /// Gives puts only to the first `count` streams.
    pub fn use_streams(&self, count: usize) {
        lock(&self.state).in_use = (1 << count) - 1;
    }

    /// The newest queued put that has no checksum and `is_wanted`. The oldest is left out, since a
    /// worker is about to take it.
    pub fn unsummed_put(&self, is_wanted: impl Fn(&Outgoing) -> bool) -> Option<Outgoing> {
        let state = lock(&self.state);
        state.queue.iter().skip(1).rfind(|put| put.checksum.is_none() && is_wanted(put)).copied()
    }

    /// It does nothing if a stream has taken that put since.
    pub fn set_checksum(&self, op: u32, checksum: u32) {
        if let Some(put) = lock(&self.state).queue.iter_mut().find(|put| put.op == op) {
            put.checksum = Some(checksum);
        }
    }

    pub fn has_queued_puts(&self) -> bool {
        !lock(&self.state).queue.is_empty()
    }

    /// The stream at `position` is open, and has no put.
    pub fn add_idle_stream(&self, position: usize) {
        lock(&self.state).idle |= 1 << position;
    }

    /// For the stream at `position`, which has finished its last put, and `may_take` another now.
    pub fn next_put(&self, position: usize, may_take: bool) -> NextPut {
        let mut state = lock(&self.state);
        // A put is kept for one that was woken, even if it has gone out of use since.
        let is_in_use = (state.in_use | state.woken) & (1 << position) != 0;
        state.woken &= !(1 << position);
        if !is_in_use || !state.has_unclaimed_put() {
            state.idle |= 1 << position;
            return NextPut::None;
        }
        state.idle &= !(1 << position);
        let Some(put) = state.queue.pop_front_if(|_| may_take) else { return NextPut::Later };
        state.queued_bytes -= put.header.len as usize;
        state.taken_bytes += put.header.len as usize;
        NextPut::Now(put)
    }

    #[inline]
    pub fn has_unreported_puts(&self) -> bool {
        self.unreported_puts.load(Relaxed) > 0
    }

    pub fn expose(&self, slot: u8, address: usize, len: u32, is_polled: bool) {
        lock(&self.state).exposures[usize::from(slot)] =
            Exposure { address, len, is_polled, ..Exposure::default() };
    }

    pub fn expose_staged(&self, slot: u8, len: u32, placer: Arc<dyn Placer>) {
        let mut state = lock(&self.state);
        state.placer = Some(placer);
        state.exposures[usize::from(slot)] =
            Exposure { len, is_staged: true, ..Exposure::default() };
    }

    /// Returns whether no put was being written into it.
    pub fn withdraw(&self, slot: u8) -> bool {
        std::mem::take(&mut lock(&self.state).exposures[usize::from(slot)]).writers == 0
    }

    /// Where `put` lands. Follow it with [`release`](Self::release).
    pub fn claim(&self, put: PutHeader) -> Result<Destination> {
        let state = &mut *lock(&self.state);
        let end = u64::from(put.offset) + u64::from(put.len);
        let fits = |exposure: &&mut Exposure| end <= exposure.len.into() && exposure.puts < u8::MAX;
        let Some(exposure) = state.exposures.get_mut(usize::from(put.slot)).filter(fits) else {
            return Err(error!(
                Remote,
                "the peer put {} bytes outside any offered buffer", put.len
            ));
        };
        let (offset, len) = (put.offset as usize, put.len as usize);
        let address = if exposure.is_staged
            && let Some(placer) = &state.placer
        {
            let incoming = IncomingPut { slot: put.slot, offset, len, stamp: put.stamp };
            placer.place(incoming)?.expose_provenance()
        } else {
            exposure.address + offset
        };
        exposure.puts += 1;
        exposure.writers += 1;
        Ok(Destination { address, is_polled: exposure.is_polled })
    }

    /// Ends a claim. With `report`, the link's next poll gets the event that this returns.
    pub fn release(&self, put: PutHeader, report: bool) -> Event<'static> {
        let mut state = lock(&self.state);
        let exposure = &mut state.exposures[usize::from(put.slot)];
        exposure.writers = exposure.writers.saturating_sub(1);
        if exposure.is_staged
            && let Some(placer) = &state.placer
        {
            placer.handle_filled(put.stamp);
        }
        let event = Event::Landed { stamp: put.stamp, len: put.len as usize };
        if report {
            self.post(&mut state, event);
        }
        event
    }

    fn post(&self, state: &mut State, event: Event<'static>) {
        state.events.push(event);
        self.has_reports.store(true, Relaxed);
    }

    pub fn report(&self, event: Event<'static>) {
        self.post(&mut lock(&self.state), event);
    }

    pub fn fail(&self, error: Error) {
        lock(&self.state).failure.get_or_insert(error);
        self.has_reports.store(true, Relaxed);
    }

    pub fn count_corrupt_frame(&self) {
        lock(&self.state).corrupt_frames += 1;
    }

    pub fn corrupt_frames(&self) -> u64 {
        lock(&self.state).corrupt_frames
    }

    pub fn handle_worker_panic(&self) {
        self.fail(error!(Internal, "a TCP worker panicked; please report this bug"));
    }

    /// The peer has closed a stream that the sender had not ended.
    pub fn handle_unexpected_close(&self) {
        lock(&self.state).closed_at.get_or_insert_with(Instant::now);
    }

    /// Fails some time after such a close. Until then the control socket, which may be slower,
    /// can still deliver the last messages of a peer that has exited.
    pub fn check_unexpected_close(&self) -> Result<()> {
        match lock(&self.state).closed_at {
            Some(closed_at) if closed_at.elapsed() > CLOSE_GRACE => {
                Err(error!(Remote, "the peer closed a data stream"))
            }
            _ => Ok(()),
        }
    }

    /// Whether [`collect`](Self::collect) would find anything.
    #[inline]
    pub fn has_reports(&self) -> bool {
        self.has_reports.load(Relaxed)
    }

    /// Swaps the events into the empty `events`, and returns any failure.
    #[inline]
    pub fn collect(&self, events: &mut Vec<Event<'static>>) -> Option<Error> {
        if !self.has_reports() {
            return None;
        }
        let mut state = lock(&self.state);
        events.reserve_exact(state.event_capacity);
        std::mem::swap(&mut state.events, events);
        // The events of the end that sends are all `Sent`, and the other end counts no puts.
        let unreported = self.unreported_puts.load(Relaxed).saturating_sub(events.len());
        self.unreported_puts.store(unreported, Relaxed);
        self.has_reports.store(state.failure.is_some(), Relaxed);
        state.failure.clone()
    }
}
