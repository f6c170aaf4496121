//! What the receiving end does with each event of a link.

use crate::connection::flushes::Flushes;
use crate::flow::{Fault, Inbound};
use crate::rails::{MAX_RAILS, RailSet};
use crate::status::RailCounters;
use crate::wire::record::{Eager, Record, Recover, Stamp};
use weft_core::fabric::Event;
use weft_core::{Result, error};

/// What the sender's notes and puts change, apart from the links that they arrive on.
pub struct Session {
    pub flow: Inbound,
    pub flushes: Flushes,
    pub epoch: u64,
    /// The sender awaits no `Done` for any buffer before this one.
    pub settled: u64,
    /// The bytes that have landed through each rail's current link.
    pub landed: [u64; MAX_RAILS],
    /// The rails whose count the sender has not heard.
    pub progressed: RailSet,
    pub counters: [RailCounters; MAX_RAILS],
    // Set by notes, and acted on when the poll is over.
    pub recover: Option<(Recover, usize)>,
    pub ending: Option<Ending>,
}

pub enum Ending {
    Bye,
    Fault(Fault),
}

impl Session {
    pub fn new(flow: Inbound) -> Self {
        Self {
            flow,
            flushes: Flushes::default(),
            epoch: 0,
            settled: 0,
            landed: [0; _],
            progressed: RailSet::EMPTY,
            counters: Default::default(),
            recover: None,
            ending: None,
        }
    }

    /// A note that is one eager message is the commonest event, and is handled in line.
    #[inline(always)]
    pub fn on_event(&mut self, event: Event<'_>, rail: usize, is_control: bool) {
        match event {
            Event::Note(note) if is_control && self.ending.is_none() => match Eager::whole(note) {
                Some(eager) => self.on_eager(&eager, rail),
                None => self.on_any_event(Event::Note(note), rail, is_control),
            },
            event => self.on_any_event(event, rail, is_control),
        }
    }

    #[inline(always)]
    fn on_eager(&mut self, eager: &Eager<'_>, rail: usize) {
        self.counters[rail].bytes += eager.payload.len() as u64;
        if let Err(fault) = self.flow.on_eager(eager) {
            self.ending = Some(Ending::Fault(fault));
        }
    }

    #[inline(never)]
    fn on_any_event(&mut self, event: Event<'_>, rail: usize, is_control: bool) {
        let handled = match event {
            _ if self.ending.is_some() => Ok(()),
            Event::Note(note) => {
                Record::each(note, |record| self.on_record(record, rail, is_control))
            }
            Event::Landed { stamp, len } => {
                self.landed[rail] += len as u64;
                self.counters[rail].bytes += len as u64;
                self.progressed.insert(rail);
                Stamp::decode(stamp).and_then(|stamp| self.flow.on_landed(stamp, len))
            }
            Event::Flushed(op) => {
                self.flushes.on_flushed(op, rail);
                Ok(())
            }
            Event::Sent(_) => Err(error!(Internal, "a link finished a put that it did not hold")),
        };
        if let Err(error) = handled {
            self.ending = Some(Ending::Fault(error.into()));
        }
    }

    #[inline]
    fn on_record(&mut self, record: Record<'_>, rail: usize, is_control: bool) -> Result<()> {
        match record {
            Record::Eager(eager) if is_control && self.ending.is_none() => {
                self.on_eager(&eager, rail)
            }
            Record::Want if is_control => self.flow.on_want(),
            Record::Bye if is_control => _ = self.ending.get_or_insert(Ending::Bye),
            // These come from an earlier epoch, and are repeated in this one.
            Record::Eager(_) | Record::Want | Record::Bye => {}
            Record::Recover(recover) if recover.epoch > self.epoch => {
                self.recover = Some((recover, rail))
            }
            Record::Recover(_) => {}
            Record::Settled { buffer } => self.settled = self.settled.max(buffer),
            Record::Oversize { len, room } => {
                self.ending = Some(Ending::Fault(Fault::Oversize { len, room }))
            }
            _ => return Err(error!(Remote, "the sender sent a record that is out of place")),
        }
        Ok(())
    }
}
