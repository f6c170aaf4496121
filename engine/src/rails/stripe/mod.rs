//! Shares pieces among rails by the progress that the receiver reports.

use super::quality::SLOW_RATIO;
use crate::ids::{PerRail, RailId, RailSet};
use std::ops::Range;
use std::time::Duration;

/// Older measurements fade over this much busy time.
const MEMORY_SECONDS: f64 = 0.05;
/// On a slow rail they fade over the time that this many bytes take. A link may carry several
/// pieces at once, which then land in a bunch, so the last few say little.
const MEMORY_BYTES: f64 = (1 << 20) as f64;
/// The time that fewer bytes take says nothing of a rate.
const MEASURABLE_BYTES: usize = 4096;
/// A rail is not judged until it has been measured for this long. One that is judged slow gets
/// little more work, and so little chance to correct that.
const TRUSTED_SECONDS: f64 = 100e-6;
/// Posting and polling add about this much to the least round trip.
const JITTER_SECONDS: f64 = 5e-6;
/// The longest delay that is put down to a cold cache or a thread without a core.
const HOST_STALL_SECONDS: f64 = 0.01;
/// Stalls that come fewer reports apart are the rail's own, such as those of lost packets.
const REPORTS_BETWEEN_STALLS: u32 = 1000;
/// A rail that has had no measurable piece for this long gets one, in case it is faster now.
const RETRY_AFTER: Duration = Duration::from_millis(250);
/// That piece may hold its message up, so the others must first have been busy this many times as
/// long as it will take.
const WORK_FOR_A_RETRY: f64 = 32.0;
/// A link's first pieces pay for opening its streams and for their slow start. So it is retried
/// after this much less work until it has had this many reports.
const WORK_FOR_AN_EARLY_RETRY: f64 = 2.0;
const COLD_REPORTS: u32 = 8;
/// Opening them may also stop the process, for 20 ms where its table of descriptors must grow. So
/// this many stalls of this length among a link's first reports are not held against it.
const OPENING_STALLS: u8 = 2;
const OPENING_STALL_SECONDS: Range<f64> = 0.001..0.05;
const OPENING_REPORTS: u32 = 32;
/// A rate that rests on this much time, or on half of the bytes that are remembered, may demote a rail.
const PROVEN_SECONDS: f64 = 0.04;
/// Work beyond both of these stays unassigned, for whichever rail turns out to be faster.
const QUEUE_BYTES: f64 = (4 << 20) as f64;
const QUEUE_SECONDS: f64 = 0.1;
/// So does work beyond both of these. One retransmission timeout makes a fast rail look slow for a
/// moment, in which a slow one would otherwise be given seconds of work.
const MIN_QUEUE_BYTES: f64 = (256 << 10) as f64;
const MAX_QUEUE_SECONDS: f64 = 0.5;

#[derive(Clone, Copy, Default)]
struct Gauge {
    posted: u64,
    landed: u64,
    /// Since when the rail has been busy with bytes that are not yet reported.
    busy_since: Option<Duration>,
    /// It was idle until then, so its next report takes a round trip longer.
    was_idle: bool,
    /// Of a piece that is long enough to measure.
    last_post: Duration,
    /// The bytes of all rails then.
    total_at_last_post: u64,
    posted_at_admission: u64,
    /// The recent stalls, of which those in a row count as one, and the reports since the last.
    stalls: u32,
    reports_since_stall: u32,
    /// Its device's speed, in bytes a second.
    advertised_rate: f64,
    /// Fading sums, whose ratio is the rate.
    bytes: f64,
    seconds: f64,
    /// All the time that it has been measured for, which does not fade.
    measured_seconds: f64,
    /// Of the last report alone, if that was of a piece on the idle rail, as a retry is.
    last_rate: f64,
    reports: u32,
    opening_stalls: u8,
}

impl Gauge {
    fn rate(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }

    fn trusted_rate(&self) -> Option<f64> {
        self.rate().filter(|_| self.measured_seconds >= TRUSTED_SECONDS)
    }

    fn has_rested(&self, now: Duration) -> bool {
        self.queued() == 0.0 && now.saturating_sub(self.last_post) > RETRY_AFTER
    }

    fn is_cold(&self) -> bool {
        self.reports < COLD_REPORTS && self.measured_seconds >= TRUSTED_SECONDS
    }

    /// Its last piece did far better than its rate says.
    fn is_improving(&self) -> bool {
        self.last_rate * self.seconds > 2.0 * self.bytes
    }

    fn is_due_a_retry(&self, now: Duration) -> bool {
        self.has_rested(now) || (self.queued() == 0.0 && (self.is_cold() || self.is_improving()))
    }

    /// A stall is a report so late that it outweighs all before it.
    fn measure(&mut self, bytes: f64, seconds: f64, was_idle: bool) {
        let expected = bytes / self.trusted_rate().unwrap_or(self.advertised_rate);
        if seconds > 2.0 * expected + JITTER_SECONDS + self.seconds {
            let is_opening = self.reports < OPENING_REPORTS && self.opening_stalls < OPENING_STALLS;
            if is_opening && OPENING_STALL_SECONDS.contains(&seconds) {
                self.opening_stalls += 1;
                return;
            }
            let is_first = self.stalls == 0;
            let is_separate = std::mem::take(&mut self.reports_since_stall) > 0;
            self.stalls = self.stalls.saturating_add((is_first || is_separate).into());
            // After an idle spell, the hosts are a likelier cause than the rail.
            if is_first && was_idle && seconds < HOST_STALL_SECONDS {
                return;
            }
        } else if self.reports_since_stall < REPORTS_BETWEEN_STALLS {
            self.reports_since_stall += 1;
        } else {
            self.stalls = 0;
        }
        let memory = self.rate().map_or(0.0, |rate| MEMORY_BYTES / rate).max(MEMORY_SECONDS);
        let fade = (-seconds / memory).exp();
        self.bytes = self.bytes * fade + bytes;
        self.seconds = self.seconds * fade + seconds;
        self.measured_seconds += seconds;
        self.last_rate = if was_idle { bytes / seconds } else { 0.0 };
        self.reports = self.reports.saturating_add(1);
    }

    /// Retries are too rare and short to fade a stall by their busy time, so each one discounts
    /// the past. A rail that keeps stalling takes ever longer to win its share back.
    fn discount_stalls(&mut self) {
        if self.stalls > 0 || self.is_cold() {
            let stalls = if self.is_cold() { 1 } else { self.stalls };
            let kept = 1.0 - 0.5 / f64::from(stalls);
            (self.bytes, self.seconds) = (self.bytes * kept, self.seconds * kept);
        }
    }

    /// What is in flight for `round_trip` seconds is in no queue.
    fn has_room(&self, round_trip: f64) -> bool {
        let limit = |rate| {
            QUEUE_BYTES.clamp(rate * QUEUE_SECONDS, rate * MAX_QUEUE_SECONDS) + rate * round_trip
        };
        self.queued() < self.trusted_rate().map_or(QUEUE_BYTES, limit).max(MIN_QUEUE_BYTES)
    }

    fn queued(&self) -> f64 {
        self.posted.saturating_sub(self.landed) as f64
    }
}

#[derive(Default)]
pub struct Stripe {
    gauges: PerRail<Gauge>,
    /// The least time from a post on an idle rail to its report.
    round_trip: Option<Duration>,
    /// The bytes that all links have ever been given.
    total: u64,
}

impl Stripe {
    /// The rail that would finish `len` more bytes first, unless it has enough to do.
    pub fn choose(&self, rails: RailSet, len: usize, now: Duration) -> Option<RailId> {
        let gauges = || rails.map(|rail| (rail, &self.gauges[rail]));
        if len >= MEASURABLE_BYTES
            && let Some((rail, _)) = gauges().find(|(_, gauge)| {
                gauge.is_due_a_retry(now) && self.affords_retry(gauge, rails, len)
            })
        {
            return Some(rail);
        }
        // A rail that is not yet judged is taken to reach as much of its speed as the best does.
        let efficiency = gauges()
            .filter_map(|(_, gauge)| Some(gauge.rate()? / gauge.advertised_rate))
            .reduce(f64::max);
        let finish = |gauge: &Gauge| {
            let rate =
                gauge.trusted_rate().unwrap_or(efficiency.unwrap_or(1.0) * gauge.advertised_rate);
            (gauge.queued() + len as f64) / rate
        };
        // Beside a rail that is known, one that is not gets little to be stuck with.
        let is_eligible = |gauge: &Gauge| {
            gauge.measured_seconds > 0.0 || gauge.queued() < MIN_QUEUE_BYTES || efficiency.is_none()
        };
        let (rail, gauge, _) = gauges()
            .filter(|(_, gauge)| is_eligible(gauge))
            .map(|(rail, gauge)| (rail, gauge, finish(gauge)))
            .min_by(|left, right| left.2.total_cmp(&right.2))?;
        gauge.has_room(self.round_trip.unwrap_or_default().as_secs_f64()).then_some(rail)
    }

    #[cold]
    fn affords_retry(&self, gauge: &Gauge, rails: RailSet, len: usize) -> bool {
        let best = rails.filter_map(|rail| self.gauges[rail].rate()).fold(0.0, f64::max);
        let work = (self.total - gauge.total_at_last_post) as f64;
        let hoped_for = gauge.trusted_rate().map(|rate| rate.max(gauge.last_rate));
        let times = if gauge.is_cold() { WORK_FOR_AN_EARLY_RETRY } else { WORK_FOR_A_RETRY };
        // A rail that is slower than this is about to be demoted, or has stalled only once.
        hoped_for.is_none_or(|rate| work >= times * len as f64 * (best / rate).min(SLOW_RATIO))
    }

    /// The bytes that the link of `rail` has been given, and that have landed.
    pub fn bytes(&self, rail: RailId) -> (u64, u64) {
        (self.gauges[rail].posted, self.gauges[rail].landed)
    }

    pub fn queued(&self, rail: RailId) -> u64 {
        self.gauges[rail].queued() as u64
    }

    pub fn total_bytes(&self) -> u64 {
        self.total
    }

    pub fn bytes_since_admission(&self, rail: RailId) -> u64 {
        self.gauges[rail].posted - self.gauges[rail].posted_at_admission
    }

    /// Whether pieces keep its rate up to date.
    pub fn is_in_use(&self, rail: RailId, now: Duration) -> bool {
        self.gauges[rail].posted > 0 && !self.gauges[rail].has_rested(now)
    }

    /// In bytes a second, if it rests on enough to judge the rail by.
    pub fn proven_rate(&self, rail: RailId) -> Option<f64> {
        let gauge = &self.gauges[rail];
        gauge
            .rate()
            .filter(|_| gauge.seconds >= PROVEN_SECONDS || gauge.bytes >= MEMORY_BYTES / 2.0)
    }

    /// What was measured before is void. `rate` is what its trial showed.
    pub fn handle_admitted(&mut self, rail: RailId, rate: Option<f64>) {
        let Gauge { posted, landed, advertised_rate, .. } = self.gauges[rail];
        let seconds = if rate.is_some() { TRUSTED_SECONDS } else { 0.0 };
        self.gauges[rail] = Gauge {
            posted,
            landed,
            posted_at_admission: posted,
            advertised_rate,
            bytes: rate.unwrap_or(0.0) * seconds,
            seconds,
            measured_seconds: seconds,
            ..Gauge::default()
        };
    }

    /// `now` is `None` while there is only one rail, when nothing is timed.
    #[inline]
    pub fn handle_posted(&mut self, rail: RailId, len: usize, now: Option<Duration>) {
        let gauge = &mut self.gauges[rail];
        if let Some(now) = now.filter(|_| len >= MEASURABLE_BYTES) {
            if gauge.is_due_a_retry(now) {
                gauge.discount_stalls();
            }
            (gauge.last_post, gauge.total_at_last_post) = (now, self.total);
        }
        self.total += len as u64;
        gauge.posted += len as u64;
        gauge.was_idle |= gauge.busy_since.is_none();
        gauge.busy_since = now.map(|now| gauge.busy_since.unwrap_or(now));
    }

    pub fn handle_progress(&mut self, rail: RailId, landed: u64, now: Duration) {
        let gauge = &mut self.gauges[rail];
        let bytes = landed.saturating_sub(std::mem::replace(&mut gauge.landed, landed));
        if bytes == 0 {
            return;
        }
        if let Some(since) = gauge.busy_since {
            let mut taken = now.saturating_sub(since);
            let was_idle = std::mem::take(&mut gauge.was_idle);
            if was_idle {
                // With it left in, short pieces would make all rails seem about as fast. Even the
                // least holds one piece's time on the wire, so some part must stay.
                let round_trip = self.round_trip.map_or(taken, |least| least.min(taken));
                (self.round_trip, taken) = (Some(round_trip), (taken - round_trip).max(taken / 4));
            }
            if bytes >= MEASURABLE_BYTES as u64 {
                gauge.measure(bytes as f64, taken.as_secs_f64(), was_idle);
            }
        }
        gauge.busy_since = (gauge.queued() > 0.0).then_some(now);
    }

    /// A recovery stalls every rail, which says nothing about their speed.
    pub fn handle_recovered(&mut self) {
        self.gauges.0.iter_mut().for_each(|gauge| gauge.busy_since = None);
    }

    /// A new link counts its bytes from zero, and may take another path.
    pub fn handle_link_joined(&mut self, rail: RailId, speed_mbps: u32) {
        let advertised_rate = f64::from(speed_mbps.max(1)) * 1e6 / 8.0;
        self.gauges[rail] = Gauge { advertised_rate, ..Gauge::default() };
    }
}

#[cfg(test)]
mod tests;
