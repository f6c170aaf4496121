//! Memory that is mapped in a context, and the key with which the NIC reads it back.

use crate::context::Context;
use crate::sys::*;
use std::{ptr, slice};
use weft_core::{Memory, MemoryKind, Result};

pub struct Mapping {
    pub handle: ucp_mem_h,
    /// Empty for host memory. Packing may call CUDA, so it is not left to the first flush.
    packed_key: Vec<u8>,
    /// Unpacked for the loopback endpoint, or null.
    key: ucp_rkey_h,
}

impl Mapping {
    /// # Safety
    /// The memory must stay valid until [`unmap`](Self::unmap).
    pub unsafe fn new(context: &Context, memory: Memory<'_>) -> Result<Self> {
        // SAFETY: `new` requires the memory to stay valid until it is unmapped.
        let handle = unsafe { context.map(memory) }?;
        let mut mapping = Self { handle, packed_key: Vec::new(), key: ptr::null_mut() };
        if memory.kind == MemoryKind::Cuda {
            let (ucp, mut start, mut len) = (&context.ucp, ptr::null_mut(), 0);
            // SAFETY: the handle is this context's and is unused, and the key is copied before its
            // release.
            unsafe {
                let packed = (ucp.ucp_rkey_pack)(context.raw, handle, &mut start, &mut len);
                ucp.check("ucp_rkey_pack", packed).inspect_err(|_| context.unmap(handle))?;
                mapping.packed_key = slice::from_raw_parts(start.cast(), len).to_vec();
                (ucp.ucp_rkey_buffer_release)(start);
            }
        }
        Ok(mapping)
    }

    /// Whether this GPU memory is registered with a memory domain. A packed key begins with the set
    /// of them. UCP's interface does not promise that, but its releases must read each other's
    /// keys.
    pub fn is_registered_with(&self, domain: u32) -> bool {
        let domains = self.packed_key.first_chunk().map_or(0, |&set| u64::from_ne_bytes(set));
        domains.unbounded_shr(domain) & 1 != 0
    }

    /// The key to this GPU memory.
    ///
    /// # Safety
    /// `loopback` must be open, and be the same until [`forget_key`](Self::forget_key).
    #[inline]
    pub unsafe fn key(&mut self, context: &Context, loopback: ucp_ep_h) -> Result<ucp_rkey_h> {
        if self.key.is_null() {
            assert!(!self.packed_key.is_empty(), "only GPU memory is flushed");
            let (ucp, packed) = (&context.ucp, self.packed_key.as_ptr().cast());
            // SAFETY: UCX packed these bytes, and the endpoint is open.
            let unpacked = unsafe { (ucp.ucp_ep_rkey_unpack)(loopback, packed, &mut self.key) };
            ucp.check("ucp_ep_rkey_unpack", unpacked)?;
        }
        Ok(self.key)
    }

    /// # Safety
    /// No read may use the key any more, and the loopback endpoint's worker must still exist.
    pub unsafe fn forget_key(&mut self, context: &Context) {
        if !self.key.is_null() {
            // SAFETY: the key is unpacked, no read uses it, and its worker still exists.
            unsafe { (context.ucp.ucp_rkey_destroy)(self.key) };
            self.key = ptr::null_mut();
        }
    }

    /// # Safety
    /// It must be `context`'s, and must not be used again.
    pub unsafe fn unmap(&mut self, context: &Context) {
        // SAFETY: the mapping is `context`'s and out of use. A key is forgotten before its worker
        // goes.
        unsafe {
            self.forget_key(context);
            context.unmap(self.handle);
        }
    }
}
