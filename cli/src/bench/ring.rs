//! One end of a connection, with a ring of buffers: the timed path.
//!
//! Each message carries its number in its first and last bytes, which the receiver checks at once
//! along with the reported size. The bytes between are written before the clock starts, and
//! compared after it stops, for the last message in each buffer.

use super::plan::stride;
use crate::sweep::Data;
use std::mem::ManuallyDrop;
use weft_conformance::{Pages, Pattern};
use weft_core::Result;
use weft_core::transport::{
    Buffer, Connection, MAX_GROUP, MAX_RECEIVES, Receiver, Region, Request, Sender,
};

const STAMP: usize = size_of::<u64>();

/// Writes as much of `stamp` as fits. Neither this nor [`is_marked`] may call into libc, which
/// would cost more than all the rest of a message.
#[inline]
fn mark(place: &mut [u8], stamp: u64) {
    match place.first_chunk_mut() {
        Some(whole) => *whole = stamp.to_le_bytes(),
        None => place.iter_mut().zip(0..).for_each(|(byte, at)| *byte = (stamp >> (8 * at)) as u8),
    }
}

#[inline]
fn is_marked(place: &[u8], stamp: u64) -> bool {
    match place.first_chunk() {
        Some(&whole) => u64::from_le_bytes(whole) == stamp,
        None => place.iter().zip(stamp.to_le_bytes()).all(|(&byte, expected)| byte == expected),
    }
}

pub struct Ring<C: ?Sized> {
    /// Only `close` releases these: after a failure, requests may still be using the pages.
    owned: ManuallyDrop<(Box<C>, Pages)>,
    region: Region,
    data: Data,
    bytes: usize,
    stride: usize,
    depth: usize,
    seed: usize,
    requests: [Request; MAX_RECEIVES],
    /// The slots of the next message to post and of the oldest in flight.
    head: usize,
    tail: usize,
    posted: u64,
    pub done: u64,
    /// A bit for each slot whose last message has been counted as wrong.
    faulty: u32,
    wrong: u64,
}

impl<C: Connection + ?Sized> Ring<C> {
    pub fn new(connection: Box<C>, len: usize, data: Data) -> Result<Self> {
        let owned = ManuallyDrop::new((connection, Pages::new(len)?));
        // SAFETY: the pages are unmapped only by `close`, after it has deregistered them.
        let region = unsafe { owned.0.register(owned.1.memory()) }?;
        let requests = [Request(0); _];
        let (bytes, stride, depth, seed, head, tail) = Default::default();
        let (posted, done, faulty, wrong) = Default::default();
        Ok(Self {
            owned,
            region,
            data,
            bytes,
            stride,
            depth,
            seed,
            requests,
            head,
            tail,
            posted,
            done,
            faulty,
            wrong,
        })
    }

    pub fn close(self) -> Result<()> {
        // SAFETY: the region is this connection's, and is not used again.
        unsafe { self.owned.0.deregister(self.region) }?;
        drop(ManuallyDrop::into_inner(self.owned));
        Ok(())
    }

    /// Starts a series of messages. Nothing is in flight.
    fn reset(&mut self, bytes: usize, depth: usize, seed: usize) {
        (self.bytes, self.stride, self.depth, self.seed) = (bytes, stride(bytes), depth, seed);
        (self.head, self.tail, self.posted, self.done) = (0, 0, 0, 0);
        (self.faulty, self.wrong) = (0, 0);
    }

    /// The buffer of a slot that is not in flight, as its first stamp, body and last stamp.
    #[inline]
    fn parts(&mut self, slot: usize) -> [&mut [u8]; 3] {
        // SAFETY: the transport has no request on this slot, and `self` is borrowed.
        let bytes = unsafe { self.owned.1.bytes(slot * self.stride, self.bytes) };
        let (first, rest) = bytes.split_at_mut(bytes.len().min(STAMP));
        let (body, last) = rest.split_at_mut(rest.len().saturating_sub(STAMP));
        [first, body, last]
    }

    #[inline]
    fn stamp(&self, number: u64) -> u64 {
        number.wrapping_add(self.seed as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    #[inline]
    fn has_room(&self, limit: u64) -> bool {
        self.posted < limit && self.posted - self.done < self.depth as u64
    }

    #[inline]
    fn next_buffer(&self) -> Buffer {
        let address = self.owned.1.at(self.head * self.stride, self.bytes);
        Buffer { address, len: self.bytes, tag: 0, region: Some(self.region) }
    }

    #[inline]
    fn after(&self, slot: usize) -> usize {
        if slot + 1 == self.depth { 0 } else { slot + 1 }
    }

    #[inline]
    fn keep(&mut self, request: Option<Request>) -> bool {
        let Some(request) = request else { return false };
        self.requests[self.head] = request;
        self.head = self.after(self.head);
        self.posted += 1;
        true
    }

    /// Polls the oldest request, as NCCL does. If it is done, returns its slot and its size.
    #[inline]
    fn retire(&mut self) -> Result<Option<(usize, usize)>> {
        // A plugin that reports no size leaves the expected one.
        let mut sizes = [self.bytes; MAX_GROUP];
        let slot = self.tail;
        if self.done == self.posted || self.owned.0.test(self.requests[slot], &mut sizes)?.is_none()
        {
            return Ok(None);
        }
        self.tail = self.after(slot);
        self.done += 1;
        Ok(Some((slot, sizes[0])))
    }
}

impl Ring<dyn Sender> {
    pub fn prepare(&mut self, bytes: usize, depth: usize, seed: usize) {
        self.reset(bytes, depth, seed);
        (0..depth).for_each(|slot| self.data.sequence(seed + slot).write(self.parts(slot)[1]));
    }

    /// Sends until `limit` messages are posted or there is no room. Returns whether any was.
    #[inline]
    pub fn post(&mut self, limit: u64) -> Result<bool> {
        let before = self.posted;
        while self.has_room(limit) {
            let stamp = self.stamp(self.posted);
            let [first, _, last] = self.parts(self.head);
            mark(first, stamp);
            mark(last, stamp);
            // SAFETY: the slot is registered, and is left alone until its request is done.
            let request = unsafe { self.owned.0.send(&self.next_buffer()) }?;
            if !self.keep(request) {
                break;
            }
        }
        Ok(self.posted > before)
    }

    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        Ok(self.retire()?.is_some())
    }
}

impl Ring<dyn Receiver> {
    pub fn prepare(&mut self, bytes: usize, depth: usize, seed: usize) {
        self.reset(bytes, depth, seed);
        (0..depth).for_each(|slot| self.parts(slot)[1].fill(Pattern::BLANK));
    }

    /// Posts receives until `limit` are posted or there is no room. Returns whether any was.
    #[inline]
    pub fn post(&mut self, limit: u64) -> Result<bool> {
        let before = self.posted;
        while self.has_room(limit) {
            // SAFETY: the slot is registered, and is left alone until its request is done.
            let request = unsafe { self.owned.0.receive(&[self.next_buffer()]) }?;
            if !self.keep(request) {
                break;
            }
        }
        Ok(self.posted > before)
    }

    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        let (stamp, bytes) = (self.stamp(self.done), self.bytes);
        let Some((slot, size)) = self.retire()? else { return Ok(false) };
        let [first, _, last] = self.parts(slot);
        let wrong = size != bytes || !is_marked(first, stamp) || !is_marked(last, stamp);
        self.wrong += u64::from(wrong);
        self.faulty = self.faulty & !(1 << slot) | u32::from(wrong) << slot;
        Ok(true)
    }

    /// The number of wrong messages in the series, which has ended.
    pub fn verify(&mut self) -> u64 {
        for slot in 0..self.depth.min(self.done as usize) {
            let intact = self.data.sequence(self.seed + slot).starts_with(self.parts(slot)[1]);
            self.wrong += u64::from(!intact && self.faulty & 1 << slot == 0);
        }
        self.wrong
    }
}
