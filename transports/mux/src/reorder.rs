//! Puts a link's frames back in order, and holds its notes until it is polled.

use weft_core::{Result, error};

/// The most that one [`Records`] holds. An honest peer stays well below it.
pub const MAX_HELD: usize = 8 << 20;
const PREFIX: usize = 8;

/// Byte strings, each with a number, stored end to end.
pub struct Records {
    bytes: Vec<u8>,
    /// Where the first record starts. It is 0 when there is none.
    head: usize,
}

impl Records {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), head: 0 }
    }

    /// The room that a record of `len` bytes takes.
    #[inline]
    pub const fn room_for(len: usize) -> usize {
        PREFIX + len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    #[inline]
    pub fn push(&mut self, number: u32, record: &[u8]) -> Result<()> {
        if self.bytes.len() - self.head + record.len() > MAX_HELD {
            return Err(error!(Remote, "the peer sent more than {MAX_HELD} bytes ahead"));
        }
        let prefix = u64::from(number) << 32 | record.len() as u64;
        self.bytes.extend_from_slice(&prefix.to_ne_bytes());
        self.bytes.extend_from_slice(record);
        Ok(())
    }

    /// The number and the bytes of the record that starts at `start`.
    #[inline]
    fn at(&self, start: usize) -> Option<(u32, &[u8])> {
        let (prefix, rest) = self.bytes[start..].split_first_chunk::<PREFIX>()?;
        let prefix = u64::from_ne_bytes(*prefix);
        Some(((prefix >> 32) as u32, &rest[..prefix as u32 as usize]))
    }

    /// Gives up every record, oldest first. Returns the room that they took.
    #[inline]
    pub fn drain(&mut self, mut take: impl FnMut(&[u8])) -> usize {
        let head = std::mem::take(&mut self.head);
        let mut start = head;
        while let Some((_, record)) = self.at(start) {
            take(record);
            start += Self::room_for(record.len());
        }
        self.bytes.clear();
        start - head
    }

    /// Gives up the record with this number, if there is one. The cost follows the records before
    /// it, so thousands that came in order behind one late frame leave in linear time.
    fn remove<T>(&mut self, wanted: u32, take: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let mut start = self.head;
        loop {
            let (number, record) = self.at(start)?;
            let room = Self::room_for(record.len());
            if number == wanted {
                let taken = take(record);
                self.bytes.copy_within(self.head..start, self.head + room);
                self.head += room;
                if 2 * self.head >= self.bytes.len() {
                    self.bytes.drain(..std::mem::take(&mut self.head));
                }
                return Some(taken);
            }
            start += room;
        }
    }
}

pub struct Sequencer {
    next: u32,
    early: Records,
}

impl Sequencer {
    pub fn starting_at(next: u32) -> Self {
        Self { next, early: Records::with_capacity(0) }
    }

    /// Whether a frame is missing, with later ones here.
    pub fn has_gap(&self) -> bool {
        !self.early.is_empty()
    }

    /// Takes one frame, and delivers all that are now in order.
    #[inline]
    pub fn arrive(
        &mut self,
        sequence: u32,
        frame: &[u8],
        mut deliver: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        if sequence != self.next {
            return self.early.push(sequence, frame);
        }
        let mut delivered = Some(deliver(frame));
        while let Some(outcome) = delivered {
            outcome?;
            self.next = self.next.wrapping_add(1);
            delivered = self.early.remove(self.next, &mut deliver);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_order_of_arrival_is_delivered_in_sequence_across_the_wrap() {
        let frames: [&[u8]; 5] = [b"one", b"", b"three", b"4", b"the fifth"];
        let first = u32::MAX - 1;
        for mut permutation in 0..120 {
            let (mut waiting, mut delivered) = (vec![0, 1, 2, 3, 4], Vec::new());
            let mut sequencer = Sequencer::starting_at(first);
            for left in (1..=frames.len()).rev() {
                let index: usize = waiting.remove(permutation % left);
                permutation /= left;
                let keep = |frame: &[u8]| {
                    delivered.push(frame.to_vec());
                    Ok(())
                };
                sequencer.arrive(first.wrapping_add(index as u32), frames[index], keep).unwrap();
            }
            assert_eq!(delivered, frames);
            assert!(sequencer.early.is_empty());
        }
    }

    #[test]
    fn a_whole_window_of_frames_follows_one_that_is_late() {
        let (mut sequencer, mut delivered) = (Sequencer::starting_at(0), 0_u32);
        for sequence in (1..300_000_u32).chain([0]) {
            let check = |frame: &[u8]| {
                assert_eq!(frame, delivered.to_le_bytes());
                delivered += 1;
                Ok(())
            };
            sequencer.arrive(sequence, &sequence.to_le_bytes(), check).unwrap();
        }
        assert!(delivered == 300_000 && !sequencer.has_gap());
    }

    #[test]
    fn a_gap_that_never_fills_ends_in_an_error() {
        let mut sequencer = Sequencer::starting_at(0);
        let outcome = (1..10_000).try_for_each(|n| sequencer.arrive(n, &[0; 1024], |_| panic!()));
        assert!(outcome.unwrap_err().to_string().contains("bytes ahead"));
    }
}
