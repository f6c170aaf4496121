//! Decides when to probe a quiet path and when to give it up.

use std::time::Duration;

/// What the owner of a path should do now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LivenessAction {
    /// Nothing.
    Wait,
    /// Send something that the other end must answer.
    Probe,
    /// Fail the path: the oldest probe has had no answer for this long.
    GiveUp(Duration),
}

/// Tells a dead path from a quiet one. It has no clock and does no I/O.
///
/// Times are measured from an origin of the owner's, at which the path is taken to be alive. Only
/// time in which this process runs counts as silence: a long gap between two checks means that it
/// was stopped or starved, which says nothing about the path.
///
/// Most owners need only [`check`](Self::check). One that has further evidence to weigh composes
/// its own check from [`advance`](Self::advance), the `handle_*` calls and the timers.
#[derive(Clone, Debug)]
pub struct Liveness {
    probe_interval: Duration,
    longest_gap: Duration,
    checked_at: Duration,
    silence: Duration,
    since_probe: Duration,
    unanswered: Option<Duration>,
}

impl Liveness {
    /// Probes after each `probe_interval` of silence. A gap between two checks counts for at most
    /// `longest_gap`, which should be well above the owner's usual gap and below its patience.
    pub const fn new(probe_interval: Duration, longest_gap: Duration) -> Self {
        Self {
            probe_interval,
            longest_gap,
            checked_at: Duration::ZERO,
            silence: Duration::ZERO,
            since_probe: Duration::ZERO,
            unanswered: None,
        }
    }

    /// Moves on to `now`. `heard` says whether the path has shown life since the last check, and
    /// `patience` is how long a probe may go unanswered. A probe that it asks for counts as sent.
    pub fn check(&mut self, now: Duration, heard: bool, patience: Duration) -> LivenessAction {
        self.advance(now);
        if heard {
            self.handle_heard();
            return LivenessAction::Wait;
        }
        if let Some(waited) = self.unanswered.filter(|&waited| waited >= patience) {
            return LivenessAction::GiveUp(waited);
        }
        if !self.probe_is_due() {
            return LivenessAction::Wait;
        }
        self.handle_probe_sent();
        LivenessAction::Probe
    }

    /// Runs the timers up to `now`, and returns how much of the gap counted.
    pub fn advance(&mut self, now: Duration) -> Duration {
        let counted = now.saturating_sub(self.checked_at).min(self.longest_gap);
        self.checked_at = now;
        self.silence += counted;
        self.since_probe += counted;
        self.unanswered = self.unanswered.map(|waited| waited + counted);
        counted
    }

    /// The path has shown life, which answers every probe so far.
    pub fn handle_heard(&mut self) {
        self.silence = Duration::ZERO;
        self.since_probe = Duration::ZERO;
        self.unanswered = None;
    }

    /// A probe has left. The wait for an answer runs from the first of a series.
    pub fn handle_probe_sent(&mut self) {
        self.since_probe = Duration::ZERO;
        self.unanswered.get_or_insert_default();
    }

    /// What passed for life was none: the silence has lasted for at least `silence`.
    pub fn backdate_silence(&mut self, silence: Duration) {
        self.silence = self.silence.max(silence);
    }

    /// Whether more than the probe interval has passed since the last probe or sign of life.
    pub fn probe_is_due(&self) -> bool {
        self.since_probe > self.probe_interval
    }

    /// The time since the last sign of life.
    pub fn silence(&self) -> Duration {
        self.silence
    }

    /// The age of the oldest probe that has had no answer.
    pub fn unanswered(&self) -> Option<Duration> {
        self.unanswered
    }
}

#[cfg(test)]
mod tests {
    use super::LivenessAction::{GiveUp, Probe, Wait};
    use super::*;

    const TICK: Duration = Duration::from_millis(100);
    const PATIENCE: Duration = Duration::from_secs(1);

    fn liveness() -> Liveness {
        Liveness::new(Duration::from_millis(150), Duration::from_millis(300))
    }

    #[test]
    fn silence_is_probed_repeatedly_and_then_given_up() {
        let mut liveness = liveness();
        let actions: Vec<_> =
            (1..=12).map(|tick| liveness.check(TICK * tick, false, PATIENCE)).collect();
        assert_eq!(actions.iter().filter(|&&action| action == Probe).count(), 5);
        assert_eq!(actions.iter().position(|&action| action == GiveUp(PATIENCE)), Some(11));
    }

    #[test]
    fn a_path_that_answers_lives_however_rarely_it_is_checked() {
        for gap in [TICK, Duration::from_secs(60)] {
            let mut liveness = liveness();
            let mut probed_at = Vec::new();
            for tick in 1..100 {
                // The answer is seen only at the second check after the probe.
                let heard = probed_at.iter().any(|probe| probe + 2 == tick);
                match liveness.check(gap * tick, heard, PATIENCE) {
                    Probe => probed_at.push(tick),
                    action => assert_eq!(action, Wait),
                }
            }
            assert!(probed_at.len() > 10);
        }
    }

    #[test]
    fn time_in_which_this_process_was_stopped_is_not_silence() {
        let mut liveness = liveness();
        assert_eq!(liveness.check(2 * TICK, false, PATIENCE), Probe);
        assert_eq!(liveness.check(Duration::from_secs(3600), false, PATIENCE), Probe);
        assert_eq!((liveness.silence(), liveness.unanswered()), (5 * TICK, Some(3 * TICK)));
    }
}
