//! Carries one peer's counts to the engine's [statistics](crate::stats).

use super::direction::Peer;
use super::flow_table::Summary;
use super::remote::Role;
use crate::flow::Activity;
use crate::ids::PerRail;
use crate::rails::quality::Symptom;
use crate::stats::PeerStats;
use crate::status::RailCounters;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use weft_core::{DeviceId, lock};
use weft_metrics::{Cause, Flow, Rail, Wait};

/// Under half of the time between snapshots, so that each of them hears from every busy peer.
const INTERVAL: Duration = Duration::from_millis(150);

#[derive(Default)]
pub struct StatsCollector {
    totals: Option<Arc<Mutex<PeerStats>>>,
    /// This peer's share of the totals.
    collected: Reading,
    next_due: Duration,
}

#[derive(Clone, Copy, Default)]
struct Reading {
    flows: Summary,
    rails: PerRail<RailReading>,
}

#[derive(Clone, Copy, Default)]
struct RailReading {
    device: DeviceId,
    counters: RailCounters,
    is_up: bool,
    symptom: Option<Symptom>,
}

impl StatsCollector {
    /// Adds what has changed, if that is due. This may be a caller's thread, so totals that are
    /// locked are left for the next time.
    pub fn collect_if_due(&mut self, peer: &mut impl Peer, now: Duration) {
        if now < self.next_due || !self.find_totals(peer) {
            return;
        }
        let reading = self.read(peer);
        if let Some(Ok(mut totals)) = self.totals.as_ref().map(|totals| totals.try_lock()) {
            self.collected.advance(reading, peer.common().remote.role, &mut totals);
            self.next_due = now + INTERVAL;
        }
    }

    /// For a peer that will not be visited for a while.
    pub fn collect(&mut self, peer: &mut impl Peer) {
        self.find_totals(peer);
        if let Some(totals) = &self.totals {
            self.collected.advance(self.read(peer), peer.common().remote.role, &mut lock(totals));
        }
    }

    /// Whether there are totals. They go by the remote process's name, which comes with its answer.
    pub fn find_totals(&mut self, peer: &mut impl Peer) -> bool {
        let common = peer.common();
        if self.totals.is_none() {
            self.totals = common.remote.name.as_ref().map(|name| common.host.stats.of_peer(name));
        }
        self.totals.is_some()
    }

    fn read(&self, peer: &mut impl Peer) -> Reading {
        let flows = *peer.flows().summary();
        let wants_links = flows.live > flows.closing || flows.broken > 0;
        let mut rails = PerRail::<RailReading>::default();
        for view in peer.rails() {
            let before = self.collected.rails[view.rail].counters;
            // Asking every link of thousands of quiet peers would cost as many system calls.
            let is_busy = flows.is_moving || view.counters.bytes != before.bytes;
            let mut counters = if is_busy { view.totals() } else { view.cheap_totals() };
            keep_from_falling(&mut counters, &before);
            let is_up = view.link.is_some();
            let symptom = view.symptom.or((!is_up && view.is_missed).then_some(Symptom::Down));
            let symptom = symptom.filter(|_| wants_links);
            rails[view.rail] = RailReading { device: view.device, counters, is_up, symptom };
        }
        Reading { flows, rails }
    }
}

/// What links count for themselves may be missing from a reading, and is not ours to trust.
fn keep_from_falling(counters: &mut RailCounters, before: &RailCounters) {
    for (count, least) in [
        (&mut counters.retransmits, before.retransmits),
        (&mut counters.wire.bytes_before_compression, before.wire.bytes_before_compression),
        (&mut counters.wire.bytes_after_compression, before.wire.bytes_after_compression),
        (&mut counters.wire.corrupt_frames, before.wire.corrupt_frames),
    ] {
        *count = least.max(*count);
    }
}

impl Reading {
    /// Replaces this share of `totals` with `new`.
    fn advance(&mut self, new: Self, role: Role, totals: &mut PeerStats) {
        self.advance_flows(&new, &mut totals.flows[usize::from(role == Role::Receiver)]);
        for (old, new) in self.rails.0.iter().zip(&new.rails.0) {
            // A redial may arrive on another device. Its link moves there, and its past does not.
            old.gauge(&mut totals.rails[old.device]).into_iter().for_each(|links| *links -= 1);
            new.add_to(&mut totals.rails[new.device], &old.counters, role);
        }
        *self = new;
    }

    fn advance_flows(&self, reading: &Self, flow: &mut Flow) {
        let (old, new) = (&self.flows, &reading.flows);
        flow.messages += new.counters.messages - old.counters.messages;
        flow.bytes += new.counters.bytes - old.counters.bytes;
        flow.waiting_for_peer += new.counters.waiting_for_peer - old.counters.waiting_for_peer;
        flow.on_the_wire += new.counters.on_the_wire - old.counters.on_the_wire;
        flow.failures += new.failures - old.failures;
        let replace = |total: &mut u64, old: u64, new: u64| *total = *total - old + new;
        replace(&mut flow.connections, old.live as u64, new.live as u64);
        replace(&mut flow.pending, old.pending.requests as u64, new.pending.requests as u64);
        replace(&mut flow.pending_bytes, old.pending.bytes, new.pending.bytes);
        flow.oldest = flow.oldest.into_iter().chain(reading.wait()).max_by_key(|wait| wait.time);
    }

    fn wait(&self) -> Option<Wait> {
        let longest = self.flows.longest_wait?;
        let cause = match longest.activity {
            _ if !self.rails.0.iter().any(|rail| rail.is_up) => Cause::Path,
            Activity::Moving => Cause::Wire,
            Activity::WaitingForPeer | Activity::Idle => Cause::Peer,
        };
        Some(Wait { time: longest.time, after_messages: longest.after_messages, cause })
    }
}

impl RailReading {
    fn add_to(&self, rail: &mut Rail, before: &RailCounters, role: Role) {
        let bytes = match role {
            Role::Sender => &mut rail.sent_bytes,
            Role::Receiver => &mut rail.received_bytes,
        };
        *bytes += self.counters.bytes - before.bytes;
        rail.retransmits += self.counters.retransmits - before.retransmits;
        rail.reconnects += self.counters.reconnects - before.reconnects;
        rail.losses += self.counters.losses - before.losses;
        rail.failovers += self.counters.failovers - before.failovers;
        let (new, old) = (&self.counters.wire, &before.wire);
        rail.bytes_before_compression +=
            new.bytes_before_compression - old.bytes_before_compression;
        rail.bytes_after_compression += new.bytes_after_compression - old.bytes_after_compression;
        rail.corrupt_frames += new.corrupt_frames - old.corrupt_frames;
        self.gauge(rail).into_iter().for_each(|links| *links += 1);
    }

    /// The count of links that this one belongs to.
    fn gauge<'a>(&self, rail: &'a mut Rail) -> Option<&'a mut u64> {
        match self.symptom {
            None => self.is_up.then_some(&mut rail.links_up),
            Some(Symptom::Slow) => Some(&mut rail.links_slow),
            Some(Symptom::Lossy) => Some(&mut rail.links_lossy),
            Some(Symptom::Mtu) => Some(&mut rail.links_mtu),
            Some(Symptom::Down) => Some(&mut rail.links_down),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wire_counts_are_added_once_and_never_fall() {
        let (mut rail, mut before) = (Rail::default(), RailCounters::default());
        for (reported, expected) in [(10, 10), (10, 10), (0, 10), (12, 12)] {
            let mut counters = RailCounters::default();
            counters.wire.bytes_before_compression = 3 * reported;
            counters.wire.bytes_after_compression = 2 * reported;
            counters.wire.corrupt_frames = reported;
            keep_from_falling(&mut counters, &before);
            let reading = RailReading { counters, ..RailReading::default() };
            reading.add_to(&mut rail, &before, Role::Sender);
            before = counters;
            assert_eq!(
                [rail.bytes_before_compression, rail.bytes_after_compression, rail.corrupt_frames],
                [3 * expected, 2 * expected, expected]
            );
        }
    }
}
