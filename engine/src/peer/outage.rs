//! Decides what it means that a peer has no link: that it is late, gone, or cut off.

use crate::rails::dialer::Dialer;
use std::time::Duration;
use weft_core::fabric::Fabric;

/// After one rail is refused, the others get this long to show that the peer exists.
const REFUSAL_GRACE: Duration = Duration::from_millis(750);
/// A longer gap between two looks is a pause of this process, and says nothing of the peer.
const LONGEST_STEP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Undecided,
    /// Its host has taken a call, and its process has not answered for the whole timeout. This is
    /// said once, and is no failure.
    Late,
    /// Its host says that nobody listens.
    Gone,
    /// On every route, the settings of the two ends rule a link out.
    Mismatched,
    /// Nothing has answered for the whole timeout.
    Unreachable,
}

/// A time without a link, and without a word from the peer's process.
pub struct Outage {
    pub since: Duration,
    assessed_at: Duration,
    /// The time is split between these two, by whether the peer's host had taken a call.
    unreachable: Duration,
    late: Duration,
}

impl Outage {
    pub fn new(now: Duration) -> Self {
        Self { since: now, assessed_at: now, unreachable: Duration::ZERO, late: Duration::ZERO }
    }

    pub fn assess<'a, F: Fabric>(
        &mut self,
        mut dialers: impl Iterator<Item = &'a Dialer<F>> + Clone,
        now: Duration,
        timeout: Duration,
    ) -> Verdict {
        let step = now.saturating_sub(std::mem::replace(&mut self.assessed_at, now));
        let step = step.min(LONGEST_STEP);
        if dialers.clone().any(Dialer::awaits_peer) {
            // A call that was taken may lead to a late peer, or to a relay or a stranger that will
            // hang up. So it stops the clock, and only a welcome sets it back.
            let was_late = self.late > timeout;
            self.late += step;
            return if self.late > timeout && !was_late {
                Verdict::Late
            } else {
                Verdict::Undecided
            };
        }
        self.unreachable += step;
        let has_dialers = dialers.clone().next().is_some();
        let all_refused = has_dialers && dialers.clone().all(Dialer::was_refused);
        let all_mismatch = has_dialers && dialers.clone().all(Dialer::has_mismatch);
        let one_is_believed = dialers.any(Dialer::has_credible_refusal);
        if all_refused || (one_is_believed && self.unreachable > REFUSAL_GRACE) {
            Verdict::Gone
        } else if self.unreachable > timeout {
            Verdict::Unreachable
        } else if all_mismatch {
            Verdict::Mismatched
        } else {
            Verdict::Undecided
        }
    }
}
