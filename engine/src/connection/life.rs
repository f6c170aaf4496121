//! What both ends track alike: who the peer is, whether it can be reached, and how it all ends.

use super::outage::{Outage, Verdict};
use super::{Flags, Mailbox, Role};
use crate::flow::{Activity, Fault, Unfinished};
use crate::host::{Host, Topic};
use crate::rails::dialer::Dialer;
use crate::rails::topology::Candidate;
use crate::service::TICK;
use crate::status::Counters;
use crate::switchboard::Seat;
use crate::wire::Secret;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use weft_core::fabric::{Address, Fabric, Link};
use weft_core::{DeviceId, Error, ErrorKind, Result, error, info, lock, warn};

/// A wait that outlasts this is no ordinary failover, and gets a warning.
pub const LONG_WAIT: Duration = Duration::from_secs(6);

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
    /// Links that were given up, and may still touch the caller's memory. While there is one, no
    /// request completes and no registration ends.
    closing_links: Vec<F::Link>,
    /// Since when there have been closing links, until that has been warned of.
    closing_links_since: Option<Duration>,
    closed_at: Option<Duration>,
    outage: Option<Outage>,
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
            flags: Flags::new(),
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
            closing_links: Vec::new(),
            closing_links_since: None,
            closed_at: None,
            outage: None,
            streak: None,
            last_loss: None,
            unsettled_until: host.hurry(),
            tended_at: now,
            sampled_at: now,
            last_progress: (now, 0),
            host: Arc::clone(host),
        }
    }

    pub fn peer(&self) -> String {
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
        self.mailbox.flags.end();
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
        self.mailbox.flags.close();
        self.unsettle();
    }

    #[inline]
    pub fn is_closing(&self) -> bool {
        self.closed_at.is_some()
    }

    /// Closes and drops `link`, now or in later calls of [`poll_closing_links`].
    ///
    /// [`poll_closing_links`]: Self::poll_closing_links
    pub fn close_link(&mut self, mut link: F::Link) {
        if !link.poll_close() {
            self.closing_links.push(link);
            self.closing_links_since.get_or_insert(self.host.now());
            self.mailbox.flags.set_has_closing_links(true);
            self.host.hurry();
        }
    }

    /// Whether every link that was given up has ended its access to the caller's memory.
    #[inline]
    pub fn poll_closing_links(&mut self) -> bool {
        self.closing_links.is_empty() || self.advance_closing_links()
    }

    #[cold]
    fn advance_closing_links(&mut self) -> bool {
        self.closing_links.retain_mut(|link| !link.poll_close());
        let (all_closed, now) = (self.closing_links.is_empty(), self.host.now());
        self.mailbox.flags.set_has_closing_links(!all_closed);
        let ended =
            self.closing_links_since.take_if(|since| all_closed || now > *since + LONG_WAIT);
        if ended.is_some() && !all_closed && self.host.may_warn(Topic::Waiting) {
            warn!(
                "a queue on this host has held packets for {} for {LONG_WAIT:?}, and they refer to \
                 the job's memory, so its requests wait; check the NIC, and `tc -s qdisc`",
                self.peer()
            );
        }
        all_closed
    }

    /// Waits until [`poll_closing_links`](Self::poll_closing_links) is true.
    pub fn await_closing_links(&mut self) {
        while !self.poll_closing_links() {
            // On a crowded host a yield would give up far more time.
            self.host.sleep(Duration::from_micros(100));
        }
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
        self.mailbox.flags.set_unsettled(now < self.unsettled_until);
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
        self.outage = None;
    }

    /// How long the connection has had no link.
    pub fn outage(&mut self, now: Duration) -> Duration {
        now.saturating_sub(self.outage.get_or_insert_with(|| Outage::new(now)).since)
    }

    /// Decides whether a connection with no link has ended. `needs` is what waits on it.
    pub fn judge<'a>(
        &mut self,
        dialers: impl Iterator<Item = &'a Dialer<F>> + Clone,
        needs: Option<Unfinished>,
        now: Duration,
    ) -> Result<()> {
        let (outage, timeout) =
            (self.outage.get_or_insert_with(|| Outage::new(now)), self.host.settings.timeout);
        let gone = match outage.judge(dialers.clone(), now, timeout) {
            Verdict::Gone => true,
            // With nothing waiting, an outage harms nobody yet and may still end.
            Verdict::Unreachable if needs.is_some() => false,
            Verdict::Late if self.host.may_warn(Topic::Waiting) => {
                warn!(
                    "the host of {} has taken our call, but the process has not answered for \
                     {timeout:?}; still waiting, so check whether it is stopped",
                    self.peer()
                );
                return Ok(());
            }
            _ => return Ok(()),
        };
        let attempt = |dialer: &Dialer<F>| {
            let (device, to) = (self.host.device_name(dialer.route.device), &dialer.route.peer);
            let outcome = dialer.last_error.as_ref().map_or("no answer".into(), Error::to_string);
            format!("{device} to {} ({outcome})", self.host.fabric.describe(to))
        };
        let is_running = dialers.clone().any(|dialer| dialer.is_unknown_to_peer);
        let tried = dialers.map(attempt).collect::<Vec<_>>().join(", ");
        let (peer, Unfinished { requests, bytes }) = (self.peer(), needs.unwrap_or_default());
        let pending = format!("{bytes} bytes outstanding in {requests} messages");
        Err(match (self.is_established, gone) {
            (true, true) if is_running => error!(
                Remote,
                "{peer} has dropped the connection or has restarted, with {pending}; tried {tried}; look for an abort or an earlier error in its log"
            ),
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
