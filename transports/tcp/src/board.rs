//! What a link's data streams share with the thread that calls the link: the exposed buffers, the
//! puts that wait for a stream, and the events that wait for a poll.

use crate::frames::{Outgoing, PutHeader};
use crate::inbox::Destination;
use crate::lending::Proof;
use crate::sync::{AtomicBool, Mutex, lock};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use weft_core::fabric::{Event, SLOTS};
use weft_core::{Error, Result, error};

/// The puts that may wait for a stream.
pub const QUEUE: usize = 64;
/// The events that fit between two polls before their list has to grow.
pub const EVENTS: usize = 128;
const CLOSE_GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default)]
struct Exposure {
    address: usize,
    len: u32,
    is_polled: bool,
    /// The puts that it has taken, which bounds the reports that a peer can cause.
    puts: u8,
    /// The puts that are being written into it.
    writers: u8,
}

pub struct State {
    /// Empty on the end that dialled.
    exposures: Box<[Exposure]>,
    pub queue: VecDeque<Outgoing>,
    /// A bit for each sending stream that has no put and is not armed.
    pub idle: u32,
    events: Vec<Event<'static>>,
    failure: Option<Error>,
    /// When the peer closed a stream in good order, as a process that exits does.
    pub ended: Option<Instant>,
}

pub struct Board {
    pub state: Mutex<State>,
    /// There are events or a failure. It lets a poll skip the lock, and the lock orders the rest.
    has_news: AtomicBool,
    pub closing: AtomicBool,
    pub proof: Proof,
}

impl Board {
    pub fn new(receives: bool, proof: Proof) -> Self {
        let state = State {
            exposures: vec![Exposure::default(); if receives { SLOTS } else { 0 }].into(),
            queue: VecDeque::with_capacity(if receives { 0 } else { QUEUE }),
            idle: 0,
            events: Vec::with_capacity(EVENTS),
            failure: None,
            ended: None,
        };
        Self { state: state.into(), has_news: false.into(), closing: false.into(), proof }
    }

    pub fn expose(&self, slot: u8, address: usize, len: u32, is_polled: bool) {
        lock(&self.state).exposures[usize::from(slot)] =
            Exposure { address, len, is_polled, puts: 0, writers: 0 };
    }

    /// Returns whether no put was being written into it.
    pub fn withdraw(&self, slot: u8) -> bool {
        std::mem::take(&mut lock(&self.state).exposures[usize::from(slot)]).writers == 0
    }

    /// Where `put` lands. Follow it with [`release`](Self::release).
    pub fn claim(&self, put: PutHeader) -> Result<Destination> {
        let mut state = lock(&self.state);
        let end = u64::from(put.offset) + u64::from(put.len);
        let fits = |exposure: &&mut Exposure| end <= exposure.len.into() && exposure.puts < u8::MAX;
        let Some(exposure) = state.exposures.get_mut(usize::from(put.slot)).filter(fits) else {
            return Err(error!(
                Remote,
                "the peer put {} bytes outside any offered buffer", put.len
            ));
        };
        exposure.puts += 1;
        exposure.writers += 1;
        let address = exposure.address + put.offset as usize;
        Ok(Destination { address, is_polled: exposure.is_polled })
    }

    /// Ends a claim. With `report`, the link's next poll gets the event that this returns.
    pub fn release(&self, put: PutHeader, report: bool) -> Event<'static> {
        let mut state = lock(&self.state);
        let exposure = &mut state.exposures[usize::from(put.slot)];
        exposure.writers = exposure.writers.saturating_sub(1);
        let event = Event::Landed { stamp: put.stamp, len: put.len as usize };
        if report {
            self.post(&mut state, event);
        }
        event
    }

    fn post(&self, state: &mut State, event: Event<'static>) {
        state.events.push(event);
        self.has_news.store(true, Relaxed);
    }

    pub fn report(&self, event: Event<'static>) {
        self.post(&mut lock(&self.state), event);
    }

    pub fn fail(&self, error: Error) {
        lock(&self.state).failure.get_or_insert(error);
        self.has_news.store(true, Relaxed);
    }

    /// Fails some time after a stream has ended. Until then the control socket, which may be
    /// slower, can still deliver the last messages of a peer that has exited.
    pub fn check(&self) -> Result<()> {
        match lock(&self.state).ended {
            Some(ended) if ended.elapsed() > CLOSE_GRACE => {
                Err(error!(Remote, "the peer closed a data stream"))
            }
            _ => Ok(()),
        }
    }

    /// Swaps the events into the empty `events`, and returns any failure.
    #[inline]
    pub fn collect(&self, events: &mut Vec<Event<'static>>) -> Option<Error> {
        if !self.has_news.load(Relaxed) {
            return None;
        }
        let mut state = lock(&self.state);
        std::mem::swap(&mut state.events, events);
        self.has_news.store(state.failure.is_some(), Relaxed);
        state.failure.clone()
    }
}
