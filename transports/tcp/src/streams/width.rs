//! How many of a link's streams take puts on a long path.
//!
//! Messages complete in order, so each waits for the slowest stream. Streams that share a full
//! bottleneck only cause each other losses. More help where one is held back by its buffers, by
//! random loss or by a limit for each flow. The delay tells the cases apart: only a full bottleneck
//! builds a queue. A stream that comes into use holds messages up until it has found its rate, so
//! only a lasting need adds any.

use std::time::Duration;

/// They have room for NCCL's bursts, and fill 3 Gbit/s at 20 ms.
const FEWEST: usize = 3;
/// About half of what a socket can have in flight, which leaves room for bursts.
const BYTES_FOR_A_STREAM: f64 = 1.5e6;
/// A stream takes several round trips to find its rate.
const ROUND_TRIPS_A_LOOK: u32 = 4;
/// More than BBR's periodic pause, or a slow start, would give.
const LOOKS_TO_WIDEN: u8 = 8;
const LOOKS_TO_NARROW: u8 = 10;

pub struct Width {
    pub streams: usize,
    most: usize,
    least_round_trip: Duration,
    /// The time of the last look, and the bytes that had been acknowledged.
    last_look: Option<(Duration, u64)>,
    /// The looks in a row at which bytes were waiting, and the path had room or had a long queue.
    with_room: u8,
    with_queue: u8,
}

impl Width {
    pub fn new(most: usize, least_round_trip: Duration) -> Self {
        let streams = FEWEST.min(most);
        Self { streams, most, least_round_trip, last_look: None, with_room: 0, with_queue: 0 }
    }

    /// `acknowledged` is the total of all streams. `backlogged` is their round trip, if bytes are
    /// waiting to be sent.
    pub fn look(&mut self, now: Duration, acknowledged: u64, backlogged: Option<Duration>) {
        let least = self.least_round_trip;
        let (then, before) = *self.last_look.get_or_insert((now, acknowledged));
        if now < then + ROUND_TRIPS_A_LOOK * least {
            return;
        }
        self.last_look = Some((now, acknowledged));
        let has_room = backlogged.is_some_and(|round_trip| round_trip < least * 9 / 8);
        let has_queue = backlogged.is_some_and(|round_trip| round_trip > least * 3 / 2);
        self.with_room = if has_room { self.with_room + 1 } else { 0 };
        self.with_queue = if has_queue { self.with_queue + 1 } else { 0 };
        let wanted = if self.with_room == LOOKS_TO_WIDEN {
            self.with_room = 0;
            2 * self.streams
        } else if self.with_queue == LOOKS_TO_NARROW {
            self.with_queue = 0;
            self.streams / 2
        } else {
            self.streams
        };
        // A fast path needs many whatever its queue, or their buffers would cut each burst short.
        let in_flight =
            acknowledged.saturating_sub(before) as f64 * least.div_duration_f64(now - then);
        let needed = (in_flight / BYTES_FOR_A_STREAM).round() as usize;
        let needed = if needed > self.streams { needed.max(2 * self.streams) } else { needed };
        self.streams = wanted.max(needed).max(FEWEST).min(self.most);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(100);

    #[test]
    fn it_widens_while_the_path_has_room_and_narrows_while_it_has_a_queue() {
        let (mut width, mut now) = (Width::new(8, Duration::from_millis(20)), Duration::ZERO);
        let mut after = |ticks: usize, millis: Option<u64>| {
            for _ in 0..ticks {
                now += TICK;
                width.look(now, 0, millis.map(Duration::from_millis));
            }
            width.streams
        };
        let [room, middling, queue] = [21, 27, 35].map(Some);
        for interruption in [None, queue, middling] {
            assert_eq!([after(7, room), after(1, interruption)], [3; 2]);
        }
        assert_eq!([after(300, middling), after(8, room), after(8, room)], [3, 6, 8]);
        assert_eq!([after(9, queue), after(1, queue), after(300, queue)], [8, 4, 3]);
    }

    #[test]
    fn a_fast_path_gets_its_streams_at_once() {
        let (mut width, mut now, mut total) = (Width::new(8, TICK / 5), Duration::ZERO, 0);
        let widths = [0, 250, 300, 500].map(|megabytes_a_second| {
            (now, total) = (now + TICK, total + megabytes_a_second * 100_000);
            width.look(now, total, None);
            width.streams
        });
        assert_eq!(widths, [3, 3, 6, 8]);
    }
}
