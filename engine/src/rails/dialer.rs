//! Keeps trying to open a link and finish its handshake on one route.

use super::pairing::Route;
use crate::clock::TICK;
use crate::corruption;
use crate::ids::Generation;
use crate::wire::handshake::{Handshake, PeerInfo};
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
/// So many attempts in a row do not all meet a rare fault.
const MISMATCHES: u32 = 4;

/// What a refusal on a route says of the peer. A firewall can refuse just as a host does.
#[derive(Clone, Copy, PartialEq)]
enum Refusals {
    /// The route has never reached the peer, or has been refused while the peer lived.
    Ignored,
    /// The route reached the peer last, so a refusal means that the peer is gone.
    Believed,
    /// The same, until the peer answers a question that was put after the refusal.
    Questioned,
}

enum DialState<F: Fabric> {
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
    Handshaking {
        link: F::Link,
        unsent: Option<Vec<u8>>,
        tended: Duration,
    },
}

/// A link that the peer has welcomed.
pub struct Welcomed<L> {
    pub link: L,
    pub opened: bool,
    pub peer: PeerInfo,
}

pub struct Dialer<F: Fabric> {
    pub route: Route,
    /// Names the current link or attempt. It grows with each failure.
    pub generation: Generation,
    /// The peer has answered on this route before.
    pub proven: bool,
    pub last_error: Option<Error>,
    /// A running process has answered that it has no such connection.
    pub is_unknown_to_peer: bool,
    /// What an attempt has found in the peer's answer, until the caller takes it to report.
    pub corruption: Option<Error>,
    refusals: Refusals,
    state: DialState<F>,
    failures: u32,
    /// When the first of them came.
    failing_since: Duration,
    /// How many of the last ones in a row were for a setting.
    mismatches: u32,
    attempted_at: Duration,
}

impl<F: Fabric> Dialer<F> {
    pub fn new(route: Route) -> Self {
        Self {
            route,
            generation: Generation::FIRST,
            proven: false,
            last_error: None,
            is_unknown_to_peer: false,
            corruption: None,
            refusals: Refusals::Ignored,
            state: DialState::Resting { until: Duration::ZERO },
            failures: 0,
            failing_since: Duration::ZERO,
            mismatches: 0,
            attempted_at: Duration::ZERO,
        }
    }

    /// For a route that another dialer's link has just used.
    pub fn proven(route: Route) -> Self {
        Self { proven: true, refusals: Refusals::Believed, ..Self::new(route) }
    }

    pub fn is_untouched(&self) -> bool {
        !self.proven && self.generation == Generation::FIRST && self.is_resting()
    }

    pub fn is_resting(&self) -> bool {
        matches!(self.state, DialState::Resting { .. })
    }

    /// Whether the peer's host has taken a call, and so is alive.
    pub fn awaits_peer(&self) -> bool {
        matches!(
            self.state,
            DialState::Handshaking { .. } | DialState::Dialling { is_late: true, .. }
        )
    }

    /// Whether an attempt has gone on for `time`, and has not reached the peer's host.
    pub fn is_unanswered_for(&self, time: Duration, now: Duration) -> bool {
        matches!(self.state, DialState::Dialling { was_taken: false, .. })
            && now > self.attempted_at + time
    }

    /// For a route that has had no link: whether an attempt has failed, or the first has gone
    /// unanswered for longer than a mere delay explains.
    pub fn seems_unreachable(&self, now: Duration) -> bool {
        self.generation > Generation::FIRST || self.is_unanswered_for(PROMPT, now)
    }

    /// Whether every attempt has failed for `time`, and the present one has not reached the peer's host.
    pub fn has_failed_for(&self, time: Duration, now: Duration) -> bool {
        self.failures > 0 && now > self.failing_since + time && !self.awaits_peer()
    }

    pub fn was_refused(&self) -> bool {
        let refused = self.last_error.as_ref().is_some_and(|e| e.kind() == ErrorKind::Refused);
        refused && !self.awaits_peer()
    }

    /// Whether attempts keep failing for the settings of the two ends, as when their keys differ.
    /// One such failure proves nothing, since a damaged handshake looks the same.
    pub fn has_mismatch(&self) -> bool {
        self.mismatches >= MISMATCHES
    }

    pub fn has_credible_refusal(&self) -> bool {
        self.was_refused() && self.refusals != Refusals::Ignored
    }

    /// Returns true once for a credible refusal. The caller then asks the peer something over
    /// another route, and reports the answer to [`handle_peer_answered`](Self::handle_peer_answered).
    pub fn question_refusal(&mut self) -> bool {
        let is_new = self.was_refused() && self.refusals == Refusals::Believed;
        if is_new {
            self.refusals = Refusals::Questioned;
        }
        is_new
    }

    pub fn handle_peer_answered(&mut self) {
        if self.refusals == Refusals::Questioned {
            self.refusals = Refusals::Ignored;
        }
    }

    /// The peer has lost its last link. What this route answered earlier is out of date, so
    /// it is asked again at once.
    pub fn handle_outage(&mut self, now: Duration) {
        self.last_error.take_if(|error| error.kind() == ErrorKind::Refused);
        if let DialState::Resting { until } = &mut self.state {
            *until = now;
        }
    }

    /// Drops an attempt that has sent no handshake. The peer would count a later one as a lost link.
    pub fn cancel_dial(&mut self, now: Duration) {
        if matches!(self.state, DialState::Dialling { .. }) {
            self.state = DialState::Resting { until: now };
        }
    }

    /// Drops any attempt, and makes no more.
    pub fn give_up(&mut self) {
        self.state = DialState::Resting { until: Duration::MAX };
    }

    /// Records the failure of the link that an attempt produced.
    pub fn handle_link_lost(&mut self, error: Error, now: Duration) {
        self.fail(of_link(error), now);
    }

    /// Puts the next attempt off for as long as any, unless the peer loses its last link.
    pub fn rest(&mut self, now: Duration) {
        if let DialState::Resting { until } = &mut self.state {
            *until = (*until).max(now + LONGEST_PAUSE);
        }
    }

    /// The link that an attempt produced was dropped on purpose, so the next opens at once.
    pub fn handle_link_fenced(&mut self, now: Duration) {
        self.generation = self.generation.next();
        self.state = DialState::Resting { until: now };
    }

    fn fail(&mut self, error: Error, now: Duration) {
        let longest = if self.proven { LONGEST_PAUSE } else { LONGEST_PAUSE_UNPROVEN };
        let pause = (FIRST_PAUSE * (1 << self.failures.min(11))).min(longest);
        self.state = DialState::Resting { until: now + pause };
        if self.failures == 0 {
            self.failing_since = now;
        }
        self.failures = self.failures.saturating_add(1);
        let is_mismatch = error.kind() == ErrorKind::Usage;
        self.mismatches = if is_mismatch { self.mismatches.saturating_add(1) } else { 0 };
        self.generation = self.generation.next();
        self.last_error = Some(error);
    }

    /// `alone` says that the peer has no link. `first_note` is given the generation.
    pub fn advance(
        &mut self,
        (fabric, qos): (&F, Qos),
        peer_name: Option<&str>,
        now: Duration,
        alone: bool,
        first_note: impl FnOnce(Generation) -> Handshake,
    ) -> Option<Welcomed<F::Link>> {
        self.step((fabric, qos), peer_name, now, alone, first_note).unwrap_or_else(|error| {
            if let DialState::Handshaking { link, .. } = &self.state {
                self.corruption = corruption::found_by(link, Some(&error));
            }
            self.fail(error, now);
            None
        })
    }

    fn step(
        &mut self,
        (fabric, qos): (&F, Qos),
        peer_name: Option<&str>,
        now: Duration,
        alone: bool,
        first_note: impl FnOnce(Generation) -> Handshake,
    ) -> Result<Option<Welcomed<F::Link>>> {
        if matches!(self.state, DialState::Resting { until } if now >= until) {
            let dial = fabric.dial(self.route.device, &self.route.peer, qos)?;
            self.state = DialState::Dialling { dial, since: now, was_taken: false, is_late: false };
            self.attempted_at = now;
        }
        if let DialState::Dialling { dial, since, was_taken, is_late } = &mut self.state {
            let allowed = ATTEMPT * if alone { 1 << self.failures.min(2) } else { 1 };
            match fabric.poll_dial(dial)? {
                Some(link) => {
                    let unsent = Some(first_note(self.generation).encode());
                    self.state = DialState::Handshaking { link, unsent, tended: now };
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
        let DialState::Handshaking { link, unsent, tended } = &mut self.state else {
            return Ok(None);
        };
        if let Some(note) = unsent
            && link.tell(note).map_err(of_link)? == Posted::Yes
        {
            *unsent = None;
        }
        link.push().map_err(of_link)?;
        if now >= *tended + TICK {
            *tended = now;
            link.tend(now).map_err(of_link)?;
        }
        match read_handshake(link)? {
            None => Ok(None),
            Some(Handshake::Welcome { opened, info: peer }) => {
                let resting = DialState::Resting { until: now };
                let DialState::Handshaking { link, .. } =
                    std::mem::replace(&mut self.state, resting)
                else {
                    unreachable!("the state was matched above");
                };
                (self.proven, self.failures, self.mismatches) = (true, 0, 0);
                (self.refusals, self.is_unknown_to_peer) = (Refusals::Believed, false);
                self.last_error.take_if(|error| error.kind() == ErrorKind::Refused);
                Ok(Some(Welcomed { link, opened, peer }))
            }
            Some(other) => {
                // A route that has never had a link may lead to a stranger, but not to one of this name.
                if matches!(other, Handshake::Unknown { name } if Some(&*name) == peer_name) {
                    self.refusals = Refusals::Believed;
                }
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
pub fn read_handshake(link: &mut impl Link) -> Result<Option<Handshake>> {
    let mut handshake = None;
    // Only a report of lost links, or word that the link is about to close, can follow a
    // handshake unasked. The first is repeated and the second shows by itself, so both can be dropped.
    let polled = link.poll(&mut |event| {
        if let Event::Note(note) = event {
            handshake.get_or_insert_with(|| Handshake::decode(note));
        }
    });
    match handshake.transpose()? {
        // The peer may have closed the link right after refusing it.
        unknown @ Some(Handshake::Unknown { .. }) => Ok(unknown),
        handshake => polled.map(|()| handshake).map_err(of_link),
    }
}
