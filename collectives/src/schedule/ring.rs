//! Pipelined rings, for large calls. Each rank sends only to the next.
//!
//! A wave takes a few chunks of every block all the way round before the next wave starts. That
//! bounds the scratch, and lets an all-reduce pass a result on while it is still in the cache.

use super::{Place, Schedule, Space, Step, receive, send};
use crate::call::Operation;

impl Schedule {
    /// The rank that is `hops` before this one, up to a full turn.
    fn behind(&self, hops: usize) -> usize {
        (self.rank + self.ranks - hops) % self.ranks
    }

    fn next(&self) -> usize {
        (self.rank + 1) % self.ranks
    }

    /// Where a chunk of the block of `owner` starts, and its length. The last blocks of an
    /// all-reduce may be short or empty.
    fn part(&self, owner: usize, offset: usize, len: usize) -> (usize, usize) {
        let start = owner * self.block + offset;
        match self.operation {
            Operation::AllReduce(_) => (start, len.min(self.bytes.saturating_sub(start))),
            _ => (start, len),
        }
    }
}

/// Each block goes round once, gathering contributions, and ends at `result` on its owner.
fn combine(plan: &Schedule, result: Place, wave: usize, steps: &mut Vec<Step>) {
    let hops = plan.ranks - 1;
    for hop in 0..hops {
        let (turn, last) = (wave * hops + hop, hop + 1 == hops);
        for (lane, offset, full) in plan.lanes(wave) {
            let (start, len) = plan.part(plan.behind(hop + 1), offset, full);
            let from = if hop == 0 { Space::Input.at(start) } else { plan.scratch(turn - 1, lane) };
            steps.push(send(plan.next(), from, len));

            let (start, len) = plan.part(plan.behind(hop + 2), offset, full);
            let partial = plan.scratch(turn, lane);
            let to = if last { result.plus(offset) } else { partial };
            steps.push(receive(plan.behind(1), partial, len));
            steps.push(Step::Reduce {
                to,
                left: partial,
                right: Space::Input.at(start),
                len,
                last,
            });
        }
    }
}

/// Each block of the output goes round once, from its owner.
fn spread(plan: &Schedule, wave: usize, steps: &mut Vec<Step>) {
    for hop in 0..plan.ranks - 1 {
        for (_, offset, full) in plan.lanes(wave) {
            let (start, len) = plan.part(plan.behind(hop), offset, full);
            steps.push(send(plan.next(), Space::Output.at(start), len));
            let (start, len) = plan.part(plan.behind(hop + 1), offset, full);
            steps.push(receive(plan.behind(1), Space::Output.at(start), len));
        }
    }
}

pub fn all_reduce(plan: &Schedule, wave: usize, steps: &mut Vec<Step>) {
    combine(plan, Space::Output.at(plan.rank * plan.block), wave, steps);
    spread(plan, wave, steps);
}

pub fn reduce_scatter(plan: &Schedule, wave: usize, steps: &mut Vec<Step>) {
    combine(plan, Space::Output.at(0), wave, steps);
}

pub fn all_gather(plan: &Schedule, wave: usize, steps: &mut Vec<Step>) {
    steps.extend(plan.lanes(wave).map(|(_, offset, len)| Step::Copy {
        to: Space::Output.at(plan.rank * plan.block + offset),
        from: Space::Input.at(offset),
        len,
    }));
    spread(plan, wave, steps);
}

/// A chain that starts at the root.
pub fn broadcast(plan: &Schedule, root: usize, wave: usize, steps: &mut Vec<Step>) {
    for (_, offset, len) in plan.lanes(wave) {
        let (input, output) = (Space::Input.at(offset), Space::Output.at(offset));
        if plan.rank == root {
            steps.push(send(plan.next(), input, len));
            steps.push(Step::Copy { to: output, from: input, len });
            continue;
        }
        steps.push(receive(plan.behind(1), output, len));
        if plan.next() != root {
            steps.push(send(plan.next(), output, len));
        }
    }
}

/// A chain that ends at the root.
pub fn reduce(plan: &Schedule, root: usize, wave: usize, steps: &mut Vec<Step>) {
    for (lane, offset, len) in plan.lanes(wave) {
        let (input, partial) = (Space::Input.at(offset), plan.scratch(wave, lane));
        if plan.behind(1) == root {
            steps.push(send(plan.next(), input, len));
            continue;
        }
        let last = plan.rank == root;
        let to = if last { Space::Output.at(offset) } else { partial };
        steps.push(receive(plan.behind(1), partial, len));
        steps.push(Step::Reduce { to, left: partial, right: input, len, last });
        if !last {
            steps.push(send(plan.next(), partial, len));
        }
    }
}
