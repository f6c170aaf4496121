//! How a large message is cut into puts.

use crate::buffer::UserBuffer;
use crate::ids::{FlowId, RailSet};
use crate::wire::stamp::{MAX_PIECES, Stamp};
use std::ops::Range;
use weft_core::LINE;
use weft_core::fabric::Tuning;

/// Pieces start on page boundaries of an aligned buffer, and so on whole lines.
const ALIGNMENT: usize = 32 * LINE;
/// Over several rails, pieces are at most this long, so that even one message is shared. Pieces
/// that grew with the load would be quicker on equal rails, but slower on uneven ones.
const STRIPED_BYTES: usize = 128 << 10;

/// What decides the length of pieces.
#[derive(Clone, Copy)]
pub struct PieceSizes {
    pub tuning: Tuning,
    /// How many rails take pieces.
    pub rails: usize,
}

impl PieceSizes {
    /// The length of all but the last piece of a message. A flow that `is_streaming` keeps a
    /// link's threads busy as it is, and short pieces would only add system calls.
    #[inline]
    pub fn for_message(&self, len: usize, is_streaming: impl FnOnce() -> bool) -> usize {
        if len <= ALIGNMENT {
            return ALIGNMENT;
        }
        let pieces = len.div_ceil(self.preferred(len, is_streaming)).min(MAX_PIECES);
        len.div_ceil(pieces).next_multiple_of(ALIGNMENT)
    }

    #[inline]
    fn preferred(&self, message: usize, is_streaming: impl FnOnce() -> bool) -> usize {
        let Tuning { piece_bytes, short_piece_bytes, least_share_bytes, .. } = self.tuning;
        let quarter = message.div_ceil(4);
        let short = short_piece_bytes.filter(|_| !is_streaming());
        let len = short.map_or(piece_bytes, |short| quarter.max(short).min(piece_bytes));
        if self.rails < 2 {
            return len;
        }
        // With two pieces for each rail, the faster ones can take more.
        let share = |least: usize| message.div_ceil(2 * self.rails).max(least).max(1);
        least_share_bytes.map_or(len, share).min(len).min(STRIPED_BYTES)
    }
}

/// Names a put to the link that takes it.
#[derive(Clone, Copy)]
pub struct PutId {
    pub flow: FlowId,
    pub request: u8,
    pub piece: u8,
}

impl PutId {
    #[inline]
    pub fn encode(self) -> u32 {
        u32::from(self.flow.0) << 16 | u32::from(self.request) << 8 | u32::from(self.piece)
    }

    #[inline]
    pub fn decode(op: u32) -> Self {
        Self { flow: FlowId((op >> 16) as u16), request: (op >> 8) as u8, piece: op as u8 }
    }
}

/// The next put to make.
pub struct Piece {
    pub id: PutId,
    pub message: UserBuffer,
    /// Its bytes within the message.
    pub part: Range<usize>,
    pub stamp: Stamp,
    /// The rails that can carry it.
    pub rails: RailSet,
}
