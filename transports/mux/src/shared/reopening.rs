//! Closes the endpoint and opens another, which is the one way to end a stalled transfer, and to
//! make any library give up a connection that the network has dropped.
//!
//! Every link goes with the endpoint, and the engine dials them again. They are closed in good
//! order first. Otherwise each peer would be left with writes in doubt, and would reopen its own
//! endpoint in turn, round the whole job.

use super::SharedEndpoint;
use super::closing::DRAIN_TIMEOUT;
use crate::Endpoint;
use std::time::Duration;
use weft_core::{Error, error};

const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(160);
/// The library keeps something for each peer and each aborted link that it has seen. With this
/// many more of those than there are links, reopening frees them.
const MAX_STALE_ENTRIES: usize = 256;

pub struct Reopening {
    deadline: Duration,
    cause: Error,
}

/// Spaces out the reopenings for dials that get no answer, which a path that is dead for good
/// would cause without end.
#[derive(Default)]
pub struct Backoff {
    pause: Duration,
    next: Duration,
}

impl Backoff {
    fn allows(&mut self, now: Duration) -> bool {
        if now < self.next {
            return false;
        }
        let is_repeated = now < self.next + self.pause;
        self.pause = if is_repeated { (2 * self.pause).min(LONGEST_PAUSE) } else { FIRST_PAUSE };
        self.next = now + self.pause;
        true
    }
}

impl<P: Endpoint> SharedEndpoint<P> {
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
        let is_awaited = |(link, state): (usize, &super::LinkState)| {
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
        let tokens: Vec<_> = self.ops.iter().map(|(token, _)| token).collect();
        tokens.into_iter().for_each(|token| _ = self.retire(token));
    }

    fn link_indexes(&self) -> Vec<usize> {
        self.links.iter().map(|(link, _)| link).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_stays_dead_reopens_ever_more_rarely_and_a_quiet_time_starts_over() {
        let mut backoff = Backoff::default();
        let mut allowed = |seconds: std::ops::Range<u64>| -> Vec<u64> {
            seconds.filter(|&second| backoff.allows(Duration::from_secs(second))).collect()
        };
        assert_eq!(allowed(1..500), [1, 11, 31, 71, 151, 311, 471]);
        assert_eq!(allowed(900..915), [900, 910]);
    }
}
