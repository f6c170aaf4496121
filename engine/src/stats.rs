//! The engine's totals for each peer and rail, and their publication.
//!
//! Peers add what they have done to totals that outlive them, so no counter goes back when a
//! connection closes. Publishing reads only the totals, and takes no peer's lock.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use weft_core::{Device, Env, info, lock};
use weft_metrics::{Encoder, Flow, Page, Rail};

/// A launcher that runs under another comes before it.
const RANK_VARIABLES: [&str; 5] =
    ["RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];
/// A process whose peers come and go for months must not grow for ever. Later peers share one name.
const MAX_PEERS: usize = 16_384;
const LATER_PEERS: &str = "others";

/// The totals for one peer.
pub struct PeerStats {
    /// The sending connections, then the receiving ones.
    pub flows: [Flow; 2],
    /// By local device.
    pub rails: Box<[Rail]>,
}

#[derive(Default)]
struct Publisher {
    encoder: Encoder,
    page: Page,
    has_failed: bool,
}

pub struct Stats {
    // The locks nest in this order, with that of a peer's totals innermost.
    publisher: Mutex<Publisher>,
    peers: Mutex<BTreeMap<String, Arc<Mutex<PeerStats>>>>,
    rank: Option<u32>,
    transport: &'static str,
    devices: Vec<String>,
}

impl Stats {
    pub fn new(env: &Env, transport: &'static str, devices: &[Device]) -> Self {
        Self {
            publisher: Mutex::default(),
            peers: Mutex::default(),
            rank: RANK_VARIABLES.iter().find_map(|name| env.get(name)?.parse().ok()),
            transport,
            devices: devices.iter().map(|device| device.name.clone()).collect(),
        }
    }

    /// The totals of `peer`, made if need be.
    pub fn of_peer(&self, peer: &str) -> Arc<Mutex<PeerStats>> {
        let mut peers = lock(&self.peers);
        let has_place = peers.len() < MAX_PEERS || peers.contains_key(peer);
        let open = || {
            let rails = vec![Rail::default(); self.devices.len()].into();
            Arc::new(Mutex::new(PeerStats { flows: Default::default(), rails }))
        };
        let name = if has_place { peer } else { LATER_PEERS };
        Arc::clone(peers.entry(name.into()).or_insert_with(open))
    }

    /// Rewrites the engine's page. A job never fails for want of it.
    pub fn publish(&self) {
        let Publisher { encoder, page, has_failed } = &mut *lock(&self.publisher);
        encoder.begin(self.rank, self.transport);
        for (peer, totals) in &*lock(&self.peers) {
            let PeerStats { flows, rails } = &mut *lock(totals);
            let rails = self.devices.iter().map(String::as_str).zip(&**rails);
            encoder.peer(peer, flows, rails.filter(|(_, rail)| **rail != Rail::default()));
            // A connection that still waits says so again before the next snapshot.
            flows.iter_mut().for_each(|flow| flow.oldest = None);
        }
        if let Err(cause) = page.publish(encoder.finish())
            && !std::mem::replace(has_failed, true)
        {
            info!("cannot publish the counters for `weft top` and `weft metrics`: {cause}");
        }
    }
}
