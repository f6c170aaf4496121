use crate::{Buffer, Port};
use weft_core::{Memory, MemoryKind, Result};

const BATCH: usize = 64;

/// Registered buffers for outgoing messages, shared by a hub's links. There are as many as were
/// ever in flight at once, so one stalled peer never starves the others.
pub struct Parcels {
    size: usize,
    free: Vec<Buffer>,
    batches: Vec<*mut [u8]>,
}

// SAFETY: it owns the batches.
unsafe impl Send for Parcels {}

impl Parcels {
    /// # Safety
    /// `port` must be dropped first.
    pub unsafe fn new(size: usize, port: &mut impl Port) -> Result<Self> {
        let size = size.next_multiple_of(64);
        let mut parcels = Self { size, free: Vec::new(), batches: Vec::new() };
        parcels.grow(port).map(|()| parcels)
    }

    /// A buffer of full length that nothing else uses.
    #[inline]
    pub fn take(&mut self, port: &mut impl Port) -> Result<Buffer> {
        if self.free.is_empty() {
            self.grow(port)?;
        }
        Ok(self.free.pop().expect("a batch is not empty"))
    }

    #[inline]
    pub fn give_back(&mut self, parcel: Buffer) {
        self.free.push(Buffer { len: self.size, ..parcel });
    }

    #[cold]
    fn grow(&mut self, port: &mut impl Port) -> Result<()> {
        let batch = Box::into_raw(vec![0u8; BATCH * self.size].into_boxed_slice());
        let (first, len, kind) = (batch.cast::<u8>(), self.size, MemoryKind::Host);
        // SAFETY: a batch that is registered is freed only after the port is dropped.
        let region = unsafe {
            port.register(Memory::host(first, batch.len())).inspect_err(|_| free(batch))?
        };
        self.batches.push(batch);
        self.free.reserve(self.batches.len() * BATCH);
        let parcel = |at| Buffer { address: first.wrapping_add(at * len), len, kind, region };
        self.free.extend((0..BATCH).map(parcel));
        Ok(())
    }
}

/// # Safety
/// `batch` must come from a box, and be out of use.
unsafe fn free(batch: *mut [u8]) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(batch) });
}

impl Drop for Parcels {
    fn drop(&mut self) {
        // SAFETY: each came from a box, and the port that used it is gone.
        self.batches.drain(..).for_each(|batch| unsafe { free(batch) });
    }
}
