//! The shipped file under many connections.

use crate::{Node, WORKERS};
use std::fs::File;
use std::process::Command;
use std::time::{Duration, Instant};
use weft_core::Qos;
use weft_core::transport::Transport;
use weft_testing::footprint::{
    allow_all_descriptors, await_plugin_threads, descriptors, heap_bytes, limit_descriptors,
    plugin_threads,
};
use weft_testing::hosts::{Host, isolated_with};
use weft_testing::traffic::{PATIENCE, Place, Traffic, connect, until};

const SIZES: &[usize] = &[8, 200_000, 0, 16 << 10, 30_001, 70_000];

fn settings(command: &mut Command) {
    command.env("WEFT_TCP_WORKERS", "2");
    // What a thread's cache holds counts as in use, and would pass for growth.
    command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
}

#[test]
fn a_further_connection_to_a_peer_costs_a_little_memory_and_nothing_else() {
    isolated_with(settings, || {
        allow_all_descriptors();
        let hosts = Host::pair(1);
        let plugins = hosts.each_ref().map(Host::plugin);
        let [a, b] = [0, 1].map(|side| Place(&hosts[side], &plugins[side], 0));
        let mut busy = Traffic::new(a, b, SIZES).unwrap();
        // Streams open beside the traffic, and their buffers must not pass for a connection's.
        busy.run_for(Duration::from_millis(500)).unwrap();
        busy.deliver(8).unwrap();
        // Each host has two workers and a service thread.
        let (threads, mut connections) = (6, Vec::with_capacity(500));
        await_plugin_threads(threads);
        let open = descriptors();
        for count in [50, 450] {
            let before = heap_bytes();
            connections.extend((0..count).map(|_| connect(a, b).unwrap()));
            let both_ends = (heap_bytes() - before) / count;
            assert!(both_ends <= 16 << 10, "{both_ends} bytes for each of {count}");
        }
        assert!(descriptors() <= open);
        assert_eq!(plugin_threads().len(), threads);
        busy.deliver(100).unwrap();
    });
}

/// Runs `each_way` connections in each direction, with both hosts in this process, until each host
/// has sent 1 MiB on all of `rails`. Returns the most descriptors that one host took.
fn busy_descriptors(hosts: &[Host; 2], each_way: usize, rails: &[&str]) -> usize {
    let before = descriptors();
    let plugins = hosts.each_ref().map(Host::plugin);
    let place = |side: usize, channel: usize| Place(&hosts[side], &plugins[side], channel % 2);
    let traffic = |at: usize| Traffic::new(place(at % 2, at / 2), place(1 - at % 2, at / 2), SIZES);
    let mut connections: Vec<_> = (0..2 * each_way).map(|at| traffic(at).unwrap()).collect();
    // A pause of this process can make a rail look slow until it is next tried, which may be
    // several rounds later.
    let has_used_rails = |host: &Host| rails.iter().all(|rail| host.sent_bytes(rail) > 1 << 20);
    let is_due = |&round: &usize| round <= 4 || !hosts.iter().all(has_used_rails);
    let (start, mut most) = (Instant::now(), 0);
    for limit in (1..).take_while(is_due).map(|round| round * SIZES.len()) {
        assert!(start.elapsed() < PATIENCE, "one of {rails:?} is not used");
        until(|| {
            for traffic in &mut connections {
                traffic.step_sender(limit)?;
                traffic.step_receiver(limit)?;
            }
            most = most.max(descriptors() - before);
            Ok(connections.iter().all(|it| it.source.done.min(it.sink.done) == limit).then_some(()))
        })
        .unwrap();
    }
    most.div_ceil(2)
}

fn four_workers(command: &mut Command) {
    command.env("WEFT_TCP_WORKERS", "4");
}

#[test]
fn many_busy_connections_over_two_rails_take_few_descriptors() {
    isolated_with(four_workers, || {
        let hosts = Host::pair(2);
        let descriptors = busy_descriptors(&hosts, 64, &["rail0", "rail1"]);
        assert!(descriptors <= 64, "{descriptors}");
    });
}

#[test]
fn near_the_descriptor_limit_a_peer_gets_one_link_each_way_and_no_streams() {
    isolated_with(four_workers, || {
        let hosts = Host::pair(2);
        limit_descriptors(256);
        let _applications: Vec<_> = (0..200).map(|_| File::open("/dev/null").unwrap()).collect();
        let descriptors = busy_descriptors(&hosts, 8, &[]);
        // Two listeners of two descriptors, two links, and three for the service thread.
        assert!(descriptors <= 9, "{descriptors}");
    });
}

/// Each traffic class has links of its own, so these are as many callers. Their sockets connect before any has said what it is for, as a stranger's would.
#[test]
fn callers_that_all_come_at_once_are_not_taken_for_strangers() {
    isolated_with(settings, || {
        allow_all_descriptors();
        let [from, to] = Node::pair(1, WORKERS);
        // This resolves the peer's hardware address, so that the other calls connect at once.
        let _first = connect(from.on(0), to.on(0)).unwrap();
        let listen = |class| (to.engine.listen(0).unwrap(), Qos::new(Some(class)), None);
        let mut calls: Vec<_> = (0..400).map(listen).collect();
        from.host.enter();
        until(|| {
            for ((_, handle), qos, sender) in calls.iter_mut().filter(|call| call.2.is_none()) {
                *sender = from.engine.connect(0, handle, *qos)?;
            }
            Ok(calls.iter().all(|(.., sender)| sender.is_some()).then_some(()))
        })
        .unwrap();
        let counters = from.host.sh("nstat --ignore --noupdate TcpActiveOpens");
        let opened: usize = counters.split_whitespace().nth(2).unwrap().parse().unwrap();
        let open = from.host.sh("ss -Htn").lines().count();
        assert_eq!((opened, open), (401, 401), "some had to call again");
    });
}
