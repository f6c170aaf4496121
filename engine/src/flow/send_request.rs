//! One send, from its admission until it is tested done.

use crate::buffer::UserBuffer;
use crate::ids::RailSet;
use crate::wire::stamp::MAX_PIECES;

#[derive(Clone, Copy, PartialEq)]
pub enum SendStage {
    Free,
    /// Copied. Done once the link has this message on its way.
    Eager {
        sequence: u64,
        len: u32,
    },
    /// Waiting for a credit.
    Deferred,
    /// Waiting for the receiver's `Done` for this buffer.
    Putting {
        buffer: u64,
    },
    /// Acknowledged. Done once no link reads it.
    Delivered,
}

#[derive(Clone, Copy)]
pub struct SendRequest {
    pub stage: SendStage,
    /// Unless it is eager.
    pub message: UserBuffer,
    /// The caller has been told that it is done, and `message` is a copy.
    pub is_detached: bool,
    /// Its buffer has no slot, and the receiver has not been asked for one in this epoch.
    pub needs_slot: bool,
    pub pieces: u8,
    pub piece_len: u32,
    // Each of these has a bit for each piece.
    pub unposted: u32,
    pub being_read: u32,
    /// Its link died, and only the receiver can say whether it landed.
    pub in_doubt: u32,
    /// The rail whose current link took each piece.
    pub carrier: [RailSet; MAX_PIECES],
}

impl SendRequest {
    pub const FREE: Self = Self {
        stage: SendStage::Free,
        message: UserBuffer::EMPTY,
        is_detached: false,
        needs_slot: false,
        pieces: 0,
        piece_len: 0,
        unposted: 0,
        being_read: 0,
        in_doubt: 0,
        carrier: [RailSet::EMPTY; _],
    };

    /// The receive buffer that it is putting into.
    #[inline]
    pub fn buffer(&self) -> Option<u64> {
        match self.stage {
            SendStage::Putting { buffer } => Some(buffer),
            _ => None,
        }
    }

    /// Whether a link reads its message, or may yet.
    pub fn is_held(&self) -> bool {
        matches!(self.stage, SendStage::Deferred | SendStage::Putting { .. })
            || self.being_read != 0
    }

    pub fn carriers(&self) -> RailSet {
        self.carrier.into_iter().fold(RailSet::EMPTY, RailSet::or)
    }
}
