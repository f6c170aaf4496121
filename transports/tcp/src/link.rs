//! An open link.

use crate::Tcp;
use crate::board::{Board, EVENTS};
use crate::frames::{HEADER, Outbox, Outgoing, PutHeader};
use crate::inbox::{Destination, Inbox, Recipient};
use crate::inline::Inlining;
use crate::lending::{Proof, Retraction};
use crate::pool::Driver;
use crate::probe::Probe;
use crate::socket::{self, Connected};
use crate::stall::{SendWatch, watch_arrivals};
use crate::streams::Streams;
use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use weft_core::fabric::{Event, Link, NOTE_BYTES, Posted, Put, Span, Target};
use weft_core::{Error, Result, error};

/// The control socket's room for frames besides one of the longest.
const SLACK: usize = 2048;
/// The puts that may wait on the control socket.
const INLINE_PUTS: usize = 32;

/// What a link is made of.
pub struct Sockets {
    pub control: Connected,
    pub streams: Vec<Connected>,
    pub probe: Arc<Probe>,
    pub proof: Proof,
    /// The file of the proof's shared page, through which the peer finds it.
    pub page_file: Option<File>,
}

/// A call that the peer's process has yet to answer.
struct Unanswered {
    /// By its answer, the peer has looked for the shared page.
    _page_file: Option<File>,
}

/// A control socket, data streams and a share in a probe.
pub struct TcpLink {
    streams: Option<Streams>,
    /// What is left of the streams while the link closes.
    retraction: Option<Retraction>,
    /// At the end that dialled, until the peer's first note.
    unanswered: Option<Unanswered>,
    /// `None` once the link has fenced itself.
    inbox: Option<Inbox>,
    outbox: Outbox,
    control: Connected,
    /// A write failed. The peer's last notes may still be unread, so it is reported after them.
    broken: Option<Error>,
    /// Some socket may hold bytes that the peer's kernel has not acknowledged.
    has_written: bool,
    /// One for each socket.
    send_watches: Vec<SendWatch>,
    watches_arrivals: bool,
    patience: Duration,
    /// How many buffers are exposed.
    exposed: usize,
    /// The longest buffer that the GPU may read while it fills.
    polled_bytes: usize,
    inlining: Inlining,
    board: Arc<Board>,
    events: Vec<Event<'static>>,
    probe: Arc<Probe>,
}

impl TcpLink {
    pub(crate) fn dialled(sockets: Sockets, tcp: &Tcp) -> Result<Self> {
        Self::new(sockets, false, tcp)
    }

    pub(crate) fn accepted(sockets: Sockets, tcp: &Tcp) -> Result<Self> {
        Self::new(sockets, true, tcp)
    }

    fn new(sockets: Sockets, receives: bool, tcp: &Tcp) -> Result<Self> {
        let Sockets { control, streams, probe, proof, page_file } = sockets;
        let Tcp { settings, pools, .. } = tcp;
        let send_watches = vec![SendWatch::default(); 1 + streams.len()];
        settings.suit_path(streams.iter().chain([&control]).map(|socket| &**socket));
        let short = HEADER + NOTE_BYTES + SLACK;
        let long = short + settings.eager_limit.0;
        let board = Arc::new(Board::new(receives, proof));
        let driver = (!streams.is_empty()).then(|| pools.driver(streams.len())).transpose()?;
        let spin = matches!(driver, Some(Driver::Workers(_))).then_some(settings.spin);
        let streams = driver.map(|driver| Streams::new(streams, receives, &board, driver));
        Ok(Self {
            streams: streams.transpose()?,
            retraction: None,
            unanswered: (!receives).then_some(Unanswered { _page_file: page_file }),
            inbox: Some(Inbox::new(if receives { long } else { short })),
            outbox: if receives { Outbox::new(short, 0) } else { Outbox::new(long, INLINE_PUTS) },
            control,
            broken: None,
            has_written: false,
            send_watches,
            watches_arrivals: false,
            patience: settings.patience,
            exposed: 0,
            polled_bytes: tcp.polled_bytes,
            inlining: Inlining::new(settings.inline_limit.map(|bytes| bytes.0), spin),
            board,
            events: Vec::with_capacity(EVENTS),
            probe,
        })
    }

    #[inline]
    fn write(&mut self) {
        if !self.outbox.is_empty() && self.broken.is_none() {
            self.broken =
                self.outbox.write(&self.control, |op| self.events.push(Event::Sent(op))).err();
        }
    }

    #[inline]
    fn read(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        let Some(inbox) = &mut self.inbox else { return Ok(()) };
        let mut recipient = Direct {
            board: &self.board,
            exposed: self.exposed,
            unanswered: &mut self.unanswered,
            sink,
        };
        match inbox.read(&self.control, &mut recipient)? {
            true => Ok(()),
            false => Err(error!(Remote, "the peer closed the socket")),
        }
    }
}

fn descriptors(control: &Connected, streams: Option<&Streams>) -> impl Iterator<Item = RawFd> {
    streams.into_iter().flat_map(Streams::descriptors).chain([control.as_raw_fd()])
}

/// Passes the control socket's frames straight to the engine.
struct Direct<'a, S> {
    board: &'a Board,
    exposed: usize,
    unanswered: &'a mut Option<Unanswered>,
    sink: &'a mut S,
}

// SAFETY: an exposure is writable until it is withdrawn, and `withdraw` drops the inbox if a claim
// is open then.
unsafe impl<S: FnMut(Event<'_>)> Recipient for Direct<'_, S> {
    #[inline]
    fn note(&mut self, note: &[u8]) -> Result<()> {
        *self.unanswered = None;
        (self.sink)(Event::Note(note));
        Ok(())
    }

    fn claim(&mut self, put: PutHeader) -> Result<Destination> {
        self.board.claim(put)
    }

    fn landed(&mut self, put: PutHeader) -> Result<()> {
        (self.sink)(self.board.release(put, false));
        Ok(())
    }

    fn expects_put(&self) -> bool {
        self.exposed > 0
    }
}

// SAFETY: the caller's memory is touched within a call of the link, by a worker, or by the kernel
// through pages lent to a stream. Dropping `Streams` fences the workers, and dropping a
// `Retraction` waits for the pages. Every buffer that the GPU may poll is filled by `copy_in_order`.
unsafe impl Link for TcpLink {
    type Key = ();

    #[inline]
    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        if !self.outbox.add_note(note) {
            self.write();
            if !self.outbox.add_note(note) {
                return Ok(Posted::Busy);
            }
        }
        Ok(Posted::Yes)
    }

    unsafe fn expose(&mut self, slot: u8, buffer: Span<'_, ()>) -> Result<Target> {
        self.exposed += 1;
        let is_polled = buffer.len <= self.polled_bytes;
        self.board.expose(slot, buffer.address.expose_provenance(), buffer.len as u32, is_polled);
        Ok(Target { address: slot.into(), key: 0 })
    }

    fn withdraw(&mut self, slot: u8) {
        self.exposed -= 1;
        if !self.board.withdraw(slot) {
            (self.streams, self.inbox) = (None, None);
            self.board.fail(error!(Remote, "the peer kept writing to a finished buffer"));
        }
    }

    #[inline]
    unsafe fn put(&mut self, put: Put<'_, ()>) -> Result<Posted> {
        self.has_written = true;
        let (len, offset) = (put.source.len as u32, put.offset as u32);
        let header = PutHeader { slot: put.target.address as u8, len, offset, stamp: put.stamp };
        let outgoing =
            Outgoing { header, source: put.source.address.expose_provenance(), op: put.op };
        // SAFETY: the caller's promise, and both are dropped with the link.
        let taken = unsafe {
            match &mut self.streams {
                Some(streams) if !self.inlining.takes(put.source.len, Instant::now) => {
                    streams.add(outgoing)
                }
                _ => self.outbox.add_put(outgoing),
            }
        };
        Ok(if taken { Posted::Yes } else { Posted::Busy })
    }

    #[inline]
    fn push(&mut self) -> Result<bool> {
        self.has_written |= !self.outbox.is_empty();
        self.streams.as_mut().map_or(Ok(()), Streams::start)?;
        self.write();
        Ok(self.outbox.is_empty())
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        self.write();
        if let Some(streams) = &mut self.streams {
            streams.drive(self.exposed > 0);
        }
        self.events.drain(..).for_each(&mut *sink);
        let failure = self.board.collect(&mut self.events).or_else(|| self.broken.clone());
        self.events.drain(..).for_each(&mut *sink);
        // Even after a failure elsewhere, the control socket may hold the peer's last notes.
        let read = self.read(sink);
        failure.map_or(read, Err)
    }

    fn tend(&mut self, now: Duration) -> Result<()> {
        self.board.check()?;
        let sockets = || descriptors(&self.control, self.streams.as_ref());
        if self.has_written {
            let mut is_busy =
                !self.outbox.is_empty() || self.streams.as_ref().is_some_and(Streams::is_busy);
            for (socket, watch) in sockets().zip(&mut self.send_watches) {
                is_busy |= watch.check(socket, now, self.patience)?;
            }
            self.has_written = is_busy;
        }
        let awaits_peer = self.exposed > 0 || self.unanswered.is_some();
        if self.watches_arrivals != awaits_peer {
            self.watches_arrivals = awaits_peer;
            let patience = self.watches_arrivals.then_some(self.patience);
            sockets().try_for_each(|socket| watch_arrivals(socket, patience))?;
        }
        self.probe.check()
    }

    fn is_delivered(&self) -> bool {
        self.outbox.is_empty() && socket::unacknowledged(self.control.as_raw_fd()) == 0
    }

    fn poll_close(&mut self) -> bool {
        if let Some(mut streams) = self.streams.take() {
            self.retraction = Some(streams.close());
        }
        self.retraction.as_mut().is_none_or(Retraction::is_complete)
    }

    fn retransmits(&self) -> u64 {
        socket::retransmits(self.control.as_raw_fd())
            + self.streams.as_ref().map_or(0, Streams::retransmits)
    }
}
