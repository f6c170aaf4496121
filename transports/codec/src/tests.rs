//! Seeded properties of the codec. Each runs on every instruction set that the CPU has.

mod format;
mod hostile;
mod ratios;
mod round_trips;

use crate::samples::Random;
use crate::{InstructionSet, Malformed};

const GUARD: u8 = 0xa5;
const MARGIN: usize = 128;

/// Bytes at a chosen distance from a cache line, between margins that must not change.
struct Guarded {
    memory: Vec<u8>,
    start: usize,
    len: usize,
}

impl Guarded {
    fn new(len: usize, misalignment: usize) -> Self {
        let memory = vec![GUARD; len + 4 * MARGIN];
        let start = MARGIN + memory.as_ptr().align_offset(64) + misalignment % 64;
        Self { memory, start, len }
    }

    fn copy_of(bytes: &[u8], misalignment: usize) -> Self {
        let mut copy = Self::new(bytes.len(), misalignment);
        copy.bytes().copy_from_slice(bytes);
        copy
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..self.len]
    }

    fn into_checked(mut self) -> Vec<u8> {
        let margins = self.memory[..self.start].iter().chain(&self.memory[self.start + self.len..]);
        assert!(margins.into_iter().all(|&byte| byte == GUARD), "a margin was written");
        self.bytes().to_vec()
    }
}

/// The result of `run`, which must be the same on every instruction set.
fn agreed<T: PartialEq>(mut run: impl FnMut(InstructionSet) -> T) -> T {
    let mut sets = InstructionSet::available();
    let first = run(sets.next().unwrap());
    for set in sets {
        assert!(run(set) == first, "{} differs from {}", set.name(), InstructionSet::best().name());
    }
    first
}

fn decode(block: &[u8], len: usize, misalignment: usize) -> Result<Vec<u8>, Malformed> {
    let mut block = Guarded::copy_of(block, 3 * misalignment);
    agreed(|set| {
        let mut out = Guarded::new(len, misalignment);
        let result = set.decompress(block.bytes(), out.bytes());
        let out = out.into_checked();
        result.map(|()| out)
    })
}

/// The block for `source`. All instruction sets write the same one, so each reads every other's.
fn round_trip(source: &[u8], misalignment: usize) -> Option<Vec<u8>> {
    let len = source.len();
    let mut placed = Guarded::copy_of(source, misalignment);
    let block = agreed(|set| {
        let mut block = Guarded::new(len, 5 * misalignment);
        let taken = set.compress(placed.bytes(), block.bytes());
        let block = block.into_checked();
        Some(block[..taken?].to_vec())
    })?;
    assert!(block.len() <= len - len / 12, "{len} bytes took {}", block.len());
    let out = decode(&block, len, 7 * misalignment);
    assert!(out.as_deref() == Ok(source), "{len} bytes changed at misalignment {misalignment}");
    Some(block)
}

/// Stretches of elements whose bytes each have a distribution of their own, from constant to noise.
/// They reach the kinds of plane and chains of tiers that tensors do not.
fn patchwork(random: &mut Random, len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        let width = [1, 2, 2, 3, 4, 4, 8, 8][random.below(8)];
        let columns: Vec<_> = (0..width).map(|_| (random.below(9), random.bits() as u8)).collect();
        let is_zero = random.below(6) == 0;
        let stretch = 1 + random.below(len);
        for &(kind, base) in columns.iter().cycle().take(stretch) {
            let bits = random.bits();
            let (noise, geometric) = ((bits >> 56) as u8, bits.trailing_zeros() as u8);
            let offset = match kind {
                0 => 0,
                1 => noise * u8::from(geometric > 3 + base % 8),
                2 => geometric,
                3 => geometric + (bits >> 24).trailing_zeros() as u8 * 3,
                4 => noise >> (base % 8),
                5 => geometric << (base % 5) | noise & ((1 << (base % 5)) - 1),
                6 => noise * u8::from(geometric > 0),
                7 => noise.unbounded_shl(8 - u32::from(geometric + base % 4).min(8)) ^ base,
                _ => noise,
            };
            bytes.push(if is_zero { 0 } else { base ^ offset });
        }
    }
    bytes.truncate(len);
    bytes
}
