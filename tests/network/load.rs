//! The shipped file under many connections, and under every kind of trouble at once.

use crate::failover::is_long;
use std::io::Write;
use std::net::TcpStream;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};
use weft_sim::Rng;
use weft_testing::footprint::{
    allow_all_descriptors, await_plugin_threads, descriptors, heap_bytes, plugin_threads,
};
use weft_testing::hosts::{Host, isolated_with};
use weft_testing::traffic::{Place, Traffic, connect};

const PORT: u16 = 41_000;
const SIZES: &[usize] = &[8, 200_000, 0, 16 << 10, 30_001, 70_000];

fn settings(command: &mut Command) {
    command.env("WEFT_TCP_WORKERS", "2").env("WEFT_TCP_PORTS", PORT.to_string());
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
        // Each end has a control socket and two streams.
        assert_eq!((few.1, many.1, plugin_threads().len()), (6, 6, threads));
        busy.deliver(100).unwrap();
    });
}

/// Answers some of the packets that reach our port with a reset, until the table `cut` goes.
fn reset_connections(host: &Host, rng: &mut Rng) {
    let rule = format!(
        "tcp dport {PORT} numgen random mod {} == 0 reject with tcp reset",
        5 + rng.below(200)
    );
    host.sh(
        "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; }'",
    );
    host.sh(&format!("nft 'add rule inet cut in tcp flags & syn == 0 {rule}'"));
}

#[test]
fn soak() {
    isolated_with(settings, || {
        let hosts = Host::pair(2);
        for (host, rail) in hosts.iter().flat_map(|host| [(host, "rail0"), (host, "rail1")]) {
            host.shape(rail, "200mbit");
        }
        let plugins = hosts.each_ref().map(Host::plugin);
        let open = |from: usize, device: usize| {
            let [a, b] = [from, 1 - from].map(|side| Place(&hosts[side], &plugins[side], device));
            Traffic::new(a, b, SIZES).unwrap()
        };
        let (mut rng, mut lasting) = (Rng(5), [open(0, 0), open(1, 1)]);
        let mut round = |lasting: &mut [Traffic; 2]| {
            let (side, rail) = (rng.below(2), format!("rail{}", rng.below(2)));
            let mut passing = open(side, rng.below(2));
            hosts[side].enter();
            let stranger = TcpStream::connect((format!("10.77.0.{}", 2 - side), PORT));
            let _ = stranger
                .as_ref()
                .map(|mut stranger| stranger.write_all(&b"wtcp1GET"[..rng.below(9)]));
            let mend = match rng.below(4) {
                0 => {
                    hosts[side].sh(&format!("ip link set {rail} down"));
                    format!("ip link set {rail} up")
                }
                1 => {
                    hosts[side].set_deaf(&rail, true);
                    format!("nft delete table inet {rail}")
                }
                _ => {
                    reset_connections(&hosts[side], &mut rng);
                    "nft delete table inet cut".into()
                }
            };
            for traffic in lasting.iter_mut().chain([&mut passing]) {
                traffic.run_for(Duration::from_millis(100)).unwrap();
            }
            hosts[side].sh(&mend);
            lasting.iter_mut().for_each(|traffic| traffic.deliver(30).unwrap());
            // Half of the passing connections close with requests pending.
            if rng.one_in(2) {
                passing.deliver(6).unwrap();
            }
            hosts.iter().for_each(|host| host.await_running(&rail));
        };
        // Closes linger and abandoned probes expire, so this is the least seen over some time.
        let resting = |lasting: &mut [Traffic; 2], enough: [usize; 3]| {
            let (start, mut least) = (Instant::now(), [usize::MAX; 3]);
            while start.elapsed() < Duration::from_secs(if enough[0] == 0 { 3 } else { 80 })
                && least.iter().zip(enough).any(|(&now, enough)| now > enough)
            {
                lasting.iter_mut().for_each(|traffic| traffic.deliver(1).unwrap());
                thread::sleep(Duration::from_millis(200));
                let now = [heap_bytes(), descriptors(), plugin_threads().len()];
                least = std::array::from_fn(|index| least[index].min(now[index]));
            }
            least
        };
        thread::sleep(Duration::from_secs(1));
        let [heap, descriptors, threads] = resting(&mut lasting, [0; 3]);
        let (start, length) =
            (Instant::now(), Duration::from_secs(if is_long() { 1800 } else { 10 }));
        while start.elapsed() < length {
            round(&mut lasting);
        }
        // Less than one connection's worth, for tables that have grown to their working size.
        let limits = [heap + (96 << 10), descriptors, threads];
        let after = resting(&mut lasting, limits);
        assert!(
            after.iter().zip(limits).all(|(&now, limit)| now <= limit),
            "{after:?} exceeds {limits:?}"
        );
    });
}
