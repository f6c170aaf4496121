//! Drives two engines through a seeded network, on a clock of our own, with no thread or socket.
//!
//! `WEFT_SIMULATION_SEEDS=FIRST..END` chooses the seeds; `make simulate` runs 100,000.

mod endings;
mod long_path;
mod mixed;
mod sharing;
mod spares;
mod wire_counts;

use std::time::Duration;
use weft_core::fabric::Tuning;
use weft_sim::{Network, Rng, Sim};
use weft_testing::simulation::{Clock, World, devices, run, seeds};

fn run_seed(seed: u64, faults: usize, first_sequence: u64) {
    let (mut rng, network) = (Rng(seed), Network::seeded(seed));
    let mut tuning =
        Tuning::new([0, 256, 2048, 16_384][rng.below(4)], [1, 8192, 1 << 20][rng.below(3)]);
    // As on verbs.
    if seed.is_multiple_of(3) {
        (tuning.least_share_bytes, tuning.note_delay) = (Some(4096), Duration::ZERO);
        tuning.defers_sends = true;
    }
    // As on TCP.
    if seed % 3 == 1 {
        tuning.short_eager_limit = Some(tuning.eager_limit / 8);
    }
    let fabrics =
        [(); 2].map(|()| Sim::new(&network, devices(1 + rng.below(3)), tuning).with_keys());
    let world = World::of(network, fabrics, Clock::default(), first_sequence);
    if let Err(problem) = run(&world, rng, faults) {
        panic!("seed {seed}, counting from {first_sequence}: {problem}");
    }
}

#[test]
fn every_byte_arrives_once_whatever_the_network_does() {
    seeds(400).for_each(|seed| run_seed(seed, 24, 0));
}

#[test]
fn counters_cross_the_limits_of_narrower_integers() {
    for bits in [16, 31, 32] {
        (0..20)
            .for_each(|seed| run_seed(seed, if seed % 2 == 0 { 0 } else { 24 }, (1 << bits) - 10));
    }
}
