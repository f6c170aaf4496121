//! What connections to one process share, and what they must not.

use weft_core::fabric::Tuning;
use weft_core::transport::{Buffer, Connection, Receiver, Sender, Transport};
use weft_core::{ErrorKind, Qos};
use weft_sim::{Network, Sim};
use weft_testing::simulation::{Clock, Stuck, devices};
use weft_testing::traffic::lend;

type World = weft_testing::simulation::World<Sim>;
type Ends = (Box<dyn Sender>, Box<dyn Receiver>);

const RAILS: usize = 2;
const LARGE: usize = 50_000;

fn world() -> World {
    let network = Network::seeded(7);
    let fabrics = [(); 2].map(|()| Sim::new(&network, devices(RAILS), Tuning::new(1024, 4096)));
    World::of(network, fabrics, Clock::default(), 0)
}

fn connect(world: &World) -> Ends {
    world.connect_from(0, || {}).unwrap()
}

fn connect_with(world: &World, device: usize, qos: Qos) -> Ends {
    let (mut listener, mut handle) = world.hosts[1].listen(device).unwrap();
    let sender = world.until(|| world.hosts[0].connect(device, &mut handle, qos)).unwrap();
    (sender, world.until(|| listener.accept()).unwrap())
}

fn pass(world: &World, seconds: usize) {
    (0..100 * seconds).for_each(|_| world.idle());
}

/// Memory that outlives every connection.
fn memory(len: usize, byte: u8) -> Buffer {
    lend(vec![byte; len].leak())
}

fn transfer(world: &World, (sender, receiver): &Ends, len: usize) {
    let (message, room) = (memory(len, 1), memory(len, 0));
    // SAFETY: both came from `memory`, and the network is not moving when the result is read.
    unsafe {
        let receive = receiver.receive(&[room]).unwrap().unwrap();
        let send = world.until(|| sender.send(&message)).unwrap();
        assert_eq!(world.finish(&**receiver, receive).unwrap(), len);
        world.finish(&**sender, send).unwrap();
        assert_eq!(std::slice::from_raw_parts(room.address, len), vec![1; len]);
    }
}

#[test]
fn connections_share_links_whichever_near_device_they_chose() {
    let world = world();
    let ends: Vec<_> = (0..40).map(|at| connect_with(&world, at % RAILS, Qos::default())).collect();
    ends.iter().for_each(|ends| transfer(&world, ends, LARGE));
    assert_eq!(world.network.links(), RAILS);
    drop(ends);
    pass(&world, 2);
    assert_eq!(world.network.links(), 0);
}

#[test]
fn each_traffic_class_has_links_of_its_own() {
    let world = world();
    let classes = [None, Some(3), Some(4), Some(3), None];
    let _ends = classes.map(|class| connect_with(&world, 0, Qos::new(class)));
    pass(&world, 1);
    assert_eq!(world.network.links(), 3 * RAILS);
}

#[test]
fn connections_that_hold_all_the_slots_they_can_and_are_never_read_stop_no_other() {
    let world = world();
    let stuck = |_| Stuck::new(&world, connect(&world)).unwrap();
    let _stuck: Vec<_> = (0..2 * Stuck::ENOUGH_TO_STARVE).map(stuck).collect();
    pass(&world, 5);
    let exposed = world.network.most_exposed();
    assert!((200..256).contains(&exposed), "{exposed}");
    let ends = connect(&world);
    [8, LARGE, 0, LARGE].into_iter().for_each(|len| transfer(&world, &ends, len));
}

#[test]
fn an_abort_at_either_end_costs_the_others_nothing_and_is_no_lost_link() {
    for (aborts_receiver, loses_fences) in
        [(false, false), (true, false), (false, true), (true, true)]
    {
        let world = world();
        let (other, (sender, receiver)) = (connect(&world), connect(&world));
        pass(&world, 1);
        // SAFETY: they came from `memory`.
        let (receive, send) = unsafe {
            let receive = receiver.receive(&[memory(1 << 20, 0)]).unwrap().unwrap();
            let message = memory(1 << 20, 1);
            (receive, world.until(|| sender.send(&message)).unwrap())
        };
        let (survivor, request): (Box<dyn Connection>, _) = if aborts_receiver {
            drop(receiver);
            (sender, send)
        } else {
            drop(sender);
            (receiver, receive)
        };
        if loses_fences {
            world.network.lose_last_notes();
        }
        let error = world.finish(&*survivor, request).unwrap_err();
        assert!(error.to_string().contains("closed the connection"), "{error}");
        transfer(&world, &other, LARGE);
        pass(&world, 1);
        for rails in world.hosts.iter().map(|host| host.status().remove(0).rails) {
            assert!(rails.iter().all(|rail| rail.up && rail.counters.losses == 0), "{rails:?}");
        }
    }
}

#[test]
fn an_abort_does_not_hide_a_path_that_has_just_died() {
    for aborts_receiver in [false, true] {
        let world = world();
        let (other, (sender, receiver)) = (connect(&world), connect(&world));
        pass(&world, 1);
        // SAFETY: they came from `memory`.
        unsafe {
            receiver.receive(&[memory(1 << 20, 0)]).unwrap().unwrap();
            let message = memory(1 << 20, 1);
            world.until(|| sender.send(&message)).unwrap();
        }
        world.network.set_cut(1, true);
        let mut ends: Vec<Box<dyn Connection>> = vec![sender, receiver];
        drop(ends.remove(aborts_receiver.into()));
        transfer(&world, &other, LARGE);
        pass(&world, 10);
        for rails in world.hosts.iter().map(|host| host.status().remove(0).rails) {
            let seen: Vec<_> =
                rails.iter().map(|rail| (rail.up, rail.counters.failovers)).collect();
            assert_eq!(seen, [(true, 0), (false, 1)], "{rails:?}");
        }
    }
}

#[test]
fn an_oversize_message_fails_only_its_own_connection() {
    for len in [500, LARGE] {
        let world = world();
        let (other, (sender, receiver)) = (connect(&world), connect(&world));
        let message = memory(len, 1);
        // SAFETY: they came from `memory`.
        let receive = unsafe { receiver.receive(&[memory(100, 0)]) }.unwrap().unwrap();
        // SAFETY: likewise.
        let offer = || world.until(|| unsafe { sender.send(&message) });
        let at_sender = std::iter::repeat_with(offer).find_map(Result::err).unwrap();
        for error in [at_sender, world.finish(&*receiver, receive).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Usage, "{error}");
            assert!(error.to_string().contains(&format!("of {len} bytes")), "{error}");
        }
        transfer(&world, &other, LARGE);
    }
}

#[test]
fn an_outage_fails_the_connections_that_wait_and_spares_the_idle() {
    let world = world();
    let (idle, (_sender, receiver)) = (connect(&world), connect(&world));
    // SAFETY: it came from `memory`.
    let receive = unsafe { receiver.receive(&[memory(8, 0)]) }.unwrap().unwrap();
    (0..RAILS).for_each(|cable| world.network.set_cut(cable, true));
    let error = world.finish(&*receiver, receive).unwrap_err();
    assert!(error.to_string().contains("WEFT_TIMEOUT"), "{error}");
    (0..RAILS).for_each(|cable| world.network.set_cut(cable, false));
    pass(&world, 5);
    transfer(&world, &idle, LARGE);
}

#[test]
fn a_listener_that_cannot_accept_does_not_fail_a_connection_that_needs_no_new_link() {
    let world = world();
    let _first = connect(&world);
    world.network.fail_listeners(0);
    let (mut listener, mut handle) = world.hosts[1].listen(0).unwrap();
    assert!(listener.accept().unwrap().is_none());
    let sender = world.until(|| world.hosts[0].connect(0, &mut handle, Qos::default())).unwrap();
    transfer(&world, &(sender, world.until(|| listener.accept()).unwrap()), LARGE);

    let mut uncalled = world.hosts[1].listen(0).unwrap().0;
    let error = world.until(|| uncalled.accept()).err().unwrap();
    assert!(error.to_string().contains("cannot accept on sim0"), "{error}");
}

#[test]
fn a_stale_handle_fails_only_its_own_connect() {
    let world = world();
    let (stale, mut stale_handle) = world.hosts[1].listen(0).unwrap();
    let (mut listener, mut handle) = world.hosts[1].listen(0).unwrap();
    drop(stale);
    let connect = |handle: &mut _| world.hosts[0].connect(0, handle, Qos::default());
    assert!(connect(&mut stale_handle).unwrap().is_none());
    let sender = world.until(|| connect(&mut handle)).unwrap();
    let error = world.until(|| connect(&mut stale_handle)).err().unwrap();
    assert!(error.to_string().contains("listener is gone"), "{error}");
    transfer(&world, &(sender, world.until(|| listener.accept()).unwrap()), LARGE);
}

#[test]
fn a_connect_that_meets_the_end_of_its_peer_makes_another() {
    let world = world();
    let mut ends = connect(&world);
    for _ in 0..20 {
        let (mut listener, mut handle) = world.hosts[1].listen(0).unwrap();
        drop(ends);
        let sender = world.until(|| world.hosts[0].connect(0, &mut handle, Qos::default()));
        ends = (sender.unwrap(), world.until(|| listener.accept()).unwrap());
        transfer(&world, &ends, 8);
    }
}

#[test]
fn an_idle_connection_gives_up_its_tables_and_goes_on() {
    let world = world();
    let ends = connect(&world);
    let have_tables = || world.hosts.each_ref().map(|host| host.status()[0].has_tables);
    for len in [LARGE, 8, LARGE] {
        assert_eq!(have_tables(), [false; 2]);
        transfer(&world, &ends, len);
        pass(&world, 5);
        assert_eq!(have_tables(), [true; 2]);
        pass(&world, 7);
    }
    assert!(world.hosts.iter().all(|host| host.status()[0].counters.messages == 3));
}

#[test]
fn closed_connections_leave_nothing_in_a_peer_that_lives_on() {
    let world = world();
    let _lasting = connect(&world);
    (0..300).for_each(|_| transfer(&world, &connect(&world), 8));
    pass(&world, 1);
    assert_eq!(world.hosts.each_ref().map(|host| host.status().len()), [1, 1]);
}
