//! The state of a connection that others read without its lock.

use crate::sync::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub struct Flags {
    /// It has not failed or finished.
    open: AtomicBool,
    /// Its owner has dropped it.
    closed: AtomicBool,
    /// It wants visits more often than every tick.
    unsettled: AtomicBool,
    has_closing_links: AtomicBool,
}

impl Flags {
    pub fn new() -> Self {
        Self {
            open: true.into(),
            closed: false.into(),
            unsettled: true.into(),
            has_closing_links: false.into(),
        }
    }

    pub fn is_open(&self) -> bool {
        self.open.load(Acquire)
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// Whether nothing is left for the service thread to do.
    pub fn is_finished(&self) -> bool {
        self.is_closed() && !self.is_open() && !self.has_closing_links.load(Relaxed)
    }

    pub fn wants_visits(&self) -> bool {
        self.unsettled.load(Relaxed) || self.has_closing_links.load(Relaxed) || self.is_finished()
    }

    /// Comes after the links are given up, so whoever sees the end also sees those still closing.
    pub fn end(&self) {
        self.open.store(false, Release);
        self.set_unsettled(false);
    }

    pub fn close(&self) {
        self.closed.store(true, Relaxed);
    }

    pub fn set_unsettled(&self, unsettled: bool) {
        self.unsettled.store(unsettled, Relaxed);
    }

    pub fn set_has_closing_links(&self, has_closing_links: bool) {
        self.has_closing_links.store(has_closing_links, Relaxed);
    }
}
