//! Flushes of GPU memory. NCCL reads a declined flush as "done", so a busy one waits here.

use crate::buffer::UserBuffer;
use crate::ids::{FlowKey, RailId, RailSet};
use weft_core::transport::{MAX_RECEIVES, Request};
use weft_core::{DeviceId, Result, error};

#[derive(Clone, Copy)]
pub struct Flush {
    pub memory: UserBuffer,
    pub unposted: RailSet,
    pub unfinished: RailSet,
}

/// The pending flushes. Their requests are numbered from where those of receives end.
#[derive(Default)]
pub struct Flushes {
    entries: [Option<Flush>; MAX_RECEIVES],
    held: usize,
    /// The devices of links that have gone, with writes that nothing has tried to flush since.
    pub orphaning_devices: Vec<DeviceId>,
    /// Such writes are left to the fabric's last resort, before the next flush ends.
    pub has_orphaned_writes: bool,
}

impl Flushes {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.held == 0
    }

    #[inline]
    pub fn owns(request: Request) -> bool {
        usize::from(request.0) >= MAX_RECEIVES
    }

    /// What links know a flush by.
    pub fn op(flow: FlowKey, index: u32) -> u32 {
        flow.0 * MAX_RECEIVES as u32 + index
    }

    /// The flow and the index that [`op`](Self::op) was given.
    pub fn named_by(op: u32) -> (FlowKey, u32) {
        (FlowKey(op / MAX_RECEIVES as u32), op % MAX_RECEIVES as u32)
    }

    /// The rails whose link may still read a buffer.
    pub fn rails_in_use(&self) -> RailSet {
        self.entries
            .iter()
            .flatten()
            .map(|flush| flush.unfinished)
            .fold(RailSet::EMPTY, RailSet::or)
    }

    /// Any of `rails` may have written the buffers, so each of them flushes.
    pub fn begin(&mut self, memory: UserBuffer, rails: RailSet) -> Result<Request> {
        let free = self.entries.iter().position(Option::is_none);
        let index =
            free.ok_or_else(|| error!(Usage, "more than {MAX_RECEIVES} flushes are pending"))?;
        self.entries[index] = Some(Flush { memory, unposted: rails, unfinished: rails });
        self.held += 1;
        Ok(Request((MAX_RECEIVES + index) as u16))
    }

    /// Each flush, with its index.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut Flush)> {
        (0..).zip(&mut self.entries).filter_map(|(index, flush)| Some((index, flush.as_mut()?)))
    }

    pub fn buffers(&self) -> impl Iterator<Item = &UserBuffer> {
        let entries = self.entries.iter().flatten().take(self.held);
        entries.filter(|flush| !flush.unfinished.is_empty()).map(|flush| &flush.memory)
    }

    pub fn handle_flushed(&mut self, index: u32, rail: RailId) {
        if let Some(Some(flush)) = self.entries.get_mut(index as usize) {
            flush.unfinished.remove(rail);
        }
    }

    /// Returns the buffer of a flush that the link had not finished, if there is one.
    pub fn handle_link_lost(&mut self, rail: RailId, device: DeviceId) -> Option<UserBuffer> {
        if !self.orphaning_devices.contains(&device) {
            self.orphaning_devices.push(device);
        }
        let mut interrupted = None;
        for (_, flush) in self.iter_mut().filter(|(_, flush)| flush.unfinished.contains(rail)) {
            flush.unposted.remove(rail);
            flush.unfinished.remove(rail);
            interrupted = Some(flush.memory);
        }
        interrupted
    }

    /// Frees `request` if it is done.
    pub fn finish(&mut self, request: Request) -> Result<bool> {
        let entry = self
            .entries
            .get_mut(usize::from(request.0) - MAX_RECEIVES)
            .filter(|entry| entry.is_some());
        let entry = entry.ok_or_else(|| error!(Usage, "a flush was tested after it was done"))?;
        let done = entry.take_if(|flush| flush.unfinished.is_empty()).is_some();
        self.held -= usize::from(done);
        Ok(done)
    }
}
