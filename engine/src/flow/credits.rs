use super::violation;
use crate::rails::{MAX_RAILS, RailSet};
use crate::wire::record::Credit;
use std::collections::VecDeque;
use weft_core::Result;
use weft_core::fabric::{SLOTS, Target};

/// The sender's view of one receive buffer.
#[derive(Clone, Copy, Default)]
pub struct Offer {
    pub buffer: u64,
    pub tag: i32,
    pub room: u32,
    /// The rails whose current link has a target for it.
    pub rails: RailSet,
    /// The send that is putting into it.
    pub send: Option<u16>,
    open: bool,
}

/// The buffers that the receiver has offered, by slot.
pub struct Credits {
    offers: Box<[Offer; SLOTS]>,
    /// Allocated for a rail when its first link joins.
    targets: [Option<Box<[Target; SLOTS]>>; MAX_RAILS],
    /// The slots that no message has taken, oldest first.
    open: VecDeque<u8>,
    /// One past the newest buffer ever offered.
    horizon: u64,
}

impl Credits {
    pub fn new(first_buffer: u64) -> Self {
        Self {
            offers: Box::new([Offer::default(); SLOTS]),
            targets: Default::default(),
            open: VecDeque::with_capacity(SLOTS),
            horizon: first_buffer,
        }
    }

    #[inline]
    pub fn horizon(&self) -> u64 {
        self.horizon
    }

    /// Whether no buffer is open.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    #[inline]
    pub fn offer(&mut self, slot: u8) -> &mut Offer {
        &mut self.offers[usize::from(slot)]
    }

    pub fn buffer(&self, slot: u8) -> u64 {
        self.offers[usize::from(slot)].buffer
    }

    #[inline]
    pub fn target(&self, slot: u8, rail: usize) -> Target {
        self.targets[rail].as_ref().expect("a usable rail has joined")[usize::from(slot)]
    }

    pub fn add_rail(&mut self, rail: usize) {
        self.targets[rail].get_or_insert_with(|| Box::new([Target::default(); SLOTS]));
    }

    pub fn forget_rail(&mut self, rail: usize) {
        self.offers.iter_mut().for_each(|offer| offer.rails.remove(rail));
    }

    /// Records a buffer that was not offered before. It is `open` unless a message already on its
    /// way will fill it.
    #[inline]
    pub fn add(&mut self, credit: &Credit<'_>, open: bool) -> Result<()> {
        let slot = credit.buffer as u8;
        let offer = self.offer(slot);
        if offer.open {
            return Err(violation("it offered a slot twice"));
        }
        let Credit { buffer, tag, room, .. } = *credit;
        *offer = Offer { buffer, tag, room, rails: RailSet::EMPTY, send: None, open };
        self.horizon = buffer.saturating_add(1);
        if open {
            self.open.push_back(slot);
        }
        Ok(())
    }

    #[inline]
    pub fn set_targets(&mut self, credit: &Credit<'_>) -> Result<()> {
        let slot = usize::from(credit.buffer as u8);
        if self.offers[slot].buffer != credit.buffer {
            return Err(violation("it offered buffers out of order"));
        }
        for (rail, target) in credit.targets() {
            let targets = self.targets[rail].as_mut();
            targets.ok_or_else(|| violation("it named a rail that never joined"))?[slot] = target;
        }
        self.offers[slot].rails = credit.rails;
        Ok(())
    }

    /// Takes the oldest open buffer with `tag`.
    #[inline]
    pub fn take(&mut self, tag: i32) -> Option<u8> {
        let position = self.open.iter().position(|&s| self.offers[usize::from(s)].tag == tag)?;
        let slot = self.open.remove(position)?;
        self.offer(slot).open = false;
        Some(slot)
    }
}
