//! What both ends track alike: who the peer is, whether it can be reached, and how it all ends.

use super::{Mailbox, Role};
use crate::flow::{Activity, Fault, Unfinished};
use crate::host::{Host, Topic};
use crate::rails::dialer::Dialer;
use crate::rails::topology::Candidate;
use crate::service::TICK;
use crate::status::Counters;
use crate::switchboard::Seat;
use crate::wire::Secret;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use weft_core::fabric::{Address, Fabric};
use weft_core::{DeviceId, Error, ErrorKind, Result, error, info, lock, warn};

/// After one rail is refused, the others get this long to show that the peer exists.
const SECOND_OPINION: Duration = Duration::from_millis(750);

/// A link can take this long to find that its packets are being dropped.
const SLOWEST_DETECTION: Duration = Duration::from_secs(10);

/// Links that fail one after another with no message finishing in between.
struct Streak {
    since: Duration,
    last: Duration,
    messages: u64,
}

pub struct Life<F: Fabric> {
    pub role: Role,
    pub id: Secret,
    pub candidates: Vec<Candidate>,
    pub peer_name: String,
    pub peer_address: String,
    /// The peer has answered at least once.
    pub is_established: bool,
    pub failure: Option<Error>,
    pub counters: Counters,
    pub mailbox: Arc<Mailbox<F>>,
    closed_at: Option<Duration>,
    /// Since when there has been no link and no other sign of the peer.
    outage_since: Option<Duration>,
    judged_at: Duration,
    streak: Option<Streak>,
    /// The last loss of a link, until the connection has recovered from it.
    last_loss: Option<String>,
    unsettled_until: Duration,
    tended_at: Duration,
    sampled_at: Duration,
    /// When the end was last idle or finished a message, and its message count then.
    last_progress: (Duration, u64),
    pub host: Arc<Host<F>>,
}

impl<F: Fabric> Life<F> {
    pub fn new(host: &Arc<Host<F>>, role: Role, id: Secret, seat: Seat, peer: &Address) -> Self {
        let mailbox = Mailbox {
            arrivals: Mutex::default(),
            introduction: seat.introduction,
            open: true.into(),
            closed: false.into(),
            unsettled: true.into(),
        };
        let now = host.now();
        Self {
            role,
            id,
            candidates: seat.candidates,
            peer_name: "the peer".into(),
            peer_address: host.fabric.describe(peer),
            is_established: role == Role::Receiver,
            failure: None,
            counters: Counters::default(),
            mailbox: Arc::new(mailbox),
            closed_at: None,
            outage_since: None,
            judged_at: now,
            streak: None,
            last_loss: None,
            unsettled_until: host.hurry(),
            tended_at: now,
            sampled_at: now,
            last_progress: (now, 0),
            host: Arc::clone(host),
        }
    }

    fn peer(&self) -> String {
        format!("{} at {}", self.peer_name, self.peer_address)
    }

    /// Fails if the connection has ended.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(self.surface(failure)))
    }

    #[cold]
    fn surface(&self, failure: &Error) -> Error {
        if self.host.settings.abort_on_failure {
            warn!("{failure}; aborting, as WEFT_ABORT_ON_FAILURE asks");
            std::process::abort();
        }
        failure.clone()
    }

    #[inline]
    pub fn count_message(&mut self, bytes: usize) {
        self.counters.messages += 1;
        self.counters.bytes += bytes as u64;
    }

    pub fn end(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.mailbox.open.store(false, Relaxed);
        self.mailbox.unsettled.store(false, Relaxed);
        lock(&self.mailbox.arrivals).clear();
    }

    pub fn explain(&self, fault: Fault) -> Error {
        let peer = self.peer();
        match fault {
            Fault::Oversize { len, room } => error!(
                Usage,
                "a message of {len} bytes {} {peer} does not fit its receive of {room} bytes; \
                 check that all ranks call the same collective with the same count and type, and \
                 have the same NCCL_PROTO, NCCL_ALGO and NCCL_BUFFSIZE",
                if self.role == Role::Sender { "to" } else { "from" }
            ),
            Fault::Other(cause) => {
                Error::new(cause.kind(), format!("connection with {peer}: {cause}"))
            }
        }
    }

    pub fn peer_closed(&self) -> Error {
        error!(
            Remote,
            "{} closed the connection; look for an earlier error in its log",
            self.peer()
        )
    }

    pub fn begin_closing(&mut self) {
        self.closed_at = Some(self.host.now());
        self.mailbox.closed.store(true, Relaxed);
        self.unsettle();
    }

    #[inline]
    pub fn is_closing(&self) -> bool {
        self.closed_at.is_some()
    }

    pub fn has_lingered(&self, now: Duration) -> bool {
        self.closed_at.is_some_and(|closed| now > closed + self.host.settings.timeout)
    }

    /// Asks for frequent visits for a while.
    pub fn unsettle(&mut self) {
        self.unsettled_until = self.host.hurry();
        self.mailbox.ring();
    }

    pub fn settle(&mut self) {
        self.unsettled_until = Duration::ZERO;
    }

    pub fn update_urgency(&mut self, now: Duration) {
        self.mailbox.unsettled.store(now < self.unsettled_until, Relaxed);
    }

    /// Whether the links are due for their periodic care.
    pub fn should_tend(&mut self, now: Duration) -> bool {
        let due = now >= self.tended_at + TICK / 2;
        if due {
            self.tended_at = now;
        }
        due
    }

    pub fn sample(&mut self, activity: Activity, now: Duration) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.sampled_at, now));
        match activity {
            Activity::Idle => {}
            Activity::WaitingForPeer => self.counters.waiting_for_peer += elapsed,
            Activity::Moving => self.counters.on_the_wire += elapsed,
        }
        if activity == Activity::Idle || self.last_progress.1 != self.counters.messages {
            self.last_progress = (now, self.counters.messages);
        }
    }

    pub fn stalled_for(&self) -> Duration {
        self.sampled_at.saturating_sub(self.last_progress.0)
    }

    /// Notes the loss of a link. Fails if another link would fare no better.
    pub fn on_link_lost(&mut self, device: DeviceId, cause: &Error, needy: bool) -> Result<()> {
        let loss = format!(
            "lost the path from {} to {}: {cause}",
            self.host.device_name(device),
            self.peer()
        );
        if matches!(cause.kind(), ErrorKind::Argument | ErrorKind::Usage | ErrorKind::Internal) {
            return Err(Error::new(cause.kind(), loss));
        }
        let (now, messages, timeout) =
            (self.host.now(), self.counters.messages, self.host.settings.timeout);
        // A fault that every new link repeats would otherwise look like an endless recovery.
        let gap = (timeout / 4).max(SLOWEST_DETECTION);
        let continues = |s: &Streak| needy && s.messages == messages && now < s.last + gap;
        let since = self.streak.take().filter(continues).map_or(now, |streak| streak.since);
        if now > since + timeout {
            return Err(error!(
                Remote,
                "every new link failed for {timeout:?} (WEFT_TIMEOUT); {loss}"
            ));
        }
        self.streak = Some(Streak { since, last: now, messages });
        // A peer that exits looks the same at first, so the warning waits for the recovery.
        if !self.is_closing() {
            info!("{loss}");
            self.last_loss = Some(loss);
        }
        self.unsettle();
        Ok(())
    }

    pub fn on_rail_banned(&self, device: DeviceId, ban: Duration) {
        if !self.host.may_warn(Topic::Ban) {
            return;
        }
        warn!(
            "links from {} to {} open and then stall, so that path is a last resort for {ban:?}; \
             check its MTU with `weft doctor --listen` and `--connect`",
            self.host.device_name(device),
            self.peer()
        );
    }

    /// A new epoch has begun, over `devices`.
    pub fn on_recovered(&mut self, devices: impl Iterator<Item = DeviceId>) {
        if let Some(loss) = self.last_loss.take().filter(|_| self.host.may_warn(Topic::Trouble)) {
            let names: Vec<_> = devices.map(|device| self.host.device_name(device)).collect();
            warn!("{loss}; no data was lost, and traffic goes on over {}", names.join(", "));
        }
    }

    /// The peer has just answered.
    pub fn saw_peer(&mut self) {
        self.outage_since = None;
    }

    /// How long the connection has had no link.
    pub fn outage(&mut self, now: Duration) -> Duration {
        now.saturating_sub(*self.outage_since.get_or_insert(now))
    }

    /// Decides whether a connection with no link has ended. `needs` is what waits on it.
    pub fn judge<'a>(
        &mut self,
        dialers: impl Iterator<Item = &'a Dialer<F>> + Clone,
        needs: Option<Unfinished>,
        now: Duration,
    ) -> Result<()> {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.judged_at, now));
        if self.is_established && dialers.clone().any(Dialer::is_greeting) {
            // An open link may lead to a late peer, or to a relay or a stranger that will hang up.
            // So it stops the clock, and only a welcome sets it back.
            self.outage_since = self.outage_since.map(|since| now.min(since + elapsed));
            return Ok(());
        }
        let (outage, timeout) = (self.outage(now), self.host.settings.timeout);
        let all_refused = dialers.clone().map(Dialer::was_refused).min() == Some(true);
        let one_refused = dialers.clone().any(|dialer| dialer.proven && dialer.was_refused());
        let gone = all_refused || (one_refused && outage > SECOND_OPINION);
        // With nothing waiting, an outage harms nobody yet and may still end.
        if !gone && (outage <= timeout || needs.is_none()) {
            return Ok(());
        }
        let attempt = |dialer: &Dialer<F>| {
            let (device, to) = (self.host.device_name(dialer.route.device), &dialer.route.peer);
            let outcome = dialer.last_error.as_ref().map_or("no answer".into(), Error::to_string);
            format!("{device} to {} ({outcome})", self.host.fabric.describe(to))
        };
        let tried = dialers.map(attempt).collect::<Vec<_>>().join(", ");
        let (peer, Unfinished { requests, bytes }) = (self.peer(), needs.unwrap_or_default());
        let pending = format!("{bytes} bytes outstanding in {requests} messages");
        Err(match (self.is_established, gone) {
            (true, true) => error!(
                Remote,
                "{peer} is gone, with {pending}; tried {tried}; look for a crash or an earlier error in its log"
            ),
            (true, false) => error!(
                Remote,
                "every path to {peer} has been dead for {timeout:?} (WEFT_TIMEOUT), with {pending}; tried {tried}; check those links"
            ),
            (false, true) => error!(
                Remote,
                "cannot connect to {peer}, whose listener is gone or hidden by a firewall; tried {tried}"
            ),
            (false, false) => error!(
                Remote,
                "cannot connect to {peer} in {timeout:?} (WEFT_TIMEOUT); tried {tried}; test the path with `weft doctor --listen` and `--connect`"
            ),
        })
    }
}
