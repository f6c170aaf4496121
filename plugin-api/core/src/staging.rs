//! What a link that reaches only host memory offers, so that another layer can carry GPU memory over
//! it a put at a time. None of it shows on the wire.

use crate::Result;
use crate::fabric::{Link, Posted, Put, Target};
use std::sync::Arc;

/// One of the peer's puts, whose bytes are about to be read.
#[derive(Clone, Copy, Debug)]
pub struct IncomingPut {
    /// The buffer that it is for.
    pub slot: u8,
    /// Where it belongs within that buffer.
    pub offset: usize,
    /// Its length. It is not empty, and lies within the buffer.
    pub len: usize,
    /// As in [`Event::Landed`](crate::fabric::Event::Landed).
    pub stamp: u32,
}

/// Supplies host memory for each put as it arrives. It is called on any thread, and never waits.
///
/// # Safety
/// What [`place`](Self::place) returns must be writable for the put's length until
/// [`handle_filled`](Self::handle_filled) is called for it, or until the placer is dropped.
pub unsafe trait Placer: Send + Sync {
    /// Where to write `put`. An error fails the link.
    fn place(&self, put: IncomingPut) -> Result<*mut u8>;

    /// The link has written all of the placed put with this stamp, and will report it landed.
    fn handle_filled(&self, stamp: u32);
}

/// A link whose puts can pass through memory that is soon used again.
///
/// # Safety
/// It writes a placed put only within its length, and only until it reports it filled. It holds the
/// placer for as long as it may write.
pub unsafe trait Stageable: Link {
    /// As [`expose`](Link::expose), for `len` bytes that the link cannot write. All calls on one
    /// link pass the same placer.
    fn expose_staged(&mut self, slot: u8, len: usize, placer: Arc<dyn Placer>) -> Result<Target>;

    /// As [`put`](Link::put), from host memory that is not registered.
    ///
    /// # Safety
    /// The source must stay valid and unchanged until the put is
    /// [`Sent`](crate::fabric::Event::Sent), or until the link is dropped. It need not have landed.
    unsafe fn put_staged(&mut self, put: Put<'_, ()>) -> Result<Posted>;
}
