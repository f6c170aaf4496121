//! All the faults in a seeded random order, on a job that must outlive them and leak nothing.

use crate::cases::Outcome;
use crate::job::{Connection, EVENTUALLY, Job, MIXED};
use crate::network::{Fault, Verdict, Way};
use crate::orders::{Child, Footprint, Order};
use crate::process::Rank;
use crate::subject::{Kind, Subject};
use std::env;
use std::time::{Duration, Instant};
use weft_sim::Rng;

const FAULTS: [Fault; 13] = [
    Fault::Resets,
    Fault::DataFlow(Way::In),
    Fault::DataFlow(Way::Out),
    Fault::DataFlowBothWays,
    Fault::NoteFlow(Way::In),
    Fault::NoteFlow(Way::Out),
    Fault::Loss(Way::In),
    Fault::Loss(Way::Out),
    Fault::Firewall(Verdict::Reject),
    Fault::CablePulled,
    Fault::NicDown,
    Fault::AddressLost,
    Fault::NicDeleted,
];
/// This rank lives throughout, and its footprint is what must not grow. The other is replaced.
const LASTING: usize = 0;
/// Pools that have grown to their working size stay so.
const SLACK: usize = 4 << 20;
/// Each worker gets a pool of 128 segments when a message first finds no receive, at any time.
const UCX_POOLS: usize = 2 * (34 << 20);

fn number(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}

struct Mix<'a> {
    subject: &'a Subject,
    job: Job,
    rng: Rng,
    /// One each way.
    connections: [Connection; 2],
    /// What has happened, for the report of a failure.
    history: Vec<String>,
}

impl Mix<'_> {
    fn begin_faults(&mut self) {
        let first = self.rng.below(2);
        for rail in [first, 1 - first].into_iter().take(1 + usize::from(self.rng.one_in(3))) {
            let (side, fault) = (self.rng.below(2), FAULTS[self.rng.below(FAULTS.len())]);
            // Soft-RoCE cannot remove a device that a process has open.
            let can_begin = !(self.subject.needs_guest() && matches!(fault, Fault::NicDeleted));
            if can_begin && (rail == 1 || self.subject.can_take_back(fault)) {
                self.history.push(format!("{fault:?} at rank {side}, rail {rail}"));
                self.job.network.begin(side, rail, fault);
            }
        }
    }

    /// Faults come and go, while a new communicator opens and the ranks do something of their own.
    fn round(&mut self) {
        let (rank, from) = (self.rng.below(2), self.rng.below(2));
        (self.job.communicator, self.job.device) = (1, self.rng.below(2));
        let (passing, connect) = self.job.listen(from, MIXED, usize::MAX);
        let connects_first = self.rng.one_in(2);
        if connects_first {
            self.job.ranks[from].order(connect.clone());
            self.job.await_flow(passing, EVENTUALLY);
        }
        self.begin_faults();
        if !connects_first {
            self.job.ranks[from].order(connect);
        }
        let (action, seconds) = (self.rng.below(6), [0.1, 0.5, 1.5, 4.0][self.rng.below(4)]);
        self.history.push(format!("{passing:?}, action {action} at rank {rank}, {seconds} s"));
        self.job.run_for(self.rng.below(200) as f64 / 1e3);
        let aborts = action == 0;
        match action {
            0 => {
                self.job.close(rank, passing);
                self.job.ranks[rank].order(Order::Finalize(1));
            }
            1 => self.job.ranks[rank].set_stopped(true),
            2 => _ = self.job.ranks[rank].order(Order::Fork(Child::Meddles)),
            3 => self.job.network.reset_connections(rank),
            _ => {}
        }
        self.job.run_for(seconds);
        self.job.network.heal();
        self.job.ranks[rank].set_stopped(false);
        for connection in self.connections.into_iter().chain((!aborts).then_some(passing)) {
            self.job.await_flow(connection, EVENTUALLY);
        }
        if !aborts {
            if self.rng.one_in(2) {
                self.job.drain(passing);
            }
            self.job.close(rank, passing);
        }
        self.job.close(1 - rank, passing);
        self.job.order_both(&Order::Finalize(1));
        self.job.watch(0.0);
    }

    /// The other rank is killed or exits, and a new one takes its place.
    fn replace_peer(&mut self) {
        let (job, peer, is_killed) = (&mut self.job, 1 - LASTING, self.rng.one_in(2));
        self.history.push(format!("rank {peer} is replaced; killed: {is_killed}"));
        self.connections.into_iter().for_each(|connection| job.allow_failure(connection));
        if is_killed {
            job.ranks[peer].order(Order::Fork(Child::Lingers));
            job.ranks[peer].kill();
        } else {
            let id = self.connections[peer].id;
            job.ranks[peer].order(Order::ExitAfter { id, total: 0, closes: self.rng.one_in(2) });
            job.ranks[peer].let_go();
        }
        for connection in self.connections {
            job.await_failure(LASTING, connection, EVENTUALLY);
            job.close(LASTING, connection);
        }
        job.ranks[peer] =
            Rank::start("a later rank 1", self.subject, &job.network.sites[peer], &[]);
        (job.communicator, job.device) = (0, 0);
        self.connections = [0, 1].map(|from| job.connect(from, MIXED));
    }

    /// Makes all buffers idle, watches them, and returns with the traffic halted.
    fn rest(&mut self) {
        self.connections.into_iter().for_each(|connection| _ = self.job.drain(connection));
        self.job.watch(2.0);
    }
}

impl Drop for Mix<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let last = &self.history[self.history.len().saturating_sub(12)..];
            eprintln!("--- {}: the last steps\n{}", crate::cases::current(), last.join("\n"));
        }
    }
}

pub fn run(subject: &Subject) -> Outcome {
    let length = Duration::from_secs(number("TEST_MIX_SECONDS", 15));
    let mut job = Job::new(subject, 2);
    let connections = [0, 1].map(|from| job.connect(from, MIXED));
    let (rng, history) = (Rng(number("TEST_MIX_SEED", 1)), Vec::new());
    let mut mix = Mix { subject, job, rng, connections, history };
    mix.rest();
    let (before, start, mut rounds) = (mix.job.footprint(LASTING), Instant::now(), 0);
    connections.into_iter().for_each(|connection| mix.job.set_limit(connection, usize::MAX));
    while start.elapsed() < length {
        mix.round();
        if mix.rng.one_in(8) {
            mix.replace_peer();
        }
        rounds += 1;
    }
    mix.rest();
    // A library's sockets come and go as it sees fit, one each way for each rail, and it keeps
    // those of a peer that vanished until the endpoint is next reopened.
    let spare = if matches!(subject.kind, Kind::Libfabric | Kind::Ucx) { 8 } else { 0 };
    let heap = before.heap + if subject.kind == Kind::Ucx { UCX_POOLS } else { 0 };
    let most = Footprint { heap, descriptors: before.descriptors + spare, ..before };
    mix.job.await_footprint(LASTING, most, SLACK);
    let after = mix.job.footprint(LASTING);
    println!("{}: {rounds} rounds, from {before:?} to {after:?}", crate::cases::current());
    Ok(())
}
