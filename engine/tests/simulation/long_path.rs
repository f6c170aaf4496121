//! Links that report a long round trip, over which messages are sent eagerly in parts, and puts
//! complete before they are acknowledged.

use std::time::Duration;
use weft_core::fabric::Tuning;
use weft_core::transport::{Buffer, Receiver, Request, Sender};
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
    let sizes = [15 << 10, 256 << 10, 1 << 20, (1 << 20) + 1];
    let counts = |micros| sizes.map(|len| sent_ahead(Duration::from_micros(micros), len));
    assert_eq!(counts(1900), [6, 0, 0, 0]);
    assert_eq!(counts(2000), [57, 3, 0, 0]);
    assert_eq!(counts(20_000), [210, 12, 3, 0]);
}

/// A put whose send has completed, and whose receiver has yet to take a turn.
struct Detached {
    world: World<Sim>,
    sender: Box<dyn Sender>,
    receiver: Box<dyn Receiver>,
    request: Request,
    received: Vec<u8>,
}

impl Detached {
    const LEN: usize = 100 << 10;

    /// `None` if the send waits for the receiver.
    fn new(round_trip: Duration, copies_puts: bool) -> Option<Self> {
        let (network, tuning) = (Network::seeded(0), Tuning::new(16 << 10, 8192));
        let host = |()| {
            Sim::new(&network, devices(2), tuning)
                .with_round_trip(round_trip)
                .copying_puts(copies_puts)
        };
        let world = World::of(network.clone(), [(); 2].map(host), Clock::default(), 0);
        let (sender, receiver) = world.connect_from(0, || ()).unwrap();
        let buffer = |bytes: &mut [u8]| Buffer {
            address: bytes.as_mut_ptr(),
            len: bytes.len(),
            tag: 0,
            region: None,
        };
        // The first is too long for parts, and keeps the flow putting while the second is taken.
        let mut sent = [vec![1; 2 << 20], vec![2; Self::LEN]];
        let [mut first, mut received] = [vec![0; 2 << 20], vec![0; Self::LEN]];
        // SAFETY: each buffer outlives its request, or else the ends are dropped first.
        let (earlier, request, sends) = unsafe {
            let receive = |bytes| receiver.receive(&[buffer(bytes)]).unwrap().unwrap();
            let (earlier, request) = (receive(&mut first), receive(&mut received));
            let send = |bytes: &mut Vec<u8>| world.until(|| sender.send(&buffer(bytes))).unwrap();
            (earlier, request, sent.each_mut().map(send))
        };
        // Only the network and the sender run, so no `Done` is written.
        let is_done = |_| {
            world.step();
            sender.test(sends[1], &mut [0; _]).unwrap().is_some()
        };
        if !(0..5000).any(is_done) {
            drop((sender, receiver));
            return None;
        }
        sent[1].fill(9);
        // Whatever has not landed must now be sent again, from the copy.
        (0..8).for_each(|_| world.network.reset_one());
        world.finish(&*sender, sends[0]).unwrap();
        world.finish(&*receiver, earlier).unwrap();
        Some(Self { world, sender, receiver, request, received })
    }
}

#[test]
fn a_put_completes_ahead_of_its_acknowledgement_only_on_a_long_path() {
    assert!(Detached::new(Duration::from_micros(1900), true).is_none());
    let Detached { world, sender, receiver, request, received } =
        Detached::new(Duration::from_millis(20), true).unwrap();
    drop(sender);
    assert_eq!(world.finish(&*receiver, request).unwrap(), Detached::LEN);
    assert!(received.iter().all(|&byte| byte == 2));
}

/// As a short rail's link does beside a long one, or one whose path had only seemed long.
#[test]
fn a_put_waits_for_its_acknowledgement_on_a_link_that_lends_its_source() {
    assert!(Detached::new(Duration::from_millis(20), false).is_none());
}

#[test]
fn a_message_in_parts_counts_as_one_while_it_is_outstanding() {
    let world = world(0, 16 << 10, 1, Duration::from_millis(20));
    let (sender, _receiver) = world.connect_from(0, || ()).unwrap();
    let mut bytes = vec![0; 512 << 10];
    let message = Buffer { address: bytes.as_mut_ptr(), len: bytes.len(), tag: 0, region: None };
    // SAFETY: an eager message is read only during the call, and the bytes outlive it.
    unsafe { sender.send(&message) }.unwrap().unwrap();
    assert_eq!(world.hosts[0].status()[0].pending, 1);
}
