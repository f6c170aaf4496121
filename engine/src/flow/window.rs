//! The limits of one flow. They bound what its peer must hold, so that a flow which nobody reads
//! never fills a link that others use.

use crate::wire::record::Eager;

/// The most receive buffers that a flow has at once. Buffer `n` is in entry `n % BUFFERS` of a table
/// at either end.
pub const BUFFERS: usize = 256;

#[inline]
pub fn entry(buffer: u64) -> usize {
    buffer as usize % BUFFERS
}

/// The bytes of eager records that either end holds: the sender for replay, the receiver for
/// messages that came before their buffers.
pub fn window(eager_limit: usize) -> usize {
    (3 * eager_limit).max(48 << 10)
}

/// What an eager message counts against the window. The floor bounds the number of messages, and
/// with it the time that a search of a backlog takes.
#[inline]
pub fn cost(payload: usize) -> u64 {
    (Eager::HEADER + payload).max(256) as u64
}
