//! What Weft itself allocates. The libraries call `malloc`, and so are not counted.

use crate::stream::{Stream, connect, deliver};
use crate::{Settings, alone, for_each, open};
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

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
        let mut streams = connect(&*from, &*to, 0).map(|end| Stream::new(end, sizes));
        // The service thread's first visit allocates, and so does each queue's first burst.
        let start = std::time::Instant::now();
        while start.elapsed().as_secs() < 2 {
            deliver(&mut streams, 100).unwrap();
        }
        let calls = CALLS.load(Relaxed);
        deliver(&mut streams, 1000).unwrap();
        assert_eq!(CALLS.load(Relaxed) - calls, 0);

        let held = HELD.load(Relaxed);
        let connections: Vec<_> = (0..8).map(|_| connect(&*from, &*to, 0)).collect();
        let both_ends = (HELD.load(Relaxed) - held) / connections.len();
        assert!((64 << 10..=256 << 10).contains(&both_ends), "{both_ends} bytes a connection");
    });
}
for_each!(messages_allocate_nothing_and_idle_connections_little: rxm = crate::RXM, net = crate::NET, ucx = crate::UCX);
