//! What each call should give, one element at a time.

use crate::reduce::Reduction;
use crate::{Call, DataType, Operation, Operator, bf16, f16};
use weft_sim::Rng;

#[derive(Clone, Copy)]
enum Number {
    Integer(i128),
    Float(f64),
}

fn decode(datatype: DataType, bytes: &[u8]) -> Number {
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match datatype {
        DataType::I8 => Number::Integer((bits as i8).into()),
        DataType::I32 => Number::Integer((bits as i32).into()),
        DataType::I64 => Number::Integer((bits as i64).into()),
        DataType::U8 | DataType::U32 | DataType::U64 => Number::Integer(bits.into()),
        DataType::F16 => Number::Float(f16::from_bits(bits as u16).into()),
        DataType::Bf16 => Number::Float(bf16::from_bits(bits as u16).into()),
        DataType::F32 => Number::Float(f32::from_bits(bits as u32).into()),
        DataType::F64 => Number::Float(f64::from_bits(bits)),
    }
}

fn encode(datatype: DataType, number: Number) -> Vec<u8> {
    let bits = match (number, datatype) {
        (Number::Integer(integer), _) => integer as u64,
        (Number::Float(float), _) if float.is_nan() => u64::MAX >> (65 - 8 * datatype.size()),
        (Number::Float(float), DataType::F16) => f16::from_f32(float as f32).to_bits().into(),
        (Number::Float(float), DataType::Bf16) => bf16::from_f32(float as f32).to_bits().into(),
        (Number::Float(float), DataType::F32) => (float as f32).to_bits().into(),
        (Number::Float(float), _) => float.to_bits(),
    };
    bits.to_le_bytes()[..datatype.size()].to_vec()
}

/// One step of a reduction.
pub fn combine(how: Reduction, left: &[u8], right: &[u8]) -> Vec<u8> {
    let Reduction { datatype, operator, ranks } = how;
    let one = |(a, b)| match (decode(datatype, a), decode(datatype, b)) {
        (Number::Integer(a), Number::Integer(b)) => Number::Integer(match operator {
            Operator::Sum => a + b,
            Operator::Product => a.wrapping_mul(b),
            Operator::Max => a.max(b),
            Operator::Min => a.min(b),
            Operator::Average => {
                match decode(datatype, &encode(datatype, Number::Integer(a + b))) {
                    Number::Integer(wrapped) => wrapped / i128::from(ranks),
                    Number::Float(_) => unreachable!(),
                }
            }
        }),
        (Number::Float(a), Number::Float(b)) => Number::Float(match operator {
            _ if a.is_nan() || b.is_nan() => f64::NAN,
            Operator::Sum => a + b,
            Operator::Product => a * b,
            // Of two zeroes, the first is kept.
            Operator::Max | Operator::Min if a == b => a,
            Operator::Max => a.max(b),
            Operator::Min => a.min(b),
            Operator::Average if datatype == DataType::F64 => (a + b) / f64::from(ranks),
            Operator::Average => f64::from((a + b) as f32) / f64::from(ranks),
        }),
        _ => unreachable!(),
    };
    let pairs = left.chunks(datatype.size()).zip(right.chunks(datatype.size()));
    pairs.flat_map(|pair| encode(datatype, one(pair))).collect()
}

/// Each rank's input. Integers are any bits. Floats give exact results in any order.
pub fn inputs(call: &Call, ranks: usize, seed: u64) -> Vec<Vec<u8>> {
    let (datatype, mut rng) = (call.datatype, Rng(seed));
    let mut element = || match decode(datatype, &[0]) {
        Number::Integer(_) => Number::Integer(rng.below(usize::MAX) as i128),
        Number::Float(_) => Number::Float([-2.0, -1.0, -0.5, 0.5, 1.0, 2.0][rng.below(6)]),
    };
    let input = |rank| {
        let count = call.lens(rank, ranks).unwrap().0 / datatype.size();
        (0..count).flat_map(|_| encode(datatype, element())).collect()
    };
    (0..ranks).map(input).collect()
}

pub fn expected(call: &Call, rank: usize, inputs: &[Vec<u8>]) -> Vec<u8> {
    let whole = || inputs.iter().map(Vec::as_slice).collect::<Vec<_>>();
    let ours = || whole().iter().map(|all| &all[rank * call.block()..][..call.block()]).collect();
    let fold = |operator, parts: Vec<&[u8]>| {
        (1..parts.len()).fold(parts[0].to_vec(), |total, next| {
            let early = operator == Operator::Average && next + 1 < parts.len();
            let operator = if early { Operator::Sum } else { operator };
            let how = Reduction { datatype: call.datatype, operator, ranks: parts.len() as u32 };
            combine(how, &total, parts[next])
        })
    };
    match call.operation {
        Operation::AllReduce(operator) => fold(operator, whole()),
        Operation::Reduce { operator, root } if root == rank => fold(operator, whole()),
        Operation::ReduceScatter(operator) => fold(operator, ours()),
        Operation::AllGather => inputs.concat(),
        Operation::AllToAll => ours().concat(),
        Operation::Broadcast { root } => inputs[root].clone(),
        _ => Vec::new(),
    }
}

/// Every type and operator, with `count` random elements after every pair of special ones.
pub fn awkward_reductions(rng: &mut Rng, count: usize) -> Vec<(Reduction, Vec<u8>, Vec<u8>)> {
    let mut all = Vec::new();
    for &datatype in DataType::ALL {
        let (size, sign) = (datatype.size(), 1u64 << (8 * datatype.size() - 1));
        let bytes = |bits: u64| bits.to_le_bytes()[..size].to_vec();
        let mut special = [0, 1, sign - 1, sign, sign + 1, u64::MAX].map(bytes).to_vec();
        let floats = [f64::INFINITY, f64::NEG_INFINITY, 1.0, 65504.0];
        special.extend(floats.map(|float| encode(datatype, Number::Float(float))));
        for &operator in Operator::ALL {
            let mut side = |pick: fn(usize, usize) -> usize| -> Vec<u8> {
                let pairs = (0..special.len().pow(2)).map(|at| &special[pick(at, special.len())]);
                let random = (0..count * size).map(|_| rng.below(256) as u8);
                pairs.flatten().copied().chain(random).collect()
            };
            let (left, right) = (side(|at, of| at / of), side(|at, of| at % of));
            all.push((
                Reduction { datatype, operator, ranks: 2 + rng.below(30) as u32 },
                left,
                right,
            ));
        }
    }
    all
}
