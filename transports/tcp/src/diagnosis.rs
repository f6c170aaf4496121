//! Lets `weft doctor` listen and dial just as the transport would.

use crate::address::Offer;
use crate::addressing::Addressing;
use crate::connector::Target;
use crate::interfaces::{Interface, is_scoped};
use crate::route;
use crate::selection::Purpose;
use crate::settings::Settings;
use socket2::{SockAddr, Socket, Type};
use std::net::IpAddr;
use std::time::Duration;
use std::{fs, io};
use weft_core::{Env, Report, Result};

pub use crate::interfaces::Subnet;
pub use crate::misrouting::ARP_REMEDY;

/// An interface that another host might reach.
pub struct Candidate {
    /// Its name.
    pub name: String,
    /// Its own addresses, the best first.
    pub subnets: Vec<Subnet>,
    /// What it would listen on, each with the interface that alone should carry it, if any.
    pub listens: Vec<(SockAddr, Option<String>)>,
}

/// One way from an interface to another host's.
pub struct Trial(Target);

impl Trial {
    /// Opens a connection, and waits for it.
    pub fn connect(&self, timeout: Duration) -> io::Result<Socket> {
        let socket = Socket::new(self.0.peer.domain(), Type::STREAM, None)?;
        self.0.bind(&socket)?;
        socket.connect_timeout(&self.0.peer, timeout)?;
        Ok(socket)
    }
}

/// This host, as the transport sees it.
pub struct Diagnosis {
    addressing: Addressing,
    /// The chosen ones come first.
    interfaces: Vec<Interface>,
}

impl Diagnosis {
    /// It fails where the transport would not open.
    pub fn new(env: &Env) -> Result<Self> {
        let addressing = Addressing::discover(
            &Settings::read(env)?,
            env,
            Purpose::Transport,
            &mut Report::default(),
        )?;
        let mut interfaces = addressing.devices().to_vec();
        let others = addressing.selection.usable.iter().filter(|other| {
            !other.loopback
                && !is_scoped(other.subnet().address)
                && addressing.devices().iter().all(|device| device.name != other.name)
        });
        interfaces.extend(others.cloned());
        Ok(Self { addressing, interfaces })
    }

    /// The chosen interfaces, and then the others that have a routable address.
    pub fn candidates(&self) -> Vec<Candidate> {
        let candidate = |interface: &Interface| {
            let bindings = self.addressing.offered_by(interface).into_iter();
            let own =
                bindings.filter(|it| it.interface.name == interface.name || it.interface.is_holder);
            let listens = own.map(|it| {
                let is_pinned =
                    !it.interface.is_holder && self.addressing.holders_of(it.ip).count() == 1;
                (it.interface.scoped(it.ip, 0), is_pinned.then(|| interface.kernel_name().into()))
            });
            Candidate {
                name: interface.name.clone(),
                subnets: interface.subnets.clone(),
                listens: listens.collect(),
            }
        };
        self.interfaces.iter().map(candidate).collect()
    }

    /// The ways through the interface `name` to a listener, in the transport's order.
    pub fn trials(&self, name: &str, addresses: &[IpAddr], port: u16) -> Vec<Trial> {
        let interface = self.interfaces.iter().find(|it| it.name == name);
        let Some(interface) = interface.filter(|_| !addresses.is_empty()) else {
            return Vec::new();
        };
        let offer = Offer { port, addresses: addresses.into(), detours: Vec::new() };
        let trial = |way| Trial(Target::new(interface, way, port));
        let ways = self.addressing.ways(interface, &offer).into_iter();
        ways.filter(|way| way.kind.is_meant()).map(trial).collect()
    }

    /// A chosen NIC and another on its subnet, if the kernel's settings let them be mixed up.
    pub fn confusable_nics(&self) -> Option<(&str, &str)> {
        let setting = |interface: &Interface, name| {
            let read = |scope| {
                let text = fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/{name}"));
                text.ok()?.trim().parse::<u8>().ok()
            };
            read("all").max(read(interface.kernel_name())).unwrap_or(0)
        };
        // Strict filtering lets in only what comes the way that a reply would leave.
        let has_own_routes = |device: &Interface, subnet: &Subnet| {
            route::outgoing_interface(subnet.address, subnet.neighbour()) == Some(device.index)
        };
        self.addressing.devices().iter().filter(|it| !it.is_holder).find_map(|device| {
            let subnet = device.subnets.iter().find(|it| it.address.is_ipv4())?;
            let mut rivals = self.addressing.rivals(device, subnet.address).filter(|it| it.running);
            let is_filtered = setting(device, "rp_filter") == 1 && !has_own_routes(device, subnet);
            let rival = rivals.find(|rival| {
                is_filtered || ["arp_ignore", "arp_filter"].map(|it| setting(rival, it)) == [0, 0]
            })?;
            Some((device.name.as_str(), rival.name.as_str()))
        })
    }
}
