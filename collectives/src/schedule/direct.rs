//! Large calls in which each byte goes straight to the rank that wants it.

use super::{Schedule, Space, Step, receive, send};

/// In round k, the ranks whose sum is k swap blocks. A swap frees the very bytes that it fills, so
/// in place it needs no more scratch than a few chunks.
pub fn all_to_all(plan: &Schedule, wave: usize, steps: &mut Vec<Step>) {
    for round in 0..plan.ranks {
        let peer = (round + plan.ranks - plan.rank) % plan.ranks;
        for (lane, offset, len) in plan.lanes(wave) {
            let start = peer * plan.block + offset;
            let (input, output) = (Space::Input.at(start), Space::Output.at(start));
            if peer == plan.rank {
                steps.push(Step::Copy { to: output, from: input, len });
                continue;
            }
            let turn = wave * plan.ranks + round;
            let arrival = if plan.in_place { plan.scratch(turn, lane) } else { output };
            steps.push(send(peer, input, len));
            steps.push(receive(peer, arrival, len));
            steps.push(Step::Copy { to: output, from: arrival, len });
        }
    }
}

pub fn send_wave(plan: &Schedule, to: usize, wave: usize, steps: &mut Vec<Step>) {
    steps.extend(plan.lanes(wave).map(|(_, at, len)| send(to, Space::Input.at(at), len)));
}

pub fn receive_wave(plan: &Schedule, from: usize, wave: usize, steps: &mut Vec<Step>) {
    steps.extend(plan.lanes(wave).map(|(_, at, len)| receive(from, Space::Output.at(at), len)));
}
