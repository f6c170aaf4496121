//! Drives two engines through a seeded network, on a clock of our own, with no thread or socket.
//!
//! `WEFT_SIMULATION_SEEDS=FIRST..END` chooses the seeds; `make simulate` runs 100,000.

mod endings;
mod traffic;
mod world;

use std::ops::Range;
use traffic::{Faults, run};

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("WEFT_SIMULATION_SEEDS") else { return 0..400 };
    let (first, end) = text.split_once("..").expect("seeds are given as FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn every_byte_arrives_once_whatever_the_network_does() {
    for seed in seeds() {
        if let Err(problem) = run(seed, Faults::Seeded, 0) {
            panic!("seed {seed}: {problem}");
        }
    }
}

#[test]
fn counters_cross_the_limits_of_narrower_integers() {
    for bits in [16, 31, 32] {
        for seed in 0..20 {
            let faults = if seed % 2 == 0 { Faults::None } else { Faults::Seeded };
            run(seed, faults, (1 << bits) - 10)
                .unwrap_or_else(|e| panic!("2^{bits}, seed {seed}: {e}"));
        }
    }
}
