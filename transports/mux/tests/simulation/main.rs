//! Drives two engines over shared endpoints, through a messaging library that takes every liberty
//! that [`Endpoint`](weft_mux::Endpoint) allows. The out-of-band channels cross a seeded network of
//! their own.
//!
//! `WEFT_SIMULATION_SEEDS=FIRST..END` chooses the seeds; `make simulate` runs many more.

mod crowded;
mod endpoint;
mod flushing;
mod library;

use library::Library;
use std::time::Duration;
use weft_core::fabric::Tuning;
use weft_mux::{Mux, Plan, Transfer};
use weft_sim::{Network, Rng, Sim};
use weft_testing::simulation::{Clock, World, devices, run, seeds};

fn plan(transfer: Transfer, rails: usize) -> Plan {
    Plan {
        devices: devices(rails),
        compat_id: "any".into(),
        transfer,
        eager_limit: 0,
        patience: Duration::from_secs(1),
        signals_writes: false,
        polled_bytes: 0,
    }
}

fn world_of(seed: u64, plan: impl Fn() -> Plan) -> (World<Mux<Library>>, Library) {
    let clock = Clock::default();
    let (network, library) = (Network::seeded(seed), Library::new(seed, clock.clone()));
    let fabrics = [plan(), plan()].map(|plan| {
        let oob = Sim::new(&network, devices(plan.devices.len()), Tuning::new(0, 1));
        Mux::new(library.clone(), plan, weft_oob::Network::new(oob))
    });
    let mut world = World::of(network, fabrics, clock, 0);
    world.medium = Some(Box::new(library.clone()));
    (world, library)
}

fn every_seed(transfer: Transfer, signals_writes: bool) {
    for seed in seeds(150) {
        let mut rng = Rng(seed);
        let (rails, eager_limit) = (1 + rng.below(2), [0, 256, 2048][rng.below(3)]);
        let polled_bytes = [0, 1000, 65_536][rng.below(3)];
        let (world, library) = world_of(seed, || Plan {
            eager_limit,
            signals_writes,
            polled_bytes,
            ..plan(transfer, rails)
        });
        if let Err(problem) = run(&world, rng, 10) {
            panic!("seed {seed}: {problem}");
        }
        drop(world);
        let state = library.lock();
        assert!(state.endpoints.is_empty(), "seed {seed}: an endpoint is left open");
        // Only a write to a staging buffer needs a notice.
        if signals_writes && polled_bytes == 0 {
            assert_eq!(state.unsignalled_writes, 0, "seed {seed}");
        }
    }
}

#[test]
fn every_byte_arrives_once_as_tagged_messages() {
    every_seed(Transfer::Tagged, false);
}

#[test]
fn every_byte_arrives_once_as_writes() {
    every_seed(Transfer::Rma, false);
}

#[test]
fn every_byte_arrives_once_as_signalled_writes() {
    every_seed(Transfer::Rma, true);
}
