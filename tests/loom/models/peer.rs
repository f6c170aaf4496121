//! A peer's lock, between a caller and the service thread.

use super::race;
use crate::explore::{check, require};
use crate::peer_lock::PeerLock;
use crate::sync::{Mutex, lock};

#[test]
fn a_visit_that_finds_the_lock_taken_is_made_by_the_next_call() {
    /// Whether the peer has seen the arrival, and whether there is one.
    type Shared = (PeerLock<bool>, Mutex<bool>);
    fn call((peer, has_arrived): &Shared) -> bool {
        *peer.lock_and_catch_up(|has_seen| *has_seen = *lock(has_arrived))
    }
    fn visit((peer, has_arrived): &Shared) {
        if let Some(mut has_seen) = peer.try_lock_or_defer() {
            *has_seen = *lock(has_arrived);
        }
    }
    check(|| {
        let shared = (PeerLock::new(false), Mutex::from(false));
        // An earlier visit is already deferred, so the caller's first call makes it.
        let held = shared.0.lock();
        let is_deferred = shared.0.try_lock_or_defer().is_none();
        drop(held);
        let arrive = |shared: &Shared| {
            *lock(&shared.1) = true;
            visit(shared);
        };
        let (shared, (), _) = race(shared, arrive, call);
        assert!(is_deferred);
        require(call(&shared), "the next call has seen the arrival");
    });
}
