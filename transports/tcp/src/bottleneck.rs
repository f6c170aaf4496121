//! Tells whether the network or the CPU limits a link, which decides whether compression pays, and
//! whether workers do.
//!
//! Some time after a put, about as long as compressing and decompressing it would take, the link
//! looks at its sockets. If bytes are still waiting for the network, fewer would have arrived
//! sooner. If not, the network is keeping up, or the CPU has yet to supply it. So compression also
//! turns itself off when it becomes the limit, unless the network is too slow for that to matter.

use crate::encoder::MIN_COMPRESSED_BYTES;
use std::time::{Duration, Instant};

/// What a slow core compresses and then decompresses in a microsecond.
const CODEC_BYTES_PER_MICROSECOND: u64 = 1500;
/// A look costs some system calls, and a shorter wait would mistake a round trip for a queue.
const SHORTEST_WAIT: Duration = Duration::from_micros(100);
/// While the answer is clear, puts start no more than one look in this time.
const PAUSE: Duration = Duration::from_millis(2);
/// An answer is in doubt after this long without a look.
const STALE: Duration = Duration::from_millis(100);
/// The weight of the newest look.
const WEIGHT: f32 = 1.0 / 8.0;
/// The shares of looks that found a queue, at which compression starts and stops. They are far
/// apart because compression itself empties the queue at the start and the end of each burst.
const START_SHARE: f32 = 0.5;
const STOP_SHARE: f32 = 0.15;
/// A share within this of none or all is a clear answer.
const CLEAR: f32 = 0.05;
/// The network's rate is measured over a queue that lasts this long.
const MEASURED_TIME: Duration = Duration::from_micros(500);
/// How long compression goes on with no queue, after the network has been slower than the codec.
/// Data that shrinks a lot leaves no queue, and each try without would send a whole window slowly.
const HOLD: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Look {
    at: Instant,
    wait: Duration,
    /// That of the put.
    len: u64,
}

/// Looks in quick succession that have all found a queue.
#[derive(Clone, Copy)]
struct Run {
    since: Instant,
    /// The link's count at that time.
    acknowledged: u64,
    last_look: Instant,
}

pub struct Bottleneck {
    next_look: Option<Look>,
    paused_until: Instant,
    /// Of the recent looks, those that found a queue.
    share: f32,
    run: Option<Run>,
    held_until: Instant,
    is_network: bool,
}

impl Bottleneck {
    pub fn new(now: Instant) -> Self {
        Self {
            next_look: None,
            paused_until: now,
            share: 0.0,
            run: None,
            held_until: now,
            is_network: false,
        }
    }

    /// The link has taken a put of `len` bytes.
    #[inline]
    pub fn handle_put(&mut self, len: usize, now: impl FnOnce() -> Instant) {
        if self.next_look.is_some() || len < MIN_COMPRESSED_BYTES {
            return;
        }
        let (len, now) = (len as u64, now());
        if now >= self.paused_until {
            let wait = Duration::from_micros(len / CODEC_BYTES_PER_MICROSECOND).max(SHORTEST_WAIT);
            self.next_look = Some(Look { at: now + wait, wait, len });
        }
    }

    #[inline]
    pub fn is_looking(&self) -> bool {
        self.next_look.is_some()
    }

    /// Whether most recent looks have found a queue.
    #[inline]
    pub fn has_lasting_queue(&self) -> bool {
        self.share > START_SHARE
    }

    /// Whether further puts might start compression, or show that it pays again.
    pub fn is_in_doubt(&self, now: Instant) -> bool {
        let is_stale = !self.is_looking() && now >= self.paused_until + STALE;
        is_stale || (!self.is_network && self.share > CLEAR)
    }

    /// Looks if it is time, and then says whether the network is the limit. `queued` counts the
    /// bytes that wait for it, and `acknowledged` all that it has delivered.
    pub fn look(
        &mut self,
        now: Instant,
        queued: impl FnOnce() -> u64,
        acknowledged: impl FnOnce() -> u64,
    ) -> Option<bool> {
        let look = self.next_look.take_if(|look| now >= look.at)?;
        // A few waiting bytes are no queue, and once they are compressed they are fewer.
        let has_queue = queued() >= look.len / if self.is_network { 16 } else { 4 };
        self.run.take_if(|run| !has_queue || now > run.last_look + 2 * PAUSE + look.wait);
        if has_queue {
            self.measure(now, acknowledged);
        }
        // A caller that was busy elsewhere has given the network time that it may have needed.
        if has_queue || now < look.at + look.wait.max(PAUSE) {
            self.share += WEIGHT * (f32::from(has_queue) - self.share);
        }
        self.is_network = match self.is_network {
            true => self.share > STOP_SHARE || now < self.held_until,
            false => self.share > START_SHARE,
        };
        if !(CLEAR..1.0 - CLEAR).contains(&self.share) {
            self.paused_until = now + PAUSE;
        } else if has_queue {
            // On a slow link one put lasts for many looks, and the next put may be far off.
            self.next_look = Some(Look { at: now + look.wait, ..look });
        }
        Some(self.is_network)
    }

    /// A look has found a queue.
    fn measure(&mut self, now: Instant, acknowledged: impl FnOnce() -> u64) {
        if let Some(run) = self.run.as_mut().filter(|run| now < run.since + MEASURED_TIME) {
            run.last_look = now;
            return;
        }
        let acknowledged = acknowledged();
        let is_slow = |run: Run| {
            let micros = (now - run.since).as_micros() as u64;
            acknowledged.saturating_sub(run.acknowledged) < micros * CODEC_BYTES_PER_MICROSECOND
        };
        if self.run.replace(Run { since: now, acknowledged, last_look: now }).is_some_and(is_slow) {
            self.held_until = now + HOLD;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::LazyLock;

    const LEN: usize = 256 << 10;
    const STEP: Duration = Duration::from_micros(200);

    /// Puts and polls at each of `steps` on a fast network, with `queued` bytes by step.
    fn answers(bottleneck: &mut Bottleneck, steps: u32, queued: fn(u32) -> usize) -> Vec<bool> {
        answers_at(2 * CODEC_BYTES_PER_MICROSECOND, bottleneck, steps, queued)
    }

    fn answers_at(
        rate: u64,
        bottleneck: &mut Bottleneck,
        steps: u32,
        queued: fn(u32) -> usize,
    ) -> Vec<bool> {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        let start = bottleneck.next_look.map_or(bottleneck.paused_until, |look| look.at);
        let answer = |step| {
            let now = start + STEP * step;
            let acknowledged = || (now + HOLD - *EPOCH).as_micros() as u64 * rate;
            let answer = bottleneck.look(now, || queued(step) as u64, acknowledged);
            bottleneck.handle_put(LEN, || now);
            answer
        };
        (0..steps).filter_map(answer).collect()
    }

    #[test]
    fn a_lasting_queue_starts_compression_and_its_end_stops_it() {
        let bottleneck = &mut Bottleneck::new(Instant::now());
        let started = answers(bottleneck, 200, |_| LEN);
        assert!(!started[0] && started[6..].iter().all(|&is_on| is_on));
        assert!(
            answers(bottleneck, 200, |step| LEN * (step % 2) as usize).iter().all(|&is_on| is_on)
        );
        assert_eq!(answers(bottleneck, 200, |_| 0).last(), Some(&false));
    }

    #[test]
    fn on_a_slow_network_it_outlasts_the_queue_for_a_while() {
        let (bottleneck, rate) = (&mut Bottleneck::new(Instant::now()), 25);
        let half = HOLD.div_duration_f32(2 * STEP) as u32;
        assert_eq!(answers_at(rate, bottleneck, 20, |_| LEN).last(), Some(&true));
        assert!(!answers_at(rate, bottleneck, half, |_| 0).contains(&false));
        assert_eq!(answers_at(rate, bottleneck, 2 * half, |_| 0).last(), Some(&false));
    }

    #[test]
    fn a_short_or_rare_queue_does_not() {
        let queues: [fn(u32) -> usize; 2] = [|_| LEN / 5, |step| LEN * usize::from(step % 7 < 2)];
        for queued in queues {
            assert!(!answers(&mut Bottleneck::new(Instant::now()), 2000, queued).contains(&true));
        }
    }

    #[test]
    fn a_clear_answer_is_checked_rarely_and_short_puts_never() {
        let bottleneck = &mut Bottleneck::new(Instant::now());
        bottleneck.handle_put(MIN_COMPRESSED_BYTES - 1, || unreachable!());
        assert!(!bottleneck.is_looking());
        assert!((5..=10).contains(&answers(bottleneck, 100, |_| 0).len()));
    }
}
