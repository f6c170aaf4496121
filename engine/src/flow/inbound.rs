//! The receiving end's flow.

use super::backlog::Backlog;
use super::{Activity, Fault, Loan, Unfinished, cost, violation, window};
use crate::rails::RailSet;
use crate::wire::record::{Eager, Record, Stamp, all_pieces};
use std::collections::VecDeque;
use weft_core::fabric::SLOTS;
use weft_core::transport::{MAX_GROUP, MAX_RECEIVES, Request};
use weft_core::{MemoryKind, Result, copy_in_order, error};

/// After this many eager messages in a row, credits cost more than they save.
const EAGER_STREAK: u32 = 8;

/// Beside this many bytes, the cost of a note of their own is slight.
const WORTH_A_NOTE: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// At most an acknowledgement is owed, which can wait for another record.
    None,
    /// The sender has credits to work on, and the caller has receives to test, so a few more
    /// records may gather first.
    Soon,
    Now,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Free,
    Open,
    Complete,
}

/// One receive buffer.
#[derive(Clone, Copy)]
pub struct Slot {
    stage: Stage,
    group: u8,
    /// The rails whose current link has it exposed.
    pub exposed: RailSet,
    pub tag: i32,
    /// A bit for each piece that is in place.
    pub landed: u32,
    received: u32,
    pub loan: Loan,
}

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
    slots: Box<[Slot; SLOTS]>,
    groups: [Group; MAX_RECEIVES],
    /// A bit for each group.
    free_groups: u32,
    // Buffer numbers: `base <= first_open <= posted`. Buffer `n` lives in slot `n % SLOTS`.
    base: u64,
    first_open: u64,
    posted: u64,
    /// The open buffers before this one have been credited in this epoch.
    credited: u64,
    crediting: bool,
    eager_streak: u32,
    /// Eager messages that came before their buffers.
    stash: Backlog,
    seen: u64,
    released: u64,
    /// The cost of what has been seen or released since the last acknowledgement.
    unacknowledged: u64,
    /// The buffers filled by puts that the sender has not been told of.
    unreported: VecDeque<u64>,
    unreported_bytes: usize,
    /// One past the newest buffer that puts have filled.
    filled_by_puts: u64,
    /// Complete slots that links still have exposed.
    to_withdraw: Vec<u8>,
}

impl Inbound {
    pub fn new(eager_limit: usize, first_sequence: u64) -> Self {
        let free = Slot {
            stage: Stage::Free,
            group: 0,
            exposed: RailSet::EMPTY,
            tag: 0,
            landed: 0,
            received: 0,
            loan: Loan::NONE,
        };
        Self {
            eager_limit,
            window: window(eager_limit) as u64,
            slots: Box::new([free; _]),
            groups: Default::default(),
            free_groups: u32::MAX,
            base: first_sequence,
            first_open: first_sequence,
            posted: first_sequence,
            credited: first_sequence,
            crediting: false,
            eager_streak: 0,
            stash: Backlog::new(window(eager_limit)),
            seen: first_sequence,
            released: first_sequence,
            unacknowledged: 0,
            unreported: VecDeque::with_capacity(SLOTS),
            unreported_bytes: 0,
            filled_by_puts: 0,
            to_withdraw: Vec::with_capacity(SLOTS),
        }
    }

    #[inline]
    pub fn slot(&mut self, buffer: u64) -> &mut Slot {
        &mut self.slots[usize::from(buffer as u8)]
    }

    /// Starts a receive of `buffers` buffers, each of which [`add`](Self::add) must then supply.
    #[inline]
    pub fn begin(&mut self, buffers: usize) -> Option<Request> {
        if self.free_groups == 0 || (self.posted - self.base) as usize + buffers > SLOTS {
            return None;
        }
        let index = self.free_groups.trailing_zeros();
        self.free_groups &= !(1 << index);
        self.groups[index as usize] =
            Group { first: self.posted, buffers: buffers as u8, open: buffers as u8 };
        Some(Request(index as u16))
    }

    /// # Safety
    /// A loan of host memory must stay writable for as long as it is among the
    /// [`loans`](Self::loans) and this flow is given messages.
    #[inline(always)]
    pub unsafe fn add(&mut self, request: Request, loan: Loan, tag: i32) -> Result<(), Fault> {
        let (buffer, group, exposed) = (self.posted, request.0 as u8, RailSet::EMPTY);
        let slot = &mut self.slots[usize::from(buffer as u8)];
        *slot = Slot { stage: Stage::Open, group, exposed, tag, landed: 0, received: 0, loan };
        self.posted += 1;
        if self.stash.is_empty() { Ok(()) } else { self.fill_from_stash(buffer, tag) }
    }

    #[inline(never)]
    fn fill_from_stash(&mut self, buffer: u64, tag: i32) -> Result<(), Fault> {
        if let Some(early) = self.stash.claim(tag) {
            let len = self.slots[usize::from(buffer as u8)].fill(early.payload)?;
            self.stash.trim();
            self.unacknowledged += cost(len);
            self.complete_eager(buffer, len);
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
        for (size, buffer) in sizes[..count].iter_mut().zip(first..) {
            let slot = self.slot(buffer);
            (*size, slot.stage) = (slot.received as usize, Stage::Free);
        }
        self.free_groups |= 1 << request.0;
        while self.base < self.first_open && self.slot(self.base).stage == Stage::Free {
            self.base += 1;
        }
        Ok(Some(count))
    }

    #[inline(always)]
    pub fn on_eager(&mut self, eager: &Eager<'_>) -> Result<(), Fault> {
        let len = eager.payload.len();
        if eager.sequence != self.seen || len > self.eager_limit {
            return Err(violation("an eager message is out of order or too long").into());
        }
        self.seen += 1;
        self.unacknowledged += cost(len);
        for buffer in eager.from.max(self.first_open)..self.posted {
            let slot = self.slot(buffer);
            if slot.stage == Stage::Open && slot.tag == eager.tag {
                slot.fill(eager.payload)?;
                self.complete_eager(buffer, len);
                return Ok(());
            }
        }
        self.hold(*eager)
    }

    #[inline(never)]
    fn hold(&mut self, eager: Eager<'_>) -> Result<(), Fault> {
        let len = eager.payload.len();
        if !self.stash.fits(len) {
            self.stash.compact();
            if !self.stash.fits(len) {
                return Err(violation("it sent more than its window").into());
            }
        }
        self.stash.push(&eager);
        Ok(())
    }

    #[inline]
    pub fn on_landed(&mut self, stamp: Stamp, len: usize) -> Result<()> {
        let buffer = self.base + u64::from(stamp.slot.wrapping_sub(self.base as u8));
        let slot = self.slot(buffer);
        let fits = len <= (slot.loan.len - slot.received) as usize;
        if slot.stage != Stage::Open || slot.landed & (1 << stamp.piece) != 0 || !fits {
            return Err(violation("a piece came twice, or for a buffer that was not offered"));
        }
        slot.landed |= 1 << stamp.piece;
        slot.received += len as u32;
        if slot.landed == all_pieces(stamp.pieces) {
            self.unreported_bytes += slot.received as usize;
            self.eager_streak = 0;
            self.unreported.push_back(buffer);
            self.filled_by_puts = self.filled_by_puts.max(buffer + 1);
            self.complete(buffer);
        }
        Ok(())
    }

    pub fn on_want(&mut self) {
        (self.crediting, self.eager_streak) = (true, 0);
    }

    #[inline(always)]
    fn complete_eager(&mut self, buffer: u64, len: usize) {
        self.released += cost(len);
        self.eager_streak = self.eager_streak.saturating_add(1);
        self.complete(buffer);
    }

    #[inline(always)]
    fn complete(&mut self, buffer: u64) {
        let slot = &mut self.slots[usize::from(buffer as u8)];
        slot.stage = Stage::Complete;
        self.groups[usize::from(slot.group)].open -= 1;
        if !slot.exposed.is_empty() {
            self.to_withdraw.push(buffer as u8);
        }
        while self.first_open < self.posted && self.slot(self.first_open).stage != Stage::Open {
            self.first_open += 1;
        }
    }

    /// A complete slot, and the rails on which it must be withdrawn before it is reported done.
    #[inline]
    pub fn next_withdrawal(&mut self) -> Option<(u8, RailSet)> {
        let slot = self.to_withdraw.pop()?;
        Some((slot, std::mem::take(&mut self.slots[usize::from(slot)].exposed)))
    }

    /// How soon the sender needs a note.
    #[inline(always)]
    pub fn urgency(&self) -> Urgency {
        let credited = self.credited.max(self.first_open);
        let news =
            self.unreported.len() as u64 + if self.crediting { self.posted - credited } else { 0 };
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
        self.crediting || self.owes_much()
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

    /// Whether a put may be on its way.
    #[inline]
    pub fn awaits_puts(&self) -> bool {
        self.first_open < self.credited
    }

    #[inline]
    pub fn acknowledge(&mut self) -> Record<'static> {
        (self.unacknowledged, self.unreported_bytes) = (0, 0);
        Record::Ack { seen: self.seen, released: self.released }
    }

    #[inline]
    pub fn next_done(&mut self) -> Option<Record<'static>> {
        self.unreported.pop_front().map(|buffer| Record::Done { buffer })
    }

    /// The next buffer to credit. Buffers are credited in order, with none left out.
    #[inline]
    pub fn next_to_credit(&mut self) -> Option<u64> {
        if !self.crediting {
            return None;
        }
        self.credited = self.credited.max(self.first_open);
        while self.credited < self.posted {
            self.credited += 1;
            if self.slot(self.credited - 1).stage == Stage::Open {
                return Some(self.credited - 1);
            }
        }
        None
    }

    /// Stops crediting if small messages have become the rule.
    #[inline]
    pub fn go_quiet(&mut self) -> Option<Record<'static>> {
        let quiet = self.crediting && self.eager_streak >= EAGER_STREAK && self.eager_limit > 0;
        self.crediting &= !quiet;
        quiet.then_some(Record::Quiet)
    }

    /// Begins an epoch, in which the sender is told again all that it may have missed. Returns the
    /// buffer before which all are complete.
    pub fn recover(&mut self) -> u64 {
        self.on_want();
        self.credited = self.first_open;
        self.unreported.clear();
        for buffer in self.first_open..self.posted {
            let slot = self.slot(buffer);
            if slot.stage != Stage::Open && slot.landed != 0 {
                self.unreported.push_back(buffer);
            }
        }
        self.first_open
    }

    /// The link of `rail` has been dropped.
    pub fn on_link_lost(&mut self, rail: usize) {
        self.slots.iter_mut().for_each(|slot| slot.exposed.remove(rail));
    }

    pub fn filled_by_puts(&self) -> u64 {
        self.filled_by_puts
    }

    pub fn holds_messages(&self) -> bool {
        !self.stash.is_empty()
    }

    fn open_slots(&self) -> impl Iterator<Item = &Slot> {
        let slot = |buffer: u64| &self.slots[usize::from(buffer as u8)];
        (self.first_open..self.posted).map(slot).filter(|slot| slot.stage == Stage::Open)
    }

    /// The buffers that may yet be written.
    pub fn loans(&self) -> impl Iterator<Item = &Loan> {
        self.open_slots().map(|slot| &slot.loan)
    }

    pub fn unfinished(&self) -> Unfinished {
        let missing = |slot: &Slot| u64::from(slot.loan.len - slot.received);
        let bytes = self.open_slots().map(missing).sum();
        Unfinished { requests: self.open_slots().count(), bytes }
    }

    pub fn activity(&self) -> Activity {
        match self.open_slots().map(|slot| slot.landed != 0).max() {
            None => Activity::Idle,
            Some(false) => Activity::WaitingForPeer,
            Some(true) => Activity::Moving,
        }
    }
}

impl Slot {
    /// Copies an eager message into an open slot.
    #[inline(always)]
    fn fill(&mut self, payload: &[u8]) -> Result<usize, Fault> {
        if payload.len() > self.loan.len as usize {
            return Err(Fault::Oversize { len: payload.len() as u32, room: self.loan.len });
        }
        if !payload.is_empty() && self.loan.kind != MemoryKind::Host {
            return Err(violation("an eager message is meant for GPU memory").into());
        }
        // SAFETY: the payload fits, and `Inbound::add` requires an open host loan to be writable.
        unsafe { copy_in_order(payload, self.loan.pointer()) };
        self.received = payload.len() as u32;
        Ok(payload.len())
    }
}
