//! Notices a new link whose packets take another NIC than was meant, and says so once.

use crate::addressing::Addressing;
use crate::interfaces::Interface;
use crate::ways::{Kind, Way};
use crate::{route, socket};
use socket2::Socket;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use weft_core::{lock, warn};

/// `arp_ignore` and `arp_announce` keep each NIC to its own address. Strict filtering would then
/// drop whatever comes through any NIC but the subnet's first.
pub const ARP_REMEDY: &str = "on every host, run `sysctl -w net.ipv4.conf.all.arp_ignore=1 \
    net.ipv4.conf.all.arp_announce=2 net.ipv4.conf.all.rp_filter=2` and `ip neigh flush all`";

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Arp,
    /// With the interface's index.
    LeftOut(u32),
    Detour(u32),
}

/// It holds for the process, in which several transports may use TCP.
fn is_news(topic: Topic) -> bool {
    static TOLD: Mutex<BTreeSet<Topic>> = Mutex::new(BTreeSet::new());
    lock(&TOLD).insert(topic)
}

fn warn_of_arp(meant: &Interface, rival: &Interface, symptom: &str) {
    if is_news(Topic::Arp) {
        // This explains why the rival carries traffic, and routes would not mend that.
        is_news(Topic::LeftOut(rival.index));
        let (meant, rival) = (&meant.name, &rival.name);
        warn!(
            "{meant} and {rival} are on one subnet, and {symptom}. By default the kernel lets \
             either answer ARP for the other; {ARP_REMEDY}"
        );
    }
}

impl Addressing {
    /// For a socket that `interface` has opened by `way`.
    pub(crate) fn check_dialled(&self, interface: &Interface, way: Way, socket: &Socket) {
        let (name, peer) = (&interface.name, way.peer);
        if way.is_pinned || self.is_own(peer) {
            return;
        }
        if way.kind == Kind::Fallback
            && peer.is_ipv4()
            && interface.is_on(peer)
            && let Some(rival) = self.rivals(interface, peer).next()
        {
            let symptom = format!("{peer} does not answer through {name} alone");
            warn_of_arp(interface, rival, &symptom);
        }
        let Some(taken) = self.outgoing(socket) else { return };
        self.check_allowed(taken, peer);
        if way.kind == Kind::Detour && is_news(Topic::Detour(interface.index)) {
            warn!(
                "{name} does not reach the NIC that it was paired with, so that traffic goes \
                 through {} to {peer}; check the cabling with `weft doctor --listen` and \
                 `--connect`, or choose the NICs with NCCL_SOCKET_IFNAME",
                taken.name
            );
        }
    }

    pub(crate) fn check_accepted(&self, socket: &Socket) {
        let Some((own, peer)) = ends(socket).filter(|&(_, peer)| !self.is_own(peer)) else {
            return;
        };
        let arrival = incoming_interface(socket).and_then(|index| self.by_index(index));
        if let Some(arrival) = arrival
            && let Some(meant) = self.holders_of(own).next().filter(|it| !it.is_holder)
            && self.holders_of(own).all(|it| it.index != arrival.index)
            && arrival.is_on(own)
        {
            let symptom = format!("what {peer} sends to {own} arrives on {}", arrival.name);
            warn_of_arp(meant, arrival, &symptom);
        }
        if !self.selection.left_out.is_empty() {
            for taken in [arrival, self.outgoing(socket)].into_iter().flatten() {
                self.check_allowed(taken, peer);
            }
        }
    }

    fn outgoing(&self, socket: &Socket) -> Option<&Interface> {
        let pinned = socket.device_index_v4().ok().flatten().map(u32::from);
        let routed = || ends(socket).and_then(|(own, peer)| route::outgoing_interface(own, peer));
        self.by_index(pinned.or_else(routed)?)
    }

    fn check_allowed(&self, taken: &Interface, peer: IpAddr) {
        if self.selection.left_out.contains(&taken.index) && is_news(Topic::LeftOut(taken.index)) {
            warn!(
                "{} carries traffic with {peer}, although NCCL_SOCKET_IFNAME leaves it out; give \
                 the allowed interfaces routes of their own in both directions (`ip route`, `ip \
                 rule`), and test them with `weft doctor --listen` and `--connect`",
                taken.name
            );
        }
    }
}

/// This end's address, and the peer's.
fn ends(socket: &Socket) -> Option<(IpAddr, IpAddr)> {
    let (own, peer) = (socket.local_addr().ok()?, socket.peer_addr().ok()?);
    Some((own.as_socket()?.ip(), peer.as_socket()?.ip()))
}

/// The interface through which an accepted IPv4 connection's handshake came.
fn incoming_interface(socket: &Socket) -> Option<u32> {
    #[repr(C)]
    struct Message {
        header: libc::cmsghdr,
        info: libc::in_pktinfo,
    }
    socket.local_addr().ok().filter(|address| address.is_ipv4())?;
    socket::set_option(socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1).ok()?;
    let (socket, ip) = (socket.as_raw_fd(), libc::IPPROTO_IP);
    // SAFETY: the pointer and length describe `message`, and all zeroes are a valid `Message`.
    let message = unsafe {
        let mut message: Message = std::mem::zeroed();
        let mut len = size_of_val(&message) as libc::socklen_t;
        libc::getsockopt(socket, ip, libc::IP_PKTOPTIONS, (&raw mut message).cast(), &mut len);
        message
    };
    (message.header.cmsg_type == libc::IP_PKTINFO).then_some(message.info.ipi_ifindex as u32)
}
