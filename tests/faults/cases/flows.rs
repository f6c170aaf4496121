//! Single flows that are reset or dropped, on a path that is otherwise sound. Most have one rail,
//! so the flow itself has to be replaced.

use super::Outcome;
use crate::job::{EVENTUALLY, Job, MIXED, RECEIVER, REPLACED, SENDER, promised};
use crate::network::{Fault, Way};
use crate::subject::{Kind, Subject};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;
use weft_sim::Rng;

cases! {
    resets_in_mid_transfer: resets_in_mid_transfer,
    resets_while_reconnecting: resets_while_reconnecting,
    callers_that_reset: callers_that_reset,
    data_flow_dropped_by_the_sender: |subject| dropped(subject, SENDER, Fault::DataFlow(Way::Out)),
    data_flow_dropped_by_the_receiver: |subject| dropped(subject, RECEIVER, Fault::DataFlow(Way::In)),
    data_flow_dropped_both_ways: |subject| dropped(subject, RECEIVER, Fault::DataFlowBothWays),
    data_flow_dropped_beside_one_the_other_way: dropped_beside_one_the_other_way,
    note_flow_dropped_by_the_sender: |subject| dropped(subject, SENDER, Fault::NoteFlow(Way::In)),
    note_flow_dropped_by_the_receiver: |subject| dropped(subject, RECEIVER, Fault::NoteFlow(Way::Out)),
    flow_dropped_before_its_answer: flow_dropped_before_its_answer,
    blocked_flow_dropped_by_the_sender: |subject| dropped_while_blocked(subject, Way::Out),
    blocked_flow_dropped_on_the_way: |subject| dropped_while_blocked(subject, Way::In),
    slow_flow_is_kept: |subject| slow_flow_is_kept(subject, "10mbit", 1),
    very_slow_flow_gets_through: very_slow_flow_gets_through,
    long_queue_is_kept: |subject| slow_flow_is_kept(subject, "50mbit", 8),
}

/// The messages take longer than any transport's patience, and nothing is wrong.
fn slow_flow_is_kept(subject: &Subject, rate: &str, messages: usize) -> Outcome {
    let mut job = Job::new(subject, 1);
    job.network.shape(SENDER, 0, &format!("rate {rate} burst 64kb limit 16mb"));
    let connection = job.open(SENDER, &[4 << 20], messages);
    job.wait(EVENTUALLY, "every message", |job| job.end(RECEIVER, connection).done == messages);
    job.watch(0.5);
    for rank in &job.ranks {
        assert!(!rank.log().contains("WARN"), "a sound flow was replaced");
    }
    Ok(())
}

/// Not even one put ends within the patience, so the flow may be taken for dropped at first.
fn very_slow_flow_gets_through(subject: &Subject) -> Outcome {
    if subject.kind == Kind::Verbs {
        return Err("no RDMA network is this slow");
    }
    let mut job = Job::new(subject, 1);
    job.network.shape(SENDER, 0, "rate 2mbit burst 16kb latency 100ms");
    let connection = job.open(SENDER, &[1 << 20], 1);
    job.wait(EVENTUALLY, "the message", |job| job.end(RECEIVER, connection).done == 1);
    job.watch(0.5);
    Ok(())
}

fn resets_in_mid_transfer(subject: &Subject) -> Outcome {
    if subject.kind == Kind::Verbs {
        return Err("RoCE has no reset, and the side channel's is another case");
    }
    let mut job = Job::new(subject, 1);
    let connection = job.start_traffic();
    for side in [RECEIVER, SENDER] {
        job.network.begin(side, 0, Fault::Resets);
        job.await_strike();
        job.run_for(1.0);
        job.network.heal();
        job.await_flow(connection, EVENTUALLY);
    }
    job.heal_and_watch(connection);
    Ok(())
}

/// Stopping a rank leaves its new connections half made when the second reset comes.
fn resets_while_reconnecting(subject: &Subject) -> Outcome {
    let mut job = Job::new(subject, 2);
    let connections = [0, 1, 0, 1].map(|from| job.connect(from, MIXED));
    let mut rng = Rng(1);
    for side in [0, 1].repeat(if subject.needs_guest() { 2 } else { 20 }) {
        job.network.reset_connections(side);
        thread::sleep(Duration::from_millis(rng.below(40) as u64));
        job.ranks[side].set_stopped(true);
        thread::sleep(Duration::from_millis(20));
        job.network.reset_connections(side);
        job.ranks[side].set_stopped(false);
        job.run_for(rng.below(300) as f64 / 1e3);
    }
    connections.into_iter().for_each(|connection| job.heal_and_watch(connection));
    Ok(())
}

/// Each reset is there before the listener accepts its connection, as after a peer's abort.
fn callers_that_reset(subject: &Subject) -> Outcome {
    let mut job = Job::new(subject, 1);
    let (connection, connect) = job.listen(SENDER, MIXED, usize::MAX);
    job.ranks[RECEIVER].set_stopped(true);
    let site = &job.network.sites[RECEIVER];
    let listing = site.host.sh(&format!("ss -Hltnp | grep pid={},", job.ranks[RECEIVER].id()));
    for row in listing.lines() {
        let port = row.split_whitespace().nth(3).unwrap().rsplit(':').next().unwrap();
        let caller = TcpStream::connect(format!("{}:{port}", site.nics[0].ip())).unwrap();
        socket2::SockRef::from(&caller).set_linger(Some(Duration::ZERO)).unwrap();
    }
    job.ranks[RECEIVER].set_stopped(false);
    job.run_for(0.3);
    job.ranks[SENDER].order(connect);
    job.heal_and_watch(connection);
    Ok(())
}

fn dropped(subject: &Subject, side: usize, fault: Fault) -> Outcome {
    let mut job = Job::new(subject, 1);
    let connection = job.start_traffic();
    job.network.begin(side, 0, fault);
    job.await_strike();
    job.await_flow(connection, promised(REPLACED));
    job.heal_and_watch(connection);
    Ok(())
}

/// The other connection has its notes on the first rail, so it keeps the second busy and must not
/// make it seem sound.
fn dropped_beside_one_the_other_way(subject: &Subject) -> Outcome {
    let mut job = Job::new(subject, 2);
    let other = job.connect(RECEIVER, MIXED);
    let connection = job.start_traffic();
    job.network.begin(RECEIVER, 1, Fault::DataFlow(Way::In));
    job.await_strike();
    job.await_flow(connection, promised(REPLACED));
    [connection, other].into_iter().for_each(|connection| job.heal_and_watch(connection));
    Ok(())
}

/// The caller has nothing unacknowledged, and another connection shows that the path is sound. That
/// one goes the other way, or the two would share a link.
fn flow_dropped_before_its_answer(subject: &Subject) -> Outcome {
    let mut job = Job::new(subject, 1);
    let _other = job.open(RECEIVER, MIXED, 0);
    let (connection, connect) = job.listen(SENDER, MIXED, usize::MAX);
    job.ranks[RECEIVER].set_stopped(true);
    let older = job.network.ports_of(SENDER, job.ranks[SENDER].id());
    job.ranks[SENDER].order(connect);
    job.run_for(0.5);
    let ports = job.network.ports_of(SENDER, job.ranks[SENDER].id());
    let new: Vec<_> = ports.difference(&older).map(String::as_str).collect();
    job.network.drop_flows(SENDER, "input", &format!("tcp dport {{ {} }}", new.join(", ")));
    job.ranks[RECEIVER].set_stopped(false);
    job.await_flow(connection, promised(REPLACED));
    assert!(job.network.has_struck());
    job.heal_and_watch(connection);
    Ok(())
}

/// A sender with a closed window retransmits nothing: it only probes.
fn dropped_while_blocked(subject: &Subject, way: Way) -> Outcome {
    if subject.kind == Kind::Verbs {
        return Err("a NIC takes its writes while the process is stopped, so no window closes");
    }
    let mut job = Job::new(subject, 1);
    // A small window closes sooner.
    job.network.sites[RECEIVER].host.sh("echo 4096 65536 65536 >/proc/sys/net/ipv4/tcp_rmem");
    let connection = job.connect(SENDER, &[400_000]);
    job.wait(EVENTUALLY, "a window to close", |job| {
        job.ranks[RECEIVER].set_stopped(true);
        job.run_for(0.5);
        let is_dropped = job.network.drop_blocked_flow(SENDER, way);
        job.ranks[RECEIVER].set_stopped(false);
        is_dropped
    });
    job.await_flow(connection, REPLACED);
    assert!(job.network.has_struck());
    job.heal_and_watch(connection);
    Ok(())
}
