//! Whether a peer can be reached, and what to say when it cannot.

use super::outage::{Outage, Verdict};
use super::remote::Remote;
use crate::corruption;
use crate::flow::Unfinished;
use crate::host::Host;
use crate::ids::RailId;
use crate::rails::dialer::Dialer;
use crate::throttle::Topic;
use std::time::Duration;
use weft_core::fabric::{Fabric, Link};
use weft_core::{DeviceId, Error, ErrorKind, error, info, warn};

/// A link can take this long to find that its packets are being dropped.
const SLOWEST_DETECTION: Duration = Duration::from_secs(10);

/// Why a link is given up.
pub enum Loss {
    Failed(Error),
    /// Bytes changed on it.
    Corrupt(Error),
    /// One end dropped it on purpose, as to end its access to an aborted flow's memory. Its path works.
    Fenced,
}

impl Loss {
    /// The corruption that this end's `link` has found, if any.
    pub fn corruption_on(&self, link: &impl Link) -> Option<Error> {
        match self {
            Self::Failed(cause) | Self::Corrupt(cause) => corruption::found_by(link, Some(cause)),
            Self::Fenced => corruption::found_by(link, None),
        }
    }
}

/// What must fail, now that there is no hope of a working link.
pub enum GiveUp {
    /// The flows that are waiting for one. Idle ones may yet see the path come back.
    Waiting(Error),
    /// The flows whose buffers the link held, since it cannot say which it was unable to use. With
    /// none, the whole peer, since a new link would fail alike.
    Transferring(Error),
    All(Error),
}

/// Links that fail one after another with no message finishing in between.
struct Streak {
    since: Duration,
    last: Duration,
    messages: u64,
}

#[derive(Default)]
pub struct Health {
    outage: Option<Outage>,
    streak: Option<Streak>,
    /// Each rail's last loss of a link, oldest first, until the peer has recovered from them.
    losses: Vec<(RailId, DeviceId, String)>,
    /// When bytes last changed on the way, and on which path.
    corruption: Option<(Duration, String)>,
}

/// What the flows were doing when a link failed.
pub struct Traffic {
    /// How many messages they have finished.
    pub messages: u64,
    /// Some need a link in order to go on.
    pub has_pending: bool,
    /// The loss is not worth a warning, since all are closed, it has had one, or the rail is known
    /// to be sick.
    pub is_expected: bool,
}

impl Health {
    pub fn handle_link_failed<F: Fabric>(
        &mut self,
        host: &Host<F>,
        (rail, device, path): (RailId, DeviceId, &str),
        cause: &Error,
        traffic: Traffic,
    ) -> Option<GiveUp> {
        let loss = describe_loss(path, cause);
        if matches!(cause.kind(), ErrorKind::Argument | ErrorKind::Usage | ErrorKind::Internal) {
            return Some(GiveUp::Transferring(Error::new(cause.kind(), loss)));
        }
        let (now, timeout) = (host.now(), host.settings.timeout);
        // A fault that every new link repeats would otherwise look like an endless recovery.
        let gap = (timeout / 4).max(SLOWEST_DETECTION);
        let continues = |streak: &Streak| {
            traffic.has_pending && streak.messages == traffic.messages && now < streak.last + gap
        };
        let since = self.streak.take().filter(continues).map_or(now, |streak| streak.since);
        if now > since + timeout {
            let hint = if corruption::is_named_in(&loss) {
                String::new()
            } else {
                self.recent_corruption(host).unwrap_or("; the peer's log may say why".into())
            };
            let error = error!(
                Remote,
                "every new link failed for {timeout:?} (WEFT_TIMEOUT); {loss}{hint}"
            );
            return Some(GiveUp::Waiting(error));
        }
        self.streak = Some(Streak { since, last: now, messages: traffic.messages });
        // A peer that exits looks the same at first, so the warning waits for the recovery.
        if !traffic.is_expected {
            self.note_loss(rail, device, loss);
        }
        None
    }

    /// This end has found that bytes changed on `path`.
    pub fn report_corruption<F: Fabric>(
        &mut self,
        host: &Host<F>,
        (device, path): (DeviceId, String),
        cause: &Error,
    ) {
        corruption::report(host, device, &describe_loss(&path, cause));
        self.note_corruption(path, host.now());
    }

    /// Keeps `path` for the errors that may follow.
    pub fn note_corruption(&mut self, path: String, now: Duration) {
        self.corruption = Some((now, path));
    }

    /// A clause to end an error with, if corruption may have led to it.
    fn recent_corruption<F: Fabric>(&self, host: &Host<F>) -> Option<String> {
        let (at, path) = self.corruption.as_ref()?;
        let is_recent = host.now() < *at + host.settings.timeout + SLOWEST_DETECTION;
        is_recent.then(|| format!("; before that, bytes changed on the way, on {path}"))
    }

    /// Keeps `loss` for the warning of the next [recovery](Self::handle_recovered).
    pub fn note_loss(&mut self, rail: RailId, device: DeviceId, loss: String) {
        info!("{loss}");
        self.forget_loss(rail);
        self.losses.push((rail, device, loss));
    }

    /// A new epoch has begun, over `devices`.
    pub fn handle_recovered<F: Fabric>(
        &mut self,
        host: &Host<F>,
        devices: impl Iterator<Item = DeviceId>,
    ) {
        if self.losses.is_empty() {
            return;
        }
        let names = devices.map(|device| host.device_name(device)).collect::<Vec<_>>().join(", ");
        for (_, device, loss) in self.losses.drain(..) {
            if host.may_warn(Topic::Loss(device)) {
                warn!("{loss}; no data was lost, and traffic goes on over {names}");
            }
        }
    }

    /// The remote process has just answered.
    pub fn handle_answer(&mut self) {
        self.outage = None;
    }

    /// How long the peer has had no link.
    pub fn outage(&mut self, now: Duration) -> Duration {
        now.saturating_sub(self.outage.get_or_insert_with(|| Outage::new(now)).since)
    }

    /// Whether it has had no link for longer than the timeout.
    pub fn has_timed_out<F: Fabric>(&self, host: &Host<F>) -> bool {
        self.outage.as_ref().is_some_and(|outage| host.now() > outage.since + host.settings.timeout)
    }

    /// The other end had fenced the link that `rail` last lost.
    pub fn forget_loss(&mut self, rail: RailId) {
        self.losses.retain(|&(lost, ..)| lost != rail);
    }

    /// Decides what it means that the peer has no link. `waiting` is what waits for one.
    pub fn check_timeout<'a, F: Fabric>(
        &mut self,
        host: &Host<F>,
        remote: &Remote,
        dialers: impl Iterator<Item = &'a Dialer<F>> + Clone,
        waiting: Option<Unfinished>,
    ) -> Option<GiveUp> {
        let (now, timeout) = (host.now(), host.settings.timeout);
        let outage = self.outage.get_or_insert_with(|| Outage::new(now));
        let verdict = outage.assess(dialers.clone(), now, timeout);
        let is_gone = match verdict {
            Verdict::Gone => true,
            // A peer that has had a link had the right settings, so these answers are not its own.
            Verdict::Mismatched if !remote.is_established() => false,
            // With nothing waiting, an outage harms nobody yet and may still end.
            Verdict::Unreachable if waiting.is_some() => false,
            Verdict::Late => {
                warn_of_late_process(host, remote);
                return None;
            }
            Verdict::Mismatched | Verdict::Unreachable | Verdict::Undecided => return None,
        };
        let attempt = |dialer: &Dialer<F>| {
            let (device, to) = (host.device_name(dialer.route.device), &dialer.route.peer);
            let outcome = dialer.last_error.as_ref().map_or("no answer".into(), Error::to_string);
            format!(
                "{device} to {} ({outcome})",
                host.fabric.describe_from(dialer.route.device, to)
            )
        };
        let is_running = dialers.clone().any(|dialer| dialer.is_unknown_to_peer);
        let tried = dialers.map(attempt).collect::<Vec<_>>().join(", ");
        let Unfinished { requests, bytes } = waiting.unwrap_or_default();
        let pending = format!("{bytes} bytes outstanding in {requests} messages");
        let hint = self.recent_corruption(host).unwrap_or_default();
        Some(match (remote.is_established(), is_gone) {
            (true, true) if is_running => GiveUp::All(error!(
                Remote,
                "{remote} has dropped the connection or has restarted, with {pending}; tried {tried}; look for an abort or an earlier error in its log{hint}"
            )),
            (true, true) => GiveUp::All(error!(
                Remote,
                "{remote} is gone, with {pending}; tried {tried}; look for a crash or an earlier error in its log{hint}"
            )),
            (true, false) => GiveUp::Waiting(error!(
                Remote,
                "every path to {remote} has been dead for {timeout:?} (WEFT_TIMEOUT), with {pending}; tried {tried}; check those links{hint}"
            )),
            (false, true) => GiveUp::All(error!(
                Remote,
                "cannot connect to {remote}, whose listener is gone or hidden by a firewall; tried {tried}"
            )),
            (false, false) if verdict == Verdict::Mismatched => {
                GiveUp::All(error!(Usage, "cannot connect to {remote}; tried {tried}"))
            }
            (false, false) => GiveUp::All(error!(
                Remote,
                "cannot connect to {remote} in {timeout:?} (WEFT_TIMEOUT); tried {tried}; test the path with `weft doctor --listen` and `--connect`{hint}"
            )),
        })
    }
}

pub fn describe_loss(path: &str, cause: &Error) -> String {
    format!("lost {path}: {cause}")
}

pub fn warn_of_late_process<F: Fabric>(host: &Host<F>, remote: &Remote) {
    if host.may_warn(Topic::Waiting) {
        warn!(
            "the host of {remote} has taken our call, but the process has not answered for {:?}; \
             still waiting, so check whether it is stopped",
            host.settings.timeout
        );
    }
}
