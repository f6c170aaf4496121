//! Writes one put to a data stream, frame by frame.

use crate::encoder::{Encoder, Frame};
use crate::frames::{HEADER, QUANTUM};
use crate::put::Outgoing;
use crate::splice::{self, Pipe};
use crate::wire::{Wire, iovec, iovec_of};
use std::os::fd::RawFd;
use weft_core::Result;

/// A put that a stream has begun.
pub struct Transfer {
    put: Outgoing,
    /// The bytes of the put whose frames are written.
    done: usize,
    /// The next frame, and how much of its header and body the socket has taken.
    frame: Option<(Frame, usize)>,
    /// How many bytes the socket has taken in all.
    pub written: usize,
    /// Its memory may not be lent, or cannot be, as with some that a driver has mapped.
    must_copy: bool,
    /// The socket may refer to some of its pages.
    pub has_lent: bool,
}

impl Transfer {
    /// Only a stream in the clear `may_lend`.
    pub fn new(put: Outgoing, may_lend: bool) -> Self {
        let must_copy = !(may_lend && put.may_lend);
        Self { put, done: 0, frame: None, written: 0, must_copy, has_lent: false }
    }

    /// Writes about a quantum at most, and returns the put's `op` once the socket has all of it.
    /// Nothing else may use `encoder` until then.
    ///
    /// # Safety
    /// The source must stay readable and unchanged until the peer has it and the kernel has let it
    /// go, or until a [`Retraction`](crate::lending::Retraction) is complete.
    pub unsafe fn advance(
        &mut self,
        socket: RawFd,
        wire: &mut Wire,
        encoder: &mut Encoder,
        pipe: &mut Option<Pipe>,
    ) -> Result<Option<u32>> {
        let (len, limit) = (self.put.header.len as usize, self.done + QUANTUM);
        while self.done < len.min(limit) {
            let (frame, taken) = self.frame.get_or_insert_with(|| {
                // SAFETY: the source is readable and unchanged, and not all of it is done.
                (unsafe { encoder.next_frame(&self.put, self.done) }, 0)
            });
            let header = &frame.header[HEADER.min(*taken)..];
            let of_body = taken.saturating_sub(HEADER);
            let body = (frame.body + of_body, frame.body_len - of_body);
            let mut lent = None;
            if !self.must_copy && !frame.is_compressed {
                lent = splice::lend(pipe, socket, header, body);
                self.must_copy = lent.is_none();
                self.has_lent |= lent.is_some();
            }
            // SAFETY: the vectors describe the header, and part of the source or of the encoder.
            let copy = || unsafe { wire.send(socket, &[iovec_of(header), iovec(body.0, body.1)]) };
            let written = lent.unwrap_or_else(copy)?;
            *taken += written;
            self.written += written;
            if *taken < HEADER + frame.body_len {
                return Ok(None);
            }
            self.done += frame.part_len;
            self.frame = None;
        }
        Ok((self.done == len).then_some(self.put.op))
    }
}
