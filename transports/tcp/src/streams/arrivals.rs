//! Streams on their way from the listener to the link that they name.

use crate::lending::Location;
use crate::preamble::MAX_STREAMS;
use crate::socket::Connected;
use crate::wire::Wire;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use weft_core::lock;

/// A stream whose preamble has been read.
pub struct Arrival {
    pub socket: Connected,
    pub wire: Wire,
    /// How many streams the peer opened together.
    pub streams: usize,
    pub page: Option<Location>,
}

#[derive(Default)]
pub struct Arrivals {
    waiting: Mutex<Vec<Arrival>>,
    /// It lets a poll skip the lock, and changes only under the lock.
    has_waiting: AtomicBool,
}

impl Arrivals {
    /// Closes the stream if too many are waiting already.
    pub fn add(&self, arrival: Arrival) {
        let mut waiting = lock(&self.waiting);
        if waiting.len() < MAX_STREAMS {
            waiting.push(arrival);
            self.has_waiting.store(true, Relaxed);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_waiting.load(Relaxed)
    }

    pub fn take(&self) -> Vec<Arrival> {
        let mut waiting = lock(&self.waiting);
        self.has_waiting.store(false, Relaxed);
        std::mem::take(&mut waiting)
    }
}
