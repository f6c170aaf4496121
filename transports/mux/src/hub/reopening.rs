//! Closes the endpoint and opens another, which is the one way to end a stalled transfer, and to
//! make any library give up a flow that the network has dropped.
//!
//! Every link goes with the endpoint, and the engine dials them again. They are closed in good
//! order first. Otherwise each peer would be left with writes in doubt, and would reopen its own
//! endpoint in turn, round the whole job.

use super::Hub;
use super::closing::DRAIN;
use crate::Port;
use std::time::Duration;
use weft_core::{Error, error};

const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(160);
/// The library keeps something for each peer and each aborted link that it has seen. With this
/// many more of those than there are links, reopening frees them.
const MAX_LEFTOVERS: usize = 256;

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

impl<P: Port> Hub<P> {
    /// Whether a link may be added. If not, this advances what it waits for.
    pub fn poll_ready(&mut self) -> bool {
        if self.contacts.len() + self.leftovers > MAX_LEFTOVERS + self.channels.len() {
            self.begin_reopening(&error!(System, "the endpoint was reopened to forget old peers"));
        }
        if self.reopening.is_some() {
            self.progress();
        }
        self.reopening.is_none()
    }

    /// The peer of `link` is running and its host answers, yet nothing comes through the library.
    pub fn replace_flow(&mut self, link: usize) {
        let channel = &mut self.channels[link];
        let has_worked = channel.heard > 0;
        // Whatever came after a loss shows that the flow itself is sound.
        let is_flowing = channel.sequencer.has_gap() || channel.misses_puts();
        if let Some(contact) = channel.contact.filter(|_| !is_flowing)
            && (has_worked || self.backoff.allows(self.port.now()))
        {
            if let Some(grace) = &mut self.grace
                && has_worked
                && self.reopening.is_none()
            {
                grace.on_replaced(self.port.now(), self.contacts[contact].transfers > 0);
            }
            self.contacts[contact].is_unresponsive = true;
            self.begin_reopening(&error!(System, "the endpoint was reopened to replace a flow"));
        }
    }

    #[cold]
    pub(super) fn begin_reopening(&mut self, cause: &Error) {
        if self.reopening.is_none() {
            let deadline = self.port.now() + DRAIN;
            self.reopening = Some(Reopening { deadline, cause: cause.clone() });
            for link in self.links() {
                self.channels[link].fail(cause.clone());
                self.send_close(link);
            }
        }
    }

    #[cold]
    pub(super) fn advance_reopening(&mut self) {
        let is_awaited = |(link, channel): (usize, &super::Channel)| {
            let is_open = channel.contact.is_some() && channel.peer_closed.is_none();
            (is_open || self.is_moving(link)) && !self.is_unresponsive(link)
        };
        let (is_drained, now) = (!self.channels.iter().any(is_awaited), self.port.now());
        if let Some(done) = self.reopening.take_if(|it| is_drained || now > it.deadline) {
            self.reset(&done.cause);
        }
    }

    /// Closes the endpoint now.
    #[cold]
    pub(super) fn reset(&mut self, cause: &Error) {
        self.port.reset();
        (self.reopening, self.leftovers) = (None, 0);
        for link in self.links() {
            self.cut_off(link, cause);
            self.channels[link].is_revoked = true;
        }
        self.contacts.clear();
        let tokens: Vec<_> = self.ops.iter().map(|(token, _)| token).collect();
        tokens.into_iter().for_each(|token| _ = self.retire(token));
    }

    fn links(&self) -> Vec<usize> {
        self.channels.iter().map(|(link, _)| link).collect()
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
