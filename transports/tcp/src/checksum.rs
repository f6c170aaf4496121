//! CRC-32C, by the CPU's carry-less multiplication or its CRC instruction.

use crc_fast::{CrcAlgorithm, Digest};

pub use crc_fast::crc32_iscsi as crc32c;

/// The same sum, of bytes that come in pieces. It is far smaller than the crate's own state.
#[derive(Clone, Copy)]
pub struct RunningSum(u32);

impl RunningSum {
    pub const EMPTY: Self = Self(u32::MAX);

    pub fn add(&mut self, bytes: &[u8]) {
        let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, self.0.into());
        digest.update(bytes);
        self.0 = digest.get_state() as u32;
    }

    pub fn value(self) -> u32 {
        !self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_the_standard_sum_however_the_bytes_are_cut() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
        let bytes: Vec<u8> = (0..3000u32).map(|at| (at * at % 251) as u8).collect();
        for step in [1, 7, 256, 257, 1000, 3000] {
            let mut sum = RunningSum::EMPTY;
            bytes.chunks(step).for_each(|piece| sum.add(piece));
            assert_eq!(sum.value(), crc32c(&bytes));
        }
    }
}
