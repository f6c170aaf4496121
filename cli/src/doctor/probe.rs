//! Tries TCP from one interface to another host's, with small packets and then a full-sized one.

use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;
use weft_core::settings::PortRange;
use weft_core::{Env, Result, error};
use weft_encryption::{HANDSHAKE_BYTES, Initiator, Key, respond};
use weft_tcp::diagnosis::{Candidate, Diagnosis, Subnet, Trial};

/// As many as Weft uses.
pub const MAX_INTERFACES: usize = 16;

/// Tells our two ends from whoever else may answer at an address. It is agreed over the control
/// channel and is the key of each probe's handshake, so it is as secret as that channel is.
pub type Token = [u8; 32];

const PROLOGUE: &[u8] = b"weft doctor";

/// One interface, listening.
#[derive(Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub name: String,
    pub address: IpAddr,
    /// Each of its IPv4 and routable IPv6 addresses, with the mask.
    subnets: Vec<(IpAddr, IpAddr)>,
    /// Where to dial it first.
    pub advertised: SocketAddr,
    /// Every address that takes calls on that port.
    offered: Vec<IpAddr>,
    pub mtu: u32,
    /// Whether Weft's TCP transport would use it.
    pub chosen: bool,
}

impl Endpoint {
    pub fn shares_subnet_with(&self, other: IpAddr) -> bool {
        self.subnets.iter().any(|&(address, mask)| Subnet { address, mask }.contains(other))
    }

    pub fn is_link_local(&self) -> bool {
        match self.address {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }

    /// Tries the ways that Weft would through this interface, until one connects. Returns how that
    /// ended, and the system's error for the best way if none did.
    pub fn probe(
        &self,
        host: &Diagnosis,
        peer: &Endpoint,
        token: Token,
        timeout: Duration,
    ) -> (Reach, Option<String>) {
        let trials = host.trials(&self.name, &peer.offered, peer.advertised.port());
        let greet = |trial: &Trial| {
            let mut socket = trial.connect(timeout / trials.len() as u32)?;
            socket.set_read_timeout(Some(timeout))?;
            socket.set_tcp_nodelay(true)?;
            let (initiator, first) =
                Initiator::start(&Key::from_bytes(token), PROLOGUE).map_err(io::Error::other)?;
            socket.write_all(&first)?;
            let mut answer = [0; HANDSHAKE_BYTES];
            socket.read_exact(&mut answer)?;
            initiator.finish(&answer).map_err(|_| io::Error::other("something else answered"))?;
            io::Result::Ok(socket)
        };
        // One segment exactly: a longer write could cross a virtual link unsegmented.
        let fill = |mut socket: Socket| {
            let mut segment = vec![0; socket.tcp_mss()? as usize - 1];
            segment.push(1);
            socket.write_all(&segment)?;
            socket.read_exact(&mut [0])
        };
        let mut error = None;
        for trial in &trials {
            let cause = match greet(trial).map(fill) {
                Ok(Ok(())) => return (Reach::Works, None),
                Ok(Err(_)) => return (Reach::SmallPacketsOnly, None),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => "no answer".into(),
                Err(cause) => cause.to_string(),
            };
            error.get_or_insert(cause);
        }
        (Reach::Never, error.or_else(|| Some(format!("no route through {}", self.name))))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    Works,
    SmallPacketsOnly,
    Never,
}

/// Listens, as Weft would, on each running interface with an address that another host could use.
pub fn listen(
    env: &Env,
    host: &Diagnosis,
    chosen: &[String],
) -> Result<(Vec<Endpoint>, Vec<Socket>)> {
    let ports = env.read::<Option<PortRange>>("WEFT_TCP_PORTS", "")?;
    let ports = ports.map_or(0..=0, |ports| ports.first..=ports.last);
    let advertise = env.read::<Option<IpAddr>>("WEFT_TCP_ADVERTISE", "")?;
    let (mut endpoints, mut listeners) = (Vec::new(), Vec::new());
    for Candidate { name, subnets, listens } in host.candidates().into_iter().take(MAX_INTERFACES) {
        let is_chosen = chosen.contains(&name);
        let Ok(mtu) = mtu(&name) else { continue };
        let Some(first) = ports.clone().find_map(|port| open(&listens[0], port).ok()) else {
            if is_chosen {
                return Err(error!(System, "no port is free on {name}; widen WEFT_TCP_PORTS"));
            }
            continue;
        };
        let (address, port) = (first.0.ip(), first.0.port());
        let others = listens[1..].iter().filter_map(|other| open(other, port).ok());
        let (bound, sockets): (Vec<_>, Vec<_>) = [first].into_iter().chain(others).unzip();
        listeners.extend(sockets);
        let offered = match advertise.filter(|_| is_chosen) {
            Some(advertised) => vec![advertised],
            None => bound.iter().map(SocketAddr::ip).collect(),
        };
        let is_on_every_link = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let subnets = subnets.iter().filter(|subnet| !is_on_every_link(subnet.address));
        endpoints.push(Endpoint {
            name,
            address,
            subnets: subnets.map(|subnet| (subnet.address, subnet.mask)).collect(),
            advertised: (offered[0], port).into(),
            offered,
            mtu,
            chosen: is_chosen,
        });
    }
    Ok((endpoints, listeners))
}

/// A listener on `port` of an address, which takes calls through the given interface alone.
fn open(
    (address, interface): &(SockAddr, Option<String>),
    port: u16,
) -> io::Result<(SocketAddr, Socket)> {
    let mut address = address.as_socket().expect("it is an IP address");
    address.set_port(port);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if let Some(interface) = interface {
        // Old kernels let only root pin a socket. The routing table then decides.
        let _ = socket.bind_device(Some(interface.as_bytes()));
    }
    // As in the transport, so an IPv6 address that is still being checked will do.
    socket.set_freebind_v4(true)?;
    socket.bind(&address.into())?;
    socket.listen(128)?;
    Ok((socket.local_addr()?.as_socket().expect("it is an IP socket"), socket))
}

fn mtu(name: &str) -> io::Result<u32> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let mut request =
        libc::ifreq { ifr_name: [0; _], ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_mtu: 0 } };
    let name = name.bytes().take(libc::IFNAMSIZ - 1);
    request.ifr_name.iter_mut().zip(name).for_each(|(to, from)| *to = from as libc::c_char);
    // SAFETY: the call takes a whole `ifreq`, and fills the member that is read.
    unsafe {
        match libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) {
            0 => Ok(request.ifr_ifru.ifru_mtu as u32),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Answers probes until `stop` is set.
pub fn serve(listeners: &[Socket], token: Token, timeout: Duration, stop: &AtomicBool) {
    let answer = move |mut socket: Socket| {
        let mut greeting = [0; HANDSHAKE_BYTES];
        socket.set_read_timeout(Some(2 * timeout))?;
        socket.read_exact(&mut greeting)?;
        if let Ok((_, answer)) = respond(&Key::from_bytes(token), PROLOGUE, &greeting) {
            socket.write_all(&answer)?;
            let mut segment = io::BufReader::new((&socket).take(1 << 16));
            io::BufRead::skip_until(&mut segment, 1)?;
            socket.write_all(&[1])?;
        }
        io::Result::Ok(())
    };
    // Every pair once, with room for a few strangers.
    let mut budget = 4 * MAX_INTERFACES * MAX_INTERFACES;
    while !stop.load(Relaxed) {
        for listener in listeners {
            while budget > 0
                && let Ok((socket, _)) = listener.accept()
            {
                budget -= 1;
                thread::spawn(move || answer(socket));
            }
        }
        thread::sleep(Duration::from_millis(5));
    }
}
