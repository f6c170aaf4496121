//! Sends a peer's probes: a bare one on each link at each tick, and the trains of trials.

use super::Sending;
use crate::ids::RailId;
use crate::peer::health::Loss;
use crate::rails::quality::{Counts, Trial};
use crate::wire::record::{Probe, Record};
use std::time::Duration;
use weft_core::Result;
use weft_core::fabric::{Fabric, Link, NOTE_BYTES, Posted};
use weft_core::wire::Writer;

/// It fills an ordinary packet. Links that batch their notes fill longer ones.
const LONGEST_PROBE: usize = 2048;
/// A rail's first trial is as long as a piece, within these bounds.
const TRIAL_BYTES: (usize, usize) = (4 << 10, 128 << 10);
/// A trial that has got no verdict in this time is dropped, since the receiver may be stopped.
const TRIAL_PATIENCE: Duration = Duration::from_secs(2);

impl<F: Fabric> Sending<F> {
    pub(super) fn counts(&self, rail: RailId, now: Duration) -> Counts {
        let (state, protocol) = (&self.rails[rail.index()], &self.protocol);
        let own_retransmits = state.link.as_ref().map_or(0, Link::retransmits);
        Counts {
            now,
            paused: self.judge.pauses.total.saturating_add(protocol.remote_pauses),
            retransmits: own_retransmits.saturating_add(protocol.watches[rail].remote_retransmits),
            job_bytes: state.tally.counters.bytes.saturating_sub(protocol.stripe.queued(rail)),
        }
    }

    /// A link that has probes unanswered is not tried, since its train would only queue behind them.
    pub(super) fn begin_trial(&mut self, rail: RailId, now: Duration) {
        if self.protocol.watches[rail].unanswered() > 0 {
            return;
        }
        let piece = self.protocol.sizes.tuning.piece_bytes.clamp(TRIAL_BYTES.0, TRIAL_BYTES.1);
        let bytes = piece as u64 * self.rail(rail).standing.trial_scale();
        let note_len = (NOTE_BYTES + self.eager_limits.short).min(LONGEST_PROBE);
        self.rail(rail).trial = Some(Trial::new(bytes, note_len, self.counts(rail, now)));
        self.common.keep_fast_poll(now + TRIAL_PATIENCE);
    }

    /// Sends what the trial of `rail` has room for, or has it judged if it is over.
    pub(super) fn advance_trial(&mut self, rail: RailId, now: Duration) {
        let Some(mut trial) = self.rail(rail).trial.take() else { return };
        let watch = &self.protocol.watches[rail];
        trial.handle_echoes(watch.unanswered(), || self.counts(rail, now));
        let sent = if trial.is_over(self.vouched(self.live), self.round_trip(rail)) {
            self.judge_trial(rail, &trial, now);
            // It ends the receiver's fast ticks.
            self.send_probe(rail, 0, false, now).map(drop)
        } else if now > trial.began_at + TRIAL_PATIENCE {
            Ok(())
        } else {
            let sent = self.send_train(rail, &mut trial, now);
            self.rail(rail).trial = Some(trial);
            sent
        };
        self.push_probes(rail, sent);
    }

    pub(super) fn ping(&mut self, rail: RailId, now: Duration) {
        if self.rail(rail).trial.is_none() && self.protocol.watches[rail].unanswered() == 0 {
            let sent = self.send_probe(rail, 0, false, now).map(drop);
            self.push_probes(rail, sent);
        }
    }

    fn send_train(&mut self, rail: RailId, trial: &mut Trial, now: Duration) -> Result<()> {
        while let Some(len) = trial.next_probe()
            && self.send_probe(rail, len, true, now)? == Posted::Yes
        {
            trial.handle_probe_sent();
        }
        Ok(())
    }

    fn send_probe(
        &mut self,
        rail: RailId,
        len: usize,
        is_trial: bool,
        now: Duration,
    ) -> Result<Posted> {
        let Some(link) = &mut self.rails[rail.index()].link else { return Ok(Posted::Busy) };
        let watch = &mut self.protocol.watches[rail];
        let padding = len.saturating_sub(Probe::HEADER) as u16;
        let mut note = [0; LONGEST_PROBE];
        let mut writer = Writer::new(&mut note);
        Record::Probe(Probe { sequence: watch.next_sequence(), is_trial, padding })
            .write(&mut writer);
        let posted = link.tell(writer.written())?;
        if posted == Posted::Yes {
            watch.handle_probe_sent(len == 0, now);
        }
        Ok(posted)
    }

    fn push_probes(&mut self, rail: RailId, sent: Result<()>) {
        let Some(link) = &mut self.rail(rail).link else { return };
        if let Err(error) = sent.and_then(|()| link.push()) {
            self.lose(rail, Loss::Failed(error));
        }
    }
}
