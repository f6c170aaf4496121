//! An engine's peers, and when each is next due a visit.

use crate::clock::{FAST_TICK, TICK};
use crate::poller::PeerKey;
use crate::serviced::{NextVisit, Serviced};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;
use std::time::Duration;

struct Scheduled {
    peer: Arc<dyn Serviced>,
    due: Option<Duration>,
    /// A note would not wake the service thread.
    is_unarmed: bool,
}

#[derive(Default)]
pub struct Schedule {
    peers: BTreeMap<PeerKey, Scheduled>,
    /// A timer that is no longer its peer's `due` is dropped when it expires.
    timers: BinaryHeap<Reverse<(Duration, PeerKey)>>,
}

/// The next multiple of `period`. All peers tick together, so the thread wakes once for all.
pub fn next_multiple(period: Duration, now: Duration) -> Duration {
    now + period - Duration::from_nanos((now.as_nanos() % period.as_nanos()) as u64)
}

impl Schedule {
    pub fn is_empty(&self) -> bool {
        self.peers.is_empty()
    }

    pub fn all(&self) -> Vec<Arc<dyn Serviced>> {
        self.peers.values().map(|scheduled| Arc::clone(&scheduled.peer)).collect()
    }

    pub fn get(&self, key: PeerKey) -> Option<Arc<dyn Serviced>> {
        self.peers.get(&key).map(|scheduled| Arc::clone(&scheduled.peer))
    }

    /// It gets no visit until it is woken.
    pub fn insert(&mut self, peer: Arc<dyn Serviced>) {
        self.peers.insert(peer.key(), Scheduled { peer, due: None, is_unarmed: true });
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.timers.peek().map(|Reverse((due, _))| *due)
    }

    pub fn take_due(&mut self, now: Duration, keys: &mut Vec<PeerKey>) {
        while let Some(&Reverse((due, key))) = self.timers.peek().filter(|timer| timer.0.0 <= now) {
            self.timers.pop();
            let scheduled = self.peers.get_mut(&key);
            if scheduled.and_then(|it| it.due.take_if(|at| *at == due)).is_some() {
                keys.push(key);
            }
        }
    }

    pub fn unarmed(&self) -> impl Iterator<Item = PeerKey> {
        self.peers.iter().filter(|(_, scheduled)| scheduled.is_unarmed).map(|(&key, _)| key)
    }

    pub fn reschedule(&mut self, key: PeerKey, next: NextVisit, now: Duration) {
        let Some(scheduled) = self.peers.get_mut(&key) else { return };
        let due = match next {
            NextVisit::FastTick => Some(next_multiple(FAST_TICK, now)),
            NextVisit::Tick { .. } => Some(next_multiple(TICK, now)),
            NextVisit::Never => None,
            NextVisit::Retired => return drop(self.peers.remove(&key)),
        };
        scheduled.is_unarmed = next == NextVisit::Tick { is_armed: false };
        if std::mem::replace(&mut scheduled.due, due) != due {
            self.timers.extend(due.map(|due| Reverse((due, key))));
        }
    }
}
