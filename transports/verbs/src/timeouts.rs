//! What `NCCL_IB_TIMEOUT` means for Weft's own limits on waiting.
//!
//! People raise it where the fabric pauses or flaps, so that the job outlives that. Weft keeps the
//! job alive for at least as long, but does not make a spare port wait as long.

use crate::settings::Settings;
use std::time::Duration;
use weft_core::fabric::Tuning;
use weft_core::{Report, Verdict};

const DEFAULT_EXPONENT: u8 = 20;
const MAX_EXPONENT: u8 = 31;
/// A link's patience stops growing at 8 s.
const MAX_DOUBLINGS: u8 = 3;

impl Settings {
    /// A queue pair's `timeout`. With 0 it waits without end.
    pub fn timeout_exponent(&self) -> u8 {
        self.timeout.byte().unwrap_or(DEFAULT_EXPONENT).min(MAX_EXPONENT)
    }

    /// A queue pair's `retry_cnt`.
    pub fn retry_count(&self) -> u8 {
        self.retries.byte().unwrap_or(7).min(7)
    }

    /// The exponent, with the longest wait in place of an endless one.
    fn finite_exponent(&self) -> u8 {
        match self.timeout_exponent() {
            0 => MAX_EXPONENT,
            exponent => exponent,
        }
    }

    /// How long the peer's NIC may be silent before a link is given up.
    pub fn patience(&self) -> Duration {
        let doublings = self.finite_exponent().saturating_sub(DEFAULT_EXPONENT).min(MAX_DOUBLINGS);
        self.patience.unwrap_or(Duration::from_secs(1 << doublings))
    }

    /// The longest outage that a queue pair of NCCL's own outlives, in whole seconds.
    pub fn retry_time(&self) -> Duration {
        let nanoseconds = (4096_u64 << self.finite_exponent()) * u64::from(self.retry_count() + 1);
        Duration::from_secs(nanoseconds.div_ceil(1_000_000_000))
    }
}

/// Says what a raised `NCCL_IB_TIMEOUT` has done.
pub fn report(settings: &Settings, tuning: Tuning, report: &mut Report) {
    if settings.finite_exponent() > DEFAULT_EXPONENT {
        let reason = format!(
            "it is raised, so a link may be silent for {:?} (WEFT_VERBS_PATIENCE), and the default \
             of WEFT_TIMEOUT is at least {:?}",
            settings.patience(),
            tuning.min_timeout
        );
        report.add(Verdict::Note, "NCCL_IB_TIMEOUT", reason);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use weft_core::Env;

    #[test]
    fn both_limits_grow_with_nccl_s_timeout() {
        let seconds = |env: &Env| {
            let settings = Settings::read(env).unwrap();
            [settings.patience().as_secs(), settings.retry_time().as_secs()]
        };
        let timeout = |exponent: u8| Env::default().with("NCCL_IB_TIMEOUT", exponent);
        assert_eq!(seconds(&Env::default()), [1, 35]);
        assert_eq!(seconds(&timeout(14)), [1, 1]);
        assert_eq!(seconds(&timeout(22)), [4, 138]);
        assert_eq!(seconds(&timeout(22).with("NCCL_IB_RETRY_CNT", 3)), [4, 69]);
        assert_eq!(seconds(&timeout(22).with("WEFT_VERBS_PATIENCE", 2)), [2, 138]);
        for endless in [0, 31, 200] {
            assert_eq!(seconds(&timeout(endless)), [8, 70_369]);
        }
    }
}
