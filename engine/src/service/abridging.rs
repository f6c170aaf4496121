//! Makes room in a handle for an address of each of two transports.

use crate::endpoints::LocalEndpoints;
use crate::host::Host;
use crate::wire::handle::HandleInfo;
use crate::wire::handshake::ListenAddress;
use weft_core::fabric::{Address, Fabric, Reach};

/// The addresses for a handle. A peer may have only one of the transports, so the first of each must
/// fit. Failing that they are cut short, the fallback's for preference.
pub fn addresses_for_handle<F: Fabric>(
    host: &Host<F>,
    endpoints: &LocalEndpoints,
) -> Vec<ListenAddress> {
    let mut addresses = endpoints.addresses_by_priority();
    let first_fallback = endpoints.candidates.iter().position(|it| it.is_fallback);
    if let Some(fallback @ 1..) = first_fallback
        && !HandleInfo::has_room_for(&addresses[..2])
    {
        let [ours, fallbacks] = [0, fallback].map(|index| forms(host, endpoints, index));
        let mut pairs = ours
            .iter()
            .flat_map(|first| fallbacks.iter().map(|second| [first.clone(), second.clone()]));
        if let Some(pair) = pairs.find(|pair| HandleInfo::has_room_for(pair)) {
            addresses[..2].clone_from_slice(&pair);
        }
    }
    addresses
}

/// One address, and then each start of it that its fabric reads as the same listener, longest first.
/// A fabric that lists several ways to a listener puts the best first.
fn forms<F: Fabric>(
    host: &Host<F>,
    endpoints: &LocalEndpoints,
    index: usize,
) -> Vec<ListenAddress> {
    let (device, whole) = (endpoints.candidates[index].device, &endpoints.addresses[index]);
    let (bytes, description) =
        (whole.address.bytes(), host.fabric.describe_from(device, &whole.address));
    let is_same_listener = |start: &Address| {
        host.fabric.reach(device, start) != Reach::Never
            && host.fabric.describe_from(device, start) == description
    };
    let starts = (1..bytes.len()).rev().filter_map(|len| Address::new(&bytes[..len]).ok());
    let shorter =
        starts.filter(is_same_listener).map(|address| ListenAddress { address, ..whole.clone() });
    [whole.clone()].into_iter().chain(shorter).collect()
}
