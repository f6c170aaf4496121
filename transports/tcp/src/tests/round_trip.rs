//! What a link makes of its round trips, and keeps out of them.

use super::{Rig, SENDER};
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;
use weft_core::fabric::{LONG_PATH, Link, Posted};
use weft_testing::hosts::{Host, isolated};

/// Beside sockets that fill a queue, one under BBR gets half its share or less.
#[test]
fn a_link_that_opened_behind_a_queue_does_not_keep_bbr() {
    isolated(|| {
        let hosts = Host::pair(1);
        // A kernel may lack it, or allow it to root alone.
        hosts[SENDER].sh("echo bbr >/proc/sys/net/ipv4/tcp_congestion_control || true");
        hosts[SENDER].sh("tc qdisc add dev rail0 root tbf rate 2mbit burst 2kb limit 1mb");
        let (filler, is_open) = (UdpSocket::bind("10.77.0.1:0").unwrap(), AtomicBool::new(false));
        let fill = || filler.send_to(&[0; 1400], "10.77.0.2:9").is_ok();
        assert!((0..50).all(|_| fill()));
        let mut rig = thread::scope(|scope| {
            // Its sends block while its buffer is full, which keeps the queue as long as it is.
            scope.spawn(|| (0..5000).take_while(|_| !is_open.load(Relaxed) && fill()).count());
            let rig = Rig::between(hosts.clone(), &[]);
            is_open.store(true, Relaxed);
            rig
        });
        let round_trip = |rig: &Rig| rig.ends[SENDER].link.least_round_trip().unwrap();
        assert!(round_trip(&rig) >= LONG_PATH);
        while round_trip(&rig) >= LONG_PATH {
            assert_eq!(rig.ends[SENDER].tell(b"again"), Posted::Yes);
            rig.run_for(Duration::from_millis(10)).unwrap();
            let now = rig.started.elapsed();
            assert!(now < super::EVENTUALLY);
            rig.ends[SENDER].link.tend(now).unwrap();
        }
        let sockets = hosts[SENDER].sh("ss -Hti state established");
        assert!(sockets.contains("10.77.0.2") && !sockets.contains("bbr"), "{sockets}");
    });
}

/// A pause of this thread can make an acknowledgement overdue, so not every round counts.
#[test]
fn a_short_note_is_acknowledged_by_the_poll_after_the_one_that_reads_it() {
    isolated(|| {
        let mut rig = Rig::new(&[]);
        let [sender, receiver] = &mut rig.ends;
        let mut round = || {
            assert_eq!(sender.tell(b"short"), Posted::Yes);
            let mut notes = 0;
            while notes == 0 {
                receiver.link.poll(&mut |_| notes += 1).unwrap();
            }
            let was_delayed = !sender.link.is_delivered();
            receiver.link.poll(&mut |_| unreachable!()).unwrap();
            was_delayed && sender.link.is_delivered()
        };
        assert!((0..20).filter(|_| round()).count() >= 10);
    });
}
