//! This host's network interfaces. Netlink and ioctls follow the calling thread's network
//! namespace; sysfs does not, so it is believed only where it agrees with them.

use socket2::{Domain, SockAddr, Socket, Type};
use std::ffi::{CStr, CString};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{fs, io, ptr};
use weft_core::{Context, Device, Result, guid_on_this_host, pci_function};

/// One address of an interface.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Subnet {
    /// The interface's own.
    pub address: IpAddr,
    /// The bits that its neighbours share.
    pub mask: IpAddr,
}

impl Subnet {
    /// Whether `other` is a neighbour.
    pub fn contains(&self, other: IpAddr) -> bool {
        let bits = |ip| match ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits()),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        self.address.is_ipv4() == other.is_ipv4()
            && (bits(self.address) ^ bits(other)) & bits(self.mask) == 0
    }

    pub(crate) fn is_link_local(&self) -> bool {
        is_link_local(self.address)
    }

    /// How many bits tell its hosts apart.
    pub fn host_bits(&self) -> u32 {
        match self.mask {
            IpAddr::V4(mask) => mask.to_bits().count_zeros(),
            IpAddr::V6(mask) => mask.to_bits().count_zeros(),
        }
    }

    /// Whether it has room for no more than a router.
    pub(crate) fn is_tiny(&self) -> bool {
        self.host_bits() <= 2
    }

    /// An address beside the interface's own.
    pub(crate) fn neighbour(&self) -> IpAddr {
        match self.address {
            IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits() ^ 1).into(),
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() ^ 1).into(),
        }
    }
}

pub fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

/// Whether `ip` means nothing without an interface.
pub fn is_scoped(ip: IpAddr) -> bool {
    ip.is_ipv6() && is_link_local(ip)
}

#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub running: bool,
    pub loopback: bool,
    /// It only holds addresses, whose packets cross other interfaces: it is loopback or a dummy.
    pub is_holder: bool,
    /// A usable interface has at least one, and the best first.
    pub subnets: Vec<Subnet>,
}

impl Interface {
    pub fn subnet(&self) -> &Subnet {
        &self.subnets[0]
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.subnets.iter().map(|subnet| subnet.address)
    }

    /// Whether it has no routable address.
    pub fn is_link_local(&self) -> bool {
        self.subnets.iter().all(Subnet::is_link_local)
    }

    /// Whether `ip` is on one of its subnets.
    pub fn is_on(&self, ip: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.contains(ip))
    }

    /// The kernel's name for the device, which an alias such as `eth0:1` extends.
    pub fn kernel_name(&self) -> &str {
        self.name.split(':').next().unwrap_or_default()
    }

    /// `ip` and `port` as seen from this interface, which a link-local address needs.
    pub fn scoped(&self, ip: IpAddr, port: u16) -> SockAddr {
        let mut address = SocketAddr::new(ip, port);
        if let SocketAddr::V6(v6) = &mut address
            && v6.ip().is_unicast_link_local()
        {
            // An interface that was deleted comes back under another index.
            let name = CString::new(self.kernel_name()).unwrap_or_default();
            // SAFETY: the name is terminated.
            v6.set_scope_id(unsafe { libc::if_nametoindex(name.as_ptr()) });
        }
        address.into()
    }

    pub fn device(&self) -> Device {
        let mut device = Device::new(&self.name);
        device.guid = guid_on_this_host(&self.name);
        device.speed_mbps = self.speed().unwrap_or(device.speed_mbps);
        device.pci_path = self.folder().and_then(|folder| pci_function(folder.join("device")));
        device
    }

    /// Whether its packets count against their socket until a NIC has sent them.
    pub fn is_nic(&self) -> bool {
        self.folder().is_some_and(|folder| is_nic(&folder))
    }

    /// Its directory in sysfs, unless sysfs shows another namespace.
    fn folder(&self) -> Option<PathBuf> {
        let folder = Path::new("/sys/class/net").join(self.kernel_name());
        let index = fs::read_to_string(folder.join("ifindex")).ok()?;
        (index.trim().parse() == Ok(self.index)).then_some(folder)
    }

    pub fn driver(&self) -> Option<PathBuf> {
        fs::read_link(self.folder()?.join("device/driver")).ok()
    }

    pub fn speed(&self) -> Option<u32> {
        const ETHTOOL_GSET: u32 = 1;
        // `struct ethtool_cmd`, whose speed is split between the low halves of words 3 and 7.
        let mut command = [0u32; 11];
        command[0] = ETHTOOL_GSET;
        let mut request = libc::ifreq {
            ifr_name: [0; _],
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: command.as_mut_ptr().cast() },
        };
        let name = self.kernel_name().bytes().take(libc::IFNAMSIZ - 1);
        request.ifr_name.iter_mut().zip(name).for_each(|(to, from)| *to = from as libc::c_char);
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).ok()?;
        // SAFETY: `request` is a whole `ifreq` that points to a whole `ethtool_cmd`.
        let status =
            unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
        let speed = command[7] << 16 | command[3] & 0xffff;
        (status == 0 && !matches!(speed, 0 | 0xffff | u32::MAX)).then_some(speed)
    }
}

fn is_nic(folder: &Path) -> bool {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    if let Ok(driver) = fs::read_link(folder.join("device/driver")) {
        // Without this, virtio releases a packet from its socket before sending it.
        let holds_packets = || read("/sys/module/virtio_net/parameters/napi_tx".as_ref()) == "Y\n";
        return !driver.ends_with("virtio_net") || holds_packets();
    }
    // A bond or a VLAN passes every packet down. A bridge or a macvlan may deliver it on this host.
    let passes_down = |line: &str| matches!(line, "DEVTYPE=bond" | "DEVTYPE=vlan");
    let is_lower =
        |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"lower_");
    let mut lower = folder.read_dir().into_iter().flatten().flatten().filter(is_lower).peekable();
    read(&folder.join("uevent")).lines().any(passes_down)
        && lower.peek().is_some()
        && lower.all(|entry| is_nic(&entry.path()))
}

/// Every address of every interface.
pub fn subnets() -> Result<Vec<Subnet>> {
    Ok(list()?.into_iter().flat_map(|interface| interface.subnets).collect())
}

/// Every interface, with or without an address, in the kernel's order.
pub fn list() -> Result<Vec<Interface>> {
    let mut first = ptr::null_mut();
    // SAFETY: `first` is a valid place for the head of the list.
    if unsafe { libc::getifaddrs(&mut first) } != 0 {
        return Err(io::Error::last_os_error()).context(|| "cannot list the network interfaces");
    }
    let mut interfaces: Vec<Interface> = Vec::new();
    let mut next = first;
    // SAFETY: the list and all that it points to stay valid until `freeifaddrs`.
    unsafe {
        while let Some(entry) = next.as_ref() {
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy();
            let known = interfaces.iter().position(|known| known.name == name);
            let position = known.unwrap_or(interfaces.len());
            if known.is_none() {
                let has = |flag: libc::c_int| entry.ifa_flags & flag as u32 != 0;
                interfaces.push(Interface {
                    name: name.into_owned(),
                    index: libc::if_nametoindex(entry.ifa_name),
                    running: has(libc::IFF_RUNNING),
                    loopback: has(libc::IFF_LOOPBACK),
                    is_holder: has(libc::IFF_LOOPBACK)
                        || (has(libc::IFF_NOARP) && has(libc::IFF_BROADCAST)),
                    ..Interface::default()
                });
            }
            let interface = &mut interfaces[position];
            let subnet = ip_of(entry.ifa_addr).zip(ip_of(entry.ifa_netmask));
            interface.subnets.extend(subnet.map(|(address, mask)| Subnet { address, mask }));
            next = entry.ifa_next;
        }
        libc::freeifaddrs(first);
    }
    Ok(interfaces)
}

/// # Safety
/// `address` must be null, or point to a whole socket address of the family that it names.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: it is null, or points to a socket address of the family that it names.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                Some((*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                Some((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn only_cards_and_what_passes_everything_down_to_them_are_nics() {
        let root = std::env::temp_dir().join(format!("weft-nics-{}", std::process::id()));
        for (name, kind, lower, expected) in [
            ("eth0", "card", &[][..], true),
            ("veth0", "", &[], false),
            ("bond0", "bond", &["eth0"], true),
            ("bond0.5", "vlan", &["bond0"], true),
            ("bond1", "bond", &["eth0", "veth0"], false),
            ("in-a-pod", "vlan", &[], false),
            ("br0", "bridge", &["eth0"], false),
        ] {
            let folder = root.join(name);
            fs::create_dir_all(folder.join("device")).unwrap();
            fs::write(folder.join("uevent"), format!("DEVTYPE={kind}\n")).unwrap();
            if kind == "card" {
                symlink("../drivers/mlx5_core", folder.join("device/driver")).unwrap();
            }
            for lower in lower {
                symlink(root.join(lower), folder.join(format!("lower_{lower}"))).unwrap();
            }
            assert_eq!(is_nic(&folder), expected, "{name}");
        }
        fs::remove_dir_all(root).unwrap();
    }
}
