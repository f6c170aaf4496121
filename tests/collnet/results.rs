//! What a healthy group computes.

use crate::rig::{check_sums, enabled, group};

/// On both sides of each length at which the schedule or the transport changes its ways.
const LENGTHS: [usize; 10] =
    [4, 0, 512, 16 << 10, (24 << 10) + 4, 32 << 10, 65_540, 256 << 10, (256 << 10) + 4, 1_300_000];

#[test]
fn any_number_of_ranks_sums_calls_of_any_length() {
    enabled(&[], || {
        for ranks in [1, 2, 3, 4, 5, 6, 7, 8, 12] {
            let group = group(ranks);
            LENGTHS.iter().for_each(|&len| check_sums(&group, len, &[len]));
            check_sums(&group, 1, &LENGTHS);
        }
    });
}
