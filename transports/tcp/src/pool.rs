//! The workers that move all data streams of a process.
//!
//! The kernel's list of ready sockets is the run queue. Each socket is armed for one event, so one
//! worker at a time owns it, and no worker wakes for a socket that another is already serving.
//! A thread that polls a link takes jobs too, where workers are few or [nap](crate::load).

use crate::cores::Affinity;
use crate::frames::QUANTUM;
use crate::handoff::{Found, Handoff};
use crate::load::{Load, PATIENCE};
use crate::socket::{next_ready, token};
use crate::splice::Pipe;
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use socket2::Socket;
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use weft_core::{Context, Result, lock};

pub use epoll::EventFlags;

const STOP: u64 = u64::MAX;
/// A caller that runs a job is late with credits and completions meanwhile. Beside more workers than
/// this, that leaves them idle for longer than it has helped.
const FEW_WORKERS: usize = 1;
/// A worker that is not needed looks ever more rarely, down to once in this time.
const LONGEST_NAP: Duration = Duration::from_millis(4);

/// Something to run when its socket is ready. It must arm the socket again itself.
pub trait Job: Send + Sync {
    /// Unless the thread `is_worker`, it belongs to the caller.
    fn run(&self, poller: &Poller, pipe: &mut Option<Pipe>, is_worker: bool);
    fn is_network_bound(&self) -> bool;
    /// `run` panicked.
    fn abandon(&self);
}

pub struct Poller {
    epoll: OwnedFd,
    /// By descriptor. An event for a closed socket may reach its successor, which finds no work.
    jobs: Mutex<HashMap<RawFd, Arc<dyn Job>>>,
    pub handoff: Handoff<Arc<dyn Job>>,
    load: Load,
}

impl Poller {
    /// Has a worker run `job` once `socket` is ready for `events`.
    pub fn add(&self, socket: &Socket, events: EventFlags, job: Arc<dyn Job>) -> io::Result<()> {
        lock(&self.jobs).insert(socket.as_raw_fd(), job);
        let added = epoll::add(&self.epoll, socket, token(socket), events | EventFlags::ONESHOT);
        Ok(added.inspect_err(|_| self.remove(socket))?)
    }

    /// Has a worker run the job of `socket` again, once it is ready for `events`.
    pub fn arm(&self, socket: &Socket, events: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, socket, token(socket), events | EventFlags::ONESHOT)?)
    }

    /// Must come before `socket` is closed.
    pub fn remove(&self, socket: &Socket) {
        // It fails only if adding did.
        let _ = epoll::delete(&self.epoll, socket);
        lock(&self.jobs).remove(&socket.as_raw_fd());
    }

    #[inline]
    fn ready_now(&self) -> Option<u64> {
        next_ready(&self.epoll, Some(&Timespec::default()))
    }

    /// The same, and tells the napping workers if there is none.
    fn ready_or_caught_up(&self) -> Option<u64> {
        let token = self.ready_now();
        if token.is_none() {
            self.load.handle_caught_up(Instant::now());
        }
        token
    }

    fn job_of(&self, token: u64) -> Option<Arc<dyn Job>> {
        lock(&self.jobs).get(&(token as RawFd)).cloned()
    }

    /// Naps until the other threads have fallen behind, or the network is no longer the limit.
    fn nap(&self) -> Option<u64> {
        let mut nap = PATIENCE;
        while self.load.allows_naps(Instant::now()) && !self.handoff.has_jobs() {
            if self.load.is_behind(Instant::now())
                && let Some(token) = self.ready_or_caught_up()
            {
                return Some(token);
            }
            thread::sleep(nap);
            nap = LONGEST_NAP.min(2 * nap);
        }
        None
    }

    /// Spins for `spin`, then sleeps, until there is a job. `None` means stop.
    fn next_job(&self, spin: Duration) -> Option<Arc<dyn Job>> {
        loop {
            let token = match self.nap().map_or_else(|| self.spin_or_sleep(spin), Found::Other) {
                Found::Handed(job) => return Some(job),
                Found::Other(STOP) => return None,
                Found::Other(token) => token,
                Found::Nothing => continue,
            };
            if let Some(job) = self.job_of(token) {
                return Some(job);
            }
        }
    }

    fn spin_or_sleep(&self, spin: Duration) -> Found<Arc<dyn Job>, u64> {
        let since = Instant::now();
        // A wake-up is then seldom what a transfer waits for.
        let spin = if self.load.is_network_bound(since) { spin / 8 } else { spin };
        let look = || {
            while !self.handoff.has_jobs() && since.elapsed() < spin {
                if let Some(token) = self.ready_now() {
                    return Some(token);
                }
                thread::yield_now();
            }
            None
        };
        match self.handoff.spin(look) {
            Found::Nothing if since.elapsed() >= spin => {
                next_ready(&self.epoll, None).map_or(Found::Nothing, Found::Other)
            }
            found => found,
        }
    }

    fn run(&self, job: &dyn Job, pipe: &mut Option<Pipe>, is_worker: bool) {
        if catch_unwind(AssertUnwindSafe(|| job.run(self, pipe, is_worker))).is_err() {
            job.abandon();
        }
        self.load.handle_job(job.is_network_bound(), Instant::now());
    }

    fn work(&self, spin: Duration, mut pipe: Option<Pipe>) {
        while let Some(job) = self.next_job(spin) {
            let since = Instant::now();
            self.run(&*job, &mut pipe, true);
            if self.load.allows_naps(since) {
                self.load.handle_relief(since.elapsed(), since);
            }
        }
    }
}

/// Running workers. They stop when the last stream lets go of them.
pub struct Pool {
    pub poller: Arc<Poller>,
    callers_pipe: Mutex<Option<Pipe>>,
    stop: OwnedFd,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// Runs one job on the calling thread, if that helps.
    #[inline]
    pub fn help(&self) {
        let poller = &self.poller;
        if !poller.handoff.has_spinning_worker()
            && (self.workers.len() <= FEW_WORKERS || poller.load.allows_naps(Instant::now()))
            && let Some(job) = poller.ready_or_caught_up().and_then(|token| poller.job_of(token))
        {
            // Copying beats waiting for another thread's pipe.
            let mut pipe = self.callers_pipe.try_lock();
            poller.run(&*job, pipe.as_deref_mut().unwrap_or(&mut None), false);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // It stays readable, so it reaches every worker. A first write to an eventfd cannot fail.
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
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

/// Starts the pool when a stream first needs it.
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
            home: Affinity::of_this_thread(),
            current: Mutex::default(),
            callers_pipe: Mutex::default(),
        }
    }

    pub fn workers(&self) -> usize {
        self.workers
    }

    /// A peer with more cores may open several streams, and polling each would slow the caller.
    /// So those get a worker even on a host that would have none.
    pub fn uses_workers(&self, streams: usize) -> bool {
        self.workers > 0 || streams > 1
    }

    /// What moves `streams` streams that were opened together.
    pub fn driver(&self, streams: usize) -> Result<Driver> {
        if !self.uses_workers(streams) {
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
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?;
        let stop = eventfd(0, EventfdFlags::CLOEXEC).map_err(io::Error::from)?;
        epoll::add(&epoll, &stop, epoll::EventData::new_u64(STOP), EventFlags::IN)
            .map_err(io::Error::from)?;
        let (handoff, load) = (Handoff::new(workers), Load::new(Instant::now()));
        let poller = Arc::new(Poller { epoll, jobs: Mutex::default(), handoff, load });
        // Workers inherit the cores of NCCL's proxy, near the GPU, unless those are too few.
        let cramped =
            Affinity::of_this_thread().is_some_and(|inherited| inherited.count() <= workers);
        let (home, spin) = (self.home.filter(|_| cramped), self.spin);
        let callers_pipe = self.pipe(QUANTUM).into();
        let mut pool = Pool { poller, callers_pipe, stop, workers: Vec::new() };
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
