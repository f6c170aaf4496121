//! How the sending end gains and loses links.

use super::{Phase, Rail, Sending};
use crate::connection::{End, Life};
use crate::flow::{Activity, Unfinished};
use crate::rails::dialer::{Dialer, Welcomed};
use crate::rails::probation::Probation;
use crate::rails::{RailSet, pairing};
use crate::status::RailCounters;
use crate::wire::greeting::{Door, Greeting, Hello};
use crate::wire::record::Generations;
use std::time::Duration;
use weft_core::fabric::{Fabric, Link};
use weft_core::{Error, error};

/// The preferred rails get this head start before the others are dialled.
const HEAD_START: Duration = Duration::from_millis(200);
/// A link that fails after no message has finished for this long is blamed for the stall.
const STALL: Duration = Duration::from_secs(1);

impl<F: Fabric> Sending<F> {
    pub(super) fn on_receiver_lost(&mut self, generations: Generations) {
        for rail in self.live {
            if self.rails[rail].dialer.generation < generations.0[rail] {
                self.lose(rail, error!(Remote, "the peer saw the link fail"));
            }
        }
    }

    pub(super) fn drop_link(&mut self, rail: usize) {
        if self.has_delivered_all() {
            self.session.arrived_before = self.session.flow.unacknowledged().end;
        }
        let Some(link) = self.rails[rail].link.take() else { return };
        self.rails[rail].counters.retransmits += link.retransmits();
        self.life.close_link(link);
        self.live.remove(rail);
        self.session.flow.on_link_lost(rail);
    }

    #[cold]
    pub(super) fn lose(&mut self, rail: usize, cause: Error) {
        if !self.live.contains(rail) {
            return;
        }
        // A send that only waits for a late receiver is no sign that new links are futile.
        let recovering = self.session.phase != Phase::Running;
        let stalled = self.activity() == Activity::Moving && self.life.stalled_for() >= STALL;
        self.drop_link(rail);
        self.begin_epoch();
        let deferred = usize::from(self.session.flow.deferred_len().is_some());
        let needy = self.needs().is_some_and(|needs| needs.requests > deferred || recovering);
        let has_others = self.rails.len() > 1;
        if self.live.is_empty() {
            self.rails.iter_mut().for_each(|rail| rail.dialer.on_outage(self.life.host.now()));
        }
        let Rail { dialer, probation, counters, .. } = &mut self.rails[rail];
        counters.count_loss(!self.live.is_empty());
        if let Some(ban) = probation.on_lost(stalled && has_others, self.life.host.now()) {
            self.life.on_rail_banned(dialer.route.device, ban);
        }
        let hopeful = self.life.on_link_lost(dialer.route.device, &cause, needy);
        dialer.on_link_lost(cause, self.life.host.now());
        hopeful.unwrap_or_else(|error| self.fail(error));
    }

    pub(super) fn begin_epoch(&mut self) {
        self.choose_carriers();
        self.session.epoch += 1;
        self.session.phase = Phase::Recovering { told: false };
    }

    fn choose_carriers(&mut self) {
        let near: RailSet = self.live.filter(|&rail| self.rails[rail].dialer.route.near).collect();
        let Life { host, candidates, .. } = &self.life;
        self.carrying = if !near.is_empty() {
            near
        } else if host.fabric.devices()[candidates[0].device].reaches_gpu() {
            // Spares may lie anywhere in the PCI tree, so GPU memory is not striped over them.
            self.live.take(1).collect()
        } else {
            self.live
        };
    }

    /// Adds rails to `doors`, and forgets those that were planned and never tried.
    pub(super) fn plan_rails(&mut self, doors: &[Door]) {
        while self.rails.pop_if(|rail| rail.dialer.is_untouched()).is_some() {}
        let mut routes: Vec<_> = self.rails.iter().map(|rail| rail.dialer.route.clone()).collect();
        let Life { host, candidates, .. } = &self.life;
        let reach = |device, peer: &_| host.fabric.reach(device, peer);
        pairing::extend(&mut routes, host.settings.rails.0, candidates, doors, reach);
        let rail = |route| Rail {
            link: None,
            dialer: Dialer::new(route),
            probation: Probation::default(),
            counters: RailCounters::default(),
        };
        self.rails.extend(routes.drain(self.rails.len()..).map(rail));
    }

    pub(super) fn redial(&mut self, now: Duration) {
        let mut rail = 0;
        // A first welcome replaces the untried rails.
        while rail < self.rails.len() {
            let alone = self.live.is_empty();
            let outage = if alone { self.life.outage(now) } else { Duration::ZERO };
            let wanted = self.should_dial(rail, outage, now);
            let is_needless = !self.rails[rail].dialer.route.near && self.has_sound_near_link(now);
            let Rail { link, dialer, .. } = &mut self.rails[rail];
            if is_needless {
                dialer.cancel_dial(now);
            }
            if link.is_none() && (wanted || !dialer.is_resting()) {
                let Life { host, id, mailbox, .. } = &self.life;
                let hello = |generation| {
                    Greeting::Hello(Hello {
                        token: self.token,
                        connection: *id,
                        epoch: self.session.epoch,
                        rail,
                        generation,
                        first_sequence: host.simulation.first_sequence,
                        sender: mailbox.introduction.clone(),
                    })
                };
                if let Some(welcomed) = dialer.advance((&host.fabric, self.qos), now, alone, hello)
                {
                    self.join(rail, welcomed);
                }
            }
            // If the peer confirms an epoch that began after a refusal, a firewall was refusing.
            if !self.live.is_empty() && self.rails[rail].dialer.question_refusal() {
                self.begin_epoch();
            }
            rail += 1;
        }
        if self.live.is_empty() {
            let needs = self.needs();
            let verdict = self.life.judge(self.rails.iter().map(|rail| &rail.dialer), needs, now);
            verdict.unwrap_or_else(|error| self.fail(error));
        }
    }

    /// `outage` is how long the connection has had no link.
    fn should_dial(&self, rail: usize, outage: Duration, now: Duration) -> bool {
        let Rail { dialer, probation, .. } = &self.rails[rail];
        if probation.is_banned(now) {
            // A banned rail is the last resort, after the spares.
            outage > 2 * HEAD_START
        } else if self.life.is_established {
            dialer.route.near || outage > HEAD_START
        } else if dialer.route.near {
            rail == 0 || self.rails[0].dialer.generation > 0 || outage > HEAD_START
        } else {
            // A job opens hundreds of connections at once, so slowness is no sign of a fault. A
            // spare would add to that load, and keep its link for as long as the connection lives.
            self.rails[..rail].iter().all(|earlier| earlier.dialer.seems_unreachable(now))
        }
    }

    fn has_sound_near_link(&self, now: Duration) -> bool {
        let is_sound = |rail: &Rail<F>| rail.dialer.route.near && !rail.probation.is_banned(now);
        self.live.into_iter().any(|rail| is_sound(&self.rails[rail]))
    }

    fn join(&mut self, rail: usize, welcomed: Welcomed<F::Link>) {
        let counters = &mut self.rails[rail].counters;
        counters.reconnects = counters.losses;
        self.rails[rail].link = Some(welcomed.link);
        self.rails[rail].probation.on_joined(welcomed.at_once, self.life.host.now());
        self.live.insert(rail);
        self.session.flow.on_link_joined(rail);
        let device = &self.life.host.fabric.devices()[self.rails[rail].dialer.route.device];
        self.session.stripe.on_link_joined(rail, device.speed_mbps);
        self.life.saw_peer();
        self.life.unsettle();
        let first = !std::mem::replace(&mut self.life.is_established, true);
        if first {
            self.session.flow.lower_eager_limit(welcomed.peer.eager_limit);
            self.plan_rails(&welcomed.peer.doors);
            self.life.peer_name = welcomed.peer.name;
        }
        if first && welcomed.opened {
            self.choose_carriers();
            self.session.phase = Phase::Running;
        } else {
            self.begin_epoch();
        }
    }

    /// What would suffer if the connection stayed down.
    fn needs(&self) -> Option<Unfinished> {
        let unfinished = self.unfinished();
        (unfinished.requests > 0 || self.declined || !self.life.is_established)
            .then_some(unfinished)
    }
}
