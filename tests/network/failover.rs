//! Losing paths under checked traffic. `make test-long` runs these at full length with no settings.

use crate::relay::Relay;
use crate::{MIXED, NO_WORKERS, Node, WORKERS};
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};
use weft_core::transport::{Buffer, Transport};
use weft_engine::Symptom;
use weft_testing::hosts::{Host, isolated, rerun, role};
use weft_testing::traffic::{PATIENCE, Traffic, connect, finish, until};

fn is_long() -> bool {
    std::env::var_os("TEST_LONG").is_some()
}

/// The length of an outage in a short run, or in a long one.
fn outage(short: Duration, long: Duration) -> Duration {
    if is_long() { long } else { short }
}

fn pair(rails: usize) -> [Node; 2] {
    let short = [WORKERS[0], ("WEFT_TIMEOUT", "3")];
    Node::pair(rails, if is_long() { &[] } else { &short })
}

/// Traffic over two rails, on a fused device or on the second alone.
fn two_rails(fused: bool, rates: [&str; 2], sizes: &[usize]) -> (Node, Node, Traffic) {
    let [a, b] = pair(2);
    (0..2).for_each(|rail| a.host.shape(&format!("rail{rail}"), rates[rail]));
    let devices = [&a, &b].map(|node| if fused { node.engine.fuse(&[1, 0]).unwrap() } else { 1 });
    let traffic = Traffic::new(a.on(devices[0]), b.on(devices[1]), sizes).unwrap();
    (a, b, traffic)
}

/// Runs traffic until `rail` has carried another 4 MiB of it.
fn await_use(traffic: &mut Traffic, host: &Host, rail: &str) {
    let (start, before) = (Instant::now(), host.sent_bytes(rail));
    while host.sent_bytes(rail) < before + (4 << 20) {
        assert!(start.elapsed() < PATIENCE, "{rail} is not used");
        traffic.run_for(Duration::from_millis(50)).unwrap();
    }
}

fn survive_flaps(fused: bool) {
    let (a, b, mut traffic) = two_rails(fused, ["1gbit"; 2], MIXED);
    for (short, long) in [(300, 1), (600, 30), (900, 600)] {
        await_use(&mut traffic, &a.host, "rail1");
        a.host.sh("ip link set rail1 down");
        traffic.deliver(32).unwrap();
        traffic.run_for(outage(Duration::from_millis(short), Duration::from_secs(long))).unwrap();
        a.host.sh("ip link set rail1 up");
    }
    await_use(&mut traffic, &a.host, "rail1");
    // A silent loss, and of the other rail. Its pieces move first. It counts as lost only once a
    // new call goes unanswered, so it must last until then.
    let failovers = |node: &Node| {
        let mut rails = node.engine.status().remove(0).rails.into_iter();
        rails.find(|rail| rail.device == "rail0").unwrap().counters.failovers
    };
    let before = [&a, &b].map(failovers);
    b.host.set_deaf("rail0", true);
    traffic.deliver(32).unwrap();
    traffic.run_until(|| failovers(&a) > before[0] && failovers(&b) > before[1]).unwrap();
    b.host.set_deaf("rail0", false);
    await_use(&mut traffic, &a.host, "rail0");
    let rails = &a.engine.status()[0].rails;
    assert!(
        rails.iter().all(|rail| rail.counters.failovers > 0 && rail.counters.reconnects > 0),
        "{rails:?}"
    );

    b.host.sh("ip link set rail0 down; ip link set rail1 down");
    let errors = [Traffic::step_sender, Traffic::step_receiver]
        .map(|step| until(|| step(&mut traffic, usize::MAX).map(|()| None::<()>)));
    for error in errors.map(|error| error.unwrap_err().to_string()) {
        assert!(
            ["WEFT_TIMEOUT", "rail0 to 10.77.0.", "rail1 to 10.77.1.", "bytes outstanding"]
                .iter()
                .all(|part| error.contains(part)),
            "{error}"
        );
    }
}

#[test]
fn a_plain_device_survives_flaps_and_fails_when_all_paths_stay_down() {
    isolated(|| survive_flaps(false));
}

#[test]
fn a_fused_device_survives_flaps_and_fails_when_all_paths_stay_down() {
    isolated(|| survive_flaps(true));
}

fn follow_speeds(fused: bool) {
    // At these rates even a loaded machine keeps the fast rail full.
    let (a, _b, mut traffic) = two_rails(fused, ["100mbit", "10mbit"], &[1 << 20]);
    for (fast, slow) in [("rail0", "rail1"), ("rail1", "rail0")] {
        a.host.shape(fast, "100mbit");
        a.host.shape(slow, "10mbit");
        traffic.deliver(24).unwrap();
        let before = [fast, slow].map(|rail| a.host.sent_bytes(rail));
        traffic.deliver(48).unwrap();
        let [on_fast, on_slow] = [(fast, before[0]), (slow, before[1])]
            .map(|(rail, before)| a.host.sent_bytes(rail) - before);
        let share = on_slow as f64 / (on_fast + on_slow) as f64;
        assert!((0.06..0.12).contains(&share), "{slow} has 9% of the speed and carried {share:.3}");
    }
    // The rail that slowed down had seconds of work, which may have moved. It was never lost.
    let rails = &a.engine.status()[0].rails;
    assert!(rails.iter().all(|rail| rail.counters.losses == 0), "{rails:?}");
}

#[test]
fn a_plain_device_shares_bytes_by_speed() {
    isolated(|| follow_speeds(false));
}

#[test]
fn a_fused_device_shares_bytes_by_speed() {
    isolated(|| follow_speeds(true));
}

#[test]
fn hosts_may_have_different_numbers_of_rails() {
    isolated(|| {
        let hosts = Host::pair(3);
        let (a, b) = (
            Node::open(&hosts[0], WORKERS),
            Node::open(&hosts[1], &[("NCCL_SOCKET_IFNAME", "rail1,rail2")]),
        );
        let mut traffic = a.traffic_to(&b, MIXED);
        ["rail1", "rail2"].into_iter().for_each(|rail| await_use(&mut traffic, &a.host, rail));
    });
}

fn survive_resets(settings: &[(&str, &str)]) {
    isolated(|| {
        let (a, b, relay) = Relay::between_new_hosts(if is_long() { 1000 } else { 40 }, settings);
        let mut traffic = a.traffic_to(&b, MIXED);
        let start = Instant::now();
        while relay.resets_left() > 0 {
            assert!(start.elapsed() < 10 * PATIENCE);
            traffic.deliver(8).unwrap();
        }
        traffic.deliver(32).unwrap();
        assert!(a.engine.status()[0].rails[0].counters.reconnects >= 10);
    });
}

#[test]
fn a_waiting_receiver_reports_a_dead_path_but_not_a_quiet_peer() {
    isolated(|| {
        let [a, b] = pair(1);
        let (_sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
        let room = weft_testing::traffic::lend(vec![0; 5000].leak());
        // SAFETY: it is never freed.
        let request = unsafe { receiver.receive(&[Buffer { tag: 3, ..room }]) }.unwrap().unwrap();
        std::thread::sleep(outage(Duration::from_secs(6), Duration::from_secs(180)));
        assert!(receiver.test(request, &mut [0; _]).unwrap().is_none());
        a.host.sh("ip address flush dev rail0");
        b.host.enter();
        let error = finish(&*receiver, request).unwrap_err().to_string();
        let peer = format!(":{} at 10.77.0.1:", std::process::id());
        assert!(
            [&peer, "rail0", "5000 bytes outstanding"].iter().all(|part| error.contains(part)),
            "{error}"
        );
    });
}

#[test]
fn one_stream_that_is_reset_or_dropped_behind_the_senders_back_is_replaced() {
    isolated(|| {
        let [a, b] = Node::pair(1, WORKERS);
        // The socket takes a whole message at once, so no later write shows the trouble.
        let mut traffic = a.traffic_to(&b, &[40_000]);
        for verdict in ["reject with tcp reset", "drop"] {
            traffic.deliver(50).unwrap();
            let losses = || a.engine.status()[0].rails[0].counters.losses;
            let before = losses();
            // Only the data streams carry long packets.
            b.host.filter_input("cut", &format!("meta l4proto tcp meta length gt 1000 {verdict}"));
            let limit = traffic.sink.done + 1;
            until(|| {
                traffic.step_receiver(limit)?;
                traffic.step_sender(limit)?;
                Ok((losses() > before).then_some(()))
            })
            .unwrap();
            b.host.remove_filter("cut");
        }
        traffic.deliver(50).unwrap();
    });
}

#[test]
fn resets_at_any_offset_lose_and_repeat_nothing() {
    survive_resets(WORKERS);
}

#[test]
fn resets_lose_and_repeat_nothing_without_workers() {
    survive_resets(NO_WORKERS);
}

/// A switch with too small an MTU does this: links open, and only their data is lost.
#[test]
fn a_rail_that_connects_but_carries_nothing_is_kept_out() {
    isolated(|| {
        let [a, b] = Node::pair(2, WORKERS);
        (0..2).for_each(|rail| a.host.shape(&format!("rail{rail}"), "200mbit"));
        let mut traffic = a.traffic_to(&b, MIXED);
        await_use(&mut traffic, &a.host, "rail1");
        b.host.filter_input("small", "iifname rail1 meta length > 1000 drop");
        let rail = || a.engine.status()[0].rails[1].clone();
        traffic.run_until(|| rail().counters.losses > 0).unwrap();
        let given = rail().counters.bytes;
        traffic.run_until(|| rail().symptom == Some(Symptom::Mtu)).unwrap();
        assert_eq!(rail().counters.bytes, given);
        b.host.remove_filter("small");
        traffic.run_until(|| rail().symptom.is_none()).unwrap();
        assert!(rail().counters.bytes > given);
    });
}

#[test]
fn a_job_can_ask_to_be_aborted_on_failure() {
    isolated(|| {
        if role().as_deref() != Some("victim") {
            let output = rerun(&["prlimit", "--core=0"], "victim").output().unwrap();
            return assert_eq!(output.status.signal(), Some(libc::SIGABRT));
        }
        let [a, b] = Node::pair(1, &[("WEFT_ABORT_ON_FAILURE", "on")]);
        let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
        // SAFETY: it is empty.
        let request = unsafe { receiver.receive(&[Buffer::EMPTY]) }.unwrap().unwrap();
        drop(sender);
        let _ = finish(&*receiver, request);
    });
}
