//! What a sender does so as not to wait for the far end of a long path.
//!
//! A put waits for its credit and then for its `Done`, and NCCL begins an operation only when the
//! last has ended. So an operation's first messages go eagerly, and its last are *detached*: their
//! sends complete once the links have taken them, and a copy is kept in case a link fails.

use super::Outbound;
use crate::buffer::UserBuffer;
use crate::flow::parts::{Allowance, LAST, UNFINISHED};
use crate::flow::send_request::{SendRequest, SendStage};
use crate::flow::window::cost;
use crate::ids::RailSet;
use crate::wire::record::{Eager, Oversize};
use weft_core::transport::Request;

/// Twice what NCCL has under way on a connection.
const MOST_DETACHED: usize = 16;

impl Outbound {
    /// Takes a message [in parts](crate::flow::parts), within the `allowance`. `None`
    /// leaves it to [`admit`](Self::admit).
    #[inline(never)]
    pub fn admit_in_parts(
        &mut self,
        message: &UserBuffer,
        tag: i32,
        allowance: Allowance,
    ) -> Result<Option<Request>, Oversize> {
        let len = message.len();
        let is_allowed = (1..=allowance.longest).contains(&len)
            && self.spent + cost(len) <= self.matched + allowance.window as u64;
        // A flow that has begun to put is bound by the rate, and stays on the rails and streams.
        if !is_allowed || self.buffers().next().is_some() {
            return Ok(None);
        }
        let (Some(payload), Some(&request)) = (message.host_bytes(), self.free.last()) else {
            return Ok(None);
        };
        let credit = self.take_credit(tag, len)?;
        self.free.pop();
        let (first, parts) = (self.next_sequence, payload.chunks(self.eager_limit));
        self.next_sequence += parts.len() as u64;
        self.spent += cost(len);
        self.replay.reserve(len + parts.len() * Eager::HEADER);
        let last = self.next_sequence - 1;
        self.sends[usize::from(request)].stage =
            SendStage::Eager { sequence: last, len: len as u32 };
        let last_from = LAST | credit.unwrap_or(self.credits.horizon());
        for (sequence, payload) in (first..).zip(parts) {
            let (at, from) =
                (self.replay.len(), if sequence == last { last_from } else { UNFINISHED });
            self.replay.push(&Eager {
                flow: self.id,
                tag,
                sequence: sequence as u32,
                from,
                payload,
            });
            if sequence != last || credit.is_some() {
                self.replay.claim_at(at);
            }
        }
        Ok(Some(Request(request.into())))
    }

    /// The message of the pending send `request`, if that waits for nothing but its `Done`, and the
    /// rails whose links took its pieces.
    pub fn detachable(&self, request: Request) -> Option<(UserBuffer, RailSet)> {
        let send = &self.sends[usize::from(request.0)];
        let is_sent = send.unposted | send.being_read | send.in_doubt == 0;
        let is_ready = send.buffer().is_some() && is_sent && !send.is_detached;
        (is_ready && self.detached().count() < MOST_DETACHED)
            .then(|| (send.message, send.carriers()))
    }

    /// Completes the [`detachable`](Self::detachable) send `request`. Any repeat is made from `copy`.
    pub fn detach(&mut self, request: Request, copy: UserBuffer) {
        let send = &mut self.sends[usize::from(request.0)];
        (send.message, send.is_detached) = (copy, true);
    }

    fn detached(&self) -> impl Iterator<Item = &SendRequest> {
        self.held().filter(|send| send.is_detached)
    }

    /// The copies that a link reads or may yet read.
    pub fn copies(&self) -> impl Iterator<Item = &UserBuffer> {
        self.detached().map(|send| &send.message)
    }

    /// How many detached sends the receiver has not acknowledged.
    pub fn detached_in_flight(&self) -> usize {
        self.detached().filter_map(SendRequest::buffer).count()
    }

    pub fn is_copy_being_read(&self) -> bool {
        self.detached().any(|send| send.being_read != 0)
    }

    /// Frees the requests of the detached sends that are over.
    pub fn free_detached(&mut self) {
        for (request, send) in (0..=u8::MAX).zip(&mut self.sends) {
            if send.is_detached && !send.is_held() {
                *send = SendRequest::FREE;
                self.free.push(request);
            }
        }
    }
}
