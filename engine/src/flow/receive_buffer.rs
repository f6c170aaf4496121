//! One receive buffer, from its posting until its receive is tested done.

use super::end::{Fault, violation};
use crate::buffer::UserBuffer;
use crate::ids::SlotId;
use crate::wire::record::Oversize;

#[derive(Clone, Copy, PartialEq)]
pub enum BufferStage {
    Free,
    Open,
    Complete,
}

#[derive(Clone, Copy)]
pub struct ReceiveBuffer {
    pub stage: BufferStage,
    pub group: u8,
    /// The slot that it holds while it is open.
    pub slot: Option<SlotId>,
    /// The sender has asked in this epoch that it get a slot.
    pub is_slot_requested: bool,
    pub tag: i32,
    /// A bit for each piece that is in place.
    pub landed: u32,
    pub received: u32,
    pub memory: UserBuffer,
}

impl ReceiveBuffer {
    pub const FREE: Self = Self {
        stage: BufferStage::Free,
        group: 0,
        slot: None,
        is_slot_requested: false,
        tag: 0,
        landed: 0,
        received: 0,
        memory: UserBuffer::EMPTY,
    };

    #[inline]
    pub fn is_open(&self) -> bool {
        self.stage == BufferStage::Open
    }

    /// Copies an eager message into an open buffer.
    #[inline(always)]
    pub fn fill(&mut self, payload: &[u8]) -> Result<(), Fault> {
        let (len, room) = (payload.len() as u32, self.memory.len() as u32);
        if self.memory.fill(payload) {
            self.received = len;
            Ok(())
        } else if len > room {
            Err(Fault::Oversize(Oversize { len, room }))
        } else {
            Err(violation("an eager message is meant for GPU memory").into())
        }
    }
}
