//! How often each byte occurs in a sample of a plane.

/// How many bytes of a plane are counted, if it has more.
pub const SAMPLE: usize = 384;

/// Where a sample of `len` bytes takes its byte number `index`. Steps of the golden ratio spread
/// evenly, and unlike equal steps they do not keep to a few columns of a matrix.
pub fn sampled_position(index: usize, len: usize) -> usize {
    let fraction = (index as u32).wrapping_mul(0x9e37_79b9);
    ((u64::from(fraction) * len as u64) >> 32) as usize
}

pub struct Histogram {
    counts: [u16; 256],
    total: u32,
}

impl Histogram {
    pub fn of(plane: &[u8]) -> Self {
        // Two tables halve the chains of increments to one counter, which wait for each other.
        let mut tables = [[0u16; 256]; 2];
        if plane.len() <= SAMPLE {
            plane.iter().for_each(|&byte| tables[0][usize::from(byte)] += 1);
        } else {
            for pair in 0..SAMPLE / 2 {
                for (index, table) in (2 * pair..).zip(&mut tables) {
                    table[usize::from(plane[sampled_position(index, plane.len())])] += 1;
                }
            }
        }
        let counts = std::array::from_fn(|byte| tables[0][byte] + tables[1][byte]);
        Self { counts, total: plane.len().min(SAMPLE) as u32 }
    }

    pub fn counts(&self) -> &[u16; 256] {
        &self.counts
    }

    pub fn total(&self) -> u32 {
        self.total
    }

    /// Counts every byte as if `bit` were clear. The bits below it must have been forgotten.
    pub fn forget_bit(&mut self, bit: u32) {
        for class in self.counts.chunks_exact_mut(2 << bit) {
            class[0] += std::mem::take(&mut class[1 << bit]);
        }
    }
}
