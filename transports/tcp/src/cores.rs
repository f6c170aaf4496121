//! How many cores this rank may fairly use, and how many workers that calls for.

use rustix::process::getppid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::fs;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use weft_core::Env;

/// More workers than this take cores from the data loader and add little bandwidth.
const MAX_DEFAULT_WORKERS: usize = 6;
/// The ranks of a host are seldom busy together: a broadcast passes from one to the next, and a ring
/// leaves the host through only some. So a rank has this many workers more than its share has room
/// for, which run on the cores that the others leave idle.
const EXTRA_WORKERS: usize = 2;

/// The cores that a thread may run on.
#[derive(Clone, Copy)]
pub struct Affinity(CpuSet);

impl Affinity {
    pub fn of_this_thread() -> Option<Self> {
        sched_getaffinity(None).ok().map(Self)
    }

    fn of_parent_process() -> Option<Self> {
        sched_getaffinity(getppid()).ok().map(Self)
    }

    /// The kernel narrows it to the cgroup's cores.
    fn everywhere() -> Self {
        let mut cores = CpuSet::new();
        (0..CpuSet::MAX_CPU).for_each(|core| cores.set(core));
        Self(cores)
    }

    pub fn count(&self) -> usize {
        self.0.count() as usize
    }

    /// Applies it to this thread. If that is refused, the thread stays where it is.
    pub fn adopt(&self) {
        let _ = sched_setaffinity(None, &self.0);
    }
}

/// The number of ranks on this host, where the launcher says. Slurm writes `8(x2),4`.
fn local_ranks(env: &Env) -> usize {
    [
        "LOCAL_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "MPI_LOCALNRANKS",
        "MV2_COMM_WORLD_LOCAL_SIZE",
        "SLURM_STEP_TASKS_PER_NODE",
        "SLURM_NTASKS_PER_NODE",
    ]
    .into_iter()
    .find_map(|name| env.get(name)?.split(['(', ',']).next()?.parse().ok())
    .map_or(1, |ranks: usize| ranks.max(1))
}

/// The size of a list such as `0-3,8`.
fn count_listed(list: &str) -> Option<usize> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        (last.parse::<usize>().ok()? + 1).checked_sub(first.parse().ok()?)
    };
    list.trim().split(',').map(count).sum()
}

/// The cores of one rank.
#[derive(Clone, Copy)]
pub struct Cores {
    /// Its fair part of the host's.
    pub share: usize,
    /// How many it may use while other ranks leave them idle.
    most: usize,
}

impl Cores {
    pub fn of_this_rank(env: &Env) -> Self {
        let affinity = Affinity::of_this_thread().map_or_else(parallelism, |own| own.count());
        let of_host = count_host_cores(env).unwrap_or(0);
        Self::divide(of_host, quota(), local_ranks(env), affinity)
    }

    /// A launcher may have bound a rank to its own cores already, so the ranks divide the cores
    /// `of_host`, and the `affinity` only caps the result.
    fn divide(of_host: usize, quota: Option<usize>, ranks: usize, affinity: usize) -> Self {
        let of_job = of_host.max(affinity).min(quota.unwrap_or(usize::MAX));
        let share = (of_job / ranks).clamp(1, affinity);
        // Ranks that together exceed a quota are all stopped for the rest of its period.
        Self { share, most: if quota.is_some() { share } else { affinity } }
    }

    /// What is left of the share beside NCCL's proxy thread, which spins. The application's threads
    /// mostly wait for the GPU.
    pub fn spare(self) -> usize {
        self.share - 1
    }

    pub fn workers(self) -> usize {
        match self.spare() {
            // The proxy threads fill the host, so no core is ever idle.
            0 => 0,
            spare => (spare + EXTRA_WORKERS).min(self.most - 1).min(MAX_DEFAULT_WORKERS),
        }
    }
}

/// The lesser of this thread's affinity and its cgroup's CPU quota.
fn parallelism() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// The cgroup's CPU quota, if it is below this thread's affinity.
fn visible_quota() -> Option<usize> {
    let allowed = parallelism();
    (allowed < Affinity::of_this_thread()?.count()).then_some(allowed)
}

/// The cgroup's CPU quota, if it is below the cores that the cgroup may run on. A rank's own
/// affinity could hide it, so a thread that is bound to none asks, if one can be started.
fn quota() -> Option<usize> {
    let (answer, answers) = mpsc::channel();
    let ask = move || {
        Affinity::everywhere().adopt();
        let _ = answer.send(visible_quota());
    };
    _ = weft_core::spawn("weft-cores", ask).map(JoinHandle::join);
    answers.recv().unwrap_or_else(|_| visible_quota())
}

/// The cores that all ranks of this host have between them.
fn count_host_cores(env: &Env) -> Option<usize> {
    if env.get("LOCAL_WORLD_SIZE").is_some() {
        // torchrun's ranks share whatever cores it was given itself.
        return Affinity::of_parent_process().map(|parent| parent.count());
    }
    [
        "/sys/fs/cgroup/cpuset.cpus.effective",
        "/sys/fs/cgroup/cpuset/cpuset.effective_cpus",
        "/sys/devices/system/cpu/online",
    ]
    .into_iter()
    .find_map(|file| count_listed(&fs::read_to_string(file).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_launcher_tells_the_ranks_on_this_host() {
        for (name, value, ranks) in [
            ("LOCAL_WORLD_SIZE", "8", 8),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", "4", 4),
            ("SLURM_STEP_TASKS_PER_NODE", "6(x2),5", 6),
            ("LOCAL_WORLD_SIZE", "0", 1),
            ("LOCAL_WORLD_SIZE", "many", 1),
        ] {
            assert_eq!(local_ranks(&Env::default().with(name, value)), ranks);
        }
    }

    #[test]
    fn many_ranks_leave_each_one_core() {
        let cores = Cores::of_this_rank(&Env::default().with("LOCAL_WORLD_SIZE", 100_000));
        assert_eq!((cores.share, cores.workers()), (1, 0));
        assert_eq!(count_listed("0-3,8\n"), Some(5));
    }

    #[test]
    fn ranks_that_share_cores_have_workers_for_those_that_others_leave_idle() {
        let workers = [1, 2, 4, 8, 16].map(|ranks| Cores::divide(16, None, ranks, 16).workers());
        assert_eq!(workers, [6, 6, 5, 3, 0]);
    }

    #[test]
    fn a_rank_that_is_bound_has_no_more_threads_than_cores() {
        let workers =
            [1, 2, 3, 4, 8].map(|affinity| Cores::divide(32, None, 8, affinity).workers());
        assert_eq!(workers, [0, 1, 2, 3, 5]);
    }

    #[test]
    fn under_a_quota_a_rank_keeps_to_its_share() {
        let workers = [1, 4, 8, 32].map(|ranks| Cores::divide(64, Some(16), ranks, 64).workers());
        assert_eq!(workers, [6, 3, 1, 0]);
        let bound = [1, 4, 16].map(|affinity| Cores::divide(64, Some(16), 8, affinity).workers());
        assert_eq!(bound, [0, 1, 1]);
    }

    /// A script between torchrun and the rank is its parent, and may be bound as the rank is.
    #[test]
    fn a_quota_counts_even_where_the_host_seems_no_larger() {
        assert_eq!(Cores::divide(8, Some(8), 4, 8).workers(), 1);
    }
}
