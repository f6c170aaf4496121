//! The engine's totals for each peer and rail, and their publication.
//!
//! Connections add what they have done to their peer's account, which outlives them, so no counter
//! goes back when one closes. Publishing reads only the accounts, and takes no connection's lock.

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
pub struct Account {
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

pub struct Ledger {
    // The locks nest in this order, with an account's innermost.
    publisher: Mutex<Publisher>,
    accounts: Mutex<BTreeMap<String, Arc<Mutex<Account>>>>,
    rank: Option<u32>,
    transport: &'static str,
    devices: Vec<String>,
}

impl Ledger {
    pub fn new(env: &Env, transport: &'static str, devices: &[Device]) -> Self {
        Self {
            publisher: Mutex::default(),
            accounts: Mutex::default(),
            rank: RANK_VARIABLES.iter().find_map(|name| env.get(name)?.parse().ok()),
            transport,
            devices: devices.iter().map(|device| device.name.clone()).collect(),
        }
    }

    /// The account of `peer`, opened if need be.
    pub fn account(&self, peer: &str) -> Arc<Mutex<Account>> {
        let mut accounts = lock(&self.accounts);
        let has_place = accounts.len() < MAX_PEERS || accounts.contains_key(peer);
        let open = || {
            let rails = vec![Rail::default(); self.devices.len()].into();
            Arc::new(Mutex::new(Account { flows: Default::default(), rails }))
        };
        let name = if has_place { peer } else { LATER_PEERS };
        Arc::clone(accounts.entry(name.into()).or_insert_with(open))
    }

    /// Rewrites the engine's page. A job never fails for want of it.
    pub fn publish(&self) {
        let Publisher { encoder, page, has_failed } = &mut *lock(&self.publisher);
        encoder.begin(self.rank, self.transport);
        for (peer, account) in &*lock(&self.accounts) {
            let Account { flows, rails } = &mut *lock(account);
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
