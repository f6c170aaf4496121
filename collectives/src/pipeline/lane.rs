//! One segment of a call on its way through the schedule.

use super::peers::{Peers, Registration, buffer};
use super::{AllReduce, Ticket};
use crate::device::pointer;
use crate::reduce::{Reduction, reduce_as_nccl};
use crate::schedule::{Message, Place, Space, Step, halving};
use std::ops::Range;
use weft_core::transport::{MAX_GROUP, Request};
use weft_core::{Context, Result, error};

/// A part of a call that is reduced by itself.
pub struct Segment {
    pub ticket: Ticket,
    pub call: AllReduce,
    pub bytes: Range<usize>,
    /// The same on every rank. It keeps the messages of segments apart, whichever goes faster.
    pub tag: i32,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Unposted,
    Posted(Request),
    Finished,
}

/// The scratch and the tables that one segment needs. It keeps them from segment to segment.
pub struct Lane {
    scratch: usize,
    steps: Vec<Step>,
    /// Of each step that is a message.
    progress: Vec<Progress>,
    /// The receives before this step are posted.
    posted: usize,
    /// The steps before this one are over, except that sends may be unfinished.
    next: usize,
    unfinished_sends: usize,
}

impl Lane {
    /// `scratch` is the address of the lane's own part of the registered scratch.
    pub fn new(scratch: usize, peers: usize) -> Self {
        // The messages each way and a reduction for each peer, or a lone rank's copy.
        let most = (2 * halving::MAX_RECEIVES_FROM_PEER + 1) * peers + 1;
        let (steps, progress) = (Vec::with_capacity(most), Vec::with_capacity(most));
        Self { scratch, steps, progress, posted: 0, next: 0, unfinished_sends: 0 }
    }

    pub fn begin(&mut self, rank: usize, ranks: usize, segment: &Segment) {
        self.steps.clear();
        halving::all_reduce(rank, ranks, segment.bytes.len(), &mut self.steps);
        self.progress.clear();
        self.progress.resize(self.steps.len(), Progress::Unposted);
        self.posted = 0;
        self.next = 0;
    }

    fn locate(&self, segment: &Segment, place: Place) -> (usize, Registration) {
        let lent = match place.space {
            Space::Input => segment.call.input,
            Space::Output => segment.call.output,
            _ => return (self.scratch + place.at, Registration::SCRATCH),
        };
        (lent.address + segment.bytes.start + place.at, lent.registration)
    }

    /// Posts the segment's receives, and says whether they are all posted.
    ///
    /// # Safety
    /// `segment` must be the one that has begun, and its memory still lent to the pipeline.
    pub unsafe fn post_receives(&mut self, segment: &Segment, peers: &Peers) -> Result<bool> {
        while let Some(&step) = self.steps.get(self.posted) {
            if let Step::Receive(Message { peer: rank, place, len, .. }) = step {
                let (address, registration) = self.locate(segment, place);
                let (peer, [_, region]) = peers.with(rank, registration);
                let buffer = buffer(address, len, segment.tag, region);
                // SAFETY: the schedule gives each receive a place of its own within the segment or
                // the lane's scratch, and both are held until it finishes or the peers are closed.
                let request = unsafe { peer.receiver.receive(&[buffer]) };
                let request = request.context(|| format!("cannot receive from rank {rank}"))?;
                let Some(request) = request else { return Ok(false) };
                self.progress[self.posted] = Progress::Posted(request);
            }
            self.posted += 1;
        }
        Ok(true)
    }

    /// Does what can be done now, and says whether the segment is over.
    ///
    /// # Safety
    /// As for [`post_receives`](Self::post_receives).
    pub unsafe fn advance(&mut self, segment: &Segment, peers: &Peers) -> Result<bool> {
        // SAFETY: the segment's memory is lent, as both functions require.
        while self.next < self.steps.len() && unsafe { self.take_step(segment, peers) }? {
            self.next += 1;
        }
        for index in 0..self.next {
            if self.unfinished_sends == 0 {
                break;
            }
            if let (Step::Send(message), Progress::Posted(request)) =
                (self.steps[index], self.progress[index])
            {
                let (peer, _) = peers.with(message.peer, Registration::SCRATCH);
                let done = peer.sender.test(request, &mut [0; MAX_GROUP]);
                if done.context(|| format!("cannot send to rank {}", message.peer))?.is_some() {
                    self.progress[index] = Progress::Finished;
                    self.unfinished_sends -= 1;
                }
            }
        }
        Ok(self.next == self.steps.len() && self.unfinished_sends == 0)
    }

    /// Says whether the step after it may be taken.
    ///
    /// # Safety
    /// As for [`post_receives`](Self::post_receives).
    unsafe fn take_step(&mut self, segment: &Segment, peers: &Peers) -> Result<bool> {
        let at = |place| pointer(self.locate(segment, place).0);
        match self.steps[self.next] {
            Step::Send(Message { peer: rank, place, len, .. }) => {
                let (address, registration) = self.locate(segment, place);
                let (peer, [region, _]) = peers.with(rank, registration);
                // SAFETY: the schedule never writes what it has sent, and the memory is held until
                // the send finishes or the peers are closed.
                let request =
                    unsafe { peer.sender.send(&buffer(address, len, segment.tag, region)) };
                let Some(request) = request.context(|| format!("cannot send to rank {rank}"))?
                else {
                    // The peer's own send may be waiting for a credit, which only a poll gives it.
                    for later in self.next..self.posted {
                        self.has_received(later, peers)?;
                    }
                    return Ok(false);
                };
                self.progress[self.next] = Progress::Posted(request);
                self.unfinished_sends += 1;
            }
            Step::Receive(_) => return self.has_received(self.next, peers),
            Step::Reduce { to, left, right, len, .. } => {
                let AllReduce { datatype, operator, .. } = segment.call;
                let how = Reduction { datatype, operator, ranks: 1 };
                // SAFETY: the operands have arrived, and `to` is one of them or apart from both.
                unsafe { reduce_as_nccl(how, at(to), at(left), at(right), len) };
            }
            // SAFETY: the input and the output hold the segment, and do not overlap.
            Step::Copy { to, from, len } => unsafe {
                at(to).copy_from_nonoverlapping(at(from), len)
            },
        }
        Ok(true)
    }

    /// Polls the step at `index` if it is a receive, and says whether it has finished.
    fn has_received(&mut self, index: usize, peers: &Peers) -> Result<bool> {
        let (Step::Receive(Message { peer: rank, len, .. }), Progress::Posted(request)) =
            (self.steps[index], self.progress[index])
        else {
            return Ok(self.progress[index] == Progress::Finished);
        };
        let mut sizes = [0; MAX_GROUP];
        let done = peers.with(rank, Registration::SCRATCH).0.receiver.test(request, &mut sizes);
        if done.context(|| format!("cannot receive from rank {rank}"))?.is_none() {
            return Ok(false);
        }
        if sizes[0] != len {
            return Err(error!(
                Usage,
                "rank {rank} sent {} bytes instead of {len}; make the same calls in the same order \
                 on every rank",
                sizes[0]
            ));
        }
        self.progress[index] = Progress::Finished;
        Ok(true)
    }
}
