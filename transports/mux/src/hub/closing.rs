//! Ends a link's access to the caller's memory, by the mildest step that proves it. Nothing here
//! waits: the engine asks again until the link has closed.

use super::{Hub, Purpose};
use crate::frame::{Control, Frame};
use crate::{Port, Transfer};
use std::time::Duration;
use weft_core::{Error, error};

/// How long a peer gets to answer a close. An idle one looks at its links ten times a second.
pub const DRAIN: Duration = Duration::from_millis(500);
/// How long anything gets that needs no answer.
const MOMENT: Duration = Duration::from_millis(20);

/// How far a link has come in closing. A deadline only ever leads to a stronger step.
#[derive(Clone, Copy)]
pub enum Closing {
    /// The ends exchange counts of their puts, and finish those.
    Draining { since: Duration },
    /// The receives that had not matched are being cancelled, and the last frames are leaving.
    Cancelling { since: Duration },
}

impl<P: Port> Hub<P> {
    /// Advances the closing of `link`, and returns whether it may be removed.
    pub fn poll_close(&mut self, link: usize) -> bool {
        let now = self.port.now();
        self.channels[link].closing.get_or_insert(Closing::Draining { since: now });
        self.send_close(link);
        self.progress();
        if let Some(Closing::Draining { since }) = self.channels[link].closing {
            if self.is_moving(link) {
                if now <= since + if self.is_unresponsive(link) { MOMENT } else { DRAIN } {
                    return false;
                }
                self.mark_unresponsive(link);
            }
            if self.is_writable(link) {
                self.begin_reopening(&aborted());
                return false;
            }
            self.cancel(link);
            self.channels[link].closing = Some(Closing::Cancelling { since: now });
            self.progress();
        }
        let channel = &self.channels[link];
        let is_overdue =
            matches!(channel.closing, Some(Closing::Cancelling { since }) if now > since + MOMENT);
        if !channel.holds_buffers() {
            return channel.messages == 0 || channel.heard == 0 || is_overdue;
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
            if self.channels[link].holds_buffers() {
                self.progress();
            }
        }
        if self.is_writable(link) || self.channels[link].holds_buffers() {
            self.reset(&aborted());
        }
        self.drop_backlog(link);
        self.leave_contact(link);
        for (_, op) in self.ops.iter_mut() {
            op.link.take_if(|owner| *owner == link);
        }
        let Some(channel) = self.channels.remove(link) else { return };
        channel.exposures.into_iter().flatten().for_each(|exposure| self.unstage(exposure));
        self.orphaned.absorb(channel.written);
    }

    /// Tells the peer, once, how many puts to expect in all.
    pub(super) fn send_close(&mut self, link: usize) {
        let channel = &mut self.channels[link];
        if !std::mem::replace(&mut channel.closed, true) {
            let puts = channel.puts_started;
            self.send(link, Frame::Control(Control::Close { puts }));
        }
    }

    /// Whether a put or a flush of ours is under way, or a put of the peer's may be.
    pub(super) fn is_moving(&self, link: usize) -> bool {
        let channel = &self.channels[link];
        channel.contact.is_some() && (channel.puts + channel.flushes > 0 || channel.expects_puts())
    }

    /// Whether a write of the peer's could still land, which no cancellation prevents.
    ///
    /// Only its count of puts proves otherwise. A closed side channel does not, nor does its exit:
    /// its kernel or a switch may still hold the bytes.
    fn is_writable(&self, link: usize) -> bool {
        self.transfer == Transfer::Rma && self.channels[link].expects_puts()
    }

    pub(super) fn is_unresponsive(&self, link: usize) -> bool {
        let channel = &self.channels[link];
        channel.is_unheard || channel.contact.is_some_and(|it| self.contacts[it].is_unresponsive)
    }

    /// Spares the peer's other links the same wait.
    fn mark_unresponsive(&mut self, link: usize) {
        if let Some(contact) = self.channels[link].contact {
            self.contacts[contact].is_unresponsive = true;
        }
    }

    /// Drops the transfers that have not started, and cancels the receives that have not matched.
    fn cancel(&mut self, link: usize) {
        // The library keeps a put that arrives for no receive.
        self.leftovers += usize::from(self.channels[link].expects_puts());
        if std::mem::replace(&mut self.channels[link].is_revoked, true) {
            return;
        }
        for token in std::mem::take(&mut self.channels[link].backlog) {
            match self.ops[token].purpose {
                Purpose::Message => self.channels[link].backlog.push_back(token),
                _ => _ = self.retire(token),
            }
        }
        for (token, op) in self.ops.iter_mut().filter(|(_, op)| op.link == Some(link)) {
            if let Purpose::Waiting(_) | Purpose::Announced(_) = op.purpose {
                self.port.cancel(token);
            }
        }
    }

    /// Fails a link whose peer can no longer be named.
    pub(super) fn cut_off(&mut self, link: usize, cause: &Error) {
        self.leave_contact(link);
        self.channels[link].fail(cause.clone());
        self.drop_backlog(link);
    }

    fn leave_contact(&mut self, link: usize) {
        if let Some(contact) = self.channels[link].contact.take() {
            self.contacts[contact].links -= 1;
        }
    }

    fn drop_backlog(&mut self, link: usize) {
        while let Some(token) = self.channels[link].backlog.pop_front() {
            self.retire(token);
        }
        self.backlogged.retain(|&other| other != link);
    }
}

fn aborted() -> Error {
    error!(System, "the endpoint was reopened to abort a stalled transfer on another link")
}
