//! The caller's memory, as the flows hold it. All of their access to it is here.

use weft_core::transport::Region;
use weft_core::{MemoryKind, copy_in_order};

/// The longest message: NCCL's `test` reports sizes as `int`.
pub const MAX_MESSAGE: usize = i32::MAX as usize;

/// A message of the engine's own, which stands in for a caller's whose send has completed.
pub struct MessageCopy(Box<[u8]>);

impl MessageCopy {
    /// `None` if `message` is in GPU memory.
    pub fn of(message: &UserBuffer) -> Option<Self> {
        message.host_bytes().map(|bytes| Self(bytes.into()))
    }

    /// # Safety
    /// The copy must live until no flow holds the result and no link reads it, and the result may
    /// only be sent, on a fabric that needs no registration.
    pub unsafe fn lend(&self) -> UserBuffer {
        let (address, len) = (self.0.as_ptr().expose_provenance(), self.0.len() as u32);
        UserBuffer { address, len, ..UserBuffer::EMPTY }
    }

    pub fn is(&self, message: &UserBuffer) -> bool {
        self.0.as_ptr().addr() == message.address
    }
}

/// A caller's buffer, for as long as a request holds it.
#[derive(Clone, Copy, Debug)]
pub struct UserBuffer {
    address: usize,
    len: u32,
    kind: MemoryKind,
    region: Option<Region>,
}

impl UserBuffer {
    pub const EMPTY: Self = Self { address: 0, len: 0, kind: MemoryKind::Host, region: None };

    /// # Safety
    /// Host memory must be readable during the call that sends it, and writable until its receive is
    /// done or its flow is stopped. A flow reads and writes it at no other time.
    #[inline]
    pub unsafe fn new(address: usize, len: u32, kind: MemoryKind, region: Option<Region>) -> Self {
        Self { address, len, kind, region }
    }

    /// It needs no memory behind it, since a flow never touches a GPU's.
    #[cfg(test)]
    pub fn on_gpu(len: u32) -> Self {
        Self { len, kind: MemoryKind::Cuda, ..Self::EMPTY }
    }

    #[inline]
    pub fn pointer(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// The registration that covers it, if it has one.
    #[inline]
    pub fn region(&self) -> Option<Region> {
        self.region
    }

    /// The message to be sent, unless it is in GPU memory.
    #[inline(always)]
    pub fn host_bytes(&self) -> Option<&[u8]> {
        match (self.len(), self.kind) {
            (0, _) => Some(&[]),
            (len, MemoryKind::Host) => {
                // SAFETY: `new` requires host memory to be readable while it is being sent.
                Some(unsafe { std::slice::from_raw_parts(self.pointer(), len) })
            }
            (_, MemoryKind::Cuda) => None,
        }
    }

    /// Copies `payload` to the start. Returns false, and writes nothing, if it does not fit or the
    /// buffer is in GPU memory.
    #[inline(always)]
    pub fn fill(&self, payload: &[u8]) -> bool {
        let is_writable = self.kind == MemoryKind::Host || payload.is_empty();
        let fits = is_writable && payload.len() <= self.len();
        if fits {
            // SAFETY: `new` requires host memory to be writable while its receive is open.
            unsafe { copy_in_order(payload, self.pointer()) };
        }
        fits
    }
}
