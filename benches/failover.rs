//! How fast the shipped plugin, with no settings, recovers and how well it fills uneven rails.
#![allow(clippy::print_stdout)]

use std::io::{self, Read, Write};
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};
use weft_core::Qos;
use weft_core::transport::{Buffer, Transport};
use weft_testing::hosts::{Host, isolated, rerun, role};
use weft_testing::traffic::{Place, Traffic, finish, until};

const ROUNDS: usize = 5;
const STEP: Duration = Duration::from_millis(5);
/// The share of a full Ethernet frame that is TCP payload.
const PAYLOAD: f64 = 1448.0 / 1514.0;

fn report(what: &str, mut measure: impl FnMut() -> Duration) {
    let mut times = [0; ROUNDS].map(|_| measure().as_millis());
    times.sort();
    println!("{what:44} median {:4} ms, worst {:4} ms", times[ROUNDS / 2], times[ROUNDS - 1]);
}

/// The longest time with no message arriving, over the next three seconds.
fn longest_pause(traffic: &mut Traffic) -> Duration {
    let (start, mut last, mut longest) = (Instant::now(), Instant::now(), Duration::ZERO);
    while last < start + Duration::from_secs(3) {
        let before = traffic.sink.done;
        traffic.run_for(STEP).unwrap();
        if traffic.sink.done > before {
            longest = longest.max(std::mem::replace(&mut last, Instant::now()).elapsed());
        }
    }
    longest
}

/// Probes cross a rail that is held down, so only a rate far above theirs shows that it carries.
fn time_until_used(traffic: &mut Traffic, host: &Host, rail: &str) -> Duration {
    let start = Instant::now();
    loop {
        let (waited, before) = (start.elapsed(), host.sent_bytes(rail));
        traffic.run_for(10 * STEP).unwrap();
        if host.sent_bytes(rail) > before + (4 << 20) {
            return waited;
        }
    }
}

fn time_to_report_a_kill(hosts: &[Host; 2], plugin: &dyn Transport) -> Duration {
    hosts[0].enter();
    let mut peer = rerun(&[], "peer").stdin(Stdio::piped()).spawn().unwrap();
    hosts[1].enter();
    let (mut listener, handle) = plugin.listen(0).unwrap();
    peer.stdin.as_mut().unwrap().write_all(&handle).unwrap();
    let receiver = until(|| listener.accept()).unwrap();
    // SAFETY: it is empty.
    let request = unsafe { receiver.receive(&[Buffer::EMPTY]) }.unwrap().unwrap();
    thread::sleep(Duration::from_millis(300));
    let start = Instant::now();
    peer.kill().unwrap();
    finish(&*receiver, request).unwrap_err();
    let elapsed = start.elapsed();
    peer.wait().unwrap();
    elapsed
}

/// Connects, and waits to be killed.
fn play_peer() {
    // SAFETY: it is our own plugin.
    let plugin = unsafe { weft_foreign::Foreign::load(weft_testing::library(), None) }.unwrap();
    let mut handle = [0; _];
    io::stdin().read_exact(&mut handle).unwrap();
    let _sender = until(|| plugin.connect(0, &mut handle, Qos::default())).unwrap();
    let _ = io::stdin().read(&mut [0]);
}

fn main() {
    if role().as_deref() == Some("peer") {
        return play_peer();
    }
    isolated(|| {
        let hosts = Host::pair(2);
        let plugins = hosts.each_ref().map(Host::plugin);
        let [a, b] = [0, 1].map(|side| Place(&hosts[side], &plugins[side], 0));
        hosts[0].shape("rail0", "2gbit");
        hosts[0].shape("rail1", "500mbit");
        let mut traffic = Traffic::new(a, b, &[1 << 20]).unwrap();
        traffic.run_for(Duration::from_secs(1)).unwrap();
        let (start, before) = (Instant::now(), traffic.sink.bytes);
        traffic.run_for(Duration::from_secs(4)).unwrap();
        let share = (traffic.sink.bytes - before) as f64 * 8.0
            / start.elapsed().as_secs_f64()
            / (2.5e9 * PAYLOAD);
        println!(
            "rails of 2 and 0.5 Gbit/s carry {:.1}% of their summed payload rate",
            share * 100.0
        );

        drop(traffic);

        for (kind, silent) in [("a link going down", false), ("a silent loss", true)] {
            let set_dead = |dead| match silent {
                true => hosts[1].set_deaf("rail0", dead),
                false => drop(hosts[1].sh(if dead {
                    "ip link set rail0 down"
                } else {
                    "ip link set rail0 up"
                })),
            };
            let mut returns = Vec::new();
            report(&format!("traffic resumes after {kind}"), || {
                // A rail that keeps failing is held down ever longer, so each round has a new peer.
                let plugins = hosts.each_ref().map(Host::plugin);
                let [a, b] = [0, 1].map(|side| Place(&hosts[side], &plugins[side], 0));
                let mut traffic = Traffic::new(a, b, &[1 << 20]).unwrap();
                traffic.run_for(Duration::from_secs(1)).unwrap();
                set_dead(true);
                let pause = longest_pause(&mut traffic);
                set_dead(false);
                returns.push(time_until_used(&mut traffic, &hosts[0], "rail0"));
                pause
            });
            report("  and the rail is used again after", || returns.pop().unwrap());
        }
        report("a killed peer is reported after", || time_to_report_a_kill(&hosts, &plugins[1]));
    });
}
