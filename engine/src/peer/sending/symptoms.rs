//! Tells the user when a rail falls sick or heals, and when a peer changes its transport.

use super::carriers::Tier;
use super::events::Phase;
use super::{Rail, Sending};
use crate::ids::{RailId, RailSet};
use crate::rails::quality::Symptom;
use crate::throttle::Topic;
use std::time::Duration;
use weft_core::fabric::Fabric;
use weft_core::{Error, info, warn};

/// A rail that has not linked this long after another did is not merely slower to open.
const LINK_TIME: Duration = Duration::from_secs(3);
/// A rail that has a mark and still works takes a call within this time.
const SICK_LINK_TIME: Duration = Duration::from_secs(10);
/// The same, for one that may lose half of the packets each way.
const LOSSY_LINK_TIME: Duration = Duration::from_secs(30);

impl<F: Fabric> Rail<F> {
    /// Whether it has a mark, and no longer takes calls. The mark is kept for its return, when a few
    /// trials would tell less than all those that gave it.
    fn has_died(&self, now: Duration) -> bool {
        match self.standing.symptom {
            None | Some(Symptom::Down) => false,
            Some(Symptom::Lossy) => self.dialer.has_failed_for(LOSSY_LINK_TIME, now),
            Some(Symptom::Slow | Symptom::Mtu) => self.dialer.has_failed_for(SICK_LINK_TIME, now),
        }
    }

    pub(super) fn shown_symptom(&self, now: Duration) -> Option<Symptom> {
        if self.has_died(now) { Some(Symptom::Down) } else { self.standing.symptom }
    }
}

impl<F: Fabric> Sending<F> {
    /// Names both ends of `rail`.
    pub(super) fn describe_rail(&self, rail: RailId) -> String {
        let (host, route) = (&self.common.host, &self.rails[rail.index()].dialer.route);
        let address = host.fabric.describe_from(route.device, &route.peer);
        self.common.remote.describe_path(host.device_name(route.device), &address)
    }

    fn describe_carriers(&self) -> String {
        let name = |rail: RailId| {
            self.common.host.device_name(self.rails[rail.index()].dialer.route.device)
        };
        self.carrying.map(name).collect::<Vec<_>>().join(", ")
    }

    /// One NIC's fault shows towards every peer at once, so the later ones are only logged.
    fn say(&self, topic: Topic, text: &str) {
        if self.common.host.may_warn(topic) { warn!("{text}") } else { info!("{text}") }
    }

    pub(super) fn report_symptom(&mut self, rail: RailId, symptom: Symptom) {
        if self.rail(rail).standing.symptom.replace(symptom) != Some(symptom) {
            self.warn_of_symptom(rail, symptom);
        }
    }

    fn warn_of_symptom(&self, rail: RailId, symptom: Symptom) {
        let state = &self.rails[rail.index()];
        // A rail that passes its trials can still be marked for what it does with pieces.
        let tried = state.last_trial.filter(|_| state.standing.has_failed_a_trial());
        let figures = tried.map(|tried| format!(" ({tried})")).unwrap_or_default();
        let cause = state.dialer.last_error.as_ref().map_or("no answer".into(), Error::to_string);
        let evidence = match symptom {
            Symptom::Slow => format!("it has a small fraction of the best rail's rate{figures}"),
            Symptom::Lossy => format!("it loses far more packets than the best rail{figures}"),
            Symptom::Mtu => "short packets cross it, and full-sized ones do not".into(),
            Symptom::Down if !state.dialer.proven => format!("it has never worked ({cause})"),
            Symptom::Down if state.is_reported_dead => format!("it takes no more calls ({cause})"),
            Symptom::Down if state.has_corrupted => "bytes keep changing on it".into(),
            Symptom::Down => "it keeps stopping".into(),
        };
        let advice = match symptom {
            Symptom::Slow => "check the speed of its NICs and switch ports",
            Symptom::Lossy => {
                "check its cables, and the error counters of its NICs and switch ports"
            }
            Symptom::Mtu => "give its NICs and every switch port between them the same MTU",
            Symptom::Down if state.has_corrupted => "check its NICs, cables and switches",
            Symptom::Down => "test it with `weft doctor --listen` and `--connect`",
        };
        let outcome = match self.describe_carriers() {
            names if names.is_empty() => String::new(),
            names => format!("; traffic goes on over {names}"),
        };
        let text = format!(
            "{} is marked {symptom}: {evidence}{outcome}; {advice}",
            self.describe_rail(rail)
        );
        self.say(Topic::Rail(state.dialer.route.device, Some(symptom)), &text);
    }

    /// Runs at each tick.
    pub(super) fn review_symptoms(&mut self, now: Duration) {
        if self.protocol.phase != Phase::Running || !self.has_open_flows() {
            return;
        }
        let has_had_time = now > *self.running_since.get_or_insert(now) + LINK_TIME;
        for rail in RailSet::ALL.take(self.rails.len()) {
            let state = &mut self.rails[rail.index()];
            let dialer = &state.dialer;
            let has_failed = dialer.last_error.is_some() && !dialer.awaits_peer();
            if has_had_time && has_failed && dialer.route.near && !dialer.proven {
                self.report_symptom(rail, Symptom::Down);
            } else if dialer.route.near && !state.is_reported_dead && state.has_died(now) {
                state.is_reported_dead = true;
                self.warn_of_symptom(rail, Symptom::Down);
            } else if state.standing.has_recovered(now) {
                state.standing.symptom = None;
                let topic = Topic::Rail(state.dialer.route.device, None);
                self.say(topic, &format!("{} is in use again", self.describe_rail(rail)));
            }
        }
        self.review_transport();
    }

    fn review_transport(&mut self) {
        let Some(control) = self.control else { return };
        let is_on_fallback = self.tier(control) == Tier::Fallback;
        if std::mem::replace(&mut self.is_on_fallback, is_on_fallback) == is_on_fallback {
            return;
        }
        let (remote, carriers) = (&self.common.remote, self.describe_carriers());
        let text = if is_on_fallback {
            format!(
                "no RDMA path to {remote} works, so traffic goes on over TCP on {carriers}, which is \
                 slower; it returns when RDMA does; check the ports with `weft doctor`"
            )
        } else {
            format!("RDMA to {remote} is back, and traffic has returned from TCP to {carriers}")
        };
        self.say(Topic::Transport { is_on_fallback }, &text);
    }
}
