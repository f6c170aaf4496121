//! Hands a sending peer's notes and pieces to its links. Its flows take turns.

use super::events::{Phase, Protocol};
use super::{Rail, Sending};
use crate::flow::{Outbound, Piece};
use crate::ids::{RailId, RailSet};
use crate::peer::common::{LinkError, tell_records};
use crate::peer::health::Loss;
use crate::registry;
use crate::wire::record::{Eager, Generations, MAX_CONTROL_RECORD, Record, Recover};
use weft_core::Result;
use weft_core::fabric::{Fabric, Link, NOTE_BYTES, Posted, Put};
use weft_core::wire::Writer;

impl<F: Fabric> Rail<F> {
    #[inline(always)]
    fn tell_eager_record(&mut self, record: &[u8]) -> Result<Posted> {
        let posted = self.live_link().tell(record)?;
        if posted == Posted::Yes {
            self.tally.counters.bytes += (record.len() - Eager::HEADER) as u64;
        }
        Ok(posted)
    }

    #[inline]
    fn tell_eager(&mut self, messages: &mut Outbound) -> Result<Posted> {
        while let Some(record) = messages.untold() {
            if self.tell_eager_record(record)? == Posted::Busy {
                return Ok(Posted::Busy);
            }
            messages.mark_told(record.len());
        }
        Ok(Posted::Yes)
    }

    /// All that [`Sending::transmit`] would do for a flow's one untold message, when no other flow
    /// has notes. Returns whether the message needs no further call.
    #[inline(always)]
    pub(super) fn dispatch_eager(&mut self, messages: &mut Outbound) -> Result<bool> {
        let record = messages.all_untold();
        if self.tell_eager_record(record)? == Posted::Busy {
            return Ok(false);
        }
        messages.mark_told(record.len());
        let is_pushed = self.live_link().push()?;
        if is_pushed {
            messages.mark_dispatched();
        }
        Ok(is_pushed)
    }
}

impl Protocol {
    #[inline(always)]
    fn has_work_for_links(&self) -> bool {
        let has_no_flows_queued = self.with_pieces.is_empty() && self.undispatched.is_empty();
        !(has_no_flows_queued && self.has_no_notes() && self.phase == Phase::Running)
    }

    /// The control link needs no further call for the notes that it has taken.
    #[inline]
    fn mark_dispatched(&mut self) {
        while let Some(key) = self.undispatched.pop() {
            if let Some(entry) = self.flows.get_mut(key) {
                entry.flow.messages.mark_dispatched();
            }
        }
    }

    /// Gives `rail` the eager messages of the flows in turn, and gathers their other records in the
    /// note. Stops when the link is busy or the note is full.
    #[inline]
    fn gather_notes<F: Fabric>(&mut self, rail: &mut Rail<F>) -> Result<Posted> {
        while let Some(key) = self.with_notes.front() {
            let Some(flow) = self.flows.get_mut(key).map(|entry| &mut entry.flow) else {
                self.with_notes.pop();
                continue;
            };
            if flow.is_running() && flow.messages.has_untold() {
                self.undispatched.push(key);
                if rail.tell_eager(&mut flow.messages)? == Posted::Busy {
                    self.with_notes.rotate();
                    return Ok(Posted::Busy);
                }
            }
            while flow.has_notes() {
                if self.note.len() + MAX_CONTROL_RECORD > NOTE_BYTES {
                    self.with_notes.rotate();
                    return Ok(Posted::Yes);
                }
                let Some(record) = flow.poll_record() else { break };
                let mut writer = Writer::new(self.note.spare(MAX_CONTROL_RECORD));
                record.write(flow.messages.id(), &mut writer);
                let len = writer.written().len();
                self.note.commit(len);
            }
            self.with_notes.pop();
        }
        Ok(Posted::Yes)
    }

    #[inline]
    fn tell_note(&mut self, link: &mut impl Link) -> Result<Posted> {
        if !self.note.is_empty() && link.tell(self.note.bytes())? == Posted::Busy {
            return Ok(Posted::Busy);
        }
        self.note.truncate(0);
        Ok(Posted::Yes)
    }
}

impl<F: Fabric> Sending<F> {
    #[inline(always)]
    pub(super) fn transmit(&mut self) {
        if self.protocol.has_work_for_links() {
            self.transmit_work();
        }
    }

    #[inline(never)]
    fn transmit_work(&mut self) {
        if let Err(LinkError(rail, error)) = self.try_transmit() {
            self.lose(rail, Loss::Failed(error));
            self.push_survivors();
        }
    }

    /// Starts what the other links took before one failed. No later batch need include them.
    #[cold]
    fn push_survivors(&mut self) {
        for rail in self.live {
            if let Some(Err(error)) = self.rail(rail).link.as_mut().map(Link::push) {
                self.lose(rail, Loss::Failed(error));
            }
        }
    }

    #[inline]
    fn try_transmit(&mut self) -> Result<(), LinkError> {
        let Some(control) = self.control else { return Ok(()) };
        let mut used = RailSet::only(control);
        if self.protocol.phase == Phase::Running {
            self.tell_notes(control).map_err(|error| LinkError(control, error))?;
            self.put_pieces(&mut used)?;
        } else {
            self.tell_recover(control).map_err(|error| LinkError(control, error))?;
        }
        for rail in used {
            let is_pushed = self.rail(rail).live_link().push().map_err(|it| LinkError(rail, it))?;
            if is_pushed && rail == control {
                self.protocol.mark_dispatched();
            }
        }
        Ok(())
    }

    #[inline]
    fn tell_notes(&mut self, control: RailId) -> Result<()> {
        let (rail, protocol) = (&mut self.rails[control.index()], &mut self.protocol);
        while !protocol.has_no_notes() {
            let is_busy = protocol.tell_note(rail.live_link())? == Posted::Busy
                || protocol.gather_notes(rail)? == Posted::Busy;
            if is_busy {
                break;
            }
        }
        Ok(())
    }

    #[cold]
    fn tell_recover(&mut self, control: RailId) -> Result<()> {
        if self.protocol.phase == Phase::RecoverDue {
            let mut generations = Generations::default();
            for (generation, rail) in generations.0.iter_mut().zip(&self.rails) {
                *generation = rail.dialer.generation;
            }
            let (epoch, live, fenced) = (self.protocol.epoch, self.live, self.fenced);
            let recover = Recover { epoch, live, fenced, generations };
            let link = self.rail(control).live_link();
            if tell_records(link, [Record::Recover(recover)])? == Posted::Yes {
                self.protocol.phase = Phase::RecoverSent;
            }
        }
        Ok(())
    }

    /// A flow's turn is one message. One that waits for a slot or a target leaves the queue, and the
    /// credit that brings it puts the flow back.
    #[inline]
    fn put_pieces(&mut self, used: &mut RailSet) -> Result<(), LinkError> {
        while let Some(key) = self.protocol.with_pieces.front() {
            let piece = self.protocol.flows.get_mut(key).and_then(|entry| entry.flow.next_piece());
            let Some(piece) = piece.filter(|piece| !piece.rails.and(self.carrying).is_empty())
            else {
                self.protocol.with_pieces.pop();
                continue;
            };
            let (rails, len) = (piece.rails.and(self.carrying), piece.part.len());
            // A rail that carries alone is timed too, as the measure of those on trial.
            let now = self.live.has_several().then(|| self.common.host.now());
            let chosen = match now {
                Some(now) if self.carrying.has_several() => {
                    self.protocol.stripe.choose(rails, len, now)
                }
                _ => rails.first(),
            };
            let Some(rail) = chosen else { break };
            used.insert(rail);
            if self.put(&piece, rail).map_err(|error| LinkError(rail, error))? == Posted::Busy {
                break;
            }
            self.rail(rail).tally.counters.bytes += len as u64;
            let protocol = &mut self.protocol;
            protocol.stripe.handle_posted(rail, len, now);
            protocol.reads[rail] += 1;
            let messages = &mut protocol.flows[key].flow.messages;
            if messages.mark_posted(piece.id, rail) {
                protocol.with_pieces.pop();
                if messages.has_pieces() {
                    protocol.with_pieces.push(key);
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn put(&mut self, piece: &Piece, rail: RailId) -> Result<Posted> {
        let targets = self.protocol.targets[rail].as_ref().expect("a live rail has joined");
        let target = targets[piece.stamp.slot.index()];
        let (fabric, rail) = (&self.common.host.fabric, &mut self.rails[rail.index()]);
        let (op, offset, stamp) = (piece.id.encode(), piece.part.start, piece.stamp.encode());
        // SAFETY: the send completes only once the link has reported the put sent and the receiver
        // has acknowledged it, and ending its registration sooner drops the link first.
        unsafe {
            let device = rail.dialer.route.device;
            let source = registry::span(fabric, device, &piece.message, piece.part.clone())?;
            rail.live_link().put(Put { op, source, target, offset, stamp })
        }
    }
}
