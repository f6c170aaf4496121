//! This host's addresses, and which of them each device offers to its peers.

use crate::address::Offer;
use crate::interfaces::{self, Interface, is_link_local, is_scoped};
use crate::route;
use crate::selection::{self, Purpose, Selection};
use crate::settings::Settings;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::OnceLock;
use weft_core::{DeviceId, Env, Report, Result, descriptors_are_scarce};

/// About what NCCL's handle has for the addresses of all devices.
const HANDLE_ROOM: usize = 90;
/// What the engine adds to each of them.
const ENTRY_OVERHEAD: usize = 3;
/// The engine tells a peer of no more devices than this.
const MOST_RAILS: usize = 8;
const LONGEST_OFFER: usize = 72;
/// Verbs puts two of these and a GID in one address.
const LONGEST_SIDE_CHANNEL_OFFER: usize = 30;

/// An address that a device listens on.
#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub ip: IpAddr,
    /// The interface that has the address.
    pub interface: &'a Interface,
    /// See [`Offer::detours`].
    pub is_detour: bool,
}

pub fn offer_of(bindings: &[Binding<'_>], port: u16) -> Offer {
    let list = |is_detour| {
        bindings.iter().filter(|it| it.is_detour == is_detour).map(|it| it.ip).collect()
    };
    Offer { port, addresses: list(false), detours: list(true) }
}

fn bindings_of(interface: &Interface) -> impl Iterator<Item = Binding<'_>> {
    interface.addresses().map(move |ip| Binding { ip, interface, is_detour: false })
}

fn detour_to(interface: &Interface) -> Binding<'_> {
    Binding { ip: interface.subnet().address, interface, is_detour: true }
}

/// Appends those of `more` that are new, and that keep the offer within `room` bytes.
fn add_those_that_fit<'a>(
    bindings: &mut Vec<Binding<'a>>,
    more: impl IntoIterator<Item = Binding<'a>>,
    room: usize,
) {
    for binding in more {
        if bindings.iter().all(|known| known.ip != binding.ip) {
            bindings.push(binding);
            if offer_of(bindings, 0).encoded_len() > room {
                bindings.pop();
            }
        }
    }
}

/// The host's interfaces, as they were when the transport was opened.
pub struct Addressing {
    /// All of them, used or not.
    pub(crate) found: Vec<Interface>,
    pub(crate) selection: Selection,
    is_side_channel: bool,
    /// Its listener stands in for the devices that a handle has no room for.
    first_to_listen: OnceLock<DeviceId>,
}

impl Addressing {
    pub(crate) fn discover(
        settings: &Settings,
        env: &Env,
        purpose: Purpose,
        report: &mut Report,
    ) -> Result<Self> {
        let found = interfaces::list()?;
        let selection = selection::choose(&found, settings, env, purpose, report)?;
        let is_side_channel = purpose == Purpose::SideChannel;
        Ok(Self { found, selection, is_side_channel, first_to_listen: OnceLock::new() })
    }

    /// One for each device.
    pub(crate) fn devices(&self) -> &[Interface] {
        &self.selection.devices
    }

    pub(crate) fn holders_of(&self, ip: IpAddr) -> impl Iterator<Item = &Interface> {
        self.found.iter().filter(move |it| it.addresses().any(|own| own == ip))
    }

    /// Whether packets for `ip` stay on this host. An IPv6 link-local address may be on many links.
    pub(crate) fn is_own(&self, ip: IpAddr) -> bool {
        !is_scoped(ip) && self.holders_of(ip).next().is_some()
    }

    pub(crate) fn by_index(&self, index: u32) -> Option<&Interface> {
        self.found.iter().find(|it| it.index == index)
    }

    /// The other NICs on the subnet of `ip`, which the routing table cannot tell from `interface`.
    pub(crate) fn rivals(
        &self,
        interface: &Interface,
        ip: IpAddr,
    ) -> impl Iterator<Item = &Interface> {
        let index = interface.index;
        self.found.iter().filter(move |other| {
            other.index != index && !other.is_holder && !is_scoped(ip) && other.is_on(ip)
        })
    }

    /// The addresses that belong to the host as a whole and may be reached through `interface`.
    pub(crate) fn host_addresses(&self, interface: &Interface) -> Vec<Binding<'_>> {
        // What the user has left out is listened on only for a NIC that has no network of its own.
        let is_uplink = interface.subnets.iter().all(|it| it.is_link_local() || it.is_tiny());
        let holders = self.selection.holders.iter().filter(|holder| {
            !interface.is_holder && (is_uplink || !self.selection.is_unwanted(holder))
        });
        holders.flat_map(bindings_of).collect()
    }

    /// What `interface` must offer: an address on each of its networks.
    fn essentials<'a>(&'a self, interface: &'a Interface) -> Vec<Binding<'a>> {
        let is_first_on_its_subnet = |binding: &Binding<'_>| {
            let first = interface.subnets.iter().find(|subnet| subnet.contains(binding.ip));
            first.is_some_and(|subnet| subnet.address == binding.ip)
        };
        let own = || {
            bindings_of(interface)
                .filter(|it| !is_scoped(it.ip) || interface.is_link_local())
                .filter(is_first_on_its_subnet)
        };
        let (host, room) = (self.host_addresses(interface), self.longest_offer());
        let mut bindings: Vec<_> = bindings_of(interface).take(1).collect();
        // However many there are of one family, the other gets its place.
        for is_ipv6 in [false, true] {
            let is_of_family = |binding: &Binding<'_>| binding.ip.is_ipv6() == is_ipv6;
            let firsts = [own().find(is_of_family), host.iter().copied().find(is_of_family)];
            add_those_that_fit(&mut bindings, firsts.into_iter().flatten(), room);
        }
        if interface.is_link_local() {
            // Nothing says where a cable leads, so it may not be to the caller, or to the NIC of
            // the caller's that the engine has paired it with.
            let (cables, others): (Vec<_>, Vec<_>) =
                self.devices().iter().filter(|it| !it.loopback).partition(|it| it.is_link_local());
            add_those_that_fit(&mut bindings, others.first().copied().map(detour_to), room);
            if cables.len() <= selection::MOST_CABLES {
                let ends = cables.into_iter().flat_map(|cable| bindings_of(cable).take(1));
                add_those_that_fit(&mut bindings, ends, room);
            }
        }
        add_those_that_fit(&mut bindings, own(), room);
        bindings
    }

    fn longest_offer(&self) -> usize {
        if self.is_side_channel { LONGEST_SIDE_CHANNEL_OFFER } else { LONGEST_OFFER }
    }

    /// The addresses that lead to `interface`, the best first. Those that are seldom needed are
    /// offered only where they crowd no other device out of the handle, and their sockets can be
    /// spared.
    pub(crate) fn offered_by<'a>(&'a self, interface: &'a Interface) -> Vec<Binding<'a>> {
        let mut bindings = self.essentials(interface);
        let share = match self.devices().len() {
            _ if descriptors_are_scarce() => 0,
            2.. if self.is_side_channel => 0,
            devices => HANDLE_ROOM / devices.min(MOST_RAILS) - ENTRY_OVERHEAD,
        };
        let (scoped, own): (Vec<_>, Vec<_>) =
            bindings_of(interface).partition(|it| is_scoped(it.ip));
        let rest = [own, self.host_addresses(interface), scoped].concat();
        add_those_that_fit(&mut bindings, rest, share.min(self.longest_offer()));
        bindings
    }

    /// All that `device` listens on.
    pub(crate) fn bindings(&self, device: DeviceId) -> Vec<Binding<'_>> {
        let mut bindings = self.offered_by(&self.devices()[device]);
        if *self.first_to_listen.get_or_init(|| device) == device && self.overflows_the_handle() {
            // The last are the ones that the handle leaves out.
            let others = self.devices().iter().rev().filter(|it| !it.loopback);
            let detours = others.map(detour_to).filter(|it| !is_link_local(it.ip));
            add_those_that_fit(&mut bindings, detours, LONGEST_OFFER);
        }
        bindings
    }

    fn overflows_the_handle(&self) -> bool {
        let entry = |it| offer_of(&self.essentials(it), 0).encoded_len() + ENTRY_OVERHEAD;
        !self.is_side_channel
            && (self.devices().len() > MOST_RAILS
                || self.devices().iter().map(entry).sum::<usize>() > HANDLE_ROOM)
    }

    /// Whether the routing table would send replies from this address through another NIC, although
    /// its own has a way.
    pub(crate) fn needs_pinned_replies(&self, binding: &Binding<'_>) -> bool {
        let Binding { ip, interface, .. } = *binding;
        if interface.is_holder || self.holders_of(ip).count() > 1 {
            return false;
        }
        // These are reserved for documentation, so only a default route leads to them.
        let far_away = match ip {
            IpAddr::V4(_) => IpAddr::from(Ipv4Addr::new(203, 0, 113, 1)),
            IpAddr::V6(_) => Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1).into(),
        };
        let has_losing_default_route = || {
            route::outgoing_interface(ip, far_away) != Some(interface.index)
                && route::through(interface.index, Some(ip), far_away).is_some()
        };
        self.rivals(interface, ip).next().is_some()
            || (!is_link_local(ip) && has_losing_default_route())
    }
}
