//! Links that were given up, and may still touch the caller's memory. While a peer has one, none of
//! its requests completes and none of its registrations ends.

use crate::clock::LONG_WAIT;
use std::time::Duration;
use weft_core::fabric::Link;

pub struct ClosingLinks<L> {
    links: Vec<L>,
    /// Since when there have been any, until that has been warned of.
    since: Option<Duration>,
}

impl<L: Link> ClosingLinks<L> {
    pub fn new() -> Self {
        Self { links: Vec::new(), since: None }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    /// Closes and drops `link`, now or in later calls of [`advance`](Self::advance).
    pub fn add(&mut self, mut link: L, now: Duration) {
        if !link.poll_close() {
            self.links.push(link);
            self.since.get_or_insert(now);
        }
    }

    /// Returns true once if they have taken too long.
    pub fn advance(&mut self, now: Duration) -> bool {
        self.links.retain_mut(|link| !link.poll_close());
        if self.links.is_empty() {
            self.since = None;
        }
        self.since.take_if(|since| now > *since + LONG_WAIT).is_some()
    }
}
