//! What Weft itself allocates. The libraries call `malloc`, and so are not counted.

use crate::{Settings, alone, for_each, open};
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use weft_testing::hosts::Host;
use weft_testing::traffic::{Place, Traffic, connect};

static CALLS: AtomicUsize = AtomicUsize::new(0);
static HELD: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.fetch_add(1, Relaxed);
        HELD.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn messages_allocate_nothing_and_idle_connections_little(settings: Settings) {
    alone(settings, || {
        let [from, to] = [(); 2].map(|()| open(&[]).0.unwrap());
        let sizes = &[0, 8, 256 << 10, 8 << 10, 40_001, 1];
        let mut traffic = Traffic::local(&*from, &*to, sizes);
        // The service thread's first visit allocates, and so does each queue's first burst.
        let start = std::time::Instant::now();
        while start.elapsed().as_secs() < 2 {
            traffic.deliver(100).unwrap();
        }
        let calls = CALLS.load(Relaxed);
        traffic.deliver(1000).unwrap();
        assert_eq!(CALLS.load(Relaxed) - calls, 0);

        let held = HELD.load(Relaxed);
        let host = Host::current();
        let open = |_| connect(Place(&host, &*from, 0), Place(&host, &*to, 0)).unwrap();
        let connections: Vec<_> = (0..8).map(open).collect();
        let both_ends = (HELD.load(Relaxed) - held) / connections.len();
        assert!((1..=256 << 10).contains(&both_ends), "{both_ends} bytes a connection");
    });
}
for_each!(messages_allocate_nothing_and_idle_connections_little: rxm = crate::RXM, net = crate::NET, ucx = crate::UCX);
