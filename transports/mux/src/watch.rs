//! Tells a dead path from a peer that is stopped or starved of CPU.
//!
//! Only the peer's process answers pings, so silence alone proves nothing. The path is dead if the
//! silence goes on although the peer has answered on the side channel.

use std::time::Duration;
use weft_core::{Result, error};

/// A longer gap between two looks is this process's own pause, and is not the peer's silence.
const LONGEST_STEP: Duration = Duration::from_millis(200);
/// After the side channel closes, the peer's last notes get this long to arrive.
const LAST_WORDS: Duration = Duration::from_millis(150);

/// What a link should do now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Rest,
    Ping,
    /// Ask on the side channel whether the peer is running.
    Ask,
    /// Check that the peer's host still answers there.
    Probe,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Calm,
    Pinged,
    Asked,
    /// The peer was running when the silence was this long.
    Answered(Duration),
}

#[derive(Default)]
pub struct Watch {
    patience: Duration,
    looked: Duration,
    signs: u64,
    silence: Duration,
    stage: Stage,
    hung_up: bool,
}

impl Watch {
    pub fn new(patience: Duration) -> Self {
        Self { patience, ..Self::default() }
    }

    pub fn on_answer(&mut self) {
        if let Stage::Asked = self.stage {
            self.stage = Stage::Answered(self.silence);
        }
    }

    pub fn on_hang_up(&mut self) {
        (self.hung_up, self.silence) = (true, Duration::ZERO);
    }

    /// `signs` changes whenever the path shows life.
    pub fn look(&mut self, now: Duration, signs: u64) -> Result<Step> {
        self.silence +=
            now.saturating_sub(std::mem::replace(&mut self.looked, now)).min(LONGEST_STEP);
        if std::mem::replace(&mut self.signs, signs) != signs {
            (self.silence, self.stage) = (Duration::ZERO, Stage::Calm);
        }
        let (silence, patience) = (self.silence, self.patience);
        let step;
        (self.stage, step) = match self.stage {
            _ if self.hung_up && silence > LAST_WORDS => {
                return Err(error!(Remote, "the peer has exited, or has dropped the link"));
            }
            Stage::Answered(then) if silence > then + patience / 2 => {
                return Err(error!(
                    Remote,
                    "the peer is running, but was not heard for {silence:.1?}"
                ));
            }
            Stage::Calm if silence > patience / 4 => (Stage::Pinged, Step::Ping),
            Stage::Pinged if silence > patience / 2 => (Stage::Asked, Step::Ask),
            Stage::Asked => (Stage::Asked, Step::Probe),
            stage => (stage, Step::Rest),
        };
        Ok(step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Looks every 100 ms for a minute, and returns the tick at which the link failed.
    fn fails_at(mut each: impl FnMut(&mut Watch, u32, Step) -> u64) -> Option<u32> {
        let (mut watch, mut signs) = (Watch::new(Duration::from_secs(2)), 0);
        (1..600).find(|&tick| {
            let step = watch.look(Duration::from_millis(100) * tick, signs);
            step.map(|step| signs += each(&mut watch, tick, step)).is_err()
        })
    }

    #[test]
    fn a_peer_that_answers_pings_or_is_stopped_never_fails() {
        assert_eq!(fails_at(|_, _, step| (step == Step::Ping).into()), None);
        assert_eq!(fails_at(|_, _, _| 0), None);
    }

    #[test]
    fn a_running_peer_that_is_not_heard_fails_after_the_patience() {
        let answer = |watch: &mut Watch, _, _| {
            watch.on_answer();
            0
        };
        assert_eq!(fails_at(answer), Some(22));
    }

    #[test]
    fn a_hang_up_waits_for_the_last_notes() {
        let talk_until_10 = |watch: &mut Watch, tick, _| {
            if tick == 5 {
                watch.on_hang_up();
            }
            u64::from(tick < 10)
        };
        assert_eq!(fails_at(talk_until_10), Some(12));
    }
}
