//! Lists the ways from a device to a listener, by what the subnets and the routing table say.

use crate::address::Offer;
use crate::addressing::Addressing;
use crate::interfaces::{Interface, is_link_local, is_scoped};
use crate::route;
use std::net::IpAddr;
use weft_core::fabric::Reach;

/// How many of a NIC's addresses are tried as the source for one routed address.
const MOST_SOURCES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// The two addresses are on one subnet.
    Direct,
    /// A route leads there through the device.
    Routed,
    /// By IPv6 link-local addresses, where the two ends have no others.
    Cable,
    /// The same, where one has. Every NIC has such an address, so it says nothing about the cabling.
    Guess,
    /// Through whichever interface the routing table says.
    Fallback,
    /// The same, and to another device of the peer's.
    Detour,
}

impl Kind {
    /// Whether it joins the two devices that were meant.
    pub fn is_meant(self) -> bool {
        self < Self::Fallback
    }
}

/// How a socket is opened.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Way {
    pub kind: Kind,
    pub peer: IpAddr,
    /// Without one, the kernel chooses.
    pub source: Option<IpAddr>,
    /// It sends and receives through the device's interface alone. So it keeps to that NIC where
    /// several share a subnet, and fails with it instead of following the default route.
    pub is_pinned: bool,
}

impl Way {
    fn unpinned(kind: Kind, peer: IpAddr, source: Option<IpAddr>) -> Self {
        Self { kind, peer, source, is_pinned: false }
    }
}

/// The way to `peer` if it is on a subnet of `interface`.
fn on_link(interface: &Interface, peer: IpAddr, offer: &Offer) -> Option<Way> {
    let subnet = interface.subnets.iter().find(|subnet| subnet.contains(peer))?;
    let kind = if !is_scoped(peer) {
        Kind::Direct
    } else if interface.is_link_local() && is_link_local(offer.addresses[0]) {
        Kind::Cable
    } else {
        Kind::Guess
    };
    Some(Way { kind, peer, source: Some(subnet.address), is_pinned: !interface.is_holder })
}

impl Addressing {
    pub(crate) fn reach(&self, interface: &Interface, offer: &Offer) -> Reach {
        let is_same_host = self.is_same_host(offer);
        let peers = offer.addresses.iter().filter(|&&peer| is_same_host || !self.is_own(peer));
        let mut ways = peers.filter_map(|&peer| on_link(interface, peer, offer));
        // Otherwise the routing table decides, even across address families.
        if ways.any(|way| way.kind != Kind::Guess) { Reach::Direct } else { Reach::Routed }
    }

    fn is_same_host(&self, offer: &Offer) -> bool {
        offer.addresses.iter().all(|&ip| self.holders_of(ip).next().is_some())
    }

    /// In the order in which to try them.
    pub(crate) fn ways(&self, interface: &Interface, offer: &Offer) -> Vec<Way> {
        if self.is_same_host(offer)
            && let Some(&peer) =
                offer.addresses.iter().chain(&offer.detours).find(|&&ip| self.is_own(ip))
        {
            // Traffic to this host's own addresses never reaches an interface.
            return vec![Way::unpinned(Kind::Routed, peer, None)];
        }
        let (peers, detours) = (self.usable(&offer.addresses), self.usable(&offer.detours));
        let has_routable = peers.iter().chain(&detours).any(|&ip| !is_link_local(ip));
        let mut ways = Vec::new();
        for &peer in &peers {
            let direct = on_link(interface, peer, offer);
            ways.extend(direct);
            if direct.is_none() && !is_link_local(peer) {
                ways.extend(self.routed_ways(interface, peer));
            }
            if !is_scoped(peer) && (direct.is_some() || !is_link_local(peer) || !has_routable) {
                ways.push(Way::unpinned(Kind::Fallback, peer, None));
            }
        }
        // A NIC on our own subnet that does not answer is down, and must be seen to be.
        if !ways.iter().any(|way| way.kind == Kind::Direct && !is_link_local(way.peer)) {
            ways.extend(detours.into_iter().map(|peer| Way::unpinned(Kind::Detour, peer, None)));
        }
        // It is this host after all, if one of the two processes has seen an address come or go.
        if ways.iter().all(|way| way.kind == Kind::Guess) && self.is_own(offer.addresses[0]) {
            ways.push(Way::unpinned(Kind::Fallback, offer.addresses[0], None));
        }
        ways.sort_by_key(|way| way.kind);
        ways
    }

    /// Leaves out the addresses that this host has too, as every host has a container bridge's, and
    /// those that `NCCL_SOCKET_FAMILY` rules out unless the peer has no others.
    fn usable(&self, offered: &[IpAddr]) -> Vec<IpAddr> {
        let mut peers: Vec<_> = offered.iter().copied().filter(|&ip| !self.is_own(ip)).collect();
        if peers.iter().any(|&ip| self.selection.allows_family_of(ip)) {
            peers.retain(|&ip| self.selection.allows_family_of(ip));
        }
        peers
    }

    fn routed_ways(&self, interface: &Interface, peer: IpAddr) -> Vec<Way> {
        let suits = |ip: &IpAddr| {
            ip.is_ipv4() == peer.is_ipv4() && !is_link_local(*ip) && !ip.is_loopback()
        };
        let own = interface.addresses().filter(suits);
        if interface.is_holder {
            let way = |source| Way::unpinned(Kind::Routed, peer, Some(source));
            return own.take(MOST_SOURCES).map(way).collect();
        }
        let host = self.host_addresses(interface).into_iter().map(|it| it.ip).find(suits);
        let preferred = route::through(interface.index, None, peer).and_then(|it| it.source);
        // The kernel borrows another NIC's address for one that has none.
        let preferred = preferred.filter(suits).filter(|&ip| {
            self.holders_of(ip).all(|it| it.index == interface.index || it.is_holder)
        });
        let others = own.chain(host).filter(|&ip| Some(ip) != preferred);
        let sources = preferred.into_iter().chain(others);
        let has_route = |&source: &_| route::through(interface.index, Some(source), peer).is_some();
        let mut ways = Vec::new();
        for source in sources.filter(has_route).take(MOST_SOURCES) {
            // Replies to an address that is not this NIC's alone may come through any other.
            let is_pinned = self.holders_of(source).all(|it| it.index == interface.index);
            ways.push(Way { kind: Kind::Routed, peer, source: Some(source), is_pinned });
            if is_pinned {
                ways.push(Way::unpinned(Kind::Fallback, peer, Some(source)));
            }
        }
        ways
    }
}
