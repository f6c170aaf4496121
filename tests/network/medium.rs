//! Messages that are eager or puts, as suits the moment.

use crate::{Node, WORKERS};
use std::thread;
use std::time::Duration;
use weft_conformance::Pattern;
use weft_testing::hosts::isolated;
use weft_testing::traffic::{connect, finish, lend, until};

const MEDIUM: usize = 32 << 10;
/// Otherwise a link now and then takes a put, to see whether it should compress.
const PLAIN: (&str, &str) = ("WEFT_COMPRESSION", "off");

/// How many messages of `len` bytes a sender is rid of before any receive is posted, if it
/// `tests_each` at once or else only after the last.
fn sent_unasked(rails: usize, settings: &[(&str, &str)], len: usize, tests_each: bool) -> usize {
    let [a, b] = Node::pair(rails, settings);
    let mut opening = a.traffic_to(&b, &[1 << 20]);
    let has_used = |rail| a.host.sent_bytes(&format!("rail{rail}")) > 4 << 20;
    opening.run_until(|| (0..rails).all(has_used)).unwrap();
    opening.deliver(0).unwrap();
    let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
    let mut messages: Vec<_> = (0..20).map(|number| vec![number; len]).collect();
    let (mut sent, mut pending) = (0, Vec::new());
    // SAFETY: the memory outlives the ends, and is touched only while no request is pending.
    unsafe {
        for message in &mut messages {
            let Some(request) = sender.send(&lend(message)).unwrap() else { break };
            sent += 1;
            match tests_each {
                true => assert_eq!(finish(&*sender, request).unwrap(), len),
                false => pending.push(request),
            }
        }
        pending.into_iter().for_each(|it| assert_eq!(finish(&*sender, it).unwrap(), len));
        for message in &messages[..sent] {
            let mut room = vec![u8::MAX; len];
            let request = until(|| receiver.receive(&[lend(&mut room)])).unwrap();
            assert_eq!(finish(&*receiver, request).unwrap(), len);
            assert!(room == *message);
        }
    }
    sent
}

#[test]
fn they_wait_for_no_receive_up_to_the_window() {
    isolated(|| {
        assert_eq!(sent_unasked(1, &[PLAIN], MEDIUM, true), 5);
        assert_eq!(sent_unasked(1, &[PLAIN], MEDIUM + 1, true), 0);
    });
}

#[test]
fn a_stream_of_them_or_several_rails_or_a_setting_make_them_puts() {
    isolated(|| {
        assert_eq!(sent_unasked(1, &[PLAIN], MEDIUM, false), 4);
        assert_eq!(sent_unasked(2, &[PLAIN], MEDIUM, true), 0);
        assert_eq!(sent_unasked(1, &[PLAIN, ("WEFT_TCP_EAGER_LIMIT", "16K")], MEDIUM, true), 0);
    });
}

/// As in the steps of a ring, where no message ever waits behind another.
#[test]
fn a_slow_link_compresses_them_even_one_at_a_time() {
    isolated(|| {
        Pattern::make_all_compressible();
        let [a, b] = Node::pair(1, WORKERS);
        a.host.sh("tc qdisc add dev rail0 root tbf rate 100mbit burst 4kb latency 50ms");
        let mut traffic = a.traffic_to(&b, &[MEDIUM]);
        let mut wire_share = |messages: usize| {
            let before = a.host.sent_bytes("rail0");
            (0..messages).for_each(|_| traffic.deliver(1).unwrap());
            (a.host.sent_bytes("rail0") - before) as f64 / (messages * MEDIUM) as f64
        };
        wire_share(100);
        thread::sleep(Duration::from_millis(200));
        let share = wire_share(100);
        assert!(share < 0.8, "{share}");
    });
}
