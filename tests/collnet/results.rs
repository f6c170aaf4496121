//! What a healthy group computes.

use crate::rig::{Call, Rank, check, check_sums, enabled, group, noise, run};
use weft_collectives::{DataType, Operator, bf16, f16};
use weft_testing::hosts::isolated_with;
use weft_testing::nic;

/// On both sides of each length at which the schedule or the transport changes its ways.
const LENGTHS: [usize; 10] =
    [4, 0, 512, 16 << 10, (24 << 10) + 4, 32 << 10, 65_540, 256 << 10, (256 << 10) + 4, 1_300_000];
const OPERATORS: [Operator; 4] = [Operator::Sum, Operator::Product, Operator::Max, Operator::Min];
const FLOATS: [DataType; 4] = [DataType::F16, DataType::Bf16, DataType::F32, DataType::F64];

fn check_every_length(ranks: usize) {
    let group = group(ranks);
    LENGTHS.iter().for_each(|&len| check_sums(&group, len, &[len]));
    check_sums(&group, 1, &LENGTHS);
}

#[test]
fn any_number_of_ranks_sums_calls_of_any_length() {
    enabled(&[], || [1, 2, 3, 4, 5, 6, 7, 8, 12].into_iter().for_each(check_every_length));
}

#[test]
fn so_it_does_when_every_message_needs_a_credit() {
    enabled(&[("WEFT_TCP_EAGER_LIMIT", "0")], || [3, 5].into_iter().for_each(check_every_length));
}

#[test]
fn so_it_does_with_workers() {
    enabled(&[("WEFT_TCP_WORKERS", "2")], || check_every_length(4));
}

#[test]
fn so_it_does_under_a_key() {
    let key = weft_testing::key_file(env!("CARGO_TARGET_TMPDIR"), '1');
    enabled(&[("WEFT_KEY_FILE", &key)], || check_every_length(3));
}

/// Unlike TCP, verbs fails a message whose memory is not registered with its connection.
#[test]
fn so_it_does_over_rdma() {
    let with_card = |test: &mut _| {
        let test = nic::Host::with_one_card().configure(test).env("WEFT_TRANSPORT", "verbs");
        test.env("NCCL_COLLNET_ENABLE", "1").env("NCCL_SOCKET_IFNAME", "lo");
    };
    isolated_with(with_card, || check_every_length(5));
}

/// A whole number or a NaN, in any type. Integers wrap.
fn encode(datatype: DataType, value: f64) -> Vec<u8> {
    let bits = match datatype {
        _ if value.is_nan() => u64::MAX >> (65 - 8 * datatype.size()),
        DataType::F16 => f16::from_f64(value).to_bits().into(),
        DataType::Bf16 => bf16::from_f64(value).to_bits().into(),
        DataType::F32 => (value as f32).to_bits().into(),
        DataType::F64 => value.to_bits(),
        _ => value as i64 as u64,
    };
    bits.to_le_bytes()[..datatype.size()].to_vec()
}

/// Has each rank contribute `count` of `values`, and compares the result with a plain fold. Rust's
/// maximum and minimum pass over NaNs, as NCCL's do.
fn check_against_fold(group: &[Rank], call: Call, values: &[f64]) {
    let Call { count, datatype, operator, .. } = call;
    let is_unsigned = matches!(datatype, DataType::U8 | DataType::U32 | DataType::U64);
    // Without a sign, a negative number stands for one beyond all the positive ones.
    let key = |value: f64| if is_unsigned && value < 0.0 { value + 1e6 } else { value };
    let combine = |a: f64, b: f64| match operator {
        Operator::Sum => a + b,
        Operator::Product => a * b,
        Operator::Max => {
            if key(a).max(key(b)) == key(a) {
                a
            } else {
                b
            }
        }
        _ => {
            if key(a).min(key(b)) == key(a) {
                a
            } else {
                b
            }
        }
    };
    let pick = |byte: u8| values[usize::from(byte) % values.len()];
    let inputs: Vec<Vec<_>> =
        (0..group.len()).map(|rank| noise(rank, count).into_iter().map(pick).collect()).collect();
    let bytes = |all: &[f64]| all.iter().flat_map(|&it| encode(datatype, it)).collect::<Vec<_>>();
    group.iter().zip(&inputs).for_each(|(rank, input)| rank.fill(&call, &bytes(input)));
    run(group, &[call]);
    let fold = |at: usize| inputs.iter().map(|input| input[at]).reduce(combine).unwrap();
    let expected = bytes(&(0..count).map(fold).collect::<Vec<_>>());
    assert!(group.iter().all(|rank| rank.output(&call) == expected), "{call:?}");
}

#[test]
fn every_type_and_operator_matches_a_plain_fold() {
    enabled(&[], || {
        for group in [5, 6].map(group) {
            for (&datatype, operator) in
                DataType::ALL.iter().flat_map(|it| OPERATORS.map(|op| (it, op)))
            {
                // In any order, six of these give a sum and a product that every type holds exactly.
                let mut values = vec![-2.0, -1.0, 1.0, 2.0];
                values.extend(FLOATS.contains(&datatype).then_some(f64::NAN));
                check_against_fold(
                    &group,
                    Call { at: 8, count: 7001, datatype, operator },
                    &values,
                );
            }
        }
    });
}

/// NCCL's padding is stale bytes, and it cuts the same data differently for different sizes.
#[test]
fn any_bits_give_the_same_result_on_every_rank_however_they_are_cut() {
    const LEN: usize = 320 << 10;
    enabled(&[], || {
        for group in [6, 7].map(group) {
            for (datatype, operator) in
                FLOATS.into_iter().flat_map(|it| OPERATORS.map(|op| (it, op)))
            {
                let call = |at, len| Call { at, count: len / datatype.size(), datatype, operator };
                let whole = call(0, LEN);
                for (seed, rank) in group.iter().enumerate() {
                    rank.fill(&whole, &noise(seed, LEN));
                    rank.fill(&call(LEN, LEN), &noise(seed, LEN));
                }
                let parts = (LEN..2 * LEN).step_by(8 << 10).map(|at| call(at, 8 << 10));
                run(&group, &parts.chain([whole]).collect::<Vec<_>>());
                let first = group[0].output(&whole);
                for rank in &group {
                    assert!(rank.output(&whole) == first, "{whole:?}");
                    assert!(rank.output(&call(LEN, LEN)) == first, "{whole:?} in parts");
                }
            }
        }
    });
}

#[test]
fn it_supports_all_but_averages_and_eight_bit_floats() {
    enabled(&[], || {
        let group = group(1);
        for (datatype, operator) in (-1..13).flat_map(|it| (-1..6).map(move |op| (it, op))) {
            let mut supported = -1;
            let ask = group[0].plugin.table.reduce_support.unwrap();
            // SAFETY: the place is valid.
            check(unsafe { ask(datatype, operator, &mut supported) }).unwrap();
            let expected = (0..10).contains(&datatype) && (0..4).contains(&operator);
            assert_eq!(supported, expected.into(), "type {datatype}, operator {operator}");
        }
    });
}
