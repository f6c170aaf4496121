//! Asks the kernel which way packets would take.

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use socket2::{Domain, Protocol, Socket, Type};
use std::io::Read;
use std::net::IpAddr;

#[derive(Default)]
pub struct Route {
    interface: u32,
    has_gateway: bool,
    /// The source address that the kernel would choose.
    pub source: Option<IpAddr>,
}

/// The index of the interface that an unpinned socket leaves through, as the routing table stands.
pub fn outgoing_interface(source: IpAddr, destination: IpAddr) -> Option<u32> {
    look_up(Some(source), destination, None).map(|route| route.interface)
}

/// A route through `interface`, even if it is not the best.
pub fn through(interface: u32, source: Option<IpAddr>, destination: IpAddr) -> Option<Route> {
    let is_through = |route: &Route| route.interface == interface;
    // Told an interface that has no route, IPv4 answers that the destination is on its link. IPv6
    // keeps to the interface only if it is told no source.
    let pinned = |source| {
        look_up(source, destination, Some(interface)).filter(|it| is_through(it) && it.has_gateway)
    };
    (look_up(source, destination, None).filter(is_through))
        .or_else(|| pinned(source))
        .or_else(|| source.filter(IpAddr::is_ipv6).and_then(|_| pinned(None)))
}

fn look_up(source: Option<IpAddr>, destination: IpAddr, interface: Option<u32>) -> Option<Route> {
    let (family, bits) =
        if destination.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
    let mut query = RouteMessage::default();
    query.header.address_family = family;
    query.header.source_prefix_length = source.map_or(0, |_| bits);
    query.header.destination_prefix_length = bits;
    query.attributes.push(RouteAttribute::Destination(destination.into()));
    query.attributes.extend(source.map(|source| RouteAttribute::Source(source.into())));
    query.attributes.extend(interface.map(RouteAttribute::Oif));
    let RouteNetlinkMessage::NewRoute(reply) = ask(RouteNetlinkMessage::GetRoute(query))? else {
        return None;
    };
    let mut route = Route::default();
    for attribute in reply.attributes {
        match attribute {
            RouteAttribute::Oif(index) => route.interface = index,
            RouteAttribute::Gateway(_) | RouteAttribute::Via(_) => route.has_gateway = true,
            RouteAttribute::PrefSource(RouteAddress::Inet(ip)) => route.source = Some(ip.into()),
            RouteAttribute::PrefSource(RouteAddress::Inet6(ip)) => route.source = Some(ip.into()),
            _ => {}
        }
    }
    Some(route)
}

pub fn ask(query: RouteNetlinkMessage) -> Option<RouteNetlinkMessage> {
    let mut request = NetlinkMessage::from(query);
    request.header.flags = NLM_F_REQUEST;
    request.finalize();
    let mut bytes = vec![0; 8192];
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
