//! Eager messages in several parts, for long paths.
//!
//! Where a round trip takes far longer than a copy, longer messages are sent eagerly too, and so
//! need not wait for their credits. Each part is an eager record, which fits any link and is
//! replayed like any other. Only the last is paired with a buffer, so to the rules of pairing it is
//! the whole message.

use super::end::violation;
use super::window::window;
use crate::wire::record::Eager;
use std::ops::Range;
use std::time::Duration;
use weft_core::Result;

/// The `from` of every part but the last.
pub const UNFINISHED: u64 = u64::MAX;
/// Is added to the `from` of the last. No buffer has such a number, so a part matches none by itself.
pub const LAST: u64 = 1 << 63;

/// Each such share of the round trip pays for one part.
const TIME_FOR_A_PART: Duration = Duration::from_micros(125);
/// With TCP's usual limit that is 1 MiB, which is NCCL's longest message.
const MOST_PARTS: usize = 64;
/// All eager messages of a peer share one socket, which has about 3 MB in flight. Past these bytes
/// at once, and these in each round trip, a put on several streams arrives sooner.
const BURST_BYTES: usize = 2 << 20;
const BYTES_A_ROUND_TRIP: usize = 3 << 20;
/// After a run of puts that has lasted this many round trips, the next begins with puts too. An
/// eager start would save it little, and can overflow the queue of a slow path.
const LONG_RUN: u32 = 16;

/// What a flow may send eagerly over a long path.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub longest: usize,
    /// It takes the place of the usual window, and also has room for three of the longest messages.
    pub window: usize,
}

impl Allowance {
    pub fn new(eager_limit: usize, round_trip: Duration) -> Self {
        let parts = (round_trip.as_micros() / TIME_FOR_A_PART.as_micros()).min(MOST_PARTS as u128);
        let longest = eager_limit * parts as usize;
        Self { longest, window: window(eager_limit) + 3 * longest }
    }

    /// The sender alone measures the path, so this is what a receiver must allow.
    pub fn largest(eager_limit: usize) -> Self {
        Self::new(eager_limit, Duration::MAX)
    }
}

/// The eager messages that a peer has lately sent, as the time by which they will have left.
#[derive(Clone, Copy, Default)]
pub struct Burst(Duration);

impl Burst {
    /// With `len` more bytes, unless they are too many.
    pub fn with(self, len: usize, round_trip: Duration, now: Duration) -> Option<Self> {
        let time = |bytes: usize| round_trip.mul_f64(bytes as f64 / BYTES_A_ROUND_TRIP as f64);
        let (start, room) = (self.0.max(now), BURST_BYTES.checked_sub(len)?);
        (start <= now + time(room)).then(|| Self(start + time(len)))
    }
}

/// When a peer's large messages began to go as puts, and when the last did. Beside puts, eager
/// messages would only compete with them for the path.
#[derive(Default)]
pub struct RunOfPuts(Option<Range<Duration>>);

impl RunOfPuts {
    pub fn handle_put(&mut self, now: Duration) {
        self.0.get_or_insert(now..now).end = now;
    }

    /// Whether a large message that is offered now must be a put. A run ends when none has been
    /// offered for half a round trip, as between two operations.
    pub fn goes_on(&mut self, round_trip: Duration, now: Duration) -> bool {
        self.0 = match self.0.take() {
            Some(run) if now < run.end + round_trip / 2 => Some(run.start..now),
            Some(run) if run.end > run.start + LONG_RUN * round_trip => Some(now..now),
            _ => None,
        };
        self.0.is_some()
    }
}

/// Puts the parts of a message together.
#[derive(Default)]
pub struct Assembly(Vec<u8>);

impl Assembly {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the message, if `part` is its last.
    pub fn add(&mut self, part: &Eager<'_>, eager_limit: usize) -> Result<Option<Vec<u8>>> {
        if self.0.len() + part.payload.len() > Allowance::largest(eager_limit).longest {
            return Err(violation("an eager message has too many parts"));
        }
        self.0.extend_from_slice(part.payload);
        Ok((part.from != UNFINISHED).then(|| std::mem::take(&mut self.0)))
    }

    /// Keeps the memory of a message that has been delivered, for the next.
    pub fn recycle(&mut self, mut message: Vec<u8>) {
        message.clear();
        self.0 = message;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::Inbound;
    use crate::ids::FlowId;

    const LIMIT: usize = 1024;

    /// How many parts a flow with no buffer takes, if every `count`th is a last one.
    fn parts_taken(count: usize) -> usize {
        let mut flow = Inbound::new(LIMIT, 0);
        flow.allocate_tables();
        let part = |sequence: u32| {
            let from =
                if (sequence as usize + 1).is_multiple_of(count) { LAST } else { UNFINISHED };
            Eager { flow: FlowId(0), tag: 0, sequence, from, payload: &[0; LIMIT] }
        };
        (0..1000).take_while(|&sequence| flow.handle_eager(&part(sequence)).is_ok()).count()
    }

    #[test]
    fn a_burst_ends_at_its_limit_and_may_begin_again_within_a_round_trip() {
        let (round_trip, mut burst) = (Duration::from_millis(24), Burst::default());
        let mut taken_at = |millis| {
            let now = Duration::from_millis(millis);
            let take =
                |_: &u8| burst.with(512 << 10, round_trip, now).map(|it| burst = it).is_some();
            (0..100).take_while(take).count()
        };
        assert_eq!([0, 0, 9, 17, 1000].map(&mut taken_at), [4, 0, 2, 2, 4]);
    }

    #[test]
    fn a_pause_ends_a_run_of_puts_unless_that_was_long() {
        let goes_on = |length: u64, offers: [u64; 3]| {
            let mut run = RunOfPuts::default();
            [0, length].into_iter().for_each(|at| run.handle_put(Duration::from_millis(at)));
            offers.map(|at| {
                run.goes_on(Duration::from_millis(20), Duration::from_millis(length + at))
            })
        };
        assert_eq!(goes_on(100, [9, 18, 29]), [true, true, false]);
        assert_eq!(goes_on(1000, [50, 55, 70]), [true, true, false]);
    }

    #[test]
    fn a_receiver_holds_no_more_than_the_largest_allowance() {
        assert_eq!(parts_taken(MOST_PARTS + 1), MOST_PARTS);
        // The window has room for three, so the last part of the fourth is refused.
        assert_eq!(parts_taken(MOST_PARTS), 4 * MOST_PARTS - 1);
    }
}
