//! Decides when to probe a quiet link, and when to give it up. It has no clock and does no I/O.

use std::time::Duration;

/// A link that is quiet gets a heartbeat this often. Each also makes the peer's NIC ask again for
/// one that was lost, long before the sender's NIC would repeat it.
const INTERVAL: Duration = Duration::from_millis(150);

#[derive(Debug, PartialEq)]
pub enum Advice {
    Wait,
    Beat,
    GiveUp,
}

#[derive(Default)]
pub struct Heartbeat {
    checked: Duration,
    since_beat: Duration,
    /// For how long the first of the current beats has had no answer.
    unanswered: Option<Duration>,
}

impl Heartbeat {
    /// `heard` says whether any work has completed since the last check.
    pub fn check(&mut self, now: Duration, heard: bool, patience: Duration) -> Advice {
        // A long gap means that this process was stopped, which is not the peer's fault.
        let step = now.saturating_sub(std::mem::replace(&mut self.checked, now)).min(2 * INTERVAL);
        if heard {
            (self.since_beat, self.unanswered) = (Duration::ZERO, None);
            return Advice::Wait;
        }
        self.since_beat += step;
        self.unanswered = self.unanswered.map(|waited| waited + step);
        if self.unanswered.is_some_and(|waited| waited >= patience) {
            return Advice::GiveUp;
        }
        if self.since_beat < INTERVAL {
            return Advice::Wait;
        }
        self.since_beat = Duration::ZERO;
        self.unanswered.get_or_insert_default();
        Advice::Beat
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(1);

    #[test]
    fn silence_is_probed_repeatedly_and_then_given_up() {
        let mut heartbeat = Heartbeat::default();
        let mut check = |tick| heartbeat.check(Duration::from_millis(100) * tick, false, PATIENCE);
        let advice: Vec<_> = (1..=12).map(&mut check).collect();
        assert_eq!(advice.iter().filter(|&advice| *advice == Advice::Beat).count(), 5);
        assert_eq!(advice.iter().position(|advice| *advice == Advice::GiveUp), Some(11));
    }

    #[test]
    fn a_link_that_answers_lives_however_rarely_it_is_checked() {
        for gap in [Duration::from_millis(100), Duration::from_secs(60)] {
            let (mut heartbeat, mut beats) = (Heartbeat::default(), Vec::new());
            for tick in 1..100 {
                // The answer is seen only at the second check after the beat.
                let heard = beats.contains(&(tick - 1));
                match heartbeat.check(gap * tick, heard, PATIENCE) {
                    Advice::Beat => beats.push(tick + 1),
                    advice => assert_eq!(advice, Advice::Wait),
                }
            }
            assert!(beats.len() > 10);
        }
    }
}
