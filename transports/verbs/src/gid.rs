//! A port's table of addresses, and the choice among them.

use crate::settings::Settings;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;
use std::{fmt, fs};
use weft_core::{Result, error};

/// What a GID's packets travel as. Two ends must agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidType {
    InfiniBand,
    RoceV1,
    RoceV2,
}

impl GidType {
    pub const ALL: [Self; 3] = [Self::InfiniBand, Self::RoceV1, Self::RoceV2];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub address: Ipv6Addr,
    pub kind: GidType,
}

impl Gid {
    /// The IP address that a RoCE GID stands for.
    pub fn ip(self) -> IpAddr {
        self.address.to_canonical()
    }

    /// The LID by which other InfiniBand subnets reach the port, through a router. The subnet
    /// manager puts it in the GID's prefix, before the 16 bits that number the subnet.
    pub fn floating_lid(self) -> Option<u16> {
        Some(self.address.segments()[2]).filter(|&lid| lid != 0)
    }

    /// Whether two InfiniBand ports need no router. Floating LIDs differ within one subnet.
    pub fn shares_subnet(self, other: Self) -> bool {
        let (own, theirs) = (self.address.segments(), other.address.segments());
        match self.floating_lid().or(other.floating_lid()) {
            Some(_) => own[3] == theirs[3],
            None => own[..4] == theirs[..4],
        }
    }

    pub fn is_link_local(self) -> bool {
        match self.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }

    /// Whether packets could ever pass between the two.
    pub fn suits(self, other: Self) -> bool {
        let same_family = self.ip().is_ipv4() == other.ip().is_ipv4();
        self.kind == other.kind && (same_family || self.kind != GidType::RoceV2)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            GidType::InfiniBand => "InfiniBand",
            GidType::RoceV1 => "RoCE v1",
            GidType::RoceV2 => "RoCE v2",
        };
        write!(f, "{kind} GID {}", self.address)
    }
}

/// A filled slot of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub index: u8,
    pub gid: Gid,
}

/// The table, in the sysfs directory of a port.
pub struct Table<'a> {
    pub port: &'a Path,
    pub is_ethernet: bool,
}

impl Table<'_> {
    /// An empty slot, or one of another network namespace, reads as zeroes or not at all.
    pub fn entry(&self, index: u8) -> Option<Entry> {
        let address: Ipv6Addr = self.read("gids", index)?.parse().ok()?;
        // On InfiniBand it may also read as the subnet's prefix with no GUID.
        let lacks_guid = !self.is_ethernet && address.to_bits() as u64 == 0;
        if address.is_unspecified() || address.to_bits() == 0xfe80 << 112 || lacks_guid {
            return None;
        }
        let kind = match self.read("gid_attrs/types", index).as_deref() {
            _ if !self.is_ethernet => GidType::InfiniBand,
            Some("RoCE v2") => GidType::RoceV2,
            _ => GidType::RoceV1,
        };
        Some(Entry { index, gid: Gid { address, kind } })
    }

    /// The network interface that a RoCE entry belongs to.
    pub fn interface(&self, index: u8) -> Option<String> {
        self.read("gid_attrs/ndevs", index)
    }

    fn read(&self, folder: &str, index: u8) -> Option<String> {
        let text = fs::read_to_string(self.port.join(folder).join(index.to_string())).ok()?;
        Some(text.trim().into())
    }

    pub fn choose(&self, settings: &Settings) -> Result<Entry> {
        if !self.is_ethernet {
            let routable = self.entry(settings.routable_gid_index.byte().unwrap_or(1));
            let entry = routable.filter(|entry| entry.gid.floating_lid().is_some());
            return entry
                .or_else(|| self.entry(0))
                .ok_or_else(|| error!(System, "its GID cannot be read"));
        }
        let entries = || (0..=u8::MAX).filter_map(|index| self.entry(index));
        let Some(index) = settings.gid_index.byte() else {
            return best(entries(), settings)
                .ok_or_else(|| error!(System, "it has no GID; give its interface an IP address"));
        };
        self.entry(index).ok_or_else(|| {
            let filled: Vec<_> = entries().map(|e| format!("{} ({})", e.index, e.gid)).collect();
            error!(
                Usage,
                "NCCL_IB_GID_INDEX={index} is an empty slot; unset it, or choose among {}",
                filled.join(", ")
            )
        })
    }
}

/// Which of the user's three preferences `gid` meets, the weightiest first.
pub fn preferences_met(gid: Gid, settings: &Settings) -> [(&'static str, bool); 3] {
    let version = if gid.kind == GidType::RoceV2 { 2 } else { 1 };
    [
        ("NCCL_IB_ADDR_RANGE", settings.range.is_none_or(|range| range.contains(gid.ip()))),
        ("NCCL_IB_ADDR_FAMILY", settings.family.is_none_or(|f| f.is_ipv4 == gid.ip().is_ipv4())),
        ("NCCL_IB_ROCE_VERSION_NUM", settings.roce_version.0.is_none_or(|v| v == version)),
    ]
}

fn best(entries: impl Iterator<Item = Entry>, settings: &Settings) -> Option<Entry> {
    entries.min_by_key(|&Entry { gid, .. }| {
        let unmet = preferences_met(gid, settings).map(|(_, met)| !met);
        (unmet, gid.is_link_local(), gid.kind != GidType::RoceV2, gid.ip().is_ipv6())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use weft_core::Env;

    /// As mlx5 fills it: each address twice, first for RoCE v1.
    fn chosen(addresses: &[&str], settings: &[(&str, &str)]) -> u8 {
        let env = settings.iter().fold(Env::default(), |env, (name, value)| env.with(name, value));
        let twice = |text: &&str| {
            [GidType::RoceV1, GidType::RoceV2]
                .map(|kind| Gid { address: text.parse().unwrap(), kind })
        };
        let entries = addresses.iter().flat_map(twice).zip(0..);
        let entries = entries.map(|(gid, index)| Entry { index, gid });
        best(entries, &Settings::read(&env).unwrap()).unwrap().index
    }

    #[test]
    fn a_routable_ipv4_address_over_roce_v2_comes_first() {
        assert_eq!(chosen(&["fe80::1", "fd00::1", "::ffff:10.0.0.1"], &[]), 5);
        assert_eq!(chosen(&["fe80::1", "::ffff:169.254.0.1", "fd00::1"], &[]), 5);
        assert_eq!(chosen(&["fe80::1"], &[]), 1);
    }

    #[test]
    fn settings_outweigh_the_defaults() {
        let table = ["fe80::1", "::ffff:10.0.0.1", "::ffff:10.9.0.1", "fd00::1"];
        assert_eq!(chosen(&table, &[("NCCL_IB_ADDR_RANGE", "10.9.0.0/16")]), 5);
        assert_eq!(chosen(&table, &[("NCCL_IB_ADDR_FAMILY", "AF_INET6")]), 7);
        assert_eq!(chosen(&table, &[("NCCL_IB_ROCE_VERSION_NUM", "1")]), 2);
        assert_eq!(chosen(&table, &[("NCCL_IB_ADDR_RANGE", "192.0.2.0/24")]), 3);
    }
}
