//! The thread of rank 0 that every member talks to. It ends when rank 0 hangs up.

use super::line::{self, Ending, Line, Message, VERSION};
use std::io;
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use weft_core::transport::Handle;
use weft_core::{AcceptQueue, CloseOnFork, Context, Error, error};

/// The callers that may be silent at once, beyond one for each rank. The oldest makes room.
const STRANGERS: usize = 16;

#[derive(Default)]
struct Seat {
    line: Option<Line>,
    /// Its transport and handles, from its arrival on.
    offer: Option<(String, Vec<Handle>)>,
    answered: bool,
    left: bool,
}

pub struct Hub {
    job: u64,
    /// Closed once every rank has arrived.
    listener: Option<CloseOnFork<TcpListener>>,
    /// They never expire: all are dropped when the listener closes.
    callers: AcceptQueue<Line>,
    seats: Vec<Seat>,
    /// How long a roll call lasts, and how long latecomers may still hear of a failure.
    grace: Duration,
    /// The complaint that started it, and its end.
    roll_call: Option<(String, Instant)>,
    verdict: Option<(Error, Instant)>,
    fewest_collectives: u64,
}

impl Hub {
    /// `listener` must not block, and `own` is rank 0's line.
    pub fn new(
        job: u64,
        ranks: usize,
        listener: CloseOnFork<TcpListener>,
        own: Line,
        grace: Duration,
    ) -> Self {
        let mut seats: Vec<_> = (0..ranks).map(|_| Seat::default()).collect();
        seats[0].line = Some(own);
        Self {
            job,
            listener: Some(listener),
            callers: AcceptQueue::new(ranks + STRANGERS, Duration::ZERO),
            seats,
            grace,
            roll_call: None,
            verdict: None,
            fewest_collectives: u64::MAX,
        }
    }

    pub fn serve(mut self) {
        loop {
            self.round(Self::accept);
            let mut deadline = self.roll_call.as_ref().map(|(_, end)| *end);
            if self.seats[0].line.is_none() {
                let lingering = self.verdict.as_ref().filter(|_| self.listener.is_some());
                deadline = lingering.map(|(_, given)| *given + self.grace);
                if deadline.is_none_or(|deadline| deadline <= Instant::now()) {
                    return;
                }
            }
            let lines =
                self.seats.iter().filter_map(|seat| seat.line.as_ref()).chain(self.callers.iter());
            let listener = self.listener.as_deref().map(AsRawFd::as_raw_fd);
            let limit = deadline.map(|end| end.saturating_duration_since(Instant::now()));
            line::wait(lines.map(Line::as_raw_fd).chain(listener), limit);
        }
    }

    /// One round of [`serve`](Self::serve), in which `caller` is the only new one.
    #[cfg(fuzzing)]
    pub fn hear_once(&mut self, caller: Option<Line>) {
        self.round(|hub| {
            if let Some(caller) = caller {
                hub.callers.push(caller, Instant::now());
            }
        });
    }

    fn round(&mut self, admit_callers: impl FnOnce(&mut Self)) {
        (0..self.seats.len()).for_each(|rank| self.hear(rank));
        admit_callers(self);
        self.hear_callers();
        self.close_roll_call();
    }

    fn accept(&mut self) {
        while let Some(listener) = &self.listener {
            match Line::open(|| Ok(listener.accept()?.0)) {
                Ok(caller) => {
                    caller.send(&Message::Banner { job: self.job, version: VERSION });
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
                    failed.unwrap_or_else(|error| self.decide(error));
                }
            }
        }
    }

    fn hear_callers(&mut self) {
        let mut first_messages = Vec::new();
        self.callers.advance_each(|mut caller| match caller.receive() {
            Ok(None) => Some(caller),
            Ok(Some(message)) => {
                first_messages.push((caller, message));
                None
            }
            Err(_) => None,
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
    fn admit(&mut self, caller: Line, message: Message) {
        let Message::Join { job, rank, ranks, transport, handles } = message else { return };
        if job != self.job {
            return;
        }
        let (rank, expected) = (rank as usize, self.seats.len());
        let free = |seat: &Seat| seat.offer.is_none() && seat.line.is_none();
        if ranks as usize != expected {
            self.decide(error!(
                Usage,
                "rank {rank} expects {ranks} ranks, but rank 0 expects {expected}; start them all \
                 with the same number"
            ));
        } else if !self.seats.get(rank).is_some_and(free) {
            self.decide(error!(
                Usage,
                "two processes claim to be rank {rank}; give each job its own MASTER_PORT"
            ));
        }
        if let Some((verdict, _)) = &self.verdict {
            caller.send(&Message::Failed(verdict.clone()));
        } else {
            self.seats[rank].line = Some(caller);
            self.seat(rank, transport, handles);
            self.hear(rank);
        }
    }

    fn seat(&mut self, rank: usize, transport: String, handles: Vec<Handle>) {
        self.seats[rank].offer = Some((transport, handles));
        let offers: Option<Vec<_>> = self.seats.iter().map(|seat| seat.offer.as_ref()).collect();
        let Some(offers) = offers else { return };
        // The port must be free before anyone can try to start another job on it.
        self.listener = None;
        let ours = &offers[0].0;
        if let Some(rank) = offers.iter().position(|(theirs, _)| theirs != ours) {
            let theirs = &offers[rank].0;
            return self.decide(error!(
                Usage,
                "rank 0 uses the transport {ours}, but rank {rank} uses {theirs}; set \
                 WEFT_TRANSPORT to one that every host has"
            ));
        }
        for (rank, seat) in self.seats.iter().enumerate() {
            let welcome = Message::Welcome(offers.iter().map(|(_, made)| made[rank]).collect());
            seat.line.iter().for_each(|line| line.send(&welcome));
        }
        self.seats.iter_mut().for_each(|seat| seat.offer = Some(Default::default()));
    }

    fn hear(&mut self, rank: usize) {
        while let Some(line) = &mut self.seats[rank].line {
            match line.receive() {
                Ok(None) => return,
                Ok(Some(message)) => self.on_message(rank, message),
                Err(ending) => {
                    self.seats[rank].line = None;
                    if ending == Ending::Closed && !self.seats[rank].left {
                        self.decide(died(rank));
                    }
                }
            }
        }
    }

    fn on_message(&mut self, rank: usize, message: Message) {
        match message {
            Message::Join { transport, handles, .. } if self.seats[rank].offer.is_none() => {
                self.seat(rank, transport, handles);
            }
            Message::Failed(error) => self.decide(error),
            Message::Stalled(complaint) if self.listener.is_some() => {
                let missing = self.name(|seat| seat.offer.is_none()).unwrap_or_default();
                self.decide(error!(
                    Remote,
                    "{missing} never arrived ({complaint}); check that every rank starts, with the \
                     same MASTER_ADDR and MASTER_PORT"
                ));
            }
            Message::Stalled(complaint) if self.roll_call.is_none() && self.verdict.is_none() => {
                self.roll_call = Some((complaint, Instant::now() + self.grace));
                self.tell_all(&Message::RollCall);
            }
            Message::Present => self.seats[rank].answered = true,
            Message::Left { collectives, .. } => {
                self.seats[rank].left = true;
                // Members need only the first collective that cannot finish, and the hub's end.
                if collectives < self.fewest_collectives || rank == 0 {
                    self.fewest_collectives = self.fewest_collectives.min(collectives);
                    self.tell_all(&Message::Left { rank: rank as u32, collectives });
                }
            }
            _ => {}
        }
    }

    fn close_roll_call(&mut self) {
        let Some((complaint, _)) = self.roll_call.take_if(|(_, end)| *end <= Instant::now()) else {
            return;
        };
        let silent = self.name(|seat| !seat.answered && !seat.left);
        self.decide(match (silent, self.name(|seat| seat.left)) {
            (Some(silent), _) => error!(
                Remote,
                "no answer from {silent}: stopped, cut off, or late for the call ({complaint}); \
                 if it is only slow, raise WEFT_TIMEOUT"
            ),
            (None, Some(gone)) => error!(
                Remote,
                "{gone} left the job, and {complaint}; check that sends and receives pair up"
            ),
            (None, None) => error!(
                Remote,
                "{complaint}, and no rank is missing; check that sends and receives pair up, and \
                 run `weft doctor` on both hosts"
            ),
        });
    }

    /// The ranks that `chosen` picks, in words.
    fn name(&self, chosen: impl Fn(&Seat) -> bool) -> Option<String> {
        const NAMED: usize = 8;
        let ranks: Vec<_> =
            (0..self.seats.len()).filter(|&rank| chosen(&self.seats[rank])).collect();
        let names: Vec<_> = ranks.iter().take(NAMED).map(|rank| format!("rank {rank}")).collect();
        match ranks.len() {
            0 => None,
            1..=NAMED => Some(names.join(", ")),
            all => Some(format!("{} and {} more", names.join(", "), all - NAMED)),
        }
    }

    fn decide(&mut self, cause: Error) {
        if self.verdict.is_none() {
            self.tell_all(&Message::Failed(cause.clone()));
            (self.verdict, self.roll_call) = (Some((cause, Instant::now())), None);
        }
    }

    fn tell_all(&self, message: &Message) {
        self.seats.iter().filter_map(|seat| seat.line.as_ref()).for_each(|line| line.send(message));
    }
}

pub fn died(rank: usize) -> Error {
    error!(Remote, "rank {rank} died, or exited with its communicator open; see its output")
}
