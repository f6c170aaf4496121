//! The TCP transport on real sockets, between network namespaces. Each test has its own process.

mod compression;
mod encryption;
mod failover;
mod flag_order;
mod footprint;
mod load;
mod long_paths;
mod medium;
mod messages;
mod paths;
mod relay;
mod sharing;
mod siblings;
mod strangers;
mod workers;

use std::collections::BTreeSet;
use weft_conformance::Pages;
use weft_core::transport::{Buffer, Transport};
use weft_core::{Env, Report, Result};
use weft_engine::Engine;
use weft_tcp::Tcp;
use weft_testing::hosts::Host;
use weft_testing::traffic::{Place, Traffic};

/// One size for each way that a message travels: empty, eager, inline, and through workers.
const MIXED: &[usize] = &[0, 8, 1 << 20, 16 << 10, 40_001, 300_007, 1, 2 << 20];

/// A small machine would use no workers by itself, so most tests ask for them.
const WORKERS: &[(&str, &str)] = &[("WEFT_TCP_WORKERS", "2")];
const NO_WORKERS: &[(&str, &str)] = &[("WEFT_TCP_WORKERS", "0")];
/// The fewest workers and streams with which TCP cuts short messages into pieces.
const SHORT_PIECES: &[(&str, &str)] = &[("WEFT_TCP_WORKERS", "4"), ("WEFT_TCP_STREAMS", "4")];

/// Weft on one host.
struct Node {
    engine: Engine<Tcp>,
    host: Host,
    report: Report,
}

impl Node {
    fn try_open(host: &Host, settings: &[(&str, &str)]) -> Result<Self> {
        let env = settings.iter().fold(Env::default(), |env, (name, value)| env.with(name, value));
        let (host, mut report) = (host.enter().clone(), Report::default());
        Ok(Self { engine: Engine::open(&env, &mut report)?, host, report })
    }

    fn open(host: &Host, settings: &[(&str, &str)]) -> Self {
        Self::try_open(host, settings).unwrap()
    }

    /// Two hosts joined by `rails` rails.
    fn pair(rails: usize, settings: &[(&str, &str)]) -> [Self; 2] {
        Host::pair(rails).map(|host| Self::open(&host, settings))
    }

    fn on(&self, device: usize) -> Place<'_> {
        Place(&self.host, &self.engine, device)
    }

    fn traffic_to(&self, other: &Self, sizes: &[usize]) -> Traffic {
        Traffic::new(self.on(0), other.on(0), sizes).unwrap()
    }

    fn device_names(&self) -> Vec<String> {
        self.engine.devices().into_iter().map(|device| device.name).collect()
    }

    /// The ports that this host listens on.
    fn ports(&self) -> Vec<u16> {
        let listing = self.host.sh("ss -Hltn");
        let port = |row: &str| row.split_whitespace().nth(3)?.rsplit(':').next()?.parse().ok();
        // A device listens on each of its addresses, with one port.
        let ports: BTreeSet<_> = listing.lines().filter_map(port).collect();
        ports.into_iter().collect()
    }
}

/// The first `len` bytes of `pages`, unregistered and with tag 0.
fn lend_pages(pages: &Pages, len: usize) -> Buffer {
    Buffer { address: pages.at(0, len), len, ..Buffer::EMPTY }
}
