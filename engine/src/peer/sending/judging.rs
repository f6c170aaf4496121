//! Compares a peer's rails, and admits or demotes each by its [quality](crate::rails::quality).

use super::carriers::Tier;
use super::events::Phase;
use super::{Rail, Sending};
use crate::ids::{PerRail, RailId, RailSet};
use crate::rails::quality::{
    Bar, Deliveries, HEAVY_LOSS, Measurement, PACKET_BYTES, PauseMeter, Rivals, SLOW_RATIO,
    Setback, Standing, Symptom, Totals, Trial, Witness,
};
use std::time::Duration;
use weft_core::fabric::{Fabric, Link};
use weft_core::info;

/// A receiver that polls has answered a probe that is this old, give or take two round trips.
const ANSWER_TIME: Duration = Duration::from_millis(450);
/// A rail's round trip may exceed another's by this much.
const EXTRA_DELAY: Duration = Duration::from_millis(20);
/// Half of what an NCCL channel has in flight. Messages complete in order, so a far rail holds the
/// job up if a near one moves more than this in its round trip.
const FAR_RAIL_BYTES: f64 = (2 << 20) as f64;
/// A rail that is marked slow must pass the bar by this factor, or one near it would come and go.
const RECOVERY_MARGIN: f64 = 1.5;
/// A rail is lossy if it loses this many times the share that another does. To return, it may lose
/// half as much.
const LOSS_RATIO: f64 = 8.0;
/// A trial may always lose this share.
pub const TRIAL_LOSS: f64 = 0.003;
/// A rail is clearly better than another if it has this many times its rate.
pub const CLEARLY_FASTER: f64 = 4.0;
/// A rail with this many times the best rate gains the job more than a relapse would cost it.
const NEEDED_RATIO: f64 = 8.0;
/// A rail that seems slow after it has carried this much was probably held up by a host.
const PROOF_BYTES: u64 = 2 << 20;

/// What a peer remembers between two comparisons of its rails.
#[derive(Default)]
pub struct Judge {
    pub pauses: PauseMeter,
    /// Since when the receiver has been answering on some rail.
    answering_since: Duration,
    /// At the last comparison: a sum that changes when any eager message is acknowledged, and the
    /// bytes that the control link had taken outside pieces.
    acknowledged: u64,
    eager_bytes: u64,
    messages: u64,
    compared_at: Duration,
    /// The last comparison at which no eager message had been waiting for its acknowledgement.
    eager_progressed_at: Duration,
    /// The rate of eager messages since the comparison before.
    pub eager_rate: f64,
}

impl<F: Fabric> Sending<F> {
    /// A peer with one rail has no choice, and so does none of this.
    pub(super) fn judge_rails(&mut self, now: Duration, is_periodic: bool) {
        if self.rails.len() < 2 || self.common.has_ended {
            return;
        }
        self.judge.pauses.handle_tick(now);
        let compares = is_periodic && self.is_watching();
        if compares {
            self.sample_links(now);
        }
        // Any step may lose a link, or end the peer.
        for rail in self.live {
            if compares && self.live.contains(rail) {
                self.check_delivery(rail, now);
            }
            if self.live.contains(rail) && self.wants_trial(rail, now) {
                self.begin_trial(rail, now);
            }
            self.advance_trial(rail, now);
            if compares && self.live.contains(rail) {
                self.ping(rail, now);
            }
        }
        if is_periodic {
            self.review_carriers(now);
            self.review_symptoms(now);
        }
    }

    pub(super) fn has_open_flows(&self) -> bool {
        let summary = self.protocol.flows.summary();
        summary.live > summary.closing
    }

    fn has_traffic(&self) -> bool {
        self.protocol.flows.active().any(|(_, entry)| entry.flow.messages.has_tables())
    }

    /// An idle peer sends no probes, and one link alone has nothing to be compared with.
    fn is_watching(&self) -> bool {
        let is_trying = self.rails.iter().any(|rail| rail.trial.is_some());
        let has_choice = self.live.has_several() || self.unlinked_spares().next().is_some();
        has_choice && (self.has_traffic() || is_trying)
    }

    /// Whether no rail is waiting for a trial or a verdict.
    pub(super) fn has_judged_rails(&self) -> bool {
        let is_judged = |rail: RailId| {
            let state = &self.rails[rail.index()];
            let is_due = state.standing.awaits_verdict() && self.has_open_flows();
            state.trial.is_none() && !is_due && !state.standing.is_recovering()
        };
        self.rails.len() < 2 || self.live.into_iter().all(is_judged)
    }

    pub(super) fn admitted(&self) -> RailSet {
        self.live.filter(|rail| self.rails[rail.index()].standing.is_admitted()).collect()
    }

    /// The admitted rails that could take the place of `rail`. A fallback is no measure of the
    /// fabric that it stands in for.
    fn rivals(&self, rail: RailId) -> RailSet {
        let is_fallback = |rail: RailId| self.tier(rail) == Tier::Fallback;
        let is_rival = |&other: &RailId| other != rail && is_fallback(other) <= is_fallback(rail);
        self.admitted().filter(is_rival).collect()
    }

    fn unlinked_spares(&self) -> impl Iterator<Item = RailId> {
        let rails = RailSet::ALL.zip(&self.rails).filter(|(_, rail)| rail.link.is_none());
        rails.filter(|(_, rail)| rail.tier() == Tier::Spare).map(|(id, _)| id)
    }

    /// The latest time at which the receiver is known, through `rails`, to have been polling.
    pub(super) fn vouched(&self, rails: RailSet) -> Duration {
        rails.map(|rail| self.protocol.watches[rail].vouched).max().unwrap_or_default()
    }

    /// Whether a recent probe has been answered on one of `rails`.
    fn is_answering(&self, rails: RailSet, now: Duration) -> bool {
        let round_trip = rails.map(|rail| self.protocol.watches[rail].round_trip()).max();
        now <= self.vouched(rails) + ANSWER_TIME + 2 * round_trip.unwrap_or_default()
    }

    /// In bytes a second, by the job's pieces or else by the last trial.
    fn rate(&self, rail: RailId) -> Option<f64> {
        let tried = self.rails[rail.index()].last_trial.map(|trial| trial.rate);
        self.protocol.stripe.proven_rate(rail).or(tried)
    }

    /// The same, without a trial that was too fast to time.
    pub(super) fn timed_rate(&self, rail: RailId) -> Option<f64> {
        let tried = self.rails[rail.index()].last_trial.filter(|trial| trial.is_timed);
        self.protocol.stripe.proven_rate(rail).or(tried.map(|trial| trial.rate))
    }

    /// What it is sure to reach.
    pub(super) fn least_rate(&self, rail: RailId) -> f64 {
        let tried = self.rails[rail.index()].last_trial.map_or(0.0, |trial| trial.least_rate);
        self.protocol.stripe.proven_rate(rail).unwrap_or(tried)
    }

    fn best_rate(&self, rails: RailSet) -> f64 {
        rails.filter_map(|rail| self.rate(rail)).fold(0.0, f64::max)
    }

    /// The same in bytes on the wire, which a trial measures, since probes are not compressed.
    fn best_wire_rate(&self, rails: RailSet) -> f64 {
        let on_wire = |rail| match self.protocol.stripe.proven_rate(rail) {
            Some(rate) => Some(rate / self.compression_ratio(rail)),
            None => self.rate(rail),
        };
        rails.filter_map(on_wire).fold(0.0, f64::max)
    }

    fn compression_ratio(&self, rail: RailId) -> f64 {
        self.protocol.watches[rail].compression.ratio()
    }

    /// The job's data would shrink as much on any rail, though a new link takes time to begin.
    fn best_compression_ratio(&self) -> f64 {
        self.live.map(|rail| self.compression_ratio(rail)).fold(1.0, f64::max)
    }

    /// What one of `rails` is sure to reach.
    fn surest_rate(&self, rails: RailSet) -> f64 {
        let rate = |rail| self.rate_at_first_pieces(rail).unwrap_or(self.least_rate(rail));
        rails.map(rate).fold(0.0, f64::max)
    }

    /// A trial may have had the path to itself, where the job's first pieces share it with those of
    /// many peers. Until they have shown a rate, they are taken to need a second.
    fn rate_at_first_pieces(&self, rail: RailId) -> Option<f64> {
        let (stripe, queued) = (&self.protocol.stripe, self.protocol.stripe.queued(rail));
        (queued > 0 && stripe.proven_rate(rail).is_none()).then_some(queued as f64)
    }

    pub(super) fn advertised_rate(&self, rail: RailId) -> f64 {
        let device = self.rails[rail.index()].dialer.route.device;
        f64::from(self.common.host.fabric.devices()[device].speed_mbps) * 1e6 / 8.0
    }

    fn sample_links(&mut self, now: Duration) {
        if !self.is_answering(self.live, now) {
            self.judge.answering_since = now;
        }
        let flows = self.protocol.flows.active();
        let acknowledged = flows
            .map(|(_, entry)| entry.flow.messages.unacknowledged().start)
            .fold(0, u64::wrapping_add);
        let has_acknowledgements =
            std::mem::replace(&mut self.judge.acknowledged, acknowledged) != acknowledged;
        let mut flows = self.protocol.flows.active().map(|(_, entry)| &entry.flow.messages);
        if has_acknowledgements || flows.all(|messages| messages.unacknowledged().is_empty()) {
            self.judge.eager_progressed_at = now;
        }
        drop(flows);
        let messages = self.protocol.flows.summary().counters.messages;
        let messages = messages - std::mem::replace(&mut self.judge.messages, messages);
        let mut on_wire = PerRail::<Option<u64>>::default();
        for rail in self.live {
            let Rail { link: Some(link), tally, .. } = &self.rails[rail.index()] else { continue };
            on_wire[rail] = link.acknowledged_bytes();
            let Some(acknowledged) = on_wire[rail] else { continue };
            let totals =
                Totals { given: tally.counters.bytes, acknowledged, counts: link.wire_counts() };
            self.protocol.watches[rail].compression.sample(totals);
        }
        let ratio = self.best_compression_ratio();
        for rail in self.live {
            let is_control = Some(rail) == self.control;
            let (counts, (posted, landed)) =
                (self.counts(rail, now), self.protocol.stripe.bytes(rail));
            let others = self.sound_others(rail);
            let idle = others.filter(|&it| self.protocol.stripe.queued(it) == 0).collect();
            let rivals =
                Rivals { rate: self.surest_rate(others), idle_rate: self.surest_rate(idle) };
            let Rail { standing, tally, .. } = &self.rails[rail.index()];
            let watch = &mut self.protocol.watches[rail];
            let acknowledged =
                on_wire[rail].map(|it| watch.compression.total_as_payload(it, ratio));
            let deliveries = Deliveries { posted, landed, acknowledged };
            watch.sample(deliveries, rivals, standing.is_admitted(), now);
            if self.protocol.phase != Phase::Running {
                watch.forget_backlog(standing.is_admitted());
            }
            if is_control && has_acknowledgements {
                watch.handle_acknowledged(now);
            }
            let packets = watch.compression.total_on_wire(tally.counters.bytes) / PACKET_BYTES;
            watch.loss.sample(packets, counts.retransmits, if is_control { messages } else { 0 });
        }
        let all_bytes: u64 = self.rails.iter().map(|rail| rail.tally.counters.bytes).sum();
        let eager_bytes = all_bytes.saturating_sub(self.protocol.stripe.total_bytes());
        let judge = &mut self.judge;
        let bytes =
            eager_bytes.saturating_sub(std::mem::replace(&mut judge.eager_bytes, eager_bytes));
        let time = now.saturating_sub(std::mem::replace(&mut judge.compared_at, now));
        judge.eager_rate = bytes as f64 / time.as_secs_f64().max(f64::MIN_POSITIVE);
    }

    /// For how long eager messages have gone unacknowledged, as far as was watched.
    pub(super) fn eager_stall(&self) -> Duration {
        self.judge.compared_at.saturating_sub(self.judge.eager_progressed_at)
    }

    /// The rails on which the work of `rail` would be better off than stuck.
    fn sound_others(&self, rail: RailId) -> RailSet {
        let others = |is_fit: fn(&Standing) -> bool| -> RailSet {
            self.live.filter(|&it| it != rail && is_fit(&self.rails[it.index()].standing)).collect()
        };
        let sound = others(Standing::is_sound);
        if sound.is_empty() { others(Standing::is_only_suspected_of_loss) } else { sound }
    }

    /// The sound rail that vouches best for the receiver, other than `rail`.
    fn witness(&self, rail: RailId) -> Option<Witness> {
        let sound = self.sound_others(rail);
        let other = sound.max_by_key(|&other| self.protocol.watches[other].vouched)?;
        // Landings are reported on the control link, so they are known only as far as it has answered.
        let control = self.control.filter(|&control| control != rail).unwrap_or(other);
        let until = self.vouched(sound).min(self.protocol.watches[control].vouched);
        let rates = sound.filter_map(|it| self.rate_at_first_pieces(it).or(self.rate(it)));
        let rate = rates.reduce(f64::max).filter(|&rate| rate > 0.0);
        let rate = rate.unwrap_or(self.advertised_rate(other));
        Some(Witness { since: self.judge.answering_since, until, rate })
    }

    fn check_delivery(&mut self, rail: RailId, now: Duration) {
        let is_admitted = self.rail(rail).standing.is_admitted();
        if let Some(witness) = self.witness(rail)
            && let Some(symptom) = self.protocol.watches[rail].stall(&witness, is_admitted)
        {
            self.demote(rail, Setback::Counted(symptom), now);
            if self.protocol.stripe.queued(rail) > 0 {
                let is_silent = symptom == Symptom::Down;
                let has_stopped =
                    is_silent || !self.protocol.watches[rail].is_useful_beside(witness.rate);
                self.fence_stuck(rail, is_silent);
                if has_stopped {
                    self.rail(rail).standing.handle_stopped();
                }
            }
        } else if is_admitted && self.is_lossy(rail) {
            self.demote(rail, Setback::Counted(Symptom::Lossy), now);
        } else if is_admitted && self.is_slow(rail) {
            let has_proof = self.protocol.stripe.bytes_since_admission(rail) >= PROOF_BYTES;
            let setback =
                if has_proof { Setback::Excused } else { Setback::Counted(Symptom::Slow) };
            self.demote(rail, setback, now);
        }
    }

    fn is_slow(&self, rail: RailId) -> bool {
        let (stripe, best) = (&self.protocol.stripe, self.surest_rate(self.rivals(rail)));
        // Pieces on several streams land in a bunch, and until then the rate seems far too low.
        let is_about_to_land =
            stripe.queued(rail) > 0 && self.protocol.watches[rail].is_useful_beside(best);
        let gain = self.best_compression_ratio() / self.compression_ratio(rail);
        stripe.proven_rate(rail).is_some_and(|rate| rate * gain * SLOW_RATIO < best)
            && !is_about_to_land
    }

    /// Mild loss may be congestion, which a much slower rail would only make worse.
    fn could_replace(&self, other: RailId, rail: RailId) -> bool {
        match (self.protocol.stripe.proven_rate(rail), self.timed_rate(other)) {
            (Some(own), Some(theirs)) => 2.0 * theirs >= own,
            _ => self.is_advertised_alike(other, rail),
        }
    }

    /// Whether the NIC of `other` claims at least half the speed of that of `rail`.
    fn is_advertised_alike(&self, other: RailId, rail: RailId) -> bool {
        2.0 * self.advertised_rate(other) >= self.advertised_rate(rail)
    }

    /// Whether `rail` keeps losing packets, and `other` has lost far fewer, if only for want of traffic.
    pub(super) fn seems_cleaner(&self, other: RailId, rail: RailId) -> bool {
        let [own, theirs] = [rail, other].map(|rail| &self.protocol.watches[rail].loss);
        own.is_persistent()
            // A rail that delivers next to nothing loses few packets too.
            && self.is_answering(RailSet::from_iter([other]), self.judge.compared_at)
            && theirs.usual_share() * LOSS_RATIO <= own.share()
            && (own.share() >= HEAVY_LOSS || self.could_replace(other, rail))
    }

    fn is_lossy(&self, rail: RailId) -> bool {
        let loss = |rail| &self.protocol.watches[rail].loss;
        let (share, mut rivals) = (loss(rail).share(), self.rivals(rail));
        let is_better =
            |other| self.seems_cleaner(other, rail) && loss(other).would_have_shown(share);
        let needs_spare =
            rivals.is_empty() && share >= HEAVY_LOSS && self.unlinked_spares().next().is_some();
        loss(rail).is_persistent() && (needs_spare || rivals.any(is_better))
    }

    fn wants_trial(&self, rail: RailId, now: Duration) -> bool {
        let state = &self.rails[rail.index()];
        if state.trial.is_some() || !state.standing.is_trial_due(now) || !self.has_open_flows() {
            return false;
        }
        if !state.standing.is_admitted() {
            let is_drained = self.protocol.stripe.queued(rail) == 0 || self.carrying.contains(rail);
            return is_drained && (state.standing.awaits_verdict() || self.has_traffic());
        }
        if self.rate(rail).is_none() {
            // It was admitted unseen, for want of another.
            return self.live.has_several();
        }
        // Small messages measure nothing. If few get through, the job or the rail may be the cause.
        Some(rail) == self.control
            && self.judge.eager_rate > 0.0
            && self.judge.eager_rate * CLEARLY_FASTER < self.best_rate(self.rivals(rail))
            && self.has_traffic()
            && !self.protocol.stripe.is_in_use(rail, now)
    }

    fn bar(&self, rail: RailId) -> Bar {
        let rivals = self.rivals(rail);
        let comparable = rivals.filter(|&it| self.is_advertised_alike(it, rail));
        let loss = |rail: RailId| {
            let tried = self.rails[rail.index()].last_trial.map_or(0.0, |trial| trial.loss);
            let meter = &self.protocol.watches[rail].loss;
            if meter.would_have_shown(TRIAL_LOSS) {
                meter.usual_share()
            } else {
                meter.usual_share().max(tried)
            }
        };
        let least_loss = comparable.map(loss).reduce(f64::min);
        let is_marked = self.rails[rail.index()].standing.symptom == Some(Symptom::Slow);
        Bar {
            best_rate: self.best_wire_rate(rivals) * if is_marked { RECOVERY_MARGIN } else { 1.0 },
            tolerated_loss: least_loss
                .map_or(HEAVY_LOSS / 2.0, |loss| (loss * LOSS_RATIO / 2.0).max(TRIAL_LOSS)),
        }
    }

    /// What a trial allows for. Much more than another rail's is a delay of this one's own.
    pub(super) fn round_trip(&self, rail: RailId) -> Duration {
        let of = |rail| self.protocol.watches[rail].round_trip();
        let others = self.rivals(rail).map(of).filter(|it| !it.is_zero());
        others.map(|other| other + EXTRA_DELAY).fold(of(rail), Duration::min)
    }

    /// That of the path alone, without the polls, queues and repeats that a probe may wait for.
    pub(super) fn least_round_trip(&self, rail: RailId) -> Option<Duration> {
        self.rails[rail.index()].link.as_ref().and_then(Link::least_round_trip)
    }

    fn measure(&self, rail: RailId, trial: &Trial, now: Duration) -> Option<Measurement> {
        let mut measured = trial.measure(self.counts(rail, now), self.round_trip(rail))?;
        let rivals_rate = self.rivals(rail).map(|it| self.least_rate(it)).fold(0.0, f64::max);
        if let Some(round_trip) = self.least_round_trip(rail)
            && round_trip.as_secs_f64() * rivals_rate < FAR_RAIL_BYTES
            && !self.rails[rail.index()].standing.was_lately_slow(now)
        {
            measured.allow_for_distance(round_trip);
        }
        Some(measured)
    }

    pub(super) fn judge_trial(&mut self, rail: RailId, trial: &Trial, now: Duration) {
        let Some(measured) = self.measure(rail, trial, now) else { return };
        let (bar, has_rivals) = (self.bar(rail), !self.rivals(rail).is_empty());
        self.rail(rail).last_trial = Some(measured);
        let was_admitted = self.rail(rail).standing.is_admitted();
        if let Some(symptom) = measured.symptom(bar) {
            // A rail that carries has its losses judged over more packets than a trial has.
            let is_late = measured.symptom(Bar { tolerated_loss: 1.0, ..bar }).is_some();
            if is_late || !was_admitted {
                if self.rail(rail).standing.symptom.is_none() {
                    info!("{} has failed a trial: {measured}", self.describe_rail(rail));
                }
                self.demote(rail, Setback::Excused, now);
                if symptom == Symptom::Lossy && measured.has_met_queue {
                    return self.rail(rail).standing.handle_trial_spoiled(now);
                }
                return self.fail_trial(rail, symptom, now);
            }
        }
        let is_needed = measured.least_rate > NEEDED_RATIO * bar.best_rate;
        let is_needed = if has_rivals { is_needed } else { self.admitted().is_empty() };
        self.rail(rail).standing.handle_trial_passed(is_needed, now);
        if !was_admitted && self.rail(rail).standing.is_admitted() {
            self.protocol.watches[rail].loss = self.protocol.watches[rail].loss.afresh();
            self.protocol.stripe.handle_admitted(rail, measured.is_timed.then_some(measured.rate));
            self.update_carriers();
        }
    }

    /// The link of `rail` has failed. If it was on trial, that is the trial's result. Corruption
    /// always counts, since neither a host's pause nor congestion explains it.
    pub(super) fn judge_lost_link(&mut self, rail: RailId, was_stalled: bool, now: Duration) {
        if self.rails.len() < 2 {
            return;
        }
        let has_corrupted = self.rail(rail).has_corrupted;
        let setback = if was_stalled || has_corrupted {
            Setback::Counted(Symptom::Down)
        } else {
            Setback::Excused
        };
        let was_admitted = self.rail(rail).standing.is_admitted();
        if let Some(symptom) = self.rail(rail).standing.demote(setback, now) {
            self.report_symptom(rail, symptom);
        }
        if has_corrupted && !was_admitted {
            return self.fail_trial(rail, Symptom::Down, now);
        }
        let Some(trial) = self.rail(rail).trial.take().filter(|_| !was_admitted) else { return };
        if let Some(symptom) =
            self.measure(rail, &trial, now).and_then(|it| it.symptom(self.bar(rail)))
        {
            self.fail_trial(rail, symptom, now);
        }
    }

    fn fail_trial(&mut self, rail: RailId, symptom: Symptom, now: Duration) {
        if let Some(symptom) = self.rail(rail).standing.handle_trial_failed(symptom, now) {
            self.report_symptom(rail, symptom);
        }
    }

    fn demote(&mut self, rail: RailId, setback: Setback, now: Duration) {
        let reported = self.rail(rail).standing.demote(setback, now);
        self.update_carriers();
        if let Some(symptom) = reported {
            self.report_symptom(rail, symptom);
        }
    }
}
