//! Links that report a long round trip, over which messages are sent eagerly in parts.

use std::time::Duration;
use weft_core::fabric::Tuning;
use weft_core::transport::Buffer;
use weft_sim::{Network, Rng, Sim};
use weft_testing::simulation::{Clock, World, devices, run, seeds};

fn world(seed: u64, eager_limit: usize, rails: usize, round_trip: Duration) -> World<Sim> {
    let (network, mut tuning) = (Network::seeded(seed), Tuning::new(eager_limit, 8192));
    tuning.defers_sends = seed % 3 == 2;
    let host = |()| Sim::new(&network, devices(rails), tuning).with_round_trip(round_trip);
    World::of(network.clone(), [(); 2].map(host), Clock::default(), (1 << 32) - 10)
}

#[test]
fn every_byte_arrives_once_whatever_the_network_does() {
    for seed in seeds(200) {
        let mut rng = Rng(seed);
        let round_trip = Duration::from_millis([2, 20][rng.below(2)]);
        let world = world(seed, [0, 100, 1024, 16_384][rng.below(4)], 1 + rng.below(3), round_trip);
        if let Err(problem) = run(&world, rng, 24) {
            panic!("seed {seed}: {problem}");
        }
    }
}

/// How many sends of `len` bytes complete before the receiver posts a buffer. All must then arrive.
fn sent_ahead(round_trip: Duration, len: usize) -> usize {
    let world = world(0, 16 << 10, 1, round_trip);
    let (sender, receiver) = world.connect_from(0, || ()).unwrap();
    let message = |number: usize| (0..len).map(|at| (at / 251 + number) as u8).collect::<Vec<_>>();
    let buffer =
        |bytes: &mut [u8]| Buffer { address: bytes.as_mut_ptr(), len, tag: 0, region: None };
    let send = |&number: &usize| {
        let mut bytes = message(number);
        let request = (0..20).find_map(|_| {
            world.idle();
            // SAFETY: the bytes outlive the request.
            unsafe { sender.send(&buffer(&mut bytes)) }.unwrap()
        });
        request.map(|request| world.finish(&*sender, request).unwrap()).is_some()
    };
    let count = (0..1000).take_while(send).count();
    for number in 0..count {
        let mut bytes = vec![0; len];
        // SAFETY: the bytes outlive the request.
        let request = unsafe { receiver.receive(&[buffer(&mut bytes)]) }.unwrap().unwrap();
        assert_eq!(world.finish(&*receiver, request).unwrap(), len);
        assert!(bytes == message(number));
    }
    count
}

#[test]
fn the_window_and_the_longest_eager_message_grow_with_the_round_trip() {
    let sizes = [15 << 10, 256 << 10, 512 << 10, (512 << 10) + 1];
    let counts = |micros| sizes.map(|len| sent_ahead(Duration::from_micros(micros), len));
    assert_eq!(counts(1900), [3, 0, 0, 0]);
    assert_eq!(counts(2000), [54, 3, 0, 0]);
    assert_eq!(counts(20_000), [105, 6, 3, 0]);
}
