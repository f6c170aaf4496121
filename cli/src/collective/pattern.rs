//! Inputs whose results are exact in every type and in any order, and the check of those results.

use weft_collectives::{Call, DataType, Operation, Operator, bf16, f16};

/// Values repeat after this many elements. It is prime, so a misplaced chunk shows.
const PERIOD: usize = 4099;
/// The ranks that add to one sum or product: few enough that it fits an `i8`.
const CONTRIBUTORS: usize = 6;
/// No result is made of this byte.
pub const POISON: u8 = 0xff;

pub struct Pattern {
    call: Call,
    rank: usize,
    ranks: usize,
}

fn mix(rank: usize, phase: usize) -> usize {
    let seed = ((rank * PERIOD + phase + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((seed ^ seed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as usize
}

impl Pattern {
    pub fn new(call: Call, rank: usize, ranks: usize) -> Self {
        Self { call, rank, ranks }
    }

    /// Element `index` of the input of `rank`.
    fn value(&self, rank: usize, index: usize) -> f64 {
        let (phase, noise) = (index % PERIOD, mix(rank, index % PERIOD));
        let contributes = (rank + mix(self.ranks, phase)) % self.ranks < CONTRIBUTORS;
        let value = match self.call.operation.operator() {
            Some(Operator::Sum | Operator::Average) => usize::from(contributes) * (1 + noise % 20),
            Some(Operator::Product) => 1 + usize::from(contributes) * (noise % 2),
            _ => noise % 128,
        };
        value as f64
    }

    fn combined(&self, operator: Operator, index: usize) -> f64 {
        let values = (0..self.ranks).map(|rank| self.value(rank, index));
        match operator {
            Operator::Product => values.product(),
            Operator::Max => values.fold(f64::MIN, f64::max),
            Operator::Min => values.fold(f64::MAX, f64::min),
            Operator::Average => values.sum::<f64>() / self.ranks as f64,
            _ => values.sum(),
        }
    }

    /// Element `index` of block `block` of this rank's output.
    fn result(&self, block: usize, index: usize) -> f64 {
        let ours = self.rank * self.call.count + index;
        match self.call.operation {
            Operation::AllGather => self.value(block, index),
            Operation::AllToAll => self.value(block, ours),
            Operation::Broadcast { root } => self.value(root, index),
            Operation::ReduceScatter(operator) => self.combined(operator, ours),
            other => self.combined(other.operator().expect("the rest reduce"), index),
        }
    }

    /// The bytes of one period, or of `count` elements if that is less.
    fn period(&self, count: usize, value: impl Fn(usize) -> f64) -> Vec<u8> {
        let mut bytes = Vec::new();
        for value in (0..count.clamp(1, PERIOD)).map(value) {
            match self.call.datatype {
                DataType::I8 | DataType::U8 => bytes.push(value as u8),
                DataType::I32 | DataType::U32 => bytes.extend((value as u32).to_ne_bytes()),
                DataType::F16 => bytes.extend(f16::from_f32(value as f32).to_ne_bytes()),
                DataType::Bf16 => bytes.extend(bf16::from_f32(value as f32).to_ne_bytes()),
                DataType::F32 => bytes.extend((value as f32).to_ne_bytes()),
                DataType::F64 => bytes.extend(value.to_ne_bytes()),
                _ => bytes.extend((value as u64).to_ne_bytes()),
            }
        }
        bytes
    }

    pub fn fill(&self, input: &mut [u8]) {
        let period = self.period(input.len(), |index| self.value(self.rank, index));
        input.chunks_mut(period.len()).for_each(|part| part.copy_from_slice(&period[..part.len()]));
    }

    pub fn count_wrong(&self, output: &[u8]) -> u64 {
        let (size, mut wrong) = (self.call.datatype.size(), 0);
        for (block, found) in output.chunks((self.call.count * size).max(1)).enumerate() {
            let period = self.period(self.call.count, |index| self.result(block, index));
            for part in found.chunks(period.len()).filter(|part| !period.starts_with(part)) {
                wrong += part.chunks(size).zip(period.chunks(size)).filter(|(a, b)| a != b).count();
            }
        }
        wrong as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spoilt_element_counts_once() {
        let operation = Operation::Broadcast { root: 0 };
        let pattern =
            Pattern::new(Call { operation, datatype: DataType::F32, count: 10_000 }, 0, 2);
        let mut bytes = vec![POISON; 40_000];
        assert_eq!(pattern.count_wrong(&bytes), 10_000);
        pattern.fill(&mut bytes);
        assert_eq!(pattern.count_wrong(&bytes), 0);
        [0, 1, 39_999].into_iter().for_each(|at| bytes[at] ^= 1);
        assert_eq!(pattern.count_wrong(&bytes), 2);
    }
}
