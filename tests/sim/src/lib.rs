//! A fabric within one process, for tests.
//!
//! Opened like any fabric, it delivers at once and never fails. On a [`Network::seeded`], it
//! behaves like unkind hardware: nothing moves until the test takes a step, puts land piecemeal
//! and out of order with nobody polling, queues are full at random, and links die.

mod key;
mod link;
mod network;

pub use key::Key;
pub use link::SimLink;
pub use network::{Network, Rng};

use std::sync::LazyLock;
use std::time::Duration;
use weft_core::fabric::{Address, Fabric, Reach, Tuning};
use weft_core::wire::Reader;
use weft_core::{Device, DeviceId, Env, Memory, Qos, Report, Result};

/// A cable and a port.
const ADDRESS_LEN: usize = 9;

/// One host on a [`Network`]. Device `n` of every host is on cable `n`.
pub struct Sim {
    name: &'static str,
    network: Network,
    devices: Vec<Device>,
    tuning: Tuning,
    address_len: usize,
    universal_key: Option<Key>,
    round_trip: Option<Duration>,
    copies_puts: bool,
}

impl Sim {
    /// Joins `network` with `devices`.
    pub fn new(network: &Network, devices: Vec<Device>, tuning: Tuning) -> Self {
        Self {
            name: Self::NAME,
            network: network.clone(),
            devices,
            tuning,
            address_len: ADDRESS_LEN,
            universal_key: Some(Key::universal()),
            round_trip: None,
            copies_puts: true,
        }
    }

    /// Makes it another transport to its peers.
    #[must_use]
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    /// Pads its addresses to `address_len`, like a fabric that lists further ways to a listener.
    #[must_use]
    pub fn with_address_len(self, address_len: usize) -> Self {
        Self { address_len, ..self }
    }

    /// Its links then report this round trip, whatever the network does.
    #[must_use]
    pub fn with_round_trip(self, round_trip: Duration) -> Self {
        Self { round_trip: Some(round_trip), ..self }
    }

    /// Whether its links say that they [have copied](weft_core::fabric::Link::has_copied_puts) what
    /// they have sent.
    #[must_use]
    pub fn copying_puts(self, copies_puts: bool) -> Self {
        Self { copies_puts, ..self }
    }

    /// Like an RDMA card, it then takes only memory that is registered with the link's own device.
    #[must_use]
    pub fn with_keys(self) -> Self {
        Self { universal_key: None, ..self }
    }
}

/// A port on a [`Network`], open until dropped.
pub struct Listener {
    network: Network,
    cable: usize,
    port: u64,
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.network.state().close_port(self.port);
    }
}

fn decode(address: &Address) -> Result<(DeviceId, u64)> {
    let mut reader = Reader::new(address.bytes());
    Ok((reader.get::<u8>()?.into(), reader.get()?))
}

impl Fabric for Sim {
    const NAME: &'static str = "sim";

    type Key = Key;
    type Listener = Listener;
    type Dial = (DeviceId, u64);
    type Link = SimLink;

    fn name(&self) -> &'static str {
        self.name
    }

    fn open(_: &Env, _: &mut Report) -> Result<Self> {
        static SHARED: LazyLock<Network> = LazyLock::new(Network::instant);
        Ok(Self::new(&SHARED, ["sim0", "sim1"].map(Device::new).into(), Tuning::new(1024, 1 << 20)))
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn tuning(&self) -> Tuning {
        self.tuning
    }

    fn listen(&self, device: DeviceId) -> Result<(Listener, Address)> {
        let port = self.network.state().open_port();
        let mut bytes = [&[device as u8][..], &port.to_le_bytes()].concat();
        bytes.resize(self.address_len, 0);
        let address = Address::new(&bytes)?;
        Ok((Listener { network: self.network.clone(), cable: device, port }, address))
    }

    fn poll_accept(&self, listener: &mut Listener) -> Result<Option<SimLink>> {
        let wire = self.network.state().accept(listener.cable, listener.port)?;
        Ok(wire.map(|wire| SimLink::new(&self.network, wire, 1, self.round_trip, self.copies_puts)))
    }

    fn dial(&self, _: DeviceId, peer: &Address, _: Qos) -> Result<Self::Dial> {
        decode(peer)
    }

    fn poll_dial(&self, &mut (cable, port): &mut Self::Dial) -> Result<Option<SimLink>> {
        let wire = self.network.state().connect(cable, port)?;
        Ok(wire.map(|wire| SimLink::new(&self.network, wire, 0, self.round_trip, self.copies_puts)))
    }

    unsafe fn register(&self, device: DeviceId, memory: Memory<'_>) -> Result<Key> {
        Ok(Key::new(device, &memory))
    }

    fn shares_keys_with_parts(&self) -> bool {
        self.universal_key.is_none()
    }

    fn universal_key(&self) -> Option<&Key> {
        self.universal_key.as_ref()
    }

    fn reach(&self, device: DeviceId, peer: &Address) -> Reach {
        match decode(peer) {
            Ok((cable, _)) if cable == device => Reach::Direct,
            _ => Reach::Never,
        }
    }

    fn describe(&self, peer: &Address) -> String {
        peer.bytes().iter().take(ADDRESS_LEN).map(|byte| format!("{byte:02x}")).collect()
    }
}
