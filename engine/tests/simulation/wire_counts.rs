//! What links compress and find corrupt is counted for their rail, and outlives them.

use weft_core::fabric::{Tuning, WireCounts};
use weft_core::transport::{Receiver, Sender};
use weft_sim::{Network, Sim};
use weft_testing::simulation::{Clock, World, devices};
use weft_testing::traffic::lend;

const LEN: usize = 1 << 20;

fn transfer(world: &World<Sim>, sender: &dyn Sender, receiver: &dyn Receiver) {
    let [from, to] = [1, 0].map(|byte| lend(vec![byte; LEN].leak()));
    // SAFETY: the memory is leaked, and so outlives the connection.
    let receive = unsafe { receiver.receive(&[to]) }.unwrap().unwrap();
    // SAFETY: likewise.
    let send = world.until(|| unsafe { sender.send(&from) }).unwrap();
    world.finish(receiver, receive).unwrap();
    world.finish(sender, send).unwrap();
}

fn as_array(counts: WireCounts) -> [usize; 3] {
    [counts.bytes_before_compression, counts.bytes_after_compression, counts.corrupt_frames]
        .map(|count| count as usize)
}

#[test]
fn counts_add_up_over_the_links_of_a_rail() {
    let network = Network::instant();
    let fabrics = [(); 2].map(|()| Sim::new(&network, devices(1), Tuning::new(1024, 4096)));
    let world = World::of(network, fabrics, Clock::default(), 0);
    let (sender, receiver) = world.connect_from(0, || {}).unwrap();
    let counts = |host: usize| as_array(world.hosts[host].status()[0].rails[0].counters.wire);

    transfer(&world, &*sender, &*receiver);
    assert_eq!([counts(0), counts(1)], [[LEN, LEN / 2, 0], [0, 0, 0]]);
    for (end, corrupt_frames) in [(1, [0, 1]), (0, [1, 1]), (1, [1, 2])] {
        let [before, ..] = counts(0);
        world.network.corrupt_frames_to(end);
        let recovered = world.seconds() + 3.0;
        while world.seconds() < recovered {
            world.idle();
        }
        transfer(&world, &*sender, &*receiver);
        assert_eq!(counts(0), [before + LEN, (before + LEN) / 2, corrupt_frames[0]]);
        assert_eq!(counts(1), [0, 0, corrupt_frames[1]]);
    }
}
