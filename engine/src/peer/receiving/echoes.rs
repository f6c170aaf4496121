//! Answers the probes by which the sender [judges its rails](crate::rails::quality).

use super::Receiving;
use crate::ids::{PerRail, RailId, RailSet};
use crate::peer::common::tell_records;
use crate::peer::health::Loss;
use crate::rails::quality::PauseMeter;
use crate::wire::record::{Echo, Probe, Record};
use std::time::Duration;
use weft_core::fabric::{Fabric, Link, Posted};

/// A trial whose end is never announced is given fast ticks for this long after its last probe.
const TRIAL_PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct Echoes {
    /// The number of each link's newest probe, and the rails on which it has no echo yet.
    newest: PerRail<u64>,
    due: RailSet,
    /// The rails whose newest probe was part of a trial.
    pub on_trial: RailSet,
    last_trial_probe: Duration,
    pauses: PauseMeter,
}

impl Echoes {
    pub fn handle_probe(&mut self, probe: &Probe, rail: RailId) {
        self.newest[rail] = probe.sequence;
        self.due.insert(rail);
        if probe.is_trial { self.on_trial.insert(rail) } else { self.on_trial.remove(rail) }
    }

    pub fn handle_link_lost(&mut self, rail: RailId) {
        self.due.remove(rail);
        self.on_trial.remove(rail);
    }

    pub fn is_at_rest(&self) -> bool {
        self.due.is_empty() && self.on_trial.is_empty()
    }
}

impl<F: Fabric> Receiving<F> {
    /// It follows a poll of every rail, so an echo on one tells that the others were read too.
    pub(super) fn send_echoes(&mut self, now: Duration) {
        let echoes = &mut self.protocol.echoes;
        echoes.pauses.handle_tick(now);
        if !echoes.due.and(echoes.on_trial).is_empty() {
            echoes.last_trial_probe = now;
            self.common.keep_fast_poll(now + TRIAL_PATIENCE);
        } else if now > echoes.last_trial_probe + TRIAL_PATIENCE {
            echoes.on_trial = RailSet::EMPTY;
        }
        let paused_micros = echoes.pauses.total.as_micros() as u64;
        for rail in echoes.due {
            let Some(joined) = &mut self.links[rail] else { continue };
            let echo = Echo {
                sequence: self.protocol.echoes.newest[rail],
                retransmits: joined.link.retransmits().try_into().unwrap_or(u32::MAX),
                paused_micros,
            };
            let told = tell_records(&mut joined.link, [Record::Echo(echo)]);
            match told.and_then(|posted| joined.link.push().map(|_| posted)) {
                Ok(Posted::Yes) => self.protocol.echoes.due.remove(rail),
                Ok(Posted::Busy) => {}
                Err(error) => self.lose(rail, Loss::Failed(error)),
            }
        }
    }
}
