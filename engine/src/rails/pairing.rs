//! Pairs this host's devices with the peer's addresses.

use super::topology::Candidate;
use crate::ids::MAX_RAILS;
use crate::wire::handshake::ListenAddress;
use weft_core::DeviceId;
use weft_core::fabric::{Address, Reach};

/// The two ends of a rail.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub device: DeviceId,
    pub peer: Address,
    /// It shares the load. Otherwise it is a spare.
    pub near: bool,
    /// It is of the lesser of two fabrics that both hosts have. Such a route is never `near`, and is
    /// planned after the others that are known at the time.
    pub is_fallback: bool,
}

/// How many routes there may be once the near ones are added, and once the spares are.
#[derive(Clone, Copy)]
struct Limits {
    near: usize,
    spare: usize,
}

impl Limits {
    fn both(limit: usize) -> Self {
        Self { near: limit, spare: limit }
    }
}

/// Extends `routes` so that as many devices of both hosts as possible have a rail. Both lists start
/// with the device that NCCL chose. Fallbacks do not count towards `limit`.
pub fn extend(
    routes: &mut Vec<Route>,
    limit: usize,
    locals: &[Candidate],
    remotes: &[ListenAddress],
    reach: impl Fn(DeviceId, &Address) -> Reach,
) {
    routes.iter_mut().for_each(|route| complete_address(route, locals, remotes));
    let reach = |local: Candidate, remote: &ListenAddress| reach(local.device, &remote.address);
    let (fallbacks, locals): (Vec<_>, Vec<_>) = locals.iter().partition(|it| it.is_fallback);
    let mut last_resorts: Vec<_> = routes.iter().filter(|it| it.is_fallback).cloned().collect();
    let planned = last_resorts.len();
    // The first is the likeliest to outlive the other fabric, even if it shares no subnet.
    add_pairs(
        &mut last_resorts,
        Limits::both(1),
        &fallbacks[..fallbacks.len().min(1)],
        remotes,
        reach,
    );
    add_pairs(&mut last_resorts, Limits::both(MAX_RAILS), &fallbacks, remotes, reach);
    let leaving_room_for = |wanted: usize| {
        let unplanned = wanted.min(last_resorts.len()).saturating_sub(planned);
        (limit + planned).min(MAX_RAILS - unplanned)
    };
    // Only one fallback may take the place of a rail that would carry load.
    let limits = Limits { near: leaving_room_for(1), spare: leaving_room_for(2) };

    // Planes need not be cabled to each other, and their addresses need not show that.
    let within_plane = |local: Candidate, remote: &ListenAddress| match (local.plane, remote.plane)
    {
        (Some(own), Some(theirs)) if own != theirs => Reach::Never,
        _ => reach(local, remote),
    };
    add_pairs(routes, limits, &locals, remotes, within_plane);
    // NCCL heeds planes only in its rings and trees, and its own transport tries what it is given.
    if routes.is_empty() {
        add_pairs(routes, Limits::both(1), &locals, remotes, reach);
    }
    let room = MAX_RAILS - routes.len();
    routes.extend(last_resorts.drain(planned..).take(room));
}

/// A handle may have had room only for the start of an address.
fn complete_address(route: &mut Route, locals: &[Candidate], remotes: &[ListenAddress]) {
    let transport = locals.iter().find(|it| it.device == route.device).map(|it| it.transport);
    let alike = remotes.iter().filter(|it| Some(it.transport) == transport).map(|it| &it.address);
    let wholes = alike.filter(|address| address.bytes().starts_with(route.peer.bytes()));
    if let Some(whole) = wholes.min_by_key(|address| address.bytes().len()) {
        route.peer = whole.clone();
    }
}

/// `locals` are of one transport.
fn add_pairs(
    routes: &mut Vec<Route>,
    limits: Limits,
    locals: &[Candidate],
    remotes: &[ListenAddress],
    reach: impl Fn(Candidate, &ListenAddress) -> Reach,
) {
    let Some(&Candidate { transport, is_fallback, .. }) = locals.first() else { return };
    let remotes: Vec<_> = remotes.iter().filter(|it| it.transport == transport).collect();
    let mut pairs: Vec<_> = (0..locals.len())
        .flat_map(|local| (0..remotes.len()).map(move |remote| (local, remote)))
        .collect();
    pairs.sort_by_key(|&(local, remote)| (local.abs_diff(remote), local));
    // Each pass takes the pairs that reach this well and have this many ends without a rail.
    // A routed pair with one new end may well repeat another's path, so it is only ever a spare.
    let passes = [(Reach::Direct, 2), (Reach::Direct, 1), (Reach::Routed, 2), (Reach::Routed, 1)];
    for (near, limit, passes) in
        [(true, limits.near, &passes[..3]), (false, limits.spare, &passes[..])]
    {
        for &(wanted, new_ends) in passes {
            for &(local, remote) in &pairs {
                let (local, remote) = (locals[local], remotes[remote]);
                let device = local.device;
                let new = usize::from(routes.iter().all(|route| route.device != device))
                    + usize::from(routes.iter().all(|route| route.peer != remote.address));
                if routes.len() < limit
                    && new >= new_ends
                    && (!near || (local.near && remote.near))
                    && reach(local, remote) == wanted
                {
                    let peer = remote.address.clone();
                    routes.push(Route { device, peer, near: near && !is_fallback, is_fallback });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::transport_name::TransportName;

    fn plan(locals: &str, remotes: &str) -> String {
        plan_within(MAX_RAILS, locals, remotes)
    }

    /// Devices and remote addresses are named by their subnet; a capital is near, and a digit is of
    /// the fallback. A rail reads `device remote`, with `+` between if it is near and `~` if it is
    /// a fallback.
    fn plan_within(limit: usize, locals: &str, remotes: &str) -> String {
        let near = |name: u8| !name.is_ascii_lowercase();
        let transport =
            |name: u8| TransportName::new(if name.is_ascii_digit() { "tcp" } else { "verbs" });
        let candidate = |(device, name)| Candidate {
            device,
            transport: transport(name),
            near: near(name),
            is_fallback: name.is_ascii_digit(),
            plane: None,
        };
        let remote = |(index, name): (usize, u8)| ListenAddress {
            address: Address::new(&[name, index as u8]).unwrap(),
            transport: transport(name),
            near: near(name),
            plane: None,
        };
        let reach = |device: usize, peer: &Address| {
            let direct = locals.as_bytes()[device].eq_ignore_ascii_case(&peer.bytes()[0]);
            if direct { Reach::Direct } else { Reach::Routed }
        };
        let candidates: Vec<_> = locals.bytes().enumerate().map(candidate).collect();
        let remotes: Vec<_> = remotes.bytes().enumerate().map(remote).collect();
        let mut routes = Vec::new();
        extend(&mut routes, limit, &candidates, &remotes, reach);
        let planned = routes.clone();
        extend(&mut routes, limit, &candidates, &remotes, reach);
        assert_eq!(routes, planned, "a second look at the same addresses changed the plan");
        let text = |r: &Route| {
            let sign = match (r.near, r.is_fallback) {
                (true, false) => '+',
                (false, false) => '-',
                (false, true) => '~',
                (true, true) => panic!("a fallback is near"),
            };
            format!("{}{sign}{}", r.device, r.peer.bytes()[1])
        };
        routes.iter().map(text).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn pairs_follow_subnets_when_the_ends_chose_differently() {
        assert_eq!(plan("AB", "BA"), "0+1 1+0");
    }

    #[test]
    fn devices_on_one_subnet_pair_in_order() {
        assert_eq!(plan("AA", "AA"), "0+0 1+1");
    }

    #[test]
    fn hosts_may_have_different_numbers_of_rails() {
        assert_eq!(plan("AAA", "AA"), "0+0 1+1 2+1");
        assert_eq!(plan("AB", "A"), "0+0 1-0");
    }

    #[test]
    fn fallbacks_come_last_and_join_only_their_own_kind() {
        assert_eq!(plan("Ab12", "A1b2"), "0+0 1-2 2~1 3~3");
        assert_eq!(plan("Ab12", "Ab"), "0+0 1-1");
        assert_eq!(plan("Ab", "A1b2"), "0+0 1-2");
    }

    #[test]
    fn a_host_with_eight_nics_keeps_room_for_fallbacks() {
        assert_eq!(plan("Abcdefgh123", "Abcdefgh123"), "0+0 1-1 2-2 3-3 4-4 5-5 8~8 9~9");
        assert_eq!(plan("ABCDEFGH123", "ABCDEFGH123"), "0+0 1+1 2+2 3+3 4+4 5+5 6+6 8~8");
        assert_eq!(plan("Abcdefgh123", "Abcdefgh").split(' ').count(), MAX_RAILS);
    }

    #[test]
    fn the_first_fallback_has_a_route_even_if_others_are_more_direct() {
        assert!(plan("Abcdefgh123", "Abcdefgh423").ends_with("5-5 8~8 9~9"));
    }

    #[test]
    fn fallbacks_cost_no_rail_under_a_lower_limit() {
        assert_eq!(plan_within(2, "AB1", "AB1"), "0+0 1+1 2~2");
    }

    #[test]
    fn a_routed_choice_is_honoured_with_direct_spares() {
        assert_eq!(plan("Ab", "Ba"), "0+0 0-1 1-0");
    }
}
