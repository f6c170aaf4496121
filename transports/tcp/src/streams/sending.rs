//! One data stream, at the end that sends.

use super::StreamShared;
use super::shared::{MAX_UNREPORTED_PUTS, NextPut};
use super::transfer::Transfer;
use crate::encoder::Encoder;
use crate::frames::{Header, Kind};
use crate::lending::LentPuts;
use crate::pool::{EventFlags, Job, Poller};
use crate::socket::{self, Connected};
use crate::splice::{Pipe, without_sigpipe};
use crate::wire::Wire;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use weft_core::fabric::Event;
use weft_core::{Result, lock};

/// A stream lets others have its worker after this many puts.
const PUTS_PER_TURN: usize = 4;

struct Open {
    socket: Arc<Connected>,
    wire: Wire,
    encoder: Encoder,
    /// The put that the stream has begun.
    current: Option<Transfer>,
    lent: LentPuts,
}

pub struct SendingStream {
    /// Its bit in the mask of idle streams.
    position: usize,
    may_lend: bool,
    /// A worker holds this while it touches the caller's memory. `None` once fenced.
    open: Mutex<Option<Open>>,
    /// No further turn should begin. The lock above orders everything else.
    is_finished: AtomicBool,
    /// Some put is written and not yet reported sent. It lets a poll skip the lock.
    has_lent_puts: AtomicBool,
    shared: Arc<StreamShared>,
}

impl SendingStream {
    pub fn new(
        socket: Arc<Connected>,
        wire: Wire,
        mut encoder: Encoder,
        position: usize,
        may_lend: bool,
        shared: Arc<StreamShared>,
    ) -> Self {
        encoder.reserve();
        let may_lend = may_lend && matches!(wire, Wire::Clear);
        let lent = LentPuts::with_capacity(if may_lend { MAX_UNREPORTED_PUTS } else { 0 });
        Self {
            position,
            may_lend,
            open: Some(Open { socket, wire, encoder, current: None, lent }).into(),
            is_finished: false.into(),
            has_lent_puts: false.into(),
            shared,
        }
    }

    /// Writes some queued puts. It calls `rearm` if it has more to write.
    pub fn take_turn(
        &self,
        pipe: &mut Option<Pipe>,
        rearm: impl FnOnce(&Connected) -> io::Result<()>,
    ) {
        let mut open = lock(&self.open);
        let Some(open) = &mut *open else { return };
        let sent = self.send(open, pipe);
        self.has_lent_puts.store(!open.lent.is_empty(), Relaxed);
        let outcome = match sent {
            Ok(true) => rearm(&open.socket).map_err(Into::into),
            other => other.map(drop),
        };
        outcome.unwrap_or_else(|error| self.shared.fail(error));
    }

    /// Returns whether the stream has more to do.
    fn send(&self, open: &mut Open, pipe: &mut Option<Pipe>) -> Result<bool> {
        let Open { socket, wire, encoder, current, lent } = open;
        for turn in 0..=PUTS_PER_TURN {
            let transfer = match current {
                Some(transfer) => transfer,
                None => match self.shared.next_put(self.position, turn < PUTS_PER_TURN) {
                    NextPut::Now(put) => current.insert(Transfer::new(put, self.may_lend)),
                    NextPut::Later => break,
                    NextPut::None => return Ok(false),
                },
            };
            let before = transfer.written;
            // SAFETY: a queued put's source stays valid until it is reported sent or the link is
            // dropped, and dropping the link retracts whatever the kernel still holds.
            let finished = unsafe { transfer.advance(socket.as_raw_fd(), wire, encoder, pipe) }?;
            lent.written += (transfer.written - before) as u64;
            match finished {
                Some(op) if transfer.has_lent => lent.push(op),
                Some(op) => self.shared.report(Event::Sent(op)),
                None => {}
            }
            self.report_returned(socket, lent);
            if finished.is_none() {
                break;
            }
            *current = None;
        }
        Ok(true)
    }

    fn report_returned(&self, socket: &Connected, lent: &mut LentPuts) {
        lent.release(socket.as_raw_fd(), |op| self.shared.report(Event::Sent(op)));
        self.has_lent_puts.store(!lent.is_empty(), Relaxed);
    }

    /// Reports the puts that the kernel has let go since the last write. A worker that holds the
    /// stream does so itself.
    #[inline]
    pub fn poll_lent(&self) {
        if self.has_lent_puts.load(Relaxed)
            && let Ok(mut open) = self.open.try_lock()
            && let Some(Open { socket, lent, .. }) = &mut *open
        {
            self.report_returned(socket, lent);
        }
    }

    /// See [`socket::queued_for_network`]. A stream that is being written counts as empty, since
    /// its bytes may only be passing through.
    pub fn queued_for_network(&self) -> u64 {
        let open = self.open.try_lock();
        let open = open.as_deref().ok().and_then(Option::as_ref);
        open.map_or(0, |open| socket::queued_for_network(&open.socket))
    }

    /// The stream must have no put, and its socket must be empty.
    pub fn write_end_frame(&self) -> Result<()> {
        let Some(Open { socket, wire, .. }) = &mut *lock(&self.open) else { return Ok(()) };
        wire.send_whole(socket.as_raw_fd(), &Header::bare(Kind::EndOfStream).encode())
    }

    /// Comes before the stream is woken. Its turn reports what the kernel has let go, and would
    /// have to wait for a [`poll_lent`](Self::poll_lent) that did the same.
    #[inline]
    pub fn expect_turn(&self) {
        self.has_lent_puts.store(false, Relaxed);
    }

    /// Keeps workers from beginning another turn, so that they cannot starve [`fence`](Self::fence).
    pub fn finish(&self) {
        self.is_finished.store(true, Relaxed);
    }

    /// Waits out any turn. Afterwards the stream touches neither memory nor its socket. Returns
    /// whether the kernel may still hold lent pages.
    pub fn fence(&self) -> bool {
        lock(&self.open).take().is_some_and(|Open { current, lent, .. }| {
            !lent.is_empty() || current.is_some_and(|put| put.has_lent)
        })
    }
}

impl Job for SendingStream {
    fn run(&self, poller: &Poller, pipe: &mut Option<Pipe>, is_worker: bool) {
        if !self.is_finished.load(Relaxed) {
            let mut turn = || self.take_turn(pipe, |socket| poller.arm(socket, EventFlags::OUT));
            if is_worker { turn() } else { without_sigpipe(turn) }
        }
    }

    fn is_network_bound(&self) -> bool {
        self.shared.is_network_bound()
    }

    fn abandon(&self) {
        self.shared.handle_worker_panic();
    }
}
