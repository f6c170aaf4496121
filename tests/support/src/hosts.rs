//! Test hosts: network namespaces that live only as long as the test's own process.

use std::cell::Cell;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{env, io, thread};
use weft_foreign::Foreign;

const ROLE: &str = "TEST_ROLE";

/// A command that runs the calling test again, alone, with [`role`] giving `role`.
pub fn rerun(launcher: &[&str], role: &str) -> Command {
    let mut command = Command::new("env");
    command.args(launcher).args(crate::emulator());
    command.arg(env::current_exe().expect("the test's own path"));
    match thread::current().name().expect("a test's thread has its name") {
        // A benchmark, whose arguments say what to do.
        "main" => command.args(env::args().skip(1)),
        test => {
            command.args(["--exact", test, "--nocapture", "--include-ignored", "--test-threads=2"])
        }
    };
    command.env(ROLE, role);
    command
}

/// The part that this process plays, if it is a [`rerun`].
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// Has SIGALRM end this [`rerun`] in ten minutes, so that a call that never returns fails one test
/// instead of hanging them all. Benchmarks and long tests are left alone.
pub fn end_if_hung() {
    if env::var_os("TEST_LONG").is_none() && env::args().any(|argument| argument == "--exact") {
        // SAFETY: it takes no pointer.
        unsafe { libc::alarm(600) };
    }
}

/// Runs the calling test in a process of its own, with no network but its own loopback and the
/// right to make more. It needs root or unprivileged user namespaces.
pub fn isolated(test: impl FnOnce()) {
    isolated_with(|_| {}, test);
}

/// As [`isolated`], after `prepare` has adjusted that process's command.
pub fn isolated_with(prepare: impl FnOnce(&mut Command), test: impl FnOnce()) {
    if let Some(role) = role() {
        if role == "test" {
            shell("ip link set lo up");
        }
        end_if_hung();
        return test();
    }
    // SAFETY: `geteuid` cannot fail.
    let is_root = unsafe { libc::geteuid() } == 0;
    let mut command = rerun(&["unshare", if is_root { "--net" } else { "-Urn" }], "test");
    for (name, _) in
        env::vars().filter(|(name, _)| name.starts_with("NCCL_") || name.starts_with("WEFT_"))
    {
        command.env_remove(name);
    }
    prepare(&mut command);
    if thread::current().name() == Some("main") {
        return assert!(command.status().expect("running unshare").success());
    }
    let output = command.output().expect("running unshare");
    let text = [output.stdout, output.stderr]
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        .concat();
    assert!(output.status.success() && text.contains("1 passed"), "{}\n{text}", output.status);
}

fn shell(script: &str) -> String {
    let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
    let output =
        Command::new("sh").args(["-ec", script]).env("PATH", path).output().expect("running sh");
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// A network namespace, for use within [`isolated`].
#[derive(Clone)]
pub struct Host(Arc<File>);

thread_local!(static ENTERED: Cell<Option<Host>> = const { Cell::new(None) });

impl Host {
    /// The one that this thread is in.
    pub fn current() -> Self {
        let open = || Self(Arc::new(File::open("/proc/thread-self/ns/net").expect("opening it")));
        let here = ENTERED.take().unwrap_or_else(open);
        ENTERED.set(Some(here.clone()));
        here
    }

    /// A host with only its loopback interface.
    pub fn alone() -> Self {
        let create = || {
            // SAFETY: it takes no pointer, and moves only this short-lived thread.
            let status = unsafe { libc::unshare(libc::CLONE_NEWNET) };
            assert_eq!(status, 0, "{}", io::Error::last_os_error());
            shell("ip link set lo up");
            File::open("/proc/thread-self/ns/net").expect("opening the namespace")
        };
        Self(Arc::new(thread::spawn(create).join().expect("making a namespace")))
    }

    /// Two hosts, whose interfaces `railK` have the addresses `10.77.K.1` and `10.77.K.2`.
    pub fn pair(rails: usize) -> [Self; 2] {
        let hosts = [Self::alone(), Self::alone()];
        for rail in 0..rails {
            let name = format!("rail{rail}");
            hosts[0].cable(
                &name,
                &format!("10.77.{rail}.1/24"),
                &hosts[1],
                &format!("10.77.{rail}.2/24"),
            );
        }
        hosts
    }

    /// Moves this thread here, and with it the threads, processes and sockets that it then makes.
    pub fn enter(&self) -> &Self {
        if !ENTERED.replace(Some(self.clone())).is_some_and(|here| Arc::ptr_eq(&here.0, &self.0)) {
            // SAFETY: it takes no pointer.
            assert_eq!(unsafe { libc::setns(self.0.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
        }
        self
    }

    /// Loads a private instance of the shipped plugin here, as a host of its own would have.
    pub fn plugin(&self) -> Foreign {
        static COPIES: AtomicUsize = AtomicUsize::new(0);
        let name =
            format!("weft-{}-{}.so", std::process::id(), COPIES.fetch_add(1, Ordering::Relaxed));
        let copy = env::temp_dir().join(name);
        std::fs::copy(crate::library(), &copy).expect("copying the plugin");
        self.enter();
        // SAFETY: it is our own plugin.
        let plugin = unsafe { Foreign::load(&copy, None) };
        std::fs::remove_file(copy).expect("removing the copy");
        plugin.expect("loading the plugin")
    }

    /// Runs a shell script here, which must succeed, and returns its output.
    pub fn sh(&self, script: &str) -> String {
        self.enter();
        shell(script)
    }

    /// Names it to `ip`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Joins this host to `other` by a veth pair named `name` at both ends. An empty address
    /// leaves only the link-local one.
    pub fn cable(&self, name: &str, address: &str, other: &Self, other_address: &str) {
        self.sh(&format!("ip link add {name} type veth peer name {name} netns {}", other.path()));
        for (host, address) in [(self, address), (other, other_address)] {
            host.sh(&format!(
                "echo 0 >/proc/sys/net/ipv6/conf/{name}/accept_dad; ip link set {name} up"
            ));
            if !address.is_empty() {
                host.sh(&format!("ip address add {address} dev {name}"));
            }
        }
        [self, other].iter().for_each(|host| host.await_running(name));
    }

    /// The kernel reports a link as running up to a second late.
    pub fn await_running(&self, name: &str) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !self.sh(&format!("ip -brief link show {name}")).contains(" UP ") {
            assert!(Instant::now() < deadline, "{name} did not come up");
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Limits what leaves through an interface to `rate`, such as `100mbit`.
    pub fn shape(&self, name: &str, rate: &str) {
        self.sh(&format!(
            "tc qdisc replace dev {name} root tbf rate {rate} burst 256kb latency 10ms"
        ));
    }

    /// Adds an nftables `rule` for what arrives here, in a `table` of the caller's naming.
    pub fn filter_input(&self, table: &str, rule: &str) {
        self.sh(&format!(
            "nft 'table inet {table} {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}'"
        ));
    }

    /// Removes the rules that [`filter_input`](Self::filter_input) put in `table`.
    pub fn remove_filter(&self, table: &str) {
        self.sh(&format!("nft delete table inet {table}"));
    }

    /// Silently drops everything that arrives on an interface, or stops doing so.
    pub fn set_deaf(&self, name: &str, deaf: bool) {
        match deaf {
            true => self.filter_input(name, &format!("iifname {name} drop")),
            false => self.remove_filter(name),
        }
    }

    /// The bytes that have left through an interface.
    pub fn sent_bytes(&self, name: &str) -> u64 {
        self.enter();
        let table =
            std::fs::read_to_string("/proc/thread-self/net/dev").expect("reading the counters");
        let row = table.lines().find_map(|row| row.trim().strip_prefix(&format!("{name}:")));
        row.and_then(|row| row.split_whitespace().nth(8)?.parse().ok())
            .expect("the interface's counters")
    }
}
