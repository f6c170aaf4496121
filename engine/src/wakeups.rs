//! How other threads get the service thread's attention.

use crate::clock::FAST_POLL;
use crate::poller::{PeerKey, Poller};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use weft_core::lock;

/// Its lock is the innermost of all.
#[derive(Default)]
pub struct Wakeups(Mutex<Requests>);

#[derive(Default)]
struct Requests {
    /// Present while the thread runs.
    poller: Option<Arc<Poller>>,
    peers: Vec<PeerKey>,
    fast_poll_until: Duration,
    next_key: u64,
}

impl Requests {
    fn notify(&self) {
        self.poller.iter().for_each(|poller| poller.notify());
    }
}

impl Wakeups {
    pub fn set_poller(&self, poller: Option<Arc<Poller>>) {
        lock(&self.0).poller = poller;
    }

    pub fn new_key(&self) -> PeerKey {
        let mut requests = lock(&self.0);
        requests.next_key += 1;
        PeerKey(requests.next_key)
    }

    /// Has `peer` visited at once.
    pub fn wake(&self, peer: PeerKey) {
        let mut requests = lock(&self.0);
        if requests.peers.is_empty() {
            requests.notify();
        }
        if requests.peers.last() != Some(&peer) {
            requests.peers.push(peer);
        }
    }

    /// Has the thread look again at what it is waiting for.
    pub fn notify(&self) {
        lock(&self.0).notify();
    }

    /// Moves the peers that have been woken to `peers`.
    pub fn take(&self, peers: &mut Vec<PeerKey>) {
        peers.append(&mut lock(&self.0).peers);
    }

    /// Calls are expected, so whatever cannot announce them is polled often for a while.
    pub fn request_fast_poll(&self, now: Duration) {
        let mut requests = lock(&self.0);
        if std::mem::replace(&mut requests.fast_poll_until, now + FAST_POLL) <= now {
            requests.notify();
        }
    }

    pub fn is_polling_fast(&self, now: Duration) -> bool {
        now < lock(&self.0).fast_poll_until
    }
}
