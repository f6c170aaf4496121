//! The messages of a flow's receiving end.

use super::backlog::Backlog;
use super::end::{Activity, Fault, Unfinished, violation};
use super::parts::{Allowance, Assembly, LAST};
use super::receive_buffer::{BufferStage, ReceiveBuffer};
use super::window::{BUFFERS, cost, entry, window};
use crate::buffer::UserBuffer;
use crate::ids::SlotId;
use crate::wire::record::{Eager, FlowRecord};
use crate::wire::stamp::{Stamp, all_pieces};
use std::collections::VecDeque;
use weft_core::transport::{MAX_GROUP, MAX_RECEIVES, Request};
use weft_core::{Result, error};

/// After this many eager messages in a row, credits cost more than they save.
const EAGER_STREAK: u32 = 8;

/// Beside this many bytes, the cost of a note of their own is slight.
const WORTH_A_NOTE: usize = 512 << 10;

/// How soon the sender needs a note.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// At most an acknowledgement is owed, which can wait for another record.
    None,
    /// The sender has credits to work on, and the caller has receives to test, so a few more
    /// records may gather first.
    Soon,
    Now,
}

/// The buffers of one receive.
#[derive(Clone, Copy, Default)]
struct Group {
    first: u64,
    /// Zero while the group is free.
    buffers: u8,
    open: u8,
}

pub struct Inbound {
    eager_limit: usize,
    window: u64,
    /// `None` while the flow has no tables.
    buffers: Option<Box<[ReceiveBuffer; BUFFERS]>>,
    groups: [Group; MAX_RECEIVES],
    /// A bit for each group.
    free_groups: u32,
    // Buffer numbers: `base <= first_open <= posted`.
    base: u64,
    first_open: u64,
    posted: u64,
    /// The open buffers before this one have been credited in this epoch.
    credited: u64,
    is_crediting: bool,
    eager_streak: u32,
    /// Eager messages that came before their buffers.
    unexpected: Backlog,
    assembly: Assembly,
    seen: u64,
    matched: u64,
    /// The cost of what has been seen since the last acknowledgement, or matched if that is more.
    unacknowledged: u64,
    acknowledged_match: u64,
    /// The buffers filled by puts that the sender has not been told of.
    unreported: VecDeque<u64>,
    unreported_bytes: usize,
    /// One past the newest buffer that puts have filled.
    filled_by_puts: u64,
    slots_held: usize,
    /// The buffers that have got the slot that the sender asked for, which it has yet to hear.
    granted: VecDeque<u64>,
}

/// Borrows only the table, where [`Inbound::buffer`] borrows all.
#[inline(always)]
fn lookup(table: &mut Option<Box<[ReceiveBuffer; BUFFERS]>>, buffer: u64) -> &mut ReceiveBuffer {
    &mut table.as_mut().expect("a flow with a buffer has tables")[entry(buffer)]
}

impl Inbound {
    /// With no tables, and no room for a buffer or a message.
    pub fn new(eager_limit: usize, first_sequence: u64) -> Self {
        Self {
            eager_limit,
            window: window(eager_limit) as u64,
            buffers: None,
            groups: Default::default(),
            free_groups: u32::MAX,
            base: first_sequence,
            first_open: first_sequence,
            posted: first_sequence,
            credited: first_sequence,
            is_crediting: false,
            eager_streak: 0,
            unexpected: Backlog::new(0),
            assembly: Assembly::default(),
            seen: first_sequence,
            matched: first_sequence,
            unacknowledged: 0,
            acknowledged_match: first_sequence,
            unreported: VecDeque::new(),
            unreported_bytes: 0,
            filled_by_puts: 0,
            slots_held: 0,
            granted: VecDeque::new(),
        }
    }

    #[inline]
    pub fn has_tables(&self) -> bool {
        self.buffers.is_some()
    }

    pub fn allocate_tables(&mut self) {
        self.buffers = Some(Box::new([ReceiveBuffer::FREE; _]));
        self.unexpected = Backlog::new(self.window as usize);
        self.unreported.reserve_exact(BUFFERS);
        self.granted.reserve_exact(BUFFERS);
    }

    pub fn free_tables(&mut self) {
        self.buffers = None;
        self.unexpected = Backlog::new(0);
        self.assembly = Assembly::default();
        self.unreported = VecDeque::new();
        self.granted = VecDeque::new();
    }

    /// Whether the tables hold nothing, and the sender has heard all.
    pub fn is_empty(&self) -> bool {
        let has_news = self.owes_acknowledgement() || !self.unreported.is_empty();
        self.free_groups == u32::MAX
            && !self.holds_messages()
            && self.assembly.is_empty()
            && !has_news
    }

    #[inline]
    pub fn buffer(&mut self, buffer: u64) -> &mut ReceiveBuffer {
        lookup(&mut self.buffers, buffer)
    }

    /// Starts a receive of `buffers` buffers, each of which [`add`](Self::add) must then supply.
    #[inline]
    pub fn begin(&mut self, buffers: usize) -> Option<Request> {
        if self.free_groups == 0 || (self.posted - self.base) as usize + buffers > BUFFERS {
            return None;
        }
        let index = self.free_groups.trailing_zeros();
        self.free_groups &= !(1 << index);
        self.groups[index as usize] =
            Group { first: self.posted, buffers: buffers as u8, open: buffers as u8 };
        Some(Request(index as u16))
    }

    #[inline(always)]
    pub fn add(&mut self, request: Request, memory: UserBuffer, tag: i32) -> Result<(), Fault> {
        let (buffer, group) = (self.posted, request.0 as u8);
        *self.buffer(buffer) =
            ReceiveBuffer { stage: BufferStage::Open, group, tag, memory, ..ReceiveBuffer::FREE };
        self.posted += 1;
        if self.unexpected.is_empty() { Ok(()) } else { self.match_unexpected(buffer, tag) }
    }

    #[inline(never)]
    fn match_unexpected(&mut self, buffer: u64, tag: i32) -> Result<(), Fault> {
        if let Some(early) = self.unexpected.claim(tag) {
            let len = early.payload.len();
            lookup(&mut self.buffers, buffer).fill(early.payload)?;
            self.unexpected.trim();
            self.complete_eager(buffer, len);
            self.unacknowledged = self.unacknowledged.max(self.matched - self.acknowledged_match);
        }
        Ok(())
    }

    /// Frees `request` and reports its sizes, if it is done.
    #[inline(always)]
    pub fn finish(
        &mut self,
        request: Request,
        sizes: &mut [usize; MAX_GROUP],
    ) -> Result<Option<usize>> {
        let group = self.groups.get_mut(usize::from(request.0)).filter(|group| group.buffers > 0);
        let group = group.ok_or_else(|| error!(Usage, "a receive was tested after it was done"))?;
        if group.open > 0 {
            return Ok(None);
        }
        let (first, count) = (group.first, usize::from(std::mem::take(&mut group.buffers)));
        // Most receives have one buffer, for which a loop would cost more than the work.
        sizes[0] = self.free_buffer(first);
        if count > 1 {
            self.free_buffers(first + 1, &mut sizes[1..count]);
        }
        self.free_groups |= 1 << request.0;
        if first == self.base {
            self.base += count as u64;
            while self.base < self.first_open && self.buffer(self.base).stage == BufferStage::Free {
                self.base += 1;
            }
        }
        Ok(Some(count))
    }

    /// Returns the length of its message.
    #[inline(always)]
    fn free_buffer(&mut self, buffer: u64) -> usize {
        let posted = self.buffer(buffer);
        posted.stage = BufferStage::Free;
        posted.received as usize
    }

    #[inline(never)]
    fn free_buffers(&mut self, first: u64, sizes: &mut [usize]) {
        sizes.iter_mut().zip(first..).for_each(|(size, buffer)| *size = self.free_buffer(buffer));
    }

    /// Returns the slot of the buffer that it completes, if that has one.
    #[inline(always)]
    pub fn handle_eager(&mut self, eager: &Eager<'_>) -> Result<Option<SlotId>, Fault> {
        let len = eager.payload.len();
        if eager.sequence != self.seen as u32 || len > self.eager_limit {
            return Err(violation("an eager message is out of order or too long").into());
        }
        self.seen += 1;
        self.unacknowledged += cost(len);
        self.place(eager)
    }

    #[inline(always)]
    fn place(&mut self, eager: &Eager<'_>) -> Result<Option<SlotId>, Fault> {
        for buffer in eager.from.max(self.first_open)..self.posted {
            let posted = self.buffer(buffer);
            if posted.is_open() && posted.tag == eager.tag {
                posted.fill(eager.payload)?;
                return Ok(self.complete_eager(buffer, eager.payload.len()));
            }
        }
        if eager.from < LAST { self.hold(*eager).map(|()| None) } else { self.handle_part(*eager) }
    }

    #[inline(never)]
    fn handle_part(&mut self, part: Eager<'_>) -> Result<Option<SlotId>, Fault> {
        let Some(message) = self.assembly.add(&part, self.eager_limit)? else { return Ok(None) };
        let placed = self.place(&Eager { from: part.from - LAST, payload: &message, ..part });
        self.assembly.recycle(message);
        // Over a long path, asking for credits again would cost a round trip.
        self.eager_streak = 0;
        placed
    }

    #[inline(never)]
    fn hold(&mut self, eager: Eager<'_>) -> Result<(), Fault> {
        let len = eager.encoded_len();
        if self.unexpected.len() + len > self.window as usize {
            let most = Allowance::largest(self.eager_limit).window;
            if self.unexpected.len() + len > most || !self.unexpected.fits(eager.payload.len()) {
                self.unexpected.compact();
            }
            if self.unexpected.len() + len > most {
                return Err(violation("it sent more than its window").into());
            }
            // Only a sender on a long path needs more than the usual window.
            if self.unexpected.len() + len > self.window as usize {
                self.unexpected.reserve(len);
            }
        }
        self.unexpected.push(&eager);
        Ok(())
    }

    /// Takes a piece of `buffer`, which holds the stamp's slot. Returns that slot if it is free now.
    #[inline]
    pub fn handle_landed(
        &mut self,
        buffer: u64,
        stamp: Stamp,
        len: usize,
    ) -> Result<Option<SlotId>> {
        let posted = lookup(&mut self.buffers, buffer);
        let fits = len <= posted.memory.len() - posted.received as usize;
        if posted.landed & (1 << stamp.piece) != 0 || !fits {
            return Err(violation("a piece came twice, or does not fit its buffer"));
        }
        posted.landed |= 1 << stamp.piece;
        posted.received += len as u32;
        if posted.landed != all_pieces(stamp.pieces) {
            return Ok(None);
        }
        self.unreported_bytes += posted.received as usize;
        self.eager_streak = 0;
        self.unreported.push_back(buffer);
        self.filled_by_puts = self.filled_by_puts.max(buffer + 1);
        Ok(self.complete(buffer))
    }

    pub fn handle_credit_request(&mut self) {
        self.is_crediting = true;
        self.eager_streak = 0;
    }

    /// Returns whether `buffer` has to wait for a slot, and was not waiting already.
    pub fn handle_slot_request(&mut self, buffer: u64) -> bool {
        let posted = self.without_slot(buffer);
        posted.is_some_and(|posted| !std::mem::replace(&mut posted.is_slot_requested, true))
    }

    pub fn awaits_slot(&mut self, buffer: u64) -> bool {
        self.without_slot(buffer).is_some_and(|posted| posted.is_slot_requested)
    }

    fn without_slot(&mut self, buffer: u64) -> Option<&mut ReceiveBuffer> {
        let posted =
            (self.first_open..self.posted).contains(&buffer).then(|| self.buffer(buffer))?;
        (posted.is_open() && posted.slot.is_none()).then_some(posted)
    }

    #[inline]
    pub fn slots_held(&self) -> usize {
        self.slots_held
    }

    /// For a buffer that is being credited.
    #[inline]
    pub fn assign_slot(&mut self, buffer: u64, slot: SlotId) {
        self.buffer(buffer).slot = Some(slot);
        self.slots_held += 1;
    }

    /// For a buffer that [awaits one](Self::awaits_slot). It is credited again.
    pub fn grant_slot(&mut self, buffer: u64, slot: SlotId) {
        self.assign_slot(buffer, slot);
        self.granted.push_back(buffer);
    }

    /// Gives up the slots of the open buffers.
    pub fn take_slots(&mut self) -> impl Iterator<Item = SlotId> {
        self.slots_held = 0;
        self.buffers
            .iter_mut()
            .flat_map(|table| table.iter_mut())
            .filter_map(|posted| posted.slot.take())
    }

    #[inline(always)]
    fn complete_eager(&mut self, buffer: u64, len: usize) -> Option<SlotId> {
        self.matched += cost(len);
        self.eager_streak = self.eager_streak.saturating_add(1);
        self.complete(buffer)
    }

    #[inline(always)]
    fn complete(&mut self, buffer: u64) -> Option<SlotId> {
        let posted = lookup(&mut self.buffers, buffer);
        posted.stage = BufferStage::Complete;
        self.groups[usize::from(posted.group)].open -= 1;
        let slot = posted.slot.take().inspect(|_| self.slots_held -= 1);
        if buffer == self.first_open {
            self.first_open += 1;
            while self.first_open < self.posted && !self.buffer(self.first_open).is_open() {
                self.first_open += 1;
            }
        }
        slot
    }

    #[inline(always)]
    pub fn urgency(&self) -> Urgency {
        if !self.posting_makes_news() && self.unreported.is_empty() {
            // The window holds several of the longest messages, so the sender still has room.
            return Urgency::None;
        }
        let credited = self.credited.max(self.first_open);
        let uncredited = if self.is_crediting { self.posted - credited } else { 0 };
        let news = self.unreported.len() as u64 + uncredited;
        if self.unacknowledged + cost(self.eager_limit) > self.window {
            // The sender may be out of replay space.
            Urgency::Now
        } else if news == 0 {
            if self.owes_much() { Urgency::Soon } else { Urgency::None }
        } else if news >= credited - self.first_open || self.unreported_bytes >= WORTH_A_NOTE {
            Urgency::Now
        } else {
            Urgency::Soon
        }
    }

    /// Whether posting a buffer can have given the sender something to hear.
    #[inline]
    pub fn posting_makes_news(&self) -> bool {
        self.is_crediting || self.owes_much()
    }

    /// Whether an acknowledgement is worth a note. The best time for one is when the next buffer
    /// is posted: sent as a message arrives, it would delay the reply to that message.
    #[inline]
    pub fn owes_much(&self) -> bool {
        self.unacknowledged >= self.window / 4
    }

    #[inline]
    pub fn owes_acknowledgement(&self) -> bool {
        self.unacknowledged > 0
    }

    /// Whether the sender has a credit to work on.
    #[inline]
    pub fn has_credits_out(&self) -> bool {
        self.first_open < self.credited
    }

    #[inline]
    pub fn acknowledge(&mut self) -> FlowRecord<'static> {
        (self.unacknowledged, self.acknowledged_match) = (0, self.matched);
        FlowRecord::Ack { seen: self.seen, matched: self.matched }
    }

    #[inline]
    pub fn poll_done(&mut self) -> Option<FlowRecord<'static>> {
        self.unreported_bytes = 0;
        self.unreported.pop_front().map(|buffer| FlowRecord::Done { buffer })
    }

    /// The next buffer to credit. First credits go in order, with no open buffer left out.
    #[inline]
    pub fn poll_credit(&mut self) -> Option<u64> {
        while let Some(buffer) = self.granted.pop_front() {
            if buffer >= self.first_open && self.buffer(buffer).is_open() {
                return Some(buffer);
            }
        }
        if !self.is_crediting {
            return None;
        }
        self.credited = self.credited.max(self.first_open);
        while self.credited < self.posted {
            self.credited += 1;
            if self.buffer(self.credited - 1).is_open() {
                return Some(self.credited - 1);
            }
        }
        None
    }

    /// Stops crediting if small messages have become the rule.
    #[inline]
    pub fn poll_credit_stop(&mut self) -> Option<FlowRecord<'static>> {
        let stops = self.is_crediting && self.eager_streak >= EAGER_STREAK && self.eager_limit > 0;
        self.is_crediting &= !stops;
        stops.then_some(FlowRecord::CreditStop)
    }

    /// Goes on in a new epoch, in which the sender is told again all that it may have missed.
    /// Returns the buffer before which all are complete.
    pub fn resume(&mut self) -> u64 {
        if self.has_credits_out() {
            self.handle_credit_request();
        }
        self.credited = self.first_open;
        self.unreported.clear();
        self.granted.clear();
        for buffer in self.first_open..self.posted {
            let posted = self.buffer(buffer);
            posted.is_slot_requested = false;
            if !posted.is_open() && posted.landed != 0 {
                self.unreported.push_back(buffer);
            }
        }
        self.first_open
    }

    pub fn filled_by_puts(&self) -> u64 {
        self.filled_by_puts
    }

    #[inline]
    pub fn holds_messages(&self) -> bool {
        !self.unexpected.is_empty()
    }

    /// The buffers that may yet be written.
    pub fn open_buffers(&self) -> impl Iterator<Item = &ReceiveBuffer> {
        let all = (self.first_open..self.posted)
            .filter_map(|buffer| Some(&self.buffers.as_ref()?[entry(buffer)]));
        all.filter(|posted| posted.is_open())
    }

    pub fn unfinished(&self) -> Unfinished {
        let missing =
            |posted: &ReceiveBuffer| posted.memory.len() as u64 - u64::from(posted.received);
        let bytes = self.open_buffers().map(missing).sum();
        Unfinished { requests: self.open_buffers().count(), bytes }
    }

    pub fn activity(&self) -> Activity {
        if self.first_open == self.posted {
            Activity::Idle
        } else if self.open_buffers().any(|posted| posted.landed != 0) {
            Activity::Moving
        } else {
            Activity::WaitingForPeer
        }
    }
}
