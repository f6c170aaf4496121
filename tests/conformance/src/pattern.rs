//! The contents of test messages.

use std::sync::OnceLock;

/// A prime, so that data moved by any likely chunk size does not match.
const PERIOD: usize = 65_521;

static NOISE: OnceLock<Vec<u8>> = OnceLock::new();

/// Of each 16 bytes, about `narrow` take one of only twelve values.
fn make_noise(narrow: u64) -> Vec<u8> {
    let mut state = 1u64;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let values = if (state >> 28) % 16 < narrow { 12 } else { 251 };
        ((state >> 33) % values) as u8 + 1
    };
    (0..PERIOD).map(next).collect()
}

fn noise() -> &'static [u8] {
    NOISE.get_or_init(|| make_noise(0))
}

/// An endless sequence of bytes, different for each seed. It is written and compared at the speed
/// of a copy, and never holds 0, [`BLANK`](Self::BLANK) or [`REUSED`](Self::REUSED).
#[derive(Clone, Copy, Debug)]
pub struct Pattern(pub usize);

impl Pattern {
    /// What a receive buffer holds before its message.
    pub const BLANK: u8 = 0xfe;
    /// What a send buffer holds after its message.
    pub const REUSED: u8 = 0xfd;

    /// Makes every pattern of this process one that a codec can shrink by about a third. Otherwise
    /// none can be shrunk.
    ///
    /// # Panics
    /// If a pattern has been used.
    #[doc(hidden)]
    pub fn make_all_compressible() {
        NOISE.set(make_noise(14)).expect("no pattern has been used");
    }

    fn start(self) -> usize {
        self.0 % PERIOD * 257 % PERIOD
    }

    /// The byte at `offset`.
    pub fn byte(self, offset: usize) -> u8 {
        noise()[(self.start() + offset) % PERIOD]
    }

    /// Fills `bytes` from the sequence's start.
    pub fn write(self, bytes: &mut [u8]) {
        let mut from = self.start();
        let mut rest = bytes;
        while !rest.is_empty() {
            let (run, after) = rest.split_at_mut(rest.len().min(PERIOD - from));
            run.copy_from_slice(&noise()[from..][..run.len()]);
            (rest, from) = (after, 0);
        }
    }

    /// The offset of the first of `bytes` that differs from the sequence.
    pub fn first_difference(self, bytes: &[u8]) -> Option<usize> {
        let (mut from, mut offset) = (self.start(), 0);
        while offset < bytes.len() {
            let len = (bytes.len() - offset).min(PERIOD - from);
            if bytes[offset..][..len] != noise()[from..][..len] {
                return (offset..offset + len).find(|&at| bytes[at] != self.byte(at));
            }
            (from, offset) = (0, offset + len);
        }
        None
    }
}
