//! How many of a link's streams take puts on a long path.
//!
//! Messages complete in order, so each waits for the slowest stream. Streams that share a full
//! bottleneck only cause each other losses. More help where one is held back by its buffers, by
//! random loss or by a limit for each flow. The delay tells the cases apart: only a full bottleneck
//! builds a queue.

use std::time::Duration;

/// One would leave too short a queue to show that the path is full, under BBR.
const FEWEST: usize = 2;
/// About a third of what a socket can have in flight, which leaves room for bursts.
const BYTES_FOR_A_STREAM: f64 = (1 << 20) as f64;
/// A stream takes several round trips to find its rate.
const ROUND_TRIPS_A_LOOK: u32 = 4;
/// More than BBR's periodic pause, or a slow start, would give.
const LOOKS_TO_WIDEN: u8 = 4;
const LOOKS_TO_NARROW: u8 = 10;

pub struct Width {
    pub streams: usize,
    most: usize,
    least_round_trip: Duration,
    next_look: Duration,
    /// The looks in a row at which bytes were waiting, and the path had room or had a long queue.
    with_room: u8,
    with_queue: u8,
}

impl Width {
    pub fn new(most: usize, least_round_trip: Duration) -> Self {
        let (streams, next_look) = (FEWEST.min(most), Duration::ZERO);
        Self { streams, most, least_round_trip, next_look, with_room: 0, with_queue: 0 }
    }

    /// The streams in use have delivered this many bytes a second. A fast path needs many whatever
    /// its queue, or their buffers would cut each burst short.
    pub fn handle_rate(&mut self, rate: u64) {
        let needed = rate as f64 * self.least_round_trip.as_secs_f64() / BYTES_FOR_A_STREAM;
        self.streams = self.streams.max(needed as usize).min(self.most);
    }

    /// For a time when bytes are waiting to be sent, and the streams have this `round_trip`.
    pub fn handle_backlog(&mut self, now: Duration, round_trip: Duration) {
        if now < self.next_look {
            return;
        }
        let least = self.least_round_trip;
        self.next_look = now + ROUND_TRIPS_A_LOOK * least;
        self.with_room = if round_trip < least * 5 / 4 { self.with_room + 1 } else { 0 };
        self.with_queue = if round_trip > least * 3 / 2 { self.with_queue + 1 } else { 0 };
        if self.with_room == LOOKS_TO_WIDEN {
            self.with_room = 0;
            self.streams = (2 * self.streams).min(self.most);
        } else if self.with_queue == LOOKS_TO_NARROW {
            self.with_queue = 0;
            self.streams = (self.streams / 2).max(FEWEST).min(self.most);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_widens_while_the_path_has_room_and_narrows_while_it_has_a_queue() {
        let (mut width, mut now) = (Width::new(6, Duration::from_millis(20)), Duration::ZERO);
        let mut after = |ticks: usize, millis: u64| {
            for _ in 0..ticks {
                now += Duration::from_millis(100);
                width.handle_backlog(now, Duration::from_millis(millis));
            }
            width.streams
        };
        assert_eq!([after(3, 21), after(1, 35), after(3, 21), after(300, 27)], [2; 4]);
        assert_eq!([after(4, 21), after(4, 21), after(300, 21)], [4, 6, 6]);
        assert_eq!([after(9, 35), after(1, 35), after(300, 35)], [6, 3, 2]);
    }

    #[test]
    fn a_fast_path_gets_its_streams_at_once() {
        let mut width = Width::new(8, Duration::from_millis(20));
        let widths = [60, 300, 1000].map(|megabytes| {
            width.handle_rate(megabytes * 1_000_000);
            width.streams
        });
        assert_eq!(widths, [2, 5, 8]);
    }
}
