//! The numbers that name things, each with a type of its own.

use std::ops::{Index, IndexMut};

/// The most rails to one peer.
pub const MAX_RAILS: usize = 8;

/// The most devices of a fallback fabric that one end offers, beside its others.
pub const MAX_FALLBACK_DEVICES: usize = 4;

/// A rail's position in the sender's list. It is below [`MAX_RAILS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RailId(u8);

impl RailId {
    pub const FIRST: Self = Self(0);

    pub fn new(index: usize) -> Option<Self> {
        (index < MAX_RAILS).then_some(Self(index as u8))
    }

    #[inline]
    pub fn index(self) -> usize {
        // The remainder changes nothing, and spares a `PerRail` its bounds check.
        usize::from(self.0) % MAX_RAILS
    }
}

/// Some of a peer's rails. Iterating yields them in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RailSet(pub u8);

impl RailSet {
    pub const EMPTY: Self = Self(0);
    pub const ALL: Self = Self(u8::MAX);

    #[inline]
    pub fn only(rail: RailId) -> Self {
        Self(1 << rail.0)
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
    pub fn contains(self, rail: RailId) -> bool {
        self.0 >> rail.0 & 1 != 0
    }

    #[inline]
    pub fn first(self) -> Option<RailId> {
        (self.0 != 0).then(|| RailId(self.0.trailing_zeros() as u8))
    }

    #[inline]
    pub fn insert(&mut self, rail: RailId) {
        self.0 |= 1 << rail.0;
    }

    #[inline]
    pub fn remove(&mut self, rail: RailId) {
        self.0 &= !(1 << rail.0);
    }

    #[inline]
    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    #[inline]
    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Iterator for RailSet {
    type Item = RailId;

    #[inline]
    fn next(&mut self) -> Option<RailId> {
        self.first().inspect(|_| self.0 &= self.0 - 1)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.0.count_ones() as usize, Some(self.0.count_ones() as usize))
    }
}

impl ExactSizeIterator for RailSet {}

impl FromIterator<RailId> for RailSet {
    fn from_iter<I: IntoIterator<Item = RailId>>(rails: I) -> Self {
        rails.into_iter().map(Self::only).fold(Self::EMPTY, Self::or)
    }
}

/// One value for every possible rail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerRail<T>(pub [T; MAX_RAILS]);

impl<T> Index<RailId> for PerRail<T> {
    type Output = T;

    #[inline]
    fn index(&self, rail: RailId) -> &T {
        &self.0[rail.index()]
    }
}

impl<T> IndexMut<RailId> for PerRail<T> {
    #[inline]
    fn index_mut(&mut self, rail: RailId) -> &mut T {
        &mut self.0[rail.index()]
    }
}

/// Counts the links that a rail has had, failed dials included. All but the latest are dead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(pub u32);

impl Generation {
    pub const FIRST: Self = Self(0);

    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// Counts the changes to a peer's set of links.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(pub u64);

impl Epoch {
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// One of the buffers that a peer's links can have exposed at once. Its flows share them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlotId(pub u8);

impl SlotId {
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A flow's name on the wire. The sender chooses it, and uses it again only once it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowId(pub u16);

impl FlowId {
    /// How many there are.
    pub const COUNT: usize = 1 << 16;
}

/// A flow's place in its peer's table. At the sender it is the same number as the [`FlowId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowKey(pub u32);

impl FlowKey {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The random name that the two ends of a peer share. Knowing it is what proves a redial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub u128);

/// The random name of one process's set of listening devices. Connections to one set share links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointsId(pub u64);

/// Lets its holder open one connection, to the listener that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token {
    pub endpoints: EndpointsId,
    pub secret: u64,
}

impl Token {
    /// Opens nothing.
    pub const NONE: Self = Self { endpoints: EndpointsId(0), secret: 0 };
}
