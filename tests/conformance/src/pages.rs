//! Memory to lend to a transport.

use std::{io, ptr};
use weft_core::{Context, Memory, Result};

/// A multiple of every page size in use.
const GUARD: usize = 64 << 10;

/// Page-aligned host memory between two ranges that fault when touched.
pub struct Pages {
    start: *mut u8,
    len: usize,
}

// SAFETY: this only owns the mapping; all access to it is through raw pointers.
unsafe impl Send for Pages {}
// SAFETY: a shared reference only reads the address and length; access to the bytes is `unsafe`.
unsafe impl Sync for Pages {}

impl Pages {
    /// Maps at least `len` bytes of zeros.
    pub fn new(len: usize) -> Result<Self> {
        let len = len.max(1).next_multiple_of(GUARD);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let failure =
            || Err(io::Error::last_os_error()).context(|| format!("cannot map {len} bytes"));
        // SAFETY: the mapping is new, and the range opened for access lies inside it.
        unsafe {
            let mapping =
                libc::mmap(ptr::null_mut(), len + 2 * GUARD, libc::PROT_NONE, flags, -1, 0);
            if mapping == libc::MAP_FAILED {
                return failure();
            }
            let pages = Self { start: mapping.cast::<u8>().add(GUARD), len };
            match libc::mprotect(pages.start.cast(), len, libc::PROT_READ | libc::PROT_WRITE) {
                0 => Ok(pages),
                _ => failure(),
            }
        }
    }

    /// All of it, to register.
    pub fn memory(&self) -> Memory<'static> {
        Memory::host(self.start, self.len)
    }

    /// The address of `len` bytes at `offset`. Panics unless they are all inside.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.wrapping_add(offset)
    }

    /// The `len` bytes at `offset`.
    ///
    /// # Safety
    /// No transport, and no other slice, may use them while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "the caller keeps track of which ranges are lent")]
    #[inline]
    pub unsafe fn bytes(&self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: `at` checks the range, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.at(offset, len), len) }
    }

    /// Makes any later access fault, as if the memory were freed and its address never reused.
    pub(crate) fn revoke(&self) {
        // SAFETY: the range is ours, and the cases take no slice of it afterwards.
        unsafe { libc::mprotect(self.start.cast(), self.len, libc::PROT_NONE) };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole of the mapping that `new` made.
        unsafe { libc::munmap(self.start.sub(GUARD).cast(), self.len + 2 * GUARD) };
    }
}
