//! Carries one end's counts to its peer's account in the ledger.

use super::{End, Role};
use crate::flow::{Activity, Unfinished};
use crate::ledger::Account;
use crate::rails::MAX_RAILS;
use crate::status::{Counters, RailCounters};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use weft_core::{DeviceId, lock};
use weft_metrics::{Cause, Flow, Rail, Wait};

/// Under half of the time between snapshots, so that each of them hears from every connection.
const ENTRY_INTERVAL: Duration = Duration::from_millis(150);

#[derive(Default)]
pub struct Meter {
    account: Option<Arc<Mutex<Account>>>,
    /// This end's share of the account.
    entered: Reading,
    next_entry: Duration,
}

#[derive(Clone, Copy, Default)]
struct Reading {
    counters: Counters,
    is_open: bool,
    /// It has ended with messages pending.
    has_failed: bool,
    pending: Unfinished,
    wait: Option<Wait>,
    rails: [RailReading; MAX_RAILS],
}

#[derive(Clone, Copy, Default)]
struct RailReading {
    device: DeviceId,
    counters: RailCounters,
    is_up: bool,
    is_down: bool,
}

impl Meter {
    /// Enters what has changed, if that is due. This may be the caller's thread, so a busy account
    /// is left for the next time.
    pub fn update(&mut self, end: &mut impl End, now: Duration) {
        if now < self.next_entry || !self.open_account(end) {
            return;
        }
        let reading = self.read(end);
        if let Some(Ok(mut account)) = self.account.as_ref().map(|account| account.try_lock()) {
            self.entered.advance(reading, end.life().role, &mut account);
            self.next_entry = now + ENTRY_INTERVAL;
        }
    }

    /// Makes the last entry of a finished end.
    pub fn close(&mut self, end: &mut impl End) {
        self.open_account(end);
        if let Some(account) = &self.account {
            self.entered.advance(self.read(end), end.life().role, &mut lock(account));
        }
    }

    /// Whether there is an account. The peer has no name until it answers.
    pub fn open_account(&mut self, end: &mut impl End) -> bool {
        let life = end.life();
        if life.is_established && self.account.is_none() {
            self.account = Some(life.host.ledger.account(&life.peer_name));
        }
        self.account.is_some()
    }

    fn read(&self, end: &mut impl End) -> Reading {
        let life = end.life();
        let (counters, time) = (life.counters, life.stalled_for());
        let (is_open, is_owned) = (life.failure.is_none(), !life.is_closing());
        let mut reading = Reading {
            counters,
            is_open,
            has_failed: self.entered.has_failed,
            ..Default::default()
        };
        let activity = if is_open { end.activity() } else { Activity::Idle };
        if activity != Activity::Idle {
            reading.pending = end.unfinished();
        }
        let is_broken = !is_open && is_owned && end.unfinished().requests > 0;
        reading.has_failed |= is_broken;

        for view in end.rails() {
            let before = self.entered.rails[view.rail].counters;
            // Asking every link of thousands of quiet connections would cost as many system calls.
            let is_busy = activity == Activity::Moving || view.counters.bytes != before.bytes;
            let mut counters = if is_busy { view.totals() } else { view.counters };
            counters.retransmits = counters.retransmits.max(before.retransmits);
            let is_up = view.link.is_some();
            let is_down = !is_up && is_owned && (is_open || is_broken);
            reading.rails[view.rail] =
                RailReading { device: view.device, counters, is_up, is_down };
        }

        let cause = match activity {
            Activity::Idle => None,
            _ if !reading.rails.iter().any(|rail| rail.is_up) => Some(Cause::Path),
            Activity::WaitingForPeer => Some(Cause::Peer),
            Activity::Moving => Some(Cause::Wire),
        };
        reading.wait = cause.map(|cause| Wait { time, after_messages: counters.messages, cause });
        reading
    }
}

impl Reading {
    /// Replaces this share of `account` with `new`.
    fn advance(&mut self, new: Self, role: Role, account: &mut Account) {
        self.advance_flow(&new, &mut account.flows[usize::from(role == Role::Receiver)]);
        for (old, new) in self.rails.iter().zip(&new.rails) {
            // A redial may arrive on another device. Its link moves there, and its past does not.
            account.rails[old.device].links_up -= u64::from(old.is_up);
            account.rails[old.device].links_down -= u64::from(old.is_down);
            new.add_to(&mut account.rails[new.device], &old.counters, role);
        }
        *self = new;
    }

    fn advance_flow(&self, new: &Self, flow: &mut Flow) {
        let (before, now) = (&self.counters, &new.counters);
        flow.messages += now.messages - before.messages;
        flow.bytes += now.bytes - before.bytes;
        flow.waiting_for_peer += now.waiting_for_peer - before.waiting_for_peer;
        flow.on_the_wire += now.on_the_wire - before.on_the_wire;
        flow.failures += u64::from(new.has_failed && !self.has_failed);
        let replace = |total: &mut u64, old: u64, new: u64| *total = *total - old + new;
        replace(&mut flow.connections, self.is_open.into(), new.is_open.into());
        replace(&mut flow.pending, self.pending.requests as u64, new.pending.requests as u64);
        replace(&mut flow.pending_bytes, self.pending.bytes, new.pending.bytes);
        flow.oldest = flow.oldest.into_iter().chain(new.wait).max_by_key(|wait| wait.time);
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
        rail.links_up += u64::from(self.is_up);
        rail.links_down += u64::from(self.is_down);
    }
}
