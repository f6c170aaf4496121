//! Checked traffic over paths with a long round trip, where sends complete before they land.

use crate::{MIXED, NO_WORKERS, Node, WORKERS};
use std::thread;
use std::time::Duration;
use weft_testing::delay_line::long_cable;
use weft_testing::hosts::{Host, isolated};
use weft_testing::traffic::Traffic;

const ROUND_TRIP: Duration = Duration::from_millis(10);

/// Two hosts with `short` rails of veth, and then rails with the `long` round trips.
fn distant_pair(short: usize, long: &[Duration], settings: &[(&str, &str)]) -> [Node; 2] {
    let hosts = Host::pair(short);
    (short..).zip(long).for_each(|(rail, &round_trip)| long_cable(&hosts, rail, round_trip));
    (0..short + long.len()).for_each(|rail| hosts[0].shape(&format!("rail{rail}"), "200mbit"));
    hosts.map(|host| Node::open(&host, settings))
}

fn bytes_by_rail(node: &Node) -> [u64; 2] {
    let rails = node.engine.status().remove(0).rails;
    [0, 1].map(|rail| rails.get(rail).map_or(0, |rail| rail.counters.bytes))
}

fn await_use_of_both_rails(traffic: &mut Traffic, node: &Node) {
    let before = bytes_by_rail(node);
    let has_both =
        || bytes_by_rail(node).iter().zip(before).all(|(now, before)| *now > before + (4 << 20));
    traffic.run_until(has_both).unwrap();
}

#[test]
fn sends_that_completed_early_survive_the_loss_of_their_rail() {
    isolated(|| {
        let [a, b] = distant_pair(0, &[ROUND_TRIP; 2], WORKERS);
        let mut traffic = a.traffic_to(&b, MIXED);
        for rail in ["rail0", "rail1"] {
            await_use_of_both_rails(&mut traffic, &a);
            b.host.set_deaf(rail, true);
            traffic.deliver(32).unwrap();
            b.host.set_deaf(rail, false);
        }
    });
}

/// Each message could go eagerly, and so on the control link alone.
#[test]
fn messages_that_fill_one_long_rail_are_shared_with_another() {
    isolated(|| {
        for (rate, round_trip) in [("20mbit", ROUND_TRIP), ("60mbit", 3 * ROUND_TRIP)] {
            let [a, b] = distant_pair(0, &[round_trip; 2], NO_WORKERS);
            ["rail0", "rail1"].into_iter().for_each(|rail| a.host.shape(rail, rate));
            let mut traffic =
                a.traffic_to(&b, &[0, 8, 300_007, 16 << 10, 40_001, 1, 600 << 10, 5000]);
            await_use_of_both_rails(&mut traffic, &a);
            let [first, second] = bytes_by_rail(&a);
            // Left alone, a flow may stumble into puts, but only after hundreds of megabytes.
            assert!(first + second < 48 << 20, "{first} and {second} at {rate}");
        }
    });
}

/// Puts would be shared among the rails, and each would wait for its credit.
#[test]
fn messages_that_leave_a_long_rail_room_stay_eager_beside_another() {
    isolated(|| {
        let [a, b] = distant_pair(0, &[ROUND_TRIP; 2], NO_WORKERS);
        let mut traffic = a.traffic_to(&b, &[256 << 10]);
        traffic.run_for(Duration::from_secs(2)).unwrap();
        let mut round_uses_one_rail = || {
            let before = bytes_by_rail(&a);
            for _ in 0..20 {
                traffic.deliver(1).unwrap();
                // Neither end polls while the job computes.
                thread::sleep(3 * ROUND_TRIP);
            }
            bytes_by_rail(&a).iter().zip(before).any(|(now, before)| *now == before)
        };
        assert!((0..10).any(|_| round_uses_one_rail()));
    });
}

/// The long rail is first, and near enough to keep the notes. The short one lends the caller's pages.
#[test]
fn a_send_does_not_complete_early_while_a_short_rail_still_reads_it() {
    isolated(|| {
        let [a, b] = distant_pair(1, &[Duration::from_millis(4)], NO_WORKERS);
        // A message of 1 MiB never completes early at this round trip, whichever rails carry it.
        let mut traffic = Traffic::new(a.on(1), b.on(1), &[512 << 10]).unwrap();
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

/// A train of probes crosses it at a hundredth of its speed.
#[test]
fn a_far_rail_carries_beside_a_near_one() {
    isolated(|| {
        let [a, b] = distant_pair(1, &[Duration::from_millis(80)], WORKERS);
        a.host.shape("rail0", "50mbit");
        let mut traffic = a.traffic_to(&b, &[1 << 20]);
        await_use_of_both_rails(&mut traffic, &a);
        assert_eq!(a.engine.status()[0].rails[1].symptom, None);
    });
}

#[test]
fn small_messages_leave_a_far_rail_for_a_near_one() {
    isolated(|| {
        let [a, b] = distant_pair(1, &[ROUND_TRIP], WORKERS);
        let mut traffic = Traffic::new(a.on(1), b.on(1), &[1 << 10]).unwrap();
        // Each waits for the last, as in a collective, so the near rail has room for them all.
        let mut far_bytes_of_a_round = || {
            let [before, _] = bytes_by_rail(&a);
            (0..100).for_each(|_| traffic.deliver(1).unwrap());
            bytes_by_rail(&a)[0] - before
        };
        assert!(far_bytes_of_a_round() > 0);
        assert!((0..20).any(|_| far_bytes_of_a_round() == 0));
    });
}

#[test]
fn idle_streams_outlive_the_loss_of_several_keepalives() {
    isolated(|| {
        let [a, b] = distant_pair(0, &[ROUND_TRIP], WORKERS);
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
