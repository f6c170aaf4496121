//! Decides which interfaces become devices, and says why.

use crate::cables;
use crate::interfaces::{Interface, Subnet, is_scoped};
use crate::settings::Settings;
use std::net::{IpAddr, SocketAddr};
use weft_core::settings::NameFilter;
use weft_core::{Env, Report, Result, Verdict, error};

/// As many as NCCL's own sockets take.
const MAX_INTERFACES: usize = 16;

/// More link-local interfaces than this are a cluster's unconfigured NICs, and not cables.
pub const MOST_CABLES: usize = 4;

/// What TCP is opened for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Transport,
    /// It only accompanies another transport's links.
    SideChannel,
    /// It carries the job where RDMA cannot.
    Fallback,
}

/// The outcome. Each interface in it has only the addresses that may be used.
pub struct Selection {
    pub devices: Vec<Interface>,
    /// Every interface that is running and has such an address.
    pub usable: Vec<Interface>,
    /// Loopback and dummy interfaces, with the addresses by which routers know this host.
    pub holders: Vec<Interface>,
    /// The index of each interface that the user wants no traffic on.
    pub left_out: Vec<u32>,
    filter: Option<NameFilter>,
    only_ipv4: Option<bool>,
}

impl Selection {
    pub fn is_unwanted(&self, interface: &Interface) -> bool {
        self.filter.as_ref().is_some_and(|filter| !filter.allows(&interface.name, None))
    }

    pub fn allows_family_of(&self, ip: IpAddr) -> bool {
        self.only_ipv4.is_none_or(|ipv4| ip.is_ipv4() == ipv4)
    }
}

/// Unless a list names the interfaces to use, those of the best rank present are.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    InfiniBand,
    NearRoot,
    Ordinary,
    LinkLocal,
    Container,
    Loopback,
}

impl Rank {
    fn of(interface: &Interface, root: Option<IpAddr>) -> Self {
        const CONTAINER_PREFIXES: [&str; 10] = [
            "docker", "virbr", "cni", "flannel", "cali", "cilium", "kube-", "lxcbr", "lxdbr",
            "podman",
        ];
        let name = interface.name.as_str();
        // Docker names each of its networks `br-` and a hash.
        let hashed = |id: &str| id.len() >= 4 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if root.is_some_and(|root| interface.is_on(root)) && !name.starts_with("ib") {
            Self::NearRoot
        } else if interface.loopback {
            Self::Loopback
        } else if CONTAINER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || name.strip_prefix("br-").is_some_and(hashed)
        {
            Self::Container
        } else if interface.is_link_local() {
            Self::LinkLocal
        } else if name.starts_with("ib") {
            Self::InfiniBand
        } else {
            Self::Ordinary
        }
    }

    fn describe(self) -> &'static str {
        match self {
            Self::InfiniBand => "it is an InfiniBand interface",
            Self::NearRoot => "it is on the subnet of NCCL_COMM_ID",
            Self::Ordinary => "it is an ordinary interface",
            Self::LinkLocal => "it has only a link-local address",
            Self::Container => "it is a container's or virtual machine's network",
            Self::Loopback => "it is the loopback interface",
        }
    }
}

/// Whether only IPv4, or only IPv6, is allowed.
fn only_ipv4(settings: &Settings, report: &mut Report) -> Option<bool> {
    let family = settings.family.as_deref()?;
    let known = [("AF_INET", true), ("AF_INET6", false)];
    let choice = known.into_iter().find(|(name, _)| family.eq_ignore_ascii_case(name));
    if choice.is_none() {
        let reason = format!("{family} is ignored, so either family is used");
        report
            .add(Verdict::Warning, "NCCL_SOCKET_FAMILY", reason)
            .remedy("set AF_INET or AF_INET6");
    }
    choice.map(|(_, ipv4)| ipv4)
}

/// `interface` with the addresses that it would use, the best first, or why it cannot be used.
fn narrow(interface: &Interface, only_ipv4: Option<bool>) -> Result<Interface, &'static str> {
    if !interface.running {
        return Err("it is down, or has no carrier");
    }
    if interface.subnets.is_empty() {
        return Err("it has no address");
    }
    let mut subnets = interface.subnets.clone();
    subnets.retain(|subnet| only_ipv4.is_none_or(|ipv4| subnet.address.is_ipv4() == ipv4));
    subnets.sort_by_key(|it| (it.is_link_local(), it.address.is_loopback(), it.address.is_ipv6()));
    // A second loopback address reaches nobody that the first does not.
    subnets.dedup_by(|next, last| next.address.is_loopback() && last.address.is_loopback());
    if subnets.is_empty() {
        return Err("it has no address of the family in NCCL_SOCKET_FAMILY");
    }
    Ok(Interface { subnets, ..interface.clone() })
}

/// Those that hold an address which is the host's own, and no network's.
fn holders(usable: &[Interface]) -> Vec<Interface> {
    let is_the_hosts =
        |it: &Subnet| it.host_bits() == 0 && !it.is_link_local() && !it.address.is_loopback();
    let is_holder = |it: &&Interface| it.is_holder && Rank::of(it, None) != Rank::Container;
    let mut holders: Vec<_> = usable.iter().filter(is_holder).cloned().collect();
    holders.iter_mut().for_each(|holder| holder.subnets.retain(is_the_hosts));
    holders.retain(|holder| !holder.subnets.is_empty());
    holders
}

/// The link-local interfaces that join those whose rank is `worst` or better.
fn cables<'a>(ranked: &[(Rank, &'a Interface)], worst: Rank) -> Vec<&'a Interface> {
    let in_use: Vec<_> = ranked.iter().filter(|(rank, _)| *rank <= worst).map(|it| it.1).collect();
    let link_local = ranked.iter().filter(|(rank, _)| *rank == Rank::LinkLocal).map(|it| it.1);
    // Beside a dummy, they are the uplinks that its traffic takes anyway.
    let is_wanted = worst == Rank::Ordinary && in_use.iter().any(|it| !it.is_holder);
    let mut cables: Vec<_> =
        link_local.filter(|it| is_wanted && cables::is_worth_trying(it, &in_use)).collect();
    if cables.len() > MOST_CABLES {
        cables.clear();
    }
    cables
}

pub fn choose(
    found: &[Interface],
    settings: &Settings,
    env: &Env,
    purpose: Purpose,
    report: &mut Report,
) -> Result<Selection> {
    let (only_ipv4, filter) = (only_ipv4(settings, report), settings.interfaces.as_ref());
    let is_allowed = |it: &Interface| filter.is_none_or(|filter| filter.allows(&it.name, None));
    let names = filter.filter(|filter| !filter.is_negated());
    let root =
        env.get("NCCL_COMM_ID").and_then(|id| id.parse::<SocketAddr>().ok()).map(|id| id.ip());
    let (mut usable, mut inventory) = (Vec::new(), Vec::new());
    for interface in found {
        let narrowed = narrow(interface, only_ipv4);
        let state = match &narrowed {
            Ok(narrowed) => narrowed.subnet().address.to_string(),
            Err(reason) => (*reason).into(),
        };
        if !is_allowed(interface) {
            report.add(Verdict::Skipped, &interface.name, "NCCL_SOCKET_IFNAME leaves it out");
        } else if narrowed.is_err() {
            report.add(Verdict::Skipped, &interface.name, &state);
        }
        inventory.push(format!("{} ({state})", interface.name));
        usable.extend(narrowed);
    }
    let inventory = inventory.join(", ");
    let ranked: Vec<_> =
        usable.iter().filter(|it| is_allowed(it)).map(|it| (Rank::of(it, root), it)).collect();
    let Some(best) = ranked.iter().map(|(rank, _)| *rank).min() else {
        return Err(match env.get("NCCL_SOCKET_IFNAME") {
            Some(list) => error!(
                Usage,
                "NCCL_SOCKET_IFNAME={list} matches no usable interface; choose among {inventory}"
            ),
            None => error!(System, "no network interface is usable; this host has {inventory}"),
        });
    };
    for pattern in names.map_or(&[][..], |names| names.patterns()) {
        if !ranked.iter().any(|(_, interface)| pattern.matches(&interface.name, None)) {
            let reason = format!("{} matches no usable interface", pattern.text);
            report
                .add(Verdict::Warning, "NCCL_SOCKET_IFNAME", reason)
                .remedy(format!("choose among {inventory}"));
        }
    }
    // Whoever leaves some out wants the other NICs, and has not thought of loopback or bridges.
    let worst = match (names, filter) {
        (Some(_), _) => Rank::Loopback,
        (None, Some(_)) => best.max(Rank::Ordinary),
        // IP over InfiniBand dies with the RDMA that a fallback must outlive.
        (None, None) if purpose == Purpose::Fallback && best == Rank::InfiniBand => Rank::Ordinary,
        (None, None) => best,
    };
    let mut cables = cables(&ranked, worst);
    // A side channel needs no speed, and libfabric and UCX would follow it there.
    cables.retain(|cable| purpose != Purpose::SideChannel || !is_scoped(cable.subnet().address));
    let mut wanted = Vec::new();
    for &(rank, interface) in &ranked {
        if rank <= worst {
            let why =
                if filter.is_some() { "NCCL_SOCKET_IFNAME allows it" } else { rank.describe() };
            wanted.push((interface, why));
        } else if cables.iter().all(|cable| cable.name != interface.name) {
            let reason = format!("{}, and there is a better one", rank.describe());
            report
                .add(Verdict::Skipped, &interface.name, reason)
                .remedy("name it in NCCL_SOCKET_IFNAME to use it");
        }
    }
    wanted.extend(cables.into_iter().map(|cable| (cable, "it may be a cable to another host")));
    let mut devices = Vec::new();
    for (interface, why) in wanted {
        if devices.len() == MAX_INTERFACES {
            let reason = format!("{MAX_INTERFACES} interfaces are in use already");
            report.add(Verdict::Skipped, &interface.name, reason);
        } else {
            let address = interface.subnet().address;
            report.add(Verdict::Chosen, &interface.name, format!("{why}, with address {address}"));
            devices.push(interface.clone());
        }
    }
    // To name only a dummy or loopback is to leave the choice of NICs to the routing table.
    let names_no_nic = names.is_some() && devices.iter().all(|device| device.is_holder);
    let is_left_out = |it: &&Interface| {
        !is_allowed(it)
            && !it.is_holder
            && !names_no_nic
            && devices.iter().all(|device| device.index != it.index)
    };
    let left_out = found.iter().filter(is_left_out).map(|it| it.index).collect();
    let (holders, filter) = (holders(&usable), filter.cloned());
    Ok(Selection { devices, usable, holders, left_out, filter, only_ipv4 })
}
