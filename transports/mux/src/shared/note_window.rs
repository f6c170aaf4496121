//! Bounds the notes that wait at a link's other end.
//!
//! Any link's poll advances the shared endpoint, which must then keep the notes of all the others.
//! So the library's own back pressure never reaches the sender.

use crate::reorder::{MAX_HELD, Records};

/// The sender stops here, which leaves the rest of the room for other frames that come early.
const WINDOW_BYTES: usize = MAX_HELD / 2;
/// The receiver gives room back in steps of at least this much.
const CREDIT_BYTES: usize = WINDOW_BYTES / 4;

/// One end's counts for both directions, in bytes of the receiver's [`Records`].
#[derive(Default)]
pub struct NoteWindow {
    /// Sent, and not yet covered by a credit.
    in_flight: usize,
    /// Delivered at this end since its last credit.
    delivered: usize,
}

impl NoteWindow {
    /// Takes room for a note of `len` bytes, if there is any.
    #[inline]
    pub fn try_send(&mut self, len: usize) -> bool {
        let has_room = self.in_flight < WINDOW_BYTES;
        if has_room {
            self.in_flight += Records::room_for(len);
        }
        has_room
    }

    pub fn on_credit(&mut self, bytes: u32) {
        self.in_flight = self.in_flight.saturating_sub(bytes as usize);
    }

    /// Returns the credit to send, if one is due.
    #[inline]
    pub fn on_delivered(&mut self, bytes: usize) -> Option<u32> {
        self.delivered += bytes;
        (self.delivered >= CREDIT_BYTES).then(|| std::mem::take(&mut self.delivered) as u32)
    }
}
