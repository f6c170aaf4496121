//! A peer behind its lock, as its callers and the service thread share it.

use super::direction::{Peer, closed_here};
use super::lock::PeerLock;
use super::mailbox::Mailbox;
use super::remote::Role;
use super::stats_collector::StatsCollector;
use crate::buffer::UserBuffer;
use crate::clock::TICK;
use crate::exit::lock_at_exit;
use crate::flow::FlowEnd;
use crate::host::Host;
use crate::ids::FlowKey;
use crate::poller::{Interest, PeerKey, Poller, Source};
use crate::serviced::{NextVisit, Serviced};
use crate::status::{ConnectionStatus, RailStatus, RailView};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use weft_core::fabric::{Fabric, Link};
use weft_core::{DeviceId, Error, error};

/// On a crowded host a yield would give up far more time than this sleep.
const CLOSE_POLL: Duration = Duration::from_micros(100);

struct Locked<P> {
    peer: P,
    stats: StatsCollector,
    /// A caller has polled since the service thread's last visit.
    is_polled_by_caller: bool,
    last_periodic: Duration,
}

pub struct Shared<P: Peer> {
    locked: PeerLock<Locked<P>>,
    mailbox: Arc<Mailbox<<P::Fabric as Fabric>::Link>>,
    /// A call has panicked, and may have left the peer half changed. The next visit ends it.
    has_panicked: AtomicBool,
    /// The devices that share the load. Memory is registered with them up front.
    pub near_devices: Vec<DeviceId>,
    pub host: Arc<Host<P::Fabric>>,
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn panicked() -> Error {
    error!(Internal, "a panic ended this connection; please report this bug")
}

impl<P: Peer> Shared<P> {
    pub fn new(mut peer: P) -> Self {
        let common = peer.common();
        let (mailbox, host) = (Arc::clone(&common.mailbox), Arc::clone(&common.host));
        let near_devices = common.endpoints.near_devices();
        let mut stats = StatsCollector::default();
        stats.find_totals(&mut peer);
        let locked = Locked { peer, stats, is_polled_by_caller: false, last_periodic: host.now() };
        Self {
            locked: PeerLock::new(locked),
            mailbox,
            has_panicked: false.into(),
            near_devices,
            host,
        }
    }

    /// For a call that advances the peer.
    #[inline(always)]
    pub fn with<T>(&self, call: impl FnOnce(&mut P) -> T) -> T {
        let on_panic = SetOnDrop(&self.has_panicked);
        let mut locked = self.locked.lock_and_catch_up(|locked| self.tick(locked));
        locked.is_polled_by_caller = true;
        let outcome = call(&mut locked.peer);
        std::mem::forget(on_panic);
        outcome
    }

    /// For a call that may abort a flow. It returns when the links that were dropped have closed.
    /// The caller may then free its buffers even after a panic, so that ends the peer at once.
    fn with_closing(&self, call: impl FnOnce(&mut P)) {
        let mut locked = self.locked.lock();
        let outcome = catch_unwind(AssertUnwindSafe(|| call(&mut locked.peer)));
        if outcome.is_err() {
            locked.peer.end(&panicked());
        }
        drop(locked);
        self.await_closing_links();
        if let Err(panic) = outcome {
            resume_unwind(panic);
        }
    }

    /// Does at set-up what would otherwise allocate during the first messages.
    pub fn prepare_stats(&self) {
        let Locked { peer, stats, .. } = &mut *self.locked.lock();
        stats.find_totals(peer);
    }

    /// Aborts `flow` with `error` if it holds a buffer that `is_affected`, and returns when no link
    /// touches such a buffer any more.
    pub fn revoke(
        &self,
        flow: FlowKey,
        is_affected: impl Fn(&UserBuffer) -> bool,
        error: impl FnOnce() -> Error,
    ) {
        self.with_closing(|peer| {
            if self.still_holds(peer, flow, is_affected) {
                peer.abort(flow, &error(), None);
            }
        });
    }

    /// The owner of `flow` has dropped it. The service thread sees the close through.
    pub fn release(&self, flow: FlowKey) {
        self.with_closing(|peer| {
            let has_pending = self.still_holds(peer, flow, |_| true);
            peer.flows().mark_dropped(flow, self.host.now());
            peer.begin_leaving(flow);
            if has_pending {
                peer.abort(flow, &closed_here(), None);
            } else {
                peer.close(flow);
            }
        });
    }

    /// Whether `flow` holds a buffer that `is_affected`, and so must be aborted. That drops links
    /// which other flows use, so they are read first: they may hold the last notes of a process that
    /// has left and cannot repeat them.
    fn still_holds(
        &self,
        peer: &mut P,
        flow: FlowKey,
        is_affected: impl Fn(&UserBuffer) -> bool,
    ) -> bool {
        if self.has_panicked.load(Relaxed) {
            peer.end(&panicked());
        }
        let holds = |peer: &mut P| peer.flows()[flow].flow.buffers().any(&is_affected);
        if holds(peer) && peer.flows().summary().live > 1 {
            peer.tick(self.host.now(), false);
        }
        holds(peer)
    }

    /// It lets go of the lock meanwhile, since other communicators' threads need that.
    fn await_closing_links(&self) {
        while !self.locked.lock().peer.common().poll_closing_links() {
            self.host.clock.sleep(CLOSE_POLL);
        }
    }

    #[cold]
    fn tick(&self, locked: &mut Locked<P>) {
        let (peer, now) = (&mut locked.peer, self.host.now());
        let is_periodic = now >= locked.last_periodic + TICK / 2;
        if !peer.common().has_ended {
            peer.tick(now, is_periodic);
        }
        if is_periodic {
            locked.last_periodic = now;
            let has_ended = peer.common().has_ended;
            peer.flows().sample(now, has_ended);
            for flow in peer.closing_flows() {
                peer.must_stay(flow);
            }
            locked.stats.collect_if_due(peer, now);
        }
        let is_done =
            peer.common().has_ended || (peer.is_at_rest() && peer.flows().summary().closing == 0);
        let common = peer.common();
        if is_done {
            common.fast_poll_until = Duration::ZERO;
        }
        let has_closing_links = !common.poll_closing_links();
        self.mailbox
            .wants_fast_ticks
            .store(has_closing_links || now < common.fast_poll_until, Relaxed);
    }

    /// Returns whether a note would now wake the service thread. While a caller polls it must not,
    /// since that thread would only find that the note has been read.
    fn arm(&self, peer: &mut P, poller: &Poller, is_polled: bool) -> bool {
        let interest = match peer.common().remote.role {
            _ if !is_polled => Interest::Input,
            // A caller that only sends small messages reads nothing, so a closed link must show.
            Role::Sender => Interest::HangUp,
            Role::Receiver => {
                peer.links().for_each(|link| poller.disarm(link.arm()));
                return false;
            }
        };
        let source = Source::Peer(self.mailbox.key);
        peer.links().all(|link| poller.arm(link.arm(), interest, source)) && !is_polled
    }

    fn next_visit(&self, locked: &mut Locked<P>, poller: Option<&Poller>) -> NextVisit {
        let peer = &mut locked.peer;
        let is_polled = std::mem::take(&mut locked.is_polled_by_caller);
        let is_armed = poller.is_some_and(|poller| self.arm(peer, poller, is_polled));
        if self.mailbox.wants_fast_ticks.load(Relaxed) {
            return NextVisit::FastTick;
        }
        let next = if peer.common().has_ended {
            peer.flows().sample(self.host.now(), true);
            if peer.flows().summary().owned == 0 { NextVisit::Retired } else { NextVisit::Never }
        } else if is_armed
            && !peer.flows().has_active()
            && peer.is_at_rest()
            && peer.links().all(|link| link.is_quiet())
        {
            NextVisit::Never
        } else {
            return NextVisit::Tick { is_armed };
        };
        locked.stats.collect(peer);
        next
    }
}

impl<P: Peer> Serviced for Shared<P> {
    fn key(&self) -> PeerKey {
        self.mailbox.key
    }

    fn visit(&self, poller: Option<&Poller>) -> NextVisit {
        let Some(mut locked) = self.locked.try_lock_or_defer() else {
            let is_fast = self.mailbox.wants_fast_ticks.load(Relaxed);
            return if is_fast { NextVisit::FastTick } else { NextVisit::Tick { is_armed: false } };
        };
        if self.has_panicked.load(Relaxed) {
            locked.peer.end(&panicked());
        }
        let visit = || {
            self.tick(&mut locked);
            self.next_visit(&mut locked, poller)
        };
        catch_unwind(AssertUnwindSafe(visit)).unwrap_or_else(|_| {
            locked.peer.end(&panicked());
            NextVisit::Tick { is_armed: false }
        })
    }

    fn finish_closing(&self) -> bool {
        let peer = &mut self.locked.lock().peer;
        for flow in peer.closing_flows() {
            if !peer.must_stay(flow) {
                peer.abort(flow, &closed_here(), None);
            }
        }
        let summary = *peer.flows().summary();
        if summary.live == 0 {
            peer.end(&closed_here());
        }
        summary.closing > 0 || summary.owned == 0
    }

    fn begin_exit(&self) -> bool {
        if let Some(mut locked) = lock_at_exit(|| self.locked.try_lock()) {
            // A flow that is not active has delivered all.
            let open = locked.peer.flows().active().filter(|(_, entry)| entry.is_owned());
            for flow in open.map(|(flow, _)| flow).collect::<Vec<_>>() {
                locked.peer.begin_leaving(flow);
            }
        } else {
            return false;
        }
        self.holds_exit()
    }

    fn holds_exit(&self) -> bool {
        lock_at_exit(|| self.locked.try_lock()).is_some_and(|mut locked| {
            let flows: Vec<_> = locked.peer.flows().active().map(|(flow, _)| flow).collect();
            // Every flow is asked each time, so that their waits run together.
            flows.into_iter().filter(|&flow| locked.peer.must_stay(flow)).count() > 0
        })
    }

    fn status(&self) -> Vec<ConnectionStatus> {
        let peer = &mut self.locked.lock().peer;
        let rail = |rail: RailView<'_, _>| RailStatus {
            device: self.host.device_name(rail.device).into(),
            up: rail.link.is_some(),
            symptom: rail.symptom,
            counters: rail.totals(),
        };
        let rails: Vec<_> = peer.rails().map(rail).collect();
        let (common, flows) = peer.parts();
        let statuses = flows.iter().map(|(_, entry)| ConnectionStatus {
            sends: common.remote.role == Role::Sender,
            peer: common.remote.name.clone().unwrap_or_default(),
            peer_address: common.remote.address.clone(),
            counters: entry.counters,
            rails: rails.clone(),
            pending: entry.flow.unfinished().requests,
            pending_bytes: entry.flow.unfinished().bytes,
            stalled_for: entry.stalled_for(),
            has_tables: entry.flow.has_tables(),
            failure: entry.failure.as_ref().map(ToString::to_string),
        });
        statuses.collect()
    }
}
