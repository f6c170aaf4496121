//! What the shipped file costs the job: allocations, memory, threads and idle CPU time.

use crate::MIXED;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;
use weft_core::transport::Buffer;
use weft_testing::footprint::{
    await_plugin_threads, descriptors, heap_bytes, plugin_threads, plugin_wakeups,
};
use weft_testing::hosts::{Host, isolated, isolated_with};
use weft_testing::traffic::{Place, Traffic, connect, until};

fn with_workers(command: &mut Command) {
    command.env("WEFT_TCP_WORKERS", "4");
}

#[test]
fn messages_allocate_nothing() {
    let counting = |command: &mut Command| {
        let counter = format!("{}/count_allocations.so", env!("CARGO_TARGET_TMPDIR"));
        let source = weft_testing::root().join("tests/network/count_allocations.c");
        weft_testing::build_library(&source, counter.as_ref(), &["-O2"]);
        with_workers(command.env("LD_PRELOAD", counter));
    };
    isolated_with(counting, || {
        // SAFETY: the preloaded library defines this symbol as an atomic `size_t`.
        let count = unsafe {
            libc::dlsym(libc::RTLD_DEFAULT, c"allocation_count".as_ptr())
                .cast::<AtomicUsize>()
                .as_ref()
        }
        .unwrap();
        let hosts = Host::pair(2);
        let plugins = hosts.each_ref().map(Host::plugin);
        let mut traffic =
            Traffic::new(Place(&hosts[0], &plugins[0], 0), Place(&hosts[1], &plugins[1], 0), MIXED)
                .unwrap();
        // The second rail joins meanwhile.
        traffic.run_for(Duration::from_millis(1500)).unwrap();
        let before = count.load(Ordering::Relaxed);
        traffic.deliver(2000).unwrap();
        // Long enough for the counters to be published twice.
        traffic.run_for(Duration::from_millis(1200)).unwrap();
        assert!(before > 0);
        assert_eq!(count.load(Ordering::Relaxed) - before, 0);
    });
}

#[test]
fn idle_connections_cost_bounded_memory_and_no_threads_or_cpu() {
    isolated_with(with_workers, || {
        let host = Host::alone();
        let plugin = host.plugin();
        let place = Place(&host, &plugin, 0);
        let mut first = Traffic::new(place, place, MIXED).unwrap();
        first.deliver(8).unwrap();
        // Four workers and the service thread.
        let threads = 5;
        await_plugin_threads(threads);
        let heap = heap_bytes();

        let connections: Vec<_> = (0..128).map(|_| connect(place, place).unwrap()).collect();
        let both_ends = (heap_bytes() - heap) / connections.len();
        assert!(both_ends <= 16 << 10, "{both_ends} bytes a connection");
        assert_eq!(plugin_threads().len(), threads);

        for (_, receiver) in &connections[..64] {
            // SAFETY: it is empty.
            unsafe { receiver.receive(&[Buffer::EMPTY]) }.unwrap().unwrap();
        }
        thread::sleep(Duration::from_millis(1500));
        let before: u64 = plugin_threads().iter().sum();
        thread::sleep(Duration::from_secs(1));
        let busy = Duration::from_nanos(plugin_threads().iter().sum::<u64>() - before);
        // This is time on a processor, which a loaded machine does not stretch.
        assert!(busy < Duration::from_millis(20), "{busy:?}");
    });
}

#[test]
fn the_service_thread_sleeps_while_every_peer_is_quiet() {
    isolated(|| {
        let host = Host::alone();
        let plugin = host.plugin();
        let place = Place(&host, &plugin, 0);
        let connections: Vec<_> = (0..20).map(|_| connect(place, place).unwrap()).collect();
        // It still wakes twice a second to publish the counters. A tick would wake it ten times.
        until(|| {
            let before = plugin_wakeups();
            thread::sleep(Duration::from_secs(2));
            Ok((plugin_wakeups() - before <= 6).then_some(()))
        })
        .unwrap();
        // Only that thread can see this close, and answer it.
        let (senders, receivers): (Vec<_>, Vec<_>) = connections.into_iter().unzip();
        let open = descriptors();
        drop(senders);
        until(|| Ok((descriptors() <= open - 2).then_some(()))).unwrap();
        // SAFETY: it is empty.
        let error = unsafe { receivers[0].receive(&[Buffer::EMPTY]) };
        assert!(error.is_err());
    });
}
