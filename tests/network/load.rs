//! The shipped file under many connections.

use std::process::Command;
use weft_core::Qos;
use weft_core::transport::Transport;
use weft_testing::footprint::{
    allow_all_descriptors, await_plugin_threads, descriptors, heap_bytes, plugin_threads,
};
use weft_testing::hosts::{Host, isolated_with};
use weft_testing::traffic::{Place, Traffic, connect, until};

const SIZES: &[usize] = &[8, 200_000, 0, 16 << 10, 30_001, 70_000];

fn settings(command: &mut Command) {
    command.env("WEFT_TCP_WORKERS", "2");
    // What a thread's cache holds counts as in use, and would pass for growth.
    command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
}

#[test]
fn each_connection_costs_the_same_however_many_there_are() {
    isolated_with(settings, || {
        allow_all_descriptors();
        let hosts = Host::pair(1);
        let plugins = hosts.each_ref().map(Host::plugin);
        let [a, b] = [0, 1].map(|side| Place(&hosts[side], &plugins[side], 0));
        let mut busy = Traffic::new(a, b, SIZES).unwrap();
        busy.deliver(8).unwrap();
        // Each host has two workers and a service thread.
        let (threads, mut connections) = (6, Vec::with_capacity(500));
        await_plugin_threads(threads);
        let [few, many] = [50, 450].map(|count| {
            let before = (heap_bytes(), descriptors());
            connections.extend((0..count).map(|_| connect(a, b).unwrap()));
            ((heap_bytes() - before.0) / count, (descriptors() - before.1 + count / 2) / count)
        });
        assert!(many.0 < few.0 * 11 / 10, "{few:?}, then {many:?}");
        // At most a control socket at each end.
        assert!(few.1 <= 2 && many.1 == few.1, "{few:?}, then {many:?}");
        assert_eq!(plugin_threads().len(), threads);
        busy.deliver(100).unwrap();
    });
}

/// Their sockets connect before any has said what it is for, as a stranger's would.
#[test]
fn callers_that_all_come_at_once_are_not_taken_for_strangers() {
    isolated_with(settings, || {
        allow_all_descriptors();
        let hosts = Host::pair(1);
        let [from, to] = hosts.each_ref().map(Host::plugin);
        // This resolves the peer's hardware address, so that the other calls connect at once.
        let _first = connect(Place(&hosts[0], &from, 0), Place(&hosts[1], &to, 0)).unwrap();
        let mut calls: Vec<_> = (0..400).map(|_| (to.listen(0).unwrap(), None)).collect();
        hosts[0].enter();
        until(|| {
            for ((_, handle), sender) in calls.iter_mut().filter(|(_, sender)| sender.is_none()) {
                *sender = from.connect(0, handle, Qos::default())?;
            }
            Ok(calls.iter().all(|(_, sender)| sender.is_some()).then_some(()))
        })
        .unwrap();
        let counters = hosts[0].sh("nstat --ignore --noupdate TcpActiveOpens");
        let opened: usize = counters.split_whitespace().nth(2).unwrap().parse().unwrap();
        let open = hosts[0].sh("ss -Htn").lines().count();
        assert_eq!(opened, open, "some had to call again");
    });
}
