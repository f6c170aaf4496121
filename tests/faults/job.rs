//! Two ranks on a network, and the steps that cases are made of.
//!
//! Every wait also checks that no connection has failed, unless the case has said that it may.

use crate::network::{Network, is_guest};
use crate::orders::{EndPlan, EndReport, Footprint, Id, Order};
use crate::process::Rank;
use crate::subject::Subject;
use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};
use weft_conformance::traffic::DEPTH;

/// One size for each way that a message travels.
pub const MIXED: &[usize] = &[0, 8, 300_007, 16 << 10, 40_001, 1, 600 << 10, 5000];
/// The ranks, by what they do on a case's main connection.
pub const SENDER: usize = 0;
pub const RECEIVER: usize = 1;
/// Within this time a flow that makes no progress on a live path is replaced.
pub const REPLACED: Duration = Duration::from_secs(5);
/// Only a hang takes this long. It is less than `WEFT_TIMEOUT`, which must not come to the rescue.
pub const EVENTUALLY: Duration = Duration::from_secs(40);
const GLANCE: Duration = Duration::from_millis(20);

/// A time that the product promises. Emulated processors need some more.
pub fn promised(time: Duration) -> Duration {
    if is_guest() { time + Duration::from_secs(2) } else { time }
}

#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub id: Id,
    pub from: usize,
}

impl Connection {
    pub fn to(self) -> usize {
        1 - self.from
    }
}

pub struct Job {
    // The ranks go first, so that their network outlives them.
    pub ranks: [Rank; 2],
    pub network: Network,
    /// The one that new connections belong to.
    pub communicator: usize,
    /// The one that they use.
    pub device: usize,
    may_fail: BTreeSet<Id>,
    next_id: Id,
}

impl Job {
    pub fn new(subject: &Subject, rails: usize) -> Self {
        Self::on(subject, Network::new(subject, rails), &[])
    }

    pub fn on(subject: &Subject, network: Network, settings: &[(&str, &str)]) -> Self {
        let ranks = [0, 1].map(|side| {
            Rank::start(["rank 0", "rank 1"][side], subject, &network.sites[side], settings)
        });
        Self { ranks, network, communicator: 0, device: 0, may_fail: BTreeSet::new(), next_id: 0 }
    }

    /// Makes the receiving end of a connection, and returns what makes the other.
    pub fn listen(&mut self, from: usize, sizes: &[usize], limit: usize) -> (Connection, Order) {
        self.next_id += 1;
        let Self { next_id: id, communicator, device, .. } = *self;
        let plan = EndPlan { id, communicator, device, sizes: sizes.into(), limit };
        let handle = self.ranks[1 - from].order(Order::Listen(plan.clone())).handle;
        (Connection { id, from }, Order::Connect(plan, handle))
    }

    /// Opens a connection that carries `limit` messages, and waits only until it is open.
    pub fn open(&mut self, from: usize, sizes: &[usize], limit: usize) -> Connection {
        let (connection, connect) = self.listen(from, sizes, limit);
        self.ranks[from].order(connect);
        self.wait(EVENTUALLY, "a connection to open", |job| {
            (0..2).all(|rank| job.end(rank, connection).is_open)
        });
        connection
    }

    /// Opens a connection with endless traffic.
    pub fn connect(&mut self, from: usize, sizes: &[usize]) -> Connection {
        let connection = self.open(from, sizes, usize::MAX);
        self.await_flow(connection, EVENTUALLY);
        connection
    }

    /// The main connection of most cases, once all its rails have had time to join.
    pub fn start_traffic(&mut self) -> Connection {
        let connection = self.connect(SENDER, MIXED);
        self.run_for(0.5);
        connection
    }

    pub fn end(&mut self, rank: usize, connection: Connection) -> EndReport {
        self.ranks[rank].order(Order::Report).ends.remove(&connection.id).unwrap()
    }

    #[track_caller]
    pub fn wait(
        &mut self,
        limit: Duration,
        what: &str,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) {
        let start = Instant::now();
        loop {
            for rank in self.ranks.iter_mut().filter(|rank| rank.is_running()) {
                for (id, end) in rank.order(Order::Report).ends {
                    let error = end.error.filter(|_| !self.may_fail.contains(&id));
                    assert!(
                        error.is_none(),
                        "connection {id} failed while waiting for {what}: {error:?}"
                    );
                }
            }
            let is_late = start.elapsed() > limit;
            if is_done(self) {
                return;
            }
            assert!(!is_late, "waited {limit:?} for {what}");
            thread::sleep(GLANCE);
        }
    }

    #[track_caller]
    pub fn run_for(&mut self, seconds: f64) {
        let end = Instant::now() + Duration::from_secs_f64(seconds);
        self.wait(Duration::MAX, "time to pass", |_| Instant::now() >= end);
    }

    /// Waits for more messages than can have been under way, none more than `pause` after the last.
    #[track_caller]
    pub fn await_flow(&mut self, connection: Connection, pause: Duration) {
        let mut done = self.end(connection.to(), connection).done;
        let goal = done + 3 * DEPTH;
        while done < goal {
            let before = done;
            self.wait(pause, "the next message", |job| {
                done = job.end(connection.to(), connection).done;
                done > before
            });
        }
    }

    /// Waits until the newest fault has met a packet, so that a case cannot pass for lack of one.
    #[track_caller]
    pub fn await_strike(&mut self) {
        self.wait(EVENTUALLY, "the fault to meet a packet", |job| job.network.has_struck());
    }

    pub fn set_limit(&mut self, connection: Connection, limit: usize) {
        self.ranks.iter_mut().for_each(|rank| _ = rank.order(Order::Limit(connection.id, limit)));
    }

    /// Ends the traffic, so that every buffer is idle. Returns the number of messages.
    #[track_caller]
    pub fn drain(&mut self, connection: Connection) -> usize {
        let halt = |rank: &mut Rank| {
            rank.order(Order::Limit(connection.id, 0)).ends[&connection.id].posted
        };
        let limit = self.ranks.iter_mut().map(halt).max().unwrap();
        self.set_limit(connection, limit);
        self.wait(EVENTUALLY, "the last messages", |job| {
            (0..2).all(|rank| job.end(rank, connection).done == limit)
        });
        limit
    }

    pub fn allow_failure(&mut self, connection: Connection) {
        self.may_fail.insert(connection.id);
    }

    /// Returns the error, which must be NCCL's kind for trouble at a peer or on the way to it.
    #[track_caller]
    pub fn await_failure(
        &mut self,
        rank: usize,
        connection: Connection,
        limit: Duration,
    ) -> String {
        self.allow_failure(connection);
        self.wait(limit, "a failure", |job| job.end(rank, connection).error.is_some());
        let error = self.end(rank, connection).error.unwrap();
        weft_testing::assert_says(&error, &["ncclRemoteError"]);
        error
    }

    pub fn close(&mut self, rank: usize, connection: Connection) {
        self.allow_failure(connection);
        self.ranks[rank].order(Order::Close(connection.id));
    }

    pub fn order_both(&mut self, order: &Order) {
        self.ranks.iter_mut().for_each(|rank| _ = rank.order(order.clone()));
    }

    /// Lets late packets arrive, and checks that they wrote nothing.
    #[track_caller]
    pub fn watch(&mut self, seconds: f64) {
        self.run_for(seconds);
        for rank in self.ranks.iter_mut().filter(|rank| rank.is_running()) {
            rank.order(Order::Watch);
        }
    }

    /// How a case ends: the faults heal, the traffic goes on, and then its buffers stay untouched.
    #[track_caller]
    pub fn heal_and_watch(&mut self, connection: Connection) {
        self.network.heal();
        self.await_flow(connection, EVENTUALLY);
        self.drain(connection);
        self.watch(0.5);
    }

    pub fn footprint(&mut self, rank: usize) -> Footprint {
        self.ranks[rank].order(Order::Measure).footprint
    }

    /// Waits until `rank` holds no more than `before`, but for `slack` bytes.
    #[track_caller]
    pub fn await_footprint(&mut self, rank: usize, before: Footprint, slack: usize) {
        let (start, mut now) = (Instant::now(), before);
        let is_back = |now: Footprint| {
            now.heap <= before.heap + slack
                && now.descriptors <= before.descriptors
                && now.threads <= before.threads
        };
        self.wait(Duration::MAX, "resources to be freed", |job| {
            now = job.footprint(rank);
            is_back(now) || start.elapsed() > 2 * EVENTUALLY
        });
        assert!(is_back(now), "rank {rank} had {before:?}, and is left with {now:?}");
    }
}
