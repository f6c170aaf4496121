//! Bytes that change on the way, as in a faulty switch or NIC. The ranks check every byte.

use super::Outcome;
use crate::job::{EVENTUALLY, Job, MIXED, RECEIVER, SENDER};
use crate::network::Fault::{self, ChangedByteOfShortPackets, ChangedPayload, EveryPayloadChanged};
use crate::network::Network;
use crate::subject::{Kind, Subject};
use std::time::Instant;
use weft_testing::assert_says;

/// In the length that a frame's header gives, and in the first bytes after the header.
const IN_HEADER: Fault = ChangedByteOfShortPackets(17);
const IN_NOTE: Fault = ChangedByteOfShortPackets(36);
/// In the length of an encrypted record, or else in a header.
const IN_FIRST_BYTES: Fault = ChangedByteOfShortPackets(1);
/// Past what the transport says first, and within the engine's first note.
const IN_HELLO: Fault = Fault::EveryPacketChanged(90);
const IN_WELCOME: Fault = Fault::EveryPacketChanged(52);
const CHANGED: &str = "bytes changed on the way";

cases! {
    changed_payload: |subject| changed(subject, &[600 << 10], RECEIVER, ChangedPayload, 1),
    changed_polled_payload: |subject| changed(subject, &[40_001], RECEIVER, ChangedPayload, 1),
    changed_payload_on_one_of_two_rails: |subject| changed(subject, MIXED, RECEIVER, ChangedPayload, 2),
    changed_short_message: |subject| changed(subject, &[8], RECEIVER, IN_NOTE, 1),
    changed_header: |subject| changed(subject, &[8], RECEIVER, IN_HEADER, 1),
    changed_first_bytes: |subject| changed(subject, &[8], RECEIVER, IN_FIRST_BYTES, 1),
    changed_credit: |subject| changed(subject, MIXED, SENDER, IN_NOTE, 1),
    changed_payloads_from_the_start: |subject| kept_out(subject, EveryPayloadChanged, true),
    changed_payloads_now_and_then: |subject| kept_out(subject, ChangedPayload, false),
    changed_hello: |subject| changed_handshake(subject, RECEIVER, IN_HELLO),
    changed_welcome: |subject| changed_handshake(subject, SENDER, IN_WELCOME),
    changed_payloads_on_the_only_rail: only_rail,
    changed_payloads_of_a_sender_that_dies: sender_that_dies,
}

fn check_runnable(subject: &Subject) -> Outcome {
    if subject.kind == Kind::Tcp { Ok(()) } else { Err("only TCP has a checksum of Weft's") }
}

#[track_caller]
fn await_warning(job: &mut Job, side: usize, rail: usize, text: &str) {
    let words = ["WARN", &format!("the path from rail{rail} "), text];
    job.wait(EVENTUALLY, text, |job| {
        job.ranks[side].log().lines().any(|line| words.iter().all(|word| line.contains(word)))
    });
}

/// What arrives at `side` on its last rail suffers `fault`.
fn changed(subject: &Subject, sizes: &[usize], side: usize, fault: Fault, rails: usize) -> Outcome {
    check_runnable(subject)?;
    let mut job = Job::new(subject, rails);
    let connection = job.connect(SENDER, sizes);
    job.run_for(0.5);
    job.network.begin(side, rails - 1, fault);
    await_warning(&mut job, side, rails - 1, CHANGED);
    job.run_for(1.0);
    job.heal_and_watch(connection);
    Ok(())
}

/// The second of two rails is marked, seldom dialled, and used again when it heals.
fn kept_out(subject: &Subject, fault: Fault, is_from_the_start: bool) -> Outcome {
    check_runnable(subject)?;
    let mut job = Job::new(subject, 2);
    let earlier = (!is_from_the_start).then(|| job.start_traffic());
    job.network.begin(RECEIVER, 1, fault);
    let connection = earlier.unwrap_or_else(|| job.start_traffic());
    await_warning(&mut job, RECEIVER, 1, CHANGED);
    await_warning(&mut job, SENDER, 1, "is marked down: bytes keep changing on it");
    let losses = |job: &Job| job.ranks[RECEIVER].log().matches(CHANGED).count();
    let (before, start) = (losses(&job), Instant::now());
    job.run_for(3.0);
    job.await_flow(connection, EVENTUALLY);
    let losses = (losses(&job) - before) as u64;
    assert!(losses <= start.elapsed().as_secs() + 3, "it lost {losses} more links");
    job.network.heal();
    await_warning(&mut job, SENDER, 1, "is in use again");
    job.heal_and_watch(connection);
    Ok(())
}

fn changed_handshake(subject: &Subject, side: usize, fault: Fault) -> Outcome {
    check_runnable(subject)?;
    let mut job = Job::new(subject, 2);
    job.network.begin(side, 1, fault);
    let connection = job.start_traffic();
    await_warning(&mut job, side, 1, CHANGED);
    job.heal_and_watch(connection);
    Ok(())
}

/// The sender sees only resets, and must name their cause all the same.
fn only_rail(subject: &Subject) -> Outcome {
    check_runnable(subject)?;
    let mut job = Job::on(subject, Network::new(subject, 1), &[("WEFT_TIMEOUT", "5")]);
    let connection = job.start_traffic();
    job.network.begin(RECEIVER, 0, EveryPayloadChanged);
    let error = job.await_failure(SENDER, connection, EVENTUALLY);
    assert_says(&error, &["every new link failed", CHANGED]);
    Ok(())
}

fn sender_that_dies(subject: &Subject) -> Outcome {
    check_runnable(subject)?;
    let mut job = Job::new(subject, 1);
    let connection = job.start_traffic();
    job.network.begin(RECEIVER, 0, EveryPayloadChanged);
    await_warning(&mut job, RECEIVER, 0, CHANGED);
    job.ranks[SENDER].kill();
    assert_says(&job.await_failure(RECEIVER, connection, EVENTUALLY), &["is gone", CHANGED]);
    Ok(())
}
