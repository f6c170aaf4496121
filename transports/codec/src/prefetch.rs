//! Fetches a chunk of the caller's memory while planes are being coded.
//!
//! Otherwise the two take turns: the hardware's prefetcher rests while the tiers work in the L1
//! cache, and splitting or joining a chunk then waits for all of it.

use std::ptr;

use crate::simd::{LANES, Simd};

/// A chunk has about this many cache lines for each row that passes through a tier.
const LINES_PER_STEP: usize = 2;

/// Addresses, which are never dereferenced.
#[derive(Clone, Copy)]
pub struct Prefetcher {
    next: *const u8,
    end: *const u8,
}

impl Prefetcher {
    pub const IDLE: Self = Self { next: ptr::null(), end: ptr::null() };

    pub fn new(bytes: &[u8]) -> Self {
        let range = bytes.as_ptr_range();
        Self { next: range.start, end: range.end }
    }

    #[inline(always)]
    pub fn step(&mut self, simd: impl Simd) {
        if self.next < self.end {
            for _ in 0..LINES_PER_STEP {
                simd.prefetch(self.next);
                self.next = self.next.wrapping_add(LANES);
            }
        }
    }
}
