//! What a sending peer does with each event of a link.

use crate::flow::{FlowEnd, PieceSizes, PutId, SendEvent, SendFlow, violation};
use crate::ids::{Epoch, FlowId, FlowKey, Generation, PerRail, RailId, RailSet};
use crate::peer::common::USUAL_EVENTS;
use crate::peer::flow_table::FlowTable;
use crate::peer::ready_queue::ReadyQueue;
use crate::rails::quality::LinkWatch;
use crate::rails::stripe::Stripe;
use crate::wire::record::{Credit, FlowRecord, Generations, Record, Recovered};
use std::time::Duration;
use weft_core::fabric::{Event, NOTE_BYTES, SLOTS, Target, Tuning};
use weft_core::{ByteQueue, Error, Result, error};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Running,
    /// Nothing is sent, and the receiver's notes are stale, until it confirms the epoch.
    RecoverDue,
    RecoverSent,
}

/// What a note calls for that cannot be done while its link is being polled.
pub enum PendingEvent {
    Flow(FlowKey, SendEvent),
    /// A flow has become active.
    Activated,
    /// With the rails that the receiver has fenced.
    Recovered(RailSet),
    Lost(Generations),
    Corrupt(RailId, Generation),
    Fence,
    Shutdown,
    ProtocolError(Error),
}

/// All of a sending peer that has no link: what the receiver's notes change.
pub struct Protocol {
    pub flows: FlowTable<SendFlow>,
    pub epoch: Epoch,
    pub phase: Phase,
    pub sizes: PieceSizes,
    pub stripe: Stripe,
    pub watches: PerRail<LinkWatch>,
    /// The most that any echo has said of the receiver's pauses.
    pub remote_pauses: Duration,
    /// Where each slot is on each rail. A rail gets its table when its first link joins.
    pub targets: PerRail<Option<Box<[Target; SLOTS]>>>,
    /// How many puts each rail's link has yet to report sent.
    pub reads: PerRail<u32>,
    /// The flows that have something for the control link.
    pub with_notes: ReadyQueue,
    /// The flows that have pieces to put.
    pub with_pieces: ReadyQueue,
    /// The flows whose eager messages the control link has taken, and may still need calls for.
    pub undispatched: ReadyQueue,
    /// Records that the control link has not taken.
    pub note: ByteQueue,
    /// How many flows the receiver has yet to resume or release in this epoch.
    pub unanswered_opens: usize,
    pub pending: Vec<PendingEvent>,
}

#[inline(always)]
pub fn key_of(flow: FlowId) -> FlowKey {
    FlowKey(flow.0.into())
}

impl Protocol {
    pub fn new(tuning: Tuning) -> Self {
        Self {
            flows: FlowTable::new(),
            epoch: Epoch::default(),
            phase: Phase::RecoverDue,
            sizes: PieceSizes { tuning, rails: 1 },
            stripe: Stripe::default(),
            watches: PerRail::default(),
            remote_pauses: Duration::ZERO,
            targets: PerRail::default(),
            reads: PerRail::default(),
            with_notes: ReadyQueue::default(),
            with_pieces: ReadyQueue::default(),
            undispatched: ReadyQueue::default(),
            note: ByteQueue::new(NOTE_BYTES),
            unanswered_opens: 0,
            pending: Vec::with_capacity(USUAL_EVENTS),
        }
    }

    #[inline(always)]
    pub fn has_no_notes(&self) -> bool {
        self.with_notes.is_empty() && self.note.is_empty()
    }

    /// Queues a flow for whatever it has to send.
    #[inline(always)]
    pub fn schedule(&mut self, key: FlowKey) {
        let flow = &self.flows[key].flow;
        if flow.has_notes() {
            self.with_notes.push(key);
        }
        if flow.messages.has_pieces() {
            self.with_pieces.push(key);
        }
    }

    /// Queues a flow whose eager message needs further calls of the control link.
    pub fn await_dispatch(&mut self, key: FlowKey) {
        self.undispatched.push(key);
        self.with_notes.push(key);
    }

    pub fn request_settled(&mut self) {
        self.flows.for_each_active(|key, entry| {
            entry.flow.request_settled();
            if entry.flow.has_notes() {
                self.with_notes.push(key);
            }
        });
    }

    /// Stops every flow until the receiver has resumed it.
    pub fn begin_epoch(&mut self) {
        self.epoch = self.epoch.next();
        self.phase = Phase::RecoverDue;
        self.note.truncate(0);
        self.unanswered_opens = 0;
        while self.undispatched.pop().is_some() {}
        for (key, entry) in self.flows.iter_mut().filter(|(_, entry)| !entry.flow.is_released()) {
            entry.flow.handle_epoch();
            self.unanswered_opens += 1;
            self.with_notes.push(key);
        }
    }

    #[inline]
    pub fn handle_event(
        &mut self,
        event: Event<'_>,
        rail: RailId,
        is_control: bool,
        now: impl Fn() -> Duration,
    ) {
        let handled = match event {
            Event::Note(note) => {
                Record::each(note, |record| self.handle_record(record, rail, is_control, &now))
            }
            Event::Sent(op) => self.handle_sent(PutId::decode(op), rail),
            Event::Landed { .. } | Event::Flushed(_) => Err(violation("data came the wrong way")),
        };
        if let Err(error) = handled {
            self.pending.push(PendingEvent::ProtocolError(error));
        }
    }

    #[inline]
    fn handle_sent(&mut self, put: PutId, rail: RailId) -> Result<()> {
        let entry = self.flows.get_mut(key_of(put.flow));
        if !entry.is_some_and(|entry| entry.flow.messages.handle_sent(put)) {
            return Err(error!(Internal, "a link finished a put that it did not hold"));
        }
        self.reads[rail] -= 1;
        Ok(())
    }

    #[inline]
    fn handle_record(
        &mut self,
        record: Record<'_>,
        rail: RailId,
        is_control: bool,
        now: impl Fn() -> Duration,
    ) -> Result<()> {
        let is_current = is_control && self.phase == Phase::Running;
        match record {
            Record::Flow(flow, record) if is_current => {
                return self.handle_flow_record(key_of(flow), &record, now);
            }
            // A receiver that shuts down drops every link, and its last note can lose that race.
            Record::Flow(flow, FlowRecord::Ack { seen, .. }) => {
                if let Some(entry) = self.flows.get_mut(key_of(flow)) {
                    entry.flow.handle_arrival(seen);
                }
            }
            Record::Progress { rail, bytes } if is_current => {
                self.stripe.handle_progress(rail, bytes, now());
            }
            Record::Recovered(Recovered { epoch, fenced })
                if is_control && epoch == self.epoch && self.phase == Phase::RecoverSent =>
            {
                self.phase = Phase::Running;
                self.stripe.handle_recovered();
                self.pending.push(PendingEvent::Recovered(fenced));
            }
            Record::Lost(generations) => self.pending.push(PendingEvent::Lost(generations)),
            Record::Corrupt { rail, generation } => {
                self.pending.push(PendingEvent::Corrupt(rail, generation));
            }
            Record::Fence => self.pending.push(PendingEvent::Fence),
            Record::Shutdown if is_control => self.pending.push(PendingEvent::Shutdown),
            Record::Echo(echo) => {
                self.watches[rail].handle_echo(&echo, now());
                self.remote_pauses =
                    self.remote_pauses.max(Duration::from_micros(echo.paused_micros));
            }
            // These come from an earlier epoch, and what matters of them is repeated in this one.
            Record::Flow(..)
            | Record::Progress { .. }
            | Record::Recovered(_)
            | Record::Shutdown => {}
            Record::Eager(_) | Record::Recover(_) | Record::Dead(_) | Record::Probe(_) => {
                return Err(violation("the receiver sent a record that is out of place"));
            }
        }
        Ok(())
    }

    #[inline]
    fn handle_flow_record(
        &mut self,
        key: FlowKey,
        record: &FlowRecord<'_>,
        now: impl Fn() -> Duration,
    ) -> Result<()> {
        let entry = self.flows.get_mut(key).ok_or_else(|| violation("it named an unknown flow"))?;
        let was_running = entry.flow.is_running();
        if let FlowRecord::Credit(credit) = record {
            if !entry.flow.has_tables() {
                self.flows.allocate_tables(key, now());
                self.pending.push(PendingEvent::Activated);
            }
            self.set_targets(credit)?;
        }
        if let Some(event) = self.flows[key].flow.handle_record(record, &self.sizes)? {
            self.pending.push(PendingEvent::Flow(key, event));
        }
        // A flow that is not running takes no record but the answer to its `Open`.
        self.unanswered_opens -= usize::from(!was_running);
        self.schedule(key);
        Ok(())
    }

    #[inline]
    fn set_targets(&mut self, credit: &Credit<'_>) -> Result<()> {
        for (rail, target) in credit.targets() {
            let targets = self.targets[rail].as_mut();
            targets.ok_or_else(|| violation("it named a rail that never joined"))?
                [credit.slot.index()] = target;
        }
        Ok(())
    }
}
