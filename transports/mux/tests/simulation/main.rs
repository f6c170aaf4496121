//! Drives two engines over shared endpoints, through a messaging library that takes every liberty
//! that [`Port`](weft_mux::Port) allows. The side channels cross a seeded network of their own.
//!
//! `WEFT_SIMULATION_SEEDS=FIRST..END` chooses the seeds; `make simulate` runs many more.

mod library;
mod port;

use library::Library;
use std::time::Duration;
use weft_core::fabric::Tuning;
use weft_mux::{Mux, Plan, Transfer};
use weft_sim::{Network, Rng, Sim};
use weft_testing::simulation::{Clock, World, devices, run, seeds};

fn every_seed(transfer: Transfer) {
    for seed in seeds(150) {
        let (mut rng, clock) = (Rng(seed), Clock::default());
        let (network, library) = (Network::seeded(seed), Library::new(seed, clock.clone()));
        let (rails, eager_limit) = (1 + rng.below(2), [0, 256, 2048][rng.below(3)]);
        let polled_bytes = [0, 1000, 65_536][rng.below(3)];
        let fabrics = [(); 2].map(|()| {
            let (devices, dialect, patience) =
                (devices(rails), "any".into(), Duration::from_secs(1));
            let side = Sim::new(&network, devices.clone(), Tuning::new(0, 1));
            let plan = Plan {
                devices,
                dialect,
                transfer,
                eager_limit,
                patience,
                writes_gpu: false,
                polled_bytes,
            };
            Mux::new(library.clone(), plan, side)
        });
        let mut world = World::of(network, fabrics, clock, 0);
        world.medium = Some(Box::new(library.clone()));
        if let Err(problem) = run(&world, rng, 10) {
            panic!("seed {seed}: {problem}");
        }
        drop(world);
        assert!(library.lock().endpoints.is_empty(), "seed {seed}: an endpoint is left open");
    }
}

#[test]
fn every_byte_arrives_once_as_tagged_messages() {
    every_seed(Transfer::Tagged);
}

#[test]
fn every_byte_arrives_once_as_writes() {
    every_seed(Transfer::Rma);
}
