//! Rails: the pairs of devices that a connection may use, and how load is shared among them.
#![forbid(unsafe_code)]

pub mod dialer;
pub mod pairing;
mod pci;
pub mod probation;
pub mod stripe;
pub mod topology;
mod topology_file;

/// The most rails of one connection.
pub const MAX_RAILS: usize = 8;

/// Some of a connection's rails. Iterating yields them in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RailSet(pub u8);

impl RailSet {
    pub const EMPTY: Self = Self(0);

    #[inline]
    pub fn only(rail: usize) -> Self {
        Self(1 << rail)
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub fn has_several(self) -> bool {
        self.0 & self.0.wrapping_sub(1) != 0
    }

    #[inline]
    pub fn contains(self, rail: usize) -> bool {
        self.0 >> rail & 1 != 0
    }

    #[inline]
    pub fn first(self) -> Option<usize> {
        (self.0 != 0).then(|| self.0.trailing_zeros() as usize)
    }

    #[inline]
    pub fn insert(&mut self, rail: usize) {
        self.0 |= 1 << rail;
    }

    #[inline]
    pub fn remove(&mut self, rail: usize) {
        self.0 &= !(1 << rail);
    }

    #[inline]
    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Iterator for RailSet {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        self.first().inspect(|_| self.0 &= self.0 - 1)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.0.count_ones() as usize, Some(self.0.count_ones() as usize))
    }
}

impl ExactSizeIterator for RailSet {}

impl FromIterator<usize> for RailSet {
    fn from_iter<I: IntoIterator<Item = usize>>(rails: I) -> Self {
        Self(rails.into_iter().fold(0, |set, rail| set | 1 << rail))
    }
}
