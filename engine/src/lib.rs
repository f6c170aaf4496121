//! The engine: turns any [`Fabric`] into a [`Transport`] with NCCL's semantics.
//!
//! It owns the handshake, matching, the eager path, acknowledgements, the registration cache,
//! striping and failover, and holds no socket code. See `docs/architecture.md`.
//!
//! ```
//! # use weft_sim::Sim as Acme;
//! use weft_core::transport::{MAX_GROUP, Transport};
//! use weft_core::{Env, Report};
//!
//! let transport = weft_engine::Engine::<Acme>::open(&Env::default(), &mut Report::default())?;
//! assert_eq!(transport.devices()[0].max_recvs, MAX_GROUP);
//! # Ok::<(), weft_core::Error>(())
//! ```

mod acceptor;
mod buffer;
mod clock;
mod connection;
mod corruption;
mod endpoints;
mod exit;
mod flow;
mod host;
mod ids;
mod mixed;
mod peer;
mod poller;
mod rails;
mod registry;
mod service;
mod serviced;
mod settings;
mod stats;
mod status;
mod sync;
mod throttle;
mod tokens;
mod wakeups;
mod wire;

pub use mixed::{Either, Mixed};
#[doc(hidden)]
pub use {
    host::Simulation,
    rails::quality::Symptom,
    status::{ConnectionStatus, Counters, RailCounters, RailStatus},
};

use host::Host;
use ids::{MAX_RAILS, Token};
use service::Service;
use settings::Settings;
use std::sync::{Arc, Mutex};
use weft_core::fabric::Fabric;
use weft_core::settings::Declaration;
use weft_core::transport::{Handle, Listener, MAX_GROUP, Receiver, Sender, Transport};
use weft_core::{Device, DeviceId, Env, Qos, Report, Result, error, lock};
use wire::handle::HandleInfo;

/// The settings that the engine reads, whatever the fabric.
pub const SETTINGS: &[Declaration] = Settings::DECLARED;

/// The most devices that NCCL can address.
const MAX_DEVICES: usize = 128;

/// A [`Transport`] over the fabric `F`.
pub struct Engine<F: Fabric> {
    service: Arc<Service<F>>,
    devices: Mutex<Vec<Device>>,
}

impl<F: Fabric> Engine<F> {
    /// Reads the settings and opens the fabric. It leaves no thread running and no port open: those
    /// come with the first listen or connect.
    pub fn open(env: &Env, report: &mut Report) -> Result<Self> {
        let settings = Settings::read(env)?;
        let host = Host::new(F::open(env, report)?, settings, env, Simulation::default(), report);
        host.report_rails(report);
        Self::over(host)
    }

    /// For tests: an engine over a ready fabric, with its clock or counters under their control.
    #[doc(hidden)]
    pub fn simulated(fabric: F, env: &Env, simulation: Simulation) -> Result<Self> {
        Self::over(Host::new(fabric, Settings::read(env)?, env, simulation, &mut Report::default()))
    }

    /// For tests with their own clock: does one round of the service thread's work.
    #[doc(hidden)]
    pub fn tick(&self) {
        self.service.simulate_round();
    }

    /// The state and counters of each connection.
    #[doc(hidden)]
    pub fn status(&self) -> Vec<ConnectionStatus> {
        self.service.status()
    }

    fn over(host: Host<F>) -> Result<Self> {
        let complete = |(index, device): (usize, &Device)| {
            let mut device = device.clone();
            (device.max_recvs, device.max_message) = (MAX_GROUP, buffer::MAX_MESSAGE);
            device.members = vec![index];
            device.pci_path = host.topology.pci_path(index).map(Into::into).or(device.pci_path);
            device
        };
        let devices: Vec<_> = host.offered_devices().iter().enumerate().map(complete).collect();
        if devices.is_empty() {
            return Err(error!(System, "the {} transport found no device", host.fabric.name()));
        }
        let service = Arc::new(Service::new(host));
        exit::register(Arc::downgrade(&service) as _);
        Ok(Self { service, devices: devices.into() })
    }

    fn members(&self, device: DeviceId) -> Result<Vec<DeviceId>> {
        self.service.host.process.check()?;
        let devices = lock(&self.devices);
        let missing = || error!(Argument, "there is no device {device} among {}", devices.len());
        devices.get(device).map(|device| device.members.clone()).ok_or_else(missing)
    }
}

impl<F: Fabric> Transport for Engine<F> {
    fn name(&self) -> &str {
        self.service.host.fabric.name()
    }

    fn fallback_name(&self) -> Option<&str> {
        self.service.host.fallback.map(|fallback| fallback.name)
    }

    fn devices(&self) -> Vec<Device> {
        lock(&self.devices).clone()
    }

    fn fuse(&self, members: &[DeviceId]) -> Result<DeviceId> {
        let physical = self.service.host.offered_devices().len();
        let sound = |(at, &member): (usize, &DeviceId)| {
            member < physical && !members[..at].contains(&member)
        };
        if !(1..=MAX_RAILS).contains(&members.len()) || !members.iter().enumerate().all(sound) {
            return Err(error!(
                Usage,
                "cannot fuse devices {members:?}: name 1 to {} different devices below {physical}",
                MAX_RAILS
            ));
        }
        let mut devices = lock(&self.devices);
        if devices.len() >= MAX_DEVICES {
            return Err(error!(Usage, "cannot fuse devices: there are {MAX_DEVICES} already"));
        }
        let mut fused = devices[members[0]].clone();
        for other in members[1..].iter().map(|&member| &devices[member]) {
            fused.name = format!("{}+{}", fused.name, other.name);
            fused.speed_mbps = fused.speed_mbps.saturating_add(other.speed_mbps);
            fused.latency_us = fused.latency_us.max(other.latency_us);
            fused.cuda &= other.cuda;
            fused.dmabuf &= other.dmabuf;
            fused.force_flush |= other.force_flush;
        }
        if devices.iter().any(|device| device.name == fused.name) {
            fused.name = format!("{}@{}", fused.name, devices.len());
        }
        fused.fuse_ids(&devices[..physical], members);
        fused.members = members.to_vec();
        devices.push(fused);
        Ok(devices.len() - 1)
    }

    fn listen(&self, device: DeviceId) -> Result<(Box<dyn Listener>, Handle)> {
        let info = self.service.listen(&self.members(device)?)?;
        let listener = OpenListener { service: Arc::clone(&self.service), token: info.token };
        Ok((Box::new(listener), info.encode()))
    }

    fn connect(
        &self,
        device: DeviceId,
        handle: &mut Handle,
        qos: Qos,
    ) -> Result<Option<Box<dyn Sender>>> {
        let info = HandleInfo::decode(handle)?;
        let end = self.service.connect(&self.members(device)?, &info, qos)?;
        Ok(end.map(|end| Box::new(end) as _))
    }

    fn abandon(&self, handle: &Handle) {
        if let Ok(info) = HandleInfo::decode(handle)
            && self.service.host.process.is_current()
        {
            self.service.abandon(|token| token == info.token);
        }
    }

    fn settle(&self) {
        if self.service.host.process.is_current() {
            self.service.settle();
        }
    }
}

impl<F: Fabric> Drop for Engine<F> {
    fn drop(&mut self) {
        self.settle();
        self.service.keep_if_inherited();
    }
}

/// A listener, whose token opens one connection.
struct OpenListener<F: Fabric> {
    service: Arc<Service<F>>,
    token: Token,
}

impl<F: Fabric> Listener for OpenListener<F> {
    fn accept(&mut self) -> Result<Option<Box<dyn Receiver>>> {
        self.service.host.process.check()?;
        Ok(self.service.accept(self.token)?.map(|end| Box::new(end) as _))
    }
}

impl<F: Fabric> Drop for OpenListener<F> {
    fn drop(&mut self) {
        if !self.service.keep_if_inherited() {
            self.service.revoke(self.token);
        }
    }
}
