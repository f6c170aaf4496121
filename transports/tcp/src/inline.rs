//! Which puts the calling thread copies to the control socket, instead of giving them to a stream.

use std::sync::Mutex;
use std::time::{Duration, Instant};
use weft_core::lock;

/// Up to this size, copying a put takes less time than waking a worker at each end.
const LIMIT: usize = 32 << 10;
/// Workers that are awake already win from this size, since they leave the caller free.
const BUSY_LIMIT: usize = 16 << 10;
/// This many puts in quick succession repay the wake-up.
const RUN: u8 = 4;

/// Puts that have followed each other more quickly than workers fall asleep.
struct Run {
    last: Instant,
    puts: u8,
}

/// All links share one, as they share the workers.
pub struct Inlining {
    limit: usize,
    /// How long workers stay awake, if the limit follows the traffic.
    spin: Option<Duration>,
    run: Mutex<Run>,
}

impl Inlining {
    /// `chosen` is the user's limit, and `spin` is `None` where there are no workers.
    pub fn new(chosen: Option<usize>, spin: Option<Duration>) -> Self {
        let (limit, spin) = chosen.map_or((LIMIT, spin), |limit| (limit, None));
        Self { limit, spin, run: Run { last: Instant::now(), puts: 0 }.into() }
    }

    #[inline]
    pub fn takes(&self, len: usize, now: impl FnOnce() -> Instant) -> bool {
        let Some(spin) = self.spin.filter(|_| len > BUSY_LIMIT) else { return len <= self.limit };
        let (mut run, now) = (lock(&self.run), now());
        let puts = if now - run.last < spin { RUN.min(run.puts + 1) } else { 0 };
        *run = Run { last: now, puts };
        len <= self.limit && puts < RUN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPIN: Duration = Duration::from_millis(200);

    /// How many of twenty puts are inlined, when they follow a pause and are `gap` apart.
    fn inlined(inlining: &Inlining, len: usize, gap: Duration) -> usize {
        let start = lock(&inlining.run).last + SPIN;
        (0..20).filter(|&index| inlining.takes(len, || start + gap * index)).count()
    }

    #[test]
    fn middling_puts_go_to_the_workers_only_while_they_keep_them_awake() {
        let inlining = &Inlining::new(None, Some(SPIN));
        assert_eq!(inlined(inlining, LIMIT, SPIN / 2), RUN.into());
        assert_eq!(inlined(inlining, LIMIT, SPIN), 20);
        assert_eq!(inlined(inlining, BUSY_LIMIT, SPIN / 2), 20);
        assert_eq!(inlined(inlining, LIMIT + 1, SPIN), 0);
    }

    #[test]
    fn the_limit_is_fixed_by_a_setting_or_by_having_no_workers() {
        assert_eq!(inlined(&Inlining::new(Some(2 * LIMIT), Some(SPIN)), LIMIT, SPIN / 2), 20);
        assert_eq!(inlined(&Inlining::new(None, None), LIMIT, SPIN / 2), 20);
    }
}
