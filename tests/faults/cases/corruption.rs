//! Bytes that change on the way, as in a faulty switch or NIC. The ranks check every byte.

use super::Outcome;
use crate::job::{EVENTUALLY, Job, MIXED, RECEIVER, SENDER};
use crate::network::Fault::{self, ChangedByteOfShortPackets, ChangedPayload};
use crate::subject::{Kind, Subject};

/// In the length that a frame's header gives, and in the first bytes after the header.
const IN_HEADER: Fault = ChangedByteOfShortPackets(17);
const IN_NOTE: Fault = ChangedByteOfShortPackets(36);
/// In the length of an encrypted record, or else in a header.
const IN_FIRST_BYTES: Fault = ChangedByteOfShortPackets(1);

cases! {
    changed_payload: |subject| changed(subject, &[600 << 10], RECEIVER, ChangedPayload, 1),
    changed_polled_payload: |subject| changed(subject, &[40_001], RECEIVER, ChangedPayload, 1),
    changed_payload_on_one_of_two_rails: |subject| changed(subject, MIXED, RECEIVER, ChangedPayload, 2),
    changed_short_message: |subject| changed(subject, &[8], RECEIVER, IN_NOTE, 1),
    changed_header: |subject| changed(subject, &[8], RECEIVER, IN_HEADER, 1),
    changed_first_bytes: |subject| changed(subject, &[8], RECEIVER, IN_FIRST_BYTES, 1),
    changed_credit: |subject| changed(subject, MIXED, SENDER, IN_NOTE, 1),
}

/// What arrives at `side` on its last rail suffers `fault`.
fn changed(subject: &Subject, sizes: &[usize], side: usize, fault: Fault, rails: usize) -> Outcome {
    if subject.kind != Kind::Tcp {
        return Err("only TCP has a checksum of Weft's");
    }
    let mut job = Job::new(subject, rails);
    let connection = job.connect(SENDER, sizes);
    job.run_for(0.5);
    job.network.begin(side, rails - 1, fault);
    let words = ["WARN", &format!("the path from rail{} ", rails - 1), "bytes changed on the way"];
    job.wait(EVENTUALLY, "a warning that names the path", |job| {
        job.ranks[side].log().lines().any(|line| words.iter().all(|word| line.contains(word)))
    });
    job.run_for(1.0);
    job.heal_and_watch(connection);
    Ok(())
}
