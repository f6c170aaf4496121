//! Weft over InfiniBand and RoCE, through a libibverbs that is loaded at run time.
//!
//! A link is a *control* queue pair for notes and heartbeats, and one or more *lanes*, queue pairs
//! that write payload straight into the receiver's buffers. Links are opened over an out-of-band
//! TCP channel. See `docs/verbs.md`.

mod address_filter;
mod api;
mod data_direct;
mod discovery;
mod ece;
#[cfg(fuzzing)]
pub mod fuzzing;
mod gid;
mod gpudirect;
mod handshake;
mod hca_list;
mod inline;
mod key;
mod link;
mod memlock;
mod nic;
mod numbering;
mod partition;
mod port;
mod queue;
mod settings;
mod sys;
mod timeouts;
mod wire;

pub use settings::is_disabled;

use gid::GidType;
use handshake::{Connector, Dial, Listener};
use key::Key;
use link::{EAGER_LIMIT, VerbsLink};
use port::Port;
use settings::Settings;
use std::sync::Arc;
use std::time::Duration;
use weft_core::fabric::{Address, Fabric, Reach, Span, Tuning};
use weft_core::settings::Declaration;
use weft_core::{Device, DeviceId, Env, Memory, Qos, Report, Result, error, info};
use weft_oob::Network;
use weft_tcp::Subnet;
use wire::ListenerAddress;

/// A piece that takes less time on the wire saves less than its handling costs.
const LEAST_SHARE_MICROSECONDS: usize = 2;

/// The verbs fabric.
pub struct Verbs {
    devices: Vec<Device>,
    /// One for each device.
    connectors: Vec<Arc<Connector>>,
    subnets: Vec<Subnet>,
    oob: Network,
    /// Whether the CUDA driver can flush for a port that is down. `None` if nothing
    /// needs flushing.
    driver_flush: Option<Result<()>>,
}

fn probe_driver_flush(ports: &[Port]) -> Result<()> {
    // With two ways to the GPU, the driver's flush succeeds and does nothing.
    if ports.iter().any(|port| port.uses_data_direct) {
        return Err(error!(
            System,
            "the CUDA driver cannot flush writes that came by Data Direct, which \
             NCCL_IB_DATA_DIRECT=0 turns off"
        ));
    }
    weft_cuda::Driver::probe_with_flush().map(drop)
}

impl Verbs {
    fn port(&self, device: DeviceId) -> &Arc<Port> {
        &self.connectors[device].port
    }
}

impl Fabric for Verbs {
    const NAME: &'static str = "verbs";
    const SETTINGS: &'static [Declaration] = Settings::DECLARED;

    type Key = Key;
    type Listener = Listener;
    type Dial = Dial;
    type Link = VerbsLink;

    fn open(env: &Env, report: &mut Report) -> Result<Self> {
        let ports = discovery::ports(env, report)?;
        let devices = numbering::devices(&ports, report);
        let is_flushed = ports[0].settings.skip_flush.0 != Some(true)
            && devices.iter().any(|device| device.cuda || device.dmabuf);
        let verbs = Self {
            driver_flush: is_flushed.then(|| probe_driver_flush(&ports)),
            devices,
            connectors: ports.into_iter().map(Connector::new).map(Arc::new).collect(),
            subnets: weft_tcp::subnets()?,
            oob: Network::open(Self::NAME, env, report)?,
        };
        verbs.oob.report_interfaces(Self::NAME, report);
        timeouts::report(&verbs.port(0).settings, verbs.tuning(), report);
        Ok(verbs)
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn tuning(&self) -> Tuning {
        let settings = &self.port(0).settings;
        let splits = settings.split.0 == Some(true) && settings.lanes.0 > 1;
        let mut tuning = Tuning::new(EAGER_LIMIT, if splits { 64 << 10 } else { 1 << 20 });
        tuning.min_timeout = settings.retry_time();
        let fastest_mbps = self.devices.iter().map(|device| device.speed_mbps as usize).max();
        tuning.least_share_bytes = fastest_mbps.map(|mbps| mbps / 8 * LEAST_SHARE_MICROSECONDS);
        // A note is one inline send, and the sender's requests end only when it comes.
        tuning.note_delay = Duration::ZERO;
        tuning.defers_sends = true;
        tuning
    }

    fn listen(&self, device: DeviceId) -> Result<(Listener, Address)> {
        Listener::open(&self.oob, &self.connectors[device])
    }

    fn poll_accept(&self, listener: &mut Listener) -> Result<Option<VerbsLink>> {
        listener.poll(&self.oob)
    }

    fn dial(&self, device: DeviceId, peer: &Address, qos: Qos) -> Result<Dial> {
        Ok(Dial::start(&self.oob, &self.connectors[device], ListenerAddress::decode(peer)?, qos))
    }

    fn poll_dial(&self, dial: &mut Dial) -> Result<Option<VerbsLink>> {
        dial.poll(&self.oob)
    }

    fn awaits_peer(&self, dial: &Dial) -> bool {
        dial.awaits_peer()
    }

    unsafe fn flush_device(&self, device: DeviceId, last: Span<'_, Key>) -> bool {
        // SAFETY: `flush_device` requires `last` to be registered with this device.
        let flush = || unsafe { link::flush_port(self.port(device), last) };
        self.driver_flush.is_none()
            || flush().inspect_err(|cause| info!("cannot flush for a lost link: {cause}")).is_ok()
    }

    fn flush_closed_links(&self) -> Result<()> {
        match &self.driver_flush {
            None => Ok(()),
            Some(Ok(())) => weft_cuda::flush_writes(),
            Some(Err(cause)) => Err(error!(
                System,
                "a port was lost, and what it wrote may not have reached the GPU: {cause}. To \
                 outlive lost ports on this host, set NCCL_NET_GDR_LEVEL=LOC"
            )),
        }
    }

    unsafe fn register(&self, device: DeviceId, memory: Memory<'_>) -> Result<Key> {
        // SAFETY: `register` requires the memory to stay mapped for as long as the key needs it.
        unsafe { self.port(device).register(memory) }
    }

    fn shares_keys_with_parts(&self) -> bool {
        true
    }

    fn reach(&self, device: DeviceId, peer: &Address) -> Reach {
        let own = self.port(device).entry().gid;
        let peer = ListenerAddress::decode(peer).map(|listener| listener.gid);
        let Some(peer) = peer.ok().filter(|&peer| own.suits(peer)) else { return Reach::Never };
        let holds_both = |subnet: &Subnet| subnet.address == own.ip() && subnet.contains(peer.ip());
        let is_direct = match own.kind {
            GidType::InfiniBand => own.shares_subnet(peer),
            GidType::RoceV1 | GidType::RoceV2 => self.subnets.iter().any(holds_both),
        };
        if is_direct { Reach::Direct } else { Reach::Routed }
    }

    fn describe(&self, peer: &Address) -> String {
        match ListenerAddress::decode(peer) {
            Ok(ListenerAddress { gid, oob }) => format!("{} ({gid})", self.oob.describe(&oob[0])),
            Err(error) => format!("an unreadable address ({error})"),
        }
    }
}
