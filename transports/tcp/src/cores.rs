//! How many cores this rank may fairly use.

use rustix::process::getppid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::{fs, thread};
use weft_core::Env;

/// More workers than this take cores from the data loader and add little bandwidth.
const MAX_DEFAULT_WORKERS: usize = 6;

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

/// This rank's share of the cores. A launcher may have bound it to its own cores already, so the
/// ranks divide the host's cores, and the affinity only caps the result.
pub fn share(env: &Env) -> usize {
    // This counts both the affinity and the cgroup's quota.
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    let affinity = Affinity::of_this_thread().map_or(allowed, |own| own.count());
    let of_host = if allowed < affinity {
        Some(allowed)
    } else if env.get("LOCAL_WORLD_SIZE").is_some() {
        // torchrun's ranks share whatever cores it was given itself.
        Affinity::of_parent_process().map(|parent| parent.count())
    } else {
        [
            "/sys/fs/cgroup/cpuset.cpus.effective",
            "/sys/fs/cgroup/cpuset/cpuset.effective_cpus",
            "/sys/devices/system/cpu/online",
        ]
        .into_iter()
        .find_map(|file| count_listed(&fs::read_to_string(file).ok()?))
    };
    (of_host.unwrap_or(0).max(allowed) / local_ranks(env)).clamp(1, allowed)
}

/// NCCL's proxy thread spins on one core. The application's threads mostly wait for the GPU.
pub fn workers_for(cores: usize) -> usize {
    (cores - 1).min(MAX_DEFAULT_WORKERS)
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
        assert_eq!(share(&Env::default().with("LOCAL_WORLD_SIZE", 100_000)), 1);
        assert_eq!(count_listed("0-3,8\n"), Some(5));
    }
}
