//! The hot half of a vendor's table.

use crate::fabric::required;
use crate::services::Events;
use crate::status::{done, posted, ready};
use crate::table;
use std::ffi::c_void;
use std::time::Duration;
use weft_core::fabric::{self, Event, Posted, Put, Span, Target};
use weft_core::{MemoryKind, Result};

/// One of the vendor's objects, with the function that ends it.
pub struct Owned {
    pointer: *mut c_void,
    release: Option<unsafe extern "C" fn(*mut c_void)>,
}

pub type Key = Owned;

// SAFETY: the header tells vendors that calls come from any thread.
unsafe impl Send for Owned {}
// SAFETY: a shared reference only yields the pointer's value.
unsafe impl Sync for Owned {}

impl Owned {
    pub const NONE: Self = Self { pointer: std::ptr::null_mut(), release: None };

    /// # Safety
    /// `release` must accept `pointer` once, and nothing else may release it.
    pub unsafe fn new(
        pointer: *mut c_void,
        release: Option<unsafe extern "C" fn(*mut c_void)>,
    ) -> Self {
        Self { pointer, release }
    }

    #[inline]
    pub fn pointer(&self) -> *mut c_void {
        self.pointer
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: `new` requires that `release` frees this pointer and that nothing else does.
            unsafe { release(self.pointer) }
        }
    }
}

pub struct Link {
    object: Owned,
    table: &'static table::Fabric,
}

impl Link {
    /// # Safety
    /// `pointer` must be a link that `table` made, and that nothing else closes.
    pub unsafe fn new(pointer: *mut c_void, table: &'static table::Fabric) -> Self {
        // SAFETY: `table` made the link, so its `close_link` frees it, and nothing else does.
        Self { object: unsafe { Owned::new(pointer, table.close_link) }, table }
    }

    #[inline]
    pub fn pointer(&self) -> *mut c_void {
        self.object.pointer()
    }
}

#[inline]
fn c_span(span: Span<'_, Key>) -> table::Span {
    let Span { address, len, kind, key } = span;
    let on_gpu = kind == MemoryKind::Cuda;
    table::Span { address: address.cast(), len, on_gpu, key: key.pointer() }
}

// SAFETY: the header asks the same of the vendor's functions, and dropping calls `close_link`.
unsafe impl fabric::Link for Link {
    type Key = Key;

    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        let tell = required(self.table.tell);
        // SAFETY: the link is live, and the note outlives the call.
        posted("tell", unsafe { tell(self.pointer(), note.as_ptr().cast(), note.len()) })
    }

    unsafe fn expose(&mut self, slot: u8, buffer: Span<'_, Key>) -> Result<Target> {
        let (expose, mut target) =
            (required(self.table.expose), table::Target { address: 0, key: 0 });
        // SAFETY: the link is live, and the caller vouches for the buffer.
        done("expose", unsafe { expose(self.pointer(), slot, &c_span(buffer), &raw mut target) })?;
        Ok(Target { address: target.address, key: target.key })
    }

    fn withdraw(&mut self, slot: u8) {
        if let Some(withdraw) = self.table.withdraw {
            // SAFETY: the link is live.
            unsafe { withdraw(self.pointer(), slot) }
        }
    }

    unsafe fn put(&mut self, put: Put<'_, Key>) -> Result<Posted> {
        let Put { op, source, target: Target { address, key }, offset, stamp } = put;
        let (source, target) = (c_span(source), table::Target { address, key });
        let put = table::Put { source, target, offset, op, stamp };
        // SAFETY: the link is live, and the caller vouches for the source.
        posted("put", unsafe { required(self.table.put)(self.pointer(), &put) })
    }

    unsafe fn flush(&mut self, op: u32, last: Span<'_, Key>) -> Result<Posted> {
        // SAFETY: the link is live, and the caller vouches for the span.
        posted("flush", unsafe { required(self.table.flush)(self.pointer(), op, &c_span(last)) })
    }

    fn push(&mut self) -> Result<bool> {
        // SAFETY: the link is live.
        ready("push", self.table.push.map_or(0, |push| unsafe { push(self.pointer()) }))
    }

    fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        let mut events = Events { sink, panic: None };
        // SAFETY: the link is live, and `events` outlives the call.
        let status = unsafe { required(self.table.poll)(self.pointer(), &raw mut events) };
        if let Some(panic) = events.panic {
            std::panic::resume_unwind(panic);
        }
        ready("poll", status).map(drop)
    }

    fn tend(&mut self, now: Duration) -> Result<()> {
        let now_us = now.as_micros() as u64;
        // SAFETY: the link is live.
        done("tend", self.table.tend.map_or(0, |tend| unsafe { tend(self.pointer(), now_us) }))
    }

    fn retransmits(&self) -> u64 {
        // SAFETY: the link is live, and the engine makes one call at a time.
        self.table.retransmits.map_or(0, |retransmits| unsafe { retransmits(self.pointer()) })
    }
}
