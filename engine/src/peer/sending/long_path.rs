//! What the flows of a peer share on a long path: the control link's room for eager messages, and
//! the copies of detached sends. `flow/outbound/long_path.rs` says why.

use super::Sending;
use crate::buffer::{MessageCopy, UserBuffer};
use crate::clock::TICK;
use crate::flow::{Allowance, Burst, RunOfPuts};
use crate::ids::{FlowKey, RailId};
use crate::wire::record::Oversize;
use std::time::Duration;
use weft_core::fabric::{Fabric, LONG_PATH, Link};
use weft_core::transport::Request;

/// A receiver answers a probe at its next tick, which may be a little late.
const ECHO_DELAY: Duration = TICK.saturating_add(Duration::from_millis(20));
/// Only eight puts cross in a round trip, as NCCL posts that many receives. Shorter ones than this
/// could move less than eager messages do on one full rail.
const SHARED_BYTES: usize = 128 << 10;

#[derive(Default)]
pub struct LongPath {
    /// That of the control link at the last tick, if it is long.
    round_trip: Option<Duration>,
    /// When the control link was last seen to be full, beside other rails that carry.
    found_full_at: Option<Duration>,
    burst: Burst,
    run: RunOfPuts,
    copies: Vec<(FlowKey, MessageCopy)>,
}

impl LongPath {
    #[inline(always)]
    pub fn is_long(&self) -> bool {
        self.round_trip.is_some()
    }

    /// Whether a message must be a put, which the rails share. That gets its credit only once the
    /// queue has drained, so nothing may refill it before the next probe has had time to tell.
    fn is_better_shared(&self, len: usize, round_trip: Duration, now: Duration) -> bool {
        let is_recent = |at| now < at + 2 * TICK + longest_echo(round_trip);
        len >= SHARED_BYTES && self.found_full_at.is_some_and(is_recent)
    }
}

/// What a probe takes behind a queue of one round trip, which is more than an eager message saves.
fn longest_echo(round_trip: Duration) -> Duration {
    ECHO_DELAY + 2 * round_trip
}

impl<F: Fabric> Sending<F> {
    pub(super) fn measure_long_path(&mut self) {
        let round_trip = self.control.and_then(|rail| self.least_round_trip(rail));
        self.long_path.round_trip = round_trip.filter(|&it| it >= LONG_PATH);
    }

    /// Runs at each tick.
    pub(super) fn review_long_path(&mut self) {
        self.measure_long_path();
        self.free_copies();
    }

    /// Eager messages can fill a slow control link without using up a burst, while other rails
    /// stand idle. Its probes then wait behind them.
    #[inline(never)]
    pub(super) fn notice_full_link(&mut self) {
        let now = self.common.host.now();
        if self.carrying.has_several() && self.is_echo_overdue(now) {
            // Eager sends complete with no poll, so it may only be unread.
            self.progress(false);
            if self.is_echo_overdue(now) {
                self.long_path.found_full_at = Some(now);
            }
        }
    }

    fn is_echo_overdue(&self, now: Duration) -> bool {
        self.control.zip(self.long_path.round_trip).is_some_and(|(control, round_trip)| {
            self.protocol.watches[control].probe_wait(now) > longest_echo(round_trip)
        })
    }

    #[inline(never)]
    pub(super) fn admit_in_parts(
        &mut self,
        key: FlowKey,
        message: &UserBuffer,
        tag: i32,
    ) -> Result<Option<Request>, Oversize> {
        let Some(round_trip) = self.long_path.round_trip else { return Ok(None) };
        let (now, is_large) = (self.common.host.now(), message.len() > self.eager_limits.short);
        if is_large
            && (self.long_path.run.goes_on(round_trip, now)
                || self.long_path.is_better_shared(message.len(), round_trip, now))
        {
            return Ok(None);
        }
        let burst = &mut self.long_path.burst;
        let after = burst.with(message.len(), round_trip, now);
        // Notes that wait show that the control link is not keeping up.
        if !self.protocol.has_no_notes() || (is_large && after.is_none()) {
            return Ok(None);
        }
        let allowance = Allowance::new(self.eager_limits.short, round_trip);
        let request =
            self.protocol.flows[key].flow.messages.admit_in_parts(message, tag, allowance)?;
        *burst = request.and(after).unwrap_or(*burst);
        Ok(request)
    }

    /// Completes the pending send `request` ahead of its `Done` if it can, and returns its length.
    #[inline(never)]
    pub(super) fn detach(&mut self, key: FlowKey, request: Request) -> Option<usize> {
        let longest = Allowance::new(self.eager_limits.short, self.long_path.round_trip?).longest;
        // A copy has no registration.
        self.common.host.fabric.universal_key()?;
        let entry = &self.protocol.flows[key];
        let (message, mut carriers) = entry.flow.messages.detachable(request)?;
        // A link that lends the source may read it until it has landed, whatever it has reported.
        let has_copied = |rail: RailId| {
            self.rails[rail.index()].link.as_ref().is_some_and(Link::has_copied_puts)
        };
        if message.len() > longest
            || !carriers.all(has_copied)
            || entry.failure.is_some()
            || !self.common.poll_closing_links()
        {
            return None;
        }
        self.free_copies();
        let (copy, entry) = (MessageCopy::of(&message)?, &mut self.protocol.flows[key]);
        // SAFETY: the fabric needs no registration. The copy is freed only by `free_copies`, or
        // after the links when the peer is dropped.
        entry.flow.messages.detach(request, unsafe { copy.lend() });
        entry.count_message(message.len());
        self.long_path.run.handle_put(self.common.host.now());
        self.long_path.copies.push((key, copy));
        Some(message.len())
    }

    /// A flow is not forgotten while an open link reads its copies, and a closing link may read any.
    fn free_copies(&mut self) {
        if self.long_path.copies.is_empty() || !self.common.poll_closing_links() {
            return;
        }
        self.long_path.copies.retain(|(key, copy)| {
            let Some(entry) = self.protocol.flows.get_mut(*key) else { return false };
            let is_held = entry.flow.messages.copies().any(|message| copy.is(message));
            if !is_held {
                entry.flow.messages.free_detached();
            }
            is_held
        });
    }
}
