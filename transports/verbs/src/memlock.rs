//! The limit on pinned memory, which is behind most failed registrations.

use std::{fs, io};
use weft_core::{Error, Report, Verdict, error};

/// NCCL registers about 9 MiB for each channel and peer, so a job soon needs this much.
const AMPLE: u64 = 1 << 30;
const CAP_IPC_LOCK: u32 = 14;
const REMEDY: &str = "raise it where the job starts: `ulimit -l unlimited`, LimitMEMLOCK=infinity \
    in the launcher's systemd unit, or `--ulimit memlock=-1` for a container";

/// The limit in bytes, unless this process is free of it.
fn limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call stores one `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    let capabilities = own_status("CapEff:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    // A capability counts only in the first user namespace, which maps every id.
    let is_first = fs::read_to_string("/proc/self/uid_map")
        .map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    let is_exempt = is_first && capabilities.is_some_and(|mask| mask >> CAP_IPC_LOCK & 1 == 1);
    (limit.rlim_cur != libc::RLIM_INFINITY && !is_exempt).then_some(limit.rlim_cur)
}

fn own_status(field: &str) -> Option<String> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field))?;
    line.split_whitespace().next().map(Into::into)
}

pub fn report(report: &mut Report) {
    match limit() {
        None => _ = report.add(Verdict::Note, "memlock", "unlimited"),
        Some(bytes @ AMPLE..) => _ = report.add(Verdict::Note, "memlock", format!("{bytes} bytes")),
        Some(bytes) => {
            let reason = format!("this process may pin only {bytes} bytes, and RDMA needs more");
            report.add(Verdict::Warning, "memlock", reason).remedy(REMEDY);
        }
    }
}

/// The error of an `attempt` that needed to pin memory.
#[cold]
pub fn explain(attempt: String, cause: io::Error) -> Error {
    let pinned = own_status("VmPin:").and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0) << 10;
    let limit = limit();
    let advice = match cause.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN) if limit.is_some() => REMEDY,
        Some(libc::EFAULT) => "check that all of the memory is mapped and writable",
        _ => "see `dmesg` for the driver's reason",
    };
    let limit = limit.map_or("unlimited".into(), |bytes| format!("{bytes} bytes"));
    error!(
        System,
        "{attempt}: {cause}; this process has pinned {pinned} bytes, and its memlock limit is \
         {limit}; {advice}"
    )
}
