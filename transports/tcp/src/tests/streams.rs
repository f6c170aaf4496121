//! Data streams come with the traffic, go with it, and are never needed.

use super::{RECEIVER, Rig, SENDER, TICK, is_readable, span};
use crate::link::STREAM_RETRY;
use crate::streams::IDLE_TIME;
use weft_core::Qos;
use weft_core::fabric::{Fabric, Link, Posted, Put, Target};
use weft_testing::assert_says;
use weft_testing::footprint::{
    allow_all_descriptors, descriptors, heap_bytes, limit_descriptors, plugin_threads,
};
use weft_testing::hosts::isolated;
use weft_testing::traffic::until;

const WORKERS: &[(&str, &str)] = &[("WEFT_TCP_WORKERS", "3")];
/// What a link opens by default for [`WORKERS`].
const STREAMS: usize = 6;
const NO_WORKERS: &[(&str, &str)] = &[("WEFT_TCP_WORKERS", "0")];
const NEW_CALLS: &str = "tcp flags & (syn | ack) == syn";

impl Rig {
    /// Sends messages until `streams` streams are open, and then sees that they carry the next.
    fn open_streams(&mut self, streams: usize) {
        // The count alone could be of a probe connection, or of a stream that was given up.
        self.run_until(|rig| rig.sends_on_streams() && rig.sockets(RECEIVER) == 1 + streams)
            .unwrap();
        self.run_for(3 * TICK).unwrap();
        assert!(self.sends_on_streams());
        assert_eq!([SENDER, RECEIVER].map(|side| self.sockets(side)), [1 + streams; 2]);
    }

    /// Sends a message, and returns whether it avoided the control socket.
    fn sends_on_streams(&mut self) -> bool {
        let before = self.ends[SENDER].link.control_bytes();
        self.send_message();
        self.run_for(TICK).unwrap();
        self.ends[SENDER].link.control_bytes() - before < 1000
    }

    /// Lets the sender see that its streams are idle, and moves the clock on to their end.
    fn skip_idle_time(&mut self) {
        self.run_for(4 * TICK).unwrap();
        self.skipped += IDLE_TIME;
    }
}

#[test]
fn streams_open_under_traffic_and_leave_one_descriptor_when_it_stops() {
    isolated(|| {
        for (settings, streams) in [(WORKERS, STREAMS), (NO_WORKERS, 1)] {
            let mut rig = Rig::new(settings);
            let (quiet_descriptors, quiet_heap) = (descriptors(), heap_bytes());
            for _ in 0..3 {
                assert_eq!([SENDER, RECEIVER].map(|side| rig.sockets(side)), [1, 1]);
                rig.open_streams(streams);
                rig.skip_idle_time();
                rig.run_until(|rig| rig.is_quiet()).unwrap();
                assert_eq!(descriptors(), quiet_descriptors);
                assert!(plugin_threads().is_empty());
                assert!(heap_bytes() < quiet_heap + (128 << 10));
            }
        }
    });
}

#[test]
fn a_middling_put_goes_to_the_workers_that_another_link_keeps_awake() {
    isolated(|| {
        let mut rig = Rig::new(&[("WEFT_TCP_WORKERS", "3"), ("WEFT_TCP_SPIN", "10s")]);
        let mut source = vec![0; 24 << 10];
        let mut opens_streams = |rig: &mut Rig| {
            rig.hosts[RECEIVER].enter();
            let (_listener, address) = rig.fabrics[RECEIVER].listen(0).unwrap();
            rig.hosts[SENDER].enter();
            let fabric = &rig.fabrics[SENDER];
            let mut dial = fabric.dial(0, &address, Qos::default()).unwrap();
            let mut link = until(|| fabric.poll_dial(&mut dial)).unwrap();
            let (source, target, before) = (span(&mut source), Target::default(), descriptors());
            // SAFETY: the source outlives the link.
            let posted = unsafe { link.put(Put { op: 0, source, target, offset: 0, stamp: 0 }) };
            assert_eq!(posted.unwrap(), Posted::Yes);
            descriptors() > before
        };
        assert!(!opens_streams(&mut rig));
        rig.send_message();
        assert!(opens_streams(&mut rig));
    });
}

#[test]
fn the_pause_of_a_training_step_keeps_the_streams() {
    isolated(|| {
        let mut rig = Rig::new(WORKERS);
        rig.open_streams(STREAMS);
        for _ in 0..3 {
            rig.run_for(3 * TICK).unwrap();
            rig.skipped += 100 * TICK;
            rig.run_for(3 * TICK).unwrap();
            assert!(rig.sends_on_streams());
        }
    });
}

#[test]
fn puts_are_not_lost_at_any_moment_of_the_close() {
    isolated(|| {
        for settings in [WORKERS, NO_WORKERS] {
            let mut rig = Rig::new(settings);
            for steps in 0..5 {
                rig.send_message();
                rig.skip_idle_time();
                for _ in 0..steps {
                    rig.step().unwrap();
                    rig.skipped += TICK;
                }
                rig.send_message();
            }
        }
    });
}

#[test]
fn a_stopped_receiver_delays_the_opening_and_the_close_and_fails_neither() {
    isolated(|| {
        let mut rig = Rig::new(NO_WORKERS);
        for _ in 0..2 {
            rig.ends[RECEIVER].is_stopped = true;
            rig.start_message();
            rig.skip_idle_time();
            rig.run_for(20 * TICK).unwrap();
            rig.ends[RECEIVER].is_stopped = false;
            rig.finish_message();
            rig.open_streams(1);

            rig.ends[RECEIVER].is_stopped = true;
            rig.skip_idle_time();
            rig.run_for(20 * TICK).unwrap();
            assert_eq!(rig.sockets(SENDER), 2);
            rig.ends[RECEIVER].is_stopped = false;
            rig.run_until(|rig| rig.is_quiet() && rig.sockets(RECEIVER) == 1).unwrap();
        }
    });
}

#[test]
fn a_firewall_that_stops_streams_costs_only_speed() {
    isolated(|| {
        for verdict in ["drop", "reject", "reject with tcp reset"] {
            let mut rig = Rig::new(WORKERS);
            rig.filter(&format!("{NEW_CALLS} {verdict}"));
            for _ in 0..4 {
                assert!(!rig.sends_on_streams());
            }
            rig.skip_idle_time();
            rig.run_until(|rig| rig.is_quiet()).unwrap();
            assert_eq!(rig.sockets(SENDER), 1);
            rig.hosts[RECEIVER].sh("nft delete table inet test");
            rig.open_streams(STREAMS);
        }
    });
}

#[test]
fn scarce_descriptors_at_either_end_are_left_to_the_application() {
    isolated(|| {
        let scarce = || limit_descriptors(descriptors() as u64 + 60);
        let application: Vec<_> = (0..300).map(|_| std::fs::File::open("/dev/null")).collect();
        for side in [SENDER, RECEIVER] {
            let mut rig = Rig::new(WORKERS);
            // Both ends share this process's limit, so it drops before or after the streams' dial.
            if side == SENDER {
                scarce();
            }
            rig.start_message();
            assert_eq!(rig.sockets(SENDER), if side == SENDER { 1 } else { 1 + STREAMS });
            if side == RECEIVER {
                scarce();
            }
            rig.finish_message();
            rig.run_until(|rig| rig.is_quiet()).unwrap();
            assert!(!rig.sends_on_streams());
            assert_eq!([SENDER, RECEIVER].map(|side| rig.sockets(side)), [1, 1]);

            allow_all_descriptors();
            rig.run_for(STREAM_RETRY).unwrap();
            rig.open_streams(STREAMS);
        }
        drop(application);
    });
}

#[test]
fn a_receiver_with_no_descriptor_at_all_keeps_its_link_and_can_sleep() {
    isolated(|| {
        let mut rig = Rig::new(WORKERS);
        rig.start_message();
        limit_descriptors(3);
        let receiver = &rig.fabrics[RECEIVER];
        until(|| Ok(receiver.poll_accept(&mut rig.listener).err())).unwrap();
        assert!(!is_readable(receiver.arm_listener(&mut rig.listener)));
        rig.finish_message();

        allow_all_descriptors();
        rig.run_for(TICK).unwrap();
        assert!(rig.fabrics[RECEIVER].poll_accept(&mut rig.listener).unwrap().is_none());
        rig.open_streams(STREAMS);
    });
}

#[test]
fn pages_lent_to_a_reopened_stream_are_void_after_an_abort() {
    isolated(|| {
        let mut rig = Rig::new(NO_WORKERS);
        rig.open_streams(1);
        rig.skip_idle_time();
        rig.run_until(|rig| rig.is_quiet()).unwrap();
        rig.open_streams(1);

        let before = rig.room.clone();
        rig.ends[RECEIVER].is_stopped = true;
        rig.start_message();
        rig.run_for(TICK).unwrap();
        until(|| Ok(rig.ends[SENDER].link.poll_close().then_some(()))).unwrap();
        rig.source.fill(0xff);
        rig.ends[SENDER].is_stopped = true;
        rig.ends[RECEIVER].is_stopped = false;
        let error = rig.run_until(|_| false).unwrap_err();
        assert_says(&error.to_string(), &["dropped the link in the middle of a message"]);
        assert!(rig.room == before);
    });
}

#[test]
fn a_stream_that_has_lost_a_packet_waits_less_for_the_next() {
    isolated(|| {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        let version: Vec<u32> = release.split('.').map_while(|part| part.parse().ok()).collect();
        let can_change = version >= vec![6, 15];
        let mut rig = Rig::new(NO_WORKERS);
        rig.open_streams(1);
        let before = rig.ends[SENDER].link.retransmits();
        rig.filter("meta length > 1000 drop");
        rig.start_message();
        rig.run_until(|rig| rig.ends[SENDER].link.retransmits() > before).unwrap();
        rig.hosts[RECEIVER].remove_filter("test");
        rig.finish_message();
        // The kernel's estimate falls over some round trips.
        let list = "ss -Hti state established | grep -o ' rto:[0-9]*' | cut -d: -f2";
        rig.run_until(|rig| {
            rig.send_message();
            let timeouts = rig.hosts[SENDER].sh(list);
            // Older kernels keep their 200 ms, and the stream must work all the same.
            let least = timeouts.lines().map(|millis| millis.parse::<u32>().unwrap()).min();
            least.is_some_and(|millis| (millis < 100) == can_change)
        })
        .unwrap();
    });
}
