//! The workers that move all data streams of a process.
//!
//! The kernel's list of ready sockets is the run queue. Each socket is armed for one event, so one
//! worker at a time owns it, and no worker wakes for a socket that another is already serving.

use crate::cores::Affinity;
use crate::frames::QUANTUM;
use crate::handoff::{Found, Handoff};
use crate::splice::Pipe;
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use weft_core::{Context, Result, lock};

const STOP: u64 = u64::MAX;

/// Something that a worker runs when its socket is ready. It must arm the socket again itself.
pub trait Job: Send + Sync {
    fn run(&self, poller: &Poller, pipe: &mut Option<Pipe>);
    /// `run` panicked.
    fn abandon(&self);
}

pub struct Poller {
    epoll: OwnedFd,
    /// By descriptor. An event for a closed socket may reach its successor, which finds no work.
    jobs: Mutex<HashMap<RawFd, Arc<dyn Job>>>,
    pub handoff: Handoff<Arc<dyn Job>>,
}

fn owned(fd: RawFd) -> io::Result<OwnedFd> {
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the caller has just opened it, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

impl Poller {
    fn control(&self, operation: i32, fd: RawFd, events: i32, token: u64) -> io::Result<()> {
        let mut event = libc::epoll_event { events: events as u32, u64: token };
        // SAFETY: `event` is valid for the call, and the kernel checks the descriptors.
        match unsafe { libc::epoll_ctl(self.epoll.as_raw_fd(), operation, fd, &mut event) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub fn add(&self, fd: RawFd, events: i32, job: Arc<dyn Job>) -> io::Result<()> {
        lock(&self.jobs).insert(fd, job);
        self.control(libc::EPOLL_CTL_ADD, fd, events | libc::EPOLLONESHOT, fd as u64)
    }

    /// Has a worker run the job of `fd` once it is ready for `events`.
    pub fn arm(&self, fd: RawFd, events: i32) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_MOD, fd, events | libc::EPOLLONESHOT, fd as u64)
    }

    /// Must come before `fd` is closed.
    pub fn remove(&self, fd: RawFd) {
        // It fails only if adding did.
        let _ = self.control(libc::EPOLL_CTL_DEL, fd, 0, 0);
        lock(&self.jobs).remove(&fd);
    }

    /// The token of a ready socket. A `timeout` of -1 sleeps for one.
    fn ready(&self, timeout: i32) -> Option<u64> {
        let mut event = libc::epoll_event { events: 0, u64: 0 };
        // SAFETY: there is room for the one event asked for.
        (unsafe { libc::epoll_wait(self.epoll.as_raw_fd(), &mut event, 1, timeout) } > 0)
            .then_some(event.u64)
    }

    /// Spins for `spin`, then sleeps, until there is a job. `None` means stop.
    fn next_job(&self, spin: Duration) -> Option<Arc<dyn Job>> {
        loop {
            let since = Instant::now();
            let look = || {
                while !self.handoff.has_jobs() && since.elapsed() < spin {
                    if let Some(token) = self.ready(0) {
                        return Some(token);
                    }
                    thread::yield_now();
                }
                None
            };
            let token = match self.handoff.spin(look) {
                Found::Handed(job) => return Some(job),
                Found::Other(token) => Some(token),
                Found::Nothing => (since.elapsed() >= spin).then(|| self.ready(-1)).flatten(),
            };
            if token == Some(STOP) {
                return None;
            }
            if let Some(job) = token.and_then(|fd| lock(&self.jobs).get(&(fd as RawFd)).cloned()) {
                return Some(job);
            }
        }
    }

    fn work(&self, spin: Duration, mut pipe: Option<Pipe>) {
        while let Some(job) = self.next_job(spin) {
            if catch_unwind(AssertUnwindSafe(|| job.run(self, &mut pipe))).is_err() {
                job.abandon();
            }
        }
    }
}

/// Running workers. They stop when the last link lets go of them.
pub struct Pool {
    pub poller: Arc<Poller>,
    stop: OwnedFd,
    workers: Vec<JoinHandle<()>>,
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: `stop` is an open eventfd. It stays readable, so it reaches every worker.
        unsafe { libc::eventfd_write(self.stop.as_raw_fd(), 1) };
        // A worker catches the panics of its jobs, and has none of its own.
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

/// What moves a link's streams.
pub enum Driver {
    Workers(Arc<Pool>),
    /// Whichever thread polls the link. All such links share the pipe.
    Caller(Arc<Mutex<Option<Pipe>>>),
}

/// Starts the pool when a link first needs it.
pub struct Pools {
    workers: usize,
    spin: Duration,
    zero_copy: bool,
    /// The cores of the thread that opened the fabric.
    home: Option<Affinity>,
    current: Mutex<Weak<Pool>>,
    callers_pipe: Mutex<Weak<Mutex<Option<Pipe>>>>,
}

/// What `slot` names, or else a new one, which it names from then on.
fn shared<T>(slot: &Mutex<Weak<T>>, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    let mut slot = lock(slot);
    let value = slot.upgrade().map_or_else(|| make().map(Arc::new), Ok)?;
    *slot = Arc::downgrade(&value);
    Ok(value)
}

impl Pools {
    pub fn new(workers: usize, spin: Duration, zero_copy: bool) -> Self {
        Self {
            workers,
            spin,
            zero_copy,
            home: Affinity::of(0),
            current: Mutex::default(),
            callers_pipe: Mutex::default(),
        }
    }

    pub fn workers(&self) -> usize {
        self.workers
    }

    /// A peer with more cores may open several streams, and polling each would slow the caller.
    /// So those get a worker even on a host that would have none.
    pub fn driver(&self, streams: usize) -> Result<Driver> {
        if self.workers == 0 && streams == 1 {
            // Its puts are long, and a quantum that starts within a page needs one page more.
            let pipe = || Ok(self.pipe(2 * QUANTUM).into());
            return shared(&self.callers_pipe, pipe).map(Driver::Caller);
        }
        let pool = shared(&self.current, || self.start(self.workers.max(1)));
        pool.map(Driver::Workers).context(|| "cannot start the TCP workers")
    }

    fn pipe(&self, bytes: usize) -> Option<Pipe> {
        self.zero_copy.then(|| Pipe::new(bytes).ok()).flatten()
    }

    fn start(&self, workers: usize) -> Result<Pool> {
        // SAFETY: neither call takes a pointer.
        let (epoll, stop) = unsafe {
            (
                owned(libc::epoll_create1(libc::EPOLL_CLOEXEC))?,
                owned(libc::eventfd(0, libc::EFD_CLOEXEC))?,
            )
        };
        let poller =
            Arc::new(Poller { epoll, jobs: Mutex::default(), handoff: Handoff::new(workers) });
        poller.control(libc::EPOLL_CTL_ADD, stop.as_raw_fd(), libc::EPOLLIN, STOP)?;
        // Workers inherit the cores of NCCL's proxy, near the GPU, unless those are too few.
        let cramped = Affinity::of(0).is_some_and(|inherited| inherited.count() <= workers);
        let (home, spin) = (self.home.filter(|_| cramped), self.spin);
        let mut pool = Pool { poller, stop, workers: Vec::new() };
        for _ in 0..workers {
            let poller = Arc::clone(&pool.poller);
            let pipe = self.pipe(QUANTUM);
            pool.workers.push(weft_core::spawn("weft-tcp", move || {
                home.inspect(Affinity::adopt);
                poller.work(spin, pipe);
            })?);
        }
        Ok(pool)
    }
}
