//! More patience for connections that are too slow to finish one put within the usual.
//!
//! No library tells of a put that is partly done, so such a connection looks dropped. Replacing it
//! starts the put again, and the job would never advance. It shows itself by failing again at once.

use std::time::Duration;

/// The patience doubles at most this often, so that all the tries fit in `WEFT_TIMEOUT`.
const MAX_DOUBLINGS: u32 = 3;
/// Reopening the endpoint and dialling its links takes less.
const RECOVERY: Duration = Duration::from_secs(3);
/// It ends when no link has been silent for this long.
const LIFETIME: Duration = Duration::from_secs(60);

pub struct Grace {
    patience: Duration,
    doublings: u32,
    replaced_at: Option<Duration>,
    needed_at: Duration,
}

impl Grace {
    pub fn new(patience: Duration) -> Self {
        Self { patience, doublings: 0, replaced_at: None, needed_at: Duration::ZERO }
    }

    /// What is added to the patience.
    pub fn at(&self, now: Duration) -> Duration {
        let doublings = if now > self.needed_at + LIFETIME { 0 } else { self.doublings };
        self.patience * ((1 << doublings) - 1)
    }

    pub fn on_silence(&mut self, now: Duration) {
        if now > self.needed_at + LIFETIME {
            self.doublings = 0;
        }
        self.needed_at = now;
    }

    /// A connection is being replaced. `has_carried` says that a put had crossed it.
    pub fn on_replaced(&mut self, now: Duration, has_carried: bool) {
        self.on_silence(now);
        let one_try = self.patience + self.at(now) + RECOVERY;
        let is_repeated = self.replaced_at.replace(now).is_some_and(|then| now < then + one_try);
        if is_repeated && !has_carried {
            self.doublings = (self.doublings + 1).min(MAX_DOUBLINGS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The grace after each replacement, with all times in seconds and a patience of 2.
    fn after(replacements: &[(u64, bool)]) -> Vec<u64> {
        let mut grace = Grace::new(Duration::from_secs(2));
        let replace = |&(second, has_carried)| {
            grace.on_replaced(Duration::from_secs(second), has_carried);
            grace.at(Duration::from_secs(second)).as_secs()
        };
        replacements.iter().map(replace).collect()
    }

    #[test]
    fn it_grows_while_new_flows_carry_nothing_and_ends_after_a_quiet_minute() {
        let seconds = [3, 6, 11, 20, 37, 100];
        assert_eq!(after(&seconds.map(|second| (second, false))), [0, 2, 6, 14, 14, 0]);
    }

    #[test]
    fn flows_that_were_really_dropped_earn_none() {
        assert_eq!(after(&[(3, true), (6, true), (9, true), (20, false), (30, false)]), [0; 5]);
    }
}
