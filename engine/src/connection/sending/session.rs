//! What the sending end does with each event of a link.

use crate::flow::{Fault, Outbound};
use crate::rails::stripe::Stripe;
use crate::status::RailCounters;
use crate::wire::record::{Eager, Generations, Record};
use std::time::Duration;
use weft_core::fabric::{Event, Link, Posted};
use weft_core::{Result, error};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Running,
    /// Nothing is sent, and the receiver's notes are stale, until it confirms the epoch.
    Recovering {
        told: bool,
    },
}

/// A record that is sent once when it becomes due.
#[derive(Clone, Copy, PartialEq)]
pub enum Errand {
    Idle,
    Due,
    Told,
}

/// What the receiver's notes change, apart from the links that they arrive on.
pub struct Session {
    pub flow: Outbound,
    pub stripe: Stripe,
    pub epoch: u64,
    pub phase: Phase,
    pub want: Errand,
    pub bye: Errand,
    /// Sends may have been acknowledged since the last `Settled`.
    pub has_new_dones: bool,
    /// The eager messages before this one are on the peer's host, though the flow has not heard so.
    pub arrived_before: u64,
    /// Set by a note, and acted on when the poll is over.
    pub news: Option<News>,
}

pub enum News {
    Recovered,
    Lost(Generations),
    Bye,
    Fault(Fault),
}

impl Session {
    pub fn new(flow: Outbound) -> Self {
        Self {
            flow,
            stripe: Stripe::default(),
            epoch: 0,
            phase: Phase::Recovering { told: false },
            want: Errand::Idle,
            bye: Errand::Idle,
            has_new_dones: false,
            arrived_before: 0,
            news: None,
        }
    }

    pub fn want_credits(&mut self) {
        if self.want == Errand::Idle {
            self.want = Errand::Due;
        }
    }

    #[inline(always)]
    pub fn has_only_eager_work(&self) -> bool {
        self.want != Errand::Due && self.bye != Errand::Due && !self.flow.has_pieces()
    }

    #[inline(always)]
    pub fn tell_eager(
        &mut self,
        link: &mut impl Link,
        counters: &mut RailCounters,
    ) -> Result<Posted> {
        while let Some(record) = self.flow.untold() {
            if link.tell(record)? == Posted::Busy {
                return Ok(Posted::Busy);
            }
            counters.bytes += (record.len() - Eager::HEADER) as u64;
            self.flow.mark_told(record.len());
        }
        Ok(Posted::Yes)
    }

    #[inline]
    pub fn on_event(
        &mut self,
        event: Event<'_>,
        rail: usize,
        is_control: bool,
        now: impl Fn() -> Duration,
    ) {
        let handled = match event {
            Event::Note(note) => {
                Record::each(note, |record| self.on_record(record, is_control, &now))
            }
            Event::Sent(op) => self.flow.on_sent(op, rail),
            Event::Landed { .. } | Event::Flushed(_) => {
                Err(error!(Remote, "data came the wrong way"))
            }
        };
        if let Err(error) = handled {
            self.announce(News::Fault(error.into()));
        }
    }

    /// Keeps the news that matters most. A report of lost links is repeated, so it can be dropped.
    fn announce(&mut self, news: News) {
        if !matches!(self.news, Some(News::Bye | News::Fault(_))) {
            self.news = Some(news);
        }
    }

    #[inline]
    fn on_record(
        &mut self,
        record: Record<'_>,
        is_control: bool,
        now: impl Fn() -> Duration,
    ) -> Result<()> {
        match record {
            Record::Lost(generations) => self.announce(News::Lost(generations)),
            Record::Oversize { len, room } => {
                self.announce(News::Fault(Fault::Oversize { len, room }))
            }
            Record::Recovered { epoch, base } if is_control && epoch == self.epoch => {
                self.flow.on_recovered(base);
                self.stripe.on_recovered();
                self.has_new_dones = true;
                // The receiver starts each epoch by crediting everything.
                (self.phase, self.want) = (Phase::Running, Errand::Told);
                if self.bye == Errand::Told {
                    self.bye = Errand::Due;
                }
                self.announce(News::Recovered);
            }
            // A receiver that closes drops every link, and its last note can lose that race.
            Record::Ack { seen, .. } if !is_control || self.phase != Phase::Running => {
                self.arrived_before = self.arrived_before.max(seen);
            }
            _ if !is_control || self.phase != Phase::Running => {}
            Record::Ack { seen, released } => self.flow.on_ack(seen, released)?,
            Record::Credit(credit) => self.flow.on_credit(&credit)?,
            Record::Done { buffer } => {
                self.flow.on_done(buffer);
                self.has_new_dones = true;
            }
            Record::Progress { rail, bytes } => self.stripe.on_progress(rail, bytes, now()),
            Record::Quiet => self.want = Errand::Idle,
            Record::Bye => self.announce(News::Bye),
            Record::Eager(_)
            | Record::Want
            | Record::Recover(_)
            | Record::Recovered { .. }
            | Record::Settled { .. } => {
                return Err(error!(Remote, "the receiver sent a record that is out of place"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use weft_core::wire::Writer;

    #[test]
    fn an_acknowledgement_during_a_recovery_still_shows_what_arrived() {
        let mut session = Session::new(Outbound::new(1024, 0));
        for (seen, is_control, arrived) in [(2, true, 2), (5, false, 5), (3, true, 5)] {
            let mut note = [0; 64];
            let mut writer = Writer::new(&mut note);
            Record::Ack { seen, released: 0 }.write(&mut writer);
            session.on_event(Event::Note(writer.written()), 0, is_control, Duration::default);
            assert_eq!(session.arrived_before, arrived);
            assert!(session.news.is_none() && session.flow.unacknowledged().start == 0);
        }
    }
}
