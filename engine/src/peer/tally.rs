//! Counts what one rail has done, and tells its lost links from its fenced ones.

use crate::status::RailCounters;
use std::time::Duration;

/// The epoch that follows a fence begins within this time.
const FENCE_GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
struct SuspectedLoss {
    since: Duration,
    others_remain: bool,
}

/// A link that the other end has fenced can look failed, since its `Fence` may come late or never.
/// So a loss is counted only when the next epoch does not excuse it, or does not come soon.
#[derive(Clone, Copy, Default)]
pub struct RailTally {
    pub counters: RailCounters,
    suspected: Option<SuspectedLoss>,
    /// A link has joined since the last one that is suspected or counted.
    is_replaced: bool,
    /// Its last link was fenced by the other end.
    is_excused: bool,
    /// Its last loss is counted, and no rail has had a link since.
    awaits_successor: bool,
}

impl RailTally {
    pub fn is_in_doubt(&self) -> bool {
        self.suspected.is_some()
    }

    pub fn is_excused(&self) -> bool {
        self.is_excused
    }

    pub fn handle_link_joined(&mut self) {
        (self.is_replaced, self.awaits_successor) = (true, false);
        self.counters.reconnects = self.counters.losses;
    }

    /// For every rail of the peer, after [`handle_link_joined`](Self::handle_link_joined) for the one
    /// that has the link. A spare is dialled only after the loss, and its taking over is a failover all the same.
    pub fn handle_any_link_joined(&mut self) {
        if let Some(loss) = self.suspected.as_mut().filter(|_| !self.is_replaced) {
            loss.others_remain = true;
        }
        self.counters.failovers += u64::from(std::mem::take(&mut self.awaits_successor));
    }

    pub fn suspect_loss(&mut self, now: Duration, others_remain: bool) {
        self.confirm_loss();
        self.suspected = Some(SuspectedLoss { since: now, others_remain });
        (self.is_replaced, self.is_excused) = (false, false);
    }

    /// The other end fenced the link. Returns whether it was suspected.
    pub fn excuse_loss(&mut self) -> bool {
        self.is_excused |= self.is_in_doubt();
        self.suspected.take().is_some()
    }

    pub fn confirm_loss(&mut self) {
        let Some(loss) = self.suspected.take() else { return };
        self.counters.losses += 1;
        self.counters.failovers += u64::from(loss.others_remain);
        self.counters.reconnects += u64::from(self.is_replaced);
        self.awaits_successor = !loss.others_remain && !self.is_replaced;
    }

    pub fn confirm_overdue_loss(&mut self, now: Duration) {
        if self.suspected.is_some_and(|loss| now > loss.since + FENCE_GRACE) {
            self.confirm_loss();
        }
    }
}
