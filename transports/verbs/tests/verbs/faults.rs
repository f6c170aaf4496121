//! Dead paths and dead peers, in the guest. Only one check gives the NIC a retry count.

use crate::stream::{Host, Receiving, Sending, Stream, host};
use crate::{assert_mentions, guest, output_of};
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use weft_core::Qos;
use weft_core::transport::Transport;
use weft_engine::RailStatus;
use weft_testing::traffic::until;

/// Set in a process that plays the receiving host.
pub const AS_PEER: &str = "RUST_TEST_AS_PEER";
const TIMEOUT: (&str, &str) = ("WEFT_TIMEOUT", "5s");

/// A fault that lasts until this is dropped.
struct Fault(String);

impl Fault {
    fn new(begin: &str, end: &str) -> Self {
        output_of(Command::new("sh").args(["-c", &format!("PATH=$PATH:/usr/sbin; {begin}")]));
        Self(format!("PATH=$PATH:/usr/sbin; {end}"))
    }

    fn pulled_cable(device: usize) -> Self {
        let wait = format!("until grep -q ACTIVE /sys/class/infiniband/rxe{device}/ports/1/state");
        let end = format!("ip link set sw{device} up; {wait}; do sleep 0.05; done");
        Self::new(&format!("ip link set sw{device} down"), &end)
    }

    fn silent_loss(device: usize) -> Self {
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
    let mut stream = Stream::new(&from, &to);
    stream.run_until(|_| ["rxe1", "rxe3"].iter().all(|device| bytes_on(&to, device) > 1 << 20));
    // The first rail carries the notes too.
    for (what, fault, device, (near, far)) in [
        ("the receiver's cable", Fault::pulled_cable as fn(_) -> _, 1, ("rxe0", "rxe1")),
        ("the sender's cable", Fault::pulled_cable, 2, ("rxe2", "rxe3")),
        ("every packet", Fault::silent_loss, 1, ("rxe0", "rxe1")),
    ] {
        let failovers = || rail(&from, near).unwrap().counters.failovers;
        let (before, fault) = (failovers(), fault(device));
        let noticed = stream.run_until(|_| failovers() > before);
        let resumed = noticed + stream.deliver(1);
        stream.deliver(20);
        assert!(!rail(&from, near).unwrap().up);

        drop(fault);
        let before = bytes_on(&to, far);
        let returned = stream.run_until(|_| bytes_on(&to, far) > before);
        stream.run_until(|_| bytes_on(&to, far) > before + (1 << 20));
        println!(
            "lost {what}: traffic resumed in {resumed:.2?}; the rail returned in {returned:.2?}"
        );
    }
}

/// Steps both ends until each has failed.
fn failures(stream: &mut Stream) -> [String; 2] {
    let (start, mut seen) = (Instant::now(), [None, None]);
    let both = until(|| {
        for (seen, step) in seen.iter_mut().zip([stream.0.step(), stream.1.step()]) {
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
    let mut stream = Stream::new(&from, &to);
    stream.deliver(7);
    let _fault = Fault::pulled_cable(1);
    let [sender, receiver] = failures(&mut stream);
    let both = ["has been dead for 5s (WEFT_TIMEOUT)", "bytes outstanding"];
    assert_mentions(&sender, &[both[0], both[1], "rxe0 to", "::ffff:192.0.2.2"]);
    assert_mentions(&receiver, &[both[0], both[1], "rxe1 to", "::ffff:192.0.2.1"]);
}

/// Short packets still pass, so a heartbeat of one byte would call the path alive for ever.
pub fn a_switch_with_a_small_mtu_fails_both_ends() {
    let (from, to) = (host("rxe0", &[TIMEOUT]), host("rxe1", &[TIMEOUT]));
    let mut stream = Stream::new(&from, &to);
    stream.deliver(7);
    let _fault = Fault::new("ip link set sw1 mtu 1500", "ip link set sw1 mtu 9000");
    let [sender, _] = failures(&mut stream);
    assert_mentions(&sender, &["WEFT_TIMEOUT", "passes their MTU"]);
}

pub fn a_failed_completion_names_both_ends() {
    let hasty = [TIMEOUT, ("NCCL_IB_RETRY_CNT", "1"), ("NCCL_IB_TIMEOUT", "12")];
    let (from, to) = (host("rxe0", &hasty), host("rxe1", &[]));
    // With the addresses resolved already, only the packets can go missing.
    Stream::new(&host("rxe0", &[]), &to).deliver(1);
    let _fault = Fault::silent_loss(1);
    let failure = crate::stream::connect(&from, &to).err().unwrap().to_string();
    let expected = [
        "failed with status 12",
        "on rxe0 port 1 from RoCE v2 GID ::ffff:192.0.2.1 (index 1) to RoCE v2 GID ::ffff:192.0.2.2",
        "whether the GIDs reach each other",
    ];
    assert_mentions(&failure, &expected);
}

pub fn receive_for_ever() {
    let host = host("rxe1", &[]);
    let (mut listener, handle) = host.listen(0).unwrap();
    std::io::stderr().write_all(&handle).unwrap();
    let mut receiving = Receiving::new(until(|| listener.accept()).unwrap());
    until(|| receiving.step().map(|()| None::<()>)).unwrap();
}

pub fn a_stopped_peer_is_late_and_a_killed_one_is_gone() {
    let mut peer = Command::new(std::env::current_exe().unwrap());
    peer.args(guest::ITSELF).env(AS_PEER, "1").stdout(Stdio::null()).stderr(Stdio::piped());
    let (mut peer, mut handle) = (peer.spawn().unwrap(), [0; _]);
    peer.stderr.as_mut().unwrap().read_exact(&mut handle).unwrap();
    let pid = peer.id() as i32;
    // SAFETY: the process is our child, and has not been waited for.
    let signal = |signal| assert_eq!(unsafe { libc::kill(pid, signal) }, 0);

    let from = host("rxe0", &[]);
    let mut sending = Sending::new(until(|| from.connect(0, &mut handle, Qos::default())).unwrap());
    let mut run_until =
        |is_enough: &dyn Fn() -> bool| until(|| sending.step().map(|()| is_enough().then_some(())));
    let messages = || from.status()[0].counters.messages;
    run_until(&|| messages() > 10).unwrap();

    signal(libc::SIGSTOP);
    let stopped = Instant::now();
    run_until(&|| stopped.elapsed() > Duration::from_secs(3)).unwrap();
    assert_eq!(rail(&from, "rxe0").unwrap().counters.losses, 0);
    signal(libc::SIGCONT);
    let before = messages();
    run_until(&|| messages() > before + 10).unwrap();

    peer.kill().and_then(|()| peer.wait()).unwrap();
    let killed = Instant::now();
    let failure = run_until(&|| false).unwrap_err().to_string();
    println!("a killed peer was reported in {:.2?}", killed.elapsed());
    assert_mentions(&failure, &["is gone"]);
}
