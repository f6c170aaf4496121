//! Hands the sending end's notes and pieces to its links.

use super::{Errand, Phase, Rail, Sending, Session};
use crate::connection::tell_record;
use crate::rails::RailSet;
use crate::registry;
use crate::wire::record::{Generations, Record, Recover};
use weft_core::fabric::{Fabric, Link, Posted, Put};
use weft_core::{Error, Result};

impl<F: Fabric> Sending<F> {
    #[inline]
    pub(super) fn transmit(&mut self) {
        if let Err((rail, error)) = self.try_transmit() {
            self.lose(rail, error);
            self.push_survivors();
        }
    }

    /// Starts what the other links took before one failed. No later batch need include them.
    #[cold]
    fn push_survivors(&mut self) {
        for rail in self.live {
            if let Some(Err(error)) = self.rails[rail].link.as_mut().map(Link::push) {
                self.lose(rail, error);
            }
        }
    }

    #[inline]
    fn try_transmit(&mut self) -> Result<(), (usize, Error)> {
        let Some(control) = self.control() else { return Ok(()) };
        self.tell_notes(control).map_err(|error| (control, error))?;
        let mut used = RailSet::only(control);
        if self.session.phase == Phase::Running {
            self.put_pieces(&mut used)?;
        }
        for rail in used {
            let link = self.rails[rail].link.as_mut().expect("a live rail has a link");
            let pushed = link.push().map_err(|error| (rail, error))?;
            if pushed && rail == control && self.session.phase == Phase::Running {
                self.session.flow.mark_dispatched();
            }
        }
        Ok(())
    }

    #[inline]
    fn tell_notes(&mut self, control: usize) -> Result<()> {
        if self.session.phase != Phase::Running {
            return self.tell_recover(control);
        }
        let Rail { link, counters, .. } = &mut self.rails[control];
        let (link, session) = (link.as_mut().expect("a live rail has a link"), &mut self.session);
        if session.tell_eager(link, counters)? == Posted::Busy {
            return Ok(());
        }
        if session.want == Errand::Due && tell_record(link, Record::Want)? == Posted::Yes {
            session.want = Errand::Told;
        }
        if session.bye == Errand::Due && tell_record(link, Record::Bye)? == Posted::Yes {
            session.bye = Errand::Told;
        }
        Ok(())
    }

    #[cold]
    fn tell_recover(&mut self, control: usize) -> Result<()> {
        if self.session.phase == (Phase::Recovering { told: false }) {
            let mut generations = Generations::default();
            for (generation, rail) in generations.0.iter_mut().zip(&self.rails) {
                *generation = rail.dialer.generation;
            }
            let recover = Recover { epoch: self.session.epoch, live: self.live, generations };
            let link = self.rails[control].link.as_mut().expect("a live rail has a link");
            let told = tell_record(link, Record::Recover(recover))? == Posted::Yes;
            self.session.phase = Phase::Recovering { told };
        }
        Ok(())
    }

    #[inline]
    fn put_pieces(&mut self, used: &mut RailSet) -> Result<(), (usize, Error)> {
        let Session { flow, stripe, .. } = &mut self.session;
        let host = &self.life.host;
        while let Some(piece) = flow.next_piece() {
            let rails = piece.rails.and(self.carrying);
            let now = self.carrying.has_several().then(|| host.now());
            let chosen = now.map_or(rails.first(), |now| stripe.choose(rails, piece.len, now));
            let Some(rail) = chosen else { break };
            let Rail { link, dialer, counters, .. } = &mut self.rails[rail];
            let link = link.as_mut().expect("a live rail has a link");
            let (op, offset, stamp) = (piece.op, piece.offset, piece.stamp.encode());
            // SAFETY: the flow holds the loan until the link reports it sent or is dropped, and
            // its lease is released only after that.
            let posted = unsafe {
                registry::span(&host.fabric, dialer.route.device, &piece.loan, (offset, piece.len))
                    .and_then(|source| {
                        link.put(Put {
                            op,
                            source,
                            target: flow.target(&piece, rail),
                            offset,
                            stamp,
                        })
                    })
            };
            used.insert(rail);
            if posted.map_err(|error| (rail, error))? == Posted::Busy {
                break;
            }
            flow.mark_posted(&piece, rail);
            stripe.on_posted(rail, piece.len, now);
            counters.bytes += piece.len as u64;
        }
        Ok(())
    }
}
