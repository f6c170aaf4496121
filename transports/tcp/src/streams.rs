//! A link's data streams, and what they share with the thread that calls the link.

use crate::frames::{HEADER, Inbox, Outgoing, PutHeader, Recipient};
use crate::pool::{Driver, Job, Poller};
use crate::socket::{Connected, is_writable, retransmits};
use crate::splice::{self, Pipe, Transfer};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use weft_core::fabric::{Event, SLOTS};
use weft_core::{Error, Result, error, lock};

/// The puts that may wait for a stream.
const QUEUE: usize = 64;
/// The events that fit between two polls before their list has to grow.
pub const EVENTS: usize = 128;
/// A stream lets others have its worker after this many puts.
const TURN: usize = 4;
const LAST_WORDS: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default)]
struct Exposure {
    address: usize,
    len: u32,
    /// The puts that it has taken, which bounds the reports that a peer can cause.
    puts: u8,
    /// The puts that are being written into it.
    writers: u8,
}

struct State {
    /// Empty on the end that dialled.
    exposures: Box<[Exposure]>,
    queue: VecDeque<Outgoing>,
    /// A bit for each sending stream that has no put and is not armed.
    idle: u32,
    events: Vec<Event<'static>>,
    failure: Option<Error>,
    /// When the peer closed a stream in good order, as a process that exits does.
    ended: Option<Instant>,
}

pub struct Board {
    state: Mutex<State>,
    /// There are events or a failure. It lets a poll skip the lock.
    has_news: AtomicBool,
    closing: AtomicBool,
}

impl Board {
    pub fn new(receives: bool) -> Self {
        let state = State {
            exposures: vec![Exposure::default(); if receives { SLOTS } else { 0 }].into(),
            queue: VecDeque::with_capacity(if receives { 0 } else { QUEUE }),
            idle: 0,
            events: Vec::with_capacity(EVENTS),
            failure: None,
            ended: None,
        };
        Self { state: state.into(), has_news: false.into(), closing: false.into() }
    }

    pub fn expose(&self, slot: u8, address: usize, len: u32) {
        lock(&self.state).exposures[usize::from(slot)] =
            Exposure { address, len, puts: 0, writers: 0 };
    }

    /// Returns whether no put was being written into it.
    pub fn withdraw(&self, slot: u8) -> bool {
        std::mem::take(&mut lock(&self.state).exposures[usize::from(slot)]).writers == 0
    }

    /// The address at which `put` lands. Follow it with [`release`](Self::release).
    pub fn claim(&self, put: PutHeader) -> Result<usize> {
        let mut state = lock(&self.state);
        let end = u64::from(put.offset) + u64::from(put.len);
        let fits = |exposure: &&mut Exposure| end <= exposure.len.into() && exposure.puts < u8::MAX;
        let Some(exposure) = state.exposures.get_mut(usize::from(put.slot)).filter(fits) else {
            return Err(error!(
                Remote,
                "the peer put {} bytes outside any offered buffer", put.len
            ));
        };
        exposure.puts += 1;
        exposure.writers += 1;
        Ok(exposure.address + put.offset as usize)
    }

    /// Ends a claim. With `report`, the link's next poll gets the event that this returns.
    pub fn release(&self, put: PutHeader, report: bool) -> Event<'static> {
        let mut state = lock(&self.state);
        let exposure = &mut state.exposures[usize::from(put.slot)];
        exposure.writers = exposure.writers.saturating_sub(1);
        let event = Event::Landed { stamp: put.stamp, len: put.len as usize };
        if report {
            self.post(&mut state, event);
        }
        event
    }

    fn post(&self, state: &mut State, event: Event<'static>) {
        state.events.push(event);
        self.has_news.store(true, Ordering::Release);
    }

    pub fn report(&self, event: Event<'static>) {
        self.post(&mut lock(&self.state), event);
    }

    pub fn fail(&self, error: Error) {
        lock(&self.state).failure.get_or_insert(error);
        self.has_news.store(true, Ordering::Release);
    }

    /// Fails some time after a stream has ended. Until then the control socket, which may be
    /// slower, can still deliver the last messages of a peer that has exited.
    pub fn check(&self) -> Result<()> {
        match lock(&self.state).ended {
            Some(ended) if ended.elapsed() > LAST_WORDS => {
                Err(error!(Remote, "the peer closed a data stream"))
            }
            _ => Ok(()),
        }
    }

    /// Swaps the events into the empty `events`, and returns any failure.
    #[inline]
    pub fn collect(&self, events: &mut Vec<Event<'static>>) -> Option<Error> {
        if !self.has_news.load(Ordering::Acquire) {
            return None;
        }
        let mut state = lock(&self.state);
        std::mem::swap(&mut state.events, events);
        self.has_news.store(state.failure.is_some(), Ordering::Relaxed);
        state.failure.clone()
    }
}

/// Takes the puts of one data stream.
struct Landing<'a>(&'a Board, &'a Connected);

// SAFETY: an exposure is writable until it is withdrawn, and the link fences every stream if a
// claim is open then.
unsafe impl Recipient for Landing<'_> {
    fn note(&mut self, _: &[u8]) -> Result<()> {
        Err(error!(Remote, "the peer sent a note on a data stream"))
    }

    fn claim(&mut self, put: PutHeader) -> Result<usize> {
        self.0.claim(put)
    }

    fn landed(&mut self, put: PutHeader) -> Result<()> {
        // See `splice::retract`: bytes that were read after a reset cannot be trusted.
        self.1.take_error()?.map_or(Ok(()), Err)?;
        self.0.release(put, true);
        Ok(())
    }
}

enum Direction {
    /// The put that the stream has begun.
    Out(Option<Transfer>),
    In(Inbox),
}

struct Stream {
    position: usize,
    fd: RawFd,
    /// A worker holds this while it touches the caller's memory. `None` once closed.
    open: Mutex<Option<(Connected, Direction)>>,
    board: Arc<Board>,
}

impl Stream {
    /// Returns whether the stream has more to do.
    fn send(
        &self,
        socket: &Connected,
        current: &mut Option<Transfer>,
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
                    current.insert(Transfer::new(put))
                }
            };
            // SAFETY: `Streams::add` was promised the source, and dropping the streams retracts
            // whatever the kernel still holds.
            let Some(op) = (unsafe { transfer.advance(socket, pipe) })? else { break };
            self.board.report(Event::Sent(op));
            *current = None;
        }
        Ok(true)
    }

    /// Takes one turn. `again` gets the events that the next should wait for, if one is needed.
    fn turn(&self, pipe: &mut Option<Pipe>, again: impl FnOnce(i32) -> io::Result<()>) {
        let mut open = lock(&self.open);
        let Some((socket, direction)) = &mut *open else { return };
        let wanted = match direction {
            Direction::Out(current) => {
                self.send(socket, current, pipe).map(|more| more.then_some(libc::EPOLLOUT))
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
                false => (Direction::Out(None), 0),
            };
            let (fd, open) = (socket.as_raw_fd(), Some((socket, direction)).into());
            let stream = this.streams.push_mut(Arc::new(Stream {
                position,
                fd,
                open,
                board: Arc::clone(board),
            }));
            if let Driver::Workers(pool) = &this.driver {
                pool.poller.add(fd, events, Arc::clone(stream) as _)?;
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
            if !pool.poller.hand_over(|| Arc::clone(stream) as _) {
                pool.poller.arm(stream.fd, libc::EPOLLOUT)?;
            }
        }
        self.unstarted = 0;
        Ok(())
    }

    /// Does a worker's part, if there is none. `awaits_puts` says that a read may find something.
    #[inline]
    pub fn drive(&mut self, awaits_puts: bool) {
        if self.unfinished {
            self.write();
        } else if awaits_puts && matches!(self.driver, Driver::Caller(_)) {
            self.streams[0].turn(&mut None, |_| Ok(()));
        }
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
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.board.closing.store(true, Ordering::Relaxed);
        let mut lenders = Vec::new();
        for stream in &self.streams {
            let mut open = lock(&stream.open);
            if let Driver::Workers(pool) = &self.driver {
                pool.poller.remove(stream.fd);
            }
            if let Some((socket, Direction::Out(_))) = open.take() {
                lenders.push(socket);
            }
        }
        splice::retract(&lenders);
    }
}
