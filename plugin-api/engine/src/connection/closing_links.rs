//! Links that a connection has given up, and that may still touch the caller's memory.

use weft_core::fabric::Link;

/// While it holds any link, no request completes and no registration ends.
pub struct ClosingLinks<L>(Vec<L>);

impl<L: Link> ClosingLinks<L> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// Drops `link` if that needs no wait, and otherwise keeps it.
    pub fn add(&mut self, mut link: L) {
        if !link.poll_close() {
            self.0.push(link);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Drops those that have closed, and returns whether none is left.
    #[inline]
    pub fn poll(&mut self) -> bool {
        self.is_empty() || self.poll_each()
    }

    #[cold]
    fn poll_each(&mut self) -> bool {
        self.0.retain_mut(|link| !link.poll_close());
        self.is_empty()
    }
}
