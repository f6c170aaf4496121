//! A peer's lock, between a caller and the service thread.

use super::race;
use crate::explore::{check, require};
use crate::peer_lock::PeerLock;
use crate::sync::{AtomicBool, Mutex, lock};
use std::sync::atomic::Ordering::Relaxed;

#[test]
fn a_visit_that_finds_the_lock_taken_is_made_by_the_next_call() {
    /// Whether the peer has seen the arrival, and whether there is one. Loom finds stale reads only
    /// in its own types, so relaxed atomics stand for the plain data behind each lock.
    type Shared = (PeerLock<AtomicBool>, Mutex<AtomicBool>);
    fn visit(has_seen: &AtomicBool, has_arrived: &Mutex<AtomicBool>) {
        has_seen.store(lock(has_arrived).load(Relaxed), Relaxed);
    }
    fn call((peer, has_arrived): &Shared) -> bool {
        peer.lock_and_catch_up(|has_seen| visit(has_seen, has_arrived)).load(Relaxed)
    }
    fn arrive((peer, has_arrived): &Shared) {
        lock(has_arrived).store(true, Relaxed);
        if let Some(has_seen) = peer.try_lock_or_defer() {
            visit(&has_seen, has_arrived);
        }
    }
    check(|| {
        let shared: Shared = (PeerLock::new(false.into()), AtomicBool::from(false).into());
        // An earlier visit is already deferred, so the caller's first call makes it.
        let held = shared.0.lock();
        let is_deferred = shared.0.try_lock_or_defer().is_none();
        drop(held);
        let (shared, (), _) = race(shared, arrive, call);
        assert!(is_deferred);
        require(call(&shared), "the next call has seen the arrival");
    });
}
