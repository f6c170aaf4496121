//! A case's hold on one rank's process.

use crate::network::{Site, is_guest};
use crate::orders::{Order, Report};
use crate::subject::Subject;
use crate::threads::Stopped;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::{env, fs, thread};
use tempfile::NamedTempFile;
use weft_testing::traffic::{PATIENCE, until};

/// Libraries find their devices in sysfs, which shows the network of whoever mounted it.
const WITH_OWN_SYSFS: [&str; 5] =
    ["unshare", "--mount", "sh", "-ec", "mount -t sysfs sysfs /sys; exec \"$0\" \"$@\""];

/// A command that runs at `site`, with `subject` selected.
pub fn command(subject: &Subject, site: &Site, program: impl AsRef<std::ffi::OsStr>) -> Command {
    site.host.enter();
    // A stopped rank that outlived a crashed case would never end.
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]);
    if !is_guest() {
        command.args(WITH_OWN_SYSFS);
    }
    command.arg(program).envs(site.settings.iter().cloned());
    subject.configure(&mut command);
    if let Some(cards) = &site.cards {
        cards.0.configure(&mut command);
    }
    command
}

/// Dropping it kills the rank and its children.
pub struct Rank {
    name: &'static str,
    process: Child,
    socket: BufReader<UnixStream>,
    log: NamedTempFile,
    pub is_stopped: bool,
    has_software_nic: bool,
    stopped_threads: Option<Stopped>,
    is_dead: bool,
}

impl Rank {
    pub fn start(
        name: &'static str,
        subject: &Subject,
        site: &Site,
        settings: &[(&str, &str)],
    ) -> Self {
        let ((ours, theirs), log) = (UnixStream::pair().unwrap(), NamedTempFile::new().unwrap());
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        let plugin = subject.plugin();
        let mut command = command(subject, site, env::current_exe().unwrap());
        command.env("TEST_ROLE", "rank").env("TEST_PLUGIN", plugin).envs(settings.iter().copied());
        // What a thread's cache holds counts as in use, and would pass for a leak.
        command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
        let output = || log.as_file().try_clone().unwrap();
        command.stdin(OwnedFd::from(theirs)).stdout(output()).stderr(output()).process_group(0);
        let (process, socket) = (command.spawn().unwrap(), BufReader::new(ours));
        let has_software_nic = subject.has_software_nic();
        Self {
            name,
            process,
            socket,
            log,
            is_stopped: false,
            has_software_nic,
            stopped_threads: None,
            is_dead: false,
        }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn is_running(&self) -> bool {
        !self.is_stopped && !self.is_dead
    }

    #[track_caller]
    pub fn order(&mut self, order: Order) -> Report {
        let (text, mut line) = (serde_json::to_string(&order).unwrap() + "\n", String::new());
        let sent = self.socket.get_ref().write_all(text.as_bytes());
        match sent.and_then(|()| self.socket.read_line(&mut line)) {
            Ok(1..) => serde_json::from_str(&line).unwrap(),
            outcome => panic!("{} crashed or hung ({outcome:?}) at {text}", self.name),
        }
    }

    /// All that it has printed, which includes the plugin's log.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    fn signal(&self, process: libc::pid_t, signal: libc::c_int) {
        // SAFETY: it takes no pointer. Our child has not been waited for, so its id is still its own.
        unsafe { libc::kill(process, signal) };
    }

    pub fn set_stopped(&mut self, is_stopped: bool) {
        if self.has_software_nic {
            self.stopped_threads = is_stopped.then(|| Stopped::all_but_the_nic(self.id()));
        } else {
            self.signal(self.id() as _, if is_stopped { libc::SIGSTOP } else { libc::SIGCONT });
        }
        self.is_stopped = is_stopped;
    }

    /// Its children live on.
    pub fn kill(&mut self) {
        self.signal(self.process.id() as _, libc::SIGKILL);
        self.is_dead = true;
    }

    /// Expects no more answers, since it is about to exit.
    pub fn let_go(&mut self) {
        self.is_dead = true;
    }

    pub fn await_exit(&mut self) -> ExitStatus {
        until(|| Ok(self.process.try_wait()?)).unwrap()
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if thread::panicking() {
            let (log, case) = (self.log(), crate::cases::current());
            let lines: Vec<_> = log.lines().collect();
            let last = lines[lines.len().saturating_sub(40)..].join("\n");
            let mut threads = Command::new("ps");
            threads.args(["-Lo", "comm,state,wchan:32", "-p", &self.id().to_string()]);
            let threads = threads.output().map(|it| it.stdout).unwrap_or_default();
            let threads = String::from_utf8_lossy(&threads);
            eprintln!("--- {case}: the end of the log of {}\n{last}\n{threads}", self.name);
        }
        self.stopped_threads = None;
        // A group keeps its id for as long as it has a member.
        self.signal(-(self.process.id() as libc::pid_t), libc::SIGKILL);
        let _ = self.process.wait();
    }
}
