//! What the sender sees of one link: the echoes of its probes, and how its pieces land.
//!
//! A receiver that is stopped or starved makes every link look stuck. So time counts against a link
//! only while a [`Witness`] shows that the receiver was polling.

use super::loss::LossMeter;
use super::{SLOW_RATIO, Symptom, TIMEABLE_RATE};
use crate::wire::record::Echo;
use std::time::Duration;

/// Longer than one retransmission timeout of TCP.
const STUCK: Duration = Duration::from_millis(300);
/// A link that works has landed a piece by then, since none is given more than half a second of work.
const CRAWLING: Duration = Duration::from_millis(800);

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

/// Pieces that were all outstanding at one time, in the link's counts of bytes.
#[derive(Clone, Copy)]
struct Backlog {
    since: Duration,
    landed: u64,
    posted: u64,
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
    landed: u64,
    backlog: Option<Backlog>,
    pub remote_retransmits: u64,
    pub loss: LossMeter,
}

impl LinkWatch {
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

    /// Takes the link's counts of the bytes of pieces.
    pub fn sample_pieces(&mut self, posted: u64, landed: u64, now: Duration) {
        if std::mem::replace(&mut self.landed, landed) != landed {
            self.heard_at = now;
        }
        self.backlog.take_if(|backlog| landed >= backlog.posted);
        if posted > landed {
            self.backlog.get_or_insert(Backlog { since: now, landed, posted });
        }
    }

    /// No landing is reported between two epochs.
    pub fn forget_backlog(&mut self) {
        self.backlog = None;
    }

    /// Whether its work would be better off on `witness`, and why. A rail that is not `admitted`
    /// gets no more, so any wait for what it has left is too long.
    pub fn stall(&self, witness: &Witness, is_admitted: bool) -> Option<Symptom> {
        let remaining = self.backlog.map_or(0, |it| it.posted.saturating_sub(self.landed));
        let needed = witness.time_to_move(remaining);
        let is_overdue = |time: Duration, times_needed: f64| {
            time > STUCK + 2 * self.round_trip() && time.as_secs_f64() > times_needed * needed
        };
        if self.unanswered() > 0 && is_overdue(witness.time_since(self.heard_at), 2.0) {
            return Some(Symptom::Down);
        }
        let backlog = self.backlog?;
        let (time, moved) =
            (witness.time_since(backlog.since), self.landed.saturating_sub(backlog.landed));
        let is_crawling = is_overdue(time, if time > CRAWLING { 4.0 } else { SLOW_RATIO })
            && (moved as f64) < time.as_secs_f64() * (witness.rate / SLOW_RATIO).min(TIMEABLE_RATE);
        (is_crawling || (!is_admitted && is_overdue(time, 2.0))).then_some(Symptom::Slow)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// When a link that is given 1 MiB is called stuck, in milliseconds, if within three seconds.
    fn stuck_after(rate: f64, best_rate: f64, answers: bool) -> Option<u64> {
        let mut watch = LinkWatch::default();
        (0..3000).step_by(100).find(|&time| {
            let now = millis(time);
            let landed = ((rate * now.as_secs_f64()) as u64 & !(MIB / 8 - 1)).min(MIB);
            watch.sample_pieces(MIB, landed, now);
            watch.handle_probe_sent(true, now);
            if answers {
                let echo = Echo { sequence: watch.sent, retransmits: 0, paused_micros: 0 };
                watch.handle_echo(&echo, now);
            }
            let witness = Witness { since: Duration::ZERO, until: now, rate: best_rate };
            watch.stall(&witness, true).is_some()
        })
    }

    #[test]
    fn work_that_is_stuck_is_found_within_a_second() {
        assert_eq!(stuck_after(0.0, 25e6, false), Some(400));
        assert_eq!(stuck_after(0.0, 25e6, true), Some(900));
        assert_eq!(stuck_after(250e3, 25e6, true), Some(900));
        assert_eq!(stuck_after(1e6, 1e9, true), Some(400));
    }

    #[test]
    fn a_rail_is_not_stuck_beside_one_that_is_little_better() {
        assert_eq!(stuck_after(2.5e6, 25e6, true), None);
        assert_eq!(stuck_after(250e3, 250e3, false), None);
    }

    #[test]
    fn time_without_a_witness_does_not_count() {
        let mut watch = LinkWatch::default();
        watch.handle_probe_sent(true, Duration::ZERO);
        watch.sample_pieces(MIB, 0, Duration::ZERO);
        let witness = |since| Witness { since: millis(since), until: millis(5000), rate: 1e9 };
        assert_eq!(watch.stall(&witness(4800), true), None);
        assert_eq!(watch.stall(&witness(4600), true), Some(Symptom::Down));
    }
}
