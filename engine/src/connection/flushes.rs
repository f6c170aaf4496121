//! Flushes of GPU memory. NCCL reads a declined flush as "done", so a busy one waits here.

use crate::flow::Loan;
use crate::rails::RailSet;
use weft_core::transport::{MAX_RECEIVES, Request};
use weft_core::{DeviceId, Result, error};

#[derive(Clone, Copy)]
pub struct Flush {
    pub loan: Loan,
    pub unposted: RailSet,
    pub unfinished: RailSet,
}

/// The pending flushes. Their requests are numbered from where those of receives end.
#[derive(Default)]
pub struct Flushes {
    slots: [Option<Flush>; MAX_RECEIVES],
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

    /// Any of `rails` may have written the buffers, so each of them flushes.
    pub fn begin(&mut self, loan: Loan, rails: RailSet) -> Result<Request> {
        let free = self.slots.iter().position(Option::is_none);
        let index =
            free.ok_or_else(|| error!(Usage, "more than {MAX_RECEIVES} flushes are pending"))?;
        self.slots[index] = Some(Flush { loan, unposted: rails, unfinished: rails });
        self.held += 1;
        Ok(Request((MAX_RECEIVES + index) as u16))
    }

    /// Each flush, with the `op` that links know it by.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut Flush)> {
        (0..).zip(&mut self.slots).filter_map(|(op, flush)| Some((op, flush.as_mut()?)))
    }

    pub fn loans(&self) -> impl Iterator<Item = &Loan> {
        let slots = self.slots.iter().flatten().take(self.held);
        slots.filter(|flush| !flush.unfinished.is_empty()).map(|flush| &flush.loan)
    }

    pub fn on_flushed(&mut self, op: u32, rail: usize) {
        if let Some(Some(flush)) = self.slots.get_mut(op as usize) {
            flush.unfinished.remove(rail);
        }
    }

    /// Returns the buffer of a flush that the link had not finished, if there is one.
    pub fn on_link_lost(&mut self, rail: usize, device: DeviceId) -> Option<Loan> {
        if !self.orphaning_devices.contains(&device) {
            self.orphaning_devices.push(device);
        }
        let mut interrupted = None;
        for (_, flush) in self.iter_mut().filter(|(_, flush)| flush.unfinished.contains(rail)) {
            flush.unposted.remove(rail);
            flush.unfinished.remove(rail);
            interrupted = Some(flush.loan);
        }
        interrupted
    }

    /// Frees `request` if it is done.
    pub fn finish(&mut self, request: Request) -> Result<bool> {
        let slot =
            self.slots.get_mut(usize::from(request.0) - MAX_RECEIVES).filter(|slot| slot.is_some());
        let slot = slot.ok_or_else(|| error!(Usage, "a flush was tested after it was done"))?;
        let done = slot.take_if(|flush| flush.unfinished.is_empty()).is_some();
        self.held -= usize::from(done);
        Ok(done)
    }
}
