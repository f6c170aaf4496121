//! Tells a dead path from a late peer, by whether the peer's *kernel* acknowledges what is sent.
//!
//! The control socket serves for that while the peer's window is open: any bytes in flight are a
//! probe, and a ping frame stands in when there are none. A peer that has stopped reading closes
//! its window, and TCP then asks after it ever more rarely. For that time the end that dialled
//! opens a *probe connection*, which carries nothing else.

use crate::connector::Connector;
use crate::preamble::{Greeting, LinkId, Preamble};
use crate::socket::{Connected, ConnectionState, Progress, SendStatus};
use crate::stall::SendWatch;
use std::time::Duration;
use weft_core::{Liveness, Result, error};

/// One `tend` pings and the next sees the answer, so this gives five pings a second.
const PING_INTERVAL: Duration = Duration::from_millis(50);
/// A longer time between two checks means that this process was not running.
const LONGEST_GAP: Duration = Duration::from_millis(500);
/// The least time between two attempts to open a probe connection.
const PROBE_RETRY: Duration = Duration::from_secs(1);

struct ProbeConnection {
    socket: Connected,
    /// `None` once it is sent.
    greeting: Option<Greeting>,
}

pub struct PathWatch {
    liveness: Liveness,
    pub patience: Duration,
    /// What the control socket had achieved at the last check.
    progress: Progress,
    /// The control socket holds bytes that the peer has had no room for since the check before.
    is_blocked: bool,
    stall: SendWatch,
    probe: Option<Box<ProbeConnection>>,
    next_probe_attempt: Duration,
}

impl PathWatch {
    pub fn new(patience: Duration) -> Self {
        Self {
            liveness: Liveness::new(PING_INTERVAL, LONGEST_GAP),
            patience,
            progress: Progress::default(),
            is_blocked: false,
            stall: SendWatch::default(),
            probe: None,
            next_probe_attempt: Duration::ZERO,
        }
    }

    /// Weighs the status of the `control` socket, and fails if the path is dead. `way_to_listener`
    /// is `None` at the end that accepted.
    pub fn check(
        &mut self,
        now: Duration,
        control: &SendStatus,
        way_to_listener: Option<(&Connector, LinkId)>,
    ) -> Result<()> {
        self.liveness.advance(now);
        let has_progressed =
            std::mem::replace(&mut self.progress, control.progress) != control.progress;
        self.is_blocked = control.is_window_closed && !has_progressed;
        if control.state == ConnectionState::Ended {
            // A poll reports why, after the last notes. This is for an owner that only tends.
            self.liveness.handle_probe_sent();
        } else if self.is_blocked {
            self.check_probe_connection(now, way_to_listener);
        } else {
            self.probe = None;
            self.weigh(control, has_progressed);
        }
        if let Some(waited) = self.liveness.unanswered().filter(|&it| it >= self.patience) {
            return Err(error!(Remote, "the peer's host has not answered for {waited:.1?}"));
        }
        self.stall.check(control, now, self.patience)
    }

    fn weigh(&mut self, status: &SendStatus, has_progressed: bool) {
        let is_answered = status.unacknowledged == 0 && self.liveness.unanswered().is_some();
        if has_progressed || is_answered {
            self.liveness.handle_heard();
        }
        if status.unacknowledged > 0 {
            self.liveness.handle_probe_sent();
        }
    }

    fn check_probe_connection(&mut self, now: Duration, way: Option<(&Connector, LinkId)>) {
        let Some(status) =
            way.and_then(|(connector, link)| self.probe_status(now, connector, link))
        else {
            // A firewall or a full backlog can keep a probe out on a live path, so silence proves
            // nothing. The kernel's own probes of the window are left, which `stall` watches.
            return self.liveness.handle_heard();
        };
        self.weigh(&status, false);
        if self.ping_is_due()
            && let Some(probe) = &self.probe
        {
            // A failure shows in the next status.
            let _ = probe.socket.send_with_flags(&[0], libc::MSG_NOSIGNAL);
            self.liveness.handle_probe_sent();
        }
    }

    /// Opens or advances the probe connection. `None` while it cannot vouch for the path.
    fn probe_status(
        &mut self,
        now: Duration,
        connector: &Connector,
        link: LinkId,
    ) -> Option<SendStatus> {
        if self.probe.is_none() && now >= self.next_probe_attempt {
            self.next_probe_attempt = now + PROBE_RETRY;
            let greeting = Greeting::new(Preamble::Probe { link }, connector.key.as_ref()).ok()?;
            let socket = connector.connect().ok()?;
            self.probe = Some(ProbeConnection { socket, greeting: Some(greeting) }.into());
        }
        let mut probe = self.probe.take()?;
        // Its pings say nothing, so it has no use for a wire.
        if let Some(greeting) = &mut probe.greeting
            && greeting.send(&probe.socket).ok()?.is_some()
        {
            probe.greeting = None;
        }
        let status = probe.greeting.is_none().then(|| SendStatus::of(&probe.socket));
        let is_spent = |it: &SendStatus| it.state != ConnectionState::Open || it.is_window_closed;
        if status.as_ref().is_some_and(is_spent) {
            return None;
        }
        self.probe = Some(probe);
        status
    }

    /// Whether the path has been silent for a while, with nothing awaiting an answer.
    pub fn ping_is_due(&self) -> bool {
        self.liveness.unanswered().is_none() && self.liveness.probe_is_due()
    }

    pub fn handle_ping_sent(&mut self) {
        self.liveness.handle_probe_sent();
    }

    /// Whether it has nothing to wait for. The kernel's keepalive works only then.
    pub fn is_quiet(&self) -> bool {
        self.liveness.unanswered().is_none() && !self.is_blocked
    }
}
