//! Opens the sockets of one link.

use crate::Tcp;
use crate::lending::{Location, Proof, Revocation};
use crate::link::Sockets;
use crate::preamble::Preamble;
use crate::probe::Probe;
use crate::socket::{self, Connected};
use socket2::Domain;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use weft_core::{DeviceId, Result, lock, random_bytes};

/// Pinning fails silently where replies come back through another interface. After this long with
/// no answer on a path that never worked pinned, the routing table gets a try.
const PINNED_TRIAL: Duration = Duration::from_millis(1200);

/// A dead path is dialled far more often than this, so one that is not has been given up.
const FORGET_AFTER: Duration = Duration::from_secs(300);

/// What is known about the way from one device to one listener.
struct Path {
    /// The probe of its unpinned links, and that of its pinned ones.
    probes: [Weak<Probe>; 2],
    worked_pinned: bool,
    /// When it was last dialled, or last seen with a link.
    used: Instant,
}

type Key = (DeviceId, SocketAddr);

#[derive(Default)]
pub struct Paths(Mutex<HashMap<Key, Path>>);

/// The entry of a path that is being dialled. Unused ones go before the table would grow.
fn visit(paths: &mut HashMap<Key, Path>, key: Key, now: Instant) -> &mut Path {
    if paths.len() == paths.capacity() {
        paths.retain(|_, path| {
            if path.probes.iter().any(|probe| probe.strong_count() > 0) {
                path.used = now;
            }
            now < path.used + FORGET_AFTER
        });
    }
    let new = || Path { probes: Default::default(), worked_pinned: false, used: now };
    let path = paths.entry(key).or_insert_with(new);
    path.used = now;
    path
}

/// A link whose sockets are connecting.
pub struct Dial {
    device: DeviceId,
    peer: SocketAddr,
    pinned: bool,
    since: Instant,
    link: u128,
    probe: Arc<Probe>,
    sockets: Vec<Connected>,
    /// How many of them have connected and sent their preamble.
    ready: usize,
    proof: Proof,
    /// What the peer needs to find a shared page.
    page: Option<(File, Location)>,
}

impl Dial {
    pub fn start(tcp: &Tcp, device: DeviceId, peer: SocketAddr) -> Result<Self> {
        // Traffic to this host's own addresses never reaches an interface.
        let direct = tcp.interfaces[device].subnet().contains(peer.ip())
            && !tcp.own_addresses.contains(&peer.ip());
        let fell_back = lock(&tcp.paths.0)
            .get(&(device, peer))
            .is_some_and(|path| path.probes[0].strong_count() > 0);
        Self::attempt(tcp, device, peer, direct && !fell_back)
    }

    fn attempt(tcp: &Tcp, device: DeviceId, peer: SocketAddr, pinned: bool) -> Result<Self> {
        let open = || connect(tcp, device, peer, pinned);
        let mut paths = lock(&tcp.paths.0);
        let path = visit(&mut paths, (device, peer), Instant::now());
        let shared = &mut path.probes[usize::from(pinned)];
        let probe = match shared.upgrade().filter(|probe| probe.is_reusable()) {
            Some(probe) => probe,
            None => Arc::new(Probe::new(
                u64::from_le_bytes(random_bytes()?),
                open()?,
                false,
                tcp.settings.patience,
            )),
        };
        *shared = Arc::downgrade(&probe);
        drop(paths);
        let sockets: Vec<_> = (0..=tcp.streams).map(|_| open()).collect::<io::Result<_>>()?;
        let link = u128::from_le_bytes(random_bytes()?);
        let (proof, page) = match sockets.get(1).filter(|_| tcp.settings.zero_copy) {
            None => (Proof::None, None),
            Some(stream) if tcp.leaves_through_a_nic(stream, peer.ip()) => (Proof::Nic, None),
            Some(_) => match Revocation::create(link) {
                Ok((page, file, location)) => (Proof::SharedPage(page), Some((file, location))),
                Err(_) => (Proof::None, None),
            },
        };
        let since = Instant::now();
        Ok(Self { device, peer, pinned, since, link, probe, sockets, ready: 0, proof, page })
    }

    pub fn poll(&mut self, tcp: &Tcp) -> Result<Option<Sockets>> {
        let key = (self.device, self.peer);
        if !self.probe.poll_connect()? {
            let worked = || lock(&tcp.paths.0).get(&key).is_some_and(|path| path.worked_pinned);
            if self.pinned && self.since.elapsed() > PINNED_TRIAL && !worked() {
                *self = Self::attempt(tcp, self.device, self.peer, false)?;
            }
            return Ok(None);
        }
        while let Some(socket) = self.sockets.get(self.ready) {
            let (position, sockets) = (self.ready as u8, self.sockets.len() as u8);
            let (probe, link) = (self.probe.id, self.link);
            let page = self.page.as_ref().map(|&(_, location)| location);
            if !(Preamble::Member { probe, link, position, sockets, page }).send(socket)? {
                return Ok(None);
            }
            self.ready += 1;
        }
        visit(&mut lock(&tcp.paths.0), key, Instant::now()).worked_pinned |= self.pinned;
        let mut streams = std::mem::take(&mut self.sockets);
        Ok(Some(Sockets {
            control: streams.remove(0),
            streams,
            probe: Arc::clone(&self.probe),
            proof: std::mem::replace(&mut self.proof, Proof::None),
            page_file: self.page.take().map(|(file, _)| file),
        }))
    }
}

/// A pinned socket leaves through its own interface even where several share a subnet, and fails
/// when that interface does instead of wandering off along the default route.
fn connect(tcp: &Tcp, device: DeviceId, peer: SocketAddr, pinned: bool) -> io::Result<Connected> {
    let interface = &tcp.interfaces[device];
    let socket = socket::open(Domain::for_address(peer))?;
    tcp.settings.prepare(&socket)?;
    if pinned {
        match socket.bind_device(Some(interface.kernel_name().as_bytes())) {
            // Before Linux 5.7 this takes a privilege. The source address still guides policy routes.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            other => other?,
        }
        // Choosing the port at connect time lets one port serve many peers.
        let on: libc::c_int = 1;
        // SAFETY: the pointer and length describe `on`.
        unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_IP,
                libc::IP_BIND_ADDRESS_NO_PORT,
                (&raw const on).cast(),
                4,
            );
        }
        socket.bind(&interface.scoped(interface.subnet().address, 0))?;
    }
    match socket.connect(&interface.scoped(peer.ip(), peer.port())) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_that_were_given_up_are_forgotten() {
        let (mut paths, start) = (HashMap::new(), Instant::now());
        let to = |port| (0, SocketAddr::from(([127, 0, 0, 1], port)));
        visit(&mut paths, to(0), start).worked_pinned = true;
        for port in 1..10_000 {
            let now = start + FORGET_AFTER / 10 * port.into();
            visit(&mut paths, to(port), now);
            assert!(visit(&mut paths, to(0), now).worked_pinned && paths.len() < 100);
        }
    }
}
