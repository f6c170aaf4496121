//! How much is saved.

use super::round_trip;
use crate::MAX_BLOCK;
use crate::chunk::CHUNK;
use crate::plan::{SAMPLE, sampled_position};
use crate::samples::{self, Random};

fn sent(source: &[u8]) -> usize {
    round_trip(source, 0).map_or(source.len(), |block| block.len())
}

#[test]
fn tensors_come_close_to_the_entropy_of_their_planes() {
    let floors = [
        (samples::BF16, 1.48),
        (samples::FP16, 1.15),
        (samples::FP8, 1.17),
        (samples::WIDENED, 2.94),
        (samples::ROWS, 2.7),
        (samples::SUMS_OF_2, 2.29),
        (samples::SUMS_OF_8, 1.85),
        (samples::FP32, 1.19),
        (samples::LL, 2.9),
        (samples::ZEROS, 500.0),
    ];
    for (sample, floor) in floors {
        for source in sample.generate(&mut Random(1), 256 << 10).chunks(32 << 10) {
            let ratio = source.len() as f64 / sent(source) as f64;
            assert!(ratio > floor, "{} shrank {ratio:.3} times", sample.0);
        }
    }
}

#[test]
fn noise_is_refused_from_a_sample() {
    for source in samples::NOISE.generate(&mut Random(2), 8 * MAX_BLOCK).chunks(CHUNK) {
        let mut block = vec![0; source.len()];
        assert_eq!(crate::compress(source, &mut block), None);
        assert!(block.iter().all(|&byte| byte == 0), "it began to encode");
    }
}

#[test]
fn a_change_of_tensor_costs_at_most_the_chunk_that_it_falls_in() {
    let tensors = [samples::BF16, samples::WIDENED, samples::SUMS_OF_2, samples::FP32];
    let tensors = tensors.into_iter().chain([samples::LL, samples::ZEROS, samples::NOISE]);
    let tensors: Vec<_> =
        tensors.map(|sample| (sample.0, sample.generate(&mut Random(3), 2 * CHUNK))).collect();
    for (first_name, first) in &tensors {
        for (second_name, second) in &tensors {
            for (cut, allowance) in [(0, CHUNK / 32), (CHUNK / 2, CHUNK / 2)] {
                let first = &first[cut..];
                let together = [first, second].concat();
                let apart = sent(first) + sent(second) + allowance;
                // A block that saves too little is sent as it is.
                let worthwhile = apart < together.len() - together.len() / 12;
                assert!(!worthwhile || sent(&together) <= apart, "{first_name}, {second_name}");
            }
        }
    }
}

#[test]
fn a_column_of_zeros_does_not_mislead_the_sample() {
    for columns in 8..64 {
        let mut source = samples::WIDENED.generate(&mut Random(4), CHUNK);
        let without = sent(&source);
        source.chunks_mut(4).step_by(columns).for_each(|element| element.fill(0));
        assert!(sent(&source) <= without + without / 12, "{columns} columns");
    }
}

#[test]
fn a_plane_that_misleads_the_sample_costs_no_more_than_a_raw_one() {
    // The first of four planes is zero, the second has few values in the sample and many outside
    // it, and the others are noise.
    const PLANE: usize = CHUNK / 4;
    for values in [1, 2, 7] {
        let mut random = Random(5);
        let mut source = samples::NOISE.generate(&mut random, CHUNK);
        for element in source.chunks_mut(4) {
            (element[0], element[1]) = (0, element[1] & 0x8f);
        }
        for index in 0..SAMPLE {
            source[4 * sampled_position(index, PLANE) + 1] = 0x70 + random.below(values) as u8;
        }
        assert!(sent(&source) <= 3 * PLANE + 16, "{values} values");
    }
}
