//! A damaged block is refused or decodes to something, the same everywhere, and only into `out`.

use super::{decode, patchwork, round_trip};
use crate::samples::{self, Random};
use crate::{MAX_BLOCK, Malformed};

/// Blocks, and the lengths that they stand for. They are short so that headers are much of them.
fn blocks() -> Vec<(Vec<u8>, usize)> {
    let mut random = Random(1);
    let mut sources = samples::ALL.map(|sample| sample.generate(&mut random, 2100)).to_vec();
    sources.extend((0..24).map(|index| patchwork(&mut random, 300 + 67 * index)));
    sources.iter().filter_map(|source| Some((round_trip(source, 0)?, source.len()))).collect()
}

#[test]
fn a_block_that_is_cut_short_or_goes_on_is_refused() {
    for (mut block, len) in blocks() {
        for cut in (0..block.len()).filter(|cut| cut % 7 == 0 || block.len() - cut < 16) {
            assert_eq!(decode(&block[..cut], len, cut), Err(Malformed));
        }
        block.push(0);
        assert_eq!(decode(&block, len, 0), Err(Malformed));
    }
}

#[test]
fn damage_stays_inside_the_output() {
    let mut random = Random(2);
    let (mut refused, mut decoded) = (0, 0);
    for (block, len) in blocks() {
        for round in 0..300 {
            let mut damaged = block.clone();
            for _ in 0..=random.below(3) {
                let reach = if round % 2 == 0 { block.len().min(24) } else { block.len() };
                let byte = &mut damaged[random.below(reach)];
                let choices = [*byte ^ 1 << random.below(8), random.below(8) as u8, 0xff];
                *byte = choices[random.below(3)];
            }
            match decode(&damaged, len, round) {
                Ok(_) => decoded += 1,
                Err(Malformed) => refused += 1,
            }
        }
    }
    assert!(refused > 1000 && decoded > 1000, "{refused} refused and {decoded} decoded");
}

#[test]
fn a_wrong_length_stays_inside_the_output() {
    for (block, len) in blocks() {
        for wrong in [0, 1, len / 2, len - 1, len + 1, len + 128, MAX_BLOCK, MAX_BLOCK + 1] {
            let _ = decode(&block, wrong, wrong);
        }
    }
}
