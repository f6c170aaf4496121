//! Whether a rail may carry the job's data, and its record over all of its links.

use std::fmt;
use std::time::Duration;

/// A rail that is demoted within this time of its admission has relapsed.
const PROBATION: Duration = Duration::from_secs(30);
/// How long a rail must stay sound before it is admitted, by its setbacks in a row. Each admission
/// of a rail that flaps ends in a stall, so they must become rare.
const HOLD_DOWN_SECONDS: [u64; 5] = [0, 0, 2, 8, 30];
/// This many failed trials or setbacks in a row are no accident, and are reported.
const CONCLUSIVE: u32 = 3;
const TRIAL_PAUSE: Duration = Duration::from_secs(1);
/// A sound rail that is tried while it carries has its pauses doubled up to this.
const LONGEST_RECHECK_PAUSE: Duration = Duration::from_secs(8);
/// A symptom is withdrawn when the rail has been admitted for this long.
const RECOVERY: Duration = Duration::from_secs(2);

/// What is wrong with a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Symptom {
    /// It has a small fraction of another rail's rate.
    Slow,
    /// It loses far more packets than another rail.
    Lossy,
    /// Short packets cross it, and full-sized ones do not.
    Mtu,
    /// It has never worked, or keeps stopping.
    Down,
}

impl fmt::Display for Symptom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Slow => "slow",
            Self::Lossy => "lossy",
            Self::Mtu => "mtu",
            Self::Down => "down",
        })
    }
}

/// Why a rail stops carrying.
#[derive(Clone, Copy, PartialEq)]
pub enum Setback {
    /// It may well be the host's doing, or has cost the job nothing.
    Excused,
    Counted(Symptom),
}

#[derive(Default)]
pub struct Standing {
    /// What has been reported of it.
    pub symptom: Option<Symptom>,
    admitted_at: Option<Duration>,
    /// The last trial of its link succeeded, and nothing has gone wrong since.
    has_passed: bool,
    sound_since: Duration,
    /// In a row, each within the probation.
    setbacks: u32,
    last_setback: Option<Symptom>,
    /// When the job's pieces last showed it to be slow.
    slow_at: Option<Duration>,
    /// Since its last admission.
    failed_trials: u32,
    /// What the last of them showed.
    last_failure: Option<Symptom>,
    /// How many in a row have shown that.
    alike_failures: u32,
    next_trial: Duration,
    recheck_pause: Duration,
}

impl Standing {
    pub fn is_admitted(&self) -> bool {
        self.admitted_at.is_some()
    }

    /// Whether work is better off here than on a rail that is stuck.
    pub fn is_sound(&self) -> bool {
        self.is_admitted() || self.has_passed
    }

    /// Whether it was demoted for losses that may be congestion, and has not been tried since. Its
    /// trial waits for its pieces, whose landings are reported on a rail that may itself be stuck.
    pub fn is_only_suspected_of_loss(&self) -> bool {
        !self.is_sound() && self.last_setback == Some(Symptom::Lossy) && self.failed_trials == 0
    }

    pub fn has_clean_record(&self) -> bool {
        self.setbacks == 0 && self.failed_trials == 0
    }

    pub fn has_failed_a_trial(&self) -> bool {
        self.failed_trials > 0
    }

    pub fn was_lately_slow(&self, now: Duration) -> bool {
        self.slow_at.is_some_and(|at| now < at + PROBATION)
    }

    /// Whether the loss of its link would be no news.
    pub fn is_known_to_be_sick(&self) -> bool {
        self.symptom.is_some() || self.last_failure == Some(Symptom::Mtu)
    }

    /// Trials grow with the record, so that they outlast a shaper's burst and meet rare losses.
    pub fn trial_scale(&self) -> u64 {
        let is_suspect =
            self.last_failure == Some(Symptom::Lossy) || self.symptom == Some(Symptom::Slow);
        1 << (2 * (self.setbacks.saturating_sub(1) + u32::from(is_suspect)).min(2))
    }

    /// Whether a rail that is not admitted has yet to be judged. Others are tried only while the peer
    /// has traffic.
    pub fn awaits_verdict(&self) -> bool {
        !self.is_sound() && (self.failed_trials < CONCLUSIVE || self.symptom.is_none())
    }

    pub fn is_trial_due(&self, now: Duration) -> bool {
        now >= self.next_trial
    }

    pub fn admit(&mut self, now: Duration) {
        self.admitted_at.get_or_insert(now);
        (self.failed_trials, self.last_failure) = (0, None);
    }

    pub fn handle_link_joined(&mut self, now: Duration) {
        (self.has_passed, self.sound_since) = (false, now);
    }

    /// Returns the symptom, if the record is now bad enough to report.
    pub fn demote(&mut self, setback: Setback, now: Duration) -> Option<Symptom> {
        (self.has_passed, self.sound_since) = (false, now);
        let admitted_at = self.admitted_at.take()?;
        (self.next_trial, self.recheck_pause) = (now, Duration::ZERO);
        let was_fast_since =
            self.last_setback == Some(Symptom::Slow) && setback == Setback::Excused;
        if was_fast_since || now > admitted_at + PROBATION {
            self.setbacks = 0;
        }
        self.last_setback = None;
        let Setback::Counted(symptom) = setback else { return None };
        (self.setbacks, self.last_setback) = (self.setbacks + 1, Some(symptom));
        if symptom == Symptom::Slow {
            self.slow_at = Some(now);
        }
        // A bad cable loses the probes of trials too. Loss under load alone is congestion.
        (self.setbacks >= CONCLUSIVE && symptom != Symptom::Lossy).then_some(symptom)
    }

    /// The job has had to wait for pieces that were stuck on it, whatever it was demoted for.
    pub fn handle_stopped(&mut self) {
        self.last_setback = Some(Symptom::Down);
    }

    /// Admits the rail, unless it is held down. With `is_needed`, no record holds it down.
    pub fn handle_trial_passed(&mut self, is_needed: bool, now: Duration) {
        self.has_passed = true;
        if self.is_admitted() {
            self.recheck_pause = (2 * self.recheck_pause).clamp(TRIAL_PAUSE, LONGEST_RECHECK_PAUSE);
            self.next_trial = now + self.recheck_pause;
            return;
        }
        self.next_trial = now + TRIAL_PAUSE;
        // Random loss lets some trials pass, and a path that has just come back often goes again.
        let is_lossy = self.failed_trials > 1 && self.last_failure == Some(Symptom::Lossy);
        let has_stopped = self.last_setback == Some(Symptom::Down);
        let record = self.setbacks.max(if is_lossy || has_stopped { 2 } else { 0 }) as usize;
        let hold_down = HOLD_DOWN_SECONDS[record.min(HOLD_DOWN_SECONDS.len() - 1)];
        if is_needed || now >= self.sound_since + Duration::from_secs(hold_down) {
            self.admit(now);
        }
    }

    /// Returns the symptom, if it has now shown often enough to report. The rail is demoted already.
    pub fn handle_trial_failed(&mut self, symptom: Symptom, now: Duration) -> Option<Symptom> {
        (self.has_passed, self.sound_since) = (false, now);
        self.failed_trials = self.failed_trials.saturating_add(1);
        let is_alike = self.last_failure.replace(symptom) == Some(symptom);
        self.alike_failures = if is_alike { self.alike_failures.saturating_add(1) } else { 1 };
        // Heavy loss can let nothing through, as a short MTU does. And on a rail that is only slow,
        // a link's last trial and the next link's first both lose packets.
        let is_doubtful = symptom == Symptom::Mtu || self.symptom == Some(Symptom::Slow);
        let is_repeated = self.alike_failures >= if is_doubtful { CONCLUSIVE } else { 2 };
        let is_conclusive = self.failed_trials >= CONCLUSIVE;
        self.next_trial = if is_conclusive { now + TRIAL_PAUSE } else { now };
        // Heavy loss now and then looks like each of the others, so it keeps its name.
        let may_rename = self.symptom != Some(Symptom::Lossy);
        (is_conclusive && is_repeated && may_rename).then_some(symptom)
    }

    /// A trial has failed in a way that says nothing against the rail. It is demoted already.
    pub fn handle_trial_spoiled(&mut self, now: Duration) {
        self.next_trial = now + TRIAL_PAUSE;
    }

    /// Whether a symptom is about to be withdrawn.
    pub fn is_recovering(&self) -> bool {
        self.is_admitted() && self.symptom.is_some()
    }

    pub fn has_recovered(&self, now: Duration) -> bool {
        self.symptom.is_some() && self.admitted_at.is_some_and(|at| now > at + RECOVERY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STALL: Setback = Setback::Counted(Symptom::Down);
    const SLOW: Setback = Setback::Counted(Symptom::Slow);

    /// The seconds for which a rail is held down after each setback, which comes after that many
    /// seconds of carrying.
    fn hold_downs(setbacks: &[(u64, Setback)]) -> Vec<u64> {
        let (mut standing, mut now) = (Standing::default(), Duration::ZERO);
        standing.admit(now);
        let suffer = |&(seconds, setback)| {
            now += Duration::from_secs(seconds);
            standing.demote(setback, now);
            let start = now;
            standing.handle_trial_passed(false, now);
            while !standing.is_admitted() {
                now += Duration::from_secs(1);
                standing.handle_trial_passed(false, now);
            }
            (now - start).as_secs()
        };
        setbacks.iter().map(suffer).collect()
    }

    #[test]
    fn a_rail_that_flaps_is_held_down_ever_longer() {
        assert_eq!(hold_downs(&[(1, STALL); 5]), [2, 2, 8, 30, 30]);
    }

    #[test]
    fn resets_and_rare_setbacks_hold_no_rail_down() {
        assert_eq!(hold_downs(&[(1, Setback::Excused); 4]), [0; 4]);
        assert_eq!(hold_downs(&[(1, SLOW), (1, SLOW), (31, SLOW)]), [0, 2, 0]);
    }

    #[test]
    fn only_slow_pieces_are_remembered_as_slowness_and_not_for_ever() {
        let was_slow = |setback, seconds| {
            let mut standing = Standing::default();
            standing.admit(Duration::ZERO);
            standing.demote(setback, Duration::ZERO);
            standing.was_lately_slow(Duration::from_secs(seconds))
        };
        assert!(was_slow(SLOW, 29));
        assert!(!was_slow(SLOW, 31) && !was_slow(STALL, 1) && !was_slow(Setback::Excused, 1));
    }

    /// A shaper's burst, saved up between two trials, would carry half of a short one.
    #[test]
    fn a_rail_that_is_marked_slow_gets_longer_trials() {
        let scale = |symptom| Standing { symptom, ..Standing::default() }.trial_scale();
        assert_eq!([None, Some(Symptom::Slow)].map(scale), [1, 4]);
    }

    #[test]
    fn a_rail_that_is_needed_is_not_held_down() {
        let mut standing = Standing::default();
        for _ in 0..5 {
            standing.handle_trial_passed(true, Duration::ZERO);
            assert!(standing.is_admitted());
            standing.demote(STALL, Duration::ZERO);
        }
    }

    #[test]
    fn a_rail_that_loses_packets_only_under_load_is_not_marked() {
        let third_report = |setback| {
            let mut standing = Standing::default();
            [(); 3].map(|()| {
                standing.admit(Duration::ZERO);
                standing.demote(setback, Duration::ZERO)
            })[2]
        };
        let reports = [SLOW, Setback::Counted(Symptom::Lossy)].map(third_report);
        assert_eq!(reports, [Some(Symptom::Slow), None]);
    }

    #[test]
    fn a_demotion_for_loss_is_a_suspicion_until_a_trial_confirms_it() {
        let mut standing = Standing::default();
        for (symptom, is_suspected) in [(Symptom::Slow, false), (Symptom::Lossy, true)] {
            standing.admit(Duration::ZERO);
            standing.demote(Setback::Counted(symptom), Duration::ZERO);
            assert_eq!(standing.is_only_suspected_of_loss(), is_suspected);
        }
        standing.handle_trial_failed(Symptom::Lossy, Duration::ZERO);
        assert!(!standing.is_only_suspected_of_loss());
    }

    #[test]
    fn a_symptom_is_reported_only_when_it_repeats() {
        let mut standing = Standing::default();
        let mut fail = |symptom| standing.handle_trial_failed(symptom, Duration::ZERO);
        assert_eq!([Symptom::Slow; 2].map(&mut fail), [None, None]);
        assert_eq!([Symptom::Mtu; 3].map(&mut fail), [None, None, Some(Symptom::Mtu)]);
        assert_eq!([Symptom::Lossy; 2].map(&mut fail), [None, Some(Symptom::Lossy)]);
    }

    #[test]
    fn a_slow_rail_gets_another_mark_only_after_three_trials_that_agree() {
        let mut standing = Standing { symptom: Some(Symptom::Slow), ..Standing::default() };
        let mut fail = |symptom| standing.handle_trial_failed(symptom, Duration::ZERO);
        assert_eq!([Symptom::Slow; 3].map(&mut fail), [None, None, Some(Symptom::Slow)]);
        assert_eq!([Symptom::Lossy; 3].map(&mut fail), [None, None, Some(Symptom::Lossy)]);
    }
}
