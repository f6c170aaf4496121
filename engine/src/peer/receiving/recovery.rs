//! How a receiving peer gains and loses links.

use super::{Joined, Receiving};
use crate::corruption;
use crate::ids::{MAX_RAILS, RailId, RailSet};
use crate::peer::common::{Common, send_best_effort};
use crate::peer::direction::Peer;
use crate::peer::health::{GiveUp, Loss, Traffic};
use crate::peer::mailbox::Arrival;
use crate::peer::tally::RailTally;
use crate::rails::dialer::Dialer;
use crate::rails::pairing::{self, Route};
use crate::wire::handshake::Handshake;
use crate::wire::record::{Record, Recover, Recovered};
use std::time::Duration;
use weft_core::fabric::{Fabric, Target};
use weft_core::{DeviceId, Error, Qos};

/// A live sender redials within this time, so only then is it asked whether it still exists.
const PROBE_AFTER: Duration = Duration::from_millis(250);

impl<F: Fabric> Receiving<F> {
    #[cold]
    pub(super) fn begin_epoch(&mut self, recover: Recover, control: RailId) {
        let generation = self.generations[control];
        self.collect_arrivals();
        for rail in RailSet::ALL {
            if self.generations[rail] < recover.generations[rail] {
                self.retire_superseded(rail);
                self.generations[rail] = recover.generations[rail];
            }
        }
        // A newer link on a rail is not the one that this epoch names.
        let is_named = |&rail: &RailId| self.generations[rail] == recover.generations[rail];
        let named: RailSet = recover.live.filter(is_named).collect();
        if self.generations[control] != generation || !named.and(self.joined).contains(control) {
            return;
        }
        self.in_epoch = named;
        self.control = Some(control);
        self.is_link_missing = recover.live != self.live();
        self.last_working = self.live();
        self.note.truncate(0);
        self.unsent_recovered = Some(Recovered { epoch: recover.epoch, fenced: self.fenced });
        self.protocol.begin_epoch(recover.epoch);
        self.protocol.is_striped = named.has_several();
        self.protocol.progressed = self.live();
        for rail in recover.fenced.filter(|&rail| self.protocol.tallies[rail].excuse_loss()) {
            self.common.health.forget_loss(rail);
        }
        self.confirm_losses();
        let devices = self.live().filter_map(|rail| self.devices[rail]);
        self.common.health.handle_recovered(&self.common.host, devices);
        self.common.request_fast_poll();
        self.report_losses();
    }

    pub(super) fn collect_arrivals(&mut self) {
        self.common.mailbox.take().into_iter().for_each(|arrival| self.admit(arrival));
    }

    pub(super) fn admit(&mut self, arrival: Arrival<F::Link>) {
        let Arrival::Link { link, device, rail, generation } = arrival else { return };
        // Each generation has one link, so this refuses a late one and a repeated one alike.
        let current = self.generations[rail];
        if generation < if self.joined.contains(rail) { current.next() } else { current } {
            return;
        }
        self.retire_superseded(rail);
        if self.devices[rail].replace(device).is_some() {
            self.in_epoch.remove(rail);
        }
        self.protocol.tallies[rail].handle_link_joined();
        self.protocol.tallies.0.iter_mut().for_each(RailTally::handle_any_link_joined);
        self.links[rail] = Some(Joined { link, device, targets: Box::new([Target::default(); _]) });
        self.generations[rail] = generation;
        self.joined.insert(rail);
        self.probes.clear();
        self.common.health.handle_answer();
        self.common.request_fast_poll();
    }

    pub(super) fn drop_link(&mut self, rail: RailId) {
        let Some(Joined { link, device, .. }) = self.links[rail].take() else { return };
        self.joined.remove(rail);
        self.generations[rail] = self.generations[rail].next();
        self.control.take_if(|control| *control == rail);
        self.protocol.tallies[rail].counters.add_link(&link);
        self.protocol.slots.handle_link_lost(rail);
        self.protocol.landed[rail] = 0;
        self.protocol.progressed.remove(rail);
        self.protocol.echoes.handle_link_lost(rail);
        self.common.close_link(link);
        self.orphan_writes(rail, device);
    }

    /// Drops a link that the sender has given up.
    fn retire_superseded(&mut self, rail: RailId) {
        if let Some(Joined { link, device, .. }) = &self.links[rail] {
            if let Some(cause) = corruption::found_by(link, None) {
                self.report_corruption(*device, &cause);
            }
            self.drop_link(rail);
            self.suspect_loss(rail);
        }
    }

    fn suspect_loss(&mut self, rail: RailId) {
        self.fenced.remove(rail);
        self.protocol.tallies[rail].suspect_loss(self.common.host.now(), !self.joined.is_empty());
    }

    pub(super) fn confirm_losses(&mut self) {
        self.protocol.tallies.0.iter_mut().for_each(RailTally::confirm_loss);
    }

    /// The paths of `rails` had died when their links were fenced. The sender gives the warning.
    pub(super) fn count_fenced_links(&mut self, rails: RailSet) {
        for rail in rails {
            // A link that failed here before any fence was known of has been counted.
            if self.fenced.contains(rail) || self.protocol.tallies[rail].is_excused() {
                self.suspect_loss(rail);
                let tally = &mut self.protocol.tallies[rail];
                tally.confirm_loss();
                if self.joined.contains(rail) {
                    tally.handle_link_joined();
                }
            }
        }
        // Its counters are collected only while it is awake.
        self.common.wake();
    }

    /// Drops a link that the sender may still count on.
    pub(super) fn retire(&mut self, rail: RailId, loss: &Loss) {
        self.drop_link(rail);
        match loss {
            Loss::Failed(_) | Loss::Corrupt(_) => self.suspect_loss(rail),
            Loss::Fenced => self.fenced.insert(rail),
        }
        self.is_link_missing |= self.in_epoch.contains(rail);
        self.in_epoch.remove(rail);
        // The sender is about to dial again.
        self.common.host.wakeups.request_fast_poll(self.common.host.now());
    }

    #[cold]
    pub(super) fn lose(&mut self, rail: RailId, loss: Loss) {
        let Some(Joined { ref link, device, .. }) = self.links[rail] else { return };
        let corruption = loss.corruption_on(link);
        if let Some(cause) = &corruption {
            self.report_corruption(device, cause);
            // It goes ahead of each way in which the sender can learn of the loss.
            let record = Record::Corrupt { rail, generation: self.generations[rail] };
            for joined in self.links.0.iter_mut().flatten() {
                send_best_effort(&mut joined.link, [record]);
            }
        }
        // The sender reports a rail that fails its trials, and only once.
        let protocol = &self.protocol;
        let is_unused_again =
            protocol.landed[rail] == 0 && protocol.tallies[rail].counters.losses > 0;
        let is_reported_by_sender = self.control != Some(rail)
            && (is_unused_again || protocol.echoes.on_trial.contains(rail));
        self.retire(rail, &loss);
        if let Loss::Failed(cause) = loss {
            let flows = self.protocol.flows.summary();
            // Only the sender knows whether anything is being sent, so only it gives up when link
            // after link fails.
            let traffic = Traffic {
                messages: flows.counters.messages,
                has_pending: false,
                is_expected: flows.live == flows.closing
                    || is_reported_by_sender
                    || corruption.is_some(),
            };
            let path = self.describe_path(device);
            let Common { host, health, .. } = &mut self.common;
            match health.handle_link_failed(host, (rail, device, &path), &cause, traffic) {
                // It may have met the buffer of a flow that has failed already. If the buffer was
                // another's, the next link fails on it too.
                Some(GiveUp::Transferring(_)) if !self.unfenced.is_empty() => {}
                Some(verdict) => self.give_up(verdict),
                None => {}
            }
        }
        self.report_losses();
    }

    fn report_corruption(&mut self, device: DeviceId, cause: &Error) {
        let path = self.describe_path(device);
        self.common.health.report_corruption(&self.common.host, (device, path), cause);
    }

    /// The sender may not have seen a link fail, and may have lost the one that carries notes.
    pub(super) fn report_losses(&mut self) {
        for joined in self.links.0.iter_mut().flatten().filter(|_| self.is_link_missing) {
            send_best_effort(&mut joined.link, [Record::Lost(self.generations)]);
        }
    }

    /// With no link left, asks whether the sender exists, since a dead one never redials.
    pub(super) fn probe_sender(&mut self, now: Duration) {
        if self.protocol.flows.summary().live == 0 {
            // It never opened a flow. If it still wants to, it makes a new peer.
            return self.end_with(&self.common.remote.closed());
        }
        if self.common.health.outage(now) > PROBE_AFTER && self.probes.is_empty() {
            self.plan_probes();
        }
        let take_corruption = |it: &mut Dialer<F>| Some((it.route.device, it.corruption.take()?));
        if let Some((device, cause)) = self.probes.iter_mut().find_map(take_corruption) {
            self.report_corruption(device, &cause);
        }
        let waiting = self.waiting();
        let Common { host, remote, health, .. } = &mut self.common;
        let probe = |_| Handshake::Probe { peer: remote.id, generations: self.generations };
        let fabric = (&host.fabric, Qos::default());
        let name = remote.name.as_deref();
        if self.probes.iter_mut().any(|it| it.advance(fabric, name, now, true, probe).is_some()) {
            self.probes.clear();
            health.handle_answer();
        }
        if let Some(verdict) = health.check_timeout(host, remote, self.probes.iter(), waiting) {
            self.give_up(verdict);
        }
    }

    /// A device's best route comes first, and is the one that its link took.
    fn routes(&self) -> Vec<Route> {
        let (Common { host, endpoints, .. }, mut routes) = (&self.common, Vec::new());
        let reach = |device, peer: &_| host.fabric.reach(device, peer);
        pairing::extend(
            &mut routes,
            MAX_RAILS,
            &endpoints.candidates,
            &self.sender_addresses,
            reach,
        );
        routes
    }

    /// Names both ends of the link on `device`.
    fn describe_path(&self, device: DeviceId) -> String {
        let Common { host, remote, .. } = &self.common;
        let route = self.routes().into_iter().find(|route| route.device == device);
        let address = route.map(|route| host.fabric.describe_from(device, &route.peer));
        remote.describe_path(host.device_name(device), address.as_ref().unwrap_or(&remote.address))
    }

    fn plan_probes(&mut self) {
        let mut working: Vec<_> = self.last_working.map(|rail| self.devices[rail]).collect();
        for route in self.routes() {
            let position = working.iter().position(|&device| device == Some(route.device));
            self.probes.push(match position.map(|position| working.swap_remove(position)) {
                Some(_) => Dialer::proven(route),
                None => Dialer::new(route),
            });
        }
    }
}
