//! A trial: a train of padded probes on one link, timed by the receiver's echoes.
//!
//! Two bare probes go first. One has the receiver poll fast, and the other gives the round trip.

use super::loss::PACKET_BYTES;
use super::{Symptom, TIMEABLE_RATE};
use std::fmt;
use std::ops::Range;
use std::time::Duration;

const BARE_PROBES: u64 = 2;
/// The bytes in flight start at one jumbo packet, and then follow what each echo confirms. So a slow
/// path gets no queue, whose drops would pass for loss. The most is what any switch can hold.
const LEAST_WINDOW: u64 = 10 << 10;
const GREATEST_WINDOW: u64 = 64 << 10;
/// A train that moves this much in each round trip is held back by its window and TCP's slow start.
const WINDOW_LIMITED_BYTES: f64 = 0.75 * LEAST_WINDOW as f64;
/// A train that has not arrived in this time and a few round trips is judged by the part that has.
const LENGTH: Duration = Duration::from_millis(400);
/// What a sound path may take besides its bytes' time: a few ticks, and the window's growth.
const SLACK: Duration = Duration::from_millis(10);
const GROWTH_ROUND_TRIPS: u32 = 5;
/// A train that took less was too fast to time.
const RESOLUTION: Duration = Duration::from_millis(4);
/// A rail must have this share of the best one's rate. It is more than a slow rail has, so that one
/// in between does not come and go.
const LEAST_SHARE: f64 = 1.0 / 20.0;
/// With this share of retransmits, a train that is late was held up by loss.
const TELLING_LOSS: f64 = 0.02;

/// A bare probe that takes this much longer than a round trip has met a queue. A lost one takes longer.
const QUEUE_DELAY: Range<Duration> = Duration::from_millis(6)..Duration::from_millis(180);

/// Totals of one link, which a trial reads at its start and its end.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub now: Duration,
    /// Of both processes. See [`PauseMeter`](super::PauseMeter).
    pub paused: Duration,
    /// Of both ends.
    pub retransmits: u64,
    /// What a rail that carries has moved for the job, which is as good a proof as probes are.
    pub job_bytes: u64,
}

impl Counts {
    /// Without the pauses.
    fn time_since(&self, earlier: &Self) -> Duration {
        let paused = self.paused.saturating_sub(earlier.paused);
        self.now.saturating_sub(earlier.now).saturating_sub(paused)
    }
}

pub struct Trial {
    pub began_at: Duration,
    /// The counts when the train started, but for the retransmits, which include the bare probes'.
    start: Counts,
    /// What the second bare probe took.
    delay: Duration,
    note_len: u64,
    /// These count probes, the bare ones included.
    total: u64,
    sent: u64,
    answered: u64,
    window: u64,
}

impl Trial {
    pub fn new(bytes: u64, note_len: usize, counts: Counts) -> Self {
        let note_len = note_len as u64;
        Self {
            began_at: counts.now,
            start: counts,
            delay: Duration::ZERO,
            note_len,
            total: BARE_PROBES + bytes.div_ceil(note_len),
            sent: 0,
            answered: 0,
            window: LEAST_WINDOW,
        }
    }

    /// The length of the probe that may go now, where 0 is a bare one.
    pub fn next_probe(&self) -> Option<usize> {
        if self.answered < BARE_PROBES {
            return (self.sent == self.answered).then_some(0);
        }
        let in_flight = (self.sent - self.answered) * self.note_len;
        (self.sent < self.total && in_flight < self.window).then_some(self.note_len as usize)
    }

    pub fn handle_probe_sent(&mut self) {
        self.sent += 1;
    }

    /// All but the link's last `unanswered` probes have arrived. `counts` may cost system calls.
    pub fn handle_echoes(&mut self, unanswered: u64, counts: impl FnOnce() -> Counts) {
        let answered = self.sent.saturating_sub(unanswered);
        let confirmed = answered.saturating_sub(self.answered);
        if confirmed == 0 {
            return;
        }
        self.answered = answered;
        if answered <= BARE_PROBES {
            let counts = Counts { retransmits: self.start.retransmits, ..counts() };
            self.delay = counts.time_since(&std::mem::replace(&mut self.start, counts));
        } else {
            self.window = (LEAST_WINDOW + 2 * confirmed * self.note_len).min(GREATEST_WINDOW);
        }
    }

    pub fn has_train(&self) -> bool {
        self.answered >= BARE_PROBES
    }

    /// The receiver is known to have polled its links at `vouched`, or later.
    pub fn is_over(&self, vouched: Duration, round_trip: Duration) -> bool {
        self.answered == self.total
            || (self.has_train() && vouched > self.start.now + LENGTH + 4 * round_trip)
    }

    /// `None` if the hosts' pauses leave nothing to tell by.
    pub fn measure(&self, end: Counts, round_trip: Duration) -> Option<Measurement> {
        let probe_bytes = self.answered.checked_sub(BARE_PROBES)? * self.note_len;
        let round_trips = GROWTH_ROUND_TRIPS + (probe_bytes / GREATEST_WINDOW) as u32;
        let elapsed = end.now.saturating_sub(self.start.now);
        let time = end.time_since(&self.start).saturating_sub(SLACK + round_trips * round_trip);
        let bytes = probe_bytes + end.job_bytes.saturating_sub(self.start.job_bytes);
        let retransmits = end.retransmits.saturating_sub(self.start.retransmits);
        let packets = bytes.max(LEAST_WINDOW) / PACKET_BYTES;
        let rate = bytes as f64 / time.max(RESOLUTION).as_secs_f64();
        (probe_bytes > 0 || time > LENGTH / 4).then(|| Measurement {
            rate: rate.min(TIMEABLE_RATE / LEAST_SHARE),
            least_rate: bytes as f64 / elapsed.max(RESOLUTION).as_secs_f64(),
            is_timed: time > RESOLUTION && rate < TIMEABLE_RATE,
            loss: retransmits as f64 / packets.saturating_add(retransmits) as f64,
            retransmits,
            has_arrivals: probe_bytes > 0,
            has_met_queue: QUEUE_DELAY.contains(&self.delay.saturating_sub(round_trip)),
        })
    }
}

/// What a rail must reach.
#[derive(Clone, Copy)]
pub struct Bar {
    /// That of the best other rail, or 0.
    pub best_rate: f64,
    pub tolerated_loss: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    /// In bytes a second. It errs on the high side, unless it was too high to time.
    pub rate: f64,
    /// With nothing taken off its time.
    pub least_rate: f64,
    /// The path set the rate, and not the ticks or the window.
    pub is_timed: bool,
    /// The share of packets that were sent again.
    pub loss: f64,
    retransmits: u64,
    has_arrivals: bool,
    /// Other traffic was filling the path, and may have caused its losses.
    pub has_met_queue: bool,
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mbps, percent) = (self.least_rate * 8e-6, 100.0 * self.loss);
        write!(
            f,
            "probes crossed it at {mbps:.1} Mbit/s, and {percent:.1}% of their packets were sent again"
        )
    }
}

impl Measurement {
    /// A train cannot fill a long path, so only the job's pieces can show the rate of one.
    pub fn allow_for_distance(&mut self, least_round_trip: Duration) {
        self.is_timed &= self.least_rate * least_round_trip.as_secs_f64() < WINDOW_LIMITED_BYTES;
    }

    pub fn symptom(&self, bar: Bar) -> Option<Symptom> {
        let is_late = self.is_timed && self.rate < (bar.best_rate * LEAST_SHARE).min(TIMEABLE_RATE);
        if !self.has_arrivals {
            Some(Symptom::Mtu)
        } else if is_late && (self.loss < TELLING_LOSS || self.retransmits < 3) {
            Some(Symptom::Slow)
        } else {
            (is_late || self.loss > bar.tolerated_loss).then_some(Symptom::Lossy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTE: usize = 2048;
    const TICK: Duration = Duration::from_millis(2);
    const BESIDE_25_MB: Bar = Bar { best_rate: 25e6, tolerated_loss: 0.001 };

    /// Runs a trial on a path that moves `rate` bytes a second. `disturb` may change the counts at
    /// each tick. Returns the result, and the most bytes that were in flight.
    fn run(rate: f64, mut disturb: impl FnMut(&mut Counts)) -> (Option<Measurement>, usize) {
        let (mut counts, mut queue) = (Counts::default(), Vec::new());
        let (mut trial, mut budget, mut deepest) = (Trial::new(128 << 10, NOTE, counts), 0.0, 0);
        while !trial.is_over(counts.now, TICK) {
            while let Some(len) = trial.next_probe() {
                trial.handle_probe_sent();
                queue.push(len);
            }
            deepest = deepest.max(queue.iter().sum());
            counts.now += TICK;
            disturb(&mut counts);
            budget += rate * TICK.as_secs_f64();
            while queue.first().is_some_and(|&len| len as f64 <= budget) {
                budget -= queue.remove(0) as f64;
            }
            trial.handle_echoes(queue.len() as u64, || counts);
        }
        (trial.measure(counts, TICK), deepest)
    }

    fn symptom(rate: f64, disturb: impl FnMut(&mut Counts)) -> Option<Symptom> {
        run(rate, disturb).0.unwrap().symptom(BESIDE_25_MB)
    }

    #[test]
    fn each_fault_gets_its_name() {
        for (rate, expected) in [
            (25e9, None),
            (2.5e6, None),
            (250e3, Some(Symptom::Slow)),
            (25e3, Some(Symptom::Slow)),
            (0.0, Some(Symptom::Mtu)),
        ] {
            assert_eq!(symptom(rate, |_| {}), expected, "{rate}");
        }
        for rate in [25e6, 250e3] {
            assert_eq!(symptom(rate, |counts| counts.retransmits += 1), Some(Symptom::Lossy));
        }
    }

    /// Pieces are shared by such a rate, and a fast rail would get none.
    #[test]
    fn a_few_late_ticks_do_not_pass_for_the_rate_of_a_fast_path() {
        let late = |counts: &mut Counts| counts.now += 3 * TICK;
        assert!(!run(1e9, late).0.unwrap().is_timed);
        assert!(run(1e6, late).0.unwrap().is_timed);
    }

    #[test]
    fn a_queue_is_told_from_a_lost_probe_and_from_a_pause() {
        let has_met_queue = |delay: u32, paused: u32| {
            let late = |counts: &mut Counts| {
                counts.now += delay * TICK;
                counts.paused += paused * TICK;
            };
            run(1e9, late).0.unwrap().has_met_queue
        };
        assert!(has_met_queue(10, 0));
        assert!(!has_met_queue(0, 0) && !has_met_queue(100, 0) && !has_met_queue(10, 10));
    }

    #[test]
    fn a_long_path_is_slow_only_if_it_moves_less_than_a_window_in_a_round_trip() {
        let symptom = |rate, millis| {
            let mut measured = run(rate, |_| {}).0.unwrap();
            measured.allow_for_distance(Duration::from_millis(millis));
            measured.symptom(BESIDE_25_MB)
        };
        assert_eq!(symptom(170e3, 80), None);
        assert_eq!([symptom(170e3, 20), symptom(25e3, 80)], [Some(Symptom::Slow); 2]);
    }

    #[test]
    fn a_slow_path_is_given_no_queue() {
        assert!(run(250e3, |_| {}).1 <= 16 << 10);
    }

    #[test]
    fn the_pauses_of_the_hosts_are_not_held_against_the_path() {
        let pause = |counts: &mut Counts| {
            counts.now += 40 * TICK;
            counts.paused += 40 * TICK;
        };
        assert_eq!(symptom(25e6, pause), None);
        assert!(run(0.0, pause).0.is_none());
    }

    #[test]
    fn the_bytes_of_the_job_count_for_a_rail_that_carries_them() {
        assert_eq!(symptom(250e3, |counts| counts.job_bytes += 50_000), None);
    }
}
