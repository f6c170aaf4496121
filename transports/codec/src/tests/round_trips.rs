//! Whatever is compressed comes back bit for bit.

use super::{patchwork, round_trip};
use crate::MAX_BLOCK;
use crate::chunk::CHUNK;
use crate::samples::{self, Random, Sample};

#[test]
fn every_short_length() {
    for sample in samples::ALL {
        let source = sample.generate(&mut Random(1), 1100);
        for len in 0..=source.len() {
            round_trip(&source[..len], len / 3);
        }
    }
}

#[test]
fn every_length_of_tail() {
    for sample in [samples::BF16, samples::SUMS_OF_2, samples::LL] {
        let source = sample.generate(&mut Random(2), 2560);
        for len in 2048..=source.len() {
            assert!(round_trip(&source[..len], len / 3).is_some(), "{len} of {}", sample.0);
        }
    }
}

#[test]
fn lengths_around_the_ends_of_chunks() {
    for sample @ Sample(name, _) in samples::ALL {
        let source = sample.generate(&mut Random(3), MAX_BLOCK);
        let distances = [0, 1, 63, 64, 72, 127, 128, 129, 256, 511, 512, 513];
        let around = distances.into_iter().flat_map(|by| [CHUNK - by, CHUNK + by]);
        for len in around.chain([2 * CHUNK + 1, MAX_BLOCK - 1, MAX_BLOCK]) {
            let block = round_trip(&source[..len], len);
            assert_eq!(block.is_none(), name == samples::NOISE.0, "{len} of {name}");
        }
    }
}

#[test]
fn every_alignment_in_memory_and_within_an_element() {
    for sample in [samples::BF16, samples::FP16, samples::SUMS_OF_2, samples::LL] {
        let source = sample.generate(&mut Random(4), 3000);
        for misalignment in 0..64 {
            assert!(round_trip(&source, misalignment).is_some());
            round_trip(&source[misalignment % 8..], misalignment / 8);
        }
    }
}

#[test]
fn nans_infinities_and_denormals() {
    let mut random = Random(5);
    // Each type's width, and the bits of its exponent.
    let types = [
        (samples::FP32, 4, 0x7f80_0000_u32),
        (samples::WIDENED, 4, 0x7f80_0000),
        (samples::BF16, 2, 0x7f80),
        (samples::FP16, 2, 0x7c00),
        (samples::FP8, 1, 0x78),
    ];
    for (sample, width, exponent) in types {
        for one_in in [1, 20, 1000] {
            let mut source = sample.generate(&mut random, CHUNK + 1024);
            for element in source.chunks_mut(width) {
                let noise = random.bits() as u32;
                let sign = noise & 1 << (8 * width - 1);
                let special = [exponent | noise, exponent | sign, noise & !exponent, sign];
                if random.below(one_in) == 0 {
                    element.copy_from_slice(&special[random.below(4)].to_le_bytes()[..width]);
                }
            }
            assert!(round_trip(&source, 0).is_some(), "one in {one_in} of {}", sample.0);
        }
    }
}

#[test]
fn every_16_bit_pattern() {
    let source: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    assert!(round_trip(&source, 0).is_some());
}

#[test]
fn one_odd_byte_anywhere() {
    for usual in [0, 0x3c] {
        for position in (0..CHUNK).step_by(127).chain([510, 511, 512, 513, CHUNK - 1]) {
            let mut source = vec![usual; CHUNK];
            source[position] = 0x81;
            assert!(round_trip(&source, 0).is_some());
        }
    }
}

#[test]
fn data_that_keeps_changing() {
    let mut compressed = 0;
    for seed in 0..400 {
        let mut random = Random(seed);
        let len = random.below(if seed % 8 == 0 { MAX_BLOCK } else { CHUNK });
        compressed += usize::from(round_trip(&patchwork(&mut random, len), len).is_some());
    }
    assert!(compressed > 360, "only {compressed} were compressed");
}

#[test]
fn a_small_stack_is_enough() {
    let source = patchwork(&mut Random(1), 4 * CHUNK);
    let thread = std::thread::Builder::new().stack_size(128 << 10);
    assert!(thread.spawn(move || round_trip(&source, 0)).unwrap().join().unwrap().is_some());
}
