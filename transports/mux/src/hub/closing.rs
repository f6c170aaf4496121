//! The steps that end a link's access to the caller's memory, mildest first.

use super::{Hub, Purpose};
use crate::frame::{Control, Frame};
use crate::{Port, Transfer};
use weft_core::Error;

impl<P: Port> Hub<P> {
    /// Tells the peer, once, how many puts to expect in all.
    pub fn close(&mut self, link: usize) {
        let channel = &mut self.channels[link];
        if !std::mem::replace(&mut channel.closed, true) {
            let puts = channel.puts_started;
            self.send(link, Frame::Control(Control::Close { puts }));
        }
    }

    /// Whether a put of ours is under way, or one of the peer's may be.
    pub fn is_moving(&self, link: usize) -> bool {
        let channel = &self.channels[link];
        channel.contact.is_some() && (channel.puts > 0 || self.expects_puts(link))
    }

    fn expects_puts(&self, link: usize) -> bool {
        let channel = &self.channels[link];
        channel.peer_closed != Some(channel.puts_landed)
            && channel.exposures.iter().any(Option::is_some)
    }

    /// Whether the peer could still write an exposed buffer, which no cancellation prevents.
    pub fn is_writable(&self, link: usize) -> bool {
        self.transfer == Transfer::Rma
            && self.channels[link].contact.is_some()
            && self.expects_puts(link)
    }

    /// Whether the port holds any of the caller's buffers for this link.
    pub fn holds_buffers(&self, link: usize) -> bool {
        self.channels[link].puts + self.channels[link].receives > 0
    }

    /// Whether the link's peer has let a close go unanswered, and a place to record that it has.
    pub fn stalled(&mut self, link: usize) -> Option<&mut bool> {
        Some(&mut self.contacts[self.channels[link].contact?].stalled)
    }

    /// Drops the transfers that have not started, and cancels the receives that have not matched.
    pub fn cancel(&mut self, link: usize) {
        for token in std::mem::take(&mut self.channels[link].backlog) {
            match self.ops[token].purpose {
                Purpose::Message => self.channels[link].backlog.push_back(token),
                _ => _ = self.retire(token),
            }
        }
        // With no buffer exposed, a late announcement starts no receive.
        self.channels[link].exposures.fill_with(|| None);
        for (token, op) in self.ops.iter_mut().filter(|(_, op)| op.link == Some(link)) {
            if let Purpose::Waiting(_) | Purpose::Announced = op.purpose {
                self.port.cancel(token);
            }
        }
    }

    /// Closes the endpoint, which aborts every link. The engine dials the others again.
    #[cold]
    pub fn reset(&mut self, cause: &Error) {
        self.port.reset();
        self.contacts.clear();
        let links: Vec<_> = self.channels.iter_mut().map(|(link, _)| link).collect();
        links.into_iter().for_each(|link| self.cut_off(link, cause));
        let tokens: Vec<_> = self.ops.iter_mut().map(|(token, _)| token).collect();
        tokens.into_iter().for_each(|token| _ = self.retire(token));
    }

    /// Fails a link whose peer can no longer be named.
    pub(super) fn cut_off(&mut self, link: usize, cause: &Error) {
        self.channels[link].contact = None;
        self.channels[link].fail(cause.clone());
        self.drop_backlog(link);
    }

    fn drop_backlog(&mut self, link: usize) {
        while let Some(token) = self.channels[link].backlog.pop_front() {
            self.retire(token);
        }
        self.backlogged.retain(|&other| other != link);
    }

    /// Forgets a link for which the port holds only messages.
    pub fn remove(&mut self, link: usize) {
        self.drop_backlog(link);
        for (_, op) in self.ops.iter_mut() {
            op.link.take_if(|owner| *owner == link);
        }
        self.channels.remove(link);
    }
}
