//! Keeps trying to open and greet a link on one route.

use super::pairing::Route;
use crate::wire::greeting::{Greeting, Introduction};
use std::time::Duration;
use weft_core::fabric::{Event, Fabric, Link, Posted};
use weft_core::{Error, ErrorKind, Qos, Result, error};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// A rail that has worked is probed often, so that it is soon back in use.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE_UNPROVEN: Duration = Duration::from_secs(15);
/// One attempt gets this long, or up to four times as much while nothing else works.
const ATTEMPT: Duration = Duration::from_secs(3);
/// An attempt that takes less has lost no packet: TCP repeats its first only after this time.
const PROMPT: Duration = Duration::from_secs(1);
/// A peer that is running answers a call within this time, even where that takes an ARP timeout.
const LATE: Duration = Duration::from_millis(1500);

/// What a refusal on a route says of the peer. A firewall can refuse just as a host does.
#[derive(Clone, Copy, PartialEq)]
enum Refusals {
    /// The route has never worked, or has been refused while the peer lived.
    Ignored,
    /// The route worked last, so a refusal means that the peer is gone.
    Believed,
    /// The same, until the peer answers a question that was put after the refusal.
    Questioned,
}

enum Stage<F: Fabric> {
    Resting {
        until: Duration,
    },
    Dialling {
        dial: F::Dial,
        /// The attempt's time counts from here, which moves on while only the peer is awaited.
        since: Duration,
        /// The peer's host has taken the call.
        was_taken: bool,
        is_late: bool,
    },
    /// There is no deadline here: an open link to a silent peer means that it is late, not dead.
    Greeting {
        link: F::Link,
        unsent: Option<Vec<u8>>,
        tended: Duration,
    },
}

/// A link that the peer has welcomed.
pub struct Welcomed<L> {
    pub link: L,
    pub opened: bool,
    /// It replaces a lost link, and the path showed no sign of an outage.
    pub at_once: bool,
    pub peer: Introduction,
}

pub struct Dialer<F: Fabric> {
    pub route: Route,
    /// Names the current link or attempt. It grows with each failure.
    pub generation: u32,
    /// The peer has answered on this route before.
    pub proven: bool,
    pub last_error: Option<Error>,
    /// A running process has answered that it has no such connection.
    pub is_unknown_to_peer: bool,
    refusals: Refusals,
    stage: Stage<F>,
    failures: u32,
    attempted_at: Duration,
}

impl<F: Fabric> Dialer<F> {
    pub fn new(route: Route) -> Self {
        Self {
            route,
            generation: 0,
            proven: false,
            last_error: None,
            is_unknown_to_peer: false,
            refusals: Refusals::Ignored,
            stage: Stage::Resting { until: Duration::ZERO },
            failures: 0,
            attempted_at: Duration::ZERO,
        }
    }

    /// For a route that another dialer's link has just used.
    pub fn proven(route: Route) -> Self {
        Self { proven: true, refusals: Refusals::Believed, ..Self::new(route) }
    }

    pub fn is_untouched(&self) -> bool {
        !self.proven && self.generation == 0 && self.is_resting()
    }

    pub fn is_resting(&self) -> bool {
        matches!(self.stage, Stage::Resting { .. })
    }

    /// Whether the peer's host has taken a call, and so is alive.
    pub fn awaits_peer(&self) -> bool {
        matches!(self.stage, Stage::Greeting { .. } | Stage::Dialling { is_late: true, .. })
    }

    /// For a route that has had no link: whether an attempt has failed, or the first has gone
    /// unanswered for longer than a mere delay explains.
    pub fn seems_unreachable(&self, now: Duration) -> bool {
        let is_unanswered = matches!(self.stage, Stage::Dialling { was_taken: false, .. });
        self.generation > 0 || (is_unanswered && now > self.attempted_at + PROMPT)
    }

    pub fn was_refused(&self) -> bool {
        let refused = self.last_error.as_ref().is_some_and(|e| e.kind() == ErrorKind::Refused);
        refused && !self.awaits_peer()
    }

    pub fn has_credible_refusal(&self) -> bool {
        self.was_refused() && self.refusals != Refusals::Ignored
    }

    /// Returns true once for a credible refusal. The caller then asks the peer something over
    /// another route, and reports the answer to [`on_peer_answered`](Self::on_peer_answered).
    pub fn question_refusal(&mut self) -> bool {
        let is_new = self.was_refused() && self.refusals == Refusals::Believed;
        if is_new {
            self.refusals = Refusals::Questioned;
        }
        is_new
    }

    pub fn on_peer_answered(&mut self) {
        if self.refusals == Refusals::Questioned {
            self.refusals = Refusals::Ignored;
        }
    }

    /// The connection has lost its last link. What this route answered earlier is out of date, so
    /// it is asked again at once.
    pub fn on_outage(&mut self, now: Duration) {
        self.last_error.take_if(|error| error.kind() == ErrorKind::Refused);
        if let Stage::Resting { until } = &mut self.stage {
            *until = now;
        }
    }

    /// Drops an attempt that has sent no greeting. The peer would count a later one as a lost link.
    pub fn cancel_dial(&mut self, now: Duration) {
        if matches!(self.stage, Stage::Dialling { .. }) {
            self.stage = Stage::Resting { until: now };
        }
    }

    /// Drops any attempt, and makes no more.
    pub fn give_up(&mut self) {
        self.stage = Stage::Resting { until: Duration::MAX };
    }

    /// Records the failure of the link that an attempt produced.
    pub fn on_link_lost(&mut self, error: Error, now: Duration) {
        self.fail(of_link(error), now);
    }

    fn fail(&mut self, error: Error, now: Duration) {
        let longest = if self.proven { LONGEST_PAUSE } else { LONGEST_PAUSE_UNPROVEN };
        let pause = (FIRST_PAUSE * (1 << self.failures.min(11))).min(longest);
        self.stage = Stage::Resting { until: now + pause };
        self.failures = self.failures.saturating_add(1);
        self.generation += 1;
        self.last_error = Some(error);
    }

    /// `alone` says that the connection has no link. `greet` is given the generation.
    pub fn advance(
        &mut self,
        (fabric, qos): (&F, Qos),
        now: Duration,
        alone: bool,
        greet: impl FnOnce(u32) -> Greeting,
    ) -> Option<Welcomed<F::Link>> {
        self.step(fabric, qos, now, alone, greet).unwrap_or_else(|error| {
            self.fail(error, now);
            None
        })
    }

    fn step(
        &mut self,
        fabric: &F,
        qos: Qos,
        now: Duration,
        alone: bool,
        greet: impl FnOnce(u32) -> Greeting,
    ) -> Result<Option<Welcomed<F::Link>>> {
        if matches!(self.stage, Stage::Resting { until } if now >= until) {
            let dial = fabric.dial(self.route.device, &self.route.peer, qos)?;
            self.stage = Stage::Dialling { dial, since: now, was_taken: false, is_late: false };
            self.attempted_at = now;
        }
        if let Stage::Dialling { dial, since, was_taken, is_late } = &mut self.stage {
            let allowed = ATTEMPT * if alone { 1 << self.failures.min(2) } else { 1 };
            match fabric.poll_dial(dial)? {
                Some(link) => {
                    let unsent = Some(greet(self.generation).encode());
                    self.stage = Stage::Greeting { link, unsent, tended: now };
                }
                None if fabric.awaits_peer(dial) => {
                    *since = now;
                    *was_taken = true;
                    *is_late = now > self.attempted_at + LATE;
                }
                None if now > *since + allowed => {
                    return Err(error!(Remote, "no answer in {} s", allowed.as_secs()));
                }
                None => *is_late = false,
            }
        }
        let Stage::Greeting { link, unsent, tended } = &mut self.stage else { return Ok(None) };
        if let Some(note) = unsent
            && link.tell(note).map_err(of_link)? == Posted::Yes
        {
            *unsent = None;
        }
        link.push().map_err(of_link)?;
        if now >= *tended + crate::service::TICK {
            *tended = now;
            link.tend(now).map_err(of_link)?;
        }
        match read_greeting(link)? {
            None => Ok(None),
            Some(Greeting::Welcome { opened, host: peer }) => {
                let resting = Stage::Resting { until: now };
                let Stage::Greeting { link, .. } = std::mem::replace(&mut self.stage, resting)
                else {
                    unreachable!("the stage was matched above");
                };
                let at_once = self.proven && self.failures == 1 && now < self.attempted_at + PROMPT;
                (self.proven, self.failures) = (true, 0);
                (self.refusals, self.is_unknown_to_peer) = (Refusals::Believed, false);
                self.last_error.take_if(|error| error.kind() == ErrorKind::Refused);
                Ok(Some(Welcomed { link, opened, at_once, peer }))
            }
            Some(_) => {
                self.is_unknown_to_peer = true;
                Err(error!(Refused, "the process that answered does not know this connection"))
            }
        }
    }
}

/// Only a dial can be refused. A socket that is open gives the same error after a firewall's ICMP.
fn of_link(error: Error) -> Error {
    if error.kind() == ErrorKind::Refused { error!(Remote, "{error}") } else { error }
}

/// Polls a new link for the peer's first note.
pub fn read_greeting(link: &mut impl Link) -> Result<Option<Greeting>> {
    let mut greeting = None;
    // Only a farewell or a report of lost links can follow a greeting unasked. Both are repeated,
    // so they can be dropped here.
    let polled = link.poll(&mut |event| {
        if let Event::Note(note) = event {
            greeting.get_or_insert_with(|| Greeting::decode(note));
        }
    });
    match greeting.transpose()? {
        // The peer may have closed the link right after refusing it.
        Some(Greeting::Unknown) => Ok(Some(Greeting::Unknown)),
        greeting => polled.map(|()| greeting).map_err(of_link),
    }
}
