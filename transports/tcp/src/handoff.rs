//! Gives jobs straight to spinning workers. That spares the caller a system call, and the job a
//! trip through the kernel.

use crate::sync::{AtomicBool, AtomicUsize, Mutex, lock};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

pub struct Handoff<J> {
    /// Never more than there were spinning workers.
    jobs: Mutex<VecDeque<J>>,
    has_jobs: AtomicBool,
    spinning: AtomicUsize,
}

/// How a worker's spin ended.
pub enum Found<J, T> {
    Handed(J),
    /// Other work. The worker must spin again after it, since a job may be waiting too.
    Other(T),
    /// The worker may sleep.
    Nothing,
}

impl<J> Handoff<J> {
    pub fn new(workers: usize) -> Self {
        let jobs = VecDeque::with_capacity(workers).into();
        Self { jobs, has_jobs: false.into(), spinning: 0.into() }
    }

    /// Returns whether a spinning worker will run `job`.
    pub fn offer(&self, job: impl FnOnce() -> J) -> bool {
        let mut jobs = lock(&self.jobs);
        let is_taken = jobs.len() < self.spinning.load(Relaxed);
        if is_taken {
            jobs.push_back(job());
            self.has_jobs.store(true, Relaxed);
        }
        is_taken
    }

    pub fn has_spinning_worker(&self) -> bool {
        self.spinning.load(Relaxed) > 0
    }

    /// Whether a spin should end.
    pub fn has_jobs(&self) -> bool {
        self.has_jobs.load(Relaxed)
    }

    /// Counts this worker as spinning while `look` looks for other work.
    pub fn spin<T>(&self, look: impl FnOnce() -> Option<T>) -> Found<J, T> {
        self.spinning.fetch_add(1, Relaxed);
        let other = look();
        // A job handed over before this is in the queue by the time that its lock is taken.
        self.spinning.fetch_sub(1, Relaxed);
        if let Some(other) = other {
            return Found::Other(other);
        }
        let mut jobs = lock(&self.jobs);
        self.has_jobs.store(jobs.len() > 1, Relaxed);
        jobs.pop_front().map_or(Found::Nothing, Found::Handed)
    }
}
