use crate::chunk::CHUNK;
use crate::samples::{self, Random, Sample};
use crate::{InstructionSet, MAX_BLOCK};

/// Checks that every instruction set writes the same block and reads it back, and returns it.
fn round_trip(source: &[u8]) -> Option<Vec<u8>> {
    let mut blocks = InstructionSet::available().map(|set| {
        let mut block = vec![0; source.len()];
        let len = set.compress(source, &mut block)?;
        block.truncate(len);
        let mut out = vec![0xa5; source.len()];
        set.decompress(&block, &mut out).unwrap();
        assert!(out == source, "{}", set.name());
        Some(block)
    });
    let first = blocks.next().unwrap();
    assert!(blocks.all(|block| block == first));
    first
}

#[test]
fn tensors_round_trip() {
    for sample @ Sample(name, _) in samples::ALL {
        for len in [0, 1, 300, 1001, CHUNK - 1, CHUNK + 1, MAX_BLOCK] {
            let source = sample.generate(&mut Random(1), len);
            let block = round_trip(&source);
            assert!(len < MAX_BLOCK || block.is_some() != (name == samples::NOISE.0), "{name}");
        }
    }
}
