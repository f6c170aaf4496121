//! Runs every schedule on symbols instead of numbers, over a network that buffers nothing.

use super::*;
use crate::call::{DataType, Operator};
use crate::window::{SLOTS, Window};
use std::collections::HashMap;
use weft_sim::Rng;

/// An element is one byte, and a few of them fill several waves.
const LIMITS: Limits = Limits { small: 3, min_chunk: 1, max_chunk: 3, align: 1 };
const ROOMY: Limits = Limits { small: 1000, min_chunk: 1000, max_chunk: 1000, align: 1 };

/// The combination of one element of some ranks' inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Symbol {
    ranks: u32,
    index: usize,
    /// A hash of the order in which they were combined, on which a float's bits depend.
    order: u64,
    completions: u8,
}

struct Rank {
    steps: std::vec::IntoIter<Step>,
    window: Window,
    memory: HashMap<usize, Symbol>,
    output: std::ops::Range<usize>,
}

impl Rank {
    fn new(call: &Call, rank: usize, ranks: usize, in_place: bool, limits: Limits) -> Self {
        let (input_len, output_len) = call.lens(rank, ranks).unwrap();
        let (input, output) = if in_place { call.in_place_offsets(rank) } else { (0, 1 << 20) };
        let extents = [(input, input_len), (output, output_len), (2 << 20, limits.scratch())]
            .map(|(start, len)| start..start + len);
        let schedule = Schedule::new(call, rank, ranks, in_place, limits);
        let mut steps = Vec::new();
        (0..schedule.stages()).for_each(|stage| schedule.stage(stage, &mut steps));
        let locate = |step: Step| step.locate(|space| extents[space as usize].start);
        let steps: Vec<_> = steps.into_iter().filter_map(locate).collect();
        for step in &steps {
            let (written, read, len) = match *step {
                Step::Send(sent) => (None, vec![sent.place], sent.len),
                Step::Receive(received) => (Some(received.place), vec![], received.len),
                Step::Reduce { to, left, right, len, .. } => (Some(to), vec![left, right], len),
                Step::Copy { to, from, len } => (Some(to), vec![from], len),
            };
            assert!(written.is_none_or(|place| place.space != Space::Input), "{step:?}");
            for place in read.into_iter().chain(written).filter(|_| len > 0) {
                let extent = &extents[place.space as usize];
                assert!(extent.start <= place.at && place.at + len <= extent.end, "{step:?}");
            }
            if let Step::Send(message) = step {
                assert!(len <= if message.labelled { limits.small } else { limits.max_chunk });
            }
        }
        let symbol = |index| Symbol { ranks: 1 << rank, index, order: rank as u64, completions: 0 };
        let memory = (0..input_len).map(|index| (input + index, symbol(index))).collect();
        let output = extents[1].clone();
        Self { steps: steps.into_iter(), window: Window::default(), memory, output }
    }

    fn read(&self, place: Place, len: usize) -> Vec<Symbol> {
        (place.at..place.at + len).map(|at| self.memory[&at]).collect()
    }

    fn write(&mut self, place: Place, symbols: Vec<Symbol>) {
        self.memory.extend((place.at..).zip(symbols));
    }

    /// Starts all that may start, and returns what may finish.
    fn ready(&mut self, depth: usize) -> Vec<usize> {
        let room = depth - self.window.len();
        self.steps.by_ref().take(room).for_each(|step| self.window.push(step));
        for slot in self.window.slots() {
            if self.window.may_start(slot) {
                self.window.start(slot);
            }
        }
        self.window.slots().filter(|&slot| self.window.may_finish(slot)).collect()
    }
}

fn combine(a: Symbol, b: Symbol, last: bool) -> Symbol {
    assert!(a.index == b.index && a.ranks & b.ranks == 0, "{a:?} meets {b:?}");
    let order = (a.order.rotate_left(17) ^ !b.order).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let completions = a.completions + b.completions + u8::from(last);
    Symbol { ranks: a.ranks | b.ranks, index: a.index, order, completions }
}

/// Finishes one step if it can: a send only together with its receive.
fn finish(all: &mut [Rank], rank: usize, slot: usize, depth: usize) -> bool {
    let ours = &mut all[rank];
    match ours.window.step(slot) {
        Step::Receive(_) => return false,
        Step::Copy { to, from, len } => ours.write(to, ours.read(from, len)),
        Step::Reduce { to, left, right, len, last } => {
            let pairs = ours.read(left, len).into_iter().zip(ours.read(right, len));
            ours.write(to, pairs.map(|(a, b)| combine(a, b, last)).collect());
        }
        Step::Send(sent) => {
            let (symbols, peer) = (ours.read(sent.place, sent.len), &mut all[sent.peer]);
            let found =
                peer.ready(depth).into_iter().find_map(|slot| match peer.window.step(slot) {
                    Step::Receive(received) if received.peer == rank => Some((slot, received)),
                    _ => None,
                });
            let Some((theirs, received)) = found else { return false };
            assert_eq!((sent.len, sent.labelled), (received.len, received.labelled));
            peer.write(received.place, symbols);
            peer.window.finish(theirs);
        }
    }
    all[rank].window.finish(slot);
    true
}

/// Finishes steps in a seeded order, and returns each rank's output.
fn run(mut all: Vec<Rank>, depth: usize, rng: &mut Rng) -> Vec<Vec<Symbol>> {
    while all.iter().any(|rank| rank.steps.len() + rank.window.len() > 0) {
        let first = rng.below(all.len());
        let moved = (first..all.len()).chain(0..first).any(|rank| {
            let mut ready = all[rank].ready(depth);
            let turn = rng.below(ready.len().max(1));
            ready.rotate_left(turn);
            ready.into_iter().any(|slot| finish(&mut all, rank, slot, depth))
        });
        assert!(moved, "deadlock");
    }
    let output = |rank: &Rank| rank.read(Space::Output.at(rank.output.start), rank.output.len());
    all.iter().map(output).collect()
}

fn check(operation: Operation, ranks: usize, count: usize, limits: Limits) {
    let (call, everyone) = (Call { operation, datatype: DataType::U8, count }, (1 << ranks) - 1);
    let rng = &mut Rng((ranks * 1000 + count) as u64);
    // A depth of two holds one send and one receive.
    let runs = [(2, false), (SLOTS, true)].map(|(depth, in_place)| {
        let in_place = in_place ^ count.is_multiple_of(2);
        // Ranks need not agree on working in place.
        let rank = |rank| Rank::new(&call, rank, ranks, in_place ^ (rank == 2), limits);
        run((0..ranks).map(rank).collect(), depth, rng)
    });
    assert_eq!(runs[0], runs[1], "{call:?} among {ranks} depends on timing or placement");
    for (rank, output) in runs[0].iter().enumerate() {
        for (at, symbol) in output.iter().enumerate() {
            let expected = match operation {
                Operation::AllGather => (1 << (at / count), at % count),
                Operation::AllToAll => (1 << (at / count), rank * count + at % count),
                Operation::Broadcast { root } => (1 << root, at),
                Operation::ReduceScatter(_) => (everyone, rank * count + at),
                _ => (everyone, at),
            };
            assert_eq!((symbol.ranks, symbol.index), expected, "{call:?}, {rank} of {ranks}");
            assert_eq!(symbol.completions, u8::from(symbol.ranks.count_ones() > 1));
        }
        assert!(!matches!(operation, Operation::AllReduce(_)) || *output == runs[0][0]);
    }
}

/// Counts for the butterfly, and for a ring with one wave, several, and short and empty blocks.
fn check_all(operation: impl Fn(usize) -> Operation, large: impl Fn(usize) -> usize) {
    for ranks in 1..=17 {
        for (count, limits) in [(0, LIMITS), (2, ROOMY), (3, ROOMY), (4, LIMITS), (5, LIMITS)] {
            check(operation(count % ranks), ranks, count, limits);
        }
        for count in [large(ranks), large(ranks) + 1] {
            check(operation(count % ranks), ranks, count, LIMITS);
        }
    }
}

#[test]
fn all_reduce_combines_each_input_once_in_the_same_order_everywhere() {
    check_all(|_| Operation::AllReduce(Operator::Average), |ranks| 14 * ranks);
}

#[test]
fn reduce_scatter_combines_each_input_once() {
    check_all(|_| Operation::ReduceScatter(Operator::Average), |_| 13);
}

#[test]
fn all_gather_places_every_block() {
    check_all(|_| Operation::AllGather, |_| 13);
}

#[test]
fn all_to_all_places_every_block() {
    check_all(|_| Operation::AllToAll, |_| 13);
}

#[test]
fn broadcast_and_reduce_work_from_every_root() {
    for ranks in 1..=17 {
        for (root, count) in (0..ranks).flat_map(|root| [0, 3, 50 + root].map(|n| (root, n))) {
            check(Operation::Broadcast { root }, ranks, count, LIMITS);
            check(Operation::Reduce { operator: Operator::Average, root }, ranks, count, LIMITS);
        }
    }
}

/// So a barrier, whose messages are those of an all-reduce, hears from every rank too.
#[test]
fn every_collective_opens_with_the_same_labelled_messages() {
    let opening = |operation, count, rank, ranks| {
        let (call, mut steps) = (Call { operation, datatype: DataType::U8, count }, Vec::new());
        Schedule::new(&call, rank, ranks, false, ROOMY).stage(0, &mut steps);
        let message = |step| match step {
            Step::Send(message) => Some((true, message.peer, message.labelled)),
            Step::Receive(message) => Some((false, message.peer, message.labelled)),
            _ => None,
        };
        steps.into_iter().filter_map(message).collect::<Vec<_>>()
    };
    for (rank, ranks) in (1..=17).flat_map(|ranks| (0..ranks).map(move |rank| (rank, ranks))) {
        let barrier = opening(Operation::Barrier, 0, rank, ranks);
        assert!(barrier.len() <= 2 * ranks.ilog2() as usize + 2);
        for operation in crate::tests::collectives(Operator::Sum, ranks / 2) {
            for count in [0, 1, 5000] {
                assert_eq!(opening(operation, count, rank, ranks), barrier);
            }
        }
    }
}

#[test]
fn a_send_and_its_receive_cut_a_message_alike() {
    for count in 0..40 {
        let rank = |(rank, operation)| {
            Rank::new(&Call { operation, datatype: DataType::U8, count }, rank, 2, false, LIMITS)
        };
        let ends = [(0, Operation::Send { to: 1 }), (1, Operation::Receive { from: 0 })];
        let received = run(ends.map(rank).into(), 1, &mut Rng(0)).remove(1);
        assert!(received.iter().map(|symbol| symbol.index).eq(0..count));
    }
}
