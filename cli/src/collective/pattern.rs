//! One rank's input to a call, and the check of its output.

use super::values::Values;
use weft_collectives::{Call, Operation};

/// What an output holds before its call.
pub const POISON: u8 = 0xff;

pub struct Pattern {
    call: Call,
    rank: usize,
    values: Values,
    /// The start of this rank's input, which then repeats. Filling is therefore a copy.
    input_period: Vec<u8>,
}

impl Pattern {
    pub fn new(call: Call, rank: usize, values: Values, input_len: usize) -> Self {
        let count = input_len / call.datatype.size();
        let input_period = values.period(count, |index| values.input(rank, index));
        Self { call, rank, values, input_period }
    }

    /// Element `index` of block `block` of this rank's output.
    fn result(&self, block: usize, index: usize) -> u64 {
        let ours = self.rank * self.call.count + index;
        match self.call.operation {
            Operation::AllGather => self.values.input(block, index),
            Operation::AllToAll => self.values.input(block, ours),
            Operation::Broadcast { root } => self.values.input(root, index),
            Operation::ReduceScatter(_) => self.values.reduced(ours),
            _ => self.values.reduced(index),
        }
    }

    pub fn fill(&self, input: &mut [u8]) {
        let period = &self.input_period;
        input.chunks_mut(period.len()).for_each(|part| part.copy_from_slice(&period[..part.len()]));
    }

    pub fn count_wrong(&self, output: &[u8]) -> u64 {
        let (size, mut wrong) = (self.call.datatype.size(), 0);
        for (block, found) in output.chunks((self.call.count * size).max(1)).enumerate() {
            let period = self.values.period(self.call.count, |index| self.result(block, index));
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
    use crate::sweep::Data;
    use weft_collectives::DataType;

    #[test]
    fn each_spoilt_element_counts_once() {
        let operation = Operation::Broadcast { root: 0 };
        let call = Call { operation, datatype: DataType::F32, count: 300_000 };
        let mut bytes = vec![POISON; 1_200_000];
        let pattern = Pattern::new(call, 0, Values::checked(call, 2, Data::Random), bytes.len());
        assert_eq!(pattern.count_wrong(&bytes), 300_000);
        pattern.fill(&mut bytes);
        assert_eq!(pattern.count_wrong(&bytes), 0);
        [0, 1, 1_199_999].into_iter().for_each(|at| bytes[at] ^= 1);
        assert_eq!(pattern.count_wrong(&bytes), 2);
    }
}
