//! What a hub does with its port's completions.

use super::{Hub, Op, Purpose};
use crate::frame::{Control, Frame, Header, Signal};
use crate::{Completion, Peer, Port, Transfer, Work};
use weft_core::fabric::Event;
use weft_core::wire::Reader;
use weft_core::{Error, error};

/// A completion that may need the port, and so waits until the port has returned.
pub enum Chore {
    Control(usize, Control),
    Signal(Signal, usize),
    Done { token: usize, len: usize, stamp: u32 },
    Cancelled(usize),
    Failed(usize, Error),
    Lost(Peer, Error),
}

impl<P: Port> Hub<P> {
    /// Advances every link.
    #[inline]
    pub fn progress(&mut self) {
        let Self { port, channels, chores, .. } = self;
        let progressed = port.progress(&mut |completion| match completion {
            Completion::Message(bytes) => {
                let mut reader = Reader::new(bytes);
                // Anything else is late, for a link that has been dropped.
                if let Ok(Header { to, sequence }) = Header::read(&mut reader)
                    && let Some(channel) = channels.get_mut(to.index as usize)
                    && channel.secret == to.secret
                {
                    let control = |frame| chores.push(Chore::Control(to.index as usize, frame));
                    let arrived = channel.arrive(sequence, reader.rest(), control);
                    arrived.unwrap_or_else(|error| channel.fail(error));
                }
            }
            Completion::Signal { signal, len } => chores.push(Chore::Signal(Signal(signal), len)),
            Completion::Done { token, len, stamp } => {
                chores.push(Chore::Done { token, len, stamp })
            }
            Completion::Cancelled(token) => chores.push(Chore::Cancelled(token)),
            Completion::Failed(token, error) => chores.push(Chore::Failed(token, error)),
            Completion::Lost(peer, error) => chores.push(Chore::Lost(peer, error)),
        });
        if !self.chores.is_empty() {
            let mut chores = std::mem::take(&mut self.chores);
            // Nothing more may be sent to a lost peer, whatever came before the news.
            for chore in &chores {
                if let Chore::Lost(peer, error) = chore {
                    self.on_lost(*peer, error);
                }
            }
            chores.drain(..).for_each(|chore| self.do_chore(chore));
            self.chores = chores;
        }
        match progressed {
            Ok(()) => self.start_backlogs(),
            Err(error) => self.reset(&error),
        }
        if self.reopening.is_some() {
            self.advance_reopening();
        }
    }

    #[inline]
    fn do_chore(&mut self, chore: Chore) {
        match chore {
            Chore::Control(link, frame) => self.on_control(link, frame),
            Chore::Signal(signal, len) => self.on_signal(signal, len),
            Chore::Done { token, len, stamp } => self.on_done(token, len, stamp),
            Chore::Cancelled(token) => match self.ops.get_mut(token).map(|op| op.purpose) {
                Some(Purpose::Withdrawn) => _ = self.retire(token),
                _ => self.on_failed(token, error!(Remote, "a transfer was cancelled")),
            },
            Chore::Failed(token, error) => self.on_failed(token, error),
            Chore::Lost(..) => {}
        }
    }

    fn on_control(&mut self, link: usize, frame: Control) {
        let channel = &mut self.channels[link];
        match (frame, self.transfer) {
            (Control::Ping { sent }, _) => {
                channel.peer_sent = Some(sent);
                let sent = channel.puts_sent();
                self.send(link, Frame::Control(Control::Pong { sent }));
            }
            (Control::Pong { sent }, _) => channel.peer_sent = Some(sent),
            (Control::Close { puts }, _) => {
                channel.peer_closed = Some(puts);
                channel.fail(error!(Remote, "the peer closed the link"));
                self.send_close(link);
            }
            (Control::Announce { tag, offset, len }, Transfer::Tagged) => {
                self.on_announce(link, tag, offset as usize, len as usize);
            }
            (Control::Landed { stamp, len, target }, Transfer::Rma) => {
                channel.contact.inspect(|&contact| self.contacts[contact].transfers += 1);
                self.on_written(link, target, len as usize, stamp);
            }
            _ => channel.fail(error!(Remote, "the peer sent a frame that is out of place")),
        }
    }

    #[inline]
    pub(super) fn on_done(&mut self, token: usize, len: usize, stamp: u32) {
        let Some(Op { link: Some(link), purpose, work, buffer }) = self.retire(token) else {
            return;
        };
        let channel = &mut self.channels[link];
        match purpose {
            Purpose::Message => return,
            Purpose::Flush(op) => {
                channel.flushed += 1;
                return channel.events.push(Event::Flushed(op));
            }
            Purpose::Put { op, .. } => channel.events.push(Event::Sent(op)),
            Purpose::Waiting(slot) | Purpose::Announced(slot) => {
                let start = channel.exposures[usize::from(slot)].map(|it| it.buffer.address.addr());
                let offset = buffer.address.addr().wrapping_sub(start.unwrap_or(0));
                channel.place(slot, offset, len, stamp);
            }
            Purpose::Withdrawn => channel
                .fail(error!(Internal, "the library filled a receive after its cancellation")),
        }
        channel.contact.inspect(|&contact| self.contacts[contact].transfers += 1);
        if let (Purpose::Put { stamp, .. }, Work::Write(_, target)) = (purpose, work) {
            let len = buffer.len as u32;
            self.send(link, Frame::Control(Control::Landed { stamp, len, target }));
        }
    }

    #[cold]
    pub(super) fn on_failed(&mut self, token: usize, error: Error) {
        if let Some(Op { link: Some(link), .. }) = self.retire(token) {
            self.channels[link].fail(error);
        }
    }

    #[cold]
    fn on_lost(&mut self, peer: Peer, error: &Error) {
        let Some(contact) = self.contacts.iter().position(|known| known.peer == Some(peer)) else {
            return;
        };
        self.contacts[contact].peer = None;
        let links = self.channels.iter_mut().filter(|(_, c)| c.contact == Some(contact));
        for link in links.map(|(link, _)| link).collect::<Vec<_>>() {
            self.cut_off(link, error);
        }
    }
}
