//! What the flows of a peer share on a long path: the control link's room for eager messages, and
//! the copies of detached sends. `flow/outbound/long_path.rs` says why.

use super::Sending;
use crate::buffer::{MessageCopy, UserBuffer};
use crate::flow::{Allowance, Burst, RunOfPuts};
use crate::ids::{FlowKey, RailId};
use crate::wire::record::Oversize;
use std::time::Duration;
use weft_core::fabric::{Fabric, LONG_PATH, Link};
use weft_core::transport::Request;

#[derive(Default)]
pub struct LongPath {
    /// That of the control link at the last tick, if it is long.
    round_trip: Option<Duration>,
    burst: Burst,
    run: RunOfPuts,
    copies: Vec<(FlowKey, MessageCopy)>,
}

impl LongPath {
    #[inline(always)]
    pub fn is_long(&self) -> bool {
        self.round_trip.is_some()
    }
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

    #[inline(never)]
    pub(super) fn admit_in_parts(
        &mut self,
        key: FlowKey,
        message: &UserBuffer,
        tag: i32,
    ) -> Result<Option<Request>, Oversize> {
        let LongPath { round_trip: Some(round_trip), burst, run, .. } = &mut self.long_path else {
            return Ok(None);
        };
        let (now, is_large) = (self.common.host.now(), message.len() > self.eager_limit);
        if is_large && run.goes_on(*round_trip, now) {
            return Ok(None);
        }
        let after = burst.with(message.len(), *round_trip, now);
        // Notes that wait show that the control link is not keeping up.
        if !self.protocol.has_no_notes() || (is_large && after.is_none()) {
            return Ok(None);
        }
        let allowance = Allowance::new(self.eager_limit, *round_trip);
        let request =
            self.protocol.flows[key].flow.messages.admit_in_parts(message, tag, allowance)?;
        *burst = request.and(after).unwrap_or(*burst);
        Ok(request)
    }

    /// Completes the pending send `request` ahead of its `Done` if it can, and returns its length.
    #[inline(never)]
    pub(super) fn detach(&mut self, key: FlowKey, request: Request) -> Option<usize> {
        let longest = Allowance::new(self.eager_limit, self.long_path.round_trip?).longest;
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
