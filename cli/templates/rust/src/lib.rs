//! The acme plugin for NCCL. This file finds devices and opens links; `link.rs` moves the bytes.
//!
//! So that it works before it has any hardware, a device is a network interface and a link is a
//! TCP connection. Replace both with your fabric's.

mod link;

use if_addrs::{IfAddr, Ifv4Addr};
use link::Connection;
use socket2::{Domain, Socket, Type};
use std::fs::File;
use std::io::{self, ErrorKind::ConnectionAborted, ErrorKind::WouldBlock};
use std::net::SocketAddrV4;
use weft_kit::settings::{Declaration, NameFilter};
use weft_kit::{Address, Context, Device, DeviceId, Env, Fabric, Memory, Qos, Reach, Report};
use weft_kit::{CloseOnFork, Result, Verdict, error, info, settings};

// ANCHOR: export
weft_kit::export_plugin!("acme", Network);
// ANCHOR_END: export

settings! {
    struct Settings {
        /// The interfaces to use.
        interfaces: Option<NameFilter> = ("NCCL_SOCKET_IFNAME", "auto"),
    }
}

struct Network {
    devices: Vec<Device>,
    addresses: Vec<Ifv4Addr>,
}

impl Network {
    /// A forked child that kept the socket would hide this process's death from its peers.
    fn socket(&self, device: DeviceId) -> io::Result<CloseOnFork<Socket>> {
        let open = || Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None);
        let socket = CloseOnFork::open(open)?;
        socket.bind(&SocketAddrV4::new(self.addresses[device].ip, 0).into()).map(|()| socket)
    }
}

fn decode(peer: &Address) -> Result<SocketAddrV4> {
    let &[a, b, c, d, high, low] = peer.bytes() else {
        return Err(error!(Remote, "the peer's address is not one of ours"));
    };
    Ok(SocketAddrV4::new([a, b, c, d].into(), u16::from_be_bytes([high, low])))
}

// ANCHOR: open
impl Fabric for Network {
    const NAME: &'static str = "acme";
    const SETTINGS: &'static [Declaration] = Settings::DECLARED;
    type Key = ();
    type Listener = CloseOnFork<Socket>;
    type Dial = Option<CloseOnFork<Socket>>;
    type Link = Connection;

    fn open(env: &Env, report: &mut Report) -> Result<Self> {
        let filter = Settings::read(env)?.interfaces;
        let mut found = if_addrs::get_if_addrs().context(|| "cannot list the interfaces")?;
        found.retain(|one| filter.as_ref().is_none_or(|filter| filter.allows(&one.name, None)));
        found.retain(|one| one.ip().is_ipv4() && (one.is_oper_up() || one.is_loopback()));
        let only_loopback = found.iter().all(|one| one.is_loopback());
        let mut network = Self { devices: Vec::new(), addresses: Vec::new() };
        for one in found.into_iter().filter(|one| only_loopback || !one.is_loopback()) {
            let is_new = network.devices.iter().all(|known| known.name != one.name);
            let (true, IfAddr::V4(address)) = (is_new, one.addr) else { continue };
            report.add(Verdict::Chosen, &one.name, address.ip.to_string());
            let mut device = Device::new(&one.name);
            device.pci_path = weft_kit::pci_function(format!("/sys/class/net/{}/device", one.name));
            device.guid = weft_kit::guid_on_this_host(&one.name);
            network.devices.push(device);
            network.addresses.push(address);
        }
        if network.devices.is_empty() {
            return Err(error!(System, "no IPv4 interface is up; check NCCL_SOCKET_IFNAME"));
        }
        Ok(network)
    }
    // ANCHOR_END: open

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn listen(&self, device: DeviceId) -> Result<(Self::Listener, Address)> {
        let socket = self.socket(device).context(|| "cannot listen")?;
        socket.listen(libc::SOMAXCONN)?;
        let port = socket.local_addr()?.as_socket().map_or(0, |bound| bound.port());
        let address = [&self.addresses[device].ip.octets()[..], &port.to_be_bytes()].concat();
        Ok((socket, Address::new(&address)?))
    }

    fn poll_accept(&self, listener: &mut Self::Listener) -> Result<Option<Connection>> {
        match CloseOnFork::open(|| Ok(listener.accept()?.0)) {
            Ok(socket) => Connection::new(socket).map(Some),
            Err(cause) if matches!(cause.kind(), WouldBlock | ConnectionAborted) => Ok(None),
            Err(cause) => Err(cause).context(|| "cannot accept"),
        }
    }

    fn dial(&self, device: DeviceId, peer: &Address, _: Qos) -> Result<Self::Dial> {
        let socket = self.socket(device)?;
        match socket.connect(&decode(peer)?.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(cause.into()),
            _ => Ok(Some(socket)),
        }
    }

    fn poll_dial(&self, dial: &mut Self::Dial) -> Result<Option<Connection>> {
        if let Some(cause) = dial.as_deref().map_or(Ok(None), Socket::take_error)? {
            // The kit takes a refusal for the peer's exit, which a firewall's ICMP is not.
            let icmp = dial.iter().any(|s| s.recv_with_flags(&mut [], libc::MSG_ERRQUEUE).is_ok());
            return Err(if icmp { error!(Remote, "ICMP says: {cause}") } else { cause.into() });
        }
        dial.take_if(|socket| socket.peer_addr().is_ok()).map(Connection::new).transpose()
    }

    // ANCHOR: register
    /// A NIC pins the memory here, and returns its keys. Sockets need nothing.
    unsafe fn register(&self, device: DeviceId, memory: Memory<'_>) -> Result<()> {
        if let Some(dmabuf) = memory.dmabuf {
            let size = File::from(dmabuf.fd.try_clone_to_owned()?).metadata()?.len();
            let (name, len, offset) = (&self.devices[device].name, memory.len, dmabuf.offset);
            if offset > size || len as u64 > size - offset {
                return Err(error!(Argument, "the memory passes the end of its dma-buf"));
            }
            info!("{name}: registered {len} bytes at {offset} in a dma-buf of {size}");
        }
        Ok(())
    }
    // ANCHOR_END: register

    fn reach(&self, device: DeviceId, peer: &Address) -> Reach {
        let Ifv4Addr { ip, netmask, .. } = self.addresses[device];
        let same_subnet = decode(peer).is_ok_and(|peer| peer.ip() & netmask == ip & netmask);
        if same_subnet { Reach::Direct } else { Reach::Routed }
    }

    fn describe(&self, peer: &Address) -> String {
        decode(peer).map_or_else(|error| error.to_string(), |peer| peer.to_string())
    }
}
