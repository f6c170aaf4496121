//! What a receiving peer does with each event of a link.

use super::echoes::Echoes;
use super::slots::{BufferRef, Slots};
use crate::flow::{Fault, FlowEnd, Flushes, ReceiveFlow, Urgency, violation};
use crate::ids::{Epoch, FlowId, FlowKey, PerRail, RailId, RailSet, Token};
use crate::peer::common::USUAL_EVENTS;
use crate::peer::flow_table::FlowTable;
use crate::peer::ready_queue::ReadyQueue;
use crate::peer::tally::RailTally;
use crate::wire::record::{Eager, FlowRecord, Oversize, Record, Recover};
use crate::wire::stamp::Stamp;
use std::collections::VecDeque;
use std::time::Duration;
use weft_core::fabric::Event;
use weft_core::{Error, Result, error};

/// What a note calls for that cannot be done while its link is being polled.
pub enum PendingEvent {
    Open(FlowId, Token),
    Close(FlowId, Option<Oversize>),
    Fault(FlowKey, Fault),
    /// A flow has become active.
    Activated,
    Recover(Recover),
    Fence,
    Dead(RailSet),
    Shutdown,
    ProtocolError(Error),
}

/// All of a receiving peer that has no link: what the sender's notes and puts change.
pub struct Protocol {
    pub flows: FlowTable<ReceiveFlow>,
    /// The flows that the sender has not closed, by their ids.
    pub keys: Vec<Option<FlowKey>>,
    /// How many of them it has yet to open in this epoch.
    pub unopened: usize,
    pub slots: Slots,
    pub epoch: Epoch,
    /// The flows that the sender has something to hear of.
    pub with_news: ReadyQueue,
    /// The ids that it has yet to hear are free.
    pub released: VecDeque<FlowId>,
    /// The most that anything unsent has.
    pub urgency: Urgency,
    /// The bytes that have landed through each rail's current link.
    pub landed: PerRail<u64>,
    /// The rails whose count the sender has not heard.
    pub progressed: RailSet,
    /// The sender shares pieces among rails, and so needs those counts.
    pub is_striped: bool,
    pub tallies: PerRail<RailTally>,
    pub echoes: Echoes,
    pub pending: Vec<PendingEvent>,
}

impl Protocol {
    pub fn new() -> Self {
        Self {
            flows: FlowTable::new(),
            keys: Vec::new(),
            unopened: 0,
            slots: Slots::new(),
            epoch: Epoch::default(),
            with_news: ReadyQueue::default(),
            released: VecDeque::new(),
            urgency: Urgency::None,
            landed: PerRail::default(),
            progressed: RailSet::EMPTY,
            is_striped: false,
            tallies: PerRail::default(),
            echoes: Echoes::default(),
            pending: Vec::with_capacity(USUAL_EVENTS),
        }
    }

    #[inline(always)]
    pub fn key_of(&self, flow: FlowId) -> Option<FlowKey> {
        *self.keys.get(usize::from(flow.0))?
    }

    /// Has the next note carry what `flow` has to say.
    #[inline(always)]
    pub fn schedule(&mut self, flow: FlowKey, urgency: Urgency) {
        self.with_news.push(flow);
        if urgency != Urgency::None {
            self.urgency = self.urgency.max(urgency);
        }
    }

    pub fn schedule_acknowledgements(&mut self) {
        self.flows.for_each_active(|key, entry| {
            if entry.flow.messages.owes_acknowledgement() {
                self.with_news.push(key);
            }
        });
    }

    /// Holds every flow's news back until the sender has opened it again.
    pub fn begin_epoch(&mut self, epoch: Epoch) {
        self.epoch = epoch;
        self.released.clear();
        self.slots.requests.clear();
        self.flows.iter_mut().for_each(|(_, entry)| entry.flow.handle_epoch());
        self.unopened = self.keys.iter().flatten().count();
        self.urgency = Urgency::Now;
    }

    /// Gives free slots to the buffers that have waited longest.
    pub fn grant_slots(&mut self) {
        while self.slots.has_free()
            && let Some(request) = self.slots.requests.pop_front()
            && let BufferRef { flow: key, buffer } = request
        {
            let flow = self.flows.get_mut(key).map(|entry| &mut entry.flow);
            if let Some(flow) = flow.filter(|flow| !flow.is_stopped())
                && flow.messages.awaits_slot(buffer)
                && let Some(slot) = self.slots.take(request)
            {
                flow.messages.grant_slot(buffer, slot);
                self.schedule(key, Urgency::Now);
            }
        }
    }

    /// A note that is one eager message is the commonest event, and is handled in line.
    #[inline(always)]
    pub fn handle_event(
        &mut self,
        event: Event<'_>,
        rail: RailId,
        is_control: bool,
        now: impl Fn() -> Duration,
    ) {
        if let Event::Note(note) = event
            && is_control
            && let Some(eager) = Eager::whole(note)
        {
            return self.handle_eager(&eager, rail, now);
        }
        self.handle_any_event(event, rail, is_control, now);
    }

    #[inline(always)]
    fn handle_eager(&mut self, eager: &Eager<'_>, rail: RailId, now: impl Fn() -> Duration) {
        self.tallies[rail].counters.bytes += eager.payload.len() as u64;
        let Some(key) = self.key_of(eager.flow) else { return self.reject_unknown_flow() };
        let mut flow = &mut self.flows[key].flow;
        if flow.is_stopped() {
            return;
        }
        if !flow.has_tables() {
            self.flows.allocate_tables(key, now());
            self.pending.push(PendingEvent::Activated);
            flow = &mut self.flows[key].flow;
        }
        match flow.messages.handle_eager(eager) {
            Ok(freed) => {
                let urgency = flow.messages.urgency();
                if let Some(slot) = freed {
                    self.slots.finish(slot);
                }
                self.schedule(key, urgency);
            }
            Err(fault) => {
                // A later message of this poll must not take the place of the one that failed.
                flow.stop(None);
                self.pending.push(PendingEvent::Fault(key, fault));
            }
        }
    }

    #[cold]
    fn reject_unknown_flow(&mut self) {
        self.pending.push(PendingEvent::ProtocolError(violation("it named an unknown flow")));
    }

    #[inline(never)]
    fn handle_any_event(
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
            Event::Landed { stamp, len } => self.handle_landed(stamp, len, rail),
            Event::Flushed(op) => {
                let (key, index) = Flushes::named_by(op);
                if let Some(entry) = self.flows.get_mut(key) {
                    entry.flow.flushes.handle_flushed(index, rail);
                }
                Ok(())
            }
            Event::Sent(_) => Err(error!(Internal, "a link finished a put that it did not hold")),
        };
        if let Err(error) = handled {
            self.pending.push(PendingEvent::ProtocolError(error));
        }
    }

    #[inline]
    fn handle_landed(&mut self, stamp: u32, len: usize, rail: RailId) -> Result<()> {
        self.landed[rail] += len as u64;
        self.tallies[rail].counters.bytes += len as u64;
        if self.is_striped {
            self.progressed.insert(rail);
            self.urgency = self.urgency.max(Urgency::Soon);
        }
        let stamp = Stamp::decode(stamp)?;
        let holder = self.slots.get(stamp.slot).holder;
        let BufferRef { flow: key, buffer } =
            holder.ok_or_else(|| violation("a piece came for a buffer that was not offered"))?;
        let messages = &mut self.flows[key].flow.messages;
        if let Some(slot) = messages.handle_landed(buffer, stamp, len)? {
            let urgency = messages.urgency();
            self.slots.finish(slot);
            self.schedule(key, urgency);
        }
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
        match record {
            Record::Eager(eager) if is_control => self.handle_eager(&eager, rail, now),
            Record::Flow(flow, record) if is_control => self.handle_flow_record(flow, record)?,
            Record::Shutdown if is_control => self.pending.push(PendingEvent::Shutdown),
            Record::Recover(recover) if recover.epoch > self.epoch => {
                self.pending.push(PendingEvent::Recover(recover));
            }
            Record::Fence => self.pending.push(PendingEvent::Fence),
            Record::Dead(rails) => self.pending.push(PendingEvent::Dead(rails)),
            Record::Probe(probe) => self.echoes.handle_probe(&probe, rail),
            // These come from an earlier epoch, and what matters of them is repeated in this one.
            Record::Eager(_) | Record::Flow(..) | Record::Shutdown | Record::Recover(_) => {}
            Record::Recovered(_)
            | Record::Progress { .. }
            | Record::Lost(_)
            | Record::Corrupt { .. }
            | Record::Echo(_) => {
                return Err(out_of_place());
            }
        }
        Ok(())
    }

    fn handle_flow_record(&mut self, id: FlowId, record: FlowRecord<'_>) -> Result<()> {
        if let FlowRecord::Open(token) = record {
            self.pending.push(PendingEvent::Open(id, token));
            return Ok(());
        }
        let key = self.key_of(id).ok_or_else(|| violation("it named an unknown flow"))?;
        let flow = &mut self.flows[key].flow;
        match record {
            FlowRecord::CreditRequest => {
                flow.messages.handle_credit_request();
                let urgency = flow.messages.urgency();
                if urgency != Urgency::None {
                    self.schedule(key, urgency);
                }
            }
            FlowRecord::SlotRequest { buffer } => {
                if flow.messages.handle_slot_request(buffer) {
                    self.slots.requests.push_back(BufferRef { flow: key, buffer });
                }
            }
            FlowRecord::Settled { buffer } => flow.handle_settled(buffer),
            FlowRecord::Close(oversize) => self.pending.push(PendingEvent::Close(id, oversize)),
            _ => return Err(out_of_place()),
        }
        Ok(())
    }
}

#[cold]
pub fn out_of_place() -> Error {
    violation("the sender sent a record that is out of place")
}
