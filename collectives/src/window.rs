//! Finds which steps of a schedule may run at once, as a processor does for instructions: a step
//! waits only for earlier ones that touch its bytes. Steps are known by their slots, and sets of
//! steps are bit masks.

#![forbid(unsafe_code)]

use crate::schedule::{Place, Step};
use std::ops::Range;

/// The most steps from the oldest unfinished one to the newest.
pub const SLOTS: usize = u64::BITS as usize;
/// The messages in flight on one connection. Older plugins hold no more.
const IN_FLIGHT: u32 = 8;

struct Entry {
    step: Step,
    /// The steps that must finish before this one starts.
    waits: u64,
    /// The earlier messages on its connection, which start and finish before it.
    follows: u64,
}

#[derive(Default)]
pub struct Window {
    entries: Vec<Entry>,
    /// Counts steps from the start of the schedule.
    live: Range<usize>,
    unstarted: u64,
    unfinished: u64,
}

impl Window {
    pub fn len(&self) -> usize {
        self.live.len()
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        (self.live, self.unstarted, self.unfinished) = (0..0, 0, 0);
    }

    /// The slots of the unfinished steps, oldest first.
    pub fn slots(&self) -> impl Iterator<Item = usize> + use<> {
        let unfinished = self.unfinished;
        self.live
            .clone()
            .map(|number| number % SLOTS)
            .filter(move |slot| unfinished >> slot & 1 == 1)
    }

    pub fn step(&self, slot: usize) -> Step {
        self.entries[slot].step
    }

    /// Adds a step whose places are addresses.
    pub fn push(&mut self, step: Step) {
        assert!(self.len() < SLOTS, "the window is full");
        let slot = self.live.end % SLOTS;
        let mut entry = Entry { step, waits: 0, follows: 0 };
        for older in self.slots() {
            let Entry { step: before, waits, follows } = &mut self.entries[older];
            // These bits meant the slot's last step.
            *waits &= !(1 << slot);
            *follows &= !(1 << slot);
            entry.waits |= u64::from(must_wait(&step, before)) << older;
            entry.follows |= u64::from(share_connection(&step, before)) << older;
        }
        match self.entries.get_mut(slot) {
            Some(old) => *old = entry,
            None => self.entries.push(entry),
        }
        self.live.end += 1;
        self.unstarted |= 1 << slot;
        self.unfinished |= 1 << slot;
    }

    pub fn may_start(&self, slot: usize) -> bool {
        let Entry { waits, follows, .. } = self.entries[slot];
        self.unstarted >> slot & 1 == 1
            && waits & self.unfinished == 0
            && follows & self.unstarted == 0
            && (follows & self.unfinished).count_ones() < IN_FLIGHT
    }

    pub fn start(&mut self, slot: usize) {
        self.unstarted &= !(1 << slot);
    }

    pub fn may_finish(&self, slot: usize) -> bool {
        let running = self.unfinished & !self.unstarted;
        running >> slot & 1 == 1 && self.entries[slot].follows & self.unfinished == 0
    }

    pub fn finish(&mut self, slot: usize) {
        self.unfinished &= !(1 << slot);
        while !self.live.is_empty() && self.unfinished >> (self.live.start % SLOTS) & 1 == 0 {
            self.live.start += 1;
        }
    }
}

fn share_connection(step: &Step, before: &Step) -> bool {
    match (step, before) {
        (Step::Send(a), Step::Send(b)) | (Step::Receive(a), Step::Receive(b)) => a.peer == b.peer,
        _ => false,
    }
}

fn must_wait(step: &Step, before: &Step) -> bool {
    if let (Step::Send(_) | Step::Receive(_), Step::Receive(earlier)) = (step, before)
        && earlier.labelled
    {
        return true;
    }
    let overlap = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
    let ((written, read), (was_written, was_read)) = (accesses(step), accesses(before));
    overlap(&written, &was_written)
        || read.iter().any(|read| overlap(read, &was_written))
        || was_read.iter().any(|read| overlap(read, &written))
}

/// What a step writes, and what it reads.
fn accesses(step: &Step) -> (Range<usize>, [Range<usize>; 2]) {
    let span = |place: Place, len: usize| place.at..place.at + len;
    match *step {
        // Sending a label writes it too.
        Step::Send(sent) if !sent.labelled => (0..0, [span(sent.place, sent.len), 0..0]),
        Step::Send(message) | Step::Receive(message) => {
            (span(message.place, message.len), [0..0, 0..0])
        }
        Step::Reduce { to, left, right, len, .. } => {
            (span(to, len), [span(left, len), span(right, len)])
        }
        Step::Copy { to, from, len } => (span(to, len), [span(from, len), 0..0]),
    }
}
