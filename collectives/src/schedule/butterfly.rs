//! Recursive doubling, for small calls: ⌊log₂ n⌋ exchanges, and two more messages unless n is a
//! power of two. Each message holds all that its sender knows.

use super::{Message, Place, Schedule, Space, Step};
use std::ops::Range;

/// A meeting with one peer. The ranges are the ranks whose contributions go each way.
pub struct Round {
    pub peer: usize,
    pub sent: Option<Range<usize>>,
    pub received: Option<Range<usize>>,
}

/// The first ranks pair up, and the odd one of each pair stands for both, which leaves a power of
/// two. A rank therefore always knows about a run of consecutive ranks.
pub fn rounds(rank: usize, ranks: usize) -> impl Iterator<Item = Round> {
    let pairs = ranks - (1 << ranks.ilog2());
    let (paired, odd) = (rank < 2 * pairs, rank % 2 == 1);
    let seat = if paired { rank / 2 } else { rank - pairs };
    let first_rank = move |seat: usize| seat + seat.min(pairs);
    let exchange = move |level: u32| {
        let group = |seat: usize| {
            let first = seat >> level << level;
            Some(first_rank(first)..first_rank(first + (1 << level)))
        };
        let other = seat ^ (1 << level);
        Round { peer: first_rank(other + 1) - 1, sent: group(seat), received: group(other) }
    };
    let one_way = |sends: bool, known: Range<usize>| {
        let (sent, received) = if sends { (Some(known), None) } else { (None, Some(known)) };
        paired.then_some(Round { peer: rank ^ 1, sent, received })
    };
    let levels = if paired && !odd { 0 } else { ranks.ilog2() };
    let (join, tell) = (one_way(!odd, rank & !1..rank | 1), one_way(odd, 0..ranks));
    join.into_iter().chain((0..levels).map(exchange)).chain(tell)
}

fn labelled(peer: usize, (place, len): (Place, usize)) -> Message {
    Message { peer, place, len, labelled: true }
}

/// Passes data on unchanged. `part` says where the data of some ranks lies.
fn spread(plan: &Schedule, steps: &mut Vec<Step>, part: impl Fn(Range<usize>) -> (Place, usize)) {
    for Round { peer, sent, received } in rounds(plan.rank, plan.ranks) {
        steps.extend(sent.map(|ranks| Step::Send(labelled(peer, part(ranks)))));
        steps.extend(received.map(|ranks| Step::Receive(labelled(peer, part(ranks)))));
    }
}

/// Leaves each rank's `len` bytes of input side by side at `all`.
fn gather(plan: &Schedule, all: Place, len: usize, steps: &mut Vec<Step>) {
    steps.push(Step::Copy { to: all.plus(plan.rank * len), from: Space::Input.at(0), len });
    spread(plan, steps, |ranks| (all.plus(ranks.start * len), ranks.len() * len));
}

/// Leaves the combination of every rank's `len` bytes of input at `total`.
fn combine(plan: &Schedule, total: Place, len: usize, steps: &mut Vec<Step>) {
    let theirs = Space::Scratch.at(plan.limits.small);
    let (mut ours, mut known) = (Space::Input.at(0), 1);
    for Round { peer, sent, received } in rounds(plan.rank, plan.ranks) {
        steps.extend(sent.map(|_| Step::Send(labelled(peer, (ours, len)))));
        let Some(ranks) = received else { continue };
        if ranks.len() == plan.ranks {
            steps.push(Step::Receive(labelled(peer, (total, len))));
            continue;
        }
        known += ranks.len();
        // Both peers put the lower ranks first, so that both get the same bits.
        let (left, right) = if peer < plan.rank { (theirs, ours) } else { (ours, theirs) };
        steps.push(Step::Receive(labelled(peer, (theirs, len))));
        steps.push(Step::Reduce { to: total, left, right, len, last: known == plan.ranks });
        ours = total;
    }
}

pub fn barrier(plan: &Schedule, steps: &mut Vec<Step>) {
    spread(plan, steps, |_| (Space::Scratch.at(0), 0));
}

pub fn all_reduce(plan: &Schedule, steps: &mut Vec<Step>) {
    combine(plan, Space::Output.at(0), plan.bytes, steps);
}

pub fn reduce(plan: &Schedule, root: usize, steps: &mut Vec<Step>) {
    let space = if plan.rank == root { Space::Output } else { Space::Scratch };
    combine(plan, space.at(0), plan.bytes, steps);
}

pub fn reduce_scatter(plan: &Schedule, steps: &mut Vec<Step>) {
    let (total, len) = (Space::Scratch.at(0), plan.bytes);
    combine(plan, total, plan.ranks * len, steps);
    steps.push(Step::Copy { to: Space::Output.at(0), from: total.plus(plan.rank * len), len });
}

pub fn all_gather(plan: &Schedule, steps: &mut Vec<Step>) {
    gather(plan, Space::Output.at(0), plan.bytes, steps);
}

pub fn broadcast(plan: &Schedule, root: usize, steps: &mut Vec<Step>) {
    let (output, len) = (Space::Output.at(0), plan.bytes);
    if plan.rank == root {
        steps.push(Step::Copy { to: output, from: Space::Input.at(0), len });
    }
    spread(plan, steps, |ranks| (output, if ranks.contains(&root) { len } else { 0 }));
}

pub fn all_to_all(plan: &Schedule, steps: &mut Vec<Step>) {
    let (all, len) = (Space::Scratch.at(0), plan.bytes);
    gather(plan, all, plan.ranks * len, steps);
    steps.extend((0..plan.ranks).map(|source| Step::Copy {
        to: Space::Output.at(source * len),
        from: all.plus((source * plan.ranks + plan.rank) * len),
        len,
    }));
}
