//! Converts between the job's bytes, in which pieces are counted, and those on a link's wire.

use weft_core::fabric::WireCounts;

/// What is kept of the past at each sample with traffic. A rail's rate follows a change as fast.
const FADE: f64 = 0.6;

/// Totals of one link.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    /// The job's bytes that it was given.
    pub given: u64,
    /// The bytes on the wire that the peer's host has taken.
    pub acknowledged: u64,
    pub counts: WireCounts,
}

/// For a link that compresses nothing, every conversion is exact and changes nothing.
#[derive(Default)]
pub struct CompressionMeter {
    last: Totals,
    /// Fading sums.
    before: f64,
    after: f64,
    acknowledged: f64,
    /// The last total that each conversion was given, and what it returned.
    as_wire: (u64, u64),
    as_payload: (u64, u64),
}

impl CompressionMeter {
    pub fn sample(&mut self, new: Totals) {
        let old = std::mem::replace(&mut self.last, new);
        let growth = |of: fn(&Totals) -> u64| of(&new).saturating_sub(of(&old)) as f64;
        let before = growth(|it| it.counts.bytes_before_compression);
        // An idle rail keeps its rate, and so must keep its ratio.
        if before > 0.0 || new.given > old.given {
            self.before = self.before * FADE + before;
            self.after = self.after * FADE + growth(|it| it.counts.bytes_after_compression);
            self.acknowledged = self.acknowledged * FADE + growth(|it| it.acknowledged);
        }
    }

    /// How many of the job's bytes one on the wire has lately stood for.
    pub fn ratio(&self) -> f64 {
        // What has been compressed may not have been acknowledged yet.
        1.0 + (self.before - self.after).max(0.0) / self.acknowledged.max(self.after).max(1.0)
    }

    /// A running total of the job's bytes, as they were on the wire.
    pub fn total_on_wire(&mut self, given: u64) -> u64 {
        let factor = 1.0 / self.ratio();
        convert(&mut self.as_wire, given, factor)
    }

    /// A running total of bytes on the wire, as the job's bytes that they could carry at `ratio`.
    pub fn total_as_payload(&mut self, acknowledged: u64, ratio: f64) -> u64 {
        convert(&mut self.as_payload, acknowledged, ratio)
    }
}

fn convert((last, converted): &mut (u64, u64), total: u64, factor: f64) -> u64 {
    let change = total as i64 - std::mem::replace(last, total) as i64;
    *converted = converted.saturating_add_signed((change as f64 * factor) as i64);
    *converted
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After samples that each add these bytes: given, before and after compression, acknowledged.
    fn after(samples: &[[u64; 4]]) -> CompressionMeter {
        let (mut meter, mut totals) = (CompressionMeter::default(), Totals::default());
        for [given, before, after, acknowledged] in samples {
            totals.given += given;
            totals.counts.bytes_before_compression += before;
            totals.counts.bytes_after_compression += after;
            totals.acknowledged += acknowledged;
            meter.sample(totals);
        }
        meter
    }

    const QUARTERED: [u64; 4] = [4000, 4000, 1000, 1000];
    const PLAIN: [u64; 4] = [1000, 0, 0, 1000];

    #[test]
    fn without_compression_nothing_changes() {
        let mut meter = after(&[PLAIN; 3]);
        assert_eq!(meter.ratio(), 1.0);
        for total in [7, 1 << 40, 5] {
            assert_eq!(
                [meter.total_on_wire(total), meter.total_as_payload(total, 1.0)],
                [total; 2]
            );
        }
    }

    #[test]
    fn the_ratio_is_that_of_all_recent_traffic() {
        assert_eq!(after(&[QUARTERED]).ratio(), 4.0);
        assert_eq!(after(&[[5000, 4000, 1000, 2000]]).ratio(), 2.5);
        assert!(after(&[&[QUARTERED][..], &[PLAIN; 10]].concat()).ratio() < 1.01);
    }

    #[test]
    fn late_acknowledgements_and_idle_time_do_not_change_it() {
        assert_eq!(after(&[[4000, 4000, 1000, 0]]).ratio(), 4.0);
        assert_eq!(after(&[&[QUARTERED][..], &[[0, 0, 0, 44]; 100]].concat()).ratio(), 4.0);
    }

    #[test]
    fn only_new_bytes_are_converted_at_a_new_ratio() {
        let mut meter = after(&[QUARTERED]);
        assert_eq!(meter.total_on_wire(4000), 1000);
        assert_eq!([meter.total_as_payload(10, 1.0), meter.total_as_payload(20, 4.0)], [10, 50]);
    }
}
