//! A link's own registered memory.

use super::work::buffer;
use crate::key::{Key, WRITABLE, page_size};
use crate::memlock;
use crate::port::Port;
use crate::sys::ibv_sge;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use weft_core::fabric::Target;
use weft_core::{Context, Result};

/// Zeroed pages of their own, because libibverbs may hide registered pages from a forked child.
struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: this only owns the mapping. Whoever reads or writes it says why that is sound.
unsafe impl Send for Pages {}
// SAFETY: a shared reference gives only the address and the length.
unsafe impl Sync for Pages {}

impl Pages {
    fn new(len: usize) -> io::Result<Self> {
        let (len, flags) =
            (len.next_multiple_of(page_size()), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping disturbs nothing.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
        };
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        Ok(Self { start: start.ok_or_else(io::Error::last_os_error)?, len })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its key is gone.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

struct Registered {
    key: Key,
    _pages: Pages,
}

/// A part of a link's registered memory, which it keeps mapped. The device writes it at any time,
/// so it is reached only through raw pointers. Its owner drops it after the queue pair that uses
/// it.
pub struct Pinned {
    start: *mut u8,
    len: usize,
    key: u32,
    whole: Arc<Registered>,
}

// SAFETY: no other part overlaps it, and the mapping belongs to no thread.
unsafe impl Send for Pinned {}

impl Pinned {
    /// Its writes are strictly ordered, whatever payload's are.
    pub fn new(port: &Port, len: usize) -> Result<Self> {
        let pages = Pages::new(len).context(|| "cannot map a link's buffers")?;
        let start = pages.start.as_ptr();
        // SAFETY: `Registered` drops the key before the pages.
        let key = unsafe { Key::by_address(&port.nic, (start, pages.len), WRITABLE) };
        let key = key.map_err(|cause| {
            memlock::explain(format!("cannot register a link's {len} bytes with {port}"), cause)
        })?;
        Ok(Self { start, len, key: key.local, whole: Arc::new(Registered { key, _pages: pages }) })
    }

    /// Takes the first `len` bytes away.
    pub fn split(&mut self, len: usize) -> Self {
        let front =
            Self { start: self.at(0, len), len, key: self.key, whole: Arc::clone(&self.whole) };
        (self.start, self.len) = (self.start.wrapping_add(len), self.len - len);
        front
    }

    /// The address of `len` bytes at `offset`, which must lie within this part.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.len);
        self.start.wrapping_add(offset)
    }

    #[inline]
    pub fn buffer(&self, offset: usize, len: usize) -> ibv_sge {
        buffer(self.at(offset, len), len, self.key)
    }

    /// Copies `bytes` to `offset`, which no pending request may need unchanged.
    #[inline]
    pub fn stage(&mut self, offset: usize, bytes: &[u8]) -> ibv_sge {
        // SAFETY: `at` checks the range, and no reference to this memory is held across calls.
        unsafe {
            self.at(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        self.buffer(offset, bytes.len())
    }

    /// How the peer names the first byte.
    pub fn target(&self) -> Target {
        Target { address: self.start.expose_provenance() as u64, key: self.whole.key.remote.into() }
    }
}
