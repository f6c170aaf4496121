//! This process's end of everything: what all of an engine's peers share.

use crate::clock::Clock;
use crate::rails::topology::{Candidate, Topology};
use crate::registry::Registry;
use crate::settings::Settings;
use crate::stats::Stats;
use crate::throttle::{Throttle, Topic};
use crate::wakeups::Wakeups;
use crate::wire::handshake::MAX_EAGER;
use crate::wire::transport_name::TransportName;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};
use weft_core::fabric::{Fabric, Fallback, Tuning};
use weft_core::settings::Protocols;
use weft_core::{Device, DeviceId, Env, Process, Report, Verdict};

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
    pub fallback: Option<Fallback>,
    /// Every peer without the better fabric would repeat it.
    pub fallback_warning: Once,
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

fn within_limits(mut tuning: Tuning) -> Tuning {
    tuning.eager_limit = tuning.eager_limit.min(MAX_EAGER);
    tuning.piece_bytes = tuning.piece_bytes.max(1);
    tuning.short_piece_bytes = tuning.short_piece_bytes.map(|bytes| bytes.max(1));
    tuning
}

impl<F: Fabric> Host<F> {
    pub fn new(
        fabric: F,
        mut settings: Settings,
        env: &Env,
        simulation: Simulation,
        report: &mut Report,
    ) -> Self {
        let tuning = within_limits(fabric.tuning());
        let fallback =
            fabric.fallback().map(|it| Fallback { tuning: within_limits(it.tuning), ..it });
        if env.get("WEFT_TIMEOUT").is_none() {
            settings.timeout = settings.timeout.max(tuning.min_timeout);
        }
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
            fallback,
            fallback_warning: Once::new(),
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

    /// The devices that the caller may choose: all but the fallback's.
    pub fn offered_devices(&self) -> &[Device] {
        let all = self.fabric.devices();
        &all[..self.fallback.map_or(all.len(), |fallback| fallback.first_device)]
    }

    /// The devices that a connection on `chosen` may use, with the fallback's last.
    pub fn candidates(&self, chosen: &[DeviceId]) -> Vec<Candidate> {
        let (limit, transport) = (self.settings.rails.0, TransportName::new(self.fabric.name()));
        let mut candidates = self.topology.candidates(transport, self.offered_devices(), chosen);
        candidates.truncate(limit);
        if let Some(Fallback { name, first_device, .. }) = self.fallback {
            let near: Vec<_> = candidates.iter().filter(|it| it.near).map(|it| it.device).collect();
            let fallbacks = self.topology.fallbacks(self.fabric.devices(), first_device, &near);
            candidates.extend(fallbacks.into_iter().take(limit).map(|device| Candidate {
                device,
                transport: TransportName::new(name),
                near: true,
                is_fallback: true,
                plane: None,
            }));
        }
        candidates
    }

    /// Says which rails and spares each device has, if there is more than one device, and which
    /// fallbacks.
    pub fn report_rails(&self, report: &mut Report) {
        let devices = self.offered_devices().len();
        for device in 0..devices {
            let (name, candidates) = (self.device_name(device), self.candidates(&[device]));
            let names = |is_listed: fn(&&Candidate) -> bool| {
                let listed = candidates.iter().filter(is_listed);
                let names: Vec<_> = listed.map(|it| self.device_name(it.device)).collect();
                if names.is_empty() { "none".into() } else { names.join(", ") }
            };
            if devices > 1 {
                let (rails, spares) =
                    (names(|it| it.near && !it.is_fallback), names(|it| !it.near));
                report.add(
                    Verdict::Note,
                    format!("rails of {name}"),
                    format!("{rails}; spares: {spares}"),
                );
            }
            if let Some(Fallback { name: fallback, .. }) = self.fallback {
                let reason = if candidates.iter().any(|it| it.is_fallback) {
                    format!("{fallback} on {}", names(|it| it.is_fallback))
                } else {
                    format!("none, since {fallback} cannot reach GPU memory here")
                };
                report.add(Verdict::Note, format!("fallback of {name}"), reason);
            }
        }
    }

    /// Whether a warning that many peers would repeat may be logged now.
    pub fn may_warn(&self, topic: Topic) -> bool {
        self.throttle.allows(topic, self.now())
    }
}
