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
mod slab;

pub use frame::{SPARE_TAG, longest_message};
pub use provider::{
    Buffer, Completion, Endpoint, PeerHandle, Plan, Provider, Region, Start, Transfer, Work,
};
pub use slab::Slab;

use handshake::{Dial, Listener, ListenerAddress};
use link::{Key, MuxLink};
use shared::SharedEndpoint;
use std::sync::{Arc, Mutex};
use weft_core::fabric::{Address, Fabric, Reach, Tuning};
use weft_core::settings::Declaration;
use weft_core::{Context, Device, DeviceId, Env, Memory, Qos, Report, Result, Verdict, lock};
use weft_tcp::Tcp;

/// The longest put: a 32nd of the longest message.
pub const LONGEST_PUT: usize = 64 << 20;
/// The libraries cut a put up better than we could, but say nothing until all of it is done. One
/// of this size ends within the default patience on any connection that gets 4 Mbit/s.
const USUAL_PUT: usize = 1 << 20;

type EndpointRef<P> = Arc<Mutex<SharedEndpoint<P>>>;

/// The [`Fabric`] over the library `S`, whose out-of-band channels are links of `T`.
pub struct Mux<S: Provider, T: Fabric = Tcp> {
    /// One for each device, once it has been used.
    endpoints: Mutex<Vec<Option<EndpointRef<S::Endpoint>>>>,
    provider: S,
    plan: Plan,
    oob: T,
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

impl<S: Provider, T: Fabric> Mux<S, T> {
    /// Joins parts that are open already.
    pub fn new(provider: S, plan: Plan, oob: T) -> Self {
        Self { endpoints: vec![None; plan.devices.len()].into(), provider, plan, oob }
    }

    fn shared(&self, device: DeviceId) -> Result<EndpointRef<S::Endpoint>> {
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

    /// The interface that `device` is, if it is one. Its out-of-band channels then share its fate.
    fn interface(&self, device: DeviceId) -> Option<DeviceId> {
        let name = &self.plan.devices[device].name;
        self.oob.devices().iter().position(|interface| interface.name == *name)
    }

    /// The interface on which `device` listens for out-of-band channels. Devices that are not
    /// interfaces take turns, so that losing one interface does not put them all out of reach.
    fn oob_interface(&self, device: DeviceId) -> DeviceId {
        self.interface(device).unwrap_or(device % self.oob.devices().len())
    }

    /// The interface for an out-of-band channel from `device` to `listener`.
    fn interface_towards(&self, device: DeviceId, listener: &ListenerAddress) -> DeviceId {
        let nearest = || {
            let all = (0..self.oob.devices().len()).rev();
            all.max_by_key(|&interface| self.oob.reach(interface, &listener.oob))
        };
        self.interface(device).or_else(nearest).unwrap_or(0)
    }
}

impl<S: Provider, T: Fabric> Fabric for Mux<S, T> {
    const NAME: &'static str = S::NAME;
    const SETTINGS: &'static [Declaration] = S::SETTINGS;

    type Key = Key<S::Endpoint>;
    type Listener = Listener<S::Endpoint, T>;
    type Dial = Dial<S::Endpoint, T>;
    type Link = MuxLink<S::Endpoint, T::Link>;

    fn open(env: &Env, report: &mut Report) -> Result<Self> {
        let idle = ["WEFT_TCP_WORKERS", "WEFT_TCP_STREAMS", "WEFT_TCP_EAGER_LIMIT"];
        let bare = idle.iter().fold(env.clone(), |env, setting| env.with(setting, 0));
        let oob = T::open(&bare, &mut Report::default())
            .context(|| format!("{} sets its links up over TCP", S::NAME))?;
        let (provider, plan) = S::discover(env, oob.devices(), report)?;
        let names: Vec<_> = oob.devices().iter().map(|interface| &*interface.name).collect();
        report.add(Verdict::Note, S::NAME, format!("links are set up over {}", names.join(", ")));
        Ok(Self::new(provider, plan, oob))
    }

    fn devices(&self) -> &[Device] {
        &self.plan.devices
    }

    fn tuning(&self) -> Tuning {
        Tuning::new(self.plan.eager_limit, USUAL_PUT)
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
        // SAFETY: the caller's promise.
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
