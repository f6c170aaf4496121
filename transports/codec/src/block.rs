//! A block: whether it is worth compressing, and its chunks.

use crate::chunk::{self, CHUNK, Scratch};
use crate::cursor::{Reader, Writer};
use crate::simd::Simd;
use crate::{MAX_BLOCK, Malformed, probe};

#[inline(always)]
pub fn compress(simd: impl Simd, source: &[u8], block: &mut [u8]) -> Option<usize> {
    assert!(source.len() <= MAX_BLOCK, "the source is longer than a block can be");
    assert!(source.len() <= block.len(), "the block is shorter than its source");
    if probe::source_is_noise(simd, source) {
        return None;
    }
    let worthwhile = source.len() - source.len() / 12;
    let mut writer = Writer::new(&mut block[..worthwhile]);
    let mut scratch = Scratch::new();
    let mut encoder = chunk::Encoder::default();
    let mut rest = source;
    while !rest.is_empty() {
        let chunk;
        (chunk, rest) = rest.split_at(rest.len().min(CHUNK));
        scratch.look_ahead(rest);
        encoder.encode(simd, chunk, &mut scratch, &mut writer).ok()?;
    }
    Some(writer.position())
}

#[inline(always)]
pub fn decompress(simd: impl Simd, block: &[u8], out: &mut [u8]) -> Result<(), Malformed> {
    if out.len() > MAX_BLOCK {
        return Err(Malformed);
    }
    let mut reader = Reader::new(block);
    let mut scratch = Scratch::new();
    for chunk in out.chunks_mut(CHUNK) {
        // Nothing is written to it until its planes are decoded.
        scratch.look_ahead(chunk);
        chunk::decode(simd, &mut reader, &mut scratch, chunk)?;
    }
    reader.finish()
}
