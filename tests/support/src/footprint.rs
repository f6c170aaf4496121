//! What this process uses.

use std::fs;

/// One field of `schedstat` for each of the plugin's threads.
fn scheduling(field: usize) -> Vec<u64> {
    let value = |task: fs::DirEntry| {
        let read = |file| fs::read_to_string(task.path().join(file)).ok();
        let is_ours = read("comm")?.starts_with("weft-");
        is_ours.then(|| read("schedstat")?.split_whitespace().nth(field)?.parse().ok())?
    };
    fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(value).collect()
}

/// The nanoseconds that each of the plugin's threads has run.
pub fn plugin_threads() -> Vec<u64> {
    scheduling(0)
}

/// How many times the plugin's threads have been given a core.
pub fn plugin_wakeups() -> u64 {
    scheduling(2).iter().sum()
}

/// Waits until the plugin has `count` threads. A thread takes its name only when it first runs.
pub fn await_plugin_threads(count: usize) {
    crate::traffic::until(|| Ok((plugin_threads().len() >= count).then_some(()))).unwrap();
    assert_eq!(plugin_threads().len(), count);
}

/// The bytes that `malloc` has handed out.
pub fn heap_bytes() -> usize {
    // SAFETY: it takes no argument.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

/// The open descriptors.
pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").expect("listing descriptors").count()
}

/// Raises the limit on descriptors as far as it goes, as NCCL does.
pub fn allow_all_descriptors() {
    limit_descriptors(u64::MAX);
}

/// Sets the limit on descriptors to `count`, or as near as it goes.
pub fn limit_descriptors(count: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for both calls.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        limit.rlim_cur = count.min(limit.rlim_max);
        libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
    }
}
