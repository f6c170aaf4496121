//! Tells a cable to another host from the many other interfaces with only link-local addresses.

use crate::interfaces::Interface;
use crate::route;
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};

/// The host's ends of containers and virtual machines, and its management controller.
const INWARD_PREFIXES: [&str; 8] = ["veth", "tap", "vnet", "lxc", "eni", "gke", "azv", "idrac"];
/// A management controller appears as one of these USB devices.
const CONTROLLER_DRIVERS: [&str; 3] = ["cdc_ether", "cdc_eem", "rndis_host"];

/// An interface's place among the others.
#[derive(Default)]
struct Stacking {
    /// It is a port of a bridge or a bond.
    is_port: bool,
    /// The interface of this host that carries its packets, or receives them.
    lower: Option<u32>,
    /// It is a bridge, a tunnel or the like.
    is_software: bool,
}

impl Stacking {
    fn of(interface: &Interface) -> Option<Self> {
        let mut query = LinkMessage::default();
        query.header.index = interface.index;
        let RouteNetlinkMessage::NewLink(link) = route::ask(RouteNetlinkMessage::GetLink(query))?
        else {
            return None;
        };
        let is_software = |info: &LinkInfo| match info {
            LinkInfo::Kind(kind) => !matches!(kind, InfoKind::Veth | InfoKind::Bond),
            _ => false,
        };
        let (mut stacking, mut is_lower_elsewhere) = (Self::default(), false);
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::Controller(_) => stacking.is_port = true,
                LinkAttribute::Link(lower) => stacking.lower = Some(lower),
                LinkAttribute::LinkNetNsId(_) => is_lower_elsewhere = true,
                LinkAttribute::LinkInfo(all) => stacking.is_software = all.iter().any(is_software),
                _ => {}
            }
        }
        stacking.lower.take_if(|lower| is_lower_elsewhere || *lower == interface.index);
        Some(stacking)
    }
}

/// Whether `interface` may lead to another host, and is no slower than those that are `in_use`.
pub fn is_worth_trying(interface: &Interface, in_use: &[&Interface]) -> bool {
    let fastest = || in_use.iter().filter_map(|it| it.speed()).max();
    let carries = |upper: &&Interface| {
        Stacking::of(upper).is_some_and(|upper| upper.lower == Some(interface.index))
    };
    !interface.is_holder
        && !INWARD_PREFIXES.iter().any(|prefix| interface.name.starts_with(prefix))
        && !interface.driver().is_some_and(|it| CONTROLLER_DRIVERS.iter().any(|d| it.ends_with(d)))
        && interface.speed().is_none_or(|speed| Some(speed) >= fastest())
        && in_use.iter().all(|it| it.index != interface.index)
        && Stacking::of(interface)
            .is_some_and(|it| !it.is_port && !it.is_software && it.lower.is_none())
        && !in_use.iter().any(carries)
}
