//! The frames that a control socket has not taken yet. Unless they are compressed, payloads go
//! straight from the caller's memory.

use crate::encoder::Encoder;
use crate::frames::{HEADER, Header, Kind, QUANTUM};
use crate::put::Outgoing;
use crate::wire::{Wire, iovec, iovec_of};
use std::collections::VecDeque;
use std::os::fd::RawFd;
use weft_core::{ByteQueue, Result};

/// The body of one frame of a put.
struct Payload {
    /// The queued bytes between the previous payload and this one.
    gap: usize,
    address: usize,
    len: usize,
    /// It lies in the encoder, which can make no other frame until it is written.
    is_compressed: bool,
    /// The put that it ends, if any.
    op: Option<u32>,
}

pub struct Outbox {
    /// Headers and notes.
    bytes: ByteQueue,
    payloads: VecDeque<Payload>,
    /// The sum of the payloads' gaps.
    gaps: usize,
    /// The put that is not all in frames yet, and how much of it is.
    unframed: Option<(Outgoing, usize)>,
    encoder: Encoder,
}

impl Outbox {
    pub fn new(bytes: usize, payloads: usize, encoder: Encoder) -> Self {
        let (bytes, payloads) = (ByteQueue::new(bytes), VecDeque::with_capacity(payloads));
        Self { bytes, payloads, gaps: 0, unframed: None, encoder }
    }

    /// No put is unframed then, since one is framed whenever there is room.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.payloads.is_empty()
    }

    /// Queues `note` if it fits.
    #[inline]
    pub fn add_note(&mut self, note: &[u8]) -> bool {
        let fits = self.bytes.room() >= HEADER + note.len();
        if fits {
            self.bytes.push(&self.header_of(note));
            self.bytes.push(note);
        }
        fits
    }

    #[inline]
    fn header_of(&self, note: &[u8]) -> [u8; HEADER] {
        Header::bare(Kind::Note).with_body(note, self.encoder.encoding.is_summed).encode()
    }

    /// Writes `note`, and queues only what the socket does not take. The outbox must be empty.
    pub fn write_note(&mut self, note: &[u8], socket: RawFd, wire: &mut Wire) -> Result<()> {
        let header = self.header_of(note);
        // SAFETY: the vectors are `header` and `note`, and `bytes` keeps what is not taken.
        let written = unsafe { wire.send(socket, &[iovec_of(&header), iovec_of(note)]) };
        // After a failure the note stays queued too, so that nobody takes it for sent.
        let taken = *written.as_ref().unwrap_or(&0);
        self.bytes.push(&header[taken.min(HEADER)..]);
        self.bytes.push(&note[taken.saturating_sub(HEADER)..]);
        written.map(drop)
    }

    /// Queues a ping. The outbox must be empty.
    pub fn add_ping(&mut self) {
        self.bytes.push(&Header::bare(Kind::Ping).encode());
    }

    /// Queues `put` if it fits.
    ///
    /// # Safety
    /// Its source must stay readable and unchanged until `write` reports it, or this is dropped.
    #[inline]
    pub unsafe fn add_put(&mut self, put: Outgoing) -> bool {
        let fits = self.unframed.is_none();
        if fits {
            self.unframed = Some((put, 0));
            self.add_frames();
        }
        fits
    }

    fn has_room_for_a_frame(&self) -> bool {
        // Notes wait behind these, so no more are held than one call writes.
        let held: usize = self.payloads.iter().map(|payload| payload.len).sum();
        held < QUANTUM
            && self.payloads.len() < self.payloads.capacity()
            && self.bytes.room() >= HEADER
            && self.payloads.back().is_none_or(|last| !last.is_compressed)
    }

    fn add_frames(&mut self) {
        while let Some((put, done)) = self.unframed
            && self.has_room_for_a_frame()
        {
            // SAFETY: `add_put` was promised the source, and some of it is unframed.
            let frame = unsafe { self.encoder.next_frame(&put, done) };
            self.bytes.push(&frame.header);
            let done = done + frame.part_len;
            self.unframed = (done < put.header.len as usize).then_some((put, done));
            self.payloads.push_back(Payload {
                gap: self.bytes.len() - std::mem::replace(&mut self.gaps, self.bytes.len()),
                address: frame.body,
                len: frame.body_len,
                is_compressed: frame.is_compressed,
                op: self.unframed.is_none().then_some(put.op),
            });
        }
    }

    /// Writes once, and reports each put that this finishes.
    #[inline]
    pub fn write(&mut self, socket: RawFd, wire: &mut Wire, sent: impl FnMut(u32)) -> Result<()> {
        if self.payloads.is_empty() {
            // SAFETY: the vector is `bytes`, which keeps what is not taken.
            let written = unsafe { wire.send(socket, &[iovec_of(self.bytes.bytes())]) }?;
            self.bytes.consume(written);
        } else {
            let written = self.write_payloads(socket, wire)?;
            self.consume(written, sent);
        }
        if self.unframed.is_some() {
            self.add_frames();
        }
        Ok(())
    }

    fn write_payloads(&self, socket: RawFd, wire: &mut Wire) -> Result<usize> {
        const BATCH: usize = 8;
        let start = self.bytes.bytes().as_ptr().expose_provenance();
        let mut vectors = [iovec(0, 0); 2 * BATCH + 1];
        let (mut count, mut next) = (0, start);
        for payload in self.payloads.iter().take(BATCH) {
            vectors[count] = iovec(next, payload.gap);
            vectors[count + 1] = iovec(payload.address, payload.len);
            (count, next) = (count + 2, next + payload.gap);
        }
        if count / 2 == self.payloads.len() {
            vectors[count] = iovec(next, self.bytes.len() - self.gaps);
            count += 1;
        }
        // SAFETY: each vector lies in `bytes`, in a source that `add_put` was promised, or in the
        // encoder, which rests until its payload is written.
        unsafe { wire.send(socket, &vectors[..count]) }
    }

    fn consume(&mut self, mut left: usize, mut sent: impl FnMut(u32)) {
        while let Some(payload) = self.payloads.front_mut() {
            let of_gap = payload.gap.min(left);
            let of_payload = payload.len.min(left - of_gap);
            self.bytes.consume(of_gap);
            (self.gaps, left) = (self.gaps - of_gap, left - of_gap - of_payload);
            payload.gap -= of_gap;
            (payload.address, payload.len) =
                (payload.address + of_payload, payload.len - of_payload);
            if payload.len > 0 {
                break;
            }
            payload.op.map(&mut sent);
            self.payloads.pop_front();
        }
        self.bytes.consume(left);
    }

    pub fn has_buffer(&self) -> bool {
        self.encoder.has_buffer()
    }

    /// Gives back the encoder's buffer, unless it is in use.
    pub fn shrink(&mut self) {
        if self.payloads.is_empty() {
            self.encoder.shrink();
        }
    }
}
