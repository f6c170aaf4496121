//! The service thread. It answers handshakes, redials, sends late acknowledgements, finishes closes
//! and publishes the counters. It sleeps until a descriptor is ready, a timer is due or a peer is
//! woken, and runs only while there is something to serve.

use super::Service;
use super::schedule::next_multiple;
use crate::clock::{FAST_TICK, TICK};
use crate::poller::{Events, PeerKey, Poller, Source};
use crate::serviced::NextVisit;
use crate::throttle::Topic;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;
use weft_core::fabric::Fabric;
use weft_core::{lock, warn};

/// What the next round has to do.
#[derive(Default)]
struct Agenda {
    peers: Vec<PeerKey>,
    is_listener_ready: bool,
    next_fast_tick: Duration,
    next_tick: Duration,
    next_snapshot: Duration,
}

/// Whether `next` has come. It then moves on by a `period`.
fn is_due(next: &mut Duration, period: Duration, now: Duration) -> bool {
    let is_due = now >= *next;
    if is_due {
        *next = next_multiple(period, now);
    }
    is_due
}

impl<F: Fabric> Service<F> {
    pub(super) fn run(&self, poller: Arc<Poller>) {
        let (mut agenda, mut events) = (Agenda::default(), Events::new());
        loop {
            if catch_unwind(AssertUnwindSafe(|| self.round(&mut agenda, &poller))).is_err() {
                agenda.peers.clear();
                if self.host.may_warn(Topic::Trouble) {
                    warn!("the service thread caught a panic; please report this bug");
                }
            }
            let Some(deadline) = self.next_deadline(&agenda) else { return };
            let timeout = deadline.saturating_sub(self.host.now());
            poller.wait(&mut events, timeout, |source| match source {
                Source::Listener => agenda.is_listener_ready = true,
                Source::Peer(key) => agenda.peers.push(key),
            });
        }
    }

    fn round(&self, agenda: &mut Agenda, poller: &Poller) {
        let now = self.host.now();
        let is_tick = is_due(&mut agenda.next_tick, TICK, now);
        let is_fast_tick = self.host.wakeups.is_polling_fast(now)
            && is_due(&mut agenda.next_fast_tick, FAST_TICK, now);
        if is_tick {
            self.reap_abandoned();
        }
        let was_listener_ready = std::mem::take(&mut agenda.is_listener_ready);
        if was_listener_ready || is_tick || is_fast_tick {
            // A listener that cannot accept stays ready, so it waits for the next tick instead.
            if self.poll_listeners() {
                lock(&self.state).acceptor.arm(&self.host, poller);
            }
        }
        let mut state = lock(&self.state);
        state.schedule.take_due(now, &mut agenda.peers);
        if is_fast_tick && state.setups.expects_connections(now) {
            // A new connection may be announced on the links of any peer.
            agenda.peers.extend(state.schedule.unarmed());
        }
        drop(state);
        self.host.wakeups.take(&mut agenda.peers);
        self.visit(&mut agenda.peers, Some(poller));
        if is_due(&mut agenda.next_snapshot, weft_metrics::INTERVAL, now) {
            self.host.stats.publish();
        }
    }

    /// Does all of the thread's work once, whether it is due or not.
    pub fn simulate_round(&self) {
        self.reap_abandoned();
        self.poll_listeners();
        let mut peers = Vec::new();
        self.host.wakeups.take(&mut peers);
        let mut state = lock(&self.state);
        state.schedule.take_due(self.host.now(), &mut peers);
        peers.extend(state.schedule.all().iter().map(|peer| peer.key()));
        drop(state);
        self.visit(&mut peers, None);
    }

    /// Returns whether they all work.
    fn poll_listeners(&self) -> bool {
        let answered = lock(&self.state).answer_calls(&self.host, |_| true);
        if let Err(error) = &answered
            && self.host.may_warn(Topic::Trouble)
        {
            warn!("{error}");
        }
        answered.is_ok()
    }

    /// Visits each of `keys` once, and leaves it empty.
    fn visit(&self, keys: &mut Vec<PeerKey>, poller: Option<&Poller>) {
        keys.sort_unstable();
        keys.dedup();
        let mut has_retired_any = false;
        for key in keys.drain(..) {
            let Some(peer) = lock(&self.state).schedule.get(key) else { continue };
            let next = peer.visit(poller);
            has_retired_any |= next == NextVisit::Retired;
            lock(&self.state).schedule.reschedule(key, next, self.host.now());
        }
        if has_retired_any {
            let mut state = lock(&self.state);
            state.acceptor.forget_ended_peers();
            state.setups.forget_ended_peers();
        }
    }

    /// Until when the thread may sleep. `None` means that it has stopped serving.
    fn next_deadline(&self, agenda: &Agenda) -> Option<Duration> {
        let mut state = lock(&self.state);
        if self.is_idle(&state) {
            self.host.stats.publish();
            self.host.wakeups.set_poller(None);
            state.acceptor.close();
            state.is_running = false;
            return None;
        }
        let (now, polls_listeners) = (self.host.now(), !state.acceptor.is_armed());
        let polls_peers =
            state.setups.expects_connections(now) && state.schedule.unarmed().next().is_some();
        let needs_ticks = polls_listeners || state.setups.has_unfinished();
        let is_fast = self.host.wakeups.is_polling_fast(now) && (polls_listeners || polls_peers);
        let deadlines = [
            Some(agenda.next_snapshot),
            state.schedule.next_due(),
            needs_ticks.then_some(agenda.next_tick),
            is_fast.then_some(agenda.next_fast_tick),
        ];
        deadlines.into_iter().flatten().min()
    }
}
