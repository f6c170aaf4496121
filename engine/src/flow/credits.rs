//! The sender's record of the buffers that the receiver has offered.

use super::end::violation;
use super::window::{BUFFERS, entry};
use crate::ids::{RailId, RailSet, SlotId};
use crate::wire::record::Credit;
use std::collections::VecDeque;
use weft_core::Result;

/// The sender's view of one receive buffer.
#[derive(Clone, Copy, Default)]
pub struct Offer {
    pub buffer: u64,
    pub tag: i32,
    pub room: u32,
    pub slot: SlotId,
    /// The rails whose current link has it exposed in `slot`.
    pub rails: RailSet,
    /// The request of the send that is putting into it.
    pub send: Option<u8>,
    is_open: bool,
}

pub struct Credits {
    /// Empty while the flow has no tables.
    offers: Box<[Offer]>,
    /// The entries that no message has taken, oldest first.
    open: VecDeque<u8>,
    /// One past the newest buffer ever offered.
    horizon: u64,
}

impl Credits {
    /// With no table, and so no room for a credit.
    pub fn new(horizon: u64) -> Self {
        Self { offers: Box::default(), open: VecDeque::new(), horizon }
    }

    pub fn allocate(&mut self) {
        self.offers = vec![Offer::default(); BUFFERS].into();
        self.open.reserve_exact(BUFFERS);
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

    /// No buffer before this one can still be taken.
    pub fn first_open(&self) -> u64 {
        self.open.front().map_or(self.horizon, |&at| self.offers[usize::from(at)].buffer)
    }

    /// The entry of `buffer`, which may by now hold a later one.
    #[inline]
    pub fn offer(&self, buffer: u64) -> &Offer {
        &self.offers[entry(buffer)]
    }

    #[inline]
    pub fn offer_mut(&mut self, buffer: u64) -> &mut Offer {
        &mut self.offers[entry(buffer)]
    }

    pub fn forget_rail(&mut self, rail: RailId) {
        self.offers.iter_mut().for_each(|offer| offer.rails.remove(rail));
    }

    /// Records a buffer that was not offered before. It is open unless a message already on its
    /// way will fill it.
    #[inline]
    pub fn add(&mut self, credit: &Credit<'_>, is_open: bool) -> Result<()> {
        let Credit { buffer, tag, room, slot, rails, .. } = *credit;
        let offer = self.offer_mut(buffer);
        if offer.is_open {
            return Err(violation("it offered too many buffers"));
        }
        *offer = Offer { buffer, tag, room, slot, rails, send: None, is_open };
        self.horizon = buffer.saturating_add(1);
        if is_open {
            self.open.push_back(entry(buffer) as u8);
        }
        Ok(())
    }

    /// Takes the oldest open buffer with `tag`.
    #[inline]
    pub fn take(&mut self, tag: i32) -> Option<&Offer> {
        let position = self.open.iter().position(|&at| self.offers[usize::from(at)].tag == tag)?;
        // The oldest nearly always has the tag, and `remove` is slow even for that.
        let at = if position == 0 { self.open.pop_front() } else { self.open.remove(position) };
        let offer = &mut self.offers[usize::from(at?)];
        offer.is_open = false;
        Some(offer)
    }
}
