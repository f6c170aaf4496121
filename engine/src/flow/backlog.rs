use crate::wire::record::Eager;
use weft_core::ByteQueue;
use weft_core::wire::Reader;

/// Eager records in arrival order, as they look on the wire, each of which can be claimed once.
pub struct Backlog(ByteQueue);

impl Backlog {
    pub fn new(capacity: usize) -> Self {
        Self(ByteQueue::new(capacity))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn fits(&self, payload: usize) -> bool {
        self.0.room() >= Eager::HEADER + payload
    }

    /// Makes room for `bytes` more, and as much again as it will then hold. Reusing the space at the
    /// front moves all that is held, so it must be rare.
    pub fn reserve(&mut self, bytes: usize) {
        let wanted = 2 * (self.len() + bytes);
        if self.len() + self.0.room() < wanted {
            let mut larger = ByteQueue::new(wanted.next_power_of_two());
            larger.push(self.0.bytes());
            self.0 = larger;
        }
    }

    #[inline(always)]
    pub fn push(&mut self, eager: &Eager<'_>) {
        eager.write(self.0.spare(eager.encoded_len()));
        self.0.commit(eager.encoded_len());
    }

    #[inline(always)]
    pub fn record_at(&self, offset: usize) -> Eager<'_> {
        Eager::read(&mut Reader::new(&self.0.bytes()[offset..])).expect("we wrote this record")
    }

    pub fn records(&self) -> impl Iterator<Item = Eager<'_>> {
        let mut offset = 0;
        std::iter::from_fn(move || {
            (offset < self.len())
                .then(|| self.record_at(offset))
                .inspect(|it| offset += it.encoded_len())
        })
    }

    /// The encoding of the record that starts at `offset`.
    #[inline(always)]
    pub fn encoded_at(&self, offset: usize) -> &[u8] {
        &self.0.bytes()[offset..][..self.record_at(offset).encoded_len()]
    }

    /// The encoding of all records from the one that starts at `offset`.
    #[inline(always)]
    pub fn encoded_from(&self, offset: usize) -> &[u8] {
        &self.0.bytes()[offset..]
    }

    #[inline]
    fn is_claimed(&self, offset: usize) -> bool {
        self.0.bytes()[offset + Eager::MARK] != 0
    }

    #[inline]
    pub fn claim_at(&mut self, offset: usize) {
        self.0.bytes_mut()[offset + Eager::MARK] = 1;
    }

    /// Claims the oldest unclaimed record with `tag`.
    #[inline]
    pub fn claim(&mut self, tag: i32) -> Option<Eager<'_>> {
        let mut offset = 0;
        while offset < self.len() {
            let record = self.record_at(offset);
            if record.tag == tag && !self.is_claimed(offset) {
                self.claim_at(offset);
                return Some(self.record_at(offset));
            }
            offset += record.encoded_len();
        }
        None
    }

    /// Drops the oldest `bytes`, which are whole records.
    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.0.consume(bytes);
    }

    /// Drops the claimed records at the front.
    #[inline]
    pub fn trim(&mut self) {
        while !self.is_empty() && self.is_claimed(0) {
            self.consume(self.record_at(0).encoded_len());
        }
    }

    /// Drops every claimed record.
    pub fn compact(&mut self) {
        let (mut offset, mut kept) = (0, 0);
        while offset < self.len() {
            let len = self.record_at(offset).encoded_len();
            if !self.is_claimed(offset) {
                self.0.bytes_mut().copy_within(offset..offset + len, kept);
                kept += len;
            }
            offset += len;
        }
        self.0.truncate(kept);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unclaimed_record_does_not_pin_the_space_behind_it() {
        let mut backlog = Backlog::new(3 * (Eager::HEADER + 1));
        for (tag, payload) in [(1, b"a"), (2, b"b"), (1, b"c")] {
            backlog.push(&Eager {
                flow: crate::ids::FlowId(0),
                tag,
                sequence: 0,
                from: 0,
                payload,
            });
        }
        assert_eq!(backlog.claim(2).unwrap().payload, b"b");
        assert!(backlog.claim(2).is_none() && !backlog.fits(1));
        backlog.compact();
        assert!(backlog.fits(1));
        assert_eq!(backlog.claim(1).unwrap().payload, b"a");
        assert_eq!(backlog.claim(1).unwrap().payload, b"c");
        backlog.trim();
        assert!(backlog.is_empty());
    }
}
