//! The tensor codec, on every instruction set: any block, any source, and damage to a real block.
#![no_main]

use arbitrary::Arbitrary;
use weft_codec::{InstructionSet, MAX_BLOCK, Malformed};

const GUARD: u8 = 0xa5;
const MARGIN: usize = 128;

#[derive(Arbitrary, Debug)]
enum Input<'a> {
    Block { len: Length, block: &'a [u8] },
    Source { len: Length, damage: [(u16, u8); 2], pattern: &'a [u8] },
}

/// Any length that a block can stand for. Short ones are commonest, since they run fastest.
#[derive(Arbitrary, Debug)]
struct Length(u32, u8);

impl Length {
    fn get(&self) -> usize {
        (self.0 as usize % (MAX_BLOCK + 1)) >> (self.1 % 10)
    }
}

/// What `write` leaves in a buffer of `len` bytes, of which it returns how many count. Every
/// instruction set must give the same, and none may write around the buffer.
fn agreed(
    len: usize,
    write: impl Fn(InstructionSet, &mut [u8]) -> Option<usize>,
) -> Option<Vec<u8>> {
    let mut results = InstructionSet::available().map(|set| {
        let mut memory = vec![GUARD; len + 2 * MARGIN];
        let written = write(set, &mut memory[MARGIN..][..len]);
        assert_eq!(memory[..MARGIN], [GUARD; MARGIN], "{} wrote too early", set.name());
        assert_eq!(memory[MARGIN + len..], [GUARD; MARGIN], "{} wrote too far", set.name());
        Some(memory[MARGIN..][..written?].to_vec())
    });
    let first = results.next().expect("the portable code runs everywhere");
    assert!(results.all(|result| result == first), "the instruction sets disagree");
    first
}

fn decode(block: &[u8], len: usize) -> Option<Vec<u8>> {
    agreed(len, |set, out| match set.decompress(block, out) {
        Ok(()) => Some(len),
        Err(Malformed) => None,
    })
}

fn round_trip(source: &[u8], damage: [(u16, u8); 2]) {
    let Some(mut block) = agreed(source.len(), |set, block| set.compress(source, block)) else {
        return;
    };
    assert!(decode(&block, source.len()).as_deref() == Some(source), "the data changed");
    for (position, bits) in damage {
        let position = usize::from(position) % block.len();
        block[position] ^= bits;
    }
    decode(&block, source.len());
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Block { len, block } => drop(decode(block, len.get())),
    Input::Source { len, damage, pattern } => {
        let mut source = pattern.repeat(len.get().div_ceil(pattern.len().max(1)));
        source.truncate(len.get());
        round_trip(&source, damage);
    }
});
