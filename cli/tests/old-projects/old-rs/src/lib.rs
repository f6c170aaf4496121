//! The old-rs plugin for NCCL. This file finds devices and opens links; `link.rs` moves the bytes.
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
use weft_kit::{Result, Verdict, error, info, settings};

weft_kit::export_plugin!("old-rs", Network);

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
    fn socket(&self, device: DeviceId) -> io::Result<Socket> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
        socket.bind(&SocketAddrV4::new(self.addresses[device].ip, 0).into())?;
        Ok(socket)
    }
}

fn decode(peer: &Address) -> Result<SocketAddrV4> {
    let &[a, b, c, d, high, low] = peer.bytes() else {
        return Err(error!(Remote, "the peer's address is not one of ours"));
    };
    Ok(SocketAddrV4::new([a, b, c, d].into(), u16::from_be_bytes([high, low])))
}

impl Fabric for Network {
    const NAME: &'static str = "old-rs";
    const SETTINGS: &'static [Declaration] = Settings::DECLARED;
    type Key = ();
    type Listener = Socket;
    type Dial = Option<Socket>;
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
            device.guid = network.devices.len() as u64;
            network.devices.push(device);
            network.addresses.push(address);
        }
        if network.devices.is_empty() {
            return Err(error!(System, "no IPv4 interface is up; check NCCL_SOCKET_IFNAME"));
        }
        Ok(network)
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn listen(&self, device: DeviceId) -> Result<(Socket, Address)> {
        let socket = self.socket(device).context(|| "cannot listen")?;
        socket.listen(libc::SOMAXCONN)?;
        let port = socket.local_addr()?.as_socket().map_or(0, |bound| bound.port());
        let address = [&self.addresses[device].ip.octets()[..], &port.to_be_bytes()].concat();
        Ok((socket, Address::new(&address)?))
    }

    fn poll_accept(&self, listener: &mut Socket) -> Result<Option<Connection>> {
        match listener.accept() {
            Ok((socket, _)) => Connection::new(socket).map(Some),
            Err(cause) if matches!(cause.kind(), WouldBlock | ConnectionAborted) => Ok(None),
            Err(cause) => Err(cause).context(|| "cannot accept"),
        }
    }

    fn dial(&self, device: DeviceId, peer: &Address, _: Qos) -> Result<Option<Socket>> {
        let socket = self.socket(device)?;
        match socket.connect(&decode(peer)?.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(cause.into()),
            _ => Ok(Some(socket)),
        }
    }

    fn poll_dial(&self, dial: &mut Option<Socket>) -> Result<Option<Connection>> {
        if let Some(cause) = dial.as_ref().map_or(Ok(None), Socket::take_error)? {
            return Err(cause.into());
        }
        dial.take_if(|socket| socket.peer_addr().is_ok()).map(Connection::new).transpose()
    }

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

    fn reach(&self, device: DeviceId, peer: &Address) -> Reach {
        let Ifv4Addr { ip, netmask, .. } = self.addresses[device];
        let same_subnet = decode(peer).is_ok_and(|peer| peer.ip() & netmask == ip & netmask);
        if same_subnet { Reach::Direct } else { Reach::Routed }
    }

    fn describe(&self, peer: &Address) -> String {
        decode(peer).map_or_else(|error| error.to_string(), |peer| peer.to_string())
    }
}
