//! Carries many links over a messaging library's one endpoint.
//!
//! libfabric and UCX both offer an endpoint that reaches any number of peers, with no order, no
//! connections to accept or refuse, and no way to abort one transfer. [`Mux`] makes a [`Fabric`]
//! of such a [`Stack`]. Each link has a TCP *side channel*, which exchanges addresses and tells a
//! peer that has gone from one that is late. Notes and puts never use it.
//!
//! `docs/shared-endpoints.md` has the protocol.

mod frame;
#[cfg(fuzzing)]
pub mod fuzzing;
pub mod gpu;
mod handshake;
mod hub;
mod inbox;
mod link;
mod slab;
mod stack;
mod watch;

pub use frame::{SPARE_TAG, longest_message};
pub use slab::Slab;
pub use stack::{Buffer, Completion, Peer, Plan, Port, Region, Stack, Start, Transfer, Work};

use handshake::{Dial, Door, Listener};
use hub::Hub;
use link::{Key, MuxLink};
use std::sync::{Arc, Mutex};
use weft_core::fabric::{Address, Fabric, Reach, Tuning};
use weft_core::settings::Declaration;
use weft_core::{Context, Device, DeviceId, Env, Memory, Qos, Report, Result, Verdict, lock};
use weft_tcp::Tcp;

/// The longest put: a 32nd of the longest message.
pub const LONGEST_PUT: usize = 64 << 20;
/// The libraries cut a put up better than we could, but say nothing until all of it is done. One
/// of this size ends within the default patience on any flow that gets 4 Mbit/s.
const USUAL_PUT: usize = 1 << 20;

type SharedHub<P> = Arc<Mutex<Hub<P>>>;

/// The [`Fabric`] over the library `S`, whose side channels are links of `T`.
pub struct Mux<S: Stack, T: Fabric = Tcp> {
    /// One for each device, once it has been used.
    hubs: Mutex<Vec<Option<SharedHub<S::Port>>>>,
    stack: S,
    plan: Plan,
    side: T,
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

impl<S: Stack, T: Fabric> Mux<S, T> {
    /// Joins parts that are open already.
    pub fn new(stack: S, plan: Plan, side: T) -> Self {
        Self { hubs: vec![None; plan.devices.len()].into(), stack, plan, side }
    }

    fn hub(&self, device: DeviceId) -> Result<SharedHub<S::Port>> {
        let mut hubs = lock(&self.hubs);
        if let Some(hub) = &hubs[device] {
            return Ok(Arc::clone(hub));
        }
        let hub = self.stack.open_port(device).and_then(|port| Hub::new(port, &self.plan));
        let hub = hub.context(|| format!("cannot open {}", self.plan.devices[device].name))?;
        Ok(Arc::clone(hubs[device].insert(Arc::new(hub.into()))))
    }

    /// The interface that `device` is, if it is one. Its side channels then share its fate.
    fn interface(&self, device: DeviceId) -> Option<DeviceId> {
        let name = &self.plan.devices[device].name;
        self.side.devices().iter().position(|interface| interface.name == *name)
    }

    /// The interface on which `device` listens for side channels. Devices that are not interfaces
    /// take turns, so that losing one interface does not put them all out of reach.
    fn side_interface(&self, device: DeviceId) -> DeviceId {
        self.interface(device).unwrap_or(device % self.side.devices().len())
    }

    /// The interface for a side channel from `device` to `door`.
    fn interface_towards(&self, device: DeviceId, door: &Door) -> DeviceId {
        let nearest = || {
            let all = (0..self.side.devices().len()).rev();
            all.max_by_key(|&interface| self.side.reach(interface, &door.side))
        };
        self.interface(device).or_else(nearest).unwrap_or(0)
    }
}

impl<S: Stack, T: Fabric> Fabric for Mux<S, T> {
    const NAME: &'static str = S::NAME;
    const SETTINGS: &'static [Declaration] = S::SETTINGS;

    type Key = Key<S::Port>;
    type Listener = Listener<S::Port, T>;
    type Dial = Dial<S::Port, T>;
    type Link = MuxLink<S::Port, T::Link>;

    fn open(env: &Env, report: &mut Report) -> Result<Self> {
        let idle = ["WEFT_TCP_WORKERS", "WEFT_TCP_STREAMS", "WEFT_TCP_EAGER_LIMIT"];
        let bare = idle.iter().fold(env.clone(), |env, setting| env.with(setting, 0));
        let side = T::open(&bare, &mut Report::default())
            .context(|| format!("{} sets its links up over TCP", S::NAME))?;
        let (stack, plan) = S::discover(env, side.devices(), report)?;
        let names: Vec<_> = side.devices().iter().map(|interface| &*interface.name).collect();
        report.add(Verdict::Note, S::NAME, format!("links are set up over {}", names.join(", ")));
        Ok(Self::new(stack, plan, side))
    }

    fn devices(&self) -> &[Device] {
        &self.plan.devices
    }

    fn tuning(&self) -> Tuning {
        Tuning::new(self.plan.eager_limit, USUAL_PUT)
    }

    fn listen(&self, device: DeviceId) -> Result<(Self::Listener, Address)> {
        Listener::open(self.hub(device)?, &self.side, self.side_interface(device))
    }

    fn poll_accept(&self, listener: &mut Self::Listener) -> Result<Option<Self::Link>> {
        listener.poll(&self.side, &self.plan)
    }

    fn dial(&self, device: DeviceId, peer: &Address, qos: Qos) -> Result<Self::Dial> {
        let door = Door::decode(peer)?;
        let side = self.side.dial(self.interface_towards(device, &door), &door.side, qos)?;
        Ok(Dial::new(self.hub(device)?, side, door.secret))
    }

    fn poll_dial(&self, dial: &mut Self::Dial) -> Result<Option<Self::Link>> {
        dial.poll(&self.side, &self.plan)
    }

    fn awaits_peer(&self, dial: &Self::Dial) -> bool {
        dial.awaits_peer()
    }

    fn flush_closed_links(&self) -> Result<()> {
        let hubs: Vec<_> = lock(&self.hubs).iter().flatten().cloned().collect();
        let reads = hubs.iter().map(|hub| lock(hub).flush_closed_links(self.plan.patience));
        let Err(cause) = reads.fold(Ok(()), Result::and) else { return Ok(()) };
        // A NIC that is out of service cannot be asked, and the job may go on without it.
        weft_cuda::Driver::probe_with_flush().and_then(|_| weft_cuda::flush_writes()).context(
            || format!("a link was lost, and what it wrote may not have reached the GPU ({cause})"),
        )
    }

    unsafe fn register(&self, device: DeviceId, memory: Memory<'_>) -> Result<Self::Key> {
        let name = &self.plan.devices[device].name;
        // SAFETY: the caller's promise.
        unsafe { Key::new(self.hub(device)?, memory) }
            .context(|| format!("cannot register {} bytes with {name}", memory.len))
    }

    fn reach(&self, device: DeviceId, peer: &Address) -> Reach {
        match (Door::decode(peer), self.interface(device)) {
            (Ok(door), Some(interface)) => self.side.reach(interface, &door.side),
            (Ok(_), None) => Reach::Routed,
            (Err(_), _) => Reach::Never,
        }
    }

    fn describe(&self, peer: &Address) -> String {
        Door::decode(peer)
            .map_or_else(|error| error.to_string(), |door| self.side.describe(&door.side))
    }
}
