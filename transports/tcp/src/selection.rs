//! Decides which interfaces become devices, and says why.

use crate::interfaces::{Interface, Subnet};
use crate::settings::Settings;
use std::net::{IpAddr, SocketAddr};
use weft_core::{Env, Report, Result, Verdict, error};

/// As many as NCCL's own sockets take.
const MAX_INTERFACES: usize = 16;

/// With no list given, the interfaces of the best rank present are used.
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
        if root.is_some_and(|root| interface.subnet().contains(root)) && !name.starts_with("ib") {
            Self::NearRoot
        } else if interface.loopback {
            Self::Loopback
        } else if CONTAINER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || name.strip_prefix("br-").is_some_and(hashed)
        {
            Self::Container
        } else if interface.subnet().is_link_local() {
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

/// The address that `interface` would use, or why it cannot be used.
fn address_of(interface: &Interface, only_ipv4: Option<bool>) -> Result<Subnet, &'static str> {
    if !interface.running {
        return Err("it is down, or has no carrier");
    }
    let allowed = |subnet: &&Subnet| only_ipv4.is_none_or(|ipv4| subnet.address.is_ipv4() == ipv4);
    let best = interface
        .subnets
        .iter()
        .filter(allowed)
        .min_by_key(|s| (s.is_link_local(), s.address.is_ipv6()));
    best.copied().ok_or(match interface.subnets.is_empty() {
        true => "it has no address",
        false => "it has no address of the family in NCCL_SOCKET_FAMILY",
    })
}

pub fn choose(
    found: &[Interface],
    settings: &Settings,
    env: &Env,
    report: &mut Report,
) -> Result<Vec<Interface>> {
    let (only_ipv4, filter) = (only_ipv4(settings, report), settings.interfaces.as_ref());
    let root =
        env.get("NCCL_COMM_ID").and_then(|id| id.parse::<SocketAddr>().ok()).map(|id| id.ip());
    let (mut usable, mut inventory) = (Vec::new(), Vec::new());
    for interface in found {
        let address = address_of(interface, only_ipv4);
        let state = address.map_or_else(str::to_owned, |subnet| subnet.address.to_string());
        inventory.push(format!("{} ({state})", interface.name));
        match address {
            _ if filter.is_some_and(|filter| !filter.allows(&interface.name, None)) => {
                report.add(Verdict::Skipped, &interface.name, "NCCL_SOCKET_IFNAME leaves it out");
            }
            Ok(subnet) => usable.push(Interface { subnets: vec![subnet], ..interface.clone() }),
            Err(reason) => _ = report.add(Verdict::Skipped, &interface.name, reason),
        }
    }
    let inventory = inventory.join(", ");
    let Some(best) = usable.iter().map(|interface| Rank::of(interface, root)).min() else {
        return Err(match env.get("NCCL_SOCKET_IFNAME") {
            Some(list) => error!(
                Usage,
                "NCCL_SOCKET_IFNAME={list} matches no usable interface; choose among {inventory}"
            ),
            None => error!(System, "no network interface is usable; this host has {inventory}"),
        });
    };
    for pattern in
        filter.filter(|filter| !filter.is_negated()).map_or(&[][..], |filter| filter.patterns())
    {
        if !usable.iter().any(|interface| pattern.matches(&interface.name, None)) {
            let reason = format!("{} matches no usable interface", pattern.text);
            report
                .add(Verdict::Warning, "NCCL_SOCKET_IFNAME", reason)
                .remedy(format!("choose among {inventory}"));
        }
    }
    let mut chosen = Vec::new();
    for mut interface in usable {
        let (rank, address) = (Rank::of(&interface, root), interface.subnet().address);
        if filter.is_none() && rank != best {
            let reason = format!("{}, and there is a better one", rank.describe());
            report
                .add(Verdict::Skipped, &interface.name, reason)
                .remedy("name it in NCCL_SOCKET_IFNAME to use it");
        } else if chosen.len() == MAX_INTERFACES {
            report.add(
                Verdict::Skipped,
                &interface.name,
                format!("{MAX_INTERFACES} interfaces are in use already"),
            );
        } else {
            let why =
                if filter.is_some() { "NCCL_SOCKET_IFNAME allows it" } else { rank.describe() };
            report.add(Verdict::Chosen, &interface.name, format!("{why}, with address {address}"));
            let overlaps = |other: &Interface| {
                other.index != interface.index && other.subnets.iter().any(|s| s.contains(address))
            };
            interface.shares_subnet = found.iter().any(overlaps);
            chosen.push(interface);
        }
    }
    Ok(chosen)
}
