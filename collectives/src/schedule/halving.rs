//! An all-reduce for a [`Pipeline`](crate::pipeline::Pipeline), whose cost is the processor's time
//! to send and receive.
//!
//! It follows the rounds of the butterfly. In the first ones, each peer may keep half of the range
//! and hand over the other half, and the halves are swapped back at the end. Once the range is
//! short, peers exchange all of it. Either way each element is combined in the same order, so the
//! result does not depend on a call's length.
//!
//! No byte is written while a message may use it, and each receive has a place of its own. So all
//! the receives can be posted at the start, and no step waits for a send to finish. The input and
//! the output must not overlap.

use super::butterfly::{Round, rounds};
use super::{Place, Space, Step};
use weft_core::LINE;

/// A message's fixed cost, as the number of bytes that take as long. Over TCP a short message
/// costs its sender about 5 µs, and each 32 KiB about 7 µs more. All ranks must use the same.
const MESSAGE_COST: usize = 24 << 10;

/// TCP sends up to this much with no credit from the receiver. All ranks must use the same.
const UNCREDITED: usize = 32 << 10;

/// The most receives from one peer in an all-reduce: two ranges, each in two messages.
pub const MAX_RECEIVES_FROM_PEER: usize = 4;

/// The messages that carry a range: two if that spares it the wait for a credit, or else one.
fn messages(place: Place, len: usize) -> impl Iterator<Item = (Place, usize)> {
    let is_cut = (UNCREDITED + 1..=2 * UNCREDITED).contains(&len);
    let first = if is_cut { (len / 2).next_multiple_of(LINE) } else { len };
    [(place, first)].into_iter().chain(is_cut.then(|| (place.plus(first), len - first)))
}

fn send(peer: usize, place: Place, len: usize) -> impl Iterator<Item = Step> {
    messages(place, len).map(move |(place, len)| super::send(peer, place, len))
}

fn receive(peer: usize, place: Place, len: usize) -> impl Iterator<Item = Step> {
    messages(place, len).map(move |(place, len)| super::receive(peer, place, len))
}

/// The most scratch that an all-reduce of `len` bytes uses, on any number of ranks.
pub const fn scratch(len: usize) -> usize {
    2 * len + 4 * MESSAGE_COST + 2 * usize::BITS as usize * LINE
}

/// The ranks in each butterfly. Three butterflies side by side, which then meet, take one message
/// fewer than pairing ranks off, and can halve before any message carries the whole range.
fn butterfly_size(ranks: usize) -> usize {
    if ranks >> ranks.trailing_zeros() == 3 { ranks / 3 } else { ranks }
}

/// The rounds of the butterfly that holds `rank`.
fn own_rounds(rank: usize, ranks: usize) -> impl Iterator<Item = Round> {
    let size = butterfly_size(ranks);
    let first = rank - rank % size;
    rounds(rank - first, size).map(move |round| Round { peer: first + round.peer, ..round })
}

/// The ranks that have the seat of `rank` in each of three butterflies, if there are three.
fn trio(rank: usize, ranks: usize) -> Option<[usize; 3]> {
    let size = butterfly_size(ranks);
    (size < ranks).then(|| [0, 1, 2].map(|butterfly| butterfly * size + rank % size))
}

/// The ranks that `rank` talks to, both ways, in ascending order: at most ⌊log₂ n⌋ + 1.
pub fn peers(rank: usize, ranks: usize) -> Vec<usize> {
    let others = trio(rank, ranks).into_iter().flatten().filter(|&member| member != rank);
    let mut peers: Vec<_> = own_rounds(rank, ranks).map(|round| round.peer).chain(others).collect();
    peers.sort_unstable();
    peers.dedup();
    peers
}

/// Appends the steps of `rank` in an all-reduce of `len` bytes.
pub fn all_reduce(rank: usize, ranks: usize, len: usize, steps: &mut Vec<Step>) {
    let (input, output) = (Space::Input.at(0), Space::Output.at(0));
    if ranks == 1 {
        return steps.push(Step::Copy { to: output, from: input, len });
    }
    let mut partial = Partial { steps, rank, place: input, start: 0, len, scratch_used: 0 };
    let is_exchange = |round: &Round| round.sent.is_some() && round.received.is_some();
    let pairing = own_rounds(rank, ranks).next().filter(|round| !is_exchange(round));
    if let Some(Round { peer, sent: Some(_), .. }) = pairing {
        return steps.extend(send(peer, input, len).chain(receive(peer, output, len)));
    }
    if let Some(Round { peer, .. }) = pairing {
        partial.absorb(peer, false);
    }
    let trio = trio(rank, ranks);
    let exchanges = butterfly_size(ranks).ilog2() as usize + if trio.is_some() { 2 } else { 0 };
    let peers = own_rounds(rank, ranks).filter(is_exchange).map(|round| round.peer);
    partial.meet(peers, trio, exchanges);
    steps.extend(pairing.into_iter().flat_map(|round| send(round.peer, output, len)));
}

/// The range that a rank is still responsible for, combined over the ranks that it has heard of.
struct Partial<'a> {
    steps: &'a mut Vec<Step>,
    rank: usize,
    place: Place,
    /// Where the range lies within the call.
    start: usize,
    len: usize,
    scratch_used: usize,
}

impl Partial<'_> {
    /// Meets `peers` and then the `trio`, which makes this many `exchanges` in all, and leaves the
    /// result for the range in the output.
    fn meet(
        &mut self,
        mut peers: impl Iterator<Item = usize>,
        trio: Option<[usize; 3]>,
        exchanges: usize,
    ) {
        let Some(peer) = peers.next() else {
            return trio.into_iter().for_each(|trio| self.meet_trio(trio));
        };
        let later = exchanges - 1;
        // Halving adds one message, and takes half of the bytes off each later exchange.
        if later * self.len / 2 <= MESSAGE_COST {
            self.steps.extend(send(peer, self.place, self.len));
            self.absorb(peer, later == 0);
            return self.meet(peers, trio, later);
        }
        let cut = (self.len / 2).next_multiple_of(LINE);
        let (low, high) = (0..cut, cut..self.len);
        let (kept, given) = if self.rank < peer { (low, high) } else { (high, low) };
        let result = Space::Output.at(self.start);
        self.steps.extend(send(peer, self.place.plus(given.start), given.len()));
        self.place = self.place.plus(kept.start);
        self.start += kept.start;
        self.len = kept.len();
        self.absorb(peer, false);
        self.meet(peers, trio, later);
        self.steps.extend(send(peer, result.plus(kept.start), kept.len()));
        self.steps.extend(receive(peer, result.plus(given.start), given.len()));
    }

    /// Receives the range from `peer`, into scratch that nothing else uses.
    fn receive(&mut self, peer: usize) -> Place {
        let theirs = Space::Scratch.at(self.scratch_used);
        self.scratch_used += self.len.next_multiple_of(LINE);
        self.steps.extend(receive(peer, theirs, self.len));
        theirs
    }

    /// Receives the range from `peer` and combines it with ours, which a send may still be reading.
    fn absorb(&mut self, peer: usize, last: bool) {
        let (ours, theirs) = (self.place, self.receive(peer));
        // Both peers put the lower ranks first, so that both get the same bits.
        let (left, right) = if peer < self.rank { (theirs, ours) } else { (ours, theirs) };
        self.place = if last { Space::Output.at(self.start) } else { theirs };
        self.steps.push(Step::Reduce { to: self.place, left, right, len: self.len, last });
    }

    /// Each of the three sends its range to the other two, and combines all three in their order.
    fn meet_trio(&mut self, trio: [usize; 3]) {
        let Self { rank, place: ours, len, .. } = *self;
        // Each starts with the next, so that no member is the last to hear from both.
        let others = trio.into_iter().cycle().skip_while(|&member| member != rank).skip(1).take(2);
        self.steps.extend(others.flat_map(|peer| send(peer, ours, len)));
        let [first, second, third] =
            trio.map(|member| if member == rank { ours } else { self.receive(member) });
        let to = Space::Output.at(self.start);
        self.steps.push(Step::Reduce { to, left: first, right: second, len, last: false });
        self.steps.push(Step::Reduce { to, left: to, right: third, len, last: true });
    }
}
