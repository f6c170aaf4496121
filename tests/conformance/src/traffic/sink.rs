//! The receiving half, which does the checking.

use super::{Arena, DEPTH, Failure, GAP, Message, Plan, UNREPORTED};
use crate::Pattern;
use std::collections::VecDeque;
use std::ops::Range;
use weft_core::transport::{Buffer, Connection, MAX_GROUP, Receiver, Request};
use weft_core::{MemoryKind, Result};

/// A receive in flight or, once its sizes are known, its flush.
#[derive(Clone)]
struct Pending {
    group: Range<usize>,
    request: Request,
    sizes: Option<[usize; MAX_GROUP]>,
}

/// Receives and checks the messages of a plan.
pub struct Sink {
    /// What it expects.
    pub plan: Plan,
    /// Where to.
    pub arena: Arena,
    /// It receives the groups that start before this message: one lap, to begin with.
    pub limit: usize,
    /// The most receives in flight.
    pub depth: usize,
    /// Checks each message at the moment that its receive is reported done.
    pub checks_at_completion: bool,
    /// Blanks each buffer as soon as its receive is done, so that a later write shows.
    pub reuses_buffers: bool,
    /// Fails if `test` gives a wrong size or none.
    pub checks_sizes: bool,
    /// Counts a receive as done only after a flush, as NCCL does with GPU memory.
    pub flushes: bool,
    /// The size that `test` last gave for each message of a lap.
    pub sizes: Vec<Option<usize>>,
    /// The messages that have a buffer posted, or had one.
    pub posted: usize,
    /// Those that have arrived.
    pub done: usize,
    /// Their bytes.
    pub bytes: u64,
    next_group: usize,
    pending: VecDeque<Pending>,
}

impl Sink {
    /// Registers memory of `kind` with `receiver`, which all later calls must be given.
    pub fn new(receiver: &dyn Connection, plan: Plan, kind: MemoryKind) -> Result<Self> {
        let arena = Arena::new(receiver, plan.bytes, kind)?;
        // SAFETY: nothing is posted yet.
        unsafe { arena.fill(Pattern::BLANK) };
        Ok(Self {
            arena,
            limit: plan.messages.len(),
            depth: DEPTH,
            checks_at_completion: true,
            reuses_buffers: true,
            checks_sizes: true,
            flushes: false,
            sizes: vec![None; plan.messages.len()],
            posted: 0,
            done: 0,
            bytes: 0,
            next_group: 0,
            pending: VecDeque::with_capacity(DEPTH),
            plan,
        })
    }

    /// Offers receives until the receiver declines, and polls the oldest until one is not done.
    /// Returns how many messages have arrived.
    pub fn advance(&mut self, receiver: &dyn Receiver) -> Result<usize, Failure> {
        while self.offer(receiver)? {}
        while self.poll(receiver, 0)? {}
        Ok(self.done)
    }

    /// Offers the next receive, and returns whether it was taken.
    pub fn offer(&mut self, receiver: &dyn Receiver) -> Result<bool, Failure> {
        let group = self.posted..self.posted + self.plan.groups[self.next_group].len();
        if group.start >= self.limit
            || self.pending.len() >= self.depth
            || self.is_pending(group.start)
        {
            return Ok(false);
        }
        let mut buffers = [Buffer::EMPTY; MAX_GROUP];
        for (number, buffer) in group.clone().zip(&mut buffers) {
            if number >= self.plan.messages.len() {
                self.check_idle(number)?;
            }
            let (Message { room, tag, .. }, offset) = self.plan.place(number);
            *buffer = self.arena.buffer(offset, room, tag);
        }
        // SAFETY: the ranges are these messages' alone, and outlive their registration.
        let posted = unsafe { receiver.receive(&buffers[..group.len()]) };
        let Some(request) = posted? else { return Ok(false) };
        (self.posted, self.next_group) =
            (group.end, (self.next_group + 1) % self.plan.groups.len());
        self.pending.push_back(Pending { group, request, sizes: None });
        Ok(true)
    }

    /// Polls one receive, counting from the oldest and wrapping around, and returns whether it
    /// was done.
    pub fn poll(&mut self, receiver: &dyn Receiver, which: usize) -> Result<bool, Failure> {
        let Some(which) = which.checked_rem(self.pending.len()) else { return Ok(false) };
        let Pending { group, request, sizes } = self.pending[which].clone();
        let mut reported = [UNREPORTED; MAX_GROUP];
        if receiver.test(request, &mut reported)?.is_none() {
            return Ok(false);
        }
        if self.flushes
            && sizes.is_none()
            && let Some(request) = self.flush(receiver, group.clone())?
        {
            self.pending[which] = Pending { group, request, sizes: Some(reported) };
            return Ok(false);
        }
        let sizes = sizes.unwrap_or(reported);
        self.pending.remove(which);
        for (number, size) in group.zip(sizes) {
            let (size, (message, offset)) =
                (Some(size).filter(|&size| size != UNREPORTED), self.plan.place(number));
            self.sizes[self.plan.slot(number)] = size;
            self.done += 1;
            self.bytes += message.len as u64;
            if self.checks_sizes {
                self.plan.check_size(number, size)?;
            }
            if self.checks_at_completion {
                self.verify(number)?;
            }
            if self.reuses_buffers {
                // SAFETY: the receive is done.
                unsafe { self.arena.pages.bytes(offset, message.len) }.fill(Pattern::BLANK);
            }
        }
        Ok(true)
    }

    fn flush(&self, receiver: &dyn Receiver, group: Range<usize>) -> Result<Option<Request>> {
        let filled = group.map(|number| {
            let (Message { len, tag, .. }, offset) = self.plan.place(number);
            self.arena.buffer(offset, len, tag)
        });
        // SAFETY: the ranges outlive their registration.
        unsafe { receiver.flush(&filled.collect::<Vec<_>>()) }
    }

    /// Whether a receive in flight uses the buffer of message `number`.
    fn is_pending(&self, number: usize) -> bool {
        let mut pending = self.pending.iter().flat_map(|pending| pending.group.clone());
        pending.any(|other| self.plan.slot(other) == self.plan.slot(number))
    }

    /// The distance into `range` of the first byte that is not blank.
    ///
    /// # Safety
    /// The transport must have no right to write there.
    pub unsafe fn first_written(&self, range: Range<usize>) -> Option<usize> {
        const BLANKS: [u8; 4096] = [Pattern::BLANK; _];
        // SAFETY: the transport may not write to `range` while it is read.
        let bytes = unsafe { self.arena.pages.bytes(range.start, range.len()) };
        let run = bytes.chunks(BLANKS.len()).position(|run| *run != BLANKS[..run.len()])?;
        (run * BLANKS.len()..bytes.len()).find(|&at| bytes[at] != Pattern::BLANK)
    }

    fn check_idle(&self, number: usize) -> Result<(), Failure> {
        let (Message { room, .. }, offset) = self.plan.place(number);
        // SAFETY: the callers have checked that no receive uses the buffer.
        let Some(at) = (unsafe { self.first_written(offset..offset + room) }) else {
            return Ok(());
        };
        Err(Failure::Wrong(format!(
            "byte {at} of a buffer of {room} was written after its receive"
        )))
    }

    /// Fails if a buffer that is reused has been written since its receive ended.
    pub fn check_idle_buffers(&self) -> Result<(), Failure> {
        let mut idle = (0..self.plan.messages.len()).filter(|&number| !self.is_pending(number));
        idle.try_for_each(|number| self.check_idle(number))
    }

    /// Gives up the receives in flight and blanks their buffers, which count as idle from then on.
    /// Fails if one held bytes that its sender wrote after the send had ended.
    ///
    /// # Safety
    /// The arena must be deregistered, or the receiver closed.
    pub unsafe fn abandon(&mut self) -> Result<(), Failure> {
        self.pending.clear();
        // SAFETY: the arena is deregistered or the receiver closed, so the transport cannot reach
        // it.
        let bytes = unsafe { self.arena.pages.bytes(0, self.plan.bytes) };
        let holds_reused = bytes.contains(&Pattern::REUSED);
        bytes.fill(Pattern::BLANK);
        match holds_reused {
            true => Err(Failure::Wrong("memory that the sender had taken back arrived".into())),
            false => Ok(()),
        }
    }

    /// Checks message `number`, whose receive is done, and the bytes around it.
    pub fn verify(&self, number: usize) -> Result<(), Failure> {
        let (Message { len, room, tag, .. }, offset) = self.plan.place(number);
        let wrong =
            |fault| Failure::Wrong(format!("message {number} ({len} bytes, tag {tag}): {fault}"));
        // SAFETY: its receive is done, and no message lies in the gaps.
        let (bytes, before, after) = unsafe {
            (
                self.arena.pages.bytes(offset, len),
                self.first_written(offset - GAP..offset),
                self.first_written(offset + len..offset + room.max(len) + GAP),
            )
        };
        if let Some(at) = self.plan.pattern(number).first_difference(bytes) {
            return Err(wrong(self.explain(number, bytes, at)));
        }
        if let Some(at) = after {
            let place = if len + at < room { "message, inside its buffer" } else { "buffer" };
            return Err(wrong(format!("a write past the end of the {place}")));
        }
        before.map_or(Ok(()), |_| Err(wrong("a write before the start of the buffer".into())))
    }

    /// Says what is in the buffer of message `number`, whose byte `at` is wrong.
    fn explain(&self, number: usize, bytes: &[u8], at: usize) -> String {
        let (plan, lap) = (&self.plan, self.plan.messages.len());
        let head = &bytes[..bytes.len().min(16)];
        let holds = |&other: &usize| {
            head.len() >= 4 && plan.pattern(other).first_difference(head).is_none()
        };
        let tag = |number| plan.place(number).0.tag;
        match ((number.saturating_sub(lap)..number + lap).find(holds), bytes[at]) {
            (Some(other), _) if tag(other) != tag(number) => {
                format!("its buffer holds the message for tag {}", tag(other))
            }
            (Some(other), _) if other != number => {
                format!("out of order: its buffer holds message {other}")
            }
            (_, Pattern::BLANK) => format!("byte {at} had not arrived when the receive was done"),
            (_, Pattern::REUSED) => format!("byte {at} was read after its send was done"),
            (_, found) => {
                let expected = plan.pattern(number).byte(at);
                format!("wrong bytes: {found:#04x} at offset {at}, not {expected:#04x}")
            }
        }
    }
}
