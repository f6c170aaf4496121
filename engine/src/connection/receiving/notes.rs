//! When the receiving end writes to the sender, and what.

use super::{Receiving, Session};
use crate::flow::Urgency;
use crate::rails::MAX_RAILS;
use crate::registry;
use crate::wire::record::{Credit, MAX_CONTROL_RECORD, Record};
use weft_core::fabric::{Fabric, Link, NOTE_BYTES, Posted};
use weft_core::wire::Writer;
use weft_core::{Error, Result};

impl<F: Fabric> Receiving<F> {
    #[inline(always)]
    pub(super) fn urgency(&self) -> Urgency {
        if self.recovered.is_some() || self.bye_due || !self.note.is_empty() {
            return Urgency::Now;
        }
        let progressed = !self.session.progressed.is_empty() && self.in_epoch.has_several();
        self.session.flow.urgency().max(if progressed { Urgency::Soon } else { Urgency::None })
    }

    /// Tells the sender what it needs, and if `thorough` also what could have waited.
    #[inline(always)]
    pub(super) fn report(&mut self, thorough: bool) {
        let due = match self.urgency() {
            _ if thorough => true,
            Urgency::None => false,
            Urgency::Soon => {
                let now = self.life.host.now();
                now >= *self.gathering_since.get_or_insert(now) + self.life.host.tuning.note_delay
            }
            Urgency::Now => true,
        };
        if let Some(control) = self.control.filter(|_| due) {
            self.gathering_since = None;
            self.tell_notes(control).unwrap_or_else(|(rail, error)| self.lose(rail, error));
        }
    }

    #[inline(never)]
    fn tell_notes(&mut self, control: usize) -> Result<(), (usize, Error)> {
        loop {
            if self.note.is_empty() {
                self.compose()?;
            }
            let link = &mut self.links[control].as_mut().expect("the control rail has a link").link;
            let posted = link.tell(self.note.bytes()).map_err(|error| (control, error))?;
            if posted == Posted::Yes {
                self.note.truncate(0);
            }
            if posted == Posted::Busy || self.urgency() == Urgency::None {
                return self
                    .joined(control)
                    .link
                    .push()
                    .map(drop)
                    .map_err(|error| (control, error));
            }
        }
    }

    /// Writes as much news as fits one note.
    fn compose(&mut self) -> Result<(), (usize, Error)> {
        let live = self.live();
        let Session { flow, epoch, landed, progressed, .. } = &mut self.session;
        let note = &mut Writer::new(self.note.spare(NOTE_BYTES));
        if let Some(base) = self.recovered.take() {
            Record::Recovered { epoch: *epoch, base }.write(note);
        }
        // Every note starts with an acknowledgement, which the sender needs to pair its credits.
        flow.acknowledge().write(note);
        if self.in_epoch.has_several() {
            for rail in std::mem::take(progressed) {
                Record::Progress { rail, bytes: landed[rail] }.write(note);
            }
        }
        // Two more bytes are kept for the records that end the loop.
        while note.room() >= MAX_CONTROL_RECORD + 2 {
            if let Some(done) = flow.next_done() {
                done.write(note);
            } else if let Some(buffer) = flow.next_to_credit() {
                let (slot, mut targets) =
                    (flow.slot(buffer), [0; MAX_RAILS * Credit::TARGET_BYTES]);
                let mut encoded = Writer::new(&mut targets);
                for rail in live {
                    let joined = self.links[rail].as_mut().expect("a live rail has a link");
                    let target = &mut joined.targets[usize::from(buffer as u8)];
                    if slot.loan.len > 0 && !slot.exposed.contains(rail) {
                        // SAFETY: the flow holds the loan until the slot is withdrawn or the link
                        // is dropped, and its lease is released only after that.
                        let exposed = unsafe {
                            registry::span(
                                &self.life.host.fabric,
                                joined.device,
                                &slot.loan,
                                (0, slot.loan.len as usize),
                            )
                            .and_then(|span| joined.link.expose(buffer as u8, span))
                        };
                        // Losing the link starts an epoch, which repeats this unfinished note.
                        *target = exposed
                            .map_err(|error| (rail, error))
                            .inspect_err(|_| self.control = None)?;
                        slot.exposed.insert(rail);
                    }
                    encoded.put(target.address).put(target.key);
                }
                let (tag, room, landed) = (slot.tag, slot.loan.len, slot.landed);
                Record::Credit(Credit {
                    buffer,
                    tag,
                    room,
                    landed,
                    rails: live,
                    targets: encoded.written(),
                })
                .write(note);
            } else {
                flow.go_quiet().inspect(|quiet| quiet.write(note));
                if std::mem::take(&mut self.bye_due) {
                    Record::Bye.write(note);
                }
                break;
            }
        }
        let len = note.written().len();
        self.note.commit(len);
        Ok(())
    }
}
