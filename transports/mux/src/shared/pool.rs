use crate::provider::{Buffer, Endpoint};
use weft_core::{Memory, MemoryKind, Result};

/// A pool grows by about this much at a time.
const BATCH_BYTES: usize = 512 << 10;

/// Registered buffers of one size, shared by a shared endpoint's links. There are as many as were
/// ever in use at once, so one stalled peer never starves the others.
pub struct Pool {
    size: usize,
    free: Vec<Buffer>,
    batches: Vec<*mut [u8]>,
}

// SAFETY: it owns the batches.
unsafe impl Send for Pool {}

impl Pool {
    /// # Safety
    /// Every endpoint that its methods are given must be dropped first.
    pub unsafe fn new(size: usize) -> Self {
        Self { size: size.next_multiple_of(64), free: Vec::new(), batches: Vec::new() }
    }

    /// A buffer of full length that nothing else uses.
    #[inline]
    pub fn take(&mut self, endpoint: &mut impl Endpoint) -> Result<Buffer> {
        if self.free.is_empty() {
            self.grow(endpoint)?;
        }
        Ok(self.free.pop().expect("a batch is not empty"))
    }

    #[inline]
    pub fn give_back(&mut self, buffer: Buffer) {
        self.free.push(Buffer { len: self.size, ..buffer });
    }

    #[cold]
    pub fn grow(&mut self, endpoint: &mut impl Endpoint) -> Result<()> {
        let count = BATCH_BYTES.div_ceil(self.size);
        let batch = Box::into_raw(vec![0u8; count * self.size].into_boxed_slice());
        let (first, len, kind) = (batch.cast::<u8>(), self.size, MemoryKind::Host);
        // SAFETY: a batch that is registered is freed only after the endpoint is dropped.
        let region = unsafe {
            endpoint.register(Memory::host(first, batch.len())).inspect_err(|_| free(batch))?
        };
        self.batches.push(batch);
        self.free.reserve(self.batches.len() * count);
        let buffer = |at| Buffer { address: first.wrapping_add(at * len), len, kind, region };
        self.free.extend((0..count).map(buffer));
        Ok(())
    }
}

/// # Safety
/// `batch` must come from a box, and be out of use.
unsafe fn free(batch: *mut [u8]) {
    // SAFETY: `batch` came from `Box::into_raw`, and nothing uses it any more.
    drop(unsafe { Box::from_raw(batch) });
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: each came from a box, and the endpoint that used it is gone.
        self.batches.drain(..).for_each(|batch| unsafe { free(batch) });
    }
}
