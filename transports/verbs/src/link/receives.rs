//! A ring of posted receives. They complete in order, so they are posted again a batch at a time,
//! from chains that are built once.

use super::pinned::Pinned;
use super::work::Id;
use crate::queue::QueuePair;
use crate::sys::{ibv_recv_wr, ibv_sge};
use std::ptr;
use weft_core::Result;

pub const BATCH: u32 = 16;

pub struct Receives {
    requests: Vec<ibv_recv_wr>,
    _buffers: Vec<ibv_sge>,
    slot_bytes: usize,
    memory: Pinned,
}

// SAFETY: its pointers lead only into its own vectors and memory.
unsafe impl Send for Receives {}

impl Receives {
    /// Posts `slots` receives, a multiple of [`BATCH`], that share `memory`. Each has `id` with its
    /// slot for a number.
    ///
    /// # Safety
    /// `pair` must be dropped before the result, or before `memory`'s other parts on a failure.
    pub unsafe fn post(
        pair: &QueuePair,
        id: Id,
        memory: Pinned,
        (slots, slot_bytes): (u32, usize),
    ) -> Result<Self> {
        let buffer = |slot| memory.buffer(slot as usize * slot_bytes, slot_bytes);
        let mut buffers: Vec<_> = (0..slots).map(buffer).collect();
        let mut requests = Vec::<ibv_recv_wr>::with_capacity(slots as usize);
        for slot in 0..slots {
            let following = requests.as_mut_ptr().wrapping_add(slot as usize + 1);
            requests.push(ibv_recv_wr {
                wr_id: Id { number: slot, ..id }.encode(),
                next: if Self::ends_batch(slot) { ptr::null_mut() } else { following },
                sg_list: buffers.as_mut_ptr().wrapping_add(slot as usize),
                num_sge: 1,
            });
        }
        let mut receives = Self { requests, _buffers: buffers, slot_bytes, memory };
        // SAFETY: `pair` is this ring's own, and no slot has been posted yet.
        (0..slots).try_for_each(|slot| unsafe { receives.recycle(pair, slot) })?;
        Ok(receives)
    }

    #[inline]
    fn ends_batch(slot: u32) -> bool {
        slot % BATCH == BATCH - 1
    }

    /// The first `len` bytes of `slot`.
    ///
    /// # Safety
    /// The slot's receive must have completed, and not been posted again.
    #[inline]
    pub unsafe fn bytes(&self, slot: u32, len: u32) -> &[u8] {
        let len = self.slot_bytes.min(len as usize);
        // SAFETY: `at` checks the range, and the device has finished with it.
        unsafe {
            std::slice::from_raw_parts(self.memory.at(slot as usize * self.slot_bytes, len), len)
        }
    }

    /// Brings the start of `slot` into the cache.
    #[inline(always)]
    pub fn touch(&self, slot: u32) {
        // SAFETY: `at` checks the range. The device may be writing the byte, whose value is unused.
        unsafe { self.memory.at(slot as usize * self.slot_bytes, 1).read_volatile() };
    }

    /// Says that `slot` has been read, which posts its batch again if it is the last of one.
    ///
    /// # Safety
    /// `pair` must be the one given to [`post`](Self::post).
    #[inline]
    pub unsafe fn recycle(&mut self, pair: &QueuePair, slot: u32) -> Result<()> {
        if Self::ends_batch(slot) {
            // SAFETY: `recycle` requires this ring's own pair. Slots are read in order, so the
            // whole batch has been.
            unsafe { self.post_batch(pair, slot + 1 - BATCH) }
        } else {
            Ok(())
        }
    }

    /// Posts the batch that starts at the slot `first`.
    ///
    /// # Safety
    /// `pair` must be the one given to [`post`](Self::post), and the batch must have been read.
    #[inline]
    pub unsafe fn post_batch(&mut self, pair: &QueuePair, first: u32) -> Result<()> {
        assert!((first as usize) < self.requests.len());
        // SAFETY: the chain lies within `requests`, and its memory outlives `pair`.
        unsafe { pair.receive(self.requests.as_mut_ptr().add(first as usize)) }
    }
}
