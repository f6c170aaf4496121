//! TCP's workers beside the thread that polls a link, and a sender beside its peer.

use super::race;
use crate::explore::{check, require};
use crate::handoff::{Found, Handoff};
use crate::revocation_flags::RevocationFlags;
use crate::stream_shared::StreamShared;
use loom::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use weft_core::error;
use weft_core::fabric::Event;

#[test]
fn a_job_is_never_left_to_a_worker_that_has_gone_to_sleep() {
    check(|| {
        let work = |handoff: &Handoff<()>| matches!(handoff.spin(|| None::<()>), Found::Handed(()));
        let (_, is_run, is_taken) = race(Handoff::new(1), work, |handoff| handoff.offer(|| ()));
        require(is_run == is_taken, "a job that is taken is run");
    });
}

#[test]
fn a_poll_that_reports_a_put_sees_its_bytes() {
    check(|| {
        let (_, (), is_stale) = race(
            (StreamShared::new(false), AtomicBool::new(false)),
            |(shared, is_written)| {
                is_written.store(true, Relaxed);
                shared.report(Event::Landed { stamp: 0, len: 1 });
            },
            |(shared, is_written)| {
                let mut events = Vec::new();
                shared.collect(&mut events);
                !events.is_empty() && !is_written.load(Relaxed)
            },
        );
        require(!is_stale, "the bytes are there before their event");
    });
}

#[test]
fn no_event_or_failure_is_lost_to_a_poll_beside_it() {
    fn poll(shared: &StreamShared) -> (usize, bool) {
        let mut events = Vec::new();
        let has_failed = shared.collect(&mut events).is_some();
        (events.len(), has_failed)
    }
    check(|| {
        let shared = StreamShared::new(false);
        shared.report(Event::Sent(0));
        let work = |shared: &StreamShared| {
            shared.report(Event::Sent(1));
            shared.fail(error!(Remote, "reset"));
        };
        let (shared, (), (early, _)) = race(shared, work, poll);
        let (late, has_failed) = poll(&shared);
        require(early + late == 2 && has_failed, "both events and the failure arrive");
    });
}

#[test]
fn a_receiver_that_read_reused_memory_learns_of_the_revocation() {
    check(|| {
        let (_, (), is_misled) = race(
            (RevocationFlags::default(), AtomicBool::new(false)),
            |(flags, is_reused)| {
                flags.revoke();
                is_reused.store(true, Relaxed);
            },
            |(flags, is_reused)| is_reused.load(Relaxed) && !flags.is_revoked(),
        );
        require(!is_misled, "the revocation is seen before the reuse");
    });
}
