use std::collections::VecDeque;
use std::ops::Add;
use std::time::{Duration, Instant};

/// Callers whose handshakes are unfinished, oldest first.
///
/// Anyone can call a port, so the queue is bounded in length and in time. It makes room by dropping
/// the oldest, since a real peer finishes quickly or dials again. `Time` is an [`Instant`], or a
/// [`Duration`] on a clock of the owner's.
pub struct AcceptQueue<T, Time = Instant> {
    /// Each with its deadline.
    callers: VecDeque<(T, Time)>,
    capacity: usize,
    patience: Duration,
}

impl<T, Time: Copy + Ord + Add<Duration, Output = Time>> AcceptQueue<T, Time> {
    /// Holds up to `capacity` callers, each for `patience`.
    pub const fn new(capacity: usize, patience: Duration) -> Self {
        Self { callers: VecDeque::new(), capacity, patience }
    }

    /// How many are waiting.
    pub fn len(&self) -> usize {
        self.callers.len()
    }

    /// Whether nobody is waiting.
    pub fn is_empty(&self) -> bool {
        self.callers.is_empty()
    }

    /// Adds `caller`, and returns the oldest if that had to make room.
    pub fn push(&mut self, caller: T, now: Time) -> Option<T> {
        self.callers.push_back((caller, now + self.patience));
        if self.callers.len() > self.capacity { self.pop_oldest() } else { None }
    }

    /// Takes the caller that has waited longest.
    pub fn pop_oldest(&mut self) -> Option<T> {
        self.callers.pop_front().map(|(caller, _)| caller)
    }

    /// Drops those whose time is up, and returns how many they were.
    pub fn expire(&mut self, now: Time) -> usize {
        let overdue = self.callers.partition_point(|&(_, deadline)| now > deadline);
        self.callers.drain(..overdue).count()
    }

    /// Gives each caller to `advance`, oldest first. One that it returns keeps its place.
    pub fn advance_each(&mut self, mut advance: impl FnMut(T) -> Option<T>) {
        for _ in 0..self.callers.len() {
            let Some((caller, deadline)) = self.callers.pop_front() else { break };
            self.callers.extend(advance(caller).map(|caller| (caller, deadline)));
        }
    }

    /// Takes the oldest caller that is `wanted`.
    pub fn take_first(&mut self, mut wanted: impl FnMut(&mut T) -> bool) -> Option<T> {
        let position = self.callers.iter_mut().position(|(caller, _)| wanted(caller))?;
        self.callers.remove(position).map(|(caller, _)| caller)
    }

    /// The callers, oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.callers.iter().map(|(caller, _)| caller)
    }

    /// The callers, oldest first.
    pub fn iter_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut T> {
        self.callers.iter_mut().map(|(caller, _)| caller)
    }

    /// Drops them all.
    pub fn clear(&mut self) {
        self.callers.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_leave_oldest_first_and_keep_their_deadlines() {
        let at = Duration::from_secs;
        let mut queue = AcceptQueue::new(3, at(10));
        let evicted: Vec<_> = (0..4).map(|caller| queue.push(caller, at(caller))).collect();
        assert_eq!(evicted, [None, None, None, Some(0)]);
        queue.advance_each(|caller| (caller != 2).then_some(caller));
        assert_eq!((queue.expire(at(11)), queue.expire(at(12))), (0, 1));
        assert_eq!(queue.take_first(|caller| *caller == 3), Some(3));
        assert!(queue.is_empty());
    }
}
