//! When spares get a link, and what they carry.

use weft_core::fabric::Tuning;
use weft_core::transport::{Receiver, Sender, Transport};
use weft_core::{Device, Env, Qos};
use weft_engine::{Engine, Simulation};
use weft_sim::{Network, Sim};
use weft_testing::simulation::{Clock, devices};
use weft_testing::traffic::lend;

type World = weft_testing::simulation::World<Sim>;

const CABLES: usize = 4;

/// A virtual device, for which those on PCI are spares.
fn one_rail_and_spares() -> Vec<Device> {
    let mut devices = devices(CABLES);
    for (bus, device) in devices.iter_mut().enumerate().skip(1) {
        device.pci_path = Some(format!("/described/pci0000:0{bus}/0000:0{bus}:00.0").into());
    }
    devices
}

fn fabrics(network: &Network, devices: &[Device]) -> [Sim; 2] {
    [(); 2].map(|()| Sim::new(network, devices.into(), Tuning::new(1024, 4096)))
}

fn world() -> World {
    let network = Network::instant();
    World::of(network.clone(), fabrics(&network, &one_rail_and_spares()), Clock::default(), 0)
}

fn pass(world: &World, seconds: f64) {
    let end = world.seconds() + seconds;
    while world.seconds() < end {
        world.idle();
    }
}

fn set_all_cut(world: &World, is_cut: bool) {
    (0..CABLES).for_each(|cable| world.network.set_cut(cable, is_cut));
}

/// The devices that have ever had a link at the receiving end, once all dials have had their time.
fn linked(world: &World) -> Vec<String> {
    pass(world, 5.0);
    world.hosts[1].status().remove(0).rails.into_iter().map(|rail| rail.device).collect()
}

fn transfer(world: &World, sender: &dyn Sender, receiver: &dyn Receiver) {
    const LEN: usize = 1 << 20;
    let [from, to] = [1, 0].map(|byte| lend(vec![byte; LEN].leak()));
    // SAFETY: the memory is leaked, and so outlives the connection.
    let receive = unsafe { receiver.receive(&[to]) }.unwrap().unwrap();
    // SAFETY: likewise.
    let send = world.until(|| unsafe { sender.send(&from) }).unwrap();
    assert_eq!(world.finish(receiver, receive).unwrap(), LEN);
    world.finish(sender, send).unwrap();
}

#[test]
fn a_slow_first_dial_links_no_spare() {
    let world = world();
    let _ends = world.connect_from(0, || set_all_cut(&world, world.seconds() < 0.8)).unwrap();
    assert_eq!(linked(&world), ["sim0"]);
}

#[test]
fn a_peer_that_answers_late_is_not_called_on_the_spares() {
    let world = world();
    let (mut listener, mut handle) = world.hosts[1].listen(0).unwrap();
    let mut connect = || world.hosts[0].connect(0, &mut handle, Qos::default());
    while world.seconds() < 20.0 {
        assert!(connect().unwrap().is_none());
        world.wait(10_000);
    }
    let _ends = (world.until(connect).unwrap(), world.until(|| listener.accept()).unwrap());
    assert_eq!(linked(&world), ["sim0"]);
}

#[test]
fn a_rail_that_is_dead_from_the_start_costs_one_spare_that_works() {
    let world = world();
    (0..2).for_each(|cable| world.network.set_cut(cable, true));
    let (sender, receiver) = world.connect_from(0, || {}).unwrap();
    assert!(world.seconds() < 2.5, "{}", world.seconds());
    transfer(&world, &*sender, &*receiver);
    assert_eq!(linked(&world), ["sim2"]);
}

#[test]
fn spares_that_are_still_dialling_are_dropped_when_the_rail_returns() {
    let world = world();
    let _ends = world.connect_from(0, || {}).unwrap();
    set_all_cut(&world, true);
    pass(&world, 1.5);
    world.network.set_cut(0, false);
    pass(&world, 0.5);
    set_all_cut(&world, false);
    assert_eq!(linked(&world), ["sim0"]);
}

#[test]
fn a_spare_that_heals_rejoins_the_others_that_carry() {
    let world = world();
    let (sender, receiver) = world.connect_from(0, || {}).unwrap();
    world.network.set_cut(0, true);
    assert_eq!(linked(&world).len(), CABLES);
    transfer(&world, &*sender, &*receiver);
    world.network.set_cut(2, true);
    transfer(&world, &*sender, &*receiver);
    world.network.set_cut(2, false);
    pass(&world, 5.0);
    let rails = world.hosts[0].status().remove(0).rails;
    assert!(rails[1..].iter().all(|rail| rail.up), "{rails:?}");
}

/// The losses and failovers of the first rail, at each host.
fn counts(world: &World) -> [(u64, u64); 2] {
    world.hosts.each_ref().map(|host| {
        let counters = host.status().remove(0).rails[0].counters;
        (counters.losses, counters.failovers)
    })
}

#[test]
fn a_move_to_a_spare_is_a_failover_and_a_mere_outage_is_not() {
    let world = world();
    let (sender, receiver) = world.connect_from(0, || {}).unwrap();
    set_all_cut(&world, true);
    pass(&world, 1.5);
    world.network.set_cut(0, false);
    transfer(&world, &*sender, &*receiver);
    set_all_cut(&world, false);
    pass(&world, 5.0);
    assert_eq!(counts(&world), [(1, 0); 2]);
    world.network.set_cut(0, true);
    transfer(&world, &*sender, &*receiver);
    pass(&world, 5.0);
    assert_eq!(counts(&world), [(2, 1); 2]);
}

#[test]
fn only_host_memory_is_striped_over_spares() {
    for (reaches_gpu, carriers) in [(false, CABLES - 1), (true, 1)] {
        let (network, clock) = (Network::instant(), Clock::default());
        let mut devices = one_rail_and_spares();
        devices.iter_mut().for_each(|device| device.cuda = reaches_gpu);
        let mut world = World::of(network.clone(), fabrics(&network, &devices), clock.clone(), 0);
        world.hosts = fabrics(&network, &devices).map(|fabric| {
            let simulation = Simulation { clock: Some(clock.clone()), first_sequence: 0 };
            let env = Env::default().with("NCCL_PROTO", "Simple");
            Engine::simulated(fabric, &env, simulation).unwrap()
        });
        let (sender, receiver) = world.connect_from(0, || {}).unwrap();
        world.network.set_cut(0, true);
        assert_eq!(linked(&world).len(), CABLES);
        transfer(&world, &*sender, &*receiver);
        let rails = world.hosts[0].status().remove(0).rails;
        assert_eq!(rails.iter().filter(|rail| rail.counters.bytes > 0).count(), carriers);
    }
}

/// The devices of the rails between two hosts whose cables are in these planes.
fn rails_between(planes: [[Option<u16>; CABLES]; 2]) -> Vec<String> {
    let network = Network::instant();
    let fabrics = planes.map(|planes| {
        let mut devices = devices(CABLES);
        devices.iter_mut().zip(planes).for_each(|(device, plane)| device.plane_id = plane);
        Sim::new(&network, devices, Tuning::new(1024, 4096))
    });
    let world = World::of(network, fabrics, Clock::default(), 0);
    let (sender, receiver) = world.connect_from(0, || {}).unwrap();
    transfer(&world, &*sender, &*receiver);
    linked(&world)
}

#[test]
fn a_rail_joins_two_planes_only_if_nothing_else_can() {
    let own = [0, 1, 2, 3].map(Some);
    assert_eq!(rails_between([own, [Some(0), Some(300), None, Some(2)]]), ["sim0", "sim2"]);
    assert_eq!(rails_between([own, [Some(1), Some(1), Some(0), Some(0)]]), ["sim1"]);
    assert_eq!(rails_between([own, [Some(9); CABLES]]), ["sim0"]);
}
