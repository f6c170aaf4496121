//! The state that a peer has in either direction, apart from its flows and its links.

use super::closing_links::ClosingLinks;
use super::health::Health;
use super::mailbox::Mailbox;
use super::remote::Remote;
use crate::clock::{FAST_POLL, LONG_WAIT};
use crate::endpoints::LocalEndpoints;
use crate::host::Host;
use crate::ids::RailId;
use crate::throttle::Topic;
use crate::wire::handshake::PeerInfo;
use crate::wire::record::{MAX_CONTROL_RECORD, Record};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use weft_core::fabric::{Fabric, Link, Posted};
use weft_core::wire::Writer;
use weft_core::{Error, Result, warn};

/// The failure of one rail's link.
pub struct LinkError(pub RailId, pub Error);

pub struct Common<F: Fabric> {
    pub remote: Remote,
    pub health: Health,
    pub endpoints: Arc<LocalEndpoints>,
    pub mailbox: Arc<Mailbox<F::Link>>,
    closing_links: ClosingLinks<F::Link>,
    /// It has given up its links for good, and all of its flows have failed.
    pub has_ended: bool,
    /// Until when it wants fast ticks, unless it comes to rest sooner.
    pub fast_poll_until: Duration,
    // Links must go before the fabric that made them.
    pub host: Arc<Host<F>>,
}

impl<F: Fabric> Common<F> {
    pub fn new(
        host: &Arc<Host<F>>,
        remote: Remote,
        endpoints: Arc<LocalEndpoints>,
        info: PeerInfo,
    ) -> Self {
        Self {
            remote,
            health: Health::default(),
            endpoints,
            mailbox: Arc::new(Mailbox::new(host.wakeups.new_key(), info)),
            closing_links: ClosingLinks::new(),
            has_ended: false,
            fast_poll_until: host.now() + FAST_POLL,
            host: Arc::clone(host),
        }
    }

    /// Has the service thread visit this peer at once.
    pub fn wake(&self) {
        self.host.wakeups.wake(self.mailbox.key);
    }

    /// The same, and then often for a while.
    pub fn request_fast_poll(&mut self) {
        self.fast_poll_until = self.host.now() + FAST_POLL;
        self.mailbox.wants_fast_ticks.store(true, Relaxed);
        self.wake();
    }

    /// For use within a tick: has fast ticks go on `until` then, unless the peer comes to rest.
    pub fn keep_fast_poll(&mut self, until: Duration) {
        self.fast_poll_until = self.fast_poll_until.max(until);
        // A caller may be doing this tick, while the service thread sleeps.
        if !self.mailbox.wants_fast_ticks.swap(true, Relaxed) {
            self.wake();
        }
    }

    pub fn close_link(&mut self, link: F::Link) {
        self.closing_links.add(link, self.host.now());
        self.request_fast_poll();
    }

    /// Whether every link that was given up has ended its access to the caller's memory.
    #[inline]
    pub fn poll_closing_links(&mut self) -> bool {
        self.closing_links.is_empty() || self.advance_closing_links()
    }

    #[cold]
    fn advance_closing_links(&mut self) -> bool {
        if self.closing_links.advance(self.host.now()) && self.host.may_warn(Topic::Waiting) {
            warn!(
                "a queue on this host has held packets for {} for {LONG_WAIT:?}, and they refer to \
                 the job's memory, so its requests wait; check the NIC, and `tc -s qdisc`",
                self.remote
            );
        }
        self.closing_links.is_empty()
    }

    /// Fails with a flow's `failure`, if it has one.
    #[inline]
    pub fn check(&self, failure: &Option<Error>) -> Result<()> {
        failure.as_ref().map_or(Ok(()), |failure| Err(self.surface(failure)))
    }

    #[cold]
    fn surface(&self, failure: &Error) -> Error {
        if self.host.settings.abort_on_failure {
            warn!("{failure}; aborting, as WEFT_ABORT_ON_FAILURE asks");
            std::process::abort();
        }
        failure.clone()
    }
}

/// A peer keeps room for this many pending events, so that moving its notes allocates nothing.
pub const USUAL_EVENTS: usize = 4;

/// Gives the room of a list that has been `handled` to the `next`, unless that has its own.
pub fn reuse_event_list<E>(mut handled: Vec<E>, next: &mut Vec<E>) {
    if next.capacity() == 0 {
        handled.shrink_to(USUAL_EVENTS);
        *next = handled;
    }
}

/// Sends a few records as a note of their own.
pub fn tell_records<'a>(
    link: &mut impl Link,
    records: impl IntoIterator<Item = Record<'a>>,
) -> Result<Posted> {
    let mut note = [0; MAX_CONTROL_RECORD];
    let mut writer = Writer::new(&mut note);
    records.into_iter().for_each(|record| record.write(&mut writer));
    link.tell(writer.written())
}

/// Sends them at once if the link can, with no second try, and returns whether it took them. A
/// failure shows at its next poll.
pub fn send_best_effort<'a>(
    link: &mut impl Link,
    records: impl IntoIterator<Item = Record<'a>>,
) -> bool {
    let posted = tell_records(link, records).and_then(|posted| link.push().map(|_| posted));
    matches!(posted, Ok(Posted::Yes))
}
