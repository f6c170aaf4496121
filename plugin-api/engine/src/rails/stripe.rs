//! Shares pieces among rails by the progress that the receiver reports.

use super::{MAX_RAILS, RailSet};
use std::time::Duration;

/// Older measurements fade over this much busy time.
const MEMORY_SECONDS: f64 = 0.05;
/// The time that fewer bytes take says nothing of a rate.
const MEASURABLE_BYTES: usize = 4096;
/// A rail that has had no such piece for this long gets one, in case it has become faster.
const RETRY_AFTER: Duration = Duration::from_millis(250);
/// Work beyond both of these stays unassigned, for whichever rail turns out to be faster.
const QUEUE_BYTES: f64 = (4 << 20) as f64;
const QUEUE_SECONDS: f64 = 0.1;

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
    /// Fading sums, whose ratio is the rate.
    bytes: f64,
    seconds: f64,
}

impl Gauge {
    fn rate(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }

    fn queued(&self) -> f64 {
        self.posted.saturating_sub(self.landed) as f64
    }
}

#[derive(Default)]
pub struct Stripe {
    gauges: [Gauge; MAX_RAILS],
    /// The least time from a post on an idle rail to its report.
    round_trip: Option<Duration>,
}

impl Stripe {
    /// The rail that would finish `len` more bytes first, unless it has enough to do.
    pub fn choose(&self, rails: RailSet, len: usize, now: Duration) -> Option<usize> {
        let forgotten = |&rail: &usize| {
            self.gauges[rail].queued() == 0.0
                && now.saturating_sub(self.gauges[rail].last_post) > RETRY_AFTER
        };
        if let Some(rail) = rails.into_iter().find(forgotten).filter(|_| len >= MEASURABLE_BYTES) {
            return Some(rail);
        }
        // A rail that has not reported yet is taken to be as fast as the best.
        let best = rails.filter_map(|rail| self.gauges[rail].rate()).fold(1.0, f64::max);
        let rate = |rail: usize| self.gauges[rail].rate().unwrap_or(best);
        let finish = |rail: usize| (self.gauges[rail].queued() + len as f64) / rate(rail);
        let rail = rails.min_by(|&left, &right| finish(left).total_cmp(&finish(right)))?;
        (self.gauges[rail].queued() < QUEUE_BYTES.max(rate(rail) * QUEUE_SECONDS)).then_some(rail)
    }

    /// `now` is `None` while there is only one rail, when nothing is timed.
    #[inline]
    pub fn on_posted(&mut self, rail: usize, len: usize, now: Option<Duration>) {
        let gauge = &mut self.gauges[rail];
        gauge.posted += len as u64;
        gauge.was_idle |= gauge.busy_since.is_none();
        gauge.busy_since = now.map(|now| gauge.busy_since.unwrap_or(now));
        if len >= MEASURABLE_BYTES {
            gauge.last_post = now.unwrap_or_default();
        }
    }

    pub fn on_progress(&mut self, rail: usize, landed: u64, now: Duration) {
        let gauge = &mut self.gauges[rail];
        let bytes = landed.saturating_sub(std::mem::replace(&mut gauge.landed, landed));
        if bytes == 0 {
            return;
        }
        if let Some(since) = gauge.busy_since {
            let mut taken = now.saturating_sub(since);
            if std::mem::take(&mut gauge.was_idle) {
                // With it left in, short pieces would make all rails seem about as fast. Even the
                // least holds one piece's time on the wire, so some part must stay.
                let round_trip = self.round_trip.map_or(taken, |least| least.min(taken));
                (self.round_trip, taken) = (Some(round_trip), (taken - round_trip).max(taken / 4));
            }
            if bytes >= MEASURABLE_BYTES as u64 {
                let seconds = taken.as_secs_f64();
                let fade = (-seconds / MEMORY_SECONDS).exp();
                gauge.bytes = gauge.bytes * fade + bytes as f64;
                gauge.seconds = gauge.seconds * fade + seconds;
            }
        }
        gauge.busy_since = (gauge.queued() > 0.0).then_some(now);
    }

    /// A recovery stalls every rail, which says nothing about their speed.
    pub fn on_recovered(&mut self) {
        self.gauges.iter_mut().for_each(|gauge| gauge.busy_since = None);
    }

    pub fn on_link_lost(&mut self, rail: usize) {
        self.gauges[rail] = Gauge::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_message_avoids_a_slow_rail_although_the_round_trip_hides_it() {
        const LEN: usize = 8 << 10;
        let (mut stripe, mut now, mut on_slow) = (Stripe::default(), 0, 0);
        for _ in 0..100 {
            let (start, mut pieces) = (Duration::from_micros(now), [0; 2]);
            for _ in 0..3 {
                let rail = stripe.choose(RailSet(0b11), LEN, start).unwrap();
                stripe.on_posted(rail, LEN, Some(start));
                pieces[rail] += 1;
            }
            for (rail, micros) in [(0, 3), (1, 24)] {
                for piece in 1..=pieces[rail] {
                    let reported = start + Duration::from_micros(40 + piece * micros);
                    stripe.on_progress(rail, stripe.gauges[rail].landed + LEN as u64, reported);
                }
            }
            (now, on_slow) = (now + 200, on_slow + pieces[1]);
        }
        assert!(on_slow < 10, "{on_slow}");
    }

    /// GPU memory is never sent eagerly, so even its shortest messages are pieces.
    #[test]
    fn a_rail_is_not_judged_by_pieces_of_a_few_bytes() {
        let (mut stripe, mut now) = (Stripe::default(), 0);
        run(&mut stripe, &mut now, [100, 100], 1000);
        for _ in 0..1000 {
            stripe.on_posted(1, 8, Some(Duration::from_micros(now)));
            now += 5000;
            stripe.on_progress(1, stripe.gauges[1].landed + 8, Duration::from_micros(now));
        }
        let [_, share] = run(&mut stripe, &mut now, [100, 100], 100);
        assert!(share > 40, "{share}");
    }

    /// Runs `pieces` pieces, 32 at a time, over rails that take `micros` for each. Returns the
    /// number that each rail carried.
    fn run(stripe: &mut Stripe, now: &mut u64, micros: [u64; 2], pieces: usize) -> [usize; 2] {
        const LEN: usize = 128 << 10;
        let (mut carried, mut due) = ([0; 2], [Vec::new(), Vec::new()]);
        while carried[0] + carried[1] < pieces || due.iter().any(|due| !due.is_empty()) {
            let time = Duration::from_micros(*now);
            for (rail, due) in due.iter_mut().enumerate() {
                if due.first().is_some_and(|at| *at <= *now) {
                    due.remove(0);
                    stripe.on_progress(rail, stripe.gauges[rail].landed + LEN as u64, time);
                }
            }
            while due[0].len() + due[1].len() < 32 && carried[0] + carried[1] < pieces {
                let Some(rail) = stripe.choose(RailSet(0b11), LEN, time) else { break };
                stripe.on_posted(rail, LEN, Some(time));
                due[rail].push(*due[rail].last().unwrap_or(now) + micros[rail]);
                carried[rail] += 1;
            }
            *now += 50;
        }
        carried
    }

    #[test]
    fn shares_follow_the_speeds_even_when_they_swap() {
        let (mut stripe, mut now) = (Stripe::default(), 0);
        let [fast, _] = run(&mut stripe, &mut now, [100, 400], 5000);
        assert!((3900..4100).contains(&fast), "{fast}");
        let [slow, _] = run(&mut stripe, &mut now, [400, 100], 5000);
        assert!((900..1200).contains(&slow), "{slow}");
    }
}
