//! How a sending peer gains and loses links.

use super::carriers::Tier;
use super::events::Phase;
use super::{Doubt, Rail, Sending};
use crate::corruption;
use crate::flow::EagerLimits;
use crate::flow::{Activity, FlowEnd};
use crate::ids::{Generation, RailId, RailSet, Token};
use crate::peer::common::{Common, send_best_effort};
use crate::peer::direction::Peer;
use crate::peer::health::{Loss, Traffic, describe_loss};
use crate::peer::tally::RailTally;
use crate::rails::dialer::{Dialer, Welcomed};
use crate::rails::pairing;
use crate::rails::quality::Standing;
use crate::wire::handshake::{Handshake, Hello, ListenAddress, PeerInfo};
use crate::wire::record::{Generations, Record};
use std::time::Duration;
use weft_core::fabric::{Fabric, Target};
use weft_core::{Error, ErrorKind, error, info};

/// The preferred rails get this head start before the others are dialled.
const HEAD_START: Duration = Duration::from_millis(200);
/// Spares are also dialled when no rail that has a link has been fit to carry for this long.
const UNFIT: Duration = Duration::from_millis(600);
/// At a first connect, fallbacks wait this long for the spares, which are tried one by one.
const FIRST_FALLBACK: Duration = Duration::from_secs(2);
/// A link that fails after no message has finished for this long is blamed for the stall. It is
/// well below the 1.2 s in which TCP fails a link, since other rails finish messages for part of that.
const STALL: Duration = Duration::from_millis(500);
/// A call that is not lost is taken within this time and a round trip.
const CALL_TIME: Duration = Duration::from_millis(150);

impl<F: Fabric> Sending<F> {
    pub(super) fn handle_receiver_lost(&mut self, generations: Generations) {
        for rail in self.live {
            if self.rail(rail).dialer.generation < generations[rail] {
                self.lose(rail, Loss::Failed(error!(Remote, "the peer saw the link fail")));
            }
        }
    }

    pub(super) fn handle_corrupt(&mut self, rail: RailId, generation: Generation) {
        if self.live.contains(rail) && self.rail(rail).dialer.generation == generation {
            self.common.health.note_corruption(self.describe_rail(rail), self.common.host.now());
            self.lose(rail, Loss::Corrupt(corruption::found_by_peer()));
        }
    }

    fn report_corruption(&mut self, rail: RailId, cause: &Error) {
        let path = (self.rail(rail).dialer.route.device, self.describe_rail(rail));
        self.common.health.report_corruption(&self.common.host, path, cause);
    }

    pub(super) fn handle_recovered(&mut self, fenced_by_receiver: RailSet) {
        for (id, rail) in RailSet::ALL.zip(&mut self.rails) {
            if fenced_by_receiver.contains(id) && rail.tally.excuse_loss() {
                self.common.health.forget_loss(id);
                rail.doubt = rail.link.is_none().then_some(Doubt::Slight);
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
        self.rail(rail).tally.counters.add_link(&link);
        self.common.close_link(link);
        self.live.remove(rail);
        self.rail(rail).trial = None;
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
        let (mut traffic, was_stalled, now) =
            (self.traffic(), self.is_stalled(), self.common.host.now());
        let found = loss.corruption_on(self.rail(rail).live_link());
        if let Some(cause) = &found {
            self.report_corruption(rail, cause);
            traffic.is_expected = true;
        }
        let loss = found.map_or(loss, Loss::Corrupt);
        self.rail(rail).has_corrupted = matches!(loss, Loss::Corrupt(_));
        let was_used = self.carrying.contains(rail) || self.protocol.stripe.queued(rail) > 0;
        let was_stalled =
            was_stalled || (self.control == Some(rail) && self.eager_stall() >= STALL);
        self.carrying.remove(rail);
        if !matches!(loss, Loss::Fenced) {
            self.judge_lost_link(rail, was_used && was_stalled, now);
        }
        self.drop_link(rail);
        self.begin_epoch();
        if self.live.is_empty() {
            self.rails.iter_mut().for_each(|rail| rail.dialer.handle_outage(now));
        }
        match loss {
            Loss::Fenced => {
                self.fenced.insert(rail);
                self.rail(rail).doubt = Some(Doubt::Slight);
                self.rail(rail).dialer.handle_link_fenced(now);
            }
            Loss::Failed(cause) => self.handle_link_failed(rail, cause, traffic, was_used),
            Loss::Corrupt(cause) => {
                self.handle_link_failed(rail, cause, traffic, was_used);
                // Its calls succeed, so the dialer would never back off, and each costs two epochs.
                if self.rail(rail).standing.symptom.is_some() && !self.admitted().is_empty() {
                    self.rail(rail).dialer.rest(now);
                }
            }
        }
    }

    /// Drops the link of `rail`, and tells the receiver that its path has not failed.
    pub(super) fn fence(&mut self, rail: RailId) {
        send_best_effort(self.rail(rail).live_link(), [Record::Fence]);
        self.lose(rail, Loss::Fenced);
    }

    /// Frees the pieces that wait on `rail`, which may be put again only when their first link can
    /// no longer write them. Congestion holds a link up just as a fault does, so nothing is counted
    /// or said until the next dial fails, or a trial does.
    pub(super) fn fence_stuck(&mut self, rail: RailId, is_silent: bool) {
        let within = CALL_TIME + self.protocol.watches[rail].round_trip();
        info!("pieces have moved off {}, which had fallen behind", self.describe_rail(rail));
        self.fence(rail);
        // On a path that is only slow, the call waits behind the packets of the old link.
        if is_silent {
            self.rail(rail).doubt = Some(Doubt::Silent { within });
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
            is_expected: summary.live == summary.closing,
        }
    }

    /// Whether a flow has had bytes on their way for a while, and has finished no message.
    fn is_stalled(&self) -> bool {
        let mut flows = self.protocol.flows.active();
        flows.any(|(_, it)| it.flow.activity() == Activity::Moving && it.stalled_for() >= STALL)
    }

    /// `was_used` says that the job depended on the link.
    fn handle_link_failed(&mut self, rail: RailId, cause: Error, traffic: Traffic, was_used: bool) {
        let path = self.describe_rail(rail);
        let Common { host, health, .. } = &mut self.common;
        let Rail { dialer, standing, tally, .. } = &mut self.rails[rail.index()];
        tally.suspect_loss(host.now(), !self.live.is_empty());
        let is_expected =
            traffic.is_expected || (standing.is_known_to_be_sick() && !self.live.is_empty());
        let (device, mut verdict) = (dialer.route.device, None);
        // A rail that fails its trials says nothing of whether the job is making progress.
        if was_used || cause.kind() != ErrorKind::Remote {
            let traffic = Traffic { is_expected, ..traffic };
            verdict = health.handle_link_failed(host, (rail, device, &path), &cause, traffic);
        } else if !is_expected {
            health.note_loss(rail, device, describe_loss(&path, &cause));
        }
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
            standing: Standing::default(),
            trial: None,
            last_trial: None,
            tally: RailTally::default(),
            doubt: None,
            is_dismissed: false,
            is_reported_dead: false,
            has_corrupted: false,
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
        self.tell_losses();
        if self.live.is_empty() {
            let waiting = self.waiting();
            let Common { host, remote, health, .. } = &mut self.common;
            let dialers = self.rails.iter().map(|rail| &rail.dialer);
            if let Some(verdict) = health.check_timeout(host, remote, dialers, waiting) {
                self.give_up(verdict);
            }
        }
    }

    /// The receiver was told that these links were fenced, and so has not counted them.
    fn tell_losses(&mut self) {
        let (rails, is_running) = (self.untold_losses, self.protocol.phase == Phase::Running);
        let Some(control) = self.control.filter(|_| is_running && !rails.is_empty()) else {
            return;
        };
        if send_best_effort(self.rail(control).live_link(), [Record::Dead(rails)]) {
            self.untold_losses = RailSet::EMPTY;
        }
    }

    fn advance_dialer(&mut self, rail: RailId, now: Duration) {
        let is_alone = self.live.is_empty();
        let outage = if is_alone { self.common.health.outage(now) } else { Duration::ZERO };
        let is_wanted = self.should_dial(rail, outage, now);
        let is_needless = self.is_outranked(rail);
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
            match dialer.advance(
                (&host.fabric, self.qos),
                remote.name.as_deref(),
                now,
                is_alone,
                hello,
            ) {
                Some(welcomed) => self.join(rail, welcomed),
                None if dialer.generation > attempt => self.handle_dial_failed(rail, now),
                None => {}
            }
        }
        if let Some(cause) = self.rail(rail).dialer.corruption.take() {
            self.report_corruption(rail, &cause);
        }
        let Rail { doubt, dialer, .. } = self.rail(rail);
        if matches!(*doubt, Some(Doubt::Silent { within }) if dialer.is_unanswered_for(within, now))
        {
            let cause = error!(Remote, "its data is stuck, and a new call gets no answer");
            self.count_fenced_link(rail, &cause, now);
        }
        // If the peer confirms an epoch that began after a refusal, a firewall was refusing.
        if !self.live.is_empty() && self.rail(rail).dialer.question_refusal() {
            self.begin_epoch();
        }
    }

    fn handle_dial_failed(&mut self, rail: RailId, now: Duration) {
        let Rail { dialer, doubt, .. } = self.rail(rail);
        // A refusal is followed by an epoch that asks the receiver, so the next one counts.
        if doubt.is_some()
            && !dialer.has_credible_refusal()
            && let Some(cause) = dialer.last_error.clone()
        {
            self.count_fenced_link(rail, &cause, now);
        }
    }

    /// The path of `rail` had died when its link was fenced. That is a loss too, unless the receiver
    /// answers on no rail, as when it has aborted everything and left.
    fn count_fenced_link(&mut self, rail: RailId, cause: &Error, now: Duration) {
        if self.protocol.phase != Phase::Running {
            return;
        }
        let path = self.describe_rail(rail);
        let Rail { dialer, standing, tally, doubt, .. } = &mut self.rails[rail.index()];
        *doubt = None;
        tally.suspect_loss(now, true);
        tally.confirm_loss();
        self.untold_losses.insert(rail);
        if !standing.is_known_to_be_sick() {
            self.common.health.note_loss(rail, dialer.route.device, describe_loss(&path, cause));
            self.warn_of_losses();
        }
    }

    /// `outage` is how long the peer has had no link.
    fn should_dial(&self, rail: RailId, outage: Duration, now: Duration) -> bool {
        let tier = self.tier(rail);
        if self.common.remote.is_established() {
            let unfit =
                self.unserved_since.map_or(Duration::ZERO, |since| now.saturating_sub(since));
            let is_in_use = self.carrying.first().is_some_and(|other| self.tier(other) == tier);
            match tier {
                Tier::Near => true,
                // One that has lost its link rejoins the others of its kind.
                _ if is_in_use && self.rails[rail.index()].dialer.proven => true,
                Tier::Spare => outage > HEAD_START || unfit > UNFIT,
                Tier::Fallback => outage > 2 * HEAD_START || unfit > 2 * UNFIT,
            }
        } else if tier == Tier::Near {
            let has_first_failed = self.rails[0].dialer.generation > Generation::FIRST;
            rail == RailId::FIRST || has_first_failed || outage > HEAD_START
        } else {
            // A job opens hundreds of peers at once, so slowness is no sign of a fault. A spare
            // would add to that load, and keep its link for as long as the peer lives.
            let is_late = tier == Tier::Fallback && outage > FIRST_FALLBACK;
            let seems_unreachable = |earlier: &Rail<F>| {
                earlier.dialer.seems_unreachable(now) || (is_late && earlier.tier() == Tier::Spare)
            };
            self.rails[..rail.index()].iter().all(seems_unreachable)
        }
    }

    /// Whether a rail of a better tier carries.
    fn is_outranked(&self, rail: RailId) -> bool {
        self.admitted().any(|other| self.tier(other) < self.tier(rail))
    }

    fn join(&mut self, rail: RailId, welcomed: Welcomed<F::Link>) {
        self.rail(rail).tally.handle_link_joined();
        self.rails.iter_mut().for_each(|rail| rail.tally.handle_any_link_joined());
        let host = &self.common.host;
        let state = &mut self.rails[rail.index()];
        state.standing.handle_link_joined(host.now());
        (state.link, state.last_trial) = (Some(welcomed.link), None);
        (state.doubt, state.is_dismissed, state.is_reported_dead) = (None, false, false);
        state.has_corrupted = false;
        self.protocol.watches[rail].handle_link_joined();
        self.live.insert(rail);
        self.protocol.targets[rail].get_or_insert_with(|| Box::new([Target::default(); _]));
        let speed = host.fabric.devices()[state.dialer.route.device].speed_mbps;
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
        let agreed = self.eager_limits.medium.min(receiver.eager_limit);
        self.eager_limits = EagerLimits::new(agreed, &self.protocol.sizes.tuning);
        for (_, entry) in self.protocol.flows.iter_mut() {
            entry.flow.messages.set_eager_limits(self.eager_limits);
        }
        self.plan_rails(&receiver.addresses);
        if receiver.is_short_of_descriptors || self.common.mailbox.info.is_short_of_descriptors {
            // As spares they get a link only when the first rail fails.
            self.rails[1..].iter_mut().for_each(|rail| rail.dialer.route.near = false);
        }
        self.common.remote.name = Some(receiver.name);
    }
}
