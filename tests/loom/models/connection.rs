//! The engine's connection cell, between the caller and the service thread.

use super::race;
use crate::deferring::DeferringLock;
use crate::explore::{check, require};
use crate::flags::Flags;
use crate::sync::{Mutex, lock};

#[test]
fn a_connection_is_not_finished_while_a_link_is_closing() {
    check(|| {
        let flags = Flags::new();
        flags.close();
        let fail = |flags: &Flags| {
            flags.set_has_closing_links(true);
            flags.end();
        };
        let (_, (), is_finished) = race(flags, fail, Flags::is_finished);
        require(!is_finished, "the closing link keeps it unfinished");
    });
}

#[test]
fn an_arrival_is_taken_or_leaves_the_connection_unsettled() {
    check(|| {
        let (shared, (), is_taken) = race(
            (Flags::new(), Mutex::from(false)),
            |(flags, has_arrived)| {
                *lock(has_arrived) = true;
                flags.set_unsettled(true);
            },
            |(flags, has_arrived)| {
                flags.set_unsettled(false);
                *lock(has_arrived)
            },
        );
        require(is_taken || shared.0.wants_visits(), "the arrival is taken, or will be");
    });
}

#[test]
fn a_visit_that_finds_the_lock_taken_is_made_by_the_next_call() {
    /// Whether the end has seen the arrival, and whether there is one.
    type Shared = (DeferringLock<bool>, Mutex<bool>);
    fn call((end, has_arrived): &Shared) -> bool {
        *end.lock(|has_seen| *has_seen = *lock(has_arrived))
    }
    fn visit((end, has_arrived): &Shared) {
        if let Ok(mut has_seen) = end.try_lock_or_defer() {
            *has_seen = *lock(has_arrived);
        }
    }
    check(|| {
        let shared = (DeferringLock::new(false), Mutex::from(false));
        // An earlier visit is already deferred, so the caller's first call makes it.
        let held = lock(&shared.0.mutex);
        let is_deferred = shared.0.try_lock_or_defer().is_err();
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
