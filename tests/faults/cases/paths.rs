//! Whole paths that fail: beside a sound rail, for a moment, or for good.

use super::Outcome;
use crate::job::{EVENTUALLY, Job, MIXED, RECEIVER, REPLACED, SENDER, promised};
use crate::network::{Fault, Network, Verdict, Way};
use crate::orders::Order;
use crate::subject::Subject;
use std::time::Duration;
use weft_testing::assert_says;

cases! {
    loss_towards_the_receiver: |subject| one_rail_fails(subject, RECEIVER, Fault::Loss(Way::In)),
    loss_towards_the_sender: |subject| one_rail_fails(subject, SENDER, Fault::Loss(Way::In)),
    rail_rejected: |subject| one_rail_fails(subject, RECEIVER, Fault::Firewall(Verdict::Reject)),
    cable_pulled: |subject| one_rail_fails(subject, RECEIVER, Fault::CablePulled),
    nic_down: |subject| one_rail_fails(subject, SENDER, Fault::NicDown),
    address_lost_before_communicators: |subject| before(subject, Fault::AddressLost),
    address_lost_during_a_communicator: |subject| one_rail_fails(subject, RECEIVER, Fault::AddressLost),
    address_lost_between_communicators: |subject| between(subject, Fault::AddressLost),
    nic_deleted_before_communicators: |subject| before(subject, Fault::NicDeleted),
    nic_deleted_during_a_communicator: |subject| one_rail_fails(subject, SENDER, Fault::NicDeleted),
    nic_deleted_between_communicators: |subject| between(subject, Fault::NicDeleted),
    only_rail_down_for_a_while: |subject| only_rail_fails(subject, Fault::CablePulled),
    only_rail_rejected_for_a_while: |subject| only_rail_fails(subject, Fault::Firewall(Verdict::Reject)),
    blip_beside_a_rail_that_always_refused: blip_beside_a_rail_that_always_refused,
    blip_beside_a_rail_that_began_to_refuse: blip_beside_a_rail_that_began_to_refuse,
    every_path_dead: every_path_dead,
}

fn check_removable(subject: &Subject, fault: Fault) -> Outcome {
    match subject.needs_guest() && matches!(fault, Fault::NicDeleted) {
        true => Err("Soft-RoCE cannot remove a device that a process has open"),
        false => Ok(()),
    }
}

/// The first rail is the one that carries the notes.
fn one_rail_fails(subject: &Subject, side: usize, fault: Fault) -> Outcome {
    check_removable(subject, fault)?;
    let mut job = Job::new(subject, 2);
    let connection = job.start_traffic();
    job.network.begin(side, 0, fault);
    job.await_flow(connection, promised(REPLACED));
    // Only a rail that has come back can carry the traffic when the other fails.
    job.network.heal();
    if subject.can_take_back(fault) {
        job.network.begin(side, 1, Fault::Loss(Way::In));
        job.await_flow(connection, EVENTUALLY);
    }
    job.heal_and_watch(connection);
    Ok(())
}

fn before(subject: &Subject, fault: Fault) -> Outcome {
    let mut network = Network::new(subject, 2);
    network.begin(RECEIVER, 0, fault);
    let mut job = Job::on(subject, network, &[]);
    let connections = [SENDER, RECEIVER].map(|from| job.connect(from, MIXED));
    connections.into_iter().for_each(|connection| job.heal_and_watch(connection));
    Ok(())
}

/// NCCL goes on asking for the device that it was first told of.
fn between(subject: &Subject, fault: Fault) -> Outcome {
    check_removable(subject, fault)?;
    for has_connected in [false, true] {
        let mut job = Job::new(subject, 2);
        job.order_both(&Order::Init(0));
        if has_connected {
            let first = job.connect(SENDER, MIXED);
            job.drain(first);
            (0..2).for_each(|rank| job.close(rank, first));
            job.order_both(&Order::Finalize(0));
        }
        job.network.begin(RECEIVER, 0, fault);
        job.communicator = 1;
        let connections = [SENDER, RECEIVER].map(|from| job.connect(from, MIXED));
        connections.into_iter().for_each(|connection| job.heal_and_watch(connection));
    }
    Ok(())
}

fn only_rail_fails(subject: &Subject, fault: Fault) -> Outcome {
    let mut job = Job::new(subject, 1);
    let connection = job.start_traffic();
    job.network.begin(RECEIVER, 0, fault);
    job.run_for(5.0);
    job.heal_and_watch(connection);
    Ok(())
}

fn blip_beside_a_rail_that_always_refused(subject: &Subject) -> Outcome {
    let mut job = Job::new(subject, 2);
    (0..2).for_each(|side| job.network.begin(side, 1, Fault::RefusedCalls));
    let connection = job.start_traffic();
    job.network.begin(RECEIVER, 0, Fault::Firewall(Verdict::Drop));
    job.run_for(5.0);
    job.network.heal_last();
    job.await_flow(connection, EVENTUALLY);
    job.heal_and_watch(connection);
    Ok(())
}

fn blip_beside_a_rail_that_began_to_refuse(subject: &Subject) -> Outcome {
    let mut job = Job::new(subject, 2);
    let connection = job.start_traffic();
    job.network.begin(RECEIVER, 1, Fault::Firewall(Verdict::Reset));
    job.await_flow(connection, promised(REPLACED));
    job.run_for(3.0);
    job.network.begin(RECEIVER, 0, Fault::Firewall(Verdict::Drop));
    job.network.reset_connections(SENDER);
    job.run_for(1.5);
    job.network.heal_last();
    job.await_flow(connection, EVENTUALLY);
    job.heal_and_watch(connection);
    Ok(())
}

/// Until then no call may wait, although every link is closed and dialled again.
fn every_path_dead(subject: &Subject) -> Outcome {
    let mut job = Job::on(subject, Network::new(subject, 2), &[("WEFT_TIMEOUT", "3")]);
    let connection = job.start_traffic();
    let longest_turns =
        |job: &mut Job| [0, 1].map(|rank| job.ranks[rank].order(Order::Report).longest_turn);
    let in_set_up = longest_turns(&mut job);
    (0..2).for_each(|rail| job.network.begin(RECEIVER, rail, Fault::Firewall(Verdict::Drop)));
    for rank in [SENDER, RECEIVER] {
        job.await_failure(rank, connection, EVENTUALLY);
        assert_says(&job.ranks[rank].log(), &["WEFT_TIMEOUT", "bytes outstanding"]);
    }
    for (longest, in_set_up) in longest_turns(&mut job).into_iter().zip(in_set_up) {
        assert!(longest <= promised(Duration::from_millis(250)).max(in_set_up), "{longest:?}");
    }
    (0..2).for_each(|rank| job.close(rank, connection));
    job.network.heal();
    let next = job.connect(SENDER, MIXED);
    job.heal_and_watch(next);
    Ok(())
}
