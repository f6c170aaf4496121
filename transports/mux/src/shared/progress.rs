//! What a shared endpoint does with its endpoint's completions.

use super::state::{Deferred, Op, Purpose, SharedEndpoint};
use crate::frame::{Control, Frame, Header, Signal};
use crate::provider::{Completion, Endpoint, PeerHandle, Transfer, Work};
use weft_core::fabric::Event;
use weft_core::wire::Reader;
use weft_core::{Error, error};

impl<E: Endpoint> SharedEndpoint<E> {
    /// Advances every link.
    #[inline]
    pub fn progress(&mut self) {
        let Self { endpoint, links, deferred, .. } = self;
        let progressed = endpoint.progress(&mut |completion| match completion {
            Completion::Message(bytes) => {
                let mut reader = Reader::new(bytes);
                // Anything else is late, for a link that has been dropped.
                if let Ok(Header { to, sequence }) = Header::read(&mut reader)
                    && let Some(state) = links.get_mut(to.index as usize)
                    && state.secret == to.secret
                {
                    let control =
                        |frame| deferred.push(Deferred::Control(to.index as usize, frame));
                    let arrived = state.arrive(sequence, reader.rest(), control);
                    arrived.unwrap_or_else(|error| state.fail(error));
                }
            }
            Completion::Signal { signal, len } => {
                deferred.push(Deferred::Signal(Signal(signal), len))
            }
            Completion::Done { token, len, stamp } => {
                deferred.push(Deferred::Done { token, len, stamp })
            }
            Completion::Cancelled(token) => deferred.push(Deferred::Cancelled(token)),
            Completion::Failed(token, error) => deferred.push(Deferred::Failed(token, error)),
            Completion::Lost(peer, error) => deferred.push(Deferred::Lost(peer, error)),
        });
        if !self.deferred.is_empty() {
            let mut deferred = std::mem::take(&mut self.deferred);
            // Nothing more may be sent to a lost peer, even in answer to an earlier completion.
            for completion in &deferred {
                if let Deferred::Lost(peer, error) = completion {
                    self.on_lost(*peer, error);
                }
            }
            deferred.drain(..).for_each(|completion| self.handle_deferred(completion));
            self.deferred = deferred;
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
    fn handle_deferred(&mut self, completion: Deferred) {
        match completion {
            Deferred::Control(link, frame) => self.on_control(link, frame),
            Deferred::Signal(signal, len) => self.on_signal(signal, len),
            Deferred::Done { token, len, stamp } => self.on_done(token, len, stamp),
            Deferred::Cancelled(token) => match self.ops.get_mut(token).map(|op| op.purpose) {
                Some(Purpose::Withdrawn { .. }) => _ = self.retire(token),
                _ => self.on_failed(token, error!(Remote, "a transfer was cancelled")),
            },
            Deferred::Failed(token, error) => self.on_failed(token, error),
            Deferred::Lost(..) => {}
        }
    }

    fn on_control(&mut self, link: usize, frame: Control) {
        let state = &mut self.links[link];
        match (frame, self.transfer) {
            (Control::Ping { sent }, _) => {
                state.peer_sent = Some(sent);
                let sent = state.puts_sent();
                self.send(link, Frame::Control(Control::Pong { sent }));
            }
            (Control::Pong { sent }, _) => state.peer_sent = Some(sent),
            (Control::Credit { bytes }, _) => state.note_window.on_credit(bytes),
            (Control::Close { puts }, _) => {
                state.peer_closed = Some(puts);
                state.fail(error!(Remote, "the peer closed the link"));
                self.send_close(link);
            }
            (Control::Announce { tag, offset, len }, Transfer::Tagged) => {
                self.on_announce(link, tag, offset as usize, len as usize);
            }
            (Control::Landed { stamp, len, target }, Transfer::Rma) => {
                state.entry.inspect(|&entry| self.peers[entry].transfers += 1);
                self.on_written(link, target, len as usize, stamp);
            }
            _ => state.fail(error!(Remote, "the peer sent a frame that is out of place")),
        }
    }

    #[inline]
    pub(super) fn on_done(&mut self, token: usize, len: usize, stamp: u32) {
        let Some(Op { link: Some(link), purpose, work, buffer }) = self.retire(token) else {
            return;
        };
        let state = &mut self.links[link];
        match purpose {
            Purpose::Message => return,
            Purpose::Flush(op) => {
                state.flushed += 1;
                return state.events.push(Event::Flushed(op));
            }
            Purpose::Put { op, .. } => state.events.push(Event::Sent(op)),
            Purpose::Waiting { slot, .. } | Purpose::Announced(slot) => {
                let start = state.exposures[usize::from(slot)].map(|it| it.buffer.address.addr());
                let offset = buffer.address.addr().wrapping_sub(start.unwrap_or(0));
                state.place(slot, offset, len, stamp);
            }
            Purpose::Withdrawn { .. } => {
                state.fail(error!(Internal, "the library filled a receive after its cancellation"))
            }
        }
        state.entry.inspect(|&entry| self.peers[entry].transfers += 1);
        if let (Purpose::Put { stamp, .. }, Work::Write(_, target)) = (purpose, work) {
            let len = buffer.len as u32;
            self.send(link, Frame::Control(Control::Landed { stamp, len, target }));
        }
    }

    #[cold]
    pub(super) fn on_failed(&mut self, token: usize, error: Error) {
        if let Some(Op { link: Some(link), .. }) = self.retire(token) {
            self.links[link].fail(error);
        }
    }

    #[cold]
    fn on_lost(&mut self, peer: PeerHandle, error: &Error) {
        let Some(entry) = self.peers.iter().position(|known| known.peer == Some(peer)) else {
            return;
        };
        self.peers[entry].peer = None;
        let links = self.links.iter_mut().filter(|(_, c)| c.entry == Some(entry));
        for link in links.map(|(link, _)| link).collect::<Vec<_>>() {
            self.disconnect(link, error);
        }
    }
}
