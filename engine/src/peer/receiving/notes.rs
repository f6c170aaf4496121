//! When a receiving peer writes to the sender, and what. One note carries the news of many flows.

use super::events::Protocol;
use super::slots::{BufferRef, Slots};
use super::{Joined, Receiving};
use crate::flow::{ReceiveFlow, Urgency};
use crate::ids::{FlowKey, MAX_RAILS, PerRail, RailId, RailSet};
use crate::peer::common::LinkError;
use crate::peer::health::Loss;
use crate::registry;
use crate::wire::record::{Credit, FlowRecord, MAX_CONTROL_RECORD, Record, Recovered};
use weft_core::Result;
use weft_core::fabric::{Fabric, Link, NOTE_BYTES, Posted};
use weft_core::wire::Writer;

/// Room for a flow's `Resume` and `Ack`, and for one record after them.
const ROOM_FOR_A_FLOW: usize = 32 + MAX_CONTROL_RECORD;

/// What it takes to expose a buffer.
struct Exposer<'a, F: Fabric> {
    fabric: &'a F,
    links: &'a mut PerRail<Option<Joined<F::Link>>>,
    live: RailSet,
    slots: &'a mut Slots,
}

impl<F: Fabric> Receiving<F> {
    /// Tells the sender what it needs, and if `is_thorough` also what could have waited.
    #[inline(always)]
    pub(super) fn report(&mut self, is_thorough: bool) {
        let is_due = match self.protocol.urgency {
            _ if is_thorough => true,
            Urgency::None => false,
            Urgency::Soon => {
                let (now, delay) =
                    (self.common.host.now(), self.common.endpoints.tuning.note_delay);
                now >= *self.gathering_since.get_or_insert(now) + delay
            }
            Urgency::Now => true,
        };
        if let Some(control) = self.control.filter(|_| is_due) {
            self.gathering_since = None;
            if let Err(LinkError(rail, error)) = self.tell_notes(control) {
                self.lose(rail, Loss::Failed(error));
            }
        }
    }

    #[inline(never)]
    fn tell_notes(&mut self, control: RailId) -> Result<(), LinkError> {
        let failed = |error| LinkError(control, error);
        self.protocol.urgency = Urgency::Now;
        while self.protocol.urgency != Urgency::None {
            if self.note.is_empty() {
                // Losing a link starts an epoch, which repeats what the unfinished note held. No
                // other note may go before that.
                self.compose().inspect_err(|_| self.control = None)?;
            }
            let link = &mut self.links[control].as_mut().expect("the control rail has a link").link;
            if !self.note.is_empty()
                && link.tell(self.note.bytes()).map_err(failed)? == Posted::Busy
            {
                break;
            }
            self.note.truncate(0);
            if self.protocol.with_news.is_empty() && self.protocol.released.is_empty() {
                self.protocol.urgency = Urgency::None;
            }
        }
        self.link(control).push().map(drop).map_err(failed)
    }

    /// Writes as much news as fits one note.
    fn compose(&mut self) -> Result<(), LinkError> {
        let live = self.live();
        let note = &mut Writer::new(self.note.spare(NOTE_BYTES));
        let Protocol { progressed, ref released, .. } = self.protocol;
        if self.unsent_recovered.is_some() || !progressed.is_empty() || !released.is_empty() {
            self.protocol.write_peers_news(self.unsent_recovered.take(), note);
        }
        let Protocol { flows, slots, with_news, .. } = &mut self.protocol;
        let mut exposer =
            Exposer { fabric: &self.common.host.fabric, links: &mut self.links, live, slots };
        while note.room() >= ROOM_FOR_A_FLOW
            && let Some(key) = with_news.pop()
        {
            let flow = flows.get_mut(key).map(|entry| &mut entry.flow);
            if let Some(flow) = flow.filter(|flow| flow.is_open_in_epoch())
                && !exposer.write_news(key, flow, note)?
            {
                with_news.push(key);
            }
        }
        let len = note.written().len();
        self.note.commit(len);
        Ok(())
    }
}

impl Protocol {
    /// Writes the news that belongs to no open flow. Most notes on one rail have none.
    #[inline(never)]
    fn write_peers_news(&mut self, recovered: Option<Recovered>, note: &mut Writer<'_>) {
        if let Some(recovered) = recovered {
            Record::Recovered(recovered).write(note);
        }
        for rail in std::mem::take(&mut self.progressed) {
            Record::Progress { rail, bytes: self.landed[rail] }.write(note);
        }
        while note.room() >= MAX_CONTROL_RECORD
            && let Some(id) = self.released.pop_front()
        {
            FlowRecord::Released.write(id, note);
        }
    }
}

impl<F: Fabric> Exposer<'_, F> {
    /// Returns whether all of the flow's news fitted.
    #[inline]
    fn write_news(
        &mut self,
        key: FlowKey,
        flow: &mut ReceiveFlow,
        note: &mut Writer<'_>,
    ) -> Result<bool, LinkError> {
        let id = flow.id;
        let resume = flow.poll_resume().inspect(|resume| resume.write(id, note));
        // To pair a credit with a message, the sender must first know of all that have arrived.
        if resume.is_some() || flow.messages.owes_acknowledgement() {
            flow.messages.acknowledge().write(id, note);
        }
        while note.room() >= MAX_CONTROL_RECORD {
            if let Some(done) = flow.messages.poll_done() {
                done.write(id, note);
            } else if let Some(buffer) = flow.poll_credit() {
                self.write_credit(BufferRef { flow: key, buffer }, flow, note)?;
            } else {
                flow.poll_last_record().inspect(|record| record.write(id, note));
                return Ok(true);
            }
        }
        Ok(false)
    }

    // In line, its set-up would be hoisted into every note, with a credit or without.
    #[inline(never)]
    fn write_credit(
        &mut self,
        holder: BufferRef,
        flow: &mut ReceiveFlow,
        note: &mut Writer<'_>,
    ) -> Result<(), LinkError> {
        let (buffer, messages) = (holder.buffer, &mut flow.messages);
        let mut posted = *messages.buffer(buffer);
        if posted.slot.is_none()
            && posted.memory.len() > 0
            && let Some(slot) = self.slots.take_unrequested(holder, messages.slots_held())
        {
            messages.assign_slot(buffer, slot);
            posted.slot = Some(slot);
        }
        let (slot, rails) = posted.slot.map(|slot| (slot, self.live)).unwrap_or_default();
        let mut targets = [0; MAX_RAILS * Credit::TARGET_BYTES];
        let mut targets = Writer::new(&mut targets);
        for rail in rails {
            let joined = self.links[rail].as_mut().expect("a live rail has a link");
            let (target, exposed) =
                (&mut joined.targets[slot.index()], &mut self.slots.get(slot).exposed);
            if !exposed.contains(rail) {
                // SAFETY: the receive completes only after its slot is withdrawn, and ending its
                // registration sooner drops the link first.
                let exposure = unsafe {
                    registry::span(
                        self.fabric,
                        joined.device,
                        &posted.memory,
                        0..posted.memory.len(),
                    )
                    .and_then(|span| joined.link.expose(slot.0, span))
                };
                *target = exposure.map_err(|error| LinkError(rail, error))?;
                exposed.insert(rail);
            }
            targets.put(target.address).put(target.key);
        }
        let (tag, room, landed) = (posted.tag, posted.memory.len() as u32, posted.landed);
        let credit = Credit { buffer, tag, room, landed, slot, rails, targets: targets.written() };
        FlowRecord::Credit(credit).write(flow.id, note);
        Ok(())
    }
}
