use std::os::fd::BorrowedFd;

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

// Not beside the function, whose file `tests/loom` also compiles.
#[cfg(test)]
mod tests {
    use crate::{LINE, copy_in_order};

    #[test]
    fn copies_exactly_the_source_at_every_alignment() {
        let source: Vec<u8> = (1..=251).cycle().take(3 * LINE).collect();
        for start in 0..LINE {
            for len in 0..=source.len() {
                let mut buffer = [0u8; 5 * LINE];
                // SAFETY: `start + len` is below four lines.
                unsafe { copy_in_order(&source[..len], buffer.as_mut_ptr().add(start)) };
                let mut expected = [0u8; 5 * LINE];
                expected[start..start + len].copy_from_slice(&source[..len]);
                assert_eq!(buffer, expected);
            }
        }
    }
}
