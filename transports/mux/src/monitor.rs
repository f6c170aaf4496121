//! Tells a dead path from a peer that is stopped or starved of CPU.
//!
//! Only the peer's process answers pings, so silence alone proves nothing. The path is dead if the
//! silence goes on although the peer has answered on the out-of-band channel.

use std::time::Duration;

/// A longer gap between two looks is this process's own pause, and is not the peer's silence.
const LONGEST_STEP: Duration = Duration::from_millis(200);
/// After the out-of-band channel closes, the peer's last notes get this long to arrive.
const CLOSE_GRACE: Duration = Duration::from_millis(150);

/// What shows that a link's path works.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// Counts the link's frames that arrived in order.
    pub frames: u64,
    /// Counts the puts that any link finished with this peer. A ping may be queued behind them.
    pub transfers: u64,
    /// How many it can be queued behind. Any more are no sign: they may go one way while the other
    /// is blocked.
    pub longest_queue: u64,
    /// Counts the peer's reports of finished writes. They need no such bound: a peer that gets no
    /// frame through soon has no buffer left to write to.
    pub reports: u64,
    /// How much longer than the patience a silence may last, on a path that is known to be slow.
    pub grace: Duration,
    /// A library that reconnects by itself can lose what was under way, and tell neither end. So
    /// what gets through while a frame or a put is missing is no sign that it will come.
    pub misses_frame: bool,
    pub misses_put: bool,
    /// While a flush is pending, the count of those that have finished.
    pub pending_flush: Option<u64>,
}

/// What a link should do now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Rest,
    Ping,
    /// Ask on the out-of-band channel whether the peer is running.
    Ask,
    /// Check that the peer's host still answers there.
    Probe,
    /// Fail: the out-of-band channel has closed.
    HungUp,
    /// Fail: the peer is running, and has been silent for this long.
    Unheard(Duration),
    /// Fail: this host's own NIC has left a flush unanswered for all of the patience.
    FlushStalled,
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
pub struct PathMonitor {
    patience: Duration,
    looked: Duration,
    activity: Activity,
    silence: Duration,
    /// The time since the link's own last frame or ping.
    since_frame: Duration,
    /// The age of the first ping since the link's last frame, and the count of transfers then.
    unanswered: Option<(Duration, u64)>,
    /// For how long flushes have been pending, with none finishing.
    flush_wait: Duration,
    stage: Stage,
    hung_up: bool,
}

impl PathMonitor {
    pub fn new(patience: Duration) -> Self {
        Self { patience, ..Self::default() }
    }

    pub fn on_answer(&mut self) {
        if let Stage::Asked = self.stage {
            self.stage = Stage::Answered(self.silence);
        }
    }

    /// The last [`Action::Ask`] could not be taken.
    pub fn ask_again(&mut self) {
        self.stage = Stage::Pinged;
    }

    pub fn on_hang_up(&mut self) {
        (self.hung_up, self.silence) = (true, Duration::ZERO);
    }

    pub fn look(&mut self, now: Duration, activity: Activity) -> Action {
        let step = now.saturating_sub(std::mem::replace(&mut self.looked, now)).min(LONGEST_STEP);
        let before = std::mem::replace(&mut self.activity, activity);
        let is_stalled =
            activity.pending_flush.is_some() && activity.pending_flush == before.pending_flush;
        self.flush_wait = if is_stalled { self.flush_wait + step } else { Duration::ZERO };
        if self.flush_wait > self.patience {
            return Action::FlushStalled;
        }
        let has_frames = activity.frames != before.frames;
        self.unanswered =
            self.unanswered.filter(|_| !has_frames).map(|(age, then)| (age + step, then));
        let overtaken = self
            .unanswered
            .filter(|(_, then)| activity.transfers.abs_diff(*then) > activity.longest_queue);
        let has_transfers = (activity.transfers != before.transfers && overtaken.is_none())
            || activity.reports != before.reports;
        let shows_life = if self.hung_up || activity.misses_frame {
            has_frames
        } else {
            has_transfers || (has_frames && !activity.misses_put)
        };
        self.silence += step;
        self.since_frame = if has_frames { Duration::ZERO } else { self.since_frame + step };
        if shows_life {
            (self.silence, self.stage) = (Duration::ZERO, Stage::Calm);
        }
        if let Some((age, _)) = overtaken.filter(|_| !self.hung_up) {
            self.silence = self.silence.max(age.min(self.patience / 2));
        }
        let (silence, patience) = (self.silence, self.patience);
        match self.stage {
            _ if self.hung_up && silence > CLOSE_GRACE => Action::HungUp,
            Stage::Answered(then) if silence > then + patience / 2 + activity.grace => {
                Action::Unheard(silence)
            }
            // Other links' transfers must not keep this one from pinging: if its last frame was
            // lost, only a later one shows the peer so.
            Stage::Calm if silence.max(self.since_frame) > patience / 4 => {
                (self.stage, self.since_frame) = (Stage::Pinged, Duration::ZERO);
                self.unanswered.get_or_insert((Duration::ZERO, activity.transfers));
                Action::Ping
            }
            Stage::Pinged if silence > patience / 2 => {
                self.stage = Stage::Asked;
                Action::Ask
            }
            Stage::Asked => Action::Probe,
            _ => Action::Rest,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Looks every 100 ms for a minute, and returns the tick at which the link failed.
    fn fails_at(mut each: impl FnMut(&mut PathMonitor, u32, Action, &mut Activity)) -> Option<u32> {
        let (mut monitor, mut activity) =
            (PathMonitor::new(Duration::from_secs(2)), Activity::default());
        (1..600).find(|&tick| {
            let step = monitor.look(Duration::from_millis(100) * tick, activity);
            each(&mut monitor, tick, step, &mut activity);
            matches!(step, Action::HungUp | Action::Unheard(_))
        })
    }

    #[test]
    fn a_peer_that_answers_pings_or_is_stopped_never_fails() {
        assert_eq!(
            fails_at(|_, _, step, activity| activity.frames += u64::from(step == Action::Ping)),
            None
        );
        assert_eq!(fails_at(|_, _, _, _| {}), None);
    }

    #[test]
    fn a_running_peer_that_is_not_heard_fails_after_the_patience() {
        assert_eq!(fails_at(|monitor, _, _, _| monitor.on_answer()), Some(22));
    }

    #[test]
    fn other_links_transfers_keep_a_link_alive_and_do_not_stop_its_pings() {
        let mut pings = 0;
        let busy_neighbours = |monitor: &mut PathMonitor, _, step, activity: &mut Activity| {
            monitor.on_answer();
            (activity.transfers, activity.longest_queue) = (activity.transfers + 1, 1000);
            pings += u32::from(step == Action::Ping);
        };
        assert_eq!((fails_at(busy_neighbours), pings), (None, 99));
    }

    #[test]
    fn transfers_that_a_ping_cannot_be_queued_behind_keep_no_link_alive() {
        let one_way_only = |monitor: &mut PathMonitor, _, _, activity: &mut Activity| {
            monitor.on_answer();
            (activity.transfers, activity.longest_queue) = (activity.transfers + 10, 100);
        };
        assert!(matches!(fails_at(one_way_only), Some(20..=32)));
    }

    #[test]
    fn a_hang_up_waits_for_the_last_notes() {
        let talk_until_10 = |monitor: &mut PathMonitor, tick, _, activity: &mut Activity| {
            if tick == 5 {
                monitor.on_hang_up();
            }
            activity.frames += u64::from(tick < 10);
        };
        assert_eq!(fails_at(talk_until_10), Some(12));
    }
}
