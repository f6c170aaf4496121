//! Tries TCP from one interface to another host's, with small packets and then a full-sized one.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;
use weft_core::settings::PortRange;
use weft_core::{Context, Env, Result, error};

/// As many as Weft uses.
pub const MAX_INTERFACES: usize = 16;

/// Tells our two ends from whoever else may answer at an address.
pub type Token = [u8; 16];

/// One interface, listening.
#[derive(Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub name: String,
    pub address: IpAddr,
    pub prefix_len: u8,
    /// Where to dial it.
    pub advertised: SocketAddr,
    pub mtu: u32,
    /// Whether Weft's TCP transport would use it.
    pub chosen: bool,
    /// Loopback, dummy and tunnel interfaces hold an address whose packets may use any other.
    pinned: bool,
}

impl Endpoint {
    pub fn shares_subnet_with(&self, other: IpAddr) -> bool {
        IpNet::new(self.address, self.prefix_len).is_ok_and(|subnet| subnet.contains(&other))
    }

    /// A socket on `port` whose packets use this interface alone.
    fn bind(&self, port: u16) -> io::Result<Socket> {
        let address = SocketAddr::new(self.address, port);
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        if self.pinned {
            // Old kernels let only root pin a socket. The routing table then decides.
            let _ = socket.bind_device(self.name.split(':').next().map(str::as_bytes));
        }
        socket.bind(&address.into())?;
        Ok(socket)
    }

    /// Returns how the attempt ended, and the system's error if there was one.
    pub fn probe(
        &self,
        peer: &Endpoint,
        token: Token,
        timeout: Duration,
    ) -> (Reach, Option<String>) {
        let greet = || {
            let mut socket = self.bind(0)?;
            socket.connect_timeout(&peer.advertised.into(), timeout)?;
            socket.set_read_timeout(Some(timeout))?;
            socket.set_tcp_nodelay(true)?;
            socket.write_all(&token)?;
            let mut answer = Token::default();
            socket.read_exact(&mut answer)?;
            match answer == token.map(|byte| !byte) {
                true => Ok(socket),
                false => Err(io::Error::other("something else answered")),
            }
        };
        // One segment exactly: a longer write could cross a virtual link unsegmented.
        let fill = |mut socket: Socket| {
            let mut segment = vec![0; socket.tcp_mss()? as usize - 1];
            segment.push(1);
            socket.write_all(&segment)?;
            socket.read_exact(&mut [0])
        };
        match greet().map(fill) {
            Ok(Ok(())) => (Reach::Works, None),
            Ok(Err(_)) => (Reach::SmallPacketsOnly, None),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                (Reach::Never, Some("no answer".into()))
            }
            Err(cause) => (Reach::Never, Some(cause.to_string())),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    Works,
    SmallPacketsOnly,
    Never,
}

/// Listens, as Weft would, on each running interface with an address that another host could use.
pub fn listen(env: &Env, chosen: &[String]) -> Result<Vec<(Endpoint, Socket)>> {
    let ports = env.read::<Option<PortRange>>("WEFT_TCP_PORTS", "")?;
    let advertise = env.read::<Option<IpAddr>>("WEFT_TCP_ADVERTISE", "")?;
    let wants_v6 =
        env.get("NCCL_SOCKET_FAMILY").is_some_and(|family| family.eq_ignore_ascii_case("AF_INET6"));
    let mut found = if_addrs::get_if_addrs().context(|| "cannot list the interfaces")?;
    found.sort_by_key(|found| (!chosen.contains(&found.name), found.ip().is_ipv6() != wants_v6));
    let mut listening: Vec<(Endpoint, Socket)> = Vec::new();
    for found in found {
        let is_chosen = chosen.contains(&found.name);
        let Ok((flags, mtu)) = flags_and_mtu(&found.name) else { continue };
        if flags & libc::IFF_RUNNING == 0
            || found.is_link_local() && found.ip().is_ipv6()
            || found.is_loopback() && !is_chosen
            || listening.iter().any(|(known, _)| known.name == found.name)
            || listening.len() == MAX_INTERFACES
        {
            continue;
        }
        let mut endpoint = Endpoint {
            address: found.ip(),
            prefix_len: match &found.addr {
                if_addrs::IfAddr::V4(address) => address.prefixlen,
                if_addrs::IfAddr::V6(address) => address.prefixlen,
            },
            advertised: (advertise.filter(|_| is_chosen).unwrap_or(found.ip()), 0).into(),
            mtu,
            chosen: is_chosen,
            pinned: flags & (libc::IFF_NOARP | libc::IFF_LOOPBACK) == 0,
            name: found.name,
        };
        let open = |port| {
            let socket = endpoint.bind(port).ok()?;
            socket.listen(128).and_then(|()| socket.set_nonblocking(true)).ok()?;
            Some((socket.local_addr().ok()?.as_socket()?.port(), socket))
        };
        match ports.map_or(0..=0, |ports| ports.first..=ports.last).find_map(open) {
            Some((port, socket)) => {
                endpoint.advertised.set_port(port);
                listening.push((endpoint, socket));
            }
            None if is_chosen => {
                return Err(error!(
                    System,
                    "no port is free on {}; widen WEFT_TCP_PORTS", endpoint.name
                ));
            }
            None => {}
        }
    }
    Ok(listening)
}

fn flags_and_mtu(name: &str) -> io::Result<(libc::c_int, u32)> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let ask = |question| {
        let mut request = libc::ifreq {
            ifr_name: [0; _],
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_mtu: 0 },
        };
        let name = name.bytes().take(libc::IFNAMSIZ - 1);
        request.ifr_name.iter_mut().zip(name).for_each(|(to, from)| *to = from as libc::c_char);
        // SAFETY: both questions take a whole `ifreq`.
        match unsafe { libc::ioctl(socket.as_raw_fd(), question as _, &raw mut request) } {
            0 => Ok(request.ifr_ifru),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: each question fills the member that is read.
    unsafe {
        Ok((ask(libc::SIOCGIFFLAGS)?.ifru_flags.into(), ask(libc::SIOCGIFMTU)?.ifru_mtu as u32))
    }
}

/// Answers probes until `stop` is set.
pub fn serve(listeners: &[Socket], token: Token, timeout: Duration, stop: &AtomicBool) {
    let answer = move |mut socket: Socket| {
        let mut greeting = Token::default();
        socket.set_read_timeout(Some(2 * timeout))?;
        socket.read_exact(&mut greeting)?;
        if greeting == token {
            socket.write_all(&token.map(|byte| !byte))?;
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
