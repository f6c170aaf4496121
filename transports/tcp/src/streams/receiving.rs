//! One data stream, at the end that receives.

use super::StreamShared;
use crate::frames::HEADER;
use crate::inbox::{Inbox, Recipient};
use crate::lending::Revocation;
use crate::pool::{EventFlags, Job, Poller};
use crate::put::{Destination, PutHeader};
use crate::socket::{self, Connected};
use crate::splice::Pipe;
use crate::wire::Wire;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use weft_core::{Result, error, lock};

#[derive(Clone, Copy, PartialEq)]
enum Usage {
    /// No put has begun. The sender may give the stream up without a word.
    Unused,
    Used,
    /// The end frame has come.
    Ended,
}

/// Takes the frames of one data stream.
struct StreamRecipient<'a> {
    stream: &'a ReceivingStream,
    socket: &'a Connected,
    usage: &'a mut Usage,
    is_worker: bool,
    /// The put that is being read began in this turn.
    has_claimed: bool,
}

// SAFETY: an exposure is writable until it is withdrawn, and the link fences every stream if a
// claim is open then.
unsafe impl Recipient for StreamRecipient<'_> {
    fn note(&mut self, _: &[u8]) -> Result<()> {
        Err(error!(Remote, "the peer sent a note on a data stream"))
    }

    fn claim(&mut self, put: PutHeader) -> Result<Destination> {
        if std::mem::replace(self.usage, Usage::Used) == Usage::Ended {
            return Err(error!(Remote, "the peer sent a put on a data stream that it had ended"));
        }
        self.has_claimed = true;
        self.stream.shared.claim(put)
    }

    fn landed(&mut self, put: PutHeader) -> Result<()> {
        self.stream.shared.release(put, true);
        // The sender's send completes only when its kernel has this. It takes some microseconds,
        // for which the receive need not wait.
        socket::acknowledge(self.socket);
        self.stream.shared.handle_read(put, !self.has_claimed);
        Ok(())
    }

    fn end_of_stream(&mut self) -> Result<()> {
        *self.usage = Usage::Ended;
        Ok(())
    }

    fn is_worker(&self) -> bool {
        self.is_worker
    }

    #[inline]
    fn check_source(&self) -> Result<()> {
        if self.stream.page.as_ref().is_some_and(Revocation::is_revoked) {
            return Err(error!(Remote, "the peer dropped the link in the middle of a message"));
        }
        Ok(())
    }
}

struct Open {
    socket: Arc<Connected>,
    wire: Wire,
    inbox: Inbox,
    usage: Usage,
}

pub struct ReceivingStream {
    /// A worker holds this while it touches the caller's memory. `None` once fenced.
    open: Mutex<Option<Open>>,
    /// No further turn should begin. The lock above orders everything else.
    is_finished: AtomicBool,
    page: Option<Revocation>,
    shared: Arc<StreamShared>,
}

impl ReceivingStream {
    pub fn new(
        socket: Arc<Connected>,
        wire: Wire,
        page: Option<Revocation>,
        shared: Arc<StreamShared>,
    ) -> Self {
        let mut open = Open { socket, wire, inbox: Inbox::new(HEADER), usage: Usage::Unused };
        open.inbox.reserve();
        Self { open: Some(open).into(), is_finished: false.into(), page, shared }
    }

    /// Reads what has come. It calls `rearm` if more may follow.
    pub fn take_turn(&self, is_worker: bool, rearm: impl FnOnce(&Connected) -> io::Result<()>) {
        if self.is_finished() {
            return;
        }
        let mut open = lock(&self.open);
        let Some(Open { socket, wire, inbox, usage }) = &mut *open else { return };
        let mut recipient =
            StreamRecipient { stream: self, socket, usage, is_worker, has_claimed: false };
        let is_open = inbox.read(socket.as_raw_fd(), wire, &mut recipient);
        // A recorded greeting can be played again, so only a record proves that the caller has the key.
        let is_peer = *usage != Usage::Unused || matches!(wire, Wire::Clear);
        match (is_open, *usage) {
            (Err(error), _) if inbox.is_corrupt() && is_peer => {
                self.finish();
                self.shared.count_corrupt_frame();
                self.shared.fail(error);
            }
            (_, Usage::Ended) | (Ok(false) | Err(_), Usage::Unused) => self.finish(),
            (Ok(true), _) => rearm(socket).unwrap_or_else(|cause| self.shared.fail(cause.into())),
            (Ok(false), Usage::Used) => self.shared.handle_unexpected_close(),
            (Err(error), Usage::Used) => {
                self.finish();
                self.shared.fail(error);
            }
        }
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished.load(Relaxed)
    }

    /// Keeps workers from beginning another turn, so that they cannot starve [`fence`](Self::fence).
    pub fn finish(&self) {
        self.is_finished.store(true, Relaxed);
    }

    /// Waits out any turn. Afterwards the stream touches neither memory nor its socket.
    pub fn fence(&self) {
        *lock(&self.open) = None;
    }
}

impl Job for ReceivingStream {
    fn run(&self, poller: &Poller, _: &mut Option<Pipe>, is_worker: bool) {
        self.take_turn(is_worker, |socket| poller.arm(socket, EventFlags::IN));
    }

    fn is_network_bound(&self) -> bool {
        self.shared.is_network_bound()
    }

    fn abandon(&self) {
        self.shared.handle_worker_panic();
    }
}
