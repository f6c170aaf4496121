//! Connections that share a peer, on real sockets and threads.

use crate::{MIXED, NO_WORKERS, Node, WORKERS};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;
use weft_core::transport::Buffer;
use weft_testing::hosts::isolated;
use weft_testing::traffic::{Traffic, finish, lend, until};

pub const LARGE: usize = 1 << 20;

/// Memory that outlives every connection.
pub fn memory(len: usize) -> Buffer {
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
