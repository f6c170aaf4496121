//! The devices that one end uses for a peer, and where they listen.

use crate::host::Host;
use crate::ids::EndpointsId;
use crate::rails::topology::Candidate;
use crate::wire::handshake::{Features, ListenAddress, PeerInfo};
use std::sync::Arc;
use weft_core::fabric::{Fabric, Reach, Tuning};
use weft_core::{DeviceId, Result, descriptors_are_scarce, error, warn};

pub struct LocalEndpoints {
    /// The same for all that have these candidates, in whatever order.
    pub id: EndpointsId,
    /// The device that NCCL chose comes first, unless the peer has no use for its transport.
    pub candidates: Vec<Candidate>,
    /// One for each candidate.
    pub addresses: Vec<ListenAddress>,
    pub tuning: Tuning,
}

impl LocalEndpoints {
    pub fn chosen(&self) -> DeviceId {
        self.candidates[0].device
    }

    /// The devices that share the load.
    pub fn near_devices(&self) -> Vec<DeviceId> {
        self.candidates.iter().filter(|it| it.near && !it.is_fallback).map(|it| it.device).collect()
    }

    /// The addresses in the order of their claim to a place in a handle. The two transports take
    /// turns, since a peer may have only one of them.
    pub fn addresses_by_priority(&self) -> Vec<ListenAddress> {
        let better = self.candidates.iter().filter(|it| !it.is_fallback).count();
        let mut order: Vec<_> = (0..self.addresses.len()).collect();
        order.sort_by_key(|&index| index.checked_sub(better).unwrap_or(index));
        order.into_iter().map(|index| self.addresses[index].clone()).collect()
    }

    /// The pairs of a device and one of the peer's addresses that are of one transport.
    fn pairs<'a>(
        &'a self,
        remotes: &'a [ListenAddress],
    ) -> impl Iterator<Item = (&'a Candidate, &'a ListenAddress)> {
        let all = self
            .candidates
            .iter()
            .flat_map(move |local| remotes.iter().map(move |remote| (local, remote)));
        all.filter(|(local, remote)| local.transport == remote.transport)
    }

    /// The first of the peer's addresses that this end can read, as a person would write it.
    pub fn describe<F: Fabric>(&self, host: &Host<F>, remotes: &[ListenAddress]) -> String {
        match self.pairs(remotes).next() {
            Some((local, remote)) => host.fabric.describe_from(local.device, &remote.address),
            None => format!("an address of {}", remotes[0].transport),
        }
    }

    /// Fails unless the peer that listens at `remotes` has one of this end's transports.
    pub fn check_transports<F: Fabric>(
        &self,
        host: &Host<F>,
        remotes: &[ListenAddress],
    ) -> Result<()> {
        // NCCL does not reduce a device's latency over the ranks, as it does its speed.
        let is_planned_apart = host.fabric.has_job_defaults()
            || host.fabric.devices()[self.chosen()].latency_us != 0.0;
        if self.pairs(remotes).any(|(local, _)| !(local.is_fallback && is_planned_apart)) {
            return Ok(());
        }
        let (ours, theirs) = (host.fabric.name(), remotes[0].transport);
        let is_held_by_gpu = host.fabric.devices()[self.chosen()].reaches_gpu()
            && !self.candidates.iter().any(|it| it.is_fallback);
        let cause = match host.fallback {
            Some(_) if is_planned_apart => {
                format!("NCCL plans differently on {ours}, so a job of both could hang")
            }
            Some(fallback) if is_held_by_gpu => format!(
                "{} may be given GPU memory, which {} cannot reach here",
                host.device_name(self.chosen()),
                fallback.name
            ),
            _ => "one of them has no fallback, because WEFT_TRANSPORT names its transport or \
                  because the fallback cannot reach its GPU memory"
                .into(),
        };
        Err(error!(
            Usage,
            "this host chose the transport {ours} and the peer chose {theirs}; {cause}. Set the \
             same WEFT_TRANSPORT on every host, and run `weft doctor` on both to see why they differ"
        ))
    }

    /// What is of use for the peer that listens at `remotes`. If only the fallback reaches it, its
    /// devices are ordinary rails, with its own message sizes.
    pub fn towards<F: Fabric>(
        self: Arc<Self>,
        host: &Host<F>,
        remotes: &[ListenAddress],
    ) -> Arc<Self> {
        let Some(fallback) = host.fallback else { return self };
        let reaches = |by_fallback: bool| {
            self.pairs(remotes).any(|(local, remote)| {
                local.is_fallback == by_fallback
                    && host.fabric.reach(local.device, &remote.address) != Reach::Never
            })
        };
        if !reaches(false) && reaches(true) {
            let narrowed = self.only(|it| it.is_fallback, fallback.tuning);
            host.fallback_warning.call_once(|| {
                warn!(
                    "{} on this host cannot reach the peer at {}, which chose {}, so such peers are \
                     reached over {}; if that is not meant, compare `weft doctor` on both",
                    host.fabric.name(),
                    narrowed.describe(host, remotes),
                    remotes[0].transport,
                    fallback.name
                );
            });
            narrowed
        } else if host.settings.rails.0 == 1 && reaches(false) {
            // The connection is to stay on the NIC that NCCL chose.
            self.only(|it| !it.is_fallback, self.tuning)
        } else {
            self
        }
    }

    /// With the devices of one transport, which then is no fallback.
    fn only(&self, is_kept: impl Fn(&Candidate) -> bool, tuning: Tuning) -> Arc<Self> {
        let kept = self.candidates.iter().zip(&self.addresses).filter(|(it, _)| is_kept(it));
        let (candidates, addresses) = kept
            .map(|(&it, address)| (Candidate { is_fallback: false, ..it }, address.clone()))
            .unzip();
        Arc::new(Self { id: self.id, candidates, addresses, tuning })
    }

    /// What the other end is told.
    pub fn info<F: Fabric>(&self, host: &Host<F>) -> PeerInfo {
        PeerInfo {
            features: Features::SUPPORTED,
            name: host.name.clone(),
            eager_limit: self.tuning.eager_limit,
            is_short_of_descriptors: descriptors_are_scarce(),
            addresses: self.addresses_by_priority(),
        }
    }
}
