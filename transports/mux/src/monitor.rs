//! Tells a dead path from a peer that is stopped or starved of CPU.
//!
//! Only the peer's process answers pings, so silence alone proves nothing. The path is dead if the
//! silence goes on although the peer has answered on the out-of-band channel.

use std::time::Duration;
use weft_core::Liveness;
use weft_oob::CLOSE_GRACE;

/// A longer gap between two checks is this process's own pause, and is not the peer's silence.
const LONGEST_GAP: Duration = Duration::from_millis(200);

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
    /// while a frame or a put is missing, other traffic does not count as life.
    pub misses_frame: bool,
    pub misses_put: bool,
    /// While a flush is pending, the count of those that have finished.
    pub pending_flush: Option<u64>,
}

/// What a link should do now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Wait,
    Ping,
    /// Ask on the out-of-band channel whether the peer is running.
    RequestStatus,
    /// Check that the peer's host still answers there.
    CheckHost,
    /// Fail: the out-of-band channel has closed.
    HungUp,
    /// Fail: the peer is running, and has been silent for this long.
    TimedOut(Duration),
    /// Fail: this host's own NIC has left a flush unanswered for all of the patience.
    FlushStalled,
}

/// How far the present silence has been looked into.
#[derive(Clone, Copy)]
enum Phase {
    Healthy,
    Pinged,
    StatusRequested,
    PeerIsRunning,
}

pub struct PathMonitor {
    patience: Duration,
    /// Hears everything that shows life. Its probe counts as sent once the peer is known to be
    /// running, since no answer could be expected before.
    path: Liveness,
    /// Hears only the link's own frames. Its probes are the pings.
    frames: Liveness,
    /// [`Activity::transfers`] at the first ping that is still unanswered.
    transfers_at_ping: u64,
    activity: Activity,
    /// For how long flushes have been pending, with none finishing.
    flush_wait: Duration,
    phase: Phase,
    hung_up: bool,
}

impl PathMonitor {
    pub fn new(patience: Duration) -> Self {
        let liveness = Liveness::new(patience / 4, LONGEST_GAP);
        Self {
            patience,
            path: liveness.clone(),
            frames: liveness,
            transfers_at_ping: 0,
            activity: Activity::default(),
            flush_wait: Duration::ZERO,
            phase: Phase::Healthy,
            hung_up: false,
        }
    }

    pub fn on_status_reply(&mut self) {
        if let Phase::StatusRequested = self.phase {
            self.phase = Phase::PeerIsRunning;
            self.path.handle_probe_sent();
        }
    }

    /// The channel had no room for the last [`Action::RequestStatus`].
    pub fn on_request_blocked(&mut self) {
        self.phase = Phase::Pinged;
    }

    /// From now on, silence is measured against [`CLOSE_GRACE`].
    pub fn on_hang_up(&mut self) {
        self.hung_up = true;
        self.path.handle_heard();
    }

    pub fn check(&mut self, now: Duration, activity: Activity) -> Action {
        let elapsed = self.path.advance(now);
        self.frames.advance(now);
        let before = std::mem::replace(&mut self.activity, activity);
        let is_stalled =
            activity.pending_flush.is_some() && activity.pending_flush == before.pending_flush;
        self.flush_wait = if is_stalled { self.flush_wait + elapsed } else { Duration::ZERO };
        if self.flush_wait > self.patience {
            return Action::FlushStalled;
        }
        self.weigh_activity(before);
        self.next_action()
    }

    /// Decides whether what has happened since `before` shows that the path works.
    fn weigh_activity(&mut self, before: Activity) {
        let activity = self.activity;
        let has_frames = activity.frames != before.frames;
        if has_frames {
            self.frames.handle_heard();
        }
        // The age of a ping that more transfers have passed than it can be queued behind.
        let overtaken_ping = self.frames.unanswered().filter(|_| {
            activity.transfers.abs_diff(self.transfers_at_ping) > activity.longest_queue
        });
        let has_transfers = (activity.transfers != before.transfers && overtaken_ping.is_none())
            || activity.reports != before.reports;
        let shows_life = if self.hung_up || activity.misses_frame {
            has_frames
        } else {
            has_transfers || (has_frames && !activity.misses_put)
        };
        if shows_life {
            self.path.handle_heard();
            self.phase = Phase::Healthy;
        }
        if let Some(age) = overtaken_ping.filter(|_| !self.hung_up) {
            self.path.backdate_silence(age.min(self.patience / 2));
        }
    }

    fn next_action(&mut self) -> Action {
        let silence = self.path.silence();
        let limit = self.patience / 2 + self.activity.grace;
        if self.hung_up && silence > CLOSE_GRACE {
            return Action::HungUp;
        }
        if self.path.unanswered().is_some_and(|waited| waited > limit) {
            return Action::TimedOut(silence);
        }
        match self.phase {
            // Other links' transfers must not keep this one from pinging: if its last frame was
            // lost, only a later one shows the peer so.
            Phase::Healthy if silence > self.patience / 4 || self.frames.probe_is_due() => {
                if self.frames.unanswered().is_none() {
                    self.transfers_at_ping = self.activity.transfers;
                }
                self.frames.handle_probe_sent();
                self.phase = Phase::Pinged;
                Action::Ping
            }
            Phase::Pinged if silence > self.patience / 2 => {
                self.phase = Phase::StatusRequested;
                Action::RequestStatus
            }
            Phase::StatusRequested => Action::CheckHost,
            _ => Action::Wait,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks every 100 ms for a minute, and returns the tick at which the link failed.
    fn fails_at(mut each: impl FnMut(&mut PathMonitor, u32, Action, &mut Activity)) -> Option<u32> {
        let (mut monitor, mut activity) =
            (PathMonitor::new(Duration::from_secs(2)), Activity::default());
        (1..600).find(|&tick| {
            let action = monitor.check(Duration::from_millis(100) * tick, activity);
            each(&mut monitor, tick, action, &mut activity);
            matches!(action, Action::HungUp | Action::TimedOut(_))
        })
    }

    #[test]
    fn a_peer_that_answers_pings_or_is_stopped_never_fails() {
        assert_eq!(
            fails_at(|_, _, action, activity| activity.frames += u64::from(action == Action::Ping)),
            None
        );
        assert_eq!(fails_at(|_, _, _, _| {}), None);
    }

    #[test]
    fn a_running_peer_that_is_not_heard_fails_after_the_patience() {
        assert_eq!(fails_at(|monitor, _, _, _| monitor.on_status_reply()), Some(22));
    }

    #[test]
    fn other_links_transfers_keep_a_link_alive_and_do_not_stop_its_pings() {
        let mut pings = 0;
        let busy_neighbours = |monitor: &mut PathMonitor, _, action, activity: &mut Activity| {
            monitor.on_status_reply();
            (activity.transfers, activity.longest_queue) = (activity.transfers + 1, 1000);
            pings += u32::from(action == Action::Ping);
        };
        assert_eq!((fails_at(busy_neighbours), pings), (None, 99));
    }

    #[test]
    fn transfers_that_a_ping_cannot_be_queued_behind_keep_no_link_alive() {
        let one_way_only = |monitor: &mut PathMonitor, _, _, activity: &mut Activity| {
            monitor.on_status_reply();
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
