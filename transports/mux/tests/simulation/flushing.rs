//! Flushes of GPU memory, whose reads take their time.

use crate::library::Library;
use crate::{plan, world_of};
use weft_conformance::traffic::{Plan, Sink, Source};
use weft_core::MemoryKind;
use weft_core::transport::{Receiver, Sender};
use weft_mux::{Mux, Transfer};
use weft_sim::Rng;
use weft_testing::simulation::{Medium, World, seeds};

const MESSAGES: usize = 6;

struct Stream {
    source: Source,
    sink: Sink,
    sender: Box<dyn Sender>,
    receiver: Box<dyn Receiver>,
    world: World<Mux<Library>>,
    library: Library,
}

impl Stream {
    fn new(seed: u64, transfer: Transfer, rails: usize) -> Self {
        let (world, library) = world_of(seed, || {
            let mut plan = plan(transfer, rails);
            plan.devices.iter_mut().for_each(|device| device.cuda = true);
            plan.signals_writes = transfer == Transfer::Rma;
            plan
        });
        let (sender, receiver) = world.connect_from(0, || {}).unwrap();
        let messages = Plan::cycling(&[8, 40_000], 0);
        let source = Source::new(&*sender, messages.clone(), MemoryKind::Cuda).unwrap();
        let sink = Sink::new(&*receiver, messages, MemoryKind::Cuda).unwrap();
        Self { source, sink, sender, receiver, world, library }
    }

    /// Arenas leak unless they are freed, and a process may have only so many mappings.
    fn close(self) {
        drop((self.sender, self.receiver, self.world));
        let pages = [self.source.arena.pages, self.sink.arena.pages];
        drop(pages.map(std::mem::ManuallyDrop::into_inner));
    }

    fn receive_one(&mut self) {
        let limit = self.sink.done + 1;
        (self.source.limit, self.sink.limit) = (limit, limit);
        let step = || {
            self.source.advance(&*self.sender).unwrap();
            Ok((self.sink.advance(&*self.receiver).unwrap() == limit).then_some(()))
        };
        self.world.until(step).unwrap();
        assert!(!self.library.lock().unflushed.is_empty());
    }

    /// Returns whether every NIC that wrote has read since.
    fn flush(&self, meanwhile: impl FnOnce()) -> bool {
        // SAFETY: the buffer is registered, and outlives the connection.
        let flush = unsafe { self.receiver.flush(&[self.sink.arena.buffer(0, 8, 0)]) };
        meanwhile();
        self.world.finish(&*self.receiver, flush.unwrap().unwrap()).unwrap();
        self.library.lock().unflushed.is_empty()
    }
}

#[test]
fn a_flush_ends_only_after_a_read_whatever_befalls_its_link() {
    for seed in seeds(40) {
        let mut rng = Rng(seed);
        let transfer = [Transfer::Tagged, Transfer::Rma][rng.below(2)];
        let mut stream = Stream::new(seed, transfer, 1 + rng.below(2));
        for _ in 0..MESSAGES {
            stream.receive_one();
            let fault = || match rng.below(4) {
                0 => stream.library.fail(),
                1 => stream.world.network.reset_one(),
                _ => {}
            };
            assert!(stream.flush(fault), "seed {seed}");
        }
        stream.close();
    }
}

#[test]
fn a_read_that_never_ends_is_made_again_on_a_new_endpoint() {
    let mut stream = Stream::new(1, Transfer::Rma, 1);
    stream.receive_one();
    stream.library.lock().loses_next_read = true;
    assert!(stream.flush(|| {}));
    assert!(!stream.library.lock().loses_next_read);
    stream.receive_one();
}
