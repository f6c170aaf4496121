//! How the receiving end gains and loses links.

use super::{Joined, Receiving};
use crate::connection::{Arrival, End, Life, mention};
use crate::rails::dialer::Dialer;
use crate::rails::{MAX_RAILS, RailSet, pairing};
use crate::wire::greeting::Greeting;
use crate::wire::record::{Record, Recover};
use std::time::Duration;
use weft_core::fabric::{Fabric, Link, Target};
use weft_core::{Error, Qos, lock};

/// A live sender redials within this time, so only then is it asked whether it still exists.
const KNOCK_AFTER: Duration = Duration::from_millis(250);

impl<F: Fabric> Receiving<F> {
    #[cold]
    pub(super) fn begin_epoch(&mut self, recover: Recover, control: usize) {
        let generation = self.generations.0[control];
        self.collect_arrivals();
        for (rail, &least) in recover.generations.0.iter().enumerate() {
            if self.generations.0[rail] < least {
                self.retire(rail);
                self.generations.0[rail] = least;
            }
        }
        // A newer link on a rail is not the one that this epoch names.
        let same = |&rail: &usize| self.generations.0[rail] == recover.generations.0[rail];
        let named: RailSet = recover.live.filter(same).collect();
        if self.generations.0[control] != generation || !named.and(self.joined).contains(control) {
            return;
        }
        (self.session.epoch, self.in_epoch, self.control) = (recover.epoch, named, Some(control));
        self.missing_from_epoch = recover.live != named.and(self.joined);
        self.last_working = self.live();
        self.note.truncate(0);
        self.recovered = Some(self.session.flow.recover());
        self.session.progressed = self.live();
        self.bye_due = self.life.is_closing();
        self.life.on_recovered(self.live().filter_map(|rail| self.devices[rail]));
        self.report_losses();
    }

    pub(super) fn collect_arrivals(&mut self) {
        let arrivals = std::mem::take(&mut *lock(&self.life.mailbox.arrivals));
        arrivals.into_iter().for_each(|arrival| self.admit(arrival));
    }

    pub(super) fn admit(&mut self, arrival: Arrival<F::Link>) {
        let Arrival::Link { link, device, rail, generation } = arrival else { return };
        // Each generation has one link, so this refuses a late one and a repeated one alike.
        if generation < self.generations.0[rail].saturating_add(self.joined.contains(rail).into()) {
            return;
        }
        self.retire(rail);
        if self.devices[rail].replace(device).is_some() {
            self.session.counters[rail].reconnects += 1;
            self.in_epoch.remove(rail);
        }
        self.links[rail] = Some(Joined { link, device, targets: Box::new([Target::default(); _]) });
        self.generations.0[rail] = generation;
        self.joined.insert(rail);
        self.knocks.clear();
        self.life.saw_peer();
        self.life.unsettle();
    }

    pub(super) fn drop_link(&mut self, rail: usize) {
        let Some(Joined { link, device, .. }) = self.links[rail].take() else { return };
        self.joined.remove(rail);
        self.session.counters[rail].retransmits += link.retransmits();
        self.life.close_link(link);
        self.generations.0[rail] = self.generations.0[rail].saturating_add(1);
        self.control.take_if(|control| *control == rail);
        self.session.flow.on_link_lost(rail);
        if let Some(loan) = self.session.flushes.on_link_lost(rail, device) {
            // SAFETY: the unfinished flush kept its lease from being released.
            unsafe { self.flush_for_lost_links(&loan) };
        }
        self.session.landed[rail] = 0;
        self.session.progressed.remove(rail);
    }

    /// Drops a link that either end has seen fail.
    fn retire(&mut self, rail: usize) {
        if self.joined.contains(rail) {
            self.drop_link(rail);
            self.session.counters[rail].count_loss(!self.joined.is_empty());
        }
    }

    #[cold]
    pub(super) fn lose(&mut self, rail: usize, cause: Error) {
        let Some(device) = self.links[rail].as_ref().map(|joined| joined.device) else { return };
        self.retire(rail);
        self.missing_from_epoch |= self.in_epoch.contains(rail);
        self.in_epoch.remove(rail);
        // Only the sender knows whether anything is being sent, so only it gives up when link after
        // link fails.
        match self.life.on_link_lost(device, &cause, false) {
            Ok(()) => self.report_losses(),
            Err(error) => self.fail(error),
        }
    }

    /// The sender may not have seen a link fail, and may have lost the one that carries notes.
    pub(super) fn report_losses(&mut self) {
        for joined in self.links.iter_mut().flatten().filter(|_| self.missing_from_epoch) {
            mention(&mut joined.link, Record::Lost(self.generations));
        }
    }

    /// With no link left, asks whether the sender exists, since a dead one never redials.
    pub(super) fn knock(&mut self, now: Duration) {
        if self.life.outage(now) > KNOCK_AFTER && self.knocks.is_empty() {
            let (Life { host, candidates, .. }, mut routes) = (&self.life, Vec::new());
            let reach = |device, peer: &_| host.fabric.reach(device, peer);
            pairing::extend(&mut routes, MAX_RAILS, candidates, &self.sender_doors, reach);
            let mut working: Vec<_> = self.last_working.map(|rail| self.devices[rail]).collect();
            for route in routes {
                // A device's best route comes first, and is the one that its link took.
                let position = working.iter().position(|&device| device == Some(route.device));
                self.knocks.push(match position.map(|position| working.swap_remove(position)) {
                    Some(_) => Dialer::proven(route),
                    None => Dialer::new(route),
                });
            }
        }
        let knock = |_| Greeting::Knock { connection: self.life.id, generations: self.generations };
        let fabric = (&self.life.host.fabric, Qos::default());
        if self.knocks.iter_mut().any(|dialer| dialer.advance(fabric, now, true, knock).is_some()) {
            self.knocks.clear();
            self.life.saw_peer();
        }
        let needs = Some(self.unfinished()).filter(|unfinished| unfinished.requests > 0);
        let verdict = self.life.judge(self.knocks.iter(), needs, now);
        verdict.unwrap_or_else(|error| self.fail(error));
    }
}
