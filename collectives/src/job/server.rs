//! The rendezvous server: a thread of rank 0 that exchanges the ranks' handles, and afterwards
//! broadcasts the first failure. It ends when rank 0 disconnects.

use super::OR_FALLBACK;
use super::control::{self, Connection, Disconnect, Message};
use super::greeting::{Caller, Greeter};
use std::io;
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use weft_core::transport::Handle;
use weft_core::{AcceptQueue, CloseOnFork, Context, Error, error};
use weft_encryption::Key;

/// The callers that may be silent at once, beyond one for each rank. The oldest makes room.
const EXTRA_CALLERS: usize = 16;

#[derive(Default)]
struct Rank {
    connection: Option<Connection>,
    /// Its transport and handles, from its arrival on.
    joined: Option<(String, Vec<Handle>)>,
    answered: bool,
    left: bool,
}

pub struct RendezvousServer {
    job: u64,
    greeter: Greeter,
    /// Closed once every rank has arrived.
    listener: Option<CloseOnFork<TcpListener>>,
    /// They never expire: all are dropped when the listener closes.
    callers: AcceptQueue<Connection>,
    ranks: Vec<Rank>,
    /// How long ranks have to answer a ping, and how long late callers may still learn of a failure.
    grace: Duration,
    /// While the ranks are being pinged: the stall that a rank reported, and the deadline.
    ping: Option<(String, Instant)>,
    /// The first failure, and when it happened.
    failure: Option<(Error, Instant)>,
    /// The fewest collectives that any rank finished before it left.
    fewest_collectives: u64,
}

impl RendezvousServer {
    /// `listener` must not block, and `own` is rank 0's connection.
    pub fn new(
        job: u64,
        key: Option<Key>,
        rank_count: usize,
        listener: CloseOnFork<TcpListener>,
        own: Connection,
        grace: Duration,
    ) -> Self {
        let mut ranks: Vec<_> = (0..rank_count).map(|_| Rank::default()).collect();
        ranks[0].connection = Some(own);
        Self {
            job,
            greeter: Greeter::new(job, key),
            listener: Some(listener),
            callers: AcceptQueue::new(rank_count + EXTRA_CALLERS, Duration::ZERO),
            ranks,
            grace,
            ping: None,
            failure: None,
            fewest_collectives: u64::MAX,
        }
    }

    pub fn serve(mut self) {
        loop {
            self.poll(Self::accept);
            let mut deadline = self.ping.as_ref().map(|(_, end)| *end);
            if self.ranks[0].connection.is_none() {
                let lingering = self.failure.as_ref().filter(|_| self.listener.is_some());
                deadline = lingering.map(|(_, given)| *given + self.grace);
                if deadline.is_none_or(|deadline| deadline <= Instant::now()) {
                    return;
                }
            }
            let connections = self.connections().chain(self.callers.iter());
            let listener = self.listener.as_deref().map(AsRawFd::as_raw_fd);
            let limit = deadline.map(|end| end.saturating_duration_since(Instant::now()));
            control::wait(connections.map(Connection::as_raw_fd).chain(listener), limit);
        }
    }

    /// One iteration of [`serve`](Self::serve), in which `caller` is the only new one.
    #[cfg(fuzzing)]
    pub fn poll_once(&mut self, caller: Option<Connection>) {
        self.poll(|server| {
            if let Some(caller) = caller {
                server.callers.push(caller, Instant::now());
            }
        });
    }

    fn poll(&mut self, admit_callers: impl FnOnce(&mut Self)) {
        (0..self.ranks.len()).for_each(|rank| self.poll_rank(rank));
        admit_callers(self);
        self.poll_callers();
        self.finish_ping();
    }

    fn accept(&mut self) {
        while let Some(listener) = &self.listener {
            match Connection::open(|| Ok(listener.accept()?.0)) {
                Ok(mut caller) => {
                    self.greeter.greet(&mut caller);
                    if self.callers.push(caller, Instant::now()).is_some() {
                        // The queue is full, so read from it before evicting more.
                        return;
                    }
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(cause) => {
                    self.listener = None;
                    let failed = Err(cause).context(|| "rank 0 cannot accept the other ranks");
                    failed.unwrap_or_else(|error| self.fail(error));
                }
            }
        }
    }

    fn poll_callers(&mut self) {
        let mut first_messages = Vec::new();
        self.callers.advance_each(|caller| match self.greeter.poll(caller) {
            Caller::Pending(caller) => Some(caller),
            Caller::Spoke(caller, message) => {
                first_messages.push((caller, message));
                None
            }
            Caller::Dropped => None,
        });
        for (caller, message) in first_messages {
            self.admit(caller, message);
        }
        if self.listener.is_none() {
            self.callers.clear();
        }
    }

    /// Makes `caller` a rank if `message` joins this job. Any other caller is dropped without an
    /// error, so that a stranger cannot end the job by accident.
    fn admit(&mut self, mut caller: Connection, message: Message) {
        let Message::Join { job, rank, ranks: claimed, transport, handles } = message else {
            return;
        };
        if job != self.job {
            return;
        }
        let rank = rank as usize;
        let expected = self.ranks.len();
        let free = |state: &Rank| state.joined.is_none() && state.connection.is_none();
        if claimed as usize != expected {
            self.fail(error!(
                Usage,
                "rank {rank} expects {claimed} ranks, but rank 0 expects {expected}; start them \
                 all with the same number"
            ));
        } else if !self.ranks.get(rank).is_some_and(free) {
            self.fail(error!(
                Usage,
                "two processes claim to be rank {rank}; give each job its own MASTER_PORT"
            ));
        }
        if let Some((failure, _)) = &self.failure {
            caller.send(&Message::Failed(failure.clone()));
        } else {
            self.ranks[rank].connection = Some(caller);
            self.record_join(rank, transport, handles);
            self.poll_rank(rank);
        }
    }

    /// Keeps a rank's handles. Once all ranks have joined, sends each the handles made for it.
    fn record_join(&mut self, rank: usize, transport: String, handles: Vec<Handle>) {
        self.ranks[rank].joined = Some((transport, handles));
        let joins: Option<Vec<_>> = self.ranks.iter().map(|state| state.joined.as_ref()).collect();
        let Some(joins) = joins else { return };
        // The port must be free before anyone can try to start another job on it.
        self.listener = None;
        let ours = &joins[0].0;
        // One transport that every rank has is enough.
        let first_without = |name: &str| {
            joins.iter().position(|(theirs, _)| theirs.split(OR_FALLBACK).all(|it| it != name))
        };
        let lacking: Option<Vec<_>> = ours.split(OR_FALLBACK).map(first_without).collect();
        if let Some(&[.., rank]) = lacking.as_deref() {
            let theirs = &joins[rank].0;
            return self.fail(error!(
                Usage,
                "rank 0 uses the transport {ours}, but rank {rank} uses {theirs}; set \
                 WEFT_TRANSPORT to one that every host has"
            ));
        }
        let made: Vec<_> = self
            .ranks
            .iter_mut()
            .flat_map(|state| state.joined.replace(Default::default()))
            .collect();
        for (rank, state) in self.ranks.iter_mut().enumerate() {
            let welcome = Message::Welcome(made.iter().map(|(_, handles)| handles[rank]).collect());
            state.connection.iter_mut().for_each(|connection| connection.send(&welcome));
        }
    }

    fn poll_rank(&mut self, rank: usize) {
        while let Some(connection) = &mut self.ranks[rank].connection {
            match connection.receive() {
                Ok(None) => return,
                Ok(Some(message)) => self.on_message(rank, message),
                Err(cause) => {
                    self.ranks[rank].connection = None;
                    if cause == Disconnect::Closed && !self.ranks[rank].left {
                        self.fail(died(rank));
                    }
                }
            }
        }
    }

    fn on_message(&mut self, rank: usize, message: Message) {
        match message {
            Message::Join { transport, handles, .. } if self.ranks[rank].joined.is_none() => {
                self.record_join(rank, transport, handles);
            }
            Message::Failed(error) => self.fail(error),
            Message::Stalled(stall) if self.listener.is_some() => {
                let missing =
                    self.describe_ranks(|state| state.joined.is_none()).unwrap_or_default();
                let refusal = self.greeter.describe_refusal();
                let refusal = refusal.map(|text| format!(". Also, {text}")).unwrap_or_default();
                self.fail(error!(
                    Remote,
                    "{missing} never arrived ({stall}); check that every rank starts, with the \
                     same MASTER_ADDR and MASTER_PORT{refusal}"
                ));
            }
            Message::Stalled(stall) if self.ping.is_none() && self.failure.is_none() => {
                self.ping = Some((stall, Instant::now() + self.grace));
                self.broadcast(&Message::Ping);
            }
            Message::Pong => self.ranks[rank].answered = true,
            Message::Left { collectives, .. } => {
                self.ranks[rank].left = true;
                // Members need only the first collective that cannot finish, and the server's end.
                if collectives < self.fewest_collectives || rank == 0 {
                    self.fewest_collectives = self.fewest_collectives.min(collectives);
                    self.broadcast(&Message::Left { rank: rank as u32, collectives });
                }
            }
            _ => {}
        }
    }

    /// Once the ping's deadline has passed, fails the job and names the ranks to blame.
    fn finish_ping(&mut self) {
        let Some((stall, _)) = self.ping.take_if(|(_, end)| *end <= Instant::now()) else {
            return;
        };
        let silent = self.describe_ranks(|state| !state.answered && !state.left);
        self.fail(match (silent, self.describe_ranks(|state| state.left)) {
            (Some(silent), _) => error!(
                Remote,
                "no answer from {silent}: stopped, cut off, or late for the call ({stall}); \
                 if it is only slow, raise WEFT_TIMEOUT"
            ),
            (None, Some(gone)) => error!(
                Remote,
                "{gone} left the job, and {stall}; check that sends and receives pair up"
            ),
            (None, None) => error!(
                Remote,
                "{stall}, and no rank is missing; check that sends and receives pair up, and \
                 run `weft doctor` on both hosts"
            ),
        });
    }

    /// The ranks that `chosen` picks, in words.
    fn describe_ranks(&self, chosen: impl Fn(&Rank) -> bool) -> Option<String> {
        const NAMED: usize = 8;
        let ranks: Vec<_> =
            (0..self.ranks.len()).filter(|&rank| chosen(&self.ranks[rank])).collect();
        let names: Vec<_> = ranks.iter().take(NAMED).map(|rank| format!("rank {rank}")).collect();
        match ranks.len() {
            0 => None,
            1..=NAMED => Some(names.join(", ")),
            all => Some(format!("{} and {} more", names.join(", "), all - NAMED)),
        }
    }

    /// Ends the job with `cause`, unless it has failed already.
    fn fail(&mut self, cause: Error) {
        if self.failure.is_none() {
            self.broadcast(&Message::Failed(cause.clone()));
            self.failure = Some((cause, Instant::now()));
            self.ping = None;
        }
    }

    fn broadcast(&mut self, message: &Message) {
        let connections = self.ranks.iter_mut().filter_map(|state| state.connection.as_mut());
        connections.for_each(|connection| connection.send(message));
    }

    fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.ranks.iter().filter_map(|state| state.connection.as_ref())
    }
}

pub fn died(rank: usize) -> Error {
    error!(Remote, "rank {rank} died, or exited with its communicator open; see its output")
}
