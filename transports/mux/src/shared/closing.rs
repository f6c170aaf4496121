//! Ends a link's access to the caller's memory, by the mildest step that proves it. Nothing here
//! waits: the engine asks again until the link has closed.

use super::link_state::Closing;
use super::state::{Purpose, SharedEndpoint};
use crate::frame::{Control, Frame};
use crate::provider::{Endpoint, Transfer};
use std::time::Duration;
use weft_core::{Error, error};

/// How long a peer gets to answer a close. An idle one looks at its links ten times a second.
pub const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
/// How long anything gets that needs no answer.
const LOCAL_TIMEOUT: Duration = Duration::from_millis(20);

impl<E: Endpoint> SharedEndpoint<E> {
    /// Advances the closing of `link`, and returns whether it may be removed.
    pub fn poll_close(&mut self, link: usize) -> bool {
        let now = self.endpoint.now();
        self.links[link].closing.get_or_insert(Closing::Draining { since: now });
        self.send_close(link);
        self.progress();
        if let Some(Closing::Draining { since }) = self.links[link].closing {
            if self.has_transfers(link) {
                let timeout =
                    if self.is_unresponsive(link) { LOCAL_TIMEOUT } else { DRAIN_TIMEOUT };
                if now <= since + timeout {
                    return false;
                }
                self.mark_unresponsive(link);
            }
            if self.is_writable(link) {
                self.begin_reopening(&aborted());
                return false;
            }
            self.cancel(link);
            self.links[link].closing = Some(Closing::Cancelling { since: now });
            self.progress();
        }
        let state = &self.links[link];
        let is_overdue = match state.closing {
            Some(Closing::Cancelling { since }) => now > since + LOCAL_TIMEOUT,
            _ => false,
        };
        if !state.holds_buffers() {
            return state.messages == 0 || state.frames_received == 0 || is_overdue;
        }
        if is_overdue {
            self.begin_reopening(&aborted());
        }
        false
    }

    /// Forgets a link. If it has not closed, this takes whatever step ends its access at once.
    pub fn remove(&mut self, link: usize) {
        self.send_close(link);
        if !self.is_writable(link) {
            self.cancel(link);
            if self.links[link].holds_buffers() {
                self.progress();
            }
        }
        if self.is_writable(link) || self.links[link].holds_buffers() {
            self.reset(&aborted());
        }
        self.drop_backlog(link);
        self.detach_peer(link);
        let state = self.links.remove(link);
        self.serials.remove(&state.serial);
        // Only messages can be pending by now.
        if state.messages > 0 {
            for (_, op) in self.ops.iter_mut() {
                op.link.take_if(|owner| *owner == link);
            }
        }
        state.exposures.into_iter().flatten().for_each(|exposure| self.unstage(exposure));
        self.orphaned.absorb(state.written);
    }

    /// Tells the peer, once, how many puts to expect in all.
    pub(super) fn send_close(&mut self, link: usize) {
        let state = &mut self.links[link];
        if !std::mem::replace(&mut state.closed, true) {
            let puts = state.puts_started;
            self.send(link, Frame::Control(Control::Close { puts }));
        }
    }

    /// Whether a put or a flush of ours is under way, or a put of the peer's may be.
    pub(super) fn has_transfers(&self, link: usize) -> bool {
        let state = &self.links[link];
        state.entry.is_some() && (state.puts + state.flushes > 0 || state.expects_puts())
    }

    /// Whether a write of the peer's could still land, which no cancellation prevents.
    ///
    /// Only its count of puts proves otherwise. A closed out-of-band channel does not, nor does its
    /// exit: its kernel or a switch may still hold the bytes.
    fn is_writable(&self, link: usize) -> bool {
        self.transfer == Transfer::Rma && self.links[link].expects_puts()
    }

    pub(super) fn is_unresponsive(&self, link: usize) -> bool {
        let state = &self.links[link];
        state.has_timed_out || state.entry.is_some_and(|it| self.peers[it].is_unresponsive)
    }

    /// Spares the peer's other links the same wait.
    fn mark_unresponsive(&mut self, link: usize) {
        if let Some(entry) = self.links[link].entry {
            self.peers[entry].is_unresponsive = true;
        }
    }

    /// Drops the transfers that have not started, and cancels the receives that have not matched.
    fn cancel(&mut self, link: usize) {
        // The library keeps a put that arrives for no receive.
        self.aborted_links += usize::from(self.links[link].expects_puts());
        if std::mem::replace(&mut self.links[link].is_revoked, true) {
            return;
        }
        for token in std::mem::take(&mut self.links[link].backlog) {
            match self.ops[token].purpose {
                Purpose::Message => self.links[link].backlog.push_back(token),
                _ => _ = self.retire(token),
            }
        }
        if self.links[link].receives == 0 {
            return;
        }
        for (token, op) in self.ops.iter().filter(|(_, op)| op.link == Some(link)) {
            if let Purpose::Waiting { .. } | Purpose::Announced(_) = op.purpose {
                self.endpoint.cancel(token);
            }
        }
    }

    /// Fails a link whose peer can no longer be named.
    pub(super) fn disconnect(&mut self, link: usize, cause: &Error) {
        self.detach_peer(link);
        self.links[link].fail(cause.clone());
        self.drop_backlog(link);
    }

    fn detach_peer(&mut self, link: usize) {
        if let Some(entry) = self.links[link].entry.take() {
            self.peers[entry].link_count -= 1;
        }
    }

    fn drop_backlog(&mut self, link: usize) {
        while let Some(token) = self.links[link].backlog.pop_front() {
            self.retire(token);
        }
        if std::mem::take(&mut self.links[link].is_backlogged) {
            self.backlogged.retain(|&other| other != link);
        }
    }
}

fn aborted() -> Error {
    error!(System, "the endpoint was reopened to abort a stalled transfer on another link")
}
