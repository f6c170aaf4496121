//! How connections fail, and how they do not.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use weft_core::Device;
use weft_core::fabric::Tuning;
use weft_core::transport::{Buffer, Connection, Receiver, Request, Sender, Transport};
use weft_core::{Env, ErrorKind, Memory, MemoryKind, Qos};
use weft_engine::{Engine, Simulation};
use weft_sim::{Network, Sim};
use weft_testing::simulation::{Clock, devices};
use weft_testing::traffic::lend;

type World = weft_testing::simulation::World<Sim>;

fn world(network: Network, devices: &[Device]) -> World {
    world_with(network, devices, Tuning::new(EAGER, 4096))
}

fn world_with(network: Network, devices: &[Device], tuning: Tuning) -> World {
    let fabrics = [(); 2].map(|()| Sim::new(&network, devices.into(), tuning));
    World::of(network, fabrics, Clock::default(), 0)
}

const EAGER: usize = 1024;

type Connected = (World, Box<dyn Sender>, Box<dyn Receiver>);

fn connected(rails: usize) -> Connected {
    connected_on(Network::seeded(1), rails)
}

fn connected_on(network: Network, rails: usize) -> Connected {
    connect(world(network, &devices(rails)))
}

/// As on verbs, where one send is taken before its credit has come.
fn deferring_on(network: Network, rails: usize) -> Connected {
    let mut tuning = Tuning::new(EAGER, 4096);
    tuning.defers_sends = true;
    connect(world_with(network, &devices(rails), tuning))
}

fn connect(world: World) -> Connected {
    let (sender, receiver) = world.connect_from(0, || {}).unwrap();
    (0..100).for_each(|_| world.idle());
    (world, sender, receiver)
}

/// Memory that outlives every connection.
fn memory(len: usize, byte: u8) -> Buffer {
    lend(vec![byte; len].leak())
}

fn contents(buffer: &Buffer) -> Vec<u8> {
    // SAFETY: it came from `memory`, and the simulated network is not moving.
    unsafe { std::slice::from_raw_parts(buffer.address, buffer.len) }.to_vec()
}

fn post(receiver: &dyn Receiver, buffer: Buffer) -> Request {
    // SAFETY: it came from `memory`.
    unsafe { receiver.receive(&[buffer]) }.unwrap().unwrap()
}

fn send(world: &World, sender: &dyn Sender, buffer: Buffer) -> weft_core::Result<Request> {
    // SAFETY: it came from `memory`.
    world.until(|| unsafe { sender.send(&buffer) })
}

#[test]
fn an_oversize_message_fails_both_ends_with_both_sizes() {
    for len in [EAGER, EAGER + 1] {
        let (world, sender, receiver) = connected_on(Network::instant(), 1);
        let room = memory(100, 0);
        let request = post(&*receiver, room);
        let _ = send(&world, &*sender, memory(len, 1));
        let at_receiver = world.finish(&*receiver, request).unwrap_err();
        let at_sender = send(&world, &*sender, memory(EAGER + 1, 1)).unwrap_err();
        for error in [at_receiver, at_sender] {
            assert_eq!(error.kind(), ErrorKind::Usage);
            let text = error.to_string();
            assert!(
                text.contains(&format!("of {len} bytes")) && text.contains("of 100 bytes"),
                "{text}"
            );
        }
        assert_eq!(contents(&room), [0; 100]);
    }
}

#[test]
fn dead_paths_fail_both_ends_after_the_timeout() {
    let (world, sender, receiver) = connected(2);
    let receive = post(&*receiver, memory(50_000, 0));
    let sent = send(&world, &*sender, memory(50_000, 1)).unwrap();
    (0..2).for_each(|cable| world.network.set_cut(cable, true));
    let cut_at = world.seconds();
    for error in [world.finish(&*sender, sent), world.finish(&*receiver, receive)] {
        let text = error.unwrap_err().to_string();
        assert!((60.0..62.0).contains(&(world.seconds() - cut_at)), "{}", world.seconds());
        assert!(
            ["WEFT_TIMEOUT", "sim0", "sim1", "50000 bytes"].iter().all(|part| text.contains(part)),
            "{text}"
        );
    }
}

#[test]
fn a_fabric_raises_the_timeout_unless_the_user_has_set_it() {
    let mut tuning = Tuning::new(EAGER, 4096);
    tuning.min_timeout = Duration::from_secs(90);
    for (setting, seconds) in [("", 90.0), ("20s", 20.0)] {
        let (network, clock) = (Network::seeded(1), Clock::default());
        let fabric = || Sim::new(&network, devices(1), tuning);
        let mut world = World::of(network.clone(), [fabric(), fabric()], clock.clone(), 0);
        let simulation = Simulation { clock: Some(clock), first_sequence: 0 };
        let env = Env::default().with("WEFT_TIMEOUT", setting);
        world.hosts[1] = Engine::simulated(fabric(), &env, simulation).unwrap();
        let (_sender, receiver) = world.connect_from(0, || {}).unwrap();
        let receive = post(&*receiver, memory(50_000, 0));
        world.network.set_cut(0, true);
        let cut_at = world.seconds();
        world.finish(&*receiver, receive).unwrap_err();
        let waited = world.seconds() - cut_at;
        assert!((seconds..seconds + 2.0).contains(&waited), "{waited}");
    }
}

#[test]
fn an_idle_connection_outlives_any_outage() {
    let (world, sender, receiver) = connected(1);
    world.network.set_cut(0, true);
    (0..20_000).for_each(|_| world.idle());
    world.network.set_cut(0, false);
    (0..500).for_each(|_| world.idle());
    let request = post(&*receiver, memory(8, 0));
    send(&world, &*sender, memory(8, 1)).unwrap();
    assert_eq!(world.finish(&*receiver, request).unwrap(), 8);
}

#[test]
fn a_late_peer_is_never_failed() {
    let (world, sender, receiver) = connected(1);
    let request = post(&*receiver, memory(8, 0));
    (0..30_000).for_each(|_| world.idle());
    assert!(world.hosts[1].status()[0].counters.waiting_for_peer.as_secs() >= 299);
    send(&world, &*sender, memory(8, 1)).unwrap();
    assert_eq!(world.finish(&*receiver, request).unwrap(), 8);
}

#[test]
fn a_late_peer_is_not_failed_for_links_that_flap_meanwhile() {
    for rails in [1, 2] {
        let (world, sender, receiver) = connected(rails);
        let message = memory(50_000, 1);
        for _ in 0..40 {
            world.network.reset_one();
            for _ in 0..500 {
                // SAFETY: it came from `memory`.
                assert_eq!(unsafe { sender.send(&message) }.unwrap(), None);
                world.idle();
            }
        }
        let request = post(&*receiver, memory(50_000, 0));
        send(&world, &*sender, message).unwrap();
        assert_eq!(world.finish(&*receiver, request).unwrap(), 50_000);
    }
}

#[test]
fn a_send_that_waits_for_its_credit_outlives_links_that_flap() {
    for rails in [1, 2] {
        let (world, sender, receiver) = deferring_on(Network::seeded(1), rails);
        let held = send(&world, &*sender, memory(50_000, 1)).unwrap();
        for _ in 0..40 {
            world.network.reset_one();
            for _ in 0..500 {
                assert_eq!(sender.test(held, &mut [0; _]).unwrap(), None);
                world.idle();
            }
        }
        let request = post(&*receiver, memory(50_000, 0));
        assert_eq!(world.finish(&*receiver, request).unwrap(), 50_000);
    }
}

#[test]
fn a_send_that_waits_for_its_credit_holds_up_only_its_own_tag() {
    let (world, sender, receiver) = deferring_on(Network::seeded(1), 1);
    let tagged = |buffer, tag| Buffer { tag, ..buffer };
    let held = send(&world, &*sender, tagged(memory(50_000, 1), 1)).unwrap();
    // SAFETY: it came from `memory`.
    assert_eq!(unsafe { sender.send(&tagged(memory(8, 2), 1)) }.unwrap(), None);
    for len in [8, 40_000] {
        let other = post(&*receiver, tagged(memory(len, 0), 2));
        send(&world, &*sender, tagged(memory(len, 3), 2)).unwrap();
        assert_eq!(world.finish(&*receiver, other).unwrap(), len);
    }
    let waited = || world.hosts[0].status()[0].counters.waiting_for_peer;
    let before = waited();
    (0..1000).for_each(|_| world.idle());
    assert!(waited() > before + Duration::from_secs(5));

    let room = tagged(memory(50_000, 0), 1);
    let request = post(&*receiver, room);
    assert_eq!(world.finish(&*sender, held).unwrap(), 50_000);
    assert_eq!(world.finish(&*receiver, request).unwrap(), 50_000);
    assert_eq!(contents(&room), [1; 50_000]);
}

#[test]
fn a_send_that_waited_for_too_small_a_buffer_fails() {
    let (world, sender, receiver) = deferring_on(Network::instant(), 1);
    let held = send(&world, &*sender, memory(50_000, 1)).unwrap();
    let request = post(&*receiver, memory(100, 0));
    for error in [world.finish(&*sender, held), world.finish(&*receiver, request)] {
        assert!(error.unwrap_err().to_string().contains("of 50000 bytes"));
    }
}

/// A relay whose other side has died behaves so, and so may a stranger that has taken the port.
#[test]
fn a_port_that_accepts_and_then_hangs_up_is_a_dead_path() {
    let (world, sender, receiver) = connected(1);
    let receive = post(&*receiver, memory(50_000, 0));
    let sent = send(&world, &*sender, memory(50_000, 1)).unwrap();
    let since = world.seconds();
    for (end, request) in [(&*sender as &dyn Connection, sent), (&*receiver, receive)] {
        let error = world.until(|| {
            (0..20).for_each(|_| world.network.reset_one());
            end.test(request, &mut [0; _])
        });
        assert_eq!(error.unwrap_err().kind(), ErrorKind::Remote);
        assert!((60.0..70.0).contains(&(world.seconds() - since)), "{}", world.seconds());
    }
}

#[test]
fn a_closed_sender_delivers_what_it_sent_and_no_more() {
    let (world, sender, receiver) = connected(1);
    let sent = send(&world, &*sender, memory(8, 1)).unwrap();
    world.finish(&*sender, sent).unwrap();
    world.network.reset_one();
    drop(sender);
    (0..300).for_each(|_| world.idle());
    let room = memory(8, 0);
    assert_eq!(world.finish(&*receiver, post(&*receiver, room)).unwrap(), 8);
    assert_eq!(contents(&room), [1; 8]);
    // SAFETY: it came from `memory`.
    let error = unsafe { receiver.receive(&[room]) }.unwrap_err();
    assert!(error.to_string().contains("closed the connection"), "{error}");
}

#[test]
fn deregistering_busy_memory_ends_all_access() {
    let (world, sender, receiver) = connected(2);
    let mut room = memory(100_000, 0);
    // SAFETY: it came from `memory`.
    let region = unsafe { receiver.register(Memory::host(room.address, room.len)) }.unwrap();
    room.region = Some(region);
    let request = post(&*receiver, room);
    let sent = send(&world, &*sender, memory(100_000, 1)).unwrap();
    world.idle();
    // SAFETY: the region is not used again.
    unsafe { receiver.deregister(region) }.unwrap();
    let then = contents(&room);
    assert!(world.finish(&*sender, sent).is_err() && world.finish(&*receiver, request).is_err());
    assert!(then.contains(&0) && contents(&room) == then);
}

#[test]
fn a_close_that_panics_still_ends_all_access() {
    let (world, sender, receiver) = connected(1);
    // A close reads the links only if another connection shares them.
    let (_other_sender, other_receiver) = world.connect_from(0, || {}).unwrap();
    let other_request = post(&*other_receiver, memory(8, 0));
    let room = memory(100_000, 0);
    post(&*receiver, room);
    send(&world, &*sender, memory(100_000, 1)).unwrap();
    world.network.panic_in_next_poll();
    catch_unwind(AssertUnwindSafe(|| drop(receiver))).unwrap_err();
    let then = contents(&room);
    (0..1000).for_each(|_| world.network.step());
    assert!(then.contains(&0) && contents(&room) == then);
    let error = world.finish(&*other_receiver, other_request).unwrap_err();
    assert!(error.to_string().contains("a panic ended this connection"), "{error}");
}

#[test]
fn a_used_or_stale_handle_is_refused() {
    let (world, _sender, _receiver) = connected(2);
    let (listener, mut handle) = world.hosts[1].listen(0).unwrap();
    drop(listener);
    let error =
        world.until(|| world.hosts[0].connect(0, &mut handle, Qos::default())).err().unwrap();
    assert!(error.to_string().contains("listener is gone"), "{error}");
}

#[test]
fn an_accept_fails_only_for_the_listener_of_its_own_device() {
    let world = world(Network::seeded(1), &devices(2));
    world.network.fail_listeners(1);
    let accept = |device| world.hosts[1].listen(device).unwrap().0.accept();
    assert!(accept(0).unwrap().is_none());
    let error = accept(1).err().unwrap();
    assert!(error.to_string().contains("cannot accept on sim1"), "{error}");
}

#[test]
fn gpu_memory_is_never_copied_by_the_cpu_and_is_flushed() {
    let mut gpu = devices(2);
    gpu.iter_mut().for_each(|device| device.cuda = true);
    let world = world(Network::seeded(2), &gpu);
    let (sender, receiver) = world.connect_from(0, || {}).unwrap();
    let mut room = memory(8, 0);
    let on_gpu = Memory { kind: MemoryKind::Cuda, ..Memory::host(room.address, room.len) };
    // SAFETY: it came from `memory`, which the simulated device takes for a GPU's.
    room.region = Some(unsafe { receiver.register(on_gpu) }.unwrap());
    let request = post(&*receiver, room);
    send(&world, &*sender, memory(8, 1)).unwrap();
    assert_eq!(world.finish(&*receiver, request).unwrap(), 8);
    // SAFETY: as above.
    let flush = unsafe { receiver.flush(&[room]) }.unwrap().expect("GPU memory needs a flush");
    world.finish(&*receiver, flush).unwrap();
    // SAFETY: as above.
    assert!(unsafe { receiver.flush(&[memory(8, 0)]) }.unwrap().is_none());
}

#[test]
fn fused_devices_have_unique_names_and_summed_speeds() {
    let (world, ..) = connected(2);
    let host = &world.hosts[0];
    assert_eq!((host.fuse(&[1, 0]).unwrap(), host.fuse(&[1]).unwrap()), (2, 3));
    let fused: Vec<_> =
        host.devices().into_iter().skip(2).map(|d| (d.name, d.speed_mbps, d.members)).collect();
    assert_eq!(
        fused,
        [("sim1+sim0".into(), 20_000, vec![1, 0]), ("sim1@3".into(), 10_000, vec![1])]
    );
    for members in [&[][..], &[0, 0], &[2]] {
        assert!(host.fuse(members).is_err(), "{members:?}");
    }
}
