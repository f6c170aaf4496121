//! Puts a link's frames back in order, and holds its notes until it is polled.

use weft_core::{Result, error};

/// Far more than the engine's connection control lets an honest peer send ahead.
const MAX_HELD: usize = 8 << 20;
const PREFIX: usize = 8;

/// Byte strings, each with a number, stored end to end.
pub struct Records(Vec<u8>);

impl Records {
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn push(&mut self, number: u32, bytes: &[u8]) -> Result<()> {
        if self.0.len() + bytes.len() > MAX_HELD {
            return Err(error!(Remote, "the peer sent more than {MAX_HELD} bytes ahead"));
        }
        self.0.extend_from_slice(&(u64::from(number) << 32 | bytes.len() as u64).to_ne_bytes());
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    /// The number and the bytes of the record that starts at `start`.
    #[inline]
    fn at(&self, start: usize) -> Option<(u32, &[u8])> {
        let (prefix, rest) = self.0[start..].split_first_chunk::<PREFIX>()?;
        let prefix = u64::from_ne_bytes(*prefix);
        Some(((prefix >> 32) as u32, &rest[..prefix as u32 as usize]))
    }

    /// Gives up every record, oldest first.
    #[inline]
    pub fn drain(&mut self, mut take: impl FnMut(&[u8])) {
        let mut start = 0;
        while let Some((_, bytes)) = self.at(start) {
            take(bytes);
            start += PREFIX + bytes.len();
        }
        self.0.clear();
    }

    /// Gives up the record with this number, if there is one.
    fn remove<T>(&mut self, wanted: u32, take: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let mut start = 0;
        loop {
            let (number, bytes) = self.at(start)?;
            let end = start + PREFIX + bytes.len();
            if number == wanted {
                let taken = take(bytes);
                self.0.drain(start..end);
                return Some(taken);
            }
            start = end;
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
    fn a_gap_that_never_fills_ends_in_an_error() {
        let mut sequencer = Sequencer::starting_at(0);
        let outcome = (1..10_000).try_for_each(|n| sequencer.arrive(n, &[0; 1024], |_| panic!()));
        assert!(outcome.unwrap_err().to_string().contains("bytes ahead"));
    }
}
