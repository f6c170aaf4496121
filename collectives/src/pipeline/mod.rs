//! All-reduces in host memory that never wait, several at a time, as NCCL's CollNet asks for them.
//!
//! A pipeline has no thread: it advances when it is called. Each call is cut into segments, which
//! take a `lane` each, oldest first, and run the `halving` schedule over the `peers`. Every rank
//! admits segments and posts their receives in the same order, so the oldest can always finish.

mod lane;
mod peers;
mod setup;

pub use peers::Registration;
pub use setup::Member;

use crate::call::{DataType, Operator};
use crate::schedule::halving;
use lane::{Lane, Segment};
use peers::Peers;
use setup::Deadline;
use std::collections::VecDeque;
use std::ops::Range;
use weft_core::transport::{Listener, MAX_RECEIVES};
use weft_core::{Context, Error, LINE, Result, error};

/// Long enough that messages' fixed costs hardly count, and short enough to stay in a core's cache.
/// All ranks must use the same.
const SEGMENT: usize = 256 << 10;
const LANES: usize = 8;
const LANE_SCRATCH: usize = halving::scratch(SEGMENT);
const _: () = assert!(halving::MAX_RECEIVES_FROM_PEER * LANES <= MAX_RECEIVES);

/// Registered memory that is lent to a call.
#[derive(Clone, Copy, Debug)]
pub struct Lent {
    /// The exposed address of its first byte.
    pub address: usize,
    /// A registration that covers it.
    pub registration: Registration,
}

/// One call. Every rank must make the same ones in the same order.
#[derive(Clone, Copy, Debug)]
pub struct AllReduce {
    /// This rank's contribution.
    pub input: Lent,
    /// Where the result goes. It must not overlap the input.
    pub output: Lent,
    /// The elements in each.
    pub count: usize,
    /// Their type.
    pub datatype: DataType,
    /// Any but the average. As in NCCL, a maximum or minimum passes over NaNs.
    pub operator: Operator,
}

impl AllReduce {
    fn len(&self) -> usize {
        self.count.saturating_mul(self.datatype.size())
    }

    fn extent(&self, lent: Lent) -> Range<usize> {
        lent.address..lent.address.saturating_add(self.len())
    }
}

/// Names a call until it is tested done: an index below [`Ticket::LIMIT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub usize);

impl Ticket {
    /// The calls that a pipeline holds at once.
    pub const LIMIT: usize = 128;
}

struct Pending {
    call: AllReduce,
    /// The bytes that have been given a lane, and those whose result is in the output.
    admitted: usize,
    reduced: usize,
}

/// One rank's end of a group. Dropping it abandons its calls, and ends all access to their memory.
pub struct Pipeline {
    rank: usize,
    ranks: usize,
    peers: Peers,
    /// By ticket.
    calls: Vec<Option<Pending>>,
    /// The calls that have bytes left to admit, oldest first.
    waiting: VecDeque<Ticket>,
    /// Oldest first.
    running: Vec<(Lane, Segment)>,
    /// The last is the one most recently used, whose scratch is in the cache.
    idle: Vec<Lane>,
    next_tag: i32,
    failure: Option<Error>,
}

impl Pipeline {
    /// Joins a group, and blocks until every rank has or the member's timeout has passed.
    /// `listener` is the one whose handle this rank has published.
    pub fn connect(member: &Member<'_>, listener: Box<dyn Listener>) -> Result<Self> {
        let (rank, ranks) = (member.rank, member.handles.len());
        if rank >= ranks {
            return Err(error!(Argument, "there is no rank {rank} in a group of {ranks}"));
        }
        Self::join(member, listener)
            .context(|| format!("rank {rank} cannot join a group of {ranks}"))
    }

    fn join(member: &Member<'_>, listener: Box<dyn Listener>) -> Result<Self> {
        let deadline = Deadline::after(member.timeout);
        let peers = member.connect(listener, &deadline)?;
        let count = peers.len();
        let peers = Peers::new(peers, LANES * LANE_SCRATCH + 2 * LINE)?;
        let scratch = |lane: usize| peers.scratch_start() + lane * LANE_SCRATCH;
        let spare = scratch(LANES);
        let mut pipeline = Self {
            rank: member.rank,
            ranks: member.handles.len(),
            calls: (0..Ticket::LIMIT).map(|_| None).collect(),
            waiting: VecDeque::with_capacity(Ticket::LIMIT),
            running: Vec::with_capacity(LANES),
            idle: (0..LANES).map(|lane| Lane::new(scratch(lane), count)).collect(),
            next_tag: 0,
            failure: None,
            peers,
        };
        // No rank finishes this call unless all have connected, so none goes on without another.
        // SAFETY: the two spare lines lie in the scratch, beyond every lane's part.
        unsafe { crate::device::pointer(spare).write(0) };
        let [input, output] = [spare, spare + LINE]
            .map(|address| Lent { address, registration: Registration::SCRATCH });
        let call =
            AllReduce { input, output, count: 1, datatype: DataType::U8, operator: Operator::Sum };
        let ticket = pipeline.enqueue(call).expect("a new pipeline has room");
        deadline.wait(|| Ok(pipeline.test(ticket)?.is_some()))?;
        Ok(pipeline)
    }

    /// Makes `len` bytes of host memory usable in calls.
    ///
    /// # Safety
    /// The memory must stay mapped until it is deregistered or the pipeline is dropped.
    pub unsafe fn register(&mut self, address: *mut u8, len: usize) -> Result<Registration> {
        self.check()?;
        let start = address.expose_provenance();
        let end = start.checked_add(len);
        let end = end
            .ok_or_else(|| error!(Argument, "{len} bytes at {address:p} pass the end of memory"))?;
        // SAFETY: the caller keeps the memory mapped for as long as it is registered.
        unsafe { self.peers.register(start..end) }
    }

    /// Ends a registration. If an unfinished call uses any of its memory, under whichever
    /// registration, the pipeline fails and touches no memory again.
    pub fn deregister(&mut self, registration: Registration) -> Result<()> {
        let extent = self.peers.extent(registration)?;
        let is_hit = |Pending { call, reduced, .. }: &Pending| {
            let uses = |lent| overlap(&call.extent(lent), &extent);
            *reduced < call.len() && (uses(call.input) || uses(call.output))
        };
        if self.calls.iter().flatten().any(is_hit) {
            self.fail(error!(Usage, "memory was deregistered with an all-reduce pending on it"));
        }
        self.peers.deregister(registration)
    }

    /// Starts a call. `None` means that [`Ticket::LIMIT`] are held, and one must be tested done.
    ///
    /// # Safety
    /// Nothing else may write the input or use the output until the call is tested done or has
    /// failed, their memory is deregistered, or the pipeline is dropped.
    pub unsafe fn start(&mut self, call: AllReduce) -> Result<Option<Ticket>> {
        self.check()?;
        self.validate(&call)?;
        let ticket = self.enqueue(call);
        self.advance()?;
        Ok(ticket)
    }

    /// Advances every call. Once that of `ticket` is done, frees it and returns its length in bytes.
    pub fn test(&mut self, ticket: Ticket) -> Result<Option<usize>> {
        if self.calls.get(ticket.0).is_none_or(Option::is_none) {
            return Err(error!(Usage, "an all-reduce was tested after it was done"));
        }
        if let Some(len) = self.finish(ticket) {
            return Ok(Some(len));
        }
        self.advance()?;
        Ok(self.finish(ticket))
    }

    fn finish(&mut self, ticket: Ticket) -> Option<usize> {
        let done = self.calls[ticket.0].take_if(|pending| pending.reduced == pending.call.len());
        done.map(|pending| pending.reduced)
    }

    fn validate(&self, call: &AllReduce) -> Result<()> {
        if call.operator == Operator::Average {
            return Err(error!(Argument, "a pipeline cannot average; sum, and then divide"));
        }
        if call.count == 0 {
            return Ok(());
        }
        for lent in [call.input, call.output] {
            let (registered, used) = (self.peers.extent(lent.registration)?, call.extent(lent));
            if used.start < registered.start || used.end > registered.end {
                return Err(error!(
                    Argument,
                    "the buffer at {used:#x?} is not within its registration at {registered:#x?}"
                ));
            }
        }
        if overlap(&call.extent(call.input), &call.extent(call.output)) {
            return Err(error!(Argument, "the input overlaps the output; use separate buffers"));
        }
        Ok(())
    }

    fn enqueue(&mut self, call: AllReduce) -> Option<Ticket> {
        let ticket = Ticket(self.calls.iter().position(Option::is_none)?);
        self.calls[ticket.0] = Some(Pending { call, admitted: 0, reduced: 0 });
        self.waiting.extend((call.count > 0).then_some(ticket));
        Some(ticket)
    }

    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    #[cold]
    fn fail(&mut self, cause: Error) {
        self.peers.close();
        self.failure.get_or_insert(cause);
    }

    fn advance(&mut self) -> Result<()> {
        self.check()?;
        self.admit();
        let (rank, ranks) = (self.rank, self.ranks);
        let outcome =
            self.run().context(|| format!("an all-reduce failed on rank {rank} of {ranks}"));
        outcome.inspect_err(|cause| self.fail(cause.clone()))
    }

    /// Gives the idle lanes to the oldest bytes that wait.
    fn admit(&mut self) {
        while let Some(&ticket) = self.waiting.front()
            && let Some(mut lane) = self.idle.pop()
        {
            let pending = self.calls[ticket.0].as_mut().expect("a call that waits is held");
            let (call, start) = (pending.call, pending.admitted);
            pending.admitted = call.len().min(start + SEGMENT);
            if pending.admitted == call.len() {
                self.waiting.pop_front();
            }
            let segment =
                Segment { ticket, call, bytes: start..pending.admitted, tag: self.next_tag };
            self.next_tag = self.next_tag.wrapping_add(1) & i32::MAX;
            lane.begin(self.rank, self.ranks, &segment);
            self.running.push((lane, segment));
        }
    }

    fn run(&mut self) -> Result<()> {
        for (lane, segment) in &mut self.running {
            // SAFETY: the segment's call is unfinished and has not failed, so its memory is lent.
            if !unsafe { lane.post_receives(segment, &self.peers) }? {
                // A later segment must not take the room that this one is waiting for.
                break;
            }
        }
        let mut index = 0;
        while let Some((lane, segment)) = self.running.get_mut(index) {
            // SAFETY: the segment's call is unfinished and has not failed, so its memory is lent.
            if !unsafe { lane.advance(segment, &self.peers) }? {
                index += 1;
                continue;
            }
            let (lane, segment) = self.running.remove(index);
            let pending = self.calls[segment.ticket.0].as_mut().expect("a running call is held");
            pending.reduced += segment.bytes.len();
            self.idle.push(lane);
        }
        Ok(())
    }
}

fn overlap(first: &Range<usize>, second: &Range<usize>) -> bool {
    first.start < second.end && second.start < first.end
}
