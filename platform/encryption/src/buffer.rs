//! A queue of bytes that is written in place.

/// The size up to which a buffer is not worth giving back.
pub(crate) const SMALL: usize = 4096;

/// The bytes `start..end` are queued. All are initialised once, when the buffer grows.
#[derive(Default)]
pub(crate) struct Buffer {
    bytes: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Buffer {
    pub(crate) fn queued(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// The space after the queued bytes.
    pub(crate) fn room(&mut self) -> &mut [u8] {
        &mut self.bytes[self.end..]
    }

    /// Queues the first `len` bytes of the room.
    pub(crate) fn commit(&mut self, len: usize) {
        debug_assert!(len <= self.bytes.len() - self.end);
        self.end += len;
    }

    pub(crate) fn consume(&mut self, len: usize) {
        debug_assert!(len <= self.end - self.start);
        self.start += len;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }

    /// Makes `len` bytes of room, in a buffer of at least `size` bytes if it has to move any.
    pub(crate) fn reserve(&mut self, len: usize, size: usize) {
        if self.bytes.len() - self.end >= len {
            return;
        }
        let queued = self.end - self.start;
        let size = size.max(queued + len);
        if size <= self.bytes.len() {
            self.bytes.copy_within(self.start..self.end, 0);
        } else {
            let mut bytes = vec![0; size].into_boxed_slice();
            bytes[..queued].copy_from_slice(self.queued());
            self.bytes = bytes;
        }
        (self.start, self.end) = (0, queued);
    }

    pub(crate) fn is_large(&self) -> bool {
        self.bytes.len() > SMALL
    }

    pub(crate) fn shrink(&mut self) {
        if self.is_large() && self.start == self.end {
            *self = Self::default();
        }
    }
}
