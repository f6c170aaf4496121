//! What this process uses.

use std::fs;

/// The nanoseconds that each of the plugin's threads has run.
pub fn plugin_threads() -> Vec<u64> {
    let run_time = |task: fs::DirEntry| {
        let read = |file| fs::read_to_string(task.path().join(file)).ok();
        read("comm")?
            .starts_with("weft-")
            .then(|| read("schedstat")?.split(' ').next()?.parse().ok())?
    };
    fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(run_time).collect()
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
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for both calls.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
    }
}
