//! Weft over TCP.
//!
//! A link is one *control* socket, which the calling thread drives. While long puts flow it also
//! has a few *data streams*, which a pool of workers shared by all links drives, if cores allow.
//! Notes and short puts take the control socket; each long put takes whichever stream is free.

mod address;
mod connector;
mod cores;
mod dial;
mod frames;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handoff;
mod inbox;
mod inline;
mod interfaces;
mod lending;
mod link;
mod listener;
mod neighbour;
mod path_watch;
mod pool;
mod preamble;
mod revocation_flags;
mod route;
mod selection;
mod settings;
mod socket;
mod splice;
mod stall;
mod streams;
mod sync;
#[cfg(test)]
mod tests;

#[doc(hidden)]
pub use interfaces::{Subnet, subnets};

use dial::{Dial, Paths};
use interfaces::Interface;
use link::TcpLink;
use listener::Listener;
use pool::Pools;
use settings::Settings;
use std::net::IpAddr;
use std::sync::Arc;
use weft_core::fabric::{Address, Fabric, Reach, Readiness, Tuning};
use weft_core::settings::{Bytes, Count, Declaration, Protocols};
use weft_core::{Device, DeviceId, Env, Memory, Qos, Report, Result, Verdict};

/// Beyond this many streams, a link gains nothing and only uses more descriptors.
const MAX_DEFAULT_STREAMS: usize = 8;
/// With this many streams and workers, short messages are cut into pieces too.
const STREAMS_FOR_SHORT_PIECES: usize = 4;

/// The TCP fabric.
pub struct Tcp {
    settings: Arc<Settings>,
    devices: Vec<Device>,
    /// One for each device.
    interfaces: Vec<Interface>,
    /// The address of every interface of this host, used or not.
    own_addresses: Vec<IpAddr>,
    /// The index of every interface that is a NIC.
    nics: Arc<[u32]>,
    /// See [`Protocols::longest_polled_receive`].
    polled_bytes: usize,
    streams: usize,
    pools: Arc<Pools>,
    paths: Paths,
}

fn addresses(interface: &Interface) -> impl Iterator<Item = IpAddr> {
    interface.subnets.iter().map(|subnet| subnet.address)
}

impl Tcp {
    /// Opens it for links that carry only short notes: no workers, data streams or eager messages.
    pub fn open_control_only(env: &Env, report: &mut Report) -> Result<Self> {
        let settings = Settings {
            workers: Some(Count(0)),
            streams: Some(Count(0)),
            eager_limit: Bytes(0),
            ..Settings::read(env)?
        };
        Self::with_settings(settings, env, report)
    }

    fn with_settings(settings: Settings, env: &Env, report: &mut Report) -> Result<Self> {
        settings.try_out()?;
        let found = interfaces::list()?;
        let interfaces = selection::choose(&found, &settings, env, report)?;
        let cores = cores::share(env);
        let workers = settings.workers.map_or_else(|| cores::workers_for(cores), |count| count.0);
        // Only a data stream can be lent pages, because taking them back resets it.
        // With two for each worker, one that comes free seldom finds every ready stream taken.
        let usual = (2 * workers).clamp(settings.zero_copy.into(), MAX_DEFAULT_STREAMS);
        let streams = settings.streams.map_or(usual, |count| count.0);
        let plan =
            format!("{workers} workers and {streams} data streams a link, for {cores} cores");
        report.add(Verdict::Note, "tcp", plan);
        Ok(Self {
            devices: interfaces.iter().map(|nic| nic.device()).collect(),
            interfaces,
            own_addresses: found.iter().flat_map(addresses).collect(),
            nics: found.iter().filter(|it| it.is_nic()).map(|it| it.index).collect(),
            polled_bytes: Protocols::longest_polled_receive(env),
            streams,
            pools: Pools::new(workers, settings.spin, settings.zero_copy).into(),
            paths: Paths::default(),
            settings: settings.into(),
        })
    }

    /// Whether its links carry nothing but short notes, as another transport's out-of-band channels.
    fn is_control_only(&self) -> bool {
        self.streams == 0 && self.pools.workers() == 0 && self.settings.eager_limit.0 == 0
    }
}

impl Fabric for Tcp {
    const NAME: &'static str = "tcp";
    const SETTINGS: &'static [Declaration] = Settings::DECLARED;

    type Key = ();
    type Listener = Listener;
    type Dial = Dial;
    type Link = TcpLink;

    fn open(env: &Env, report: &mut Report) -> Result<Self> {
        Self::with_settings(Settings::read(env)?, env, report)
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn tuning(&self) -> Tuning {
        let Settings { eager_limit, chunk, .. } = *self.settings;
        // Unless streams can share a message, cutting it only adds system calls.
        let piece = if self.streams <= 1 { 1 << 20 } else { 256 << 10 };
        let mut tuning = Tuning::new(eager_limit.0, chunk.map_or(piece, |bytes| bytes.0));
        // Short pieces spend CPU time to save latency, so they need cores to spare. One of this size
        // leaves with its header as a single packet, which the kernel limits to 64 KiB.
        if chunk.is_none() && self.streams.min(self.pools.workers()) >= STREAMS_FOR_SHORT_PIECES {
            tuning.short_piece_bytes = Some(48 << 10);
        }
        tuning
    }

    fn listen(&self, device: DeviceId) -> Result<(Listener, Address)> {
        let (listener, mut bound) = Listener::open(&self.interfaces[device], &self.settings)?;
        if let Some(advertised) = self.settings.advertise {
            bound.set_ip(advertised);
        }
        Ok((listener, address::encode(bound)?))
    }

    fn poll_accept(&self, listener: &mut Listener) -> Result<Option<TcpLink>> {
        // A socket that cannot be set up has been reset, and its caller will dial again.
        Ok(listener.poll()?.and_then(|accepted| TcpLink::accepted(accepted, self).ok()))
    }

    fn arm_listener<'a>(&self, listener: &'a mut Listener) -> Readiness<'a> {
        Readiness::Descriptor(listener.descriptor())
    }

    fn dial(&self, device: DeviceId, peer: &Address, _: Qos) -> Result<Dial> {
        Dial::start(self, device, address::decode(peer)?)
    }

    fn poll_dial(&self, dial: &mut Dial) -> Result<Option<TcpLink>> {
        dial.poll(self)?.map(|dialled| TcpLink::dialled(dialled, self)).transpose()
    }

    unsafe fn register(&self, _: DeviceId, _: Memory<'_>) -> Result<()> {
        Ok(())
    }

    /// Its keys hold nothing. A fabric whose fallback it is shares keys only if it does too.
    fn shares_keys_with_parts(&self) -> bool {
        true
    }

    fn universal_key(&self) -> Option<&()> {
        Some(&())
    }

    fn reach(&self, device: DeviceId, peer: &Address) -> Reach {
        match address::decode(peer) {
            Ok(peer) if self.interfaces[device].subnet().contains(peer.ip()) => Reach::Direct,
            // The routing table decides, even across address families.
            Ok(_) => Reach::Routed,
            Err(_) => Reach::Never,
        }
    }

    fn describe(&self, peer: &Address) -> String {
        address::decode(peer).map_or_else(|error| error.to_string(), |peer| peer.to_string())
    }
}
