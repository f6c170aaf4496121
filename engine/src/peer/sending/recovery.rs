//! How a sending peer gains and loses links.

use super::events::Phase;
use super::{Rail, Sending};
use crate::flow::{Activity, FlowEnd};
use crate::ids::{Generation, RailId, RailSet, Token};
use crate::peer::common::Common;
use crate::peer::direction::Peer;
use crate::peer::health::{Loss, Traffic, describe_loss};
use crate::peer::tally::RailTally;
use crate::rails::dialer::{Dialer, Welcomed};
use crate::rails::flap_damper::FlapDamper;
use crate::rails::pairing;
use crate::throttle::Topic;
use crate::wire::handshake::{Handshake, Hello, ListenAddress, PeerInfo};
use crate::wire::record::Generations;
use std::time::Duration;
use weft_core::fabric::{Fabric, Link, Target};
use weft_core::{Error, error, warn};

/// The preferred rails get this head start before the others are dialled.
const HEAD_START: Duration = Duration::from_millis(200);
/// A link that fails after no message has finished for this long is blamed for the stall. It is
/// well below the 1.2 s in which TCP fails a link, since other rails finish messages for part of that.
const STALL: Duration = Duration::from_millis(500);

impl<F: Fabric> Sending<F> {
    pub(super) fn handle_receiver_lost(&mut self, generations: Generations) {
        for rail in self.live {
            if self.rail(rail).dialer.generation < generations[rail] {
                self.lose(rail, Loss::Failed(error!(Remote, "the peer saw the link fail")));
            }
        }
    }

    pub(super) fn handle_recovered(&mut self, fenced_by_receiver: RailSet) {
        for (id, rail) in RailSet::ALL.zip(&mut self.rails) {
            if fenced_by_receiver.contains(id) && rail.tally.excuse_loss() {
                self.common.health.forget_loss(id);
                rail.is_unverified = rail.link.is_none();
                rail.damper = FlapDamper::default();
            }
            rail.tally.confirm_loss();
            rail.dialer.handle_peer_answered();
        }
        self.fenced = RailSet::EMPTY;
        self.warn_of_losses();
    }

    fn warn_of_losses(&mut self) {
        let devices = self.carrying.map(|rail| self.rails[rail.index()].dialer.route.device);
        self.common.health.handle_recovered(&self.common.host, devices);
    }

    pub(super) fn drop_link(&mut self, rail: RailId) {
        for key in self.protocol.flows.active().map(|(key, _)| key).collect::<Vec<_>>() {
            self.note_arrivals(key);
        }
        let Some(link) = self.rail(rail).link.take() else { return };
        self.rail(rail).tally.counters.retransmits += link.retransmits();
        self.common.close_link(link);
        self.live.remove(rail);
        self.protocol.reads[rail] = 0;
        for (_, entry) in self.protocol.flows.iter_mut() {
            entry.flow.messages.handle_link_lost(rail);
        }
    }

    #[cold]
    pub(super) fn lose(&mut self, rail: RailId, loss: Loss) {
        if !self.live.contains(rail) {
            return;
        }
        let (traffic, was_stalled, now) =
            (self.traffic(), self.is_stalled(), self.common.host.now());
        self.drop_link(rail);
        self.begin_epoch();
        if self.live.is_empty() {
            self.rails.iter_mut().for_each(|rail| rail.dialer.handle_outage(now));
        }
        match loss {
            Loss::Fenced => {
                self.fenced.insert(rail);
                self.rail(rail).is_unverified = true;
                self.rail(rail).dialer.handle_link_fenced(now);
            }
            Loss::Failed(cause) => self.handle_link_failed(rail, cause, traffic, was_stalled),
        }
    }

    fn traffic(&self) -> Traffic {
        let flows = &self.protocol.flows;
        // A send that only waits for a late receiver is no sign that new links are futile.
        let has_pending = flows.active().map(|(_, entry)| &entry.flow).any(|flow| {
            let has_sends = flow.unfinished().requests > flow.messages.has_deferred().into();
            has_sends || (Self::is_waiting(flow) && !flow.is_running())
        });
        let summary = flows.summary();
        Traffic {
            messages: summary.counters.messages,
            has_pending,
            is_closing: summary.live == summary.closing,
        }
    }

    /// Whether a flow has had bytes on their way for a while, and has finished no message.
    fn is_stalled(&self) -> bool {
        let mut flows = self.protocol.flows.active();
        flows.any(|(_, it)| it.flow.activity() == Activity::Moving && it.stalled_for() >= STALL)
    }

    fn handle_link_failed(
        &mut self,
        rail: RailId,
        cause: Error,
        traffic: Traffic,
        was_stalled: bool,
    ) {
        let has_others = self.rails.len() > 1;
        let Common { host, remote, health, .. } = &mut self.common;
        let Rail { dialer, damper, tally, .. } = &mut self.rails[rail.index()];
        let device = dialer.route.device;
        tally.suspect_loss(host.now(), !self.live.is_empty());
        if let Some(ban) = damper.handle_link_lost(was_stalled && has_others, host.now())
            && host.may_warn(Topic::Ban)
        {
            warn!(
                "links from {} to {remote} open and then stall, so that path is a last resort for \
                 {ban:?}; check its MTU with `weft doctor --listen` and `--connect`",
                host.device_name(device)
            );
        }
        let verdict = health.handle_link_failed(host, remote, (rail, device), &cause, traffic);
        dialer.handle_link_lost(cause, host.now());
        if let Some(verdict) = verdict {
            self.give_up(verdict);
        }
    }

    pub(super) fn begin_epoch(&mut self) {
        self.choose_carriers();
        self.protocol.begin_epoch();
        self.common.request_fast_poll();
    }

    fn choose_carriers(&mut self) {
        let is_near = |rail: &RailId| self.rails[rail.index()].dialer.route.near;
        let near: RailSet = self.live.filter(is_near).collect();
        let Common { host, endpoints, .. } = &self.common;
        self.carrying = if !near.is_empty() {
            near
        } else if host.fabric.devices()[endpoints.chosen()].reaches_gpu() {
            // Spares may lie anywhere in the PCI tree, so GPU memory is not striped over them.
            self.live.take(1).collect()
        } else {
            self.live
        };
        self.protocol.sizes.rails = self.carrying.len();
    }

    /// Adds rails to `addresses`, and forgets those that were planned and never tried.
    pub(super) fn plan_rails(&mut self, addresses: &[ListenAddress]) {
        while self.rails.pop_if(|rail| rail.dialer.is_untouched()).is_some() {}
        let mut routes: Vec<_> = self.rails.iter().map(|rail| rail.dialer.route.clone()).collect();
        let Common { host, endpoints, .. } = &self.common;
        let reach = |device, peer: &_| host.fabric.reach(device, peer);
        pairing::extend(
            &mut routes,
            host.settings.rails.0,
            &endpoints.candidates,
            addresses,
            reach,
        );
        for (rail, route) in self.rails.iter_mut().zip(&routes) {
            rail.dialer.route.peer.clone_from(&route.peer);
        }
        let rail = |route| Rail {
            link: None,
            dialer: Dialer::new(route),
            damper: FlapDamper::default(),
            tally: RailTally::default(),
            is_unverified: false,
        };
        self.rails.extend(routes.drain(self.rails.len()..).map(rail));
    }

    pub(super) fn redial(&mut self, now: Duration) {
        if self.common.has_ended {
            return;
        }
        for rail in RailSet::ALL {
            // A first welcome replaces the untried rails, so their number may change here.
            if rail.index() < self.rails.len() {
                self.advance_dialer(rail, now);
            }
        }
        if self.live.is_empty() {
            let waiting = self.waiting();
            let Common { host, remote, health, .. } = &mut self.common;
            let dialers = self.rails.iter().map(|rail| &rail.dialer);
            if let Some(verdict) = health.check_timeout(host, remote, dialers, waiting) {
                self.give_up(verdict);
            }
        }
    }

    fn advance_dialer(&mut self, rail: RailId, now: Duration) {
        let is_alone = self.live.is_empty();
        let outage = if is_alone { self.common.health.outage(now) } else { Duration::ZERO };
        let is_wanted = self.should_dial(rail, outage, now);
        let is_needless = !self.rail(rail).dialer.route.near && self.has_sound_near_link(now);
        let Rail { link, dialer, .. } = &mut self.rails[rail.index()];
        if is_needless {
            dialer.cancel_dial(now);
        }
        if link.is_none() && (is_wanted || !dialer.is_resting()) {
            let Common { host, remote, mailbox, .. } = &self.common;
            let hello = |generation| {
                let (token, sender) = (self.token, mailbox.info.clone());
                Handshake::Hello(Hello { token, peer: remote.id, rail, generation, sender })
            };
            let attempt = dialer.generation;
            match dialer.advance((&host.fabric, self.qos), now, is_alone, hello) {
                Some(welcomed) => self.join(rail, welcomed),
                None if dialer.generation > attempt => self.handle_dial_failed(rail, now),
                None => {}
            }
        }
        // If the peer confirms an epoch that began after a refusal, a firewall was refusing.
        if !self.live.is_empty() && self.rail(rail).dialer.question_refusal() {
            self.begin_epoch();
        }
    }

    /// A path may have died just before its link was fenced. That is a loss too, unless the receiver
    /// answers on no rail, as when it has aborted everything and left.
    fn handle_dial_failed(&mut self, rail: RailId, now: Duration) {
        let Rail { dialer, tally, is_unverified, .. } = &mut self.rails[rail.index()];
        // A refusal is followed by an epoch that asks the receiver, so the next one counts.
        let has_receiver = self.protocol.phase == Phase::Running && !dialer.has_credible_refusal();
        if has_receiver
            && std::mem::take(is_unverified)
            && let Some(cause) = &dialer.last_error
        {
            tally.suspect_loss(now, true);
            tally.confirm_loss();
            let Common { host, remote, health, .. } = &mut self.common;
            health.note_loss(rail, describe_loss(host, remote, dialer.route.device, cause));
            self.warn_of_losses();
        }
    }

    /// `outage` is how long the peer has had no link.
    fn should_dial(&self, rail: RailId, outage: Duration, now: Duration) -> bool {
        let Rail { dialer, damper, .. } = &self.rails[rail.index()];
        if damper.is_banned(now) {
            // A banned rail is the last resort, after the spares.
            outage > 2 * HEAD_START
        } else if self.common.remote.is_established() {
            dialer.route.near || outage > HEAD_START
        } else if dialer.route.near {
            let has_first_failed = self.rails[0].dialer.generation > Generation::FIRST;
            rail == RailId::FIRST || has_first_failed || outage > HEAD_START
        } else {
            // A job opens hundreds of peers at once, so slowness is no sign of a fault. A spare
            // would add to that load, and keep its link for as long as the peer lives.
            self.rails[..rail.index()].iter().all(|earlier| earlier.dialer.seems_unreachable(now))
        }
    }

    fn has_sound_near_link(&self, now: Duration) -> bool {
        let is_sound = |rail: &Rail<F>| rail.dialer.route.near && !rail.damper.is_banned(now);
        self.rails.iter().any(|rail| rail.link.is_some() && is_sound(rail))
    }

    fn join(&mut self, rail: RailId, welcomed: Welcomed<F::Link>) {
        let host = &self.common.host;
        let Rail { link, dialer, damper, tally, is_unverified } = &mut self.rails[rail.index()];
        tally.handle_link_joined();
        let was_fenced = std::mem::take(is_unverified);
        *link = Some(welcomed.link);
        damper.handle_link_joined(welcomed.at_once && !was_fenced, host.now());
        self.live.insert(rail);
        self.protocol.targets[rail].get_or_insert_with(|| Box::new([Target::default(); _]));
        let speed = host.fabric.devices()[dialer.route.device].speed_mbps;
        self.protocol.stripe.handle_link_joined(rail, speed);
        self.common.health.handle_answer();
        let is_first = !self.common.remote.is_established();
        if is_first {
            self.establish(welcomed.peer);
        }
        if is_first && welcomed.opened {
            self.choose_carriers();
            self.protocol.phase = Phase::Running;
            self.common.request_fast_poll();
        } else {
            self.begin_epoch();
        }
    }

    /// Takes what the receiver's first welcome says.
    fn establish(&mut self, receiver: PeerInfo) {
        self.token = Token::NONE;
        self.eager_limit = self.eager_limit.min(receiver.eager_limit);
        for (_, entry) in self.protocol.flows.iter_mut() {
            entry.flow.messages.set_eager_limit(self.eager_limit);
        }
        self.plan_rails(&receiver.addresses);
        if receiver.is_short_of_descriptors || self.common.mailbox.info.is_short_of_descriptors {
            // As spares they get a link only when the first rail fails.
            self.rails[1..].iter_mut().for_each(|rail| rail.dialer.route.near = false);
        }
        self.common.remote.name = Some(receiver.name);
    }
}
