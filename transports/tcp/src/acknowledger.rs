//! Keeps TCP's acknowledgements out of a short message's latency.
//!
//! On a socket whose data goes one way, Linux acknowledges each short packet within the call that
//! reads it. Sending that costs about as much as sending the message did, and the caller waits.

use crate::socket::{self, Connected};

#[derive(Default)]
pub struct Acknowledger {
    is_owed: bool,
}

impl Acknowledger {
    /// A read that finds nothing shows that the caller has time. If it makes none, the kernel
    /// acknowledges every second packet, and a last one after 40 ms.
    #[inline]
    pub fn handle_read(&mut self, socket: &Connected, has_read: bool) {
        if std::mem::replace(&mut self.is_owed, has_read) && !has_read {
            socket::acknowledge_then_delay(socket);
        }
    }
}
