//! Stops a process but for its software NIC. Hardware works on while its process is stopped, and
//! SIGSTOP would stop the NIC's threads too.

use std::{fs, ptr};

/// Dropping it lets the threads go on. That must be done by the thread that stopped them.
pub struct Stopped(Vec<libc::pid_t>);

fn trace(request: libc::c_uint, thread: libc::pid_t) -> bool {
    let none = ptr::null_mut::<libc::c_void>();
    // SAFETY: the requests made here take no pointer, and the thread is of our own child.
    unsafe { libc::ptrace(request, thread, none, none) == 0 }
}

/// Waits for a traced thread to stop or to end.
fn await_change(thread: libc::pid_t) {
    // SAFETY: it may be given no place for the status.
    unsafe { libc::waitpid(thread, ptr::null_mut(), libc::__WALL) };
}

impl Stopped {
    pub fn all_but_the_nic(process: u32) -> Self {
        let mut stopped = Vec::new();
        // A thread that is not yet stopped may start another.
        loop {
            let before = stopped.len();
            for task in fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten() {
                let thread = task.file_name().to_str().unwrap().parse().unwrap();
                let name = fs::read_to_string(task.path().join("comm")).unwrap_or_default();
                // A thread that is traced already, or has ended, cannot be seized.
                if name.trim() != "software-nic" && trace(libc::PTRACE_SEIZE, thread) {
                    trace(libc::PTRACE_INTERRUPT, thread);
                    await_change(thread);
                    stopped.push(thread);
                }
            }
            assert!(!stopped.is_empty(), "cannot trace process {process}");
            if stopped.len() == before {
                return Self(stopped);
            }
        }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        self.0.iter().for_each(|&thread| _ = trace(libc::PTRACE_DETACH, thread));
    }
}
