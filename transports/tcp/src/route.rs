//! Asks the kernel which interface a connection's packets leave through.

use socket2::{Domain, Protocol, Socket, Type};
use std::io::Read;
use std::net::IpAddr;

/// The lengths of `nlmsghdr` and `rtmsg` together, and of `rtattr`.
const HEADERS: usize = 28;
const ATTRIBUTE_HEADER: usize = 4;

/// The index of that interface, by the routing table as it stands.
pub fn outgoing_interface(source: IpAddr, destination: IpAddr) -> Option<u32> {
    let (family, bits) = if source.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
    let mut request = vec![0; HEADERS];
    request[4..6].copy_from_slice(&libc::RTM_GETROUTE.to_ne_bytes());
    request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request[16..19].copy_from_slice(&[family as u8, bits, bits]);
    for (kind, address) in [(libc::RTA_DST, destination), (libc::RTA_SRC, source)] {
        request.extend((ATTRIBUTE_HEADER as u16 + u16::from(bits / 8)).to_ne_bytes());
        request.extend(kind.to_ne_bytes());
        match address {
            IpAddr::V4(address) => request.extend(address.octets()),
            IpAddr::V6(address) => request.extend(address.octets()),
        }
    }
    let len = request.len() as u32;
    request[..4].copy_from_slice(&len.to_ne_bytes());

    let (netlink, routes) = (Domain::from(libc::AF_NETLINK), Protocol::from(libc::NETLINK_ROUTE));
    let mut socket = Socket::new(netlink, Type::DGRAM.nonblocking(), Some(routes)).ok()?;
    // The kernel answers before `send` returns.
    let mut reply = [0; 1024];
    let len = socket.send(&request).and_then(|_| socket.read(&mut reply)).ok()?;
    let is_route = reply[4..6] == libc::RTM_NEWROUTE.to_ne_bytes();
    let mut attributes = reply.get(HEADERS..len).filter(|_| is_route)?;
    loop {
        let (&[a, b, c, d], value) = attributes.split_first_chunk()?;
        if u16::from_ne_bytes([c, d]) == libc::RTA_OIF {
            return value.first_chunk().copied().map(u32::from_ne_bytes);
        }
        let len = usize::from(u16::from_ne_bytes([a, b])).max(ATTRIBUTE_HEADER);
        attributes = attributes.get(len.next_multiple_of(4)..)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use weft_testing::hosts::{Host, isolated};

    /// So a host reaches its own containers, with the address of its NIC as the source.
    #[test]
    fn the_route_decides_and_not_the_source_address() {
        isolated(|| {
            let [host, _peer] = Host::pair(2);
            host.sh("ip route add 10.77.0.9 dev rail1; ip address add fd00::1/64 dev rail1 nodad");
            let index = |name| {
                host.sh(&format!("ip -o link show {name} | cut -d: -f1")).trim().parse().ok()
            };
            for (source, destination, interface) in [
                ("10.77.0.1", "10.77.0.2", index("rail0")),
                ("10.77.0.1", "10.77.0.9", index("rail1")),
                ("10.77.0.1", "10.77.1.1", index("lo")),
                ("fd00::1", "fd00::2", index("rail1")),
                ("10.77.0.1", "192.0.2.1", None),
            ] {
                let found =
                    outgoing_interface(source.parse().unwrap(), destination.parse().unwrap());
                assert_eq!(found, interface, "{destination}");
            }
        });
    }
}
