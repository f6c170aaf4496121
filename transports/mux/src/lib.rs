//! Carries many links over a messaging library's one endpoint.
//!
//! libfabric and UCX both offer an endpoint that reaches any number of peers, with no order, no
//! connections to accept or refuse, and no way to abort one transfer. [`Mux`] makes a [`Fabric`]
//! of such a [`Provider`]. Each link has a TCP *out-of-band channel*, which exchanges addresses and
//! tells a peer that has gone from one that is late. Notes and puts never use it.
//!
//! `docs/shared-endpoints.md` has the protocol.

mod frame;
#[cfg(fuzzing)]
pub mod fuzzing;
pub mod gpu;
mod handshake;
mod link;
mod monitor;
mod provider;
mod reorder;
mod shared;

pub use frame::{SPARE_TAG, longest_message};
pub use provider::{
    Buffer, Completion, Endpoint, PeerHandle, Plan, Provider, Region, Start, Transfer, Work,
};

use handshake::{Dial, Listener, ListenerAddress};
use link::{Key, MuxLink};
use shared::{EndpointRef, SharedEndpoint};
use std::sync::{Arc, Mutex};
use weft_core::fabric::{Address, Fabric, Reach, Tuning};
use weft_core::settings::Declaration;
use weft_core::{Context, Device, DeviceId, Env, Memory, Qos, Report, Result, Verdict, lock};
use weft_oob::Network;

/// The longest put: a 32nd of the longest message.
pub const LONGEST_PUT: usize = 64 << 20;
/// The libraries cut a put up better than we could, but say nothing until all of it is done. One
/// of this size ends within the default patience on any connection that gets 4 Mbit/s.
const USUAL_PUT: usize = 1 << 20;

/// The [`Fabric`] over the library `P`.
pub struct Mux<P: Provider> {
    /// One for each device, once it has been used.
    endpoints: Mutex<Vec<Option<EndpointRef<P::Endpoint>>>>,
    provider: P,
    plan: Plan,
    oob: Network<P::OobFabric>,
}

/// Of the `offered` devices of an IP-based provider, keeps those that TCP would use. If there are
/// none, the library's own settings have chosen otherwise, and they win.
pub fn prefer_interfaces<T>(
    offered: &mut Vec<T>,
    name: impl Fn(&T) -> &str,
    interfaces: &[Device],
    report: &mut Report,
) {
    let is_chosen = |offer: &T| interfaces.iter().any(|interface| interface.name == name(offer));
    if offered.iter().any(is_chosen) {
        for other in offered.extract_if(.., |offer| !is_chosen(offer)) {
            report
                .add(Verdict::Skipped, name(&other), "another interface is preferred")
                .remedy("name it in NCCL_SOCKET_IFNAME to use it");
        }
    }
}

impl<P: Provider> Mux<P> {
    /// Joins parts that are open already.
    pub fn new(provider: P, plan: Plan, oob: Network<P::OobFabric>) -> Self {
        Self { endpoints: vec![None; plan.devices.len()].into(), provider, plan, oob }
    }

    fn shared(&self, device: DeviceId) -> Result<EndpointRef<P::Endpoint>> {
        let mut endpoints = lock(&self.endpoints);
        if let Some(shared) = &endpoints[device] {
            return Ok(Arc::clone(shared));
        }
        let shared = self
            .provider
            .open_endpoint(device)
            .and_then(|endpoint| SharedEndpoint::new(endpoint, &self.plan));
        let shared =
            shared.context(|| format!("cannot open {}", self.plan.devices[device].name))?;
        Ok(Arc::clone(endpoints[device].insert(Arc::new(shared.into()))))
    }

    /// The interface that `device` is, if it is one. Its out-of-band channels then fail when it
    /// does.
    fn interface(&self, device: DeviceId) -> Option<DeviceId> {
        self.oob.find_interface(&self.plan.devices[device].name)
    }

    /// The interface on which `device` listens for out-of-band channels. Devices that are not
    /// interfaces take turns, so that losing one interface does not put them all out of reach.
    fn oob_interface(&self, device: DeviceId) -> DeviceId {
        self.interface(device).unwrap_or(device % self.oob.interfaces().len())
    }

    /// The interface for an out-of-band channel from `device` to `listener`.
    fn interface_towards(&self, device: DeviceId, listener: &ListenerAddress) -> DeviceId {
        let nearest = || {
            let all = (0..self.oob.interfaces().len()).rev();
            all.max_by_key(|&interface| self.oob.reach(interface, &listener.oob))
        };
        self.interface(device).or_else(nearest).unwrap_or(0)
    }
}

impl<P: Provider> Fabric for Mux<P> {
    const NAME: &'static str = P::NAME;
    const SETTINGS: &'static [Declaration] = P::SETTINGS;

    type Key = Key<P::Endpoint>;
    type Listener = Listener<P::Endpoint, P::OobFabric>;
    type Dial = Dial<P::Endpoint, P::OobFabric>;
    type Link = MuxLink<P::Endpoint, P::OobFabric>;

    fn open(env: &Env, report: &mut Report) -> Result<Self> {
        let oob = P::open_oob(env, report)?;
        let (provider, plan) = P::discover(env, oob.interfaces(), report)?;
        oob.report_interfaces(P::NAME, report);
        Ok(Self::new(provider, plan, oob))
    }

    fn devices(&self) -> &[Device] {
        &self.plan.devices
    }

    fn tuning(&self) -> Tuning {
        Tuning::new(self.plan.eager_limit, USUAL_PUT)
    }

    fn has_job_defaults(&self) -> bool {
        true
    }

    fn listen(&self, device: DeviceId) -> Result<(Self::Listener, Address)> {
        Listener::open(self.shared(device)?, &self.oob, self.oob_interface(device))
    }

    fn poll_accept(&self, listener: &mut Self::Listener) -> Result<Option<Self::Link>> {
        listener.poll(&self.oob, &self.plan)
    }

    fn dial(&self, device: DeviceId, peer: &Address, qos: Qos) -> Result<Self::Dial> {
        let listener = ListenerAddress::decode(peer)?;
        let oob = self.oob.dial(self.interface_towards(device, &listener), &listener.oob, qos)?;
        Ok(Dial::new(self.shared(device)?, oob, listener.secret))
    }

    fn poll_dial(&self, dial: &mut Self::Dial) -> Result<Option<Self::Link>> {
        dial.poll(&self.oob, &self.plan)
    }

    fn awaits_peer(&self, dial: &Self::Dial) -> bool {
        dial.awaits_peer()
    }

    fn flush_closed_links(&self) -> Result<()> {
        let endpoints: Vec<_> = lock(&self.endpoints).iter().flatten().cloned().collect();
        let reads =
            endpoints.iter().map(|shared| lock(shared).flush_closed_links(self.plan.patience));
        let Err(cause) = reads.fold(Ok(()), Result::and) else { return Ok(()) };
        // A NIC that is out of service cannot be asked, and the job may go on without it.
        weft_cuda::Driver::probe_with_flush().and_then(|_| weft_cuda::flush_writes()).context(
            || format!("a link was lost, and what it wrote may not have reached the GPU ({cause})"),
        )
    }

    unsafe fn register(&self, device: DeviceId, memory: Memory<'_>) -> Result<Self::Key> {
        let name = &self.plan.devices[device].name;
        // SAFETY: `register` requires the memory to stay mapped until the key is dropped.
        unsafe { Key::new(self.shared(device)?, memory) }
            .context(|| format!("cannot register {} bytes with {name}", memory.len))
    }

    fn reach(&self, device: DeviceId, peer: &Address) -> Reach {
        match (ListenerAddress::decode(peer), self.interface(device)) {
            (Ok(listener), Some(interface)) => self.oob.reach(interface, &listener.oob),
            (Ok(_), None) => Reach::Routed,
            (Err(_), _) => Reach::Never,
        }
    }

    fn describe(&self, peer: &Address) -> String {
        ListenerAddress::decode(peer)
            .map_or_else(|error| error.to_string(), |listener| self.oob.describe(&listener.oob))
    }
}
