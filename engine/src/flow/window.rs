//! The limits of one flow. They bound what its peer must hold, so that a flow which nobody reads
//! never fills a link that others use.

use crate::wire::record::Eager;
use weft_core::fabric::Tuning;

/// The most receive buffers that a flow has at once. Buffer `n` is in entry `n % BUFFERS` of a table
/// at either end.
pub const BUFFERS: usize = 256;

#[inline]
pub fn entry(buffer: u64) -> usize {
    buffer as usize % BUFFERS
}

/// Which host messages a sender may send eagerly.
#[derive(Clone, Copy)]
pub struct EagerLimits {
    /// Those up to this length always are.
    pub short: usize,
    /// What the two ends have agreed on. Up to this, they are where that is quicker than a put.
    pub medium: usize,
}

impl EagerLimits {
    pub fn new(agreed: usize, tuning: &Tuning) -> Self {
        Self { short: tuning.short_eager_limit.unwrap_or(agreed).min(agreed), medium: agreed }
    }
}

/// The bytes of eager records that either end holds: the sender for replay, the receiver for
/// messages that came before their buffers.
pub fn window(eager_limit: usize) -> usize {
    (6 * eager_limit).max(48 << 10)
}

/// What an eager message counts against the window. The floor bounds the number of messages, and
/// with it the time that a search of a backlog takes.
#[inline]
pub fn cost(payload: usize) -> u64 {
    (Eager::HEADER + payload).max(256) as u64
}
