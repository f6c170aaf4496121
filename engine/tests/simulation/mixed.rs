//! A peer whose rails are of two fabrics: one with keys, as on RDMA, and one without, as on TCP.

use weft_conformance::traffic::{Plan, Sink, Source};
use weft_core::fabric::Tuning;
use weft_core::{Device, MemoryKind};
use weft_engine::Mixed;
use weft_sim::{Network, Rng, Sim};
use weft_testing::simulation::{Clock, Medium, World, devices, run, seeds};

/// The second fabric's network.
struct Second(Network);

impl Medium for Second {
    fn step(&self) {
        self.0.step();
    }

    fn fail(&self) {
        self.0.reset_one();
    }

    fn heal(&self) {}
}

fn world(seed: u64) -> World<Mixed<Sim, Sim>> {
    let (first, second) = (Network::seeded(seed), Network::seeded(!seed));
    let fabrics = [(); 2].map(|()| {
        Mixed::new(
            Sim::new(&first, devices(1), Tuning::new(192, 1 << 20)).with_keys(),
            Sim::new(&second, vec![Device::new("other0")], Tuning::new(16_384, 8192)),
        )
    });
    let mut world = World::of(first, fabrics, Clock::default(), 0);
    world.medium = Some(Box::new(Second(second)));
    world
}

#[test]
fn every_byte_arrives_once_over_two_fabrics() {
    for seed in seeds(40) {
        run(&world(seed), Rng(seed), 24).unwrap_or_else(|problem| panic!("seed {seed}: {problem}"));
    }
}

#[test]
fn both_fabrics_carry_a_connection_and_one_outlives_the_other() {
    let world = world(1);
    let (sender, receiver) = world.connect_from(0, || {}).unwrap();
    let plan = Plan::cycling(&[8, 100_000, 1000], 0);
    let mut source = Source::new(&*sender, plan.clone(), MemoryKind::Host).unwrap();
    let mut sink = Sink::new(&*receiver, plan, MemoryKind::Host).unwrap();
    let mut deliver = |limit| {
        (source.limit, sink.limit) = (limit, limit);
        let mut advance =
            || source.advance(&*sender).unwrap().min(sink.advance(&*receiver).unwrap());
        world.until(|| Ok((advance() == limit).then_some(()))).unwrap();
        let rails = world.hosts[0].status().remove(0).rails;
        rails.into_iter().map(|it| (it.device, it.up, it.counters.bytes > 0)).collect::<Vec<_>>()
    };
    assert_eq!(deliver(30), [("sim0".into(), true, true), ("other0".into(), true, true)]);
    world.network.set_cut(0, true);
    assert_eq!(deliver(60), [("sim0".into(), false, true), ("other0".into(), true, true)]);
}
