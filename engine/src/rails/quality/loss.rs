//! The share of its packets that a link has lately had to send again.

/// The payload of a common packet. Links do not count theirs, and only ratios between rails matter.
pub const PACKET_BYTES: u64 = 1448;
/// At this share TCP spends most of its time in timeouts, however fast the NIC is.
pub const HEAVY_LOSS: f64 = 0.05;
/// Below this share, loss costs less than leaving the rail would.
const TOLERATED_LOSS: f64 = 0.004;
/// What is kept of the past at each sample, which makes for about five seconds.
const FADE: f64 = 0.98;
/// The same for about a minute.
const LASTING_FADE: f64 = 0.998;
/// One burst of retransmissions may be a busy host's, so it takes this many samples with some.
const LOSSY_SAMPLES: f64 = 2.5;
/// By chance alone, a link loses none where this many are expected once in 400 times.
const TELLING_LOSSES: f64 = 6.0;
/// Every link is taken to have begun with this many sound packets.
const PRIOR_PACKETS: f64 = 50.0;

/// Fading sums.
#[derive(Clone, Copy, Default)]
struct Sums {
    packets: f64,
    retransmits: f64,
}

impl Sums {
    fn add(&mut self, packets: u64, retransmits: u64, fade: f64) {
        self.packets = self.packets * fade + packets as f64;
        self.retransmits = self.retransmits * fade + retransmits as f64;
    }

    fn share(&self) -> f64 {
        self.retransmits / (self.packets + self.retransmits + PRIOR_PACKETS)
    }
}

#[derive(Default)]
pub struct LossMeter {
    /// The counts at the last sample.
    last: Option<(u64, u64)>,
    recent: Sums,
    lossy_samples: f64,
    /// Over all the links and admissions of the rail.
    lasting: Sums,
}

impl LossMeter {
    /// Both counts are totals. Each of the `new_messages` takes a packet more, however short it is.
    pub fn sample(&mut self, packets: u64, retransmits: u64, new_messages: u64) {
        let Some(last) = self.last.replace((packets, retransmits)) else { return };
        let sent = packets.saturating_sub(last.0) + new_messages;
        let lost = retransmits.saturating_sub(last.1);
        self.recent.add(sent, lost, FADE);
        self.lasting.add(sent, lost, LASTING_FADE);
        self.lossy_samples = self.lossy_samples * FADE + f64::from(lost > 0);
    }

    /// For a new link, or a rail that has passed a trial.
    pub fn afresh(&self) -> Self {
        Self { lasting: self.lasting, ..Self::default() }
    }

    pub fn share(&self) -> f64 {
        self.recent.share()
    }

    /// What another rail's share is compared with. Congestion strikes the rails by turns, so one
    /// that has lost nothing for a few seconds is no better for that.
    pub fn usual_share(&self) -> f64 {
        self.recent.share().max(self.lasting.share())
    }

    /// Whether it has sent enough to have shown a loss of this `share`.
    pub fn would_have_shown(&self, share: f64) -> bool {
        self.recent.packets * share >= TELLING_LOSSES
    }

    pub fn is_persistent(&self) -> bool {
        self.lossy_samples >= LOSSY_SAMPLES && self.share() >= TOLERATED_LOSS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A meter after samples of 1,000 packets, with these retransmits.
    fn after(retransmits: impl IntoIterator<Item = u64>) -> LossMeter {
        let (mut meter, mut total) = (LossMeter::default(), 0);
        meter.sample(0, 0, 0);
        for (sample, lost) in (1..).zip(retransmits) {
            total += lost;
            meter.sample(1000 * sample, total, 0);
        }
        meter
    }

    #[test]
    fn only_loss_that_goes_on_counts() {
        assert!(after([10; 3]).is_persistent());
        assert!(!after([0, 500, 0, 0]).is_persistent());
        assert!(!after([1; 100]).is_persistent());
        assert!(!after([10; 10].into_iter().chain([0; 100])).is_persistent());
    }

    #[test]
    fn a_rail_that_was_congested_is_long_remembered_for_it() {
        let since = |samples| after([50; 20].into_iter().chain(vec![0; samples])).afresh();
        assert_eq!(since(100).share(), 0.0);
        assert!(since(100).usual_share() > TOLERATED_LOSS);
        assert!(since(1000).usual_share() < TOLERATED_LOSS / 8.0);
    }

    #[test]
    fn a_link_that_has_sent_little_is_not_taken_for_lossless() {
        assert!(!after([]).would_have_shown(0.5));
        assert!(after([0]).would_have_shown(0.01) && !after([0]).would_have_shown(0.005));
    }
}
