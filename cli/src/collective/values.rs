//! The elements of every rank's input, and what they reduce to. An element is held as its bits.

use crate::sweep::{Data, hash};
use weft_collectives::{Call, DataType, Operator, bf16, f16};

// Values repeat after so many elements. Both are prime, so a misplaced chunk shows.
/// Too long for the repetition to help a codec that works on blocks.
const DATA_PERIOD: usize = 262_147;
const INTEGER_PERIOD: usize = 4099;
/// The ranks that add small integers to one sum or product: few enough that it fits an `i8`.
const CONTRIBUTORS: usize = 6;

#[derive(Clone, Copy)]
enum Source {
    Data(Data),
    /// Their results are exact in every type and in any order.
    SmallIntegers,
}

#[derive(Clone, Copy)]
pub struct Values {
    source: Source,
    datatype: DataType,
    operator: Option<Operator>,
    ranks: usize,
}

impl Values {
    /// For the calls that are timed.
    pub fn timed(call: Call, ranks: usize, data: Data) -> Self {
        let (datatype, operator) = (call.datatype, call.operation.operator());
        Self { source: Source::Data(data), datatype, operator, ranks }
    }

    /// For the call that is checked: the same, if they are only moved or have one right sum. A sum
    /// of three floats has several, one for each order.
    pub fn checked(call: Call, ranks: usize, data: Data) -> Self {
        let timed = Self::timed(call, ranks, data);
        match timed.operator {
            None => timed,
            Some(Operator::Sum) if ranks <= 2 || exponent_bits(call.datatype).is_none() => timed,
            Some(_) => Self { source: Source::SmallIntegers, ..timed },
        }
    }

    /// The bytes of one period of `element`, or of `count` elements if that is less.
    pub fn period(&self, count: usize, element: impl Fn(usize) -> u64) -> Vec<u8> {
        let (size, mut bytes) = (self.datatype.size(), Vec::new());
        for index in 0..count.clamp(1, self.period_len()) {
            bytes.extend_from_slice(&element(index).to_le_bytes()[..size]);
        }
        bytes
    }

    fn period_len(&self) -> usize {
        match self.source {
            Source::Data(_) => DATA_PERIOD,
            Source::SmallIntegers => INTEGER_PERIOD,
        }
    }

    /// Element `index` of the input of `rank`. The bits above its size mean nothing.
    pub fn input(&self, rank: usize, index: usize) -> u64 {
        let phase = index % self.period_len();
        match self.source {
            Source::Data(Data::Random) if self.operator.is_some() => self.random_term(rank, phase),
            Source::Data(data) => data.sequence(rank).word(phase),
            Source::SmallIntegers => encode(self.datatype, self.small_integer(rank, phase)),
        }
    }

    /// Element `index` of the reduction over all ranks, for [checked](Self::checked) values.
    pub fn reduced(&self, index: usize) -> u64 {
        if let Source::Data(_) = self.source {
            let terms = (0..self.ranks).map(|rank| self.input(rank, index));
            return terms.reduce(|a, b| add(self.datatype, a, b)).expect("there is a rank");
        }
        let terms = (0..self.ranks).map(|rank| self.small_integer(rank, index % INTEGER_PERIOD));
        let result = match self.operator {
            Some(Operator::Product) => terms.product(),
            Some(Operator::Max) => terms.fold(f64::MIN, f64::max),
            Some(Operator::Min) => terms.fold(f64::MAX, f64::min),
            Some(Operator::Average) => terms.sum::<f64>() / self.ranks as f64,
            _ => terms.sum(),
        };
        encode(self.datatype, result)
    }

    /// Random bits whose sums are random too, since much of what a reduction sends is sums.
    fn random_term(&self, rank: usize, phase: usize) -> u64 {
        let own = Data::Random.sequence(rank).word(phase);
        let Some(exponent_bits) = exponent_bits(self.datatype) else { return own };
        // Unrelated floats would sum to the largest of them, whose exponent is easy to guess. So
        // the ranks share one float, and each adds a little to its bits.
        let bits = 8 * self.datatype.size() as u32;
        let shared = Data::Random.sequence(self.ranks).word(phase);
        let term = shared.wrapping_add(own % (1 << (bits / 4)));
        // No sum may reach the exponent of infinity and the NaNs.
        let infinite = (1 << exponent_bits) - 1;
        let exponent = term >> (bits - 1 - exponent_bits) & infinite;
        let growth = u64::from(self.ranks.next_power_of_two().ilog2());
        if exponent + growth >= infinite { term & !(1 << (bits - 2)) } else { term }
    }

    fn small_integer(&self, rank: usize, phase: usize) -> f64 {
        let noise = |rank: usize| (hash((rank * INTEGER_PERIOD + phase) as u64) >> 40) as usize;
        let contributes = (rank + noise(self.ranks)) % self.ranks < CONTRIBUTORS;
        let value = match self.operator {
            Some(Operator::Sum | Operator::Average) => {
                usize::from(contributes) * (1 + noise(rank) % 20)
            }
            Some(Operator::Product) => 1 + usize::from(contributes) * (noise(rank) % 2),
            _ => noise(rank) % 128,
        };
        value as f64
    }
}

/// `None` for an integer.
fn exponent_bits(datatype: DataType) -> Option<u32> {
    match datatype {
        DataType::F16 => Some(5),
        DataType::Bf16 | DataType::F32 => Some(8),
        DataType::F64 => Some(11),
        _ => None,
    }
}

fn encode(datatype: DataType, value: f64) -> u64 {
    match datatype {
        DataType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        DataType::F32 => (value as f32).to_bits().into(),
        DataType::F64 => value.to_bits(),
        _ => value as u64,
    }
}

/// An `f64` is so much wider than the other floats that rounding to it first changes no sum.
fn add(datatype: DataType, a: u64, b: u64) -> u64 {
    let decode: fn(u64) -> f64 = match datatype {
        DataType::F16 => |bits| f16::from_bits(bits as u16).into(),
        DataType::Bf16 => |bits| bf16::from_bits(bits as u16).into(),
        DataType::F32 => |bits| f32::from_bits(bits as u32).into(),
        DataType::F64 => f64::from_bits,
        _ => return a.wrapping_add(b),
    };
    encode(datatype, decode(a) + decode(b))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sweep::ratio_by_planes;
    use weft_collectives::Operation;

    #[test]
    fn neither_random_terms_nor_their_sums_compress() {
        const COUNT: usize = 20_000;
        for (&datatype, ranks) in DataType::ALL.iter().flat_map(|each| [(each, 2), (each, 8)]) {
            let call = Call { operation: Operation::AllReduce(Operator::Sum), datatype, count: 1 };
            let values = Values::timed(call, ranks, Data::Random);
            let terms = values.period(COUNT, |index| values.input(1, index));
            let sums = values.period(COUNT, |index| values.reduced(index));
            for bytes in [terms, sums] {
                let ratio = ratio_by_planes(&bytes, datatype.size());
                assert!(ratio < 1.025, "{datatype:?} on {ranks} ranks: {ratio}");
            }
        }
    }
}
