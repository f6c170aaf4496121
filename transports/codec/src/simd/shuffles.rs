//! Byte shuffles that compress and expand, for CPUs with no instruction that does.

/// An index for which both `pshufb` and `tbl` give zero, even after 8 is added to it.
const NOTHING: u8 = 0x80;

/// For each mask of 8 lanes, the shuffle that packs them.
pub static COMPRESS: [[u8; 8]; 256] = TABLES.0;

/// For each mask of 8 lanes, the shuffle that spreads packed bytes over them.
static EXPAND: [[u8; 8]; 256] = TABLES.1;

const TABLES: ([[u8; 8]; 256], [[u8; 8]; 256]) = {
    let mut compress = [[NOTHING; 8]; 256];
    let mut expand = [[NOTHING; 8]; 256];
    let mut mask = 0;
    while mask < 256 {
        let (mut lane, mut packed) = (0, 0);
        while lane < 8 {
            if mask >> lane & 1 == 1 {
                compress[mask][packed] = lane as u8;
                expand[mask][lane] = packed as u8;
                packed += 1;
            }
            lane += 1;
        }
        mask += 1;
    }
    (compress, expand)
};

/// How many lanes of `mask` come before `lane`.
#[inline(always)]
pub fn packed_before(mask: u64, lane: usize) -> usize {
    (mask & ((1 << lane) - 1)).count_ones() as usize
}

/// The two halves of the shuffle that spreads packed bytes over a mask of 16 lanes.
#[inline(always)]
pub fn expand_16(mask: u16) -> [u64; 2] {
    let [low, high] = mask.to_le_bytes();
    let taken = u64::from(low.count_ones()) * 0x0101_0101_0101_0101;
    [
        u64::from_le_bytes(EXPAND[usize::from(low)]),
        u64::from_le_bytes(EXPAND[usize::from(high)]) + taken,
    ]
}
