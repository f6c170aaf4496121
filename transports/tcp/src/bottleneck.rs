//! Tells whether the network or the CPU limits a link, which decides whether compression pays.
//!
//! Some time after a put, about as long as compressing and decompressing it would take, the link
//! looks at its sockets. If bytes are still waiting for the network, fewer would have arrived
//! sooner. If not, the network is keeping up, or the CPU has yet to supply it. So compression also
//! turns itself off when it becomes the limit.

use crate::encoder::MIN_COMPRESSED_BYTES;
use std::time::{Duration, Instant};

/// What a slow core compresses and then decompresses in a microsecond.
const CODEC_BYTES_PER_MICROSECOND: u64 = 1500;
/// A look costs some system calls, and a shorter wait would mistake a round trip for a queue.
const SHORTEST_WAIT: Duration = Duration::from_micros(100);
/// While the answer is clear, puts start no more than one look in this time.
const PAUSE: Duration = Duration::from_millis(2);
/// The weight of the newest look.
const WEIGHT: f32 = 1.0 / 8.0;
/// The shares of looks that found a queue, at which compression starts and stops. They are far
/// apart because compression itself empties the queue at the start and the end of each burst.
const START_SHARE: f32 = 0.5;
const STOP_SHARE: f32 = 0.15;
/// A share within this of none or all is a clear answer.
const CLEAR: f32 = 0.05;

#[derive(Clone, Copy)]
struct Look {
    at: Instant,
    wait: Duration,
    /// Fewer waiting bytes are no queue.
    least_queue: u64,
}

pub struct Bottleneck {
    next_look: Option<Look>,
    paused_until: Instant,
    /// Of the recent looks, those that found a queue.
    share: f32,
    is_network: bool,
}

impl Bottleneck {
    pub fn new(now: Instant) -> Self {
        Self { next_look: None, paused_until: now, share: 0.0, is_network: false }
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
            self.next_look = Some(Look { at: now + wait, wait, least_queue: len / 4 });
        }
    }

    #[inline]
    pub fn is_looking(&self) -> bool {
        self.next_look.is_some()
    }

    /// Looks if it is time, and then says whether the network is the limit. `queued` counts the
    /// bytes that wait for it.
    pub fn look(&mut self, now: Instant, queued: impl FnOnce() -> u64) -> Option<bool> {
        let look = self.next_look.take_if(|look| now >= look.at)?;
        let has_queue = queued() >= look.least_queue;
        // A caller that was busy elsewhere has given the network time that it may have needed.
        if has_queue || now < look.at + look.wait.max(PAUSE) {
            self.share += WEIGHT * (f32::from(has_queue) - self.share);
        }
        self.is_network = self.share > if self.is_network { STOP_SHARE } else { START_SHARE };
        if !(CLEAR..1.0 - CLEAR).contains(&self.share) {
            self.paused_until = now + PAUSE;
        } else if has_queue {
            // On a slow link one put lasts for many looks, and the next put may be far off.
            self.next_look = Some(Look { at: now + look.wait, ..look });
        }
        Some(self.is_network)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 256 << 10;
    const STEP: Duration = Duration::from_micros(200);

    /// Puts and polls at each of `steps`, with `queued` bytes by step. Returns the answers.
    fn answers(bottleneck: &mut Bottleneck, steps: u32, queued: fn(u32) -> usize) -> Vec<bool> {
        let start = bottleneck.next_look.map_or(bottleneck.paused_until, |look| look.at);
        let answer = |step| {
            let now = start + STEP * step;
            let answer = bottleneck.look(now, || queued(step) as u64);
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
