//! The slots of a peer's links, which its flows share.
//!
//! A buffer that is credited gets a slot at once while there are plenty, so that its message needs
//! no further round trip. Such a buffer may wait for ever, so the last slots go only to buffers whose
//! sender has a message ready and asks for one. Those always come back, and so no flow can be starved.

use crate::ids::{FlowKey, RailId, RailSet, SlotId};
use std::collections::VecDeque;
use weft_core::fabric::SLOTS;

/// How many slots go only to buffers that are asked for.
const RESERVE: usize = 32;

/// One receive buffer of one flow.
#[derive(Clone, Copy)]
pub struct BufferRef {
    pub flow: FlowKey,
    pub buffer: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Slot {
    /// `None` while it is free, or about to be.
    pub holder: Option<BufferRef>,
    /// The rails whose current link has it exposed.
    pub exposed: RailSet,
}

pub struct Slots {
    slots: Box<[Slot; SLOTS]>,
    /// Oldest first, so that a link has the longest time to finish withdrawing each.
    free: VecDeque<SlotId>,
    /// Those that their buffers have given up, and that links may still have exposed.
    finished: Vec<SlotId>,
    /// The buffers that wait for one, in the order in which they were asked for.
    pub requests: VecDeque<BufferRef>,
}

impl Slots {
    pub fn new() -> Self {
        Self {
            slots: Box::new([Slot::default(); _]),
            free: (0..=u8::MAX).map(SlotId).collect(),
            finished: Vec::with_capacity(SLOTS),
            requests: VecDeque::with_capacity(SLOTS),
        }
    }

    #[inline]
    pub fn get(&mut self, slot: SlotId) -> &mut Slot {
        &mut self.slots[slot.index()]
    }

    /// Whether no put can be on its way.
    #[inline]
    pub fn are_all_free(&self) -> bool {
        self.free.len() == SLOTS
    }

    #[inline]
    pub fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    /// A slot for a buffer that has not been asked for, whose flow holds `held` already. The fewer
    /// are left, the fewer one flow may have, so that idle flows leave some for busy ones.
    #[inline]
    pub fn take_unrequested(&mut self, holder: BufferRef, held: usize) -> Option<SlotId> {
        let excess = self.free.len().saturating_sub(RESERVE);
        if held < 2 * excess { self.take(holder) } else { None }
    }

    #[inline]
    pub fn take(&mut self, holder: BufferRef) -> Option<SlotId> {
        self.free.pop_front().inspect(|&slot| self.get(slot).holder = Some(holder))
    }

    /// No more puts may come for `slot`.
    #[inline]
    pub fn finish(&mut self, slot: SlotId) {
        self.get(slot).holder = None;
        self.finished.push(slot);
    }

    #[inline]
    pub fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// Frees a finished slot, and returns the rails on which it must be withdrawn.
    #[inline]
    pub fn free_next(&mut self) -> Option<(SlotId, RailSet)> {
        let slot = self.finished.pop()?;
        self.free.push_back(slot);
        Some((slot, std::mem::take(&mut self.get(slot).exposed)))
    }

    /// The link of `rail` has been dropped.
    pub fn handle_link_lost(&mut self, rail: RailId) {
        self.slots.iter_mut().for_each(|slot| slot.exposed.remove(rail));
    }
}
