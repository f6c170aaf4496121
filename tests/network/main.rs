//! The TCP transport on real sockets, between network namespaces. Each test has its own process.

mod failover;
mod flag_order;
mod footprint;
mod leaving;
mod load;
mod messages;
mod paths;
mod relay;
mod strangers;

use weft_core::transport::Transport;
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
        listing.lines().filter_map(port).collect()
    }
}

/// Pages that any thread or the kernel faults on once they are protected.
struct Pages {
    address: *mut u8,
    len: usize,
}

impl Pages {
    /// `len` zero bytes, followed by a page that cannot be touched.
    fn guarded(len: usize) -> Self {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new, and is never unmapped.
        unsafe {
            let address =
                libc::mmap(std::ptr::null_mut(), len + 4096, libc::PROT_NONE, flags, -1, 0);
            assert_eq!(libc::mprotect(address, len, access), 0);
            Self { address: address.cast(), len }
        }
    }

    fn bytes(&self) -> &'static mut [u8] {
        // SAFETY: the pages stay mapped, and each test reads them only while nothing writes.
        unsafe { std::slice::from_raw_parts_mut(self.address, self.len) }
    }
}
