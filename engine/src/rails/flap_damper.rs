//! Keeps out a rail whose links open and then carry nothing.
//!
//! A switch that drops long packets does that. Every such link stalls the traffic until it is
//! found dead, so letting each in at once would stop the job although its other rails are sound.

use std::time::Duration;

/// A link that lasts this long has shown that its rail works.
const TRIAL: Duration = Duration::from_secs(30);
const FIRST_BAN: Duration = Duration::from_secs(10);
const LONGEST_BAN: Duration = Duration::from_secs(160);

#[derive(Default)]
pub struct FlapDamper {
    /// When the current link opened, if it followed a lost one with no sign of an outage.
    since: Option<Duration>,
    ban: Duration,
    banned_until: Duration,
}

impl FlapDamper {
    /// `at_once` says that the last link was lost, and that this one opened at the first try.
    pub fn handle_link_joined(&mut self, at_once: bool, now: Duration) {
        self.since = at_once.then_some(now);
    }

    /// Returns the length of the ban, if this loss earns one. A mere reset stalls nothing.
    pub fn handle_link_lost(&mut self, stalled: bool, now: Duration) -> Option<Duration> {
        let relapsed = stalled && self.since.take().is_some_and(|since| now < since + TRIAL);
        self.ban =
            if relapsed { (2 * self.ban).clamp(FIRST_BAN, LONGEST_BAN) } else { Duration::ZERO };
        self.banned_until = now + self.ban;
        relapsed.then_some(self.ban)
    }

    pub fn is_banned(&self, now: Duration) -> bool {
        now < self.banned_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ban in seconds after each link, given as: opened at once, seconds alive, stalled.
    fn bans(links: &[(bool, u64, bool)]) -> Vec<u64> {
        let (mut damper, mut now) = (FlapDamper::default(), Duration::ZERO);
        let live = |&(at_once, seconds, stalled)| {
            damper.handle_link_joined(at_once, now);
            now += Duration::from_secs(seconds);
            let ban = damper.handle_link_lost(stalled, now).unwrap_or_default();
            assert_eq!(damper.is_banned(now), !ban.is_zero());
            now += ban;
            assert!(!damper.is_banned(now));
            ban.as_secs()
        };
        links.iter().map(live).collect()
    }

    #[test]
    fn bans_double_up_to_a_limit() {
        assert_eq!(bans(&[(true, 3, true); 6]), [10, 20, 40, 80, 160, 160]);
    }

    #[test]
    fn an_outage_a_reset_or_a_long_life_clears_the_record() {
        let relapse = (true, 3, true);
        for innocent in [(false, 3, true), (true, 3, false), (true, 31, true)] {
            assert_eq!(bans(&[relapse, relapse, innocent, relapse]), [10, 20, 0, 10]);
        }
    }
}
