//! Pairs this host's devices with the peer's addresses.

use super::topology::Candidate;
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
    /// planned after all others.
    pub is_fallback: bool,
}

/// Extends `routes`, up to `limit`, so that as many devices of both hosts as possible have a rail.
/// Both lists start with the device that NCCL chose.
pub fn extend(
    routes: &mut Vec<Route>,
    limit: usize,
    locals: &[Candidate],
    remotes: &[ListenAddress],
    reach: impl Fn(DeviceId, &Address) -> Reach,
) {
    // Planes need not be cabled to each other, and their addresses need not show that.
    let within_plane = |local: Candidate, remote: &ListenAddress| match (local.plane, remote.plane)
    {
        (Some(own), Some(theirs)) if own != theirs => Reach::Never,
        _ => reach(local.device, &remote.address),
    };
    add_pairs(routes, limit, locals, remotes, within_plane);
    // NCCL heeds planes only in its rings and trees, and its own transport tries what it is given.
    if routes.is_empty() {
        add_pairs(routes, 1, locals, remotes, |local, remote| reach(local.device, &remote.address));
    }
}

fn add_pairs(
    routes: &mut Vec<Route>,
    limit: usize,
    locals: &[Candidate],
    remotes: &[ListenAddress],
    reach: impl Fn(Candidate, &ListenAddress) -> Reach,
) {
    let mut pairs: Vec<_> = (0..locals.len())
        .flat_map(|local| (0..remotes.len()).map(move |remote| (local, remote)))
        .collect();
    pairs.sort_by_key(|&(local, remote)| (local.abs_diff(remote), local));
    // Each pass takes the pairs that reach this well and have this many ends without a rail.
    // A routed pair with one new end may well repeat another's path, so it is only ever a spare.
    let passes = [(Reach::Direct, 2), (Reach::Direct, 1), (Reach::Routed, 2), (Reach::Routed, 1)];
    for (near, passes) in [(true, &passes[..3]), (false, &passes[..])] {
        for &(wanted, new_ends) in passes {
            for &(local, remote) in &pairs {
                let (local, remote) = (locals[local], &remotes[remote]);
                let device = local.device;
                let new = usize::from(routes.iter().all(|route| route.device != device))
                    + usize::from(routes.iter().all(|route| route.peer != remote.address));
                if routes.len() < limit
                    && new >= new_ends
                    && (!near || (local.near && remote.near))
                    && reach(local, remote) == wanted
                {
                    let peer = remote.address.clone();
                    routes.push(Route { device, peer, near, is_fallback: false });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Devices and remote addresses are named by their subnet; a capital is near. A rail reads `device remote`,
    /// with `+` between if it is near.
    fn plan(locals: &str, remotes: &str) -> String {
        let near = |name: u8| name.is_ascii_uppercase();
        let candidate = |(device, name)| Candidate { device, near: near(name), plane: None };
        let remote = |(index, name): (usize, u8)| ListenAddress {
            address: Address::new(&[name, index as u8]).unwrap(),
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
        extend(&mut routes, 8, &candidates, &remotes, reach);
        let text = |r: &Route| {
            format!("{}{}{}", r.device, if r.near { '+' } else { '-' }, r.peer.bytes()[1])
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
    fn a_routed_choice_is_honoured_with_direct_spares() {
        assert_eq!(plan("Ab", "Ba"), "0+0 0-1 1-0");
    }
}
