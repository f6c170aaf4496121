//! Notes and puts as frames on a socket. Payloads go straight from the caller's memory.

use socket2::Socket;
use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::{io, ptr};
use weft_core::wire::Writer;
use weft_core::{ByteQueue, Error, Result, error};

pub const HEADER: usize = 16;
pub const NOTE: u8 = 1;
pub const PUT: u8 = 2;
/// Gives the peer's kernel something to acknowledge. The peer ignores it.
pub const PING: u8 = 3;
/// The last frame of a data stream.
pub const END_OF_STREAM: u8 = 4;

/// One call returns to its caller after about this many bytes.
pub const QUANTUM: usize = 512 << 10;

/// Where a put goes.
#[derive(Clone, Copy, Debug)]
pub struct PutHeader {
    pub slot: u8,
    pub len: u32,
    pub offset: u32,
    pub stamp: u32,
}

impl PutHeader {
    pub fn encode(self) -> [u8; HEADER] {
        self.encode_as(PUT)
    }

    #[inline]
    fn encode_as(self, kind: u8) -> [u8; HEADER] {
        let (Self { slot, len, offset, stamp }, mut bytes) = (self, [0; HEADER]);
        Writer::new(&mut bytes).put(kind).put(slot).put(0u16).put(len).put(offset).put(stamp);
        bytes
    }
}

/// A frame that says nothing but its kind.
pub fn bare_frame(kind: u8) -> [u8; HEADER] {
    PutHeader { slot: 0, len: 0, offset: 0, stamp: 0 }.encode_as(kind)
}

/// A put that is yet to be written.
#[derive(Clone, Copy)]
pub struct Outgoing {
    pub header: PutHeader,
    pub source: usize,
    pub op: u32,
    /// The source stays unchanged until the put has landed, and not just until it is sent.
    pub may_lend: bool,
}

struct Payload {
    /// The queued bytes between the previous payload and this one.
    gap: usize,
    address: usize,
    len: usize,
    op: u32,
}

/// The frames that a socket has not taken yet.
pub struct Outbox {
    bytes: ByteQueue,
    payloads: VecDeque<Payload>,
    /// The sum of the payloads' gaps.
    gaps: usize,
}

pub fn iovec(address: usize, len: usize) -> libc::iovec {
    libc::iovec { iov_base: ptr::with_exposed_provenance_mut(address), iov_len: len }
}

pub fn message(vectors: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeroes are an empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len() as _);
    message
}

/// The bytes that a socket call moved, or `None` if it would have had to wait.
#[inline]
pub fn moved(returned: isize) -> Result<Option<usize>> {
    if returned >= 0 {
        return Ok(Some(returned as usize));
    }
    let cause = io::Error::last_os_error();
    match cause.raw_os_error() {
        Some(libc::EAGAIN | libc::EINTR) => Ok(None),
        Some(libc::EFAULT) => Err(error!(Argument, "a buffer is not in mapped host memory")),
        _ => Err(Error::from(cause)),
    }
}

impl Outbox {
    pub fn new(bytes: usize, payloads: usize) -> Self {
        Self { bytes: ByteQueue::new(bytes), payloads: VecDeque::with_capacity(payloads), gaps: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.payloads.is_empty()
    }

    /// Queues `note` if it fits.
    #[inline]
    pub fn add_note(&mut self, note: &[u8]) -> bool {
        let fits = self.bytes.room() >= HEADER + note.len();
        if fits {
            self.bytes.push(
                &PutHeader { slot: 0, len: note.len() as u32, offset: 0, stamp: 0 }.encode_as(NOTE),
            );
            self.bytes.push(note);
        }
        fits
    }

    /// Queues a ping. The outbox must be empty.
    pub fn add_ping(&mut self) {
        self.bytes.push(&bare_frame(PING));
    }

    /// Queues `put` if it fits.
    ///
    /// # Safety
    /// Its source must stay readable until `write` reports it, or this is dropped.
    #[inline]
    pub unsafe fn add_put(&mut self, put: Outgoing) -> bool {
        // Notes wait behind these, so no more are held than one call writes.
        let held: usize = self.payloads.iter().map(|payload| payload.len).sum();
        let has_place = self.payloads.len() < self.payloads.capacity() && held < QUANTUM;
        let fits = has_place && self.bytes.room() >= HEADER;
        if fits {
            self.bytes.push(&put.header.encode());
            let gap = self.bytes.len() - std::mem::replace(&mut self.gaps, self.bytes.len());
            self.payloads.push_back(Payload {
                gap,
                address: put.source,
                len: put.header.len as usize,
                op: put.op,
            });
        }
        fits
    }

    /// Makes one system call, and reports each put that it finishes.
    #[inline]
    pub fn write(&mut self, socket: &Socket, sent: impl FnMut(u32)) -> Result<()> {
        let (fd, bytes) = (socket.as_raw_fd(), self.bytes.bytes());
        if !self.payloads.is_empty() {
            return self.write_payloads(fd, sent);
        }
        // SAFETY: the pointer and length describe `bytes`.
        let written =
            unsafe { libc::send(fd, bytes.as_ptr().cast(), bytes.len(), libc::MSG_NOSIGNAL) };
        self.bytes.consume(moved(written)?.unwrap_or(0));
        Ok(())
    }

    fn write_payloads(&mut self, fd: i32, mut sent: impl FnMut(u32)) -> Result<()> {
        const BATCH: usize = 8;
        let start = self.bytes.bytes().as_ptr().expose_provenance();
        let mut vectors = [iovec(0, 0); 2 * BATCH + 1];
        let (mut count, mut next, mut total) = (0, start, 0);
        for payload in self.payloads.iter().take(BATCH) {
            vectors[count] = iovec(next, payload.gap);
            vectors[count + 1] = iovec(payload.address, payload.len);
            (count, next, total) = (count + 2, next + payload.gap, total + payload.len);
            if total >= QUANTUM {
                break;
            }
        }
        if count / 2 == self.payloads.len() {
            vectors[count] = iovec(next, self.bytes.len() - self.gaps);
            count += 1;
        }
        // SAFETY: each vector lies in `bytes`, or in a source that `add_put` was promised.
        let written =
            unsafe { libc::sendmsg(fd, &message(&mut vectors[..count]), libc::MSG_NOSIGNAL) };
        let mut left = moved(written)?.unwrap_or(0);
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
            sent(payload.op);
            self.payloads.pop_front();
        }
        self.bytes.consume(left);
        Ok(())
    }
}
