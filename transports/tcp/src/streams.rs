//! A link's data streams.

use crate::board::{Board, EVENTS, QUEUE};
use crate::frames::{HEADER, Outgoing, PutHeader};
use crate::inbox::{Destination, Inbox, Recipient};
use crate::lending::{LentPuts, Retraction};
use crate::pool::{Driver, Job, Poller};
use crate::socket::{self, Connected, is_writable, retransmits};
use crate::splice::{self, Pipe, Transfer};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;
use weft_core::fabric::Event;
use weft_core::{Result, error, lock};

/// A stream lets others have its worker after this many puts.
const TURN: usize = 4;

/// Takes the puts of one data stream.
struct Landing<'a>(&'a Board, &'a Connected);

// SAFETY: an exposure is writable until it is withdrawn, and the link fences every stream if a
// claim is open then.
unsafe impl Recipient for Landing<'_> {
    fn note(&mut self, _: &[u8]) -> Result<()> {
        Err(error!(Remote, "the peer sent a note on a data stream"))
    }

    fn claim(&mut self, put: PutHeader) -> Result<Destination> {
        self.0.claim(put)
    }

    fn landed(&mut self, put: PutHeader) -> Result<()> {
        // The sender's send completes only when its kernel has this.
        socket::acknowledge(self.1);
        self.0.release(put, true);
        Ok(())
    }

    #[inline]
    fn check_source(&self) -> Result<()> {
        if self.0.proof.is_revoked() {
            return Err(error!(Remote, "the peer dropped the link in the middle of a message"));
        }
        Ok(())
    }
}

struct Outbound {
    /// The put that the stream has begun.
    current: Option<Transfer>,
    lent: LentPuts,
}

impl Outbound {
    fn has_lent_pages(&self) -> bool {
        !self.lent.is_empty() || self.current.as_ref().is_some_and(|put| put.has_lent)
    }
}

enum Direction {
    Out(Outbound),
    In(Inbox),
}

struct Stream {
    position: usize,
    fd: RawFd,
    /// A worker holds this while it touches the caller's memory. `None` once closed.
    open: Mutex<Option<(Connected, Direction)>>,
    /// Some put is written and not yet reported sent. It lets a poll skip the lock.
    has_lent_puts: AtomicBool,
    board: Arc<Board>,
}

impl Stream {
    /// Returns whether the stream has more to do.
    fn send(
        &self,
        socket: &Connected,
        Outbound { current, lent }: &mut Outbound,
        pipe: &mut Option<Pipe>,
    ) -> Result<bool> {
        for turn in 0..=TURN {
            let transfer = match current {
                Some(transfer) => transfer,
                None => {
                    let mut state = lock(&self.board.state);
                    if state.queue.is_empty() {
                        state.idle |= 1 << self.position;
                        return Ok(false);
                    }
                    state.idle &= !(1 << self.position);
                    let Some(put) = state.queue.pop_front_if(|_| turn < TURN) else { break };
                    current.insert(Transfer::new(put, self.board.proof.allows_lending()))
                }
            };
            let before = transfer.written;
            // SAFETY: `Streams::add` was promised the source until the put is reported sent, and
            // closing the streams retracts whatever the kernel still holds.
            let finished = unsafe { transfer.advance(socket, pipe) }?;
            lent.written += (transfer.written - before) as u64;
            match finished {
                Some(op) if transfer.has_lent => lent.push(op),
                Some(op) => self.board.report(Event::Sent(op)),
                None => {}
            }
            self.release(lent);
            if current.take_if(|_| finished.is_some()).is_none() {
                break;
            }
        }
        Ok(true)
    }

    fn release(&self, lent: &mut LentPuts) {
        lent.release(self.fd, |op| self.board.report(Event::Sent(op)));
        self.has_lent_puts.store(!lent.is_empty(), Ordering::Relaxed);
    }

    /// Reports the puts that the kernel has let go since the last write. A worker that holds the
    /// stream does so itself.
    #[inline]
    fn poll_lent(&self) {
        if self.has_lent_puts.load(Ordering::Relaxed)
            && let Ok(mut open) = self.open.try_lock()
            && let Some((_, Direction::Out(outbound))) = &mut *open
        {
            self.release(&mut outbound.lent);
        }
    }

    /// Takes one turn. `again` gets the events that the next should wait for, if one is needed.
    fn turn(&self, pipe: &mut Option<Pipe>, again: impl FnOnce(i32) -> io::Result<()>) {
        let mut open = lock(&self.open);
        let Some((socket, direction)) = &mut *open else { return };
        let wanted = match direction {
            Direction::Out(outbound) => {
                self.send(socket, outbound, pipe).map(|more| more.then_some(libc::EPOLLOUT))
            }
            Direction::In(inbox) => {
                inbox.read(socket, &mut Landing(&self.board, socket)).map(|open| {
                    if !open {
                        lock(&self.board.state).ended.get_or_insert_with(Instant::now);
                    }
                    open.then_some(libc::EPOLLIN)
                })
            }
        };
        let armed = wanted.and_then(|events| Ok(events.map_or(Ok(()), again)?));
        armed.unwrap_or_else(|error| self.board.fail(error));
    }
}

impl Job for Stream {
    fn run(&self, poller: &Poller, pipe: &mut Option<Pipe>) {
        // Stepping aside here keeps a busy stream from starving the thread that closes it.
        if !self.board.closing.load(Ordering::Relaxed) {
            self.turn(pipe, |events| poller.arm(self.fd, events));
        }
    }

    fn abandon(&self) {
        self.board.fail(error!(Internal, "a TCP worker panicked; please report this bug"));
    }
}

/// The data streams of one link. Dropping them ends all their access to the caller's memory.
pub struct Streams {
    streams: Vec<Arc<Stream>>,
    /// The puts queued since the last [`start`](Self::start).
    unstarted: usize,
    /// The caller's last turn left a put unfinished.
    unfinished: bool,
    board: Arc<Board>,
    driver: Driver,
}

impl Streams {
    pub fn new(
        sockets: Vec<Connected>,
        receives: bool,
        board: &Arc<Board>,
        driver: Driver,
    ) -> Result<Self> {
        let mut this = Self {
            streams: Vec::new(),
            unstarted: 0,
            unfinished: false,
            board: Arc::clone(board),
            driver,
        };
        lock(&board.state).idle = (1 << sockets.len()) - 1;
        for (position, socket) in sockets.into_iter().enumerate() {
            let (direction, events) = match receives {
                true => (Direction::In(Inbox::new(HEADER)), libc::EPOLLIN),
                false => {
                    let lent = LentPuts::with_capacity(EVENTS);
                    (Direction::Out(Outbound { current: None, lent }), 0)
                }
            };
            let (fd, open) = (socket.as_raw_fd(), Some((socket, direction)).into());
            let stream = Arc::new(Stream {
                position,
                fd,
                open,
                has_lent_puts: false.into(),
                board: Arc::clone(board),
            });
            this.streams.push(Arc::clone(&stream));
            if let Driver::Workers(pool) = &this.driver {
                pool.poller.add(fd, events, stream)?;
            }
        }
        Ok(this)
    }

    /// Queues `put` if there is room.
    ///
    /// # Safety
    /// As for [`Link::put`](weft_core::fabric::Link::put).
    pub unsafe fn add(&mut self, put: Outgoing) -> bool {
        let mut state = lock(&self.board.state);
        let fits = state.queue.len() < QUEUE;
        if fits {
            state.queue.push_back(put);
            self.unstarted += 1;
        }
        fits
    }

    /// Wakes an idle stream for each new put. The rest go to whichever stream finishes first.
    #[inline]
    pub fn start(&mut self) -> Result<()> {
        let Driver::Workers(pool) = &self.driver else {
            if self.unstarted > 0 {
                self.write();
            }
            return Ok(());
        };
        while self.unstarted > 0 {
            let mut state = lock(&self.board.state);
            if state.idle == 0 || state.queue.is_empty() {
                break;
            }
            let position = state.idle.trailing_zeros();
            state.idle &= !(1 << position);
            drop(state);
            self.unstarted -= 1;
            let stream = &self.streams[position as usize];
            if !pool.poller.handoff.offer(|| Arc::clone(stream) as _) {
                pool.poller.arm(stream.fd, libc::EPOLLOUT)?;
            }
        }
        self.unstarted = 0;
        Ok(())
    }

    /// Does a worker's part if there is none, and reports lent puts that are free. `awaits_puts` says that a read may find something.
    #[inline]
    pub fn drive(&mut self, awaits_puts: bool) {
        if self.unfinished {
            self.write();
        } else if awaits_puts && matches!(self.driver, Driver::Caller(_)) {
            self.streams[0].turn(&mut None, |_| Ok(()));
        }
        self.streams.iter().for_each(|stream| stream.poll_lent());
    }

    fn write(&mut self) {
        let (Driver::Caller(pipe), [stream]) = (&self.driver, &self.streams[..]) else { return };
        self.unstarted = 0;
        // Lending pages to a full socket is wasted work.
        if self.unfinished && !is_writable(stream.fd) {
            return;
        }
        self.unfinished = false;
        let again = |_| {
            self.unfinished = true;
            Ok(())
        };
        // Copying beats waiting for another thread's pipe.
        let mut pipe = pipe.try_lock();
        splice::without_sigpipe(|| stream.turn(pipe.as_deref_mut().unwrap_or(&mut None), again));
    }

    /// Whether any stream has a put to write.
    pub fn is_busy(&self) -> bool {
        lock(&self.board.state).idle.count_ones() as usize != self.streams.len()
    }

    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.streams.iter().map(|stream| stream.fd)
    }

    pub fn retransmits(&self) -> u64 {
        self.descriptors().map(retransmits).sum()
    }

    /// Fences the workers, closes the streams, and starts taking lent pages back.
    pub fn close(&mut self) -> Retraction {
        self.board.closing.store(true, Ordering::Relaxed);
        let mut retraction = Retraction::begin();
        for stream in self.streams.drain(..) {
            let mut open = lock(&stream.open);
            if let Driver::Workers(pool) = &self.driver {
                pool.poller.remove(stream.fd);
            }
            if let Some((socket, Direction::Out(outbound))) = open.take() {
                if outbound.has_lent_pages() {
                    retraction.add(socket);
                } else {
                    socket::reset(&socket);
                }
                // Even a put that TCP has acknowledged may lie unread at a peer on this kernel.
                self.board.proof.revoke();
            }
        }
        retraction
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        drop(self.close());
    }
}
