use std::os::fd::BorrowedFd;
use std::sync::atomic::{Ordering, fence};

/// The GPU polls a flag at the end of each line of this many bytes, so messages are cut only at
/// its multiples.
pub const LINE: usize = 128;

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// Memory that the CPU can read and write.
    Host,
    /// GPU memory, which the CPU must not touch.
    Cuda,
}

/// A dma-buf that backs a range of memory. The descriptor is only borrowed.
#[derive(Clone, Copy, Debug)]
pub struct DmaBuf<'a> {
    /// The dma-buf.
    pub fd: BorrowedFd<'a>,
    /// Where the range starts within it.
    pub offset: u64,
}

/// A range of the caller's memory, offered for registration.
#[derive(Clone, Copy, Debug)]
pub struct Memory<'a> {
    /// The first byte.
    pub address: *mut u8,
    /// The length in bytes.
    pub len: usize,
    /// Where it lives.
    pub kind: MemoryKind,
    /// Its dma-buf, if the caller has one.
    pub dmabuf: Option<DmaBuf<'a>>,
}

impl Memory<'_> {
    /// A range of host memory.
    pub fn host(address: *mut u8, len: usize) -> Self {
        Self { address, len, kind: MemoryKind::Host, dmabuf: None }
    }
}

/// Copies into a receive buffer so that no flag becomes visible before the data that it guards.
///
/// The GPU reads these buffers while they fill. `memcpy` may store the tail first; this stores
/// whole aligned words in address order, with a barrier before the end of each [`LINE`].
///
/// # Safety
/// `destination` must be valid for writing `source.len()` bytes of host memory.
#[inline]
pub unsafe fn copy_in_order(source: &[u8], destination: *mut u8) {
    const WORD: usize = size_of::<u64>();
    let (head, rest) = source.split_at(destination.align_offset(WORD).min(source.len()));
    let (words, tail) = rest.as_chunks::<WORD>();
    let mut next = destination;
    // SAFETY: `next` advances by exactly `source.len()` bytes in all, and `head` aligns it for
    // the word stores. Volatile stores are neither merged nor reordered by the compiler.
    unsafe {
        for &byte in head {
            fence(Ordering::Release);
            next.write_volatile(byte);
            next = next.add(1);
        }
        for &word in words {
            // x86 keeps stores in order by itself.
            if cfg!(not(target_arch = "x86_64")) && next.addr() % LINE == LINE - WORD {
                fence(Ordering::Release);
            }
            next.cast::<u64>().write_volatile(u64::from_ne_bytes(word));
            next = next.add(WORD);
        }
        for &byte in tail {
            fence(Ordering::Release);
            next.write_volatile(byte);
            next = next.add(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_exactly_the_source_at_every_alignment() {
        let source: Vec<u8> = (1..=40).collect();
        for start in 0..9 {
            for len in 0..=source.len() {
                let mut buffer = [0u8; 64];
                // SAFETY: `start + len` is at most 48.
                unsafe { copy_in_order(&source[..len], buffer.as_mut_ptr().add(start)) };
                let mut expected = [0u8; 64];
                expected[start..start + len].copy_from_slice(&source[..len]);
                assert_eq!(buffer, expected);
            }
        }
    }
}
