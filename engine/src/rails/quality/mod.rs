//! Judges each rail by what it delivers. Nothing here has a link or a clock.
//!
//! A rail is *admitted* while it may carry the job's data. It earns that by a [trial](trial) of
//! probes, and loses it when its [link](watch) falls far behind another's. Every verdict is relative
//! to the best other rail, so a network that is slow or congested throughout keeps all its rails.

mod compression;
mod loss;
mod standing;
mod trial;
mod watch;

pub use compression::Totals;
pub use loss::{HEAVY_LOSS, PACKET_BYTES};
pub use standing::{Setback, Standing, Symptom};
pub use trial::{Bar, Counts, Measurement, Trial};
pub use watch::{Deliveries, LinkWatch, Rivals, Witness};

use std::time::Duration;

/// A rail is slow if another is this many times as fast.
pub const SLOW_RATIO: f64 = 32.0;
/// Timers that tick every few milliseconds cannot tell higher rates apart, in bytes a second.
const TIMEABLE_RATE: f64 = 4e6;

/// Adds up the time in which this process was not looking at its links, so that a trial can tell a
/// slow path from a busy host.
#[derive(Default)]
pub struct PauseMeter {
    looked_at: Duration,
    pub total: Duration,
}

impl PauseMeter {
    /// Two fast ticks, and some jitter.
    const LONGEST_STEP: Duration = Duration::from_millis(5);

    pub fn handle_tick(&mut self, now: Duration) {
        let gap = now.saturating_sub(std::mem::replace(&mut self.looked_at, now));
        self.total += gap.saturating_sub(Self::LONGEST_STEP);
    }
}
