//! Checked traffic over paths with a round trip of 10 ms, where sends complete before they land.

use crate::{MIXED, NO_WORKERS, Node, WORKERS};
use std::thread;
use std::time::Duration;
use weft_testing::delay_line::long_cable;
use weft_testing::hosts::{Host, isolated};
use weft_testing::traffic::Traffic;

const ROUND_TRIP: Duration = Duration::from_millis(10);

/// Two hosts with `short` rails of veth, and then `long` rails.
fn distant_pair(short: usize, long: usize, settings: &[(&str, &str)]) -> [Node; 2] {
    let hosts = Host::pair(short);
    (short..short + long).for_each(|rail| long_cable(&hosts, rail, ROUND_TRIP));
    (0..short + long).for_each(|rail| hosts[0].shape(&format!("rail{rail}"), "200mbit"));
    hosts.map(|host| Node::open(&host, settings))
}

fn await_use_of_both_rails(traffic: &mut Traffic, node: &Node) {
    let bytes = || {
        let rails = node.engine.status().remove(0).rails;
        [0, 1].map(|rail| rails.get(rail).map_or(0, |rail| rail.counters.bytes))
    };
    let before = bytes();
    let has_both = || bytes().iter().zip(before).all(|(now, before)| *now > before + (4 << 20));
    traffic.run_until(has_both).unwrap();
}

#[test]
fn sends_that_completed_early_survive_the_loss_of_their_rail() {
    isolated(|| {
        let [a, b] = distant_pair(0, 2, WORKERS);
        let mut traffic = a.traffic_to(&b, MIXED);
        for rail in ["rail0", "rail1"] {
            await_use_of_both_rails(&mut traffic, &a);
            b.host.set_deaf(rail, true);
            traffic.deliver(32).unwrap();
            b.host.set_deaf(rail, false);
        }
    });
}

/// The long rail is first, and so carries the notes. The short one lends the caller's pages.
#[test]
fn a_send_does_not_complete_early_while_a_short_rail_still_reads_it() {
    isolated(|| {
        let [a, b] = distant_pair(1, 1, NO_WORKERS);
        let mut traffic = Traffic::new(a.on(1), b.on(1), &[1 << 20]).unwrap();
        await_use_of_both_rails(&mut traffic, &a);
        // The sender reuses each buffer as soon as it may, while the receiver is not reading.
        for _ in 0..100 {
            traffic.step_receiver(usize::MAX).unwrap();
            for _ in 0..30 {
                traffic.step_sender(usize::MAX).unwrap();
                thread::sleep(Duration::from_millis(1));
            }
        }
        traffic.deliver(8).unwrap();
    });
}

#[test]
fn idle_streams_outlive_the_loss_of_several_keepalives() {
    isolated(|| {
        let [a, b] = distant_pair(0, 1, WORKERS);
        let mut traffic = a.traffic_to(&b, MIXED);
        let ports = || a.host.sh("ss -Htn state established | awk '{ print $3 }' | sort");
        let control = ports();
        let port = control.trim().rsplit(':').next().unwrap();
        traffic.deliver(24).unwrap();
        // Sends complete before the peer's kernel has acknowledged them.
        thread::sleep(Duration::from_secs(1));
        let before = ports();
        assert!(before.lines().count() > 1, "{before}");
        b.host.filter_input("streams", &format!("tcp sport != {port} drop"));
        thread::sleep(Duration::from_secs(5));
        b.host.remove_filter("streams");
        traffic.deliver(16).unwrap();
        assert_eq!(ports(), before);
    });
}
