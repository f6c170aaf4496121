//! Connections that share a peer, on real sockets and threads.

use crate::{MIXED, NO_WORKERS, Node, WORKERS, lend_pages};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};
use weft_conformance::Pages;
use weft_core::transport::{Buffer, Receiver, Sender};
use weft_testing::hosts::isolated;
use weft_testing::traffic::{Traffic, connect, finish, lend, until};

const LARGE: usize = 1 << 20;

/// Memory that outlives every connection.
fn memory(len: usize) -> Buffer {
    lend(vec![1; len].leak())
}

fn losses(node: &Node) -> u64 {
    node.engine.status()[0].rails.iter().map(|rail| rail.counters.losses).sum()
}

/// Three threads connect, move messages and abort, beside one connection that lasts if `has_lasting`.
fn churn(settings: &[(&str, &str)], has_lasting: bool) {
    let [a, b] = &Node::pair(2, settings);
    let is_over = &AtomicBool::new(false);
    let lasting = has_lasting.then(|| a.traffic_to(b, MIXED));
    thread::scope(|scope| {
        for index in 0..3 {
            scope.spawn(move || {
                for round in (index..).take_while(|_| !is_over.load(Relaxed)) {
                    let mut traffic = a.traffic_to(b, MIXED);
                    traffic.deliver(round % 5).unwrap();
                    if round % 3 > 0 {
                        traffic.run_for(Duration::from_millis(round as u64 % 7)).unwrap();
                    }
                    let Traffic { sender, receiver, source, sink, .. } = traffic;
                    let drop_sender = || (a.host.enter(), drop(sender));
                    let drop_receiver = || (b.host.enter(), drop(receiver));
                    if round % 2 == 0 {
                        _ = (drop_sender(), drop_receiver());
                    } else {
                        _ = (drop_receiver(), drop_sender());
                    }
                    drop((source, sink));
                    thread::sleep(Duration::from_millis(round as u64 % 11 * 4));
                }
            });
        }
        scope.spawn(|| {
            thread::sleep(Duration::from_secs(4));
            is_over.store(true, Relaxed);
        });
        if let Some(mut lasting) = lasting {
            lasting.run_until(|| is_over.load(Relaxed)).unwrap();
            lasting.deliver(1).unwrap();
        }
    });
    until(|| Ok((a.engine.status().len() + b.engine.status().len() == 0).then_some(()))).unwrap();
}

#[test]
fn threads_that_connect_and_abort_do_not_harm_a_lasting_connection() {
    isolated(|| churn(WORKERS, true));
}

#[test]
fn threads_that_connect_and_abort_race_the_end_of_their_peer() {
    isolated(|| churn(NO_WORKERS, false));
}

#[test]
fn aborts_on_a_sound_network_count_as_no_lost_link_at_either_end() {
    isolated(|| {
        let [a, b] = Node::pair(2, WORKERS);
        (0..2).for_each(|rail| a.host.shape(&format!("rail{rail}"), "500mbit"));
        let mut lasting = a.traffic_to(&b, &[8]);
        let counts = [false, true].map(|aborts_receiver| {
            let before = [losses(&a), losses(&b)];
            for _ in 0..10 {
                let mut aborted = a.traffic_to(&b, &[LARGE]);
                aborted.run_for(Duration::from_millis(50)).unwrap();
                let Traffic { sender, receiver, source: _source, sink: _sink, .. } = aborted;
                if aborts_receiver {
                    drop(receiver);
                    lasting.deliver(8).unwrap();
                    drop(sender);
                } else {
                    drop(sender);
                    lasting.deliver(8).unwrap();
                    drop(receiver);
                }
            }
            [losses(&a) - before[0], losses(&b) - before[1]]
        });
        assert_eq!(counts, [[0; 2]; 2], "by who aborts, then by who counts; the sender is first");
    });
}

/// A connection whose receives are exposed as they are posted, since it has had one long message.
/// Its peer has then had time to settle.
fn connect_exposing(from: &Node, to: &Node) -> (Box<dyn Sender>, Box<dyn Receiver>) {
    let (sender, receiver) = connect(from.on(0), to.on(0)).unwrap();
    // SAFETY: they came from `memory`.
    unsafe {
        let (receive, message) = (receiver.receive(&[memory(LARGE)]).unwrap(), memory(LARGE));
        finish(&*sender, until(|| sender.send(&message)).unwrap()).unwrap();
        finish(&*receiver, receive.unwrap()).unwrap();
    }
    thread::sleep(Duration::from_millis(1500));
    (sender, receiver)
}

/// Receives the message with tag 1 into a buffer that is too short for it.
fn fail_with_a_short_buffer(receiver: Box<dyn Receiver>) {
    // SAFETY: it came from `memory`.
    let receive = unsafe { receiver.receive(&[Buffer { tag: 1, ..memory(4) }]) };
    receive.and_then(|request| finish(&*receiver, request.unwrap())).unwrap_err();
}

/// A sender leaves right after its last message, and then `abort` ends a sibling at the receiver.
/// That sibling has a buffer exposed, and holds a message of 8 bytes with tag 1.
fn abort_a_sibling_after_the_sender_has_left(abort: fn(Box<dyn Receiver>)) {
    // The receiver's next tick would read the message, so each try leaves at another time.
    let leave_after = |millis: u64| {
        let [a, b] = Node::pair(1, &[("WEFT_TCP_WORKERS", "0"), ("WEFT_TIMEOUT", "10")]);
        // The end of the link would wake the receiver's service thread, which would read it.
        b.host.filter_input("ends", "tcp flags & (fin | rst) != 0 drop");
        let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
        let (other_sender, other_receiver) = connect_exposing(&a, &b);
        let mut sizes = [0; _];
        // SAFETY: they came from `memory`.
        unsafe {
            let held = Buffer { tag: 1, ..memory(8) };
            finish(&*other_sender, until(|| other_sender.send(&held)).unwrap()).unwrap();
            // While a caller polls, the service thread looks only once in a tick.
            let pending = other_receiver.receive(&[memory(LARGE)]).unwrap().unwrap();
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(millis) {
                assert!(other_receiver.test(pending, &mut sizes).unwrap().is_none());
                let message = memory(8);
                finish(&*sender, until(|| sender.send(&message)).unwrap()).unwrap();
                finish(&*receiver, receiver.receive(&[memory(8)]).unwrap().unwrap()).unwrap();
                thread::sleep(Duration::from_millis(1));
            }
            a.host.enter();
            let message = memory(8);
            finish(&*sender, until(|| sender.send(&message)).unwrap()).unwrap();
            drop((sender, other_sender));
            drop(a.engine);

            b.host.enter();
            abort(other_receiver);
            let receive = receiver.receive(&[memory(8)]).unwrap().unwrap();
            assert_eq!(finish(&*receiver, receive).unwrap(), 8);
        }
    };
    isolated(|| (200..300).step_by(20).for_each(leave_after));
}

#[test]
fn a_siblings_abort_loses_no_message_of_a_sender_that_has_left() {
    abort_a_sibling_after_the_sender_has_left(drop);
}

#[test]
fn a_siblings_oversize_message_loses_none_of_a_sender_that_has_left() {
    abort_a_sibling_after_the_sender_has_left(fail_with_a_short_buffer);
}

/// Long eager messages wait in the socket while `abort` ends a sibling, which has a buffer exposed.
/// They must be read before the link is dropped, since a sender that is killed cannot repeat them.
/// Ahead of them comes a message with tag 1 for the sibling, which has read it if `is_held`.
fn abort_a_sibling_ahead_of_unread_messages(abort: fn(Box<dyn Receiver>), is_held: bool) {
    const LEN: usize = 12 << 10;
    isolated(|| {
        let [a, b] = Node::pair(1, NO_WORKERS);
        let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
        let (other_sender, other_receiver) = connect_exposing(&a, &b);
        // SAFETY: they came from `memory`.
        unsafe {
            let send = |sender: &dyn Sender, tag| {
                let message = Buffer { tag, ..memory(LEN) };
                finish(sender, until(|| sender.send(&message)).unwrap()).unwrap();
            };
            if is_held {
                send(&*other_sender, 1);
            }
            // While a caller polls, the service thread looks only once in a tick.
            let pending = other_receiver.receive(&[memory(LARGE)]).unwrap().unwrap();
            for _ in 0..230 {
                assert!(other_receiver.test(pending, &mut [0; _]).unwrap().is_none());
                thread::sleep(Duration::from_millis(1));
            }
            if !is_held {
                send(&*other_sender, 1);
            }
            (0..4).for_each(|_| send(&*sender, 0));
            until(|| Ok((!a.host.sh("ss -ti").contains("notsent")).then_some(()))).unwrap();
            abort(other_receiver);
            for _ in 0..4 {
                let receive = receiver.receive(&[memory(LEN)]).unwrap().unwrap();
                assert_eq!(receiver.test(receive, &mut [0; _]).unwrap(), Some(1));
            }
        }
    });
}

#[test]
fn a_siblings_abort_first_reads_every_message_that_has_arrived() {
    abort_a_sibling_ahead_of_unread_messages(drop, true);
}

#[test]
fn a_siblings_short_buffer_for_a_held_message_first_reads_every_other() {
    abort_a_sibling_ahead_of_unread_messages(fail_with_a_short_buffer, true);
}

#[test]
fn a_siblings_oversize_message_first_reads_every_message_behind_it() {
    abort_a_sibling_ahead_of_unread_messages(fail_with_a_short_buffer, false);
}

#[test]
fn a_buffer_that_cannot_be_written_fails_only_its_own_connection() {
    isolated(|| {
        // Only the kernel's copy gives an error, where the decoder's would fault.
        let [a, b] =
            Node::pair(1, &[NO_WORKERS[0], ("WEFT_TIMEOUT", "3"), ("WEFT_COMPRESSION", "off")]);
        let (sender, receiver) = connect(a.on(0), b.on(0)).unwrap();
        let (bad_sender, bad_receiver) = connect(a.on(0), b.on(0)).unwrap();
        let pages = Pages::new(64 * LARGE).unwrap();
        let (room, message) = (lend_pages(&pages, 64 * LARGE), memory(64 * LARGE));
        // SAFETY: all outlive the connections. Weft may itself copy the first bytes of a frame, so
        // the protected pages lie in the middle of one of these 512 KiB frames, where the kernel writes.
        unsafe {
            let middle = room.address.add(33 * LARGE + (256 << 10)).cast();
            assert_eq!(libc::mprotect(middle, 64 << 10, libc::PROT_READ), 0);
            let receive = receiver.receive(&[memory(8)]).unwrap().unwrap();
            let bad_receive = bad_receiver.receive(&[room]).unwrap().unwrap();
            until(|| bad_sender.send(&message)).unwrap();
            finish(&*bad_receiver, bad_receive).unwrap_err();
            let message = memory(8);
            until(|| sender.send(&message)).unwrap();
            assert_eq!(finish(&*receiver, receive).unwrap(), 8);
        }
    });
}

#[test]
fn a_connection_with_a_long_queue_does_not_hold_up_a_siblings_messages() {
    isolated(|| {
        for settings in [NO_WORKERS, WORKERS, &[("WEFT_TCP_STREAMS", "0")]] {
            let [a, b] = Node::pair(1, settings);
            a.host.shape("rail0", "400mbit");
            // What the kernel holds goes first whatever Weft does.
            a.host.sh("echo 4096 65536 262144 >/proc/sys/net/ipv4/tcp_wmem");
            let mut sibling = a.traffic_to(&b, &[64 << 10, 8]);
            // Together they keep 32 messages queued.
            let mut bulk = [(); 4].map(|()| a.traffic_to(&b, &[LARGE]));
            let mut step_bulk = || -> usize {
                let step = |it: &mut Traffic| {
                    it.step_sender(usize::MAX).and(it.step_receiver(usize::MAX)).unwrap();
                    it.sink.done
                };
                bulk.iter_mut().map(step).sum()
            };
            until(|| Ok((step_bulk() >= 40).then_some(()))).unwrap();
            for limit in 1..=4 {
                let before = step_bulk();
                let after = until(|| {
                    sibling.step_sender(limit).and(sibling.step_receiver(limit))?;
                    Ok(Some(step_bulk()).filter(|_| sibling.sink.done == limit))
                });
                let overtook = after.unwrap() - before;
                assert!(
                    overtook <= 16,
                    "{overtook} went before message {limit}, with {settings:?}"
                );
            }
        }
    });
}

#[test]
fn traffic_goes_on_after_pauses_that_free_tables_and_end_streams() {
    isolated(|| {
        let pauses = [9_950, 10_050, 10_150, 10_250, 15_050, 15_150, 15_250, 15_350, 17_000];
        thread::scope(|scope| {
            for (index, pause) in pauses.into_iter().enumerate() {
                scope.spawn(move || {
                    let [a, b] = Node::pair(2, [WORKERS, NO_WORKERS][index % 2]);
                    let mut traffic = a.traffic_to(&b, MIXED);
                    traffic.deliver(32).unwrap();
                    thread::sleep(Duration::from_millis(pause));
                    let (sender, receiver) = (&traffic.sender, &traffic.receiver);
                    let (room, message) = (memory(LARGE), memory(LARGE));
                    // SAFETY: they came from `memory`.
                    unsafe {
                        let receive = receiver.receive(&[room]).unwrap().unwrap();
                        a.host.enter();
                        finish(&**sender, until(|| sender.send(&message)).unwrap()).unwrap();
                        finish(&**receiver, receive).unwrap();
                    }
                    traffic.deliver(32).unwrap();
                    assert_eq!([losses(&a), losses(&b)], [0; 2]);
                });
            }
        });
    });
}
