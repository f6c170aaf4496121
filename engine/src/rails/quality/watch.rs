//! What the sender sees of one link: the echoes of its probes, and how its pieces land.
//!
//! A receiver that is stopped or starved makes every link look stuck. So time counts against a link
//! only while a [`Witness`] shows that the receiver was polling.

use super::compression::CompressionMeter;
use super::loss::LossMeter;
use super::{SLOW_RATIO, Symptom, TIMEABLE_RATE};
use crate::wire::record::Echo;
use std::time::Duration;

/// Longer than one retransmission timeout of TCP.
const STUCK: Duration = Duration::from_millis(300);
/// Longer than two in a row. No link is given more than half a second of work.
const CRAWLING: Duration = Duration::from_millis(800);
/// A link that has more work than it can finish in a second must have this share of another's rate.
/// Where many peers share the rails, TCP gives some of them a quarter of what others get.
const OVERLOADED_SHARE: f64 = 1.0 / 8.0;
/// It must have this share once the other has run out of work. That one's rate is from when it had
/// to share its path, and it could begin on this link's pieces at once.
const LAST_SHARE: f64 = 1.0 / 3.0;
/// It must then keep `OVERLOADED_SHARE` until it could finish in this time. A link falls behind ever
/// more slowly as its work nears the limit, so with a second it could take nearly three and not be
/// stuck. Asking `LAST_SHARE` for as long would drop links that only share their path with other flows.
const LAST_SECONDS: f64 = 0.25;
/// A rail that gets no more work is left to finish what it has at this share.
const DEMOTED_SHARE: f64 = 1.0 / 2.0;

/// Another rail, sound and answering.
#[derive(Clone, Copy)]
pub struct Witness {
    /// The receiver has been polling between these times.
    pub since: Duration,
    pub until: Duration,
    /// In bytes a second.
    pub rate: f64,
}

impl Witness {
    fn time_since(&self, start: Duration) -> Duration {
        self.until.saturating_sub(start.max(self.since))
    }

    fn time_to_move(&self, bytes: u64) -> f64 {
        bytes as f64 / self.rate
    }
}

/// The other sound rails.
#[derive(Clone, Copy)]
pub struct Rivals {
    /// What the best of them is sure to reach.
    pub rate: f64,
    /// The same of those that have run out of work, or 0.
    pub idle_rate: f64,
}

/// A link's counts of bytes.
#[derive(Clone, Copy, Default)]
pub struct Deliveries {
    /// Of pieces.
    pub posted: u64,
    pub landed: u64,
    /// Of everything, if the link [knows](weft_core::fabric::Link::acknowledged_bytes), scaled to
    /// the pieces that as many bytes could carry.
    pub acknowledged: Option<u64>,
}

impl Deliveries {
    fn remaining(&self) -> u64 {
        self.posted.saturating_sub(self.landed)
    }

    fn moved_since(&self, earlier: &Self) -> u64 {
        let acknowledged = self.acknowledged.zip(earlier.acknowledged);
        match acknowledged.map_or(0, |(now, then)| now.saturating_sub(then)) {
            // The receiver may still be reading what its host has taken.
            0 => self.landed.saturating_sub(earlier.landed),
            bytes => bytes,
        }
    }

    /// The least rate at which the pieces that remain are better left where they are.
    fn least_rate(&self, rivals: Rivals, is_admitted: bool) -> f64 {
        if !is_admitted {
            return rivals.rate * DEMOTED_SHARE;
        }
        let to_finish_in = |seconds: f64, most: f64| (self.remaining() as f64 / seconds).min(most);
        to_finish_in(1.0, rivals.rate * OVERLOADED_SHARE)
            .max(to_finish_in(1.0, rivals.idle_rate * LAST_SHARE))
            .max(to_finish_in(LAST_SECONDS, rivals.idle_rate * OVERLOADED_SHARE))
            .max(rivals.rate / SLOW_RATIO)
            .min(TIMEABLE_RATE)
    }
}

/// The bytes that a link has moved between two samples.
#[derive(Clone, Copy, Default)]
struct Span {
    start: Duration,
    end: Duration,
    bytes: u64,
}

#[derive(Default)]
pub struct LinkWatch {
    /// How many probes were sent, and how many have arrived.
    sent: u64,
    answered: u64,
    /// The number of one probe in flight, when it left, and whether it is bare.
    timed: Option<(u64, Duration, bool)>,
    /// When the newest probe that was timed and answered left.
    pub vouched: Duration,
    round_trip: Option<Duration>,
    /// When anything was last known to have crossed the link, or it was last given work while idle.
    heard_at: Duration,
    deliveries: Deliveries,
    /// While it has work: when a link of the least rate would have delivered as much as it has.
    /// It never runs ahead of the clock, so a good past excuses nothing.
    behind_since: Option<Duration>,
    /// From the last sample at which it was not behind, other than the newest, to the newest.
    recent: Span,
    pub remote_retransmits: u64,
    pub loss: LossMeter,
    pub compression: CompressionMeter,
}

impl LinkWatch {
    pub fn handle_link_joined(&mut self) {
        *self = Self { loss: self.loss.afresh(), ..Self::default() };
    }

    pub fn unanswered(&self) -> u64 {
        self.sent - self.answered
    }

    pub fn next_sequence(&self) -> u64 {
        self.sent + 1
    }

    /// The least so far, which includes the time to the next poll at both ends.
    pub fn round_trip(&self) -> Duration {
        self.round_trip.unwrap_or_default()
    }

    /// For how long the timed probe has gone unanswered.
    pub fn probe_wait(&self, now: Duration) -> Duration {
        self.timed.map_or(Duration::ZERO, |(_, sent_at, _)| now.saturating_sub(sent_at))
    }

    pub fn handle_probe_sent(&mut self, is_bare: bool, now: Duration) {
        if self.unanswered() == 0 {
            self.heard_at = now;
        }
        self.sent += 1;
        self.timed.get_or_insert((self.sent, now, is_bare));
    }

    /// An echo of a probe that was never sent is ignored.
    pub fn handle_echo(&mut self, echo: &Echo, now: Duration) {
        if !(self.answered + 1..=self.sent).contains(&echo.sequence) {
            return;
        }
        (self.answered, self.heard_at) = (echo.sequence, now);
        self.remote_retransmits = echo.retransmits.into();
        if let Some((_, sent_at, is_bare)) = self.timed.take_if(|timed| timed.0 <= echo.sequence) {
            self.vouched = sent_at;
            let taken = is_bare.then(|| now.saturating_sub(sent_at));
            self.round_trip = self.round_trip.into_iter().chain(taken).min();
        }
    }

    /// Messages that it carried in notes have been acknowledged.
    pub fn handle_acknowledged(&mut self, now: Duration) {
        self.heard_at = now;
    }

    pub fn sample(&mut self, new: Deliveries, rivals: Rivals, is_admitted: bool, now: Duration) {
        let moved = new.moved_since(&std::mem::replace(&mut self.deliveries, new));
        if moved > 0 {
            self.heard_at = now;
        }
        if self.behind_since.is_none_or(|since| since >= self.recent.end) {
            (self.recent.start, self.recent.bytes) = (self.recent.end, 0);
        }
        (self.recent.end, self.recent.bytes) = (now, self.recent.bytes.saturating_add(moved));
        let earned = moved as f64 / new.least_rate(rivals, is_admitted).max(1.0);
        let earned = Duration::try_from_secs_f64(earned).unwrap_or(Duration::MAX);
        let since = self.behind_since.map_or(now, |since| since.saturating_add(earned).min(now));
        self.behind_since = Some(since);
        if new.remaining() == 0 {
            self.forget_backlog(is_admitted);
        }
    }

    /// Whether it has lately moved too many bytes to be called slow beside a rail of `best_rate`.
    /// This sees the bytes of pieces that have yet to land, which a rate by landings misses.
    pub fn is_useful_beside(&self, best_rate: f64) -> bool {
        let Span { start, end, bytes } = self.recent;
        bytes as f64 * SLOW_RATIO > best_rate * end.saturating_sub(start).as_secs_f64()
    }

    /// For a link that has no pieces, or between two epochs, when no landing is reported. A probe
    /// that waits still stands for the notes and small messages ahead of it, where their bytes show.
    pub fn forget_backlog(&mut self, is_admitted: bool) {
        let probe = self.timed.filter(|_| is_admitted && self.deliveries.acknowledged.is_some());
        self.behind_since =
            self.behind_since.zip(probe).map(|(since, (_, sent, _))| since.max(sent));
    }

    /// No landing has been reported since `reported_until`, so it may have had nothing left to move.
    pub fn excuse_unreported(&mut self, reported_until: Duration, now: Duration) {
        let unreported = now.saturating_sub(reported_until);
        self.behind_since = self.behind_since.map(|since| (since + unreported).min(now));
    }

    /// Whether its work would be better off on `witness`, and why.
    pub fn stall(&self, witness: &Witness, is_admitted: bool) -> Option<Symptom> {
        // A link that shows only whole pieces may be at work on all of them at once.
        let needed = witness.time_to_move(self.deliveries.remaining());
        let shows_bytes = self.deliveries.acknowledged.is_some();
        let is_overdue = |time: Duration, times_needed: f64| {
            let time = time.saturating_sub(2 * self.round_trip());
            (time > STUCK && time.as_secs_f64() > times_needed * needed)
                || (time > CRAWLING && shows_bytes)
        };
        if self.unanswered() > 0 && is_overdue(witness.time_since(self.heard_at), 2.0) {
            return Some(Symptom::Down);
        }
        let behind = witness.time_since(self.behind_since?);
        let times_needed = match is_admitted {
            true if behind > CRAWLING => 4.0,
            true => SLOW_RATIO,
            false => 2.0,
        };
        is_overdue(behind, times_needed).then_some(Symptom::Slow)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const BUSY: Rivals = Rivals { rate: 25e6, idle_rate: 0.0 };

    fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// A link that has `MIB` bytes of pieces at the start.
    #[derive(Clone, Copy)]
    struct Case {
        /// What it has delivered after so many seconds.
        delivered: fn(f64) -> f64,
        best_rate: f64,
        idle_rate: f64,
        answers: bool,
        shows_bytes: bool,
        is_admitted: bool,
    }

    const DEAD: Case = Case {
        delivered: |_| 0.0,
        best_rate: 25e6,
        idle_rate: 0.0,
        answers: true,
        shows_bytes: false,
        is_admitted: true,
    };

    /// When the link is called stuck, in milliseconds, if within three seconds.
    fn stuck_after(case: Case) -> Option<u64> {
        let mut watch = LinkWatch::default();
        (0..3000).step_by(100).find(|&time| {
            let now = millis(time);
            let bytes = ((case.delivered)(now.as_secs_f64()) as u64).min(MIB);
            let (landed, acknowledged) =
                (bytes & !(MIB / 8 - 1), case.shows_bytes.then_some(bytes));
            let deliveries = Deliveries { posted: MIB, landed, acknowledged };
            watch.sample(
                deliveries,
                Rivals { rate: case.best_rate, idle_rate: case.idle_rate },
                case.is_admitted,
                now,
            );
            watch.handle_probe_sent(true, now);
            if case.answers {
                let echo = Echo { sequence: watch.sent, retransmits: 0, paused_micros: 0 };
                watch.handle_echo(&echo, now);
            }
            let witness = Witness { since: Duration::ZERO, until: now, rate: case.best_rate };
            watch.stall(&witness, case.is_admitted).is_some()
        })
    }

    #[test]
    fn work_that_is_stuck_is_found_within_a_second() {
        assert_eq!(stuck_after(Case { answers: false, ..DEAD }), Some(400));
        assert_eq!(stuck_after(DEAD), Some(900));
        assert_eq!(stuck_after(Case { delivered: |time| 250e3 * time, ..DEAD }), Some(1000));
        let beside_fast = Case { delivered: |time| 1e6 * time, best_rate: 1e9, ..DEAD };
        assert_eq!(stuck_after(beside_fast), Some(400));
    }

    /// Each peer of an all-to-all has a small part of the sound rail, and one may have all of the other.
    #[test]
    fn so_it_is_where_many_peers_share_the_rails() {
        let shared = Case { best_rate: 700e3, shows_bytes: true, ..DEAD };
        assert_eq!(stuck_after(shared), Some(900));
        assert_eq!(stuck_after(Case { delivered: |time| 20e3 * time, ..shared }), Some(1100));
        assert_eq!(stuck_after(Case { delivered: |time| 170e3 * time, ..shared }), None);
        let last = Case { delivered: |time| 75e3 * time, idle_rate: 700e3, ..shared };
        assert_eq!(stuck_after(last), Some(1200));
    }

    /// A host's pauses can make the sound rail's rate read far lower than it is.
    #[test]
    fn the_last_link_at_work_is_stuck_unless_it_has_a_share_of_a_congested_path() {
        let last = Case { best_rate: 10e6, shows_bytes: true, idle_rate: 10e6, ..DEAD };
        assert_eq!(stuck_after(Case { delivered: |time| 420e3 * time, ..last }), Some(1300));
        let with_a_fifth =
            Case { delivered: |time| 580e3 * time, best_rate: 2.9e6, idle_rate: 2.9e6, ..last };
        assert_eq!(stuck_after(with_a_fifth), None);
    }

    /// The best of the others is at work, or has fallen sick too.
    #[test]
    fn one_idle_rail_among_the_others_is_enough() {
        let busy =
            Case { delivered: |time| 100e3 * time, best_rate: 700e3, shows_bytes: true, ..DEAD };
        assert_eq!(stuck_after(busy), None);
        assert_eq!(stuck_after(Case { idle_rate: 600e3, ..busy }), Some(1700));
    }

    #[test]
    fn time_in_which_no_landing_was_reported_does_not_count() {
        let mut watch = LinkWatch::default();
        let finished = Deliveries { posted: MIB / 8, landed: 0, acknowledged: Some(MIB / 8) };
        for time in (0..=500).step_by(100) {
            watch.sample(finished, BUSY, true, millis(time));
        }
        let witness =
            |until| Witness { since: Duration::ZERO, until: millis(until), rate: BUSY.rate };
        assert_eq!(watch.stall(&witness(500), true), Some(Symptom::Slow));
        watch.excuse_unreported(millis(100), millis(500));
        assert_eq!(
            [500, 800].map(|it| watch.stall(&witness(it), true)),
            [None, Some(Symptom::Slow)]
        );
    }

    /// Its streams keep a trickle going, and its control socket gets nothing through.
    #[test]
    fn between_two_epochs_a_link_is_stuck_only_if_its_probe_waits() {
        let stall = |answers: bool| {
            let mut watch = LinkWatch::default();
            (0..3000).step_by(100).find_map(|time| {
                let now = millis(time);
                let deliveries = Deliveries { posted: MIB, landed: 0, acknowledged: Some(time) };
                watch.sample(deliveries, BUSY, true, now);
                watch.forget_backlog(true);
                watch.handle_probe_sent(true, now);
                let echo = Echo { sequence: watch.sent, retransmits: 0, paused_micros: 0 };
                if answers {
                    watch.handle_echo(&echo, now);
                }
                watch.stall(&Witness { since: Duration::ZERO, until: now, rate: BUSY.rate }, true)
            })
        };
        assert_eq!([true, false].map(stall), [None, Some(Symptom::Slow)]);
    }

    #[test]
    fn what_a_link_delivered_before_it_fell_sick_gains_it_no_time() {
        let falls_sick = |time: f64| 700e3 * time.min(1.0);
        let case = Case { delivered: falls_sick, best_rate: 700e3, shows_bytes: true, ..DEAD };
        assert_eq!(stuck_after(case), Some(1900));
    }

    #[test]
    fn a_rail_is_not_stuck_beside_one_that_is_little_better() {
        assert_eq!(stuck_after(Case { delivered: |time| 2.5e6 * time, ..DEAD }), None);
        let slow =
            Case { delivered: |time| 250e3 * time, best_rate: 250e3, answers: false, ..DEAD };
        assert_eq!(stuck_after(slow), None);
        assert_eq!(stuck_after(Case { shows_bytes: true, ..slow }), None);
    }

    #[test]
    fn a_demoted_rail_finishes_its_work_only_at_a_fair_rate() {
        let demoted = Case { best_rate: 1e6, shows_bytes: true, is_admitted: false, ..DEAD };
        assert_eq!(stuck_after(Case { delivered: |time| 600e3 * time, ..demoted }), None);
        assert_eq!(stuck_after(Case { delivered: |time| 130e3 * time, ..demoted }), Some(1100));
    }

    #[test]
    fn a_link_that_crawls_with_small_messages_is_stuck_too() {
        let stuck_after = |rate: u64, echo_millis: u64| {
            let mut watch = LinkWatch::default();
            (0..3000).step_by(100).find(|&time| {
                let now = millis(time);
                if time % echo_millis == 0 {
                    let echo = Echo { sequence: watch.sent, retransmits: 0, paused_micros: 0 };
                    watch.handle_echo(&echo, now);
                    watch.handle_probe_sent(false, now);
                }
                let acknowledged = Some(rate * time / 1000);
                watch.sample(Deliveries { acknowledged, ..Default::default() }, BUSY, true, now);
                let witness = Witness { since: Duration::ZERO, until: now, rate: 25e6 };
                watch.stall(&witness, true).is_some()
            })
        };
        assert_eq!(stuck_after(25_000, 2000), Some(400));
        assert_eq!([stuck_after(25_000, 200), stuck_after(2_000_000, 2000)], [None; 2]);
    }

    /// No piece lands in either case, as when many streams each carry one.
    #[test]
    fn a_link_is_useful_by_the_bytes_that_it_has_lately_moved() {
        let is_useful_at = |rate: u64| {
            let mut watch = LinkWatch::default();
            for time in (0..=2000u64).step_by(100) {
                let bytes = 25_000 * time.min(1000) + rate * time.saturating_sub(1000) / 1000;
                let new = Deliveries { posted: 4 * MIB, landed: 0, acknowledged: Some(bytes) };
                watch.sample(new, BUSY, true, millis(time));
            }
            watch.is_useful_beside(BUSY.rate)
        };
        assert_eq!([2_500_000, 250_000].map(is_useful_at), [true, false]);
    }

    #[test]
    fn time_without_a_witness_does_not_count() {
        let mut watch = LinkWatch::default();
        watch.handle_probe_sent(true, Duration::ZERO);
        watch.sample(Deliveries { posted: MIB, ..Default::default() }, BUSY, true, Duration::ZERO);
        let witness = |since| Witness { since: millis(since), until: millis(5000), rate: 1e9 };
        assert_eq!(watch.stall(&witness(4800), true), None);
        assert_eq!(watch.stall(&witness(4600), true), Some(Symptom::Down));
    }
}
