//! What a pipeline allocates. The shipped library's `tests/collnet` checks all else that it does.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Barrier;
use std::time::Duration;
use weft_collectives::pipeline::{AllReduce, Lent, Member, Pipeline};
use weft_collectives::{DataType, Operator};
use weft_core::{Env, Qos, Report};
use weft_testing::hosts::isolated;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

const RANKS: usize = 5;
const CALLS: usize = 12;
/// The longest call, in bytes.
const ROOM: usize = 4096;

/// Runs rounds of calls, and returns what this thread allocated in those after the first few.
fn count_allocations(mut pipeline: Pipeline, all_done: &Barrier) -> usize {
    let mut memory = vec![1u8; 2 * CALLS * ROOM];
    let start = memory.as_mut_ptr();
    // SAFETY: the pipeline is dropped first.
    let registration = unsafe { pipeline.register(start, memory.len()) }.unwrap();
    let lent = |slot: usize| Lent { address: start.addr() + slot * ROOM, registration };
    let mut round = || {
        let tickets: [_; CALLS] = std::array::from_fn(|index| {
            let (input, output, count) = (lent(index), lent(CALLS + index), ROOM >> index);
            let (datatype, operator) = (DataType::U8, Operator::Sum);
            // SAFETY: each call has memory of its own, which is not used until it is done.
            unsafe { pipeline.start(AllReduce { input, output, count, datatype, operator }) }
        });
        for ticket in tickets.map(|ticket| ticket.unwrap().unwrap()) {
            while pipeline.test(ticket).unwrap().is_none() {
                std::thread::yield_now();
            }
        }
    };
    // The engine's queues grow in their first bursts.
    (0..200).for_each(|_| round());
    let before = ALLOCATIONS.get();
    (0..100).for_each(|_| round());
    let allocations = ALLOCATIONS.get() - before;
    all_done.wait();
    drop(pipeline);
    assert_eq!(memory[CALLS * ROOM..][..ROOM], [RANKS as u8; ROOM]);
    allocations
}

#[test]
fn calls_allocate_nothing() {
    isolated(|| {
        let env = Env::default().with("NCCL_SOCKET_IFNAME", "=lo").with("WEFT_TRANSPORT", "tcp");
        let transports =
            [(); RANKS].map(|()| weft_bundle::open(&env, &mut Report::default()).unwrap());
        let (listeners, handles): (Vec<_>, Vec<_>) =
            transports.iter().map(|transport| transport.listen(0).unwrap()).unzip();
        let (handles, all_done) = (&handles[..], &Barrier::new(RANKS));
        std::thread::scope(|scope| {
            for (rank, listener) in listeners.into_iter().enumerate() {
                let (transport, timeout) = (&*transports[rank], Duration::from_secs(60));
                let member =
                    Member { transport, device: 0, qos: Qos::default(), rank, handles, timeout };
                let pipeline = move || Pipeline::connect(&member, listener).unwrap();
                scope.spawn(move || assert_eq!(count_allocations(pipeline(), all_done), 0));
            }
        });
    });
}
