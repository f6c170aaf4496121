//! Every byte arrives, and what that costs.

use crate::stand_in::*;
use std::thread;
use std::time::Duration;
use weft_conformance::{Options, Outcome, Subject, cases};
use weft_core::Env;
use weft_core::MemoryKind::{self, Cuda, Host};
use weft_staging::Staged;
use weft_tcp::Tcp;
use weft_testing::hosts;
use weft_testing::traffic::{Place, Traffic};

const SIZES: &[usize] = &[1, 4, 8, 128, 255, 257, 4096, 65_536, (1 << 20) + 3];

fn conform(workers: usize, memory: MemoryKind) {
    let open = || Ok(open::<Staged<Tcp>>(&on_loopback(workers)));
    let mut options = Options::default();
    (options.memory, options.max_bytes) = (memory, 1 << 20);
    options.timeout = Duration::from_secs(30);
    for case in cases().filter(|case| !case.needs_own_process) {
        match case.run(&Subject::linked(&open), &options, &|_step| {}) {
            Outcome::Passed => {}
            Outcome::Skipped(reason) if reason.contains("C interface") => {}
            outcome => panic!("{}: {outcome:?}", case.name),
        }
    }
}

#[test]
fn gpu_memory_conforms_with_workers() {
    with_gpu(|| conform(2, Cuda));
}

#[test]
fn gpu_memory_conforms_without_workers() {
    with_gpu(|| conform(0, Cuda));
}

#[test]
fn host_memory_conforms_and_never_meets_the_driver() {
    with_gpu(|| {
        conform(2, Host);
        assert_eq!((CONTEXTS.get(), COPIED_BYTES.get()), (0, 0));
    });
}

#[test]
fn gpu_memory_is_claimed_only_with_a_driver() {
    let device = || open::<Staged<Tcp>>(&on_loopback(0)).devices().remove(0);
    if hosts::role().is_none() {
        assert_eq!(device().reaches_gpu(), weft_cuda::Driver::probe_with_copies().is_ok());
    }
    with_gpu(|| assert!(device().cuda && device().dmabuf));
}

#[test]
fn either_end_may_be_plain_tcp() {
    with_gpu(|| {
        for kinds in [[Cuda, Host], [Host, Cuda]] {
            let before = COPIED_BYTES.get();
            Pair::new(&on_loopback(2), kinds, SIZES).deliver(3 * SIZES.len()).unwrap();
            assert!(COPIED_BYTES.get() - before >= 3 * SIZES.iter().sum::<usize>());
        }
    });
}

#[test]
fn buffers_cost_nothing_until_a_put_comes() {
    with_gpu(|| {
        let mut pair = Pair::new(&on_loopback(2), [Host, Cuda], &[1 << 20]);
        pair.sink.limit = 8;
        for _ in 0..100 {
            pair.sink.advance(&*pair.receiver).unwrap();
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!((pair.sink.posted, CONTEXTS.get(), PINNED_BYTES.get()), (8, 0, 0));
        pair.deliver(8).unwrap();
        assert_eq!(CONTEXTS.get(), 1);
    });
}

#[test]
fn more_may_arrive_than_is_pinned_while_the_gpu_is_slow() {
    with_gpu(|| {
        let host = hosts::Host::current();
        let env = on_loopback(2).with("WEFT_TCP_CHUNK", "6M");
        let mut pair = Pair::new(&env, [Host, Cuda], &[(6 << 20) - 5]);
        HOLDS_COPIES.set(true);
        pair.run(8, |_| host.sent_bytes("lo") >= 47 << 20).unwrap();
        assert_eq!(pair.sink.done, 0);
        HOLDS_COPIES.set(false);
        pair.deliver(8).unwrap();
        assert_eq!(PINNED_BYTES.get(), 32 << 20);
    });
}

#[test]
fn a_piece_may_be_longer_than_all_that_is_pinned() {
    with_gpu(|| {
        let env = on_loopback(2).with("WEFT_TCP_CHUNK", "64M");
        let sizes = [(33 << 20) + 1, 8, 8, 8, 8, 8, 8, 8];
        Pair::new(&env, [Cuda, Cuda], &sizes).deliver(8).unwrap();
    });
}

#[test]
fn a_rail_can_be_lost_under_gpu_traffic() {
    with_gpu(|| {
        let hosts = hosts::Host::pair(2);
        // While LL128 is possible, only a NIC with the same path to the GPU is a spare.
        let env = Env::default().with("NCCL_SOCKET_IFNAME", "rail").with("NCCL_PROTO", "Simple");
        let [from, to] = hosts.each_ref().map(|host| {
            host.enter();
            open::<Staged<Tcp>>(&env)
        });
        let (from, to) = (Place(&hosts[0], &*from, 0), Place(&hosts[1], &*to, 0));
        let mut traffic = Traffic::over(from, to, SIZES, Cuda).unwrap();
        traffic.run_until(|| hosts[0].sent_bytes("rail0") > 4 << 20).unwrap();
        hosts[0].sh("ip link set rail0 down");
        traffic.deliver(4 * SIZES.len()).unwrap();
        assert!(hosts[0].sent_bytes("rail1") > 4 << 20);
    });
}
