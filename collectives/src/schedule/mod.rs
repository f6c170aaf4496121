//! Algorithms, as pure functions from a call to the steps of one rank.
//!
//! Steps mean what they would if run one at a time, except that a send and the receive after it
//! run together. Messages between two ranks pair up in order. Any further overlap is found by the
//! [`Window`](crate::window::Window), so no algorithm states a dependency.
//!
//! Every collective opens with the same [`butterfly`] of labelled messages, so ranks that disagree
//! still meet, and find out. A small call is over by then: its data rides behind the labels.

#![forbid(unsafe_code)]

mod butterfly;
mod direct;
pub mod halving;
#[cfg(test)]
mod halving_tests;
mod ring;
#[cfg(test)]
mod tests;

use crate::call::{Call, Operation};

/// The chunks of one block that travel at once.
const LANES: usize = 4;
/// For each lane, one chunk arrives, one leaves, and one waits for its acknowledgement.
const SCRATCH_CHUNKS: usize = 3 * LANES;

/// The sizes, in bytes, that shape a schedule. All ranks must use the same.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most data behind a label. At most `max_chunk`.
    pub small: usize,
    /// Each chunk costs notes and system calls, which outweigh the overlap that shorter ones gain.
    pub min_chunk: usize,
    pub max_chunk: usize,
    /// Blocks are cut at multiples of this. It holds whole elements, and divides the chunk sizes.
    pub align: usize,
}

impl Limits {
    pub const DEFAULT: Self =
        Self { small: 64 << 10, min_chunk: 512 << 10, max_chunk: 1 << 20, align: 128 };

    pub const fn scratch(&self) -> usize {
        SCRATCH_CHUNKS * self.max_chunk
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Input,
    Output,
    /// Ours, and in the same kind of memory as the caller's buffers.
    Scratch,
    /// Ours, and in host memory. Only the executor uses it.
    Staging,
}

impl Space {
    pub fn at(self, offset: usize) -> Place {
        Place { space: self, at: offset }
    }
}

/// In a schedule, `at` is an offset into the space. In a window, it is an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub space: Space,
    pub at: usize,
}

impl Place {
    pub fn plus(self, bytes: usize) -> Self {
        self.space.at(self.at + bytes)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub peer: usize,
    pub place: Place,
    pub len: usize,
    /// The call's label goes before the data. No later message moves until it has been checked.
    pub labelled: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Send(Message),
    Receive(Message),
    /// `to` may equal either operand. `last` marks the step that completes a combination.
    Reduce {
        to: Place,
        left: Place,
        right: Place,
        len: usize,
        last: bool,
    },
    Copy {
        to: Place,
        from: Place,
        len: usize,
    },
}

impl Step {
    pub fn len(&self) -> usize {
        match *self {
            Self::Send(message) | Self::Receive(message) => message.len,
            Self::Reduce { len, .. } | Self::Copy { len, .. } => len,
        }
    }

    /// The same step with each offset made an address, or `None` if it then does nothing.
    pub fn locate(self, base: impl Fn(Space) -> usize) -> Option<Self> {
        let locate = |place: Place| place.plus(base(place.space));
        let message = |message: Message| {
            let place = locate(message.place);
            (message.labelled || message.len > 0).then_some(Message { place, ..message })
        };
        match self {
            Self::Send(sent) => message(sent).map(Self::Send),
            Self::Receive(received) => message(received).map(Self::Receive),
            Self::Reduce { to, left, right, len, last } => {
                let (to, left, right) = (locate(to), locate(left), locate(right));
                (len > 0).then_some(Self::Reduce { to, left, right, len, last })
            }
            Self::Copy { to, from, len } => {
                let (to, from) = (locate(to), locate(from));
                (len > 0 && to.at != from.at).then_some(Self::Copy { to, from, len })
            }
        }
    }
}

fn send(peer: usize, place: Place, len: usize) -> Step {
    Step::Send(Message { peer, place, len, labelled: false })
}

fn receive(peer: usize, place: Place, len: usize) -> Step {
    Step::Receive(Message { peer, place, len, labelled: false })
}

/// One rank's part in a call. It comes in stages, so its size does not grow with the message.
#[derive(Clone, Copy)]
pub struct Schedule {
    operation: Operation,
    rank: usize,
    ranks: usize,
    in_place: bool,
    limits: Limits,
    /// The bytes that `Call::count` stands for.
    bytes: usize,
    /// The bytes that a rank passes to a peer as one unit, and those of each message.
    block: usize,
    chunk: usize,
    is_small: bool,
}

impl Schedule {
    /// The call must be valid, and not a `SendReceive`: that is two schedules.
    pub fn new(call: &Call, rank: usize, ranks: usize, in_place: bool, limits: Limits) -> Self {
        let (operation, bytes) = (call.operation, call.block());
        let (block, gathered) = match operation {
            Operation::AllReduce(_) => (bytes.div_ceil(ranks).next_multiple_of(limits.align), 1),
            Operation::AllGather | Operation::ReduceScatter(_) => (bytes, ranks),
            Operation::AllToAll => (bytes, ranks * ranks),
            Operation::Barrier => (0, 0),
            _ => (bytes, 1),
        };
        let chunk = block.div_ceil(LANES).next_multiple_of(limits.align);
        // Every link of a ring is busy from the start, but a chain fills one chunk at a time.
        let is_chain = matches!(operation, Operation::Broadcast { .. } | Operation::Reduce { .. });
        let least = if is_chain { limits.min_chunk.div_ceil(LANES) } else { limits.min_chunk };
        let chunk = chunk.clamp(least.next_multiple_of(limits.align), limits.max_chunk);
        let is_small = bytes.saturating_mul(gathered) <= limits.small;
        Self { operation, rank, ranks, in_place, limits, bytes, block, chunk, is_small }
    }

    pub fn stages(&self) -> usize {
        if self.is_small || self.ranks == 1 {
            1
        } else {
            1 + self.block.div_ceil(LANES * self.chunk)
        }
    }

    /// Appends the steps of one stage.
    pub fn stage(&self, stage: usize, steps: &mut Vec<Step>) {
        use Operation::*;
        let Some(wave) = stage.checked_sub(1) else { return self.opening(steps) };
        match self.operation {
            AllReduce(_) => ring::all_reduce(self, wave, steps),
            AllGather => ring::all_gather(self, wave, steps),
            ReduceScatter(_) => ring::reduce_scatter(self, wave, steps),
            Broadcast { root } => ring::broadcast(self, root, wave, steps),
            Reduce { root, .. } => ring::reduce(self, root, wave, steps),
            AllToAll => direct::all_to_all(self, wave, steps),
            Send { to } => direct::send_wave(self, to, wave, steps),
            Receive { from } => direct::receive_wave(self, from, wave, steps),
            Barrier | SendReceive { .. } => unreachable!("it has no later stage"),
        }
    }

    fn opening(&self, steps: &mut Vec<Step>) {
        use Operation::*;
        let (input, output) = (Space::Input.at(0), Space::Output.at(0));
        let len = if self.is_small { self.bytes } else { 0 };
        let labelled = |peer, place| Message { peer, place, len, labelled: true };
        match self.operation {
            Send { to } => steps.push(Step::Send(labelled(to, input))),
            Receive { from } => steps.push(Step::Receive(labelled(from, output))),
            SendReceive { .. } => unreachable!("it is split into a send and a receive"),
            Barrier => butterfly::barrier(self, steps),
            _ if self.ranks == 1 => {
                steps.push(Step::Copy { to: output, from: input, len: self.bytes });
            }
            _ if !self.is_small => butterfly::barrier(self, steps),
            AllReduce(_) => butterfly::all_reduce(self, steps),
            AllGather => butterfly::all_gather(self, steps),
            ReduceScatter(_) => butterfly::reduce_scatter(self, steps),
            Broadcast { root } => butterfly::broadcast(self, root, steps),
            Reduce { root, .. } => butterfly::reduce(self, root, steps),
            AllToAll => butterfly::all_to_all(self, steps),
        }
    }

    /// Each lane of a wave, with the offset and length of its chunk within a block.
    fn lanes(&self, wave: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        let Self { block, chunk, .. } = *self;
        let lane = move |lane| {
            let offset = (wave * LANES + lane) * chunk;
            (offset < block).then(|| (lane, offset, chunk.min(block - offset)))
        };
        (0..LANES).map_while(lane)
    }

    /// The scratch for a lane's `turn`-th chunk.
    fn scratch(&self, turn: usize, lane: usize) -> Place {
        Space::Scratch.at((turn * LANES + lane) % SCRATCH_CHUNKS * self.chunk)
    }
}
