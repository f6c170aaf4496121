//! The engine's time, which a test may control.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A peer that has anything under way is visited this often.
pub const TICK: Duration = Duration::from_millis(100);
/// A peer that is opening, recovering or closing is visited this often.
pub const FAST_TICK: Duration = Duration::from_millis(2);
/// How long such visits go on after the last change.
pub const FAST_POLL: Duration = Duration::from_secs(1);
/// A wait that outlasts this is no ordinary failover, and gets a warning.
pub const LONG_WAIT: Duration = Duration::from_secs(6);

pub enum Clock {
    /// Counts from this moment.
    Real(Instant),
    /// In microseconds.
    Simulated(Arc<AtomicU64>),
}

impl Clock {
    pub fn now(&self) -> Duration {
        match self {
            Self::Real(start) => start.elapsed(),
            Self::Simulated(micros) => Duration::from_micros(micros.load(Relaxed)),
        }
    }

    /// Lets `time` pass.
    pub fn sleep(&self, time: Duration) {
        match self {
            Self::Real(_) => std::thread::sleep(time),
            Self::Simulated(micros) => _ = micros.fetch_add(time.as_micros() as u64, Relaxed),
        }
    }
}
