//! The sending half.

use super::{Arena, DEPTH, Failure, Plan, UNREPORTED};
use crate::Pattern;
use std::collections::VecDeque;
use weft_core::transport::{Connection, MAX_GROUP, Request, Sender};
use weft_core::{MemoryKind, Result};

/// The sends of one tag.
struct Stream {
    tag: i32,
    /// The number of its next message.
    next: usize,
    is_written: bool,
    posted: VecDeque<(usize, Request)>,
}

/// Sends the messages of a plan.
pub struct Source {
    /// What it sends.
    pub plan: Plan,
    /// Where from.
    pub arena: Arena,
    /// It sends the messages before this number: one lap, to begin with.
    pub limit: usize,
    /// The most sends in flight for each tag.
    pub depth: usize,
    /// Overwrites each buffer as soon as its send is done.
    pub reuses_buffers: bool,
    /// Fails if `test` gives a wrong size or none.
    pub checks_sizes: bool,
    /// The size that `test` last gave for each message of a lap.
    pub sizes: Vec<Option<usize>>,
    /// The sends that have been posted.
    pub posted: usize,
    /// Those that are done.
    pub done: usize,
    /// The tags that come last in the plan are sent first.
    streams: Vec<Stream>,
}

impl Source {
    /// Registers memory of `kind` with `sender`, which all later calls must be given.
    pub fn new(sender: &dyn Connection, plan: Plan, kind: MemoryKind) -> Result<Self> {
        let mut streams = Vec::<Stream>::new();
        for (next, message) in plan.messages.iter().enumerate() {
            if streams.iter().all(|stream| stream.tag != message.tag) {
                let posted = VecDeque::with_capacity(DEPTH);
                streams.insert(0, Stream { tag: message.tag, next, is_written: false, posted });
            }
        }
        Ok(Self {
            arena: Arena::new(sender, plan.bytes, kind)?,
            limit: plan.messages.len(),
            depth: DEPTH,
            reuses_buffers: true,
            checks_sizes: true,
            sizes: vec![None; plan.messages.len()],
            posted: 0,
            done: 0,
            streams,
            plan,
        })
    }

    /// Offers sends until the sender declines, and polls the oldest of each tag until one is not
    /// done. Returns how many are.
    pub fn advance(&mut self, sender: &dyn Sender) -> Result<usize, Failure> {
        for stream in 0..self.streams.len() {
            while self.offer(sender, stream)? {}
            while self.poll(sender, stream, 0)? {}
        }
        Ok(self.done)
    }

    /// Offers the next send of one tag, and returns whether it was taken. The choice of `stream`
    /// wraps around.
    pub fn offer(&mut self, sender: &dyn Sender, stream: usize) -> Result<bool> {
        let (plan, streams) = (&self.plan, self.streams.len());
        let stream = &mut self.streams[stream % streams];
        let number = stream.next;
        let is_in_use = stream.posted.iter().any(|sent| plan.slot(sent.0) == plan.slot(number));
        if number >= self.limit || stream.posted.len() >= self.depth || is_in_use {
            return Ok(false);
        }
        let (message, offset) = plan.place(number);
        if !std::mem::replace(&mut stream.is_written, true) {
            // SAFETY: no send of this range is in flight.
            plan.pattern(number).write(unsafe { self.arena.pages.bytes(offset, message.len) });
        }
        // SAFETY: the range is this message's alone, and outlives its registration.
        let posted = unsafe { sender.send(&self.arena.buffer(offset, message.len, stream.tag)) };
        let Some(request) = posted? else { return Ok(false) };
        stream.posted.push_back((number, request));
        (stream.next, stream.is_written) = (number + 1, false);
        while plan.place(stream.next).0.tag != stream.tag {
            stream.next += 1;
        }
        self.posted += 1;
        Ok(true)
    }

    /// Polls one send of one tag, counting from the oldest, and returns whether it was done. Both
    /// choices wrap around.
    pub fn poll(
        &mut self,
        sender: &dyn Sender,
        stream: usize,
        which: usize,
    ) -> Result<bool, Failure> {
        let streams = self.streams.len();
        let posted = &mut self.streams[stream % streams].posted;
        let Some(which) = which.checked_rem(posted.len()) else { return Ok(false) };
        let ((number, request), mut sizes) = (posted[which], [UNREPORTED; MAX_GROUP]);
        if sender.test(request, &mut sizes)?.is_none() {
            return Ok(false);
        }
        posted.remove(which);
        self.done += 1;
        let size = Some(sizes[0]).filter(|&size| size != UNREPORTED);
        self.sizes[self.plan.slot(number)] = size;
        if self.reuses_buffers {
            let (message, offset) = self.plan.place(number);
            // SAFETY: the send is done.
            unsafe { self.arena.pages.bytes(offset, message.len) }.fill(Pattern::REUSED);
        }
        if self.checks_sizes {
            self.plan.check_size(number, size)?;
        }
        Ok(true)
    }
}
