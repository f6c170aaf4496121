//! The 32 bits that travel with a put.

use crate::ids::SlotId;
use weft_core::{Result, error};

/// The most pieces that a message is cut into: one bit each in a `u32`.
pub const MAX_PIECES: usize = 32;

/// Says which piece of which buffer a put is. It fits the immediate of an RDMA write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    pub slot: SlotId,
    pub piece: u8,
    /// How many pieces the message has.
    pub pieces: u8,
}

impl Stamp {
    #[inline]
    pub fn encode(self) -> u32 {
        u32::from_le_bytes([self.slot.0, self.piece, self.pieces, 0])
    }

    #[inline]
    pub fn decode(word: u32) -> Result<Self> {
        let [slot, piece, pieces, _] = word.to_le_bytes();
        if piece >= pieces || usize::from(pieces) > MAX_PIECES {
            return Err(error!(Remote, "the peer sent piece {piece} of {pieces}"));
        }
        Ok(Self { slot: SlotId(slot), piece, pieces })
    }
}

/// A bit for each of the first `pieces` pieces, of which there is at least one.
#[inline]
pub fn all_pieces(pieces: u8) -> u32 {
    u32::MAX >> (MAX_PIECES - usize::from(pieces))
}
