//! A dead path fails the link, and a peer that makes no call does not.

use super::{RECEIVER, Rig, SENDER, TICK, span};
use std::time::{Duration, Instant};
use weft_core::fabric::{Link, Posted};
use weft_testing::hosts::isolated;

const PATIENCE: Duration = Duration::from_millis(1200);
/// Less than the watch for a stalled flow or the kernel's keepalive would need.
const PROMPTLY: Duration = Duration::from_millis(2300);
const CONTROL_ONLY: &[(&str, &str)] =
    &[("WEFT_TCP_WORKERS", "0"), ("WEFT_TCP_STREAMS", "0"), ("WEFT_TCP_EAGER_LIMIT", "0")];

impl Rig {
    /// Cuts the path, calls `then`, and returns how long `side` takes to notice by itself.
    fn time_to_fail(&mut self, side: usize, then: impl FnOnce(&mut Self)) -> Duration {
        self.ends[1 - side].is_stopped = true;
        self.hosts[1 - side].set_deaf("rail0", true);
        let start = Instant::now();
        then(self);
        self.run_until(|_| false).unwrap_err();
        start.elapsed()
    }

    /// Stops the other end, and sends notes from `side` until its window has closed.
    fn close_window(&mut self, side: usize) {
        self.ends[1 - side].is_stopped = true;
        for _ in 0..5 {
            while self.ends[side].tell(&[0; 1000]) == Posted::Yes {}
            self.run_for(TICK).unwrap();
        }
    }
}

#[test]
fn the_kernel_finds_the_dead_path_of_a_quiet_link() {
    isolated(|| {
        for side in [SENDER, RECEIVER] {
            let mut rig = Rig::new(&[]);
            let time = rig.time_to_fail(side, |rig| assert!(rig.is_quiet()));
            assert!((PATIENCE..Duration::from_secs(7)).contains(&time), "{time:?}");
        }
    });
}

#[test]
fn the_first_note_after_a_quiet_time_finds_a_dead_path_promptly() {
    isolated(|| {
        for side in [SENDER, RECEIVER] {
            let mut rig = Rig::new(&[]);
            rig.skipped += Duration::from_secs(3600);
            let time = rig.time_to_fail(side, |rig| _ = rig.ends[side].tell(b"news"));
            assert!((PATIENCE..PROMPTLY).contains(&time), "{time:?}");
        }
    });
}

#[test]
fn a_receiver_with_an_exposed_buffer_finds_a_dead_path_promptly() {
    isolated(|| {
        let time = Rig::new(&[]).time_to_fail(RECEIVER, |rig| {
            // SAFETY: the buffer outlives the link.
            unsafe { rig.ends[RECEIVER].link.expose(0, span(&mut rig.room)) }.unwrap();
        });
        assert!((PATIENCE..PROMPTLY).contains(&time), "{time:?}");
    });
}

#[test]
fn a_control_only_link_watches_its_path_whenever_it_is_tended() {
    isolated(|| {
        let mut rig = Rig::new(CONTROL_ONLY);
        let tend_for = |rig: &mut Rig, time| -> weft_core::Result<()> {
            let start = Instant::now();
            while start.elapsed() < time {
                std::thread::sleep(TICK);
                rig.ends[SENDER].link.tend(rig.started.elapsed())?;
                assert!(rig.ends[SENDER].link.is_delivered());
            }
            Ok(())
        };
        tend_for(&mut rig, PROMPTLY).unwrap();
        rig.hosts[RECEIVER].set_deaf("rail0", true);
        tend_for(&mut rig, PROMPTLY).unwrap_err();
    });
}

#[test]
fn a_peer_that_does_not_read_is_not_failed_even_where_no_probe_gets_through() {
    isolated(|| {
        for side in [SENDER, RECEIVER] {
            let mut rig = Rig::new(&[]);
            rig.filter("tcp flags & (syn | ack) == syn drop");
            rig.close_window(side);
            rig.run_for(5 * PATIENCE).unwrap();
            rig.ends[1 - side].is_stopped = false;
            rig.run_until(|rig| rig.is_quiet()).unwrap();
        }
    });
}

#[test]
fn a_probe_connection_watches_the_path_only_while_the_window_is_closed() {
    isolated(|| {
        let mut rig = Rig::new(&[]);
        rig.close_window(SENDER);
        rig.run_until(|rig| rig.sockets(SENDER) == 2).unwrap();
        rig.ends[RECEIVER].is_stopped = false;
        rig.run_until(|rig| rig.is_quiet() && rig.sockets(RECEIVER) == 1).unwrap();
        assert_eq!(rig.sockets(SENDER), 1);

        rig.close_window(SENDER);
        // By now the kernel's own probes of the window are seconds apart.
        rig.run_for(5 * PATIENCE).unwrap();
        let time = rig.time_to_fail(SENDER, |_| {});
        assert!(time < PROMPTLY, "{time:?}");
    });
}
