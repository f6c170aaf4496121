//! Copies that are given up, and memory that cannot be reached.

use crate::stand_in::*;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;
use weft_core::MemoryKind::{Cuda, Host};
use weft_core::transport::{Buffer, Connection};
use weft_core::{Memory, MemoryKind};
use weft_cuda::{Driver, Scratch};
use weft_testing::assert_says;
use weft_testing::traffic::{lend, until};

const ONE_END_ON_GPU: [[MemoryKind; 2]; 2] = [[Cuda, Host], [Host, Cuda]];

/// Deregisters the end that has GPU memory.
fn abort(pair: &Pair, kinds: [MemoryKind; 2]) {
    let (arena, end): (_, &dyn Connection) = match kinds {
        [Cuda, _] => (&pair.source.arena, &*pair.sender),
        _ => (&pair.sink.arena, &*pair.receiver),
    };
    // SAFETY: it is the arena's own connection, and the arena is not used again.
    unsafe { arena.deregister(end) }.unwrap();
}

#[test]
fn deregistering_waits_for_a_copy_that_has_begun() {
    with_gpu(|| {
        for kinds in ONE_END_ON_GPU {
            let mut pair = Pair::new(&on_loopback(2), kinds, &[1 << 20]);
            HOLDS_COPIES.set(true);
            pair.run(8, |_| HELD.get() == 1).unwrap();
            let is_released = AtomicBool::new(false);
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(Duration::from_millis(300));
                    is_released.store(true, SeqCst);
                    HOLDS_COPIES.set(false);
                });
                abort(&pair, kinds);
                assert!(is_released.load(SeqCst), "{kinds:?}");
            });
            let copied = COPIED_BYTES.get();
            thread::sleep(Duration::from_millis(100));
            assert_eq!(COPIED_BYTES.get(), copied);
        }
    });
}

#[test]
fn deregistering_cancels_copies_that_wait_for_the_context() {
    with_gpu(|| {
        HOLDS_CONTEXTS.set(true);
        for kinds in ONE_END_ON_GPU {
            let mut pair = Pair::new(&on_loopback(2), kinds, &[1 << 20]);
            pair.run(8, |pair| pair.source.posted == 8 && HELD.get() == 1).unwrap();
            abort(&pair, kinds);
        }
        HOLDS_CONTEXTS.set(false);
        Pair::new(&on_loopback(2), [Cuda, Host], &[8]).deliver(1).unwrap();
        assert_eq!(COPIED_BYTES.get(), 8);
    });
}

#[test]
fn a_full_gpu_fails_the_transfer_and_is_tried_again() {
    with_gpu(|| {
        IS_FULL.set(true);
        for kinds in ONE_END_ON_GPU {
            let error = Pair::new(&on_loopback(2), kinds, &[4096]).deliver(1).unwrap_err();
            assert_says(&error.to_string(), &["out of memory", "300 MiB", "NCCL_NET_GDR_LEVEL"]);
        }
        IS_FULL.set(false);
        Pair::new(&on_loopback(2), [Cuda, Cuda], &[4096]).deliver(1).unwrap();
    });
}

#[test]
fn memory_that_a_context_owns_registers_and_then_fails_with_the_next_step() {
    with_gpu(|| {
        let (scratch, mut host) = (Scratch::new(Driver::probe().unwrap()).unwrap(), [0; 4096]);
        let (address, len) = (scratch.address(), host.len());
        for kinds in ONE_END_ON_GPU {
            let pair = Pair::new(&on_loopback(2), kinds, &[8]);
            let ends: [&dyn Connection; 2] = [&*pair.sender, &*pair.receiver];
            let on_gpu = usize::from(kinds[1] == Cuda);
            let mut buffers = [lend(&mut host), lend(&mut host)];
            let mut requests = [None; 2];
            // SAFETY: both memories outlive the pair, and only one end uses each.
            let error = unsafe {
                let memory = Memory { address, len, kind: Cuda, dmabuf: None };
                let region = Some(ends[on_gpu].register(memory).unwrap());
                buffers[on_gpu] = Buffer { address, len, tag: 0, region };
                requests[1] = until(|| pair.receiver.receive(&buffers[1..])).ok();
                until(|| {
                    if requests[0].is_none() {
                        requests[0] = pair.sender.send(&buffers[0])?;
                    }
                    let test = |end: usize| requests[end].map(|it| ends[end].test(it, &mut [0; _]));
                    let _ = test(1 - on_gpu);
                    test(on_gpu).unwrap_or(Ok(None))
                })
            };
            assert_says(&error.unwrap_err().to_string(), &["cudaMalloc", "NCCL_CUMEM_ENABLE=1"]);
        }
        assert_eq!(CONTEXTS.get(), 0);
    });
}
