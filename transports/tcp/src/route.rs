//! Asks the kernel which interface a connection's packets leave through.

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use socket2::{Domain, Protocol, Socket, Type};
use std::io::Read;
use std::net::IpAddr;

/// The index of that interface, by the routing table as it stands.
pub fn outgoing_interface(source: IpAddr, destination: IpAddr) -> Option<u32> {
    let (family, bits) =
        if source.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
    let mut query = RouteMessage::default();
    query.header.address_family = family;
    query.header.source_prefix_length = bits;
    query.header.destination_prefix_length = bits;
    query.attributes = vec![
        RouteAttribute::Source(source.into()),
        RouteAttribute::Destination(destination.into()),
    ];
    let RouteNetlinkMessage::NewRoute(route) = ask(RouteNetlinkMessage::GetRoute(query))? else {
        return None;
    };
    route.attributes.into_iter().find_map(|attribute| match attribute {
        RouteAttribute::Oif(index) => Some(index),
        _ => None,
    })
}

fn ask(query: RouteNetlinkMessage) -> Option<RouteNetlinkMessage> {
    let mut request = NetlinkMessage::from(query);
    request.header.flags = NLM_F_REQUEST;
    request.finalize();
    let mut bytes = [0; 1024];
    request.serialize(&mut bytes);

    let (netlink, routes) = (Domain::from(libc::AF_NETLINK), Protocol::from(libc::NETLINK_ROUTE));
    let mut socket = Socket::new(netlink, Type::DGRAM.nonblocking(), Some(routes)).ok()?;
    // The kernel answers before `send` returns.
    socket.send(&bytes[..request.buffer_len()]).ok()?;
    let len = socket.read(&mut bytes).ok()?;
    match NetlinkMessage::deserialize(&bytes[..len]).ok()?.payload {
        NetlinkPayload::InnerMessage(reply) => Some(reply),
        _ => None,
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
