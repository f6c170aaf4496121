//! Which of a peer's links carry pieces, and which of those carries the notes.

use super::judging::{CLEARLY_FASTER, TRIAL_LOSS};
use super::{Rail, Sending};
use crate::ids::{RailId, RailSet};
use std::cmp::Reverse;
use std::time::Duration;
use weft_core::fabric::Fabric;

/// The notes move to a better rail when it has been so at this many ticks in a row.
const TICKS_TO_MOVE: u32 = 5;
/// A rail is much farther than another if its round trip is twice as long, and this much more. Less
/// may be a queue that its first packets met.
const FARTHER_BY: Duration = Duration::from_millis(5);
/// A fallback's link is kept for this long after a better rail has taken over, in case that relapses.
const FALLBACK_GRACE: Duration = Duration::from_secs(2);

/// Rails are used in this order, one kind at a time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Near,
    Spare,
    /// It is of a lesser fabric.
    Fallback,
}

impl<F: Fabric> Rail<F> {
    pub(super) fn tier(&self) -> Tier {
        match &self.dialer.route {
            route if route.near => Tier::Near,
            route if route.is_fallback => Tier::Fallback,
            _ => Tier::Spare,
        }
    }
}

impl<F: Fabric> Sending<F> {
    pub(super) fn tier(&self, rail: RailId) -> Tier {
        self.rails[rail.index()].tier()
    }

    /// Follows a change to the rails' standing.
    pub(super) fn update_carriers(&mut self) {
        let control = self.control;
        self.choose_carriers();
        if self.control != control {
            self.begin_epoch();
        }
        // Pieces that waited for a rail with room may go now.
        self.common.wake();
    }

    /// A change of the control link needs an epoch, which is the caller's to begin.
    pub(super) fn choose_carriers(&mut self) {
        let now = self.common.host.now();
        let admitted = self.admit_for_want_of_another(now);
        let tier = admitted.map(|rail| self.tier(rail)).min();
        let best: RailSet = admitted.filter(|&rail| Some(self.tier(rail)) == tier).collect();
        let kept = self.control.filter(|&control| best.contains(control));
        let control = kept.or_else(|| self.promptest(best)).or_else(|| self.last_resort());
        if let Some(old) = self.control.filter(|&old| Some(old) != control) {
            let reported_until = self.protocol.watches[old].vouched;
            for rail in self.live.filter(|&rail| rail != old) {
                self.protocol.watches[rail].excuse_unreported(reported_until, now);
            }
        }
        self.control = control;
        let (host, endpoints) = (&self.common.host, &self.common.endpoints);
        // Spares may lie anywhere in the PCI tree, so GPU memory is not striped over them.
        let is_striped = tier == Some(Tier::Near)
            || (tier.is_some() && !host.fabric.devices()[endpoints.chosen()].reaches_gpu());
        self.carrying = if is_striped { best } else { self.control.into_iter().collect() };
        self.protocol.sizes.rails = self.carrying.len();
        self.measure_long_path();
        if tier.is_some_and(|tier| tier < Tier::Fallback) {
            self.served_since.get_or_insert(now);
            self.unserved_since = None;
        } else {
            self.unserved_since.get_or_insert(now);
            self.served_since = None;
        }
    }

    /// A peer's first link carries at once, and so does any with a clean record while nothing else
    /// can. Returns the admitted rails.
    fn admit_for_want_of_another(&mut self, now: Duration) -> RailSet {
        if self.admitted().is_empty()
            && let Some(rail) = self.last_resort()
            && let is_alone = self.rails.len() == 1
            && let standing = &mut self.rail(rail).standing
            && (is_alone || standing.has_clean_record() || standing.is_sound())
        {
            standing.admit(now);
        }
        self.admitted()
    }

    /// The link to use while no rail is admitted.
    fn last_resort(&self) -> Option<RailId> {
        self.live.min_by_key(|&id| {
            let rail = &self.rails[id.index()];
            let (standing, is_control) = (&rail.standing, Some(id) == self.control);
            let merits = [
                standing.is_sound(),
                standing.has_clean_record(),
                standing.is_only_suspected_of_loss(),
            ];
            (Reverse(merits), standing.symptom, !is_control)
        })
    }

    /// Runs at each tick.
    pub(super) fn review_carriers(&mut self, now: Duration) {
        let better = self.control.and_then(|control| self.better_for_notes(control));
        self.ticks_outpaced = if better.is_some() { self.ticks_outpaced + 1 } else { 0 };
        if self.ticks_outpaced >= TICKS_TO_MOVE {
            (self.control, self.ticks_outpaced) = (better, 0);
            self.begin_epoch();
        }
        // The receiver exposes every buffer on every link, and polls them all, which on a lesser
        // fabric costs the better one its speed.
        if self.served_since.is_some_and(|since| now > since + FALLBACK_GRACE) {
            for rail in self.live {
                if self.tier(rail) == Tier::Fallback && self.live.contains(rail) {
                    self.fence(rail);
                    let rail = self.rail(rail);
                    (rail.doubt, rail.is_dismissed) = (None, true);
                }
            }
        }
    }

    fn better_for_notes(&self, control: RailId) -> Option<RailId> {
        let is_faster = |&other: &RailId| match (self.timed_rate(control), self.timed_rate(other)) {
            (Some(own), _) => self.least_rate(other) > CLEARLY_FASTER * own,
            (None, Some(_)) => false,
            (None, None) => {
                self.advertised_rate(other) >= CLEARLY_FASTER * self.advertised_rate(control)
            }
        };
        // Small messages test no other rail, so moving them is what shows whether it loses less.
        let is_better = |&other: &RailId| {
            self.seems_cleaner(other, control)
                || self.serves_sooner(other, control)
                || (is_faster(&other)
                    && !self.carrying.into_iter().any(|it| self.serves_sooner(it, other)))
        };
        self.promptest(self.carrying.filter(|&other| other != control).filter(is_better))
    }

    /// What made the notes leave one rail may have struck another, whose rate does not show it yet.
    fn promptest(&self, rails: impl Iterator<Item = RailId>) -> Option<RailId> {
        rails.min_by_key(|&rail| Reverse(self.protocol.watches[rail].vouched))
    }

    /// Whether `near` is much nearer than `far`, loses little, and has room for the small messages.
    fn serves_sooner(&self, near: RailId, far: RailId) -> bool {
        let round_trips = self.least_round_trip(near).zip(self.least_round_trip(far));
        round_trips.is_some_and(|(near, far)| far > 2 * near + FARTHER_BY)
            && self.protocol.watches[near].loss.usual_share() <= TRIAL_LOSS
            && self.least_rate(near) > 2.0 * self.judge.eager_rate
    }
}
