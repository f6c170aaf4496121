//! Chooses between an eager message and a put, for the lengths at which either can win.
//!
//! An eager message waits for no credit and no `Done`, each of which is a note. But the calling
//! thread copies it, onto one rail and uncompressed, where the link's threads would share a put.

use super::Sending;
use crate::buffer::UserBuffer;
use crate::flow::{Admission, Fault};
use crate::ids::FlowKey;
use crate::peer::direction::Peer;
use weft_core::fabric::{Fabric, Link};
use weft_core::transport::Request;

impl<F: Fabric> Sending<F> {
    /// Sends a message within the medium limit eagerly, if that is quicker than a put.
    #[inline(never)]
    pub(super) fn offer_medium(
        &mut self,
        key: FlowKey,
        message: &UserBuffer,
        tag: i32,
    ) -> Option<Request> {
        if message.len() <= self.eager_limits.short || !self.suits_medium(key, message) {
            return None;
        }
        // This brings the acknowledgements that make room, and lets the link judge its path.
        self.progress(false);
        let entry = &mut self.protocol.flows[key];
        let flow = &mut entry.flow;
        if entry.failure.is_some() || !flow.is_running() {
            return None;
        }
        match flow.messages.admit_medium(message, tag, &self.protocol.sizes) {
            Ok(Admission::Taken(request)) => {
                flow.is_declined = false;
                self.protocol.schedule(key);
                self.transmit();
                Some(request)
            }
            Ok(Admission::NoCredit | Admission::Full) => None,
            Err(oversize) => {
                self.handle_fault(key, Fault::Oversize(oversize));
                None
            }
        }
    }

    /// A flow that is streaming or putting, or whose notes wait, is bound by the rate and not by the latency.
    fn suits_medium(&self, key: FlowKey, message: &UserBuffer) -> bool {
        let link = self.control.and_then(|rail| self.rails[rail.index()].link.as_ref());
        let messages = &self.protocol.flows[key].flow.messages;
        message.host_bytes().is_some()
            && !messages.is_streaming()
            && !self.carrying.has_several()
            && self.protocol.has_no_notes()
            && messages.buffers().next().is_none()
            && link.is_some_and(|link| !link.wants_puts())
    }
}
