//! The puts of one link whose target is GPU memory: read into a block, and then copied in.
//!
//! A block is taken only when its put arrives, so an exposed buffer costs no memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use weft_core::fabric::{Event, SLOTS};
use weft_core::staging::{IncomingPut, Placer};
use weft_core::{Result, error, lock};
use weft_cuda::{Block, Copier, Transfer};

struct Exposure {
    address: usize,
    /// What puts may still bring. Each byte comes once, which bounds the blocks that a peer can take.
    room: usize,
    copier: Result<&'static Copier>,
}

#[derive(PartialEq)]
enum Stage {
    /// The inner link may write the block.
    Filling,
    Filled,
    /// Its buffer was withdrawn first.
    Orphaned,
}

struct Arrival {
    put: IncomingPut,
    stage: Stage,
    block: Block,
    destination: usize,
    copier: &'static Copier,
}

struct Table {
    exposures: Box<[Option<Exposure>]>,
    /// No two have the same stamp.
    arrivals: Vec<Arrival>,
}

/// What the inner link's threads share with its caller. The inner link is never called under its lock.
struct Shared(Mutex<Table>);

// SAFETY: a block leaves the table only once it is filled, and a stamp names one block.
unsafe impl Placer for Shared {
    fn place(&self, put: IncomingPut) -> Result<*mut u8> {
        let Table { exposures, arrivals } = &mut *lock(&self.0);
        let is_new = arrivals.iter().all(|arrival| arrival.put.stamp != put.stamp);
        let exposure = exposures[usize::from(put.slot)].as_mut();
        let Some(exposure) = exposure.filter(|exposure| is_new && put.len <= exposure.room) else {
            return Err(error!(Remote, "the peer put the same piece of a buffer twice"));
        };
        let copier = exposure.copier.clone()?;
        let block = copier.block(put.len)?;
        exposure.room -= put.len;
        let (address, destination) = (block.address(), exposure.address + put.offset);
        arrivals.push(Arrival { put, stage: Stage::Filling, block, destination, copier });
        Ok(address)
    }

    fn handle_filled(&self, stamp: u32) {
        let arrivals = &mut lock(&self.0).arrivals;
        let arrival = arrivals.iter_mut().find(|arrival| arrival.put.stamp == stamp);
        if let Some(arrival) = arrival.filter(|arrival| arrival.stage == Stage::Filling) {
            arrival.stage = Stage::Filled;
        }
    }
}

pub struct Inbound {
    shared: Arc<Shared>,
    copying: VecDeque<(IncomingPut, Transfer)>,
    failure: Option<weft_core::Error>,
}

impl Inbound {
    pub fn new() -> Self {
        let table = Table { exposures: (0..SLOTS).map(|_| None).collect(), arrivals: Vec::new() };
        Self { shared: Arc::new(Shared(table.into())), copying: VecDeque::new(), failure: None }
    }

    pub fn is_idle(&self) -> bool {
        self.copying.is_empty() && self.failure.is_none()
    }

    /// Returns what places the buffer's puts.
    ///
    /// # Safety
    /// `copier` must reach the buffer, which must stay mapped until it is withdrawn or this is closed.
    pub unsafe fn expose(
        &mut self,
        slot: u8,
        address: *mut u8,
        len: usize,
        copier: Result<&'static Copier>,
    ) -> Arc<dyn Placer> {
        let exposure = Exposure { address: address.expose_provenance(), room: len, copier };
        lock(&self.shared.0).exposures[usize::from(slot)] = Some(exposure);
        Arc::clone(&self.shared) as _
    }

    /// Follows the inner link's `withdraw`. Afterwards no copy writes the buffer.
    pub fn withdraw(&mut self, slot: u8) {
        let mut table = lock(&self.shared.0);
        table.exposures[usize::from(slot)] = None;
        let mut is_clean = true;
        for arrival in table.arrivals.iter_mut().filter(|arrival| arrival.put.slot == slot) {
            arrival.stage = Stage::Orphaned;
            is_clean = false;
        }
        drop(table);
        let before = self.copying.len();
        self.copying.retain(|(put, _)| put.slot != slot);
        if !is_clean || self.copying.len() < before {
            self.failure = Some(error!(Remote, "the peer kept writing to a finished buffer"));
        }
    }

    /// Returns whether the put is one of these, which [`poll`](Self::poll) reports in its turn.
    pub fn handle_landed(&mut self, stamp: u32) -> bool {
        let mut table = lock(&self.shared.0);
        let Some(index) = table.arrivals.iter().position(|arrival| arrival.put.stamp == stamp)
        else {
            return false;
        };
        if table.arrivals[index].stage != Stage::Filled {
            self.failure.get_or_insert_with(|| error!(Remote, "the peer gave two puts one stamp"));
            return true;
        }
        let Arrival { put, block, destination, copier, .. } = table.arrivals.swap_remove(index);
        drop(table);
        let destination = std::ptr::with_exposed_provenance_mut(destination);
        // SAFETY: the put lies within a buffer that is still exposed, and withdrawing that or
        // closing this ends the transfer.
        match unsafe { copier.copy_in(block, destination) } {
            Ok(transfer) => self.copying.push_back((put, transfer)),
            Err(error) => self.failure = Some(error),
        }
        true
    }

    /// Reports the puts that the GPU can see.
    pub fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        while let Some((put, transfer)) = self.copying.front()
            && transfer.is_complete()?
        {
            sink(Event::Landed { stamp: put.stamp, len: put.len });
            self.copying.pop_front();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Returns whether no copy writes GPU memory any more.
    pub fn poll_close(&mut self) -> bool {
        self.copying.retain(|(_, transfer)| !transfer.poll_cancel());
        self.copying.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_cannot_be_reached_fails_its_first_put_and_nothing_sooner() {
        let mut inbound = Inbound::new();
        // SAFETY: with no copier, nothing is written.
        let placer =
            unsafe { inbound.expose(3, std::ptr::null_mut(), 64, Err(error!(Usage, "why"))) };
        assert!(inbound.poll(&mut |_| {}).is_ok() && inbound.is_idle());
        let put = IncomingPut { slot: 3, offset: 0, len: 64, stamp: 1 };
        assert_eq!(placer.place(put).unwrap_err().to_string(), "why");
    }
}
