//! Blocks written out from the format's description, which hold every architecture to it.

use super::{decode, patchwork, round_trip};
use crate::Malformed;
use crate::chunk::{CHUNK, MAX_PLANE};
use crate::samples::Random;
use crate::tiers::MAX_TIERS;

/// A chunk of two-byte elements that has no zero groups, and its first plane, which is zero.
const PREFIX: [u8; 6] = [2, 0, 1, 0, 0, 0];

#[test]
fn a_chunk_with_every_field() {
    let block = [
        // Two bytes an element, rotated. The first group is zero.
        &[0x12, 1, 0b01][..],
        // Sparse: all 0x10, but for 0x11 at 2.
        &[1, 0x10, 1, 0, 2, 0x11],
        // Tiered, with one literal bit, which is set at 63.
        &[2, 0x01, 0, 0, 0, 0, 0, 0, 0, 0x80],
        // One bit: all 0x7e, but the first three escape.
        &[1, 0x7e, 0xf8, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 3, 0],
        // No literals, and two bits: codes 2, 0 and 3.
        &[0, 2, 0x20, 0x40, 0x60, 0b100, 0b101, 1, 0],
        // The last escape, 0x86, as literals.
        &[0x8e, 1, 1, 0, 1, 0],
        // The tail.
        &[9, 8, 7],
    ];
    let mut rotated = [0x7e10_u16; 64];
    rotated[..3].copy_from_slice(&[0x4010, 0x8610, 0x6011]);
    rotated[63] = 0x7f10;
    let mut source = vec![0; 128];
    source.extend(rotated.iter().flat_map(|word| word.rotate_right(1).to_le_bytes()));
    source.extend([9, 8, 7]);
    assert_eq!(decode(&block.concat(), source.len(), 0), Ok(source));
}

#[test]
fn planes_are_in_the_order_of_an_elements_bytes() {
    for width in [2, 4, 8] {
        let mut block = vec![width, 0];
        for plane in 0..width {
            block.push(0);
            block.extend((0..64).map(|element: u8| element.wrapping_mul(width) + plane));
        }
        let source: Vec<_> = (0..=u8::MAX).cycle().take(64 * usize::from(width)).collect();
        assert_eq!(decode(&block, source.len(), 0), Ok(source));
    }
}

#[test]
fn the_deepest_chain_of_tiers_may_let_everything_escape() {
    let last = [&[0x80][..], &[0b0101_0101; MAX_PLANE / 8], &[0]].concat();
    let tier = [&[0, 1, 0][..], &[0; MAX_PLANE / 8], &(MAX_PLANE as u16).to_le_bytes()].concat();
    let block = |tiers| [&PREFIX[..], &[2], &tier.repeat(tiers), &last].concat();
    let source = [0, 0x80, 0, 0].repeat(CHUNK / 4);
    assert_eq!(decode(&block(MAX_TIERS), CHUNK, 0), Ok(source));
    assert_eq!(decode(&block(MAX_TIERS + 1), CHUNK, 0), Err(Malformed));
}

#[test]
fn fields_out_of_range_are_refused() {
    let plane = |plane: &[&[u8]]| [&PREFIX, &plane.concat()[..]].concat();
    let cases = [
        ("a width of 3", vec![3, 1, 1]),
        ("a rotated word beyond the element", vec![0x22, 1, 1]),
        ("a long zero map", [&[2, 17, 1][..], &[0; 16]].concat()),
        ("a zero group beyond the chunk", vec![2, 1, 2]),
        ("an unknown kind of plane", plane(&[&[3, 0, 0]])),
        ("an exception beyond the plane", plane(&[&[1, 0, 1, 0, 64, 1]])),
        ("a tier of five bits", plane(&[&[2, 0, 5], &[0; 31], &[0xff; 40], &[0, 0, 0, 0]])),
        ("more escapes than codes", plane(&[&[2, 0, 1, 0], &[0; 8], &[65, 0, 0, 0]])),
        ("a wrong count of escapes", plane(&[&[2, 0, 1, 0], &[0; 8], &[1, 0, 0, 0]])),
    ];
    assert!(decode(&[2, 1, 1], 128, 0).is_ok());
    assert!(decode(&plane(&[&[2, 0, 1, 0], &[0; 8], &[64, 0, 0, 0]]), 128, 0).is_ok());
    for (name, block) in cases {
        assert_eq!(decode(&block, 128, 0), Err(Malformed), "{name}");
    }
}

/// Only this can compare architectures with each other. A change to the encoder's choices changes
/// the digest, and is harmless if every architecture gives the new one.
#[test]
fn every_architecture_writes_the_same_blocks() {
    let mut random = Random(1);
    let blocks = (0..32).filter_map(|_| round_trip(&patchwork(&mut random, 40_000), 0));
    let fnv = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    assert_eq!(blocks.flatten().fold(0x811c_9dc5, fnv), 0x21b3_752e);
}

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
#[test]
fn arm64_uses_neon() {
    assert_eq!(crate::InstructionSet::best().name(), "NEON");
}
