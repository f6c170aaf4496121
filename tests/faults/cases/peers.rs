//! Ranks that stop, die, fork or exit.

use super::Outcome;
use crate::job::{Connection, EVENTUALLY, Job, MIXED, RECEIVER, SENDER, promised};
use crate::network::{Fault, Network, Verdict};
use crate::orders::{Child, Order};
use crate::subject::{Kind, Subject};
use std::time::{Duration, Instant};
use weft_testing::assert_says;

cases! {
    stopped_sender: |subject| stopped(subject, SENDER),
    stopped_receiver: |subject| stopped(subject, RECEIVER),
    stopped_through_a_blip: stopped_through_a_blip,
    stopped_at_first_connect: stopped_at_first_connect,
    killed_sender: |subject| killed(subject, SENDER, false),
    killed_receiver: |subject| killed(subject, RECEIVER, false),
    killed_sender_with_a_child: |subject| killed(subject, SENDER, true),
    killed_receiver_with_a_child: |subject| killed(subject, RECEIVER, true),
    killed_in_the_middle_of_a_message: killed_in_the_middle_of_a_message,
    children_that_meddle_or_exit: children_that_meddle_or_exit,
    exit_as_a_rail_dies: exit_as_a_rail_dies,
    exit_during_a_blip: exit_during_a_blip,
    exit_with_no_path: exit_with_no_path,
    exit_beside_a_stopped_peer: exit_beside_a_stopped_peer,
    exit_of_the_receiver: exit_of_the_receiver,
}

/// Within this time a killed rank is reported.
const REPORTED: Duration = Duration::from_secs(2);
const DEAF: Fault = Fault::Firewall(Verdict::Drop);
/// Every transport completes such a send before it has arrived.
const SMALL: &[usize] = &[100];

/// A peer that is stopped for longer than this would be failed, if it were taken for dead.
fn with_timeout(subject: &Subject, seconds: &str) -> Job {
    Job::on(subject, Network::new(subject, 1), &[("WEFT_TIMEOUT", seconds)])
}

fn stopped(subject: &Subject, rank: usize) -> Outcome {
    let mut job = with_timeout(subject, "3");
    let connection = job.start_traffic();
    job.ranks[rank].set_stopped(true);
    job.run_for(8.0);
    job.ranks[rank].set_stopped(false);
    job.heal_and_watch(connection);
    Ok(())
}

fn stopped_through_a_blip(subject: &Subject) -> Outcome {
    let mut job = with_timeout(subject, "6");
    let connection = job.start_traffic();
    job.ranks[RECEIVER].set_stopped(true);
    job.run_for(0.5);
    job.network.begin(RECEIVER, 0, DEAF);
    job.run_for(4.5);
    job.network.heal();
    job.run_for(8.0);
    job.ranks[RECEIVER].set_stopped(false);
    job.heal_and_watch(connection);
    Ok(())
}

fn stopped_at_first_connect(subject: &Subject) -> Outcome {
    let mut job = with_timeout(subject, "2");
    let (connection, connect) = job.listen(SENDER, MIXED, usize::MAX);
    job.ranks[RECEIVER].set_stopped(true);
    job.ranks[SENDER].order(connect);
    job.run_for(7.0);
    job.ranks[RECEIVER].set_stopped(false);
    job.heal_and_watch(connection);
    Ok(())
}

fn killed(subject: &Subject, victim: usize, has_child: bool) -> Outcome {
    let mut job = Job::new(subject, 2);
    let connection = job.start_traffic();
    if has_child {
        job.ranks[victim].order(Order::Fork(Child::Lingers));
        job.await_flow(connection, EVENTUALLY);
    }
    kill_and_await_report(&mut job, victim, connection);
    Ok(())
}

/// Libraries send a message of this size in segments. On a slow link some are always missing.
fn killed_in_the_middle_of_a_message(subject: &Subject) -> Outcome {
    let mut job = Job::new(subject, 1);
    job.network.shape(SENDER, 0, "rate 10mbit burst 16kb latency 1s");
    let connection = job.connect(SENDER, &[120 << 10]);
    kill_and_await_report(&mut job, SENDER, connection);
    Ok(())
}

fn kill_and_await_report(job: &mut Job, victim: usize, connection: Connection) {
    let survivor = 1 - victim;
    job.ranks[victim].kill();
    let named = format!(":{} at ", job.ranks[victim].id());
    assert_says(&job.await_failure(survivor, connection, promised(REPORTED)), &[&named, "is gone"]);
    job.close(survivor, connection);
    job.watch(0.5);
}

fn children_that_meddle_or_exit(subject: &Subject) -> Outcome {
    let mut job = Job::new(subject, 2);
    let connections = [SENDER, RECEIVER].map(|from| job.connect(from, MIXED));
    for child in [Child::Meddles, Child::Exits] {
        job.order_both(&Order::Fork(child));
        job.wait(EVENTUALLY, "the children to end", |job| {
            job.ranks.iter_mut().all(|rank| rank.order(Order::Report).children == 0)
        });
        connections.into_iter().for_each(|connection| job.await_flow(connection, EVENTUALLY));
    }
    let later = job.connect(SENDER, MIXED);
    connections.into_iter().chain([later]).for_each(|connection| job.heal_and_watch(connection));
    for rank in &job.ranks {
        // Failover would hide the damage.
        assert!(!rank.log().contains("no data was lost"), "a child broke a link");
    }
    Ok(())
}

/// Has the sender exit as soon as one more small send is done, with `fault` at the first rail.
fn send_and_exit(job: &mut Job, fault: Fault, closes: bool) -> (Connection, usize) {
    let connection = job.connect(SENDER, SMALL);
    job.run_for(0.5);
    let total = job.drain(connection) + 1;
    job.ranks[RECEIVER].order(Order::Limit(connection.id, total));
    job.run_for(0.1);
    job.network.begin(RECEIVER, 0, fault);
    job.ranks[SENDER].order(Order::ExitAfter { id: connection.id, total, closes });
    job.ranks[SENDER].let_go();
    (connection, total)
}

fn await_last_message(job: &mut Job, (connection, total): (Connection, usize)) {
    job.wait(EVENTUALLY, "the last message", |job| job.end(RECEIVER, connection).done == total);
    assert!(job.ranks[SENDER].await_exit().success());
    job.network.heal();
    job.watch(0.5);
}

fn exit_as_a_rail_dies(subject: &Subject) -> Outcome {
    for closes in [true, false] {
        let mut job = Job::new(subject, 2);
        let last = send_and_exit(&mut job, DEAF, closes);
        await_last_message(&mut job, last);
    }
    Ok(())
}

fn exit_during_a_blip(subject: &Subject) -> Outcome {
    let mut job = Job::new(subject, 1);
    let last = send_and_exit(&mut job, DEAF, true);
    job.run_for(4.0);
    job.network.heal();
    await_last_message(&mut job, last);
    Ok(())
}

fn exit_with_no_path(subject: &Subject) -> Outcome {
    subject.check_sends_can_end_early()?;
    let mut job = with_timeout(subject, "2");
    let (connection, _) = send_and_exit(&mut job, DEAF, false);
    assert!(job.ranks[SENDER].await_exit().success());
    assert_says(&job.ranks[SENDER].log(), &["WARN", "may not have received the last 1 completed"]);
    job.await_failure(RECEIVER, connection, EVENTUALLY);
    job.close(RECEIVER, connection);
    job.network.heal();
    job.watch(1.0);
    Ok(())
}

/// The peer's host holds the last message of every connection, and their waits must not add up.
fn exit_beside_a_stopped_peer(subject: &Subject) -> Outcome {
    if subject.kind != Kind::Tcp {
        return Err("it needs many connections, and links that know what the peer's host holds");
    }
    let mut job = Job::new(subject, 1);
    let connections: Vec<_> = (0..30).map(|_| job.open(SENDER, SMALL, 0)).collect();
    let await_messages = |job: &mut Job, rank: usize| {
        connections.iter().for_each(|it| _ = job.ranks[rank].order(Order::Limit(it.id, 1)));
        job.wait(EVENTUALLY, "a message on each connection", |job| {
            connections.iter().all(|&connection| job.end(rank, connection).done == 1)
        });
    };
    job.ranks[RECEIVER].set_stopped(true);
    await_messages(&mut job, SENDER);
    job.ranks[SENDER].order(Order::ExitAfter { id: connections[0].id, total: 1, closes: false });
    job.ranks[SENDER].let_go();
    let start = Instant::now();
    assert!(job.ranks[SENDER].await_exit().success());
    assert!(start.elapsed() < Duration::from_secs(15), "it stayed for {:?}", start.elapsed());
    job.ranks[RECEIVER].set_stopped(false);
    await_messages(&mut job, RECEIVER);
    Ok(())
}

/// A send completes only when its sender hears that it has landed.
fn exit_of_the_receiver(subject: &Subject) -> Outcome {
    let mut job = Job::new(subject, 2);
    let connection = job.connect(SENDER, &[100_000]);
    job.run_for(0.5);
    let total = job.drain(connection) + 3;
    job.ranks[RECEIVER].order(Order::ExitAfter { id: connection.id, total, closes: false });
    job.ranks[RECEIVER].let_go();
    job.ranks[SENDER].order(Order::Limit(connection.id, total));
    job.wait(EVENTUALLY, "the last sends", |job| job.end(SENDER, connection).done == total);
    assert!(job.ranks[RECEIVER].await_exit().success());
    Ok(())
}
