//! `weft metrics` and `weft top`. Each test has its own processes and network to look at.

mod counters;
mod prometheus;
mod top;

use crate::support::{Ran, list, run, weft};
use serde_json::Value;
use std::time::{Duration, Instant};
use weft_core::{Env, Report};
use weft_engine::Engine;
use weft_metrics::{Encoder, Flow, Page, Rail};
use weft_tcp::Tcp;
use weft_testing::hosts::{Host, isolated, rerun, role};
use weft_testing::traffic::{PATIENCE, Place, Traffic};

const MESSAGE: usize = 1 << 20;
/// Quotes, escapes, a new series and a command for the terminal.
const HOSTILE: &str = "a\"b\\n\n} 1\x1b[2J\u{202e}";

/// Runs the calling test as the first process of a PID namespace, which ends with it.
fn private(test: impl FnOnce()) {
    if role().is_some() {
        return isolated(test);
    }
    let launcher = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"];
    let ran: Ran = run(&mut rerun(&launcher, "test")).exits(0);
    assert!(ran.stdout.contains("1 passed"), "{}", ran.stdout);
}

/// Ranks 4 and 5, on two hosts that two rails join.
struct Job {
    engines: [Engine<Tcp>; 2],
    hosts: [Host; 2],
}

impl Job {
    fn new() -> Self {
        let hosts = Host::pair(2);
        let ranks = [
            Env::default().with("RANK", 4).with("SLURM_PROCID", 0),
            Env::default().with("RANK", "main").with("OMPI_COMM_WORLD_RANK", 5),
        ];
        let engines = [0, 1].map(|at| {
            hosts[at].enter();
            Engine::open(&ranks[at], &mut Report::default()).unwrap()
        });
        Self { engines, hosts }
    }

    /// A connection from rank 4 to rank 5.
    fn traffic(&self) -> Traffic {
        let place = |at: usize| Place(&self.hosts[at], &self.engines[at], 0);
        Traffic::new(place(0), place(1), &[MESSAGE]).unwrap()
    }
}

/// A page of this process, as rank 7, whose every name is `name`.
fn page_named(name: &str) -> Page {
    let (mut encoder, mut page) = (Encoder::default(), Page::default());
    let rail = Rail { sent_bytes: u64::MAX, links_up: u64::MAX, links_down: 1, ..Rail::default() };
    encoder.begin(Some(7), name);
    encoder.peer(name, &[Flow::default(); 2], [(name, &rail)].into_iter());
    page.publish(encoder.finish()).unwrap();
    page
}

fn engines() -> Vec<Value> {
    list(&run(&mut weft("metrics --json")).exits(0).json()["engines"]).into()
}

/// Repeats `look` until `is_right` holds for what it gives.
#[track_caller]
fn eventually<T: std::fmt::Debug>(mut look: impl FnMut() -> T, is_right: impl Fn(&T) -> bool) -> T {
    let start = Instant::now();
    loop {
        let seen = look();
        if is_right(&seen) {
            return seen;
        }
        assert!(start.elapsed() < PATIENCE, "still {seen:#?}");
        std::thread::sleep(Duration::from_millis(50));
    }
}
