//! What all of an engine's connections share.

use crate::ledger::Ledger;
use crate::rails::MAX_RAILS;
use crate::rails::topology::{Candidate, Topology};
use crate::registry::Registry;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::{Duration, Instant};
use weft_core::Process;
use weft_core::fabric::{Fabric, Tuning};
use weft_core::settings::{Count, Protocols};
use weft_core::{DeviceId, Env, Report, Verdict, lock, settings};

settings! {
    pub struct Settings {
        /// How long every path to a peer may stay dead before requests fail, and how long a rank
        /// that is leaving waits to deliver its completed sends. Under NCCL, a peer that is alive
        /// and merely late never times out. Weft's own collectives wait this long for a late rank.
        timeout: Duration = ("WEFT_TIMEOUT", "60s"),
        /// The most NICs that one connection uses, spares included. 1 keeps each connection on the
        /// NIC that NCCL chose.
        rails: Count<1, MAX_RAILS> = ("WEFT_RAILS", "8"),
        /// Abort the process when a connection fails with requests pending, for jobs that would
        /// ignore NCCL's error and hang.
        abort_on_failure: bool = ("WEFT_ABORT_ON_FAILURE", "off"),
        /// The PCI tree of a virtual machine, in NCCL's XML, by which rails are chosen. Unset, it is
        /// `/var/run/nvidia-topologyd/virtualTopology.xml` if that exists.
        topology_file: Option<PathBuf> = ("NCCL_TOPO_FILE", ""),
    }
}

/// What a test may control.
#[derive(Clone, Default)]
pub struct Simulation {
    /// The time in microseconds. With one, no service thread runs: call `Engine::tick`.
    pub clock: Option<Arc<AtomicU64>>,
    /// The value at which the counters of new connections start.
    pub first_sequence: u64,
}

/// How long the service thread stays attentive after something changes.
const HURRY: Duration = Duration::from_secs(1);
/// Every connection on a failed NIC reports it, and one warning in this time is enough.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Warnings on one topic never crowd out those on another.
pub enum Topic {
    Trouble,
    Ban,
    Waiting,
    Undelivered,
}

pub struct Host<F: Fabric> {
    // Registrations must go before the fabric that made them.
    pub registry: Registry<F::Key>,
    pub fabric: F,
    pub settings: Settings,
    pub tuning: Tuning,
    pub simulation: Simulation,
    /// The host's name and our process id.
    pub name: String,
    pub process: Process,
    pub ledger: Ledger,
    pub service_thread: Mutex<Option<Thread>>,
    pub topology: Topology,
    started: Instant,
    hurry_until: Mutex<Duration>,
    next_warning: Mutex<[Duration; 4]>,
}

impl<F: Fabric> Host<F> {
    pub fn new(
        fabric: F,
        mut settings: Settings,
        env: &Env,
        simulation: Simulation,
        report: &mut Report,
    ) -> Self {
        let mut tuning = fabric.tuning();
        if env.get("WEFT_TIMEOUT").is_none() {
            settings.timeout = settings.timeout.max(tuning.min_timeout);
        }
        tuning.eager_limit = tuning.eager_limit.min(crate::wire::greeting::MAX_EAGER);
        tuning.piece_bytes = tuning.piece_bytes.max(1);
        tuning.short_piece_bytes = tuning.short_piece_bytes.map(|bytes| bytes.max(1));
        let file = settings.topology_file.as_deref();
        let topology =
            Topology::discover(fabric.devices(), file, Protocols::read(env).ll128, report);
        Self {
            registry: Registry::default(),
            topology,
            ledger: Ledger::new(env, fabric.name(), fabric.devices()),
            fabric,
            settings,
            tuning,
            simulation,
            name: format!("{}:{}", host_name(), std::process::id()),
            process: Process::current(),
            service_thread: Mutex::default(),
            started: Instant::now(),
            hurry_until: Mutex::default(),
            next_warning: Mutex::default(),
        }
    }

    pub fn now(&self) -> Duration {
        match &self.simulation.clock {
            Some(micros) => Duration::from_micros(micros.load(Relaxed)),
            None => self.started.elapsed(),
        }
    }

    /// Lets `time` pass.
    pub fn sleep(&self, time: Duration) {
        match &self.simulation.clock {
            Some(micros) => _ = micros.fetch_add(time.as_micros() as u64, Relaxed),
            None => std::thread::sleep(time),
        }
    }

    pub fn device_name(&self, device: DeviceId) -> &str {
        &self.fabric.devices()[device].name
    }

    /// The devices that a connection on `chosen` may use.
    pub fn candidates(&self, chosen: &[DeviceId]) -> Vec<Candidate> {
        let mut candidates = self.topology.candidates(self.fabric.devices(), chosen);
        candidates.truncate(self.settings.rails.0);
        candidates
    }

    /// Says which rails and spares each device has, if there is more than one device.
    pub fn report_rails(&self, report: &mut Report) {
        let devices = self.fabric.devices().len();
        if devices < 2 {
            return;
        }
        for device in 0..devices {
            let candidates = self.candidates(&[device]);
            let names = |near: bool| {
                let listed = candidates.iter().filter(|candidate| candidate.near == near);
                let names: Vec<_> = listed.map(|it| self.device_name(it.device)).collect();
                if names.is_empty() { "none".into() } else { names.join(", ") }
            };
            let subject = format!("rails of {}", self.device_name(device));
            report.add(
                Verdict::Note,
                subject,
                format!("{}; spares: {}", names(true), names(false)),
            );
        }
    }

    /// Makes the service thread run often for a while, and returns until when.
    pub fn hurry(&self) -> Duration {
        let now = self.now();
        let before = std::mem::replace(&mut *lock(&self.hurry_until), now + HURRY);
        if before <= now {
            lock(&self.service_thread).iter().for_each(Thread::unpark);
        }
        now + HURRY
    }

    pub fn is_hurried(&self) -> bool {
        self.now() < *lock(&self.hurry_until)
    }

    /// Whether a warning that many connections would repeat may be logged now.
    pub fn may_warn(&self, topic: Topic) -> bool {
        let (now, next) = (self.now(), &mut lock(&self.next_warning)[topic as usize]);
        let allowed = now >= *next;
        if allowed {
            *next = now + WARNING_INTERVAL;
        }
        allowed
    }
}

fn host_name() -> String {
    let mut name = [0u8; 65];
    // SAFETY: the pointer and length describe `name`, less a last byte that stays zero.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    name.split(|&byte| byte == 0)
        .next()
        .unwrap_or_default()
        .iter()
        .map(|&b| char::from(b & 0x7f))
        .collect()
}
