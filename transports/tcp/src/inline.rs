//! Which puts the calling thread copies to the control socket, instead of giving them to a stream.

use std::time::{Duration, Instant};

/// Up to this size, copying a put takes less time than waking a worker at each end.
const LIMIT: usize = 32 << 10;
/// Workers that are awake already win from this size, since they leave the caller free.
const BUSY_LIMIT: usize = 16 << 10;
/// This many puts in quick succession repay the wake-up.
const RUN: u8 = 8;

pub struct Inlining {
    limit: usize,
    /// How long workers stay awake, if the limit follows the traffic.
    spin: Option<Duration>,
    last: Instant,
    run: u8,
}

impl Inlining {
    /// `chosen` is the user's limit, and `spin` is `None` for a link with no workers.
    pub fn new(chosen: Option<usize>, spin: Option<Duration>) -> Self {
        let (limit, spin) = chosen.map_or((LIMIT, spin), |limit| (limit, None));
        Self { limit, spin, last: Instant::now(), run: 0 }
    }

    #[inline]
    pub fn takes(&mut self, len: usize, now: impl FnOnce() -> Instant) -> bool {
        let Some(spin) = self.spin.filter(|_| len > BUSY_LIMIT) else { return len <= self.limit };
        let now = now();
        self.run = if now - self.last < spin { RUN.min(self.run + 1) } else { 0 };
        self.last = now;
        len <= self.limit && self.run < RUN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPIN: Duration = Duration::from_millis(200);

    /// How many of twenty puts are inlined, when they follow a pause and are `gap` apart.
    fn inlined(inlining: &mut Inlining, len: usize, gap: Duration) -> usize {
        let start = inlining.last + SPIN;
        (0..20).filter(|&index| inlining.takes(len, || start + gap * index)).count()
    }

    #[test]
    fn middling_puts_go_to_the_workers_only_while_they_keep_them_awake() {
        let inlining = &mut Inlining::new(None, Some(SPIN));
        assert_eq!(inlined(inlining, LIMIT, SPIN / 2), RUN.into());
        assert_eq!(inlined(inlining, LIMIT, SPIN), 20);
        assert_eq!(inlined(inlining, BUSY_LIMIT, SPIN / 2), 20);
        assert_eq!(inlined(inlining, LIMIT + 1, SPIN), 0);
    }

    #[test]
    fn the_limit_is_fixed_by_a_setting_or_by_having_no_workers() {
        assert_eq!(inlined(&mut Inlining::new(Some(2 * LIMIT), Some(SPIN)), LIMIT, SPIN / 2), 20);
        assert_eq!(inlined(&mut Inlining::new(None, None), LIMIT, SPIN / 2), 20);
    }
}
