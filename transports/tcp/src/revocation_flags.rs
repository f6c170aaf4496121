//! What lies on the page that both ends of a link map.

use crate::sync::{AtomicBool, fence};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

#[derive(Default)]
#[repr(C)]
pub struct RevocationFlags {
    /// It guards no other data.
    is_mapped_by_peer: AtomicBool,
    is_revoked: AtomicBool,
}

impl RevocationFlags {
    pub fn set_mapped_by_peer(&self) {
        self.is_mapped_by_peer.store(true, Relaxed);
    }

    #[inline]
    pub fn is_mapped_by_peer(&self) -> bool {
        self.is_mapped_by_peer.load(Relaxed)
    }

    pub fn revoke(&self) {
        self.is_revoked.store(true, Relaxed);
        // The next stores to the caller's memory, the GPU's too, must not be seen before that one.
        fence(SeqCst);
    }

    /// Whether the sender has taken its pages back. If not, all that was read before is sound.
    #[inline]
    pub fn is_revoked(&self) -> bool {
        fence(Acquire);
        self.is_revoked.load(Relaxed)
    }
}
