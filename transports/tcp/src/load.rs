//! Decides whether workers are worth their CPU time.
//!
//! NCCL's proxy thread polls all through a transfer, so what it moves itself costs nothing more.
//! While the network limits every link in use, doing a job sooner gains nothing. Workers then nap,
//! and join in only when the calling thread has fallen behind. If that is often, one thread is too
//! few, and napping would cost speed: for a while they wake for every job, and then try again.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// For how long a job speaks for its link. On a slow link, jobs are far apart.
const NETWORK_BOUND_TIME: Duration = Duration::from_millis(20);
const CPU_BOUND_TIME: Duration = Duration::from_millis(2);
/// How long jobs may go on waiting for each other. Sockets' buffers hold several times as much.
pub const PATIENCE: Duration = Duration::from_micros(500);
/// Workers that nap may work, all together, for one in this many microseconds.
const TIME_FOR_WORK: u32 = 2;
/// How far they may get ahead of that, as at the start of a collective.
const BURST: Duration = Duration::from_millis(20);
/// How long they wake for every job after they have needed more. A try costs about a third of its burst.
const RETRY: Duration = Duration::from_secs(2);

/// A time that many threads set. It orders nothing.
#[derive(Default)]
struct Deadline(AtomicU64);

pub struct Load {
    started: Instant,
    network_bound: Deadline,
    cpu_bound: Deadline,
    caught_up: Deadline,
    /// When the napping workers will have rested enough for the work that they have done.
    rested: Deadline,
    needed: Deadline,
}

impl Load {
    pub fn new(now: Instant) -> Self {
        let [network_bound, cpu_bound, caught_up, rested, needed] = Default::default();
        Self { started: now, network_bound, cpu_bound, caught_up, rested, needed }
    }

    fn micros(&self, at: Instant) -> u64 {
        (at - self.started).as_micros() as u64
    }

    fn extend(&self, deadline: &Deadline, at: Instant) {
        deadline.0.fetch_max(self.micros(at), Relaxed);
    }

    fn is_before(&self, deadline: &Deadline, now: Instant) -> bool {
        self.micros(now) < deadline.0.load(Relaxed)
    }

    /// A job has run, for a link that `is_network_bound` or is not.
    pub fn handle_job(&self, is_network_bound: bool, now: Instant) {
        match is_network_bound {
            true => self.extend(&self.network_bound, now + NETWORK_BOUND_TIME),
            false => self.extend(&self.cpu_bound, now + CPU_BOUND_TIME),
        }
    }

    /// A worker that naps has run a job for `time`.
    pub fn handle_relief(&self, time: Duration, now: Instant) {
        self.extend(&self.rested, now);
        self.rested.0.fetch_add((TIME_FOR_WORK * time).as_micros() as u64, Relaxed);
        if self.is_before(&self.rested, now + BURST) {
            self.extend(&self.needed, now + RETRY);
        }
    }

    /// Some thread has found no job waiting.
    pub fn handle_caught_up(&self, now: Instant) {
        self.extend(&self.caught_up, now + PATIENCE);
    }

    pub fn is_network_bound(&self, now: Instant) -> bool {
        self.is_before(&self.network_bound, now) && !self.is_before(&self.cpu_bound, now)
    }

    pub fn allows_naps(&self, now: Instant) -> bool {
        self.is_network_bound(now) && !self.is_before(&self.needed, now)
    }

    pub fn is_behind(&self, now: Instant) -> bool {
        !self.is_before(&self.caught_up, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    #[test]
    fn workers_nap_only_while_no_link_in_use_is_bound_by_the_cpu() {
        let start = Instant::now();
        let load = Load::new(start);
        let naps_at = |millis: u32| load.allows_naps(start + MILLISECOND * millis);
        assert!(!naps_at(0));
        load.handle_job(true, start);
        assert_eq!([0, 19, 20].map(naps_at), [true, true, false]);
        load.handle_job(false, start + MILLISECOND);
        assert_eq!([1, 2, 3].map(naps_at), [false, false, true]);
    }

    #[test]
    fn they_are_needed_when_no_thread_has_caught_up_for_a_while() {
        let start = Instant::now();
        let load = Load::new(start);
        load.handle_caught_up(start);
        assert!(!load.is_behind(start + PATIENCE / 2) && load.is_behind(start + PATIENCE));
    }

    #[test]
    fn workers_that_are_often_needed_nap_only_in_rare_tries() {
        let naps_in_ten_seconds = |relief: Duration| {
            let start = Instant::now();
            let load = Load::new(start);
            let naps = |millis: &u32| {
                let now = start + MILLISECOND * *millis;
                load.handle_job(true, now);
                let naps = load.allows_naps(now);
                if naps {
                    load.handle_relief(relief, now);
                }
                naps
            };
            (0..10_000).filter(naps).count()
        };
        assert_eq!(naps_in_ten_seconds(MILLISECOND / 5), 10_000);
        assert!((5..150).contains(&naps_in_ten_seconds(MILLISECOND)));
    }
}
