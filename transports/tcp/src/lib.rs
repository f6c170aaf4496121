//! Weft over TCP.
//!
//! A link is one *control* socket, which the calling thread drives. While long puts flow it also
//! has a few *data streams*, which a pool of workers shared by all links drives, if cores allow.
//! Notes and short puts take the control socket; each long put takes whichever stream is free.
//!
//! On each socket an encoder cuts puts into frames, sums them and may compress them. Below the
//! frames, the socket's wire encrypts its bytes if there is a key.

mod acknowledger;
mod address;
mod addressing;
mod bottleneck;
mod cables;
mod checksum;
mod connector;
mod cores;
#[doc(hidden)]
pub mod diagnosis;
mod dial;
mod encoder;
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
mod load;
mod misrouting;
mod neighbour;
mod outbox;
mod path_watch;
mod pool;
mod preamble;
mod put;
mod revocation_flags;
mod route;
mod selection;
mod settings;
mod socket;
mod splice;
mod stall;
mod streaming_copy;
mod streams;
mod sync;
#[cfg(test)]
mod tests;
mod ways;
mod wire;

#[doc(hidden)]
pub use interfaces::{Subnet, subnets};

use address::Offer;
use addressing::Addressing;
use cores::Cores;
use dial::{Dial, Paths};
use inline::Inlining;
use link::TcpLink;
use listener::Listener;
use pool::Pools;
use selection::Purpose;
use settings::Settings;
use std::sync::Arc;
use weft_core::fabric::{Address, Fabric, Reach, Readiness, Tuning};
use weft_core::settings::{Bytes, Count, Declaration, Protocols};
use weft_core::{Device, DeviceId, Env, Memory, Qos, Report, Result, Verdict};
use weft_encryption::Key;

/// Beyond this many streams, a link gains nothing and only uses more descriptors.
const MAX_DEFAULT_STREAMS: usize = 8;
/// With this many streams, and workers with a core each, short messages are cut into pieces too.
const STREAMS_FOR_SHORT_PIECES: usize = 4;

/// The TCP fabric.
pub struct Tcp {
    settings: Arc<Settings>,
    key: Option<Key>,
    devices: Vec<Device>,
    addressing: Addressing,
    /// The index of every interface that is a NIC.
    nics: Arc<[u32]>,
    /// See [`Protocols::longest_polled_receive`].
    polled_bytes: usize,
    streams: usize,
    cuts_short_pieces: bool,
    pools: Arc<Pools>,
    inlining: Arc<Inlining>,
    paths: Paths,
}

impl Tcp {
    /// Opens it for links that carry only short notes: no workers, data streams or eager messages.
    pub fn open_control_only(env: &Env, report: &mut Report) -> Result<Self> {
        let settings = Settings {
            workers: Some(Count(0)),
            streams: Some(Count(0)),
            eager_limit: Some(Bytes(0)),
            ..Settings::read(env)?
        };
        Self::with_settings(settings, env, Purpose::SideChannel, report)
    }

    fn with_settings(
        settings: Settings,
        env: &Env,
        purpose: Purpose,
        report: &mut Report,
    ) -> Result<Self> {
        settings.try_out()?;
        let key = Key::from_env(env)?;
        let addressing = Addressing::discover(&settings, env, purpose, report)?;
        let cores = Cores::of_this_rank(env);
        let workers = settings.workers.map_or(cores.workers(), |count| count.0);
        // Only a data stream can be lent pages, because taking them back resets it.
        // With two for each worker, one that comes free seldom finds every ready stream taken.
        let usual = (2 * workers).clamp(settings.zero_copy.into(), MAX_DEFAULT_STREAMS);
        let streams = settings.streams.map_or(usual, |count| count.0);
        // Short pieces spend CPU time to save latency, so they need cores to spare. A user who chose
        // the number of workers is taken to have them.
        let spare_cores = settings.workers.map_or(cores.spare(), |count| count.0);
        let share = cores.share;
        let plan =
            format!("{workers} workers and {streams} data streams a link, for {share} cores");
        report.add(Verdict::Note, "tcp", plan);
        let pools = Pools::new(workers, settings.spin, settings.zero_copy);
        let inline_limit = match streams {
            0 => Some(usize::MAX),
            _ => settings.inline_limit.map(|bytes| bytes.0),
        };
        let spin = pools.uses_workers(streams).then_some(settings.spin);
        Ok(Self {
            devices: addressing.devices().iter().map(|nic| nic.device()).collect(),
            nics: addressing.found.iter().filter(|it| it.is_nic()).map(|it| it.index).collect(),
            key,
            addressing,
            polled_bytes: Protocols::longest_polled_receive(env),
            streams,
            cuts_short_pieces: streams.min(spare_cores) >= STREAMS_FOR_SHORT_PIECES,
            pools: pools.into(),
            inlining: Inlining::new(inline_limit, spin).into(),
            paths: Paths::default(),
            settings: settings.into(),
        })
    }

    /// Whether its links carry nothing but short notes, as another transport's out-of-band channels.
    fn is_control_only(&self) -> bool {
        self.streams == 0 && self.pools.workers() == 0 && self.settings.longest_eager() == 0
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
        Self::with_settings(Settings::read(env)?, env, Purpose::Transport, report)
    }

    fn open_as_fallback(env: &Env, report: &mut Report) -> Result<Self> {
        Self::with_settings(Settings::read(env)?, env, Purpose::Fallback, report)
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn tuning(&self) -> Tuning {
        let Settings { eager_limit, chunk, .. } = *self.settings;
        // Unless streams can share a message, cutting it only adds system calls.
        let piece = if self.streams <= 1 { 1 << 20 } else { 256 << 10 };
        let piece = chunk.map_or(piece, |bytes| bytes.0);
        let mut tuning = Tuning::new(self.settings.longest_eager(), piece);
        tuning.short_eager_limit = eager_limit.is_none().then_some(16 << 10);
        if chunk.is_none() && self.cuts_short_pieces {
            // One of this size leaves with its header as a single packet, which the kernel limits
            // to 64 KiB.
            tuning.short_piece_bytes = Some(48 << 10);
        }
        tuning
    }

    fn listen(&self, device: DeviceId) -> Result<(Listener, Address)> {
        let mut bindings = self.addressing.bindings(device);
        if self.settings.advertise.is_some() {
            bindings.truncate(1);
        }
        let (listener, port) =
            Listener::open(&self.addressing, &mut bindings, &self.settings, self.key.clone())?;
        let mut offer = addressing::offer_of(&bindings, port);
        if let Some(advertised) = self.settings.advertise {
            offer.addresses = vec![advertised];
        }
        Ok((listener, offer.encode()?))
    }

    fn poll_accept(&self, listener: &mut Listener) -> Result<Option<TcpLink>> {
        let Some(accepted) = listener.poll()? else { return Ok(None) };
        self.addressing.check_accepted(&accepted.control);
        // A socket that cannot be set up has been reset, and its caller will dial again.
        Ok(TcpLink::accepted(accepted, self).ok())
    }

    fn arm_listener<'a>(&self, listener: &'a mut Listener) -> Readiness<'a> {
        Readiness::Descriptor(listener.descriptor())
    }

    fn dial(&self, device: DeviceId, peer: &Address, _: Qos) -> Result<Dial> {
        Dial::start(self, device, &Offer::decode(peer)?)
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
        let interface = &self.addressing.devices()[device];
        Offer::decode(peer).map_or(Reach::Never, |offer| self.addressing.reach(interface, &offer))
    }

    fn describe(&self, peer: &Address) -> String {
        Offer::decode(peer).map_or_else(|error| error.to_string(), |it| it.first().to_string())
    }
}
