/// A first-in, first-out queue of bytes that stays contiguous and never reallocates.
pub struct ByteQueue {
    storage: Box<[u8]>,
    start: usize,
    end: usize,
}

impl ByteQueue {
    /// An empty queue that holds up to `capacity` bytes.
    pub fn new(capacity: usize) -> Self {
        Self { storage: vec![0; capacity].into(), start: 0, end: 0 }
    }

    /// The number of queued bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    /// Whether nothing is queued.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// How many more bytes fit.
    #[inline]
    pub fn room(&self) -> usize {
        self.storage.len() - self.len()
    }

    /// The queued bytes, oldest first.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.storage[self.start..self.end]
    }

    /// The queued bytes, for editing in place.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..self.end]
    }

    /// Exactly `len` free bytes after the queued ones. [`commit`](Self::commit) queues them.
    ///
    /// # Panics
    /// If `len` exceeds [`room`](Self::room).
    #[inline(always)]
    pub fn spare(&mut self, len: usize) -> &mut [u8] {
        if self.end + len > self.storage.len() {
            self.move_to_front();
        }
        &mut self.storage[self.end..self.end + len]
    }

    #[cold]
    fn move_to_front(&mut self) {
        self.storage.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.len());
    }

    /// Queues the first `len` bytes of the last [`spare`](Self::spare).
    #[inline]
    pub fn commit(&mut self, len: usize) {
        self.end += len;
    }

    /// Appends `bytes`, which must fit.
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        self.spare(bytes.len()).copy_from_slice(bytes);
        self.commit(bytes.len());
    }

    /// Drops the oldest `len` bytes.
    #[inline]
    pub fn consume(&mut self, len: usize) {
        assert!(len <= self.len());
        self.start += len;
        if self.is_empty() {
            self.truncate(0);
        }
    }

    /// Keeps only the oldest `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        if len == 0 {
            // Restarting at the front keeps a lightly used queue within a few cache lines.
            (self.start, self.end) = (0, 0);
        }
        self.end = self.end.min(self.start + len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reuses_the_space_of_consumed_bytes() {
        let mut queue = ByteQueue::new(8);
        queue.push(b"abcdef");
        queue.consume(4);
        queue.push(b"ghijkl");
        assert_eq!((queue.bytes(), queue.room()), (&b"efghijkl"[..], 0));
        queue.truncate(3);
        assert_eq!(queue.bytes(), b"efg");
    }
}
