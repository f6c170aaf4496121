//! This process's end of everything: what all of an engine's peers share.

use crate::clock::Clock;
use crate::rails::topology::{Candidate, Topology};
use crate::registry::Registry;
use crate::settings::Settings;
use crate::stats::Stats;
use crate::throttle::{Throttle, Topic};
use crate::wakeups::Wakeups;
use crate::wire::handshake::MAX_EAGER;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};
use weft_core::fabric::{Fabric, Tuning};
use weft_core::settings::Protocols;
use weft_core::{DeviceId, Env, Process, Report, Verdict};

/// What a test may control.
#[derive(Clone, Default)]
pub struct Simulation {
    /// The time in microseconds. With one, no service thread runs: call `Engine::tick`.
    pub clock: Option<Arc<AtomicU64>>,
    /// The value at which the counters of new connections start. Both ends must be given the same.
    pub first_sequence: u64,
}

pub struct Host<F: Fabric> {
    // Registrations must go before the fabric that made them.
    pub registry: Registry<F::Key>,
    pub fabric: F,
    pub settings: Settings,
    pub tuning: Tuning,
    pub clock: Clock,
    pub first_sequence: u64,
    /// The host's name and our process id.
    pub name: String,
    pub process: Process,
    pub stats: Stats,
    pub wakeups: Wakeups,
    pub topology: Topology,
    throttle: Throttle,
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
        tuning.eager_limit = tuning.eager_limit.min(MAX_EAGER);
        tuning.piece_bytes = tuning.piece_bytes.max(1);
        tuning.short_piece_bytes = tuning.short_piece_bytes.map(|bytes| bytes.max(1));
        let file = settings.topology_file.as_deref();
        let topology =
            Topology::discover(fabric.devices(), file, Protocols::read(env).ll128, report);
        let system = rustix::system::uname();
        Self {
            registry: Registry::default(),
            topology,
            stats: Stats::new(env, fabric.name(), fabric.devices()),
            fabric,
            settings,
            tuning,
            clock: simulation.clock.map_or_else(|| Clock::Real(Instant::now()), Clock::Simulated),
            first_sequence: simulation.first_sequence,
            name: format!("{}:{}", system.nodename().to_string_lossy(), std::process::id()),
            process: Process::current(),
            wakeups: Wakeups::default(),
            throttle: Throttle::default(),
        }
    }

    #[inline]
    pub fn now(&self) -> Duration {
        self.clock.now()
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

    /// Whether a warning that many peers would repeat may be logged now.
    pub fn may_warn(&self, topic: Topic) -> bool {
        self.throttle.allows(topic, self.now())
    }
}
