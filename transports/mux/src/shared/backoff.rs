use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(160);

/// Spaces out the reopenings for dials that get no answer, which a path that is dead for good
/// would cause without end.
#[derive(Default)]
pub struct Backoff {
    pause: Duration,
    next: Duration,
}

impl Backoff {
    /// Whether the endpoint may be reopened now. If so, the next pause starts.
    pub fn allows(&mut self, now: Duration) -> bool {
        if now < self.next {
            return false;
        }
        let is_repeated = now < self.next + self.pause;
        self.pause = if is_repeated { (2 * self.pause).min(LONGEST_PAUSE) } else { FIRST_PAUSE };
        self.next = now + self.pause;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_stays_dead_reopens_ever_more_rarely_and_a_quiet_time_starts_over() {
        let mut backoff = Backoff::default();
        let mut allowed = |seconds: std::ops::Range<u64>| -> Vec<u64> {
            seconds.filter(|&second| backoff.allows(Duration::from_secs(second))).collect()
        };
        assert_eq!(allowed(1..500), [1, 11, 31, 71, 151, 311, 471]);
        assert_eq!(allowed(900..915), [900, 910]);
    }
}
