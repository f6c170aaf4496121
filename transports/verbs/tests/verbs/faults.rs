//! Dead paths in the guest, and what the errors say of them. Only one check gives the NIC a retry
//! count. `tests/faults` has what is common to all transports.

use crate::hosts::{Host, connect, host, traffic};
use crate::{assert_says, output_of};
use std::process::Command;
use std::time::{Duration, Instant};
use weft_engine::RailStatus;
use weft_testing::traffic::{Traffic, until};

const TIMEOUT: (&str, &str) = ("WEFT_TIMEOUT", "5s");

/// A fault that lasts until this is dropped.
pub struct Fault(String);

impl Fault {
    fn new(begin: &str, end: &str) -> Self {
        output_of(Command::new("sh").args(["-c", &format!("PATH=$PATH:/usr/sbin; {begin}")]));
        Self(format!("PATH=$PATH:/usr/sbin; {end}"))
    }

    pub fn pulled_cable(device: usize) -> Self {
        let wait = format!("until grep -q ACTIVE /sys/class/infiniband/rxe{device}/ports/1/state");
        let end = format!("ip link set sw{device} up; {wait}; do sleep 0.05; done");
        Self::new(&format!("ip link set sw{device} down"), &end)
    }

    pub fn silent_loss(device: usize) -> Self {
        let place = format!("dev sw{device} root");
        Self::new(
            &format!("tc qdisc add {place} netem loss 100%"),
            &format!("tc qdisc del {place}"),
        )
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        output_of(Command::new("sh").args(["-c", &self.0]));
    }
}

fn rail(host: &Host, device: &str) -> Option<RailStatus> {
    host.status().remove(0).rails.into_iter().find(|rail| rail.device == device)
}

fn bytes_on(host: &Host, device: &str) -> u64 {
    rail(host, device).map_or(0, |rail| rail.counters.bytes)
}

pub fn a_pulled_cable_costs_no_data_and_its_rail_returns() {
    let (from, to) = (host("rxe0,rxe2", &[]), host("rxe1,rxe3", &[]));
    let mut traffic = traffic(&from, &to);
    traffic
        .run_until(|| ["rxe1", "rxe3"].iter().all(|device| bytes_on(&to, device) > 1 << 20))
        .unwrap();
    // The first rail carries the notes too.
    for (what, fault, device, (near, far)) in [
        ("the receiver's cable", Fault::pulled_cable as fn(_) -> _, 1, ("rxe0", "rxe1")),
        ("the sender's cable", Fault::pulled_cable, 2, ("rxe2", "rxe3")),
        ("every packet", Fault::silent_loss, 1, ("rxe0", "rxe1")),
    ] {
        let failovers = || rail(&from, near).unwrap().counters.failovers;
        let (before, fault) = (failovers(), fault(device));
        let start = Instant::now();
        traffic.run_until(|| failovers() > before).unwrap();
        traffic.deliver(0).unwrap();
        let resumed = start.elapsed();
        traffic.deliver(20).unwrap();
        assert!(!rail(&from, near).unwrap().up);

        drop(fault);
        let before = bytes_on(&to, far);
        let returned = traffic.run_until(|| bytes_on(&to, far) > before).unwrap();
        traffic.run_until(|| bytes_on(&to, far) > before + (1 << 20)).unwrap();
        println!(
            "lost {what}: traffic resumed in {resumed:.2?}; the rail returned in {returned:.2?}"
        );
    }
}

/// Steps both ends until each has failed.
pub fn failures(traffic: &mut Traffic) -> [String; 2] {
    let (start, mut seen) = (Instant::now(), [None, None]);
    let both = until(|| {
        for (seen, step) in seen
            .iter_mut()
            .zip([traffic.step_sender(usize::MAX), traffic.step_receiver(usize::MAX)])
        {
            *seen = seen.take().or(step.err().map(|error| (error.to_string(), start.elapsed())));
        }
        Ok(seen[0].clone().zip(seen[1].clone()))
    });
    let (sender, receiver) = both.unwrap();
    println!("the sender failed in {:.1?}: {}", sender.1, sender.0);
    println!("the receiver failed in {:.1?}: {}", receiver.1, receiver.0);
    assert!(sender.1.max(receiver.1) < Duration::from_secs(20));
    [sender.0, receiver.0]
}

/// The side channel goes on working, and must not be taken for a sign that the path does.
pub fn losing_the_only_path_fails_both_ends() {
    let (from, to) = (host("rxe0", &[TIMEOUT]), host("rxe1", &[TIMEOUT]));
    let mut traffic = traffic(&from, &to);
    traffic.deliver(7).unwrap();
    let _fault = Fault::pulled_cable(1);
    let [sender, receiver] = failures(&mut traffic);
    let both = ["has been dead for 5s (WEFT_TIMEOUT)", "bytes outstanding"];
    assert_says(&sender, &[both[0], both[1], "rxe0 to", "::ffff:192.0.2.2"]);
    assert_says(&receiver, &[both[0], both[1], "rxe1 to", "::ffff:192.0.2.1"]);
}

/// Short packets still pass, so a heartbeat of one byte would call the path alive for ever.
pub fn a_switch_with_a_small_mtu_fails_both_ends() {
    let (from, to) = (host("rxe0", &[TIMEOUT]), host("rxe1", &[TIMEOUT]));
    let mut traffic = traffic(&from, &to);
    traffic.deliver(7).unwrap();
    let _fault = Fault::new("ip link set sw1 mtu 1500", "ip link set sw1 mtu 9000");
    let [sender, _] = failures(&mut traffic);
    assert_says(&sender, &["WEFT_TIMEOUT", "passes their MTU"]);
}

pub fn a_failed_completion_names_both_ends() {
    let hasty = [TIMEOUT, ("NCCL_IB_RETRY_CNT", "1"), ("NCCL_IB_TIMEOUT", "12")];
    let (from, to) = (host("rxe0", &hasty), host("rxe1", &[]));
    // With the addresses resolved already, only the packets can go missing.
    traffic(&host("rxe0", &[]), &to).deliver(1).unwrap();
    let _fault = Fault::silent_loss(1);
    let failure = connect(&from, &to).err().unwrap().to_string();
    let expected = [
        "failed with status 12",
        "on rxe0 port 1 from RoCE v2 GID ::ffff:192.0.2.1 (index 1) to RoCE v2 GID ::ffff:192.0.2.2",
        "whether the GIDs reach each other",
    ];
    assert_says(&failure, &expected);
}
