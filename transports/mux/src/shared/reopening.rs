//! Closes the endpoint and opens another, which is the one way to end a stalled transfer, and to
//! make any library give up a connection that the network has dropped.
//!
//! Every link goes with the endpoint, and the engine dials them again. They are closed in good
//! order first. Otherwise each peer would be left with writes in doubt, and would reopen its own
//! endpoint in turn, round the whole job.

use super::closing::DRAIN_TIMEOUT;
use super::link_state::LinkState;
use super::state::{Reopening, SharedEndpoint};
use crate::provider::Endpoint;
use weft_core::{Error, error};

/// The library keeps something for each peer and each aborted link that it has seen. With this
/// many more of those than there are links, reopening frees them.
const MAX_STALE_ENTRIES: usize = 256;

impl<E: Endpoint> SharedEndpoint<E> {
    /// Whether a link may be added. If not, this advances what it waits for.
    pub fn poll_ready(&mut self) -> bool {
        if self.peers.len() + self.aborted_links > MAX_STALE_ENTRIES + self.links.len() {
            self.begin_reopening(&error!(System, "the endpoint was reopened to forget old peers"));
        }
        if self.reopening.is_some() {
            self.progress();
        }
        self.reopening.is_none()
    }

    /// The peer of `link` is running and its host answers, yet nothing comes through the library.
    pub fn replace_connection(&mut self, link: usize) {
        let state = &mut self.links[link];
        let has_worked = state.frames_received > 0;
        // Whatever came after a loss shows that the connection itself is sound.
        let is_connected = state.sequencer.has_gap() || state.misses_puts();
        if let Some(entry) = state.entry.filter(|_| !is_connected)
            && (has_worked || self.backoff.allows(self.endpoint.now()))
        {
            if let Some(grace) = &mut self.grace
                && has_worked
                && self.reopening.is_none()
            {
                grace.on_replaced(self.endpoint.now(), self.peers[entry].transfers > 0);
            }
            self.peers[entry].is_unresponsive = true;
            self.begin_reopening(&error!(System, "the endpoint was reopened to replace a flow"));
        }
    }

    #[cold]
    pub(super) fn begin_reopening(&mut self, cause: &Error) {
        if self.reopening.is_none() {
            let deadline = self.endpoint.now() + DRAIN_TIMEOUT;
            self.reopening = Some(Reopening { deadline, cause: cause.clone() });
            for link in self.link_indexes() {
                self.links[link].fail(cause.clone());
                self.send_close(link);
            }
        }
    }

    #[cold]
    pub(super) fn advance_reopening(&mut self) {
        let is_awaited = |(link, state): (usize, &LinkState)| {
            let is_open = state.entry.is_some() && state.peer_closed.is_none();
            (is_open || self.has_transfers(link)) && !self.is_unresponsive(link)
        };
        let (is_drained, now) = (!self.links.iter().any(is_awaited), self.endpoint.now());
        if let Some(done) = self.reopening.take_if(|it| is_drained || now > it.deadline) {
            self.reset(&done.cause);
        }
    }

    /// Closes the endpoint now.
    #[cold]
    pub(super) fn reset(&mut self, cause: &Error) {
        self.endpoint.reset();
        (self.reopening, self.aborted_links) = (None, 0);
        for link in self.link_indexes() {
            self.disconnect(link, cause);
            self.links[link].is_revoked = true;
        }
        self.peers.clear();
        self.peer_by_address.clear();
        let tokens: Vec<_> = self.ops.iter().map(|(token, _)| token).collect();
        tokens.into_iter().for_each(|token| _ = self.retire(token));
    }

    fn link_indexes(&self) -> Vec<usize> {
        self.links.iter().map(|(link, _)| link).collect()
    }
}
