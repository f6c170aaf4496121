//! The devices that one end uses for a peer, and where they listen.

use crate::host::Host;
use crate::ids::EndpointsId;
use crate::rails::topology::Candidate;
use crate::wire::handshake::{Features, ListenAddress, PeerInfo};
use weft_core::fabric::Fabric;
use weft_core::{DeviceId, descriptors_are_scarce};

pub struct LocalEndpoints {
    /// The same for all that have these candidates, in whatever order.
    pub id: EndpointsId,
    /// The device that NCCL chose comes first.
    pub candidates: Vec<Candidate>,
    /// One for each candidate.
    pub addresses: Vec<ListenAddress>,
}

impl LocalEndpoints {
    pub fn chosen(&self) -> DeviceId {
        self.candidates[0].device
    }

    /// The devices that share the load.
    pub fn near_devices(&self) -> Vec<DeviceId> {
        self.candidates.iter().filter(|it| it.near).map(|it| it.device).collect()
    }

    /// What the other end is told.
    pub fn info<F: Fabric>(&self, host: &Host<F>) -> PeerInfo {
        PeerInfo {
            features: Features::SUPPORTED,
            name: host.name.clone(),
            eager_limit: host.tuning.eager_limit,
            is_short_of_descriptors: descriptors_are_scarce(),
            addresses: self.addresses.clone(),
        }
    }
}
