//! One link under the load of hundreds of flows, driven with no engine.

use crate::library::Library;
use crate::plan;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use weft_core::fabric::{
    Address, Event, Fabric, Link, NOTE_BYTES, Posted, Put, SLOTS, Span, Target, Tuning,
};
use weft_core::{LINE, Memory, MemoryKind, Qos};
use weft_mux::{Mux, Plan, Transfer};
use weft_sim::{Network, Rng, Sim};
use weft_testing::simulation::{Clock, Medium, devices};

type Host = Mux<Library>;
type HostLink = <Host as Fabric>::Link;
type Key = <Host as Fabric>::Key;

/// Each slot's buffer takes two puts of one line each.
const BUFFER_BYTES: usize = 2 * LINE;
const MEMORY_BYTES: usize = SLOTS * BUFFER_BYTES;

/// A buffer for each slot. It is never freed.
struct Buffers {
    start: *mut u8,
    key: Key,
}

impl Buffers {
    fn new(host: &Host, bytes: Vec<u8>) -> Self {
        let start = bytes.leak().as_mut_ptr();
        // SAFETY: the memory is never freed.
        Self { start, key: unsafe { host.register(0, Memory::host(start, MEMORY_BYTES)) }.unwrap() }
    }

    fn span(&self, slot: u8, offset: usize, len: usize) -> Span<'_, Key> {
        let address = self.start.wrapping_add(usize::from(slot) * BUFFER_BYTES + offset);
        Span { address, len, kind: MemoryKind::Host, key: &self.key }
    }

    fn contents(&self) -> Vec<u8> {
        // SAFETY: the range is this allocation, and the simulation writes only within a step.
        unsafe { std::slice::from_raw_parts(self.start, MEMORY_BYTES) }.to_vec()
    }
}

struct Hosts {
    listener: <Host as Fabric>::Listener,
    address: Address,
    source: Buffers,
    sender: Host,
    receiver: Host,
    network: Network,
    library: Library,
}

impl Hosts {
    fn new(plan: impl Fn() -> Plan) -> Self {
        let (network, library) = (Network::seeded(1), Library::new(1, Clock::default()));
        let [sender, receiver] = [plan(), plan()].map(|plan| {
            let oob = Sim::new(&network, devices(1), Tuning::new(0, 1));
            Mux::new(library.clone(), plan, weft_oob::Network::new(oob))
        });
        let (listener, address) = receiver.listen(0).unwrap();
        let pattern = (0..MEMORY_BYTES).map(|at| (at % 251 + 1) as u8).collect();
        let source = Buffers::new(&sender, pattern);
        Self { listener, address, source, sender, receiver, network, library }
    }

    fn step(&self) {
        self.library.clock.fetch_add(10, Relaxed);
        self.network.step();
        self.library.step();
    }

    fn until(&self, mut is_done: impl FnMut() -> bool) {
        assert!((0..100_000).inspect(|_| self.step()).any(|_| is_done()), "it never ended");
    }

    fn connect(&mut self) -> [HostLink; 2] {
        let mut dial = self.sender.dial(0, &self.address, Qos::default()).unwrap();
        let mut accepted: Option<HostLink> = None;
        for _ in 0..10_000 {
            self.step();
            match &mut accepted {
                Some(link) => link.poll(&mut |_| {}).unwrap(),
                None => accepted = self.receiver.poll_accept(&mut self.listener).unwrap(),
            }
            if let Some(dialled) = self.sender.poll_dial(&mut dial).unwrap() {
                return [dialled, accepted.unwrap()];
            }
        }
        panic!("the link never opened");
    }

    fn empty_buffers(&self) -> Buffers {
        Buffers::new(&self.receiver, vec![0; MEMORY_BYTES])
    }

    /// Fills all of `targets`, withdraws them, and checks that each put is reported at both ends.
    fn fill(&self, [dialled, accepted]: &mut [HostLink; 2], targets: &[(u8, Target)]) {
        let halves = |&(slot, target)| [(slot, target, 0), (slot, target, LINE)];
        let puts: Vec<_> = targets.iter().flat_map(halves).collect();
        let (mut started, mut sent, mut landed) = (0, BTreeSet::new(), BTreeSet::new());
        self.until(|| {
            while let Some(&(slot, target, offset)) = puts.get(started) {
                let (source, stamp) = (self.source.span(slot, offset, LINE), started as u32);
                // SAFETY: the source is never freed or changed, and its key outlives the link.
                let posted =
                    unsafe { dialled.put(Put { op: !stamp, source, target, offset, stamp }) };
                if posted.unwrap() == Posted::Busy {
                    break;
                }
                started += 1;
            }
            let mut record = |event: Event<'_>| match event {
                Event::Sent(op) => assert!(sent.insert(!op)),
                Event::Landed { stamp, len: LINE } => assert!(landed.insert(stamp)),
                other => panic!("{other:?}"),
            };
            dialled.poll(&mut record).unwrap();
            accepted.poll(&mut record).unwrap();
            sent.len() + landed.len() == 2 * puts.len()
        });
        assert!(sent.iter().copied().eq(0..puts.len() as u32) && sent == landed);
        targets.iter().for_each(|&(slot, _)| accepted.withdraw(slot));
    }

    /// Closes both ends as the engine does.
    fn close(&self, links: [HostLink; 2]) {
        let mut open = Vec::from(links);
        self.until(|| {
            open.retain_mut(|link| !link.poll_close());
            open.is_empty()
        });
    }
}

fn expose(link: &mut HostLink, buffers: &Buffers, slot: u8) -> (u8, Target) {
    // SAFETY: the buffer is never freed, and each test keeps its key until the link has closed.
    (slot, unsafe { link.expose(slot, buffers.span(slot, 0, BUFFER_BYTES)) }.unwrap())
}

fn expose_all(link: &mut HostLink, buffers: &Buffers, rng: &mut Rng) -> Vec<(u8, Target)> {
    let mut slots: Vec<_> = (0..=u8::MAX).collect();
    (0..SLOTS).map(|_| expose(link, buffers, slots.swap_remove(rng.below(slots.len())))).collect()
}

/// Runs `test` for each way in which a put can travel.
fn each_transfer(test: impl Fn(Hosts)) {
    for (transfer, signals_writes) in
        [(Transfer::Tagged, false), (Transfer::Rma, false), (Transfer::Rma, true)]
    {
        for polled_bytes in [0, BUFFER_BYTES] {
            test(Hosts::new(|| Plan { signals_writes, polled_bytes, ..plan(transfer, 1) }));
        }
    }
}

#[test]
fn every_slot_can_be_exposed_at_once_in_any_order_and_then_again() {
    each_transfer(|mut hosts| {
        let rounds = [(); 3].map(|()| hosts.empty_buffers());
        let (mut links, mut rng) = (hosts.connect(), Rng(7));
        for buffers in &rounds {
            let targets = expose_all(&mut links[1], buffers, &mut rng);
            hosts.fill(&mut links, &targets);
            assert!(buffers.contents() == hosts.source.contents());
        }
        hosts.close(links);
    });
}

#[test]
fn a_put_misses_the_slot_s_earlier_receives_however_late_they_are_cancelled() {
    for withdrawals in [1, 7, 8, 20] {
        let mut hosts = Hosts::new(|| plan(Transfer::Tagged, 1));
        let [withdrawn, current] = [(); 2].map(|()| hosts.empty_buffers());
        let mut links = hosts.connect();
        hosts.library.lock().defers_cancels = true;
        for _ in 0..withdrawals {
            expose(&mut links[1], &withdrawn, 0);
            (0..10).for_each(|_| links[1].poll(&mut |_| {}).unwrap());
            links[1].withdraw(0);
        }
        let target = expose(&mut links[1], &current, 0);
        hosts.fill(&mut links, &[target]);
        assert!(withdrawn.contents().iter().all(|&byte| byte == 0));
        assert_eq!(current.contents()[..BUFFER_BYTES], hosts.source.contents()[..BUFFER_BYTES]);
        hosts.library.lock().defers_cancels = false;
        hosts.close(links);
    }
}

#[test]
fn notes_for_a_link_that_is_not_polled_make_the_sender_busy_and_are_all_kept() {
    const NOTES: usize = 12_000;
    let mut hosts = Hosts::new(|| plan(Transfer::Tagged, 1));
    let [mut dialled, mut accepted] = hosts.connect();
    // Its polls advance the endpoint, which then holds the other link's notes.
    let [_other, mut neighbour] = hosts.connect();
    let mut sent = 0;
    let mut send_more = || {
        while sent < NOTES && dialled.tell(&[sent as u8; NOTE_BYTES]).unwrap() == Posted::Yes {
            sent += 1;
        }
        dialled.poll(&mut |_| {}).unwrap();
        sent
    };
    for _ in 0..NOTES {
        send_more();
        hosts.step();
        neighbour.poll(&mut |_| {}).unwrap();
    }
    assert!(send_more() < NOTES / 2);
    let mut received = 0;
    hosts.until(|| {
        send_more();
        let mut check = |event: Event<'_>| {
            assert_eq!(event, Event::Note(&[received as u8; NOTE_BYTES]));
            received += 1;
        };
        accepted.poll(&mut check).unwrap();
        received == NOTES
    });
}

#[test]
fn flushes_are_bounded_and_keep_all_bits_of_their_ops() {
    const FLUSHES: u32 = 1000;
    let mut hosts = Hosts::new(|| plan(Transfer::Rma, 1));
    let buffers = hosts.empty_buffers();
    let [_dialled, mut accepted] = hosts.connect();
    let (mut started, mut flushed) = (0, BTreeSet::new());
    hosts.until(|| {
        // SAFETY: the buffer is never freed, and its key outlives the link.
        let mut flush = |op| unsafe { accepted.flush(op, buffers.span(0, 0, 1)) }.unwrap();
        while started < FLUSHES && flush(!started) == Posted::Yes {
            started += 1;
        }
        assert!(started as usize - flushed.len() <= 64);
        let mut record = |event: Event<'_>| match event {
            Event::Flushed(op) => assert!(flushed.insert(!op)),
            other => panic!("{other:?}"),
        };
        accepted.poll(&mut record).unwrap();
        flushed.len() == FLUSHES as usize
    });
    assert!(flushed.into_iter().eq(0..FLUSHES));
}

#[test]
fn a_healthy_link_is_closed_and_dialled_again_without_reopening_the_endpoint() {
    each_transfer(|mut hosts| {
        let (buffers, mut rng) = (hosts.empty_buffers(), Rng(7));
        let endpoints =
            |hosts: &Hosts| Vec::from_iter(hosts.library.lock().endpoints.keys().copied());
        let before = endpoints(&hosts);
        for _ in 0..20 {
            let mut links = hosts.connect();
            let targets = expose_all(&mut links[1], &buffers, &mut rng);
            hosts.fill(&mut links, &targets[..8]);
            hosts.close(links);
        }
        assert_eq!(endpoints(&hosts), before);
    });
}
