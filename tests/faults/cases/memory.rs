//! Memory that has been taken back, and what an abort leaves behind.

use super::Outcome;
use crate::job::{EVENTUALLY, Job, MIXED, RECEIVER, SENDER, promised};
use crate::network::{Fault, Network, Way};
use crate::orders::Order;
use crate::subject::Subject;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use weft_testing::assert_says;

cases! {
    late_write_of_a_dropped_flow: late_write_of_a_dropped_flow,
    abort_by_a_sender_with_a_long_queue: |subject| abort_with_a_long_queue(subject, SENDER),
    abort_by_a_receiver_with_a_long_queue: |subject| abort_with_a_long_queue(subject, RECEIVER),
    abort_by_a_sender_whose_peer_is_stopped: |subject| abort_with_a_stopped_peer(subject, SENDER),
    abort_by_a_receiver_whose_peer_is_stopped: |subject| abort_with_a_stopped_peer(subject, RECEIVER),
    abort_of_a_send_that_lies_unread: abort_of_a_send_that_lies_unread,
    abort_by_a_sender_whose_flow_is_dropped: |subject| abort_with_a_dropped_flow(subject, SENDER),
    abort_by_a_receiver_whose_flow_is_dropped: |subject| abort_with_a_dropped_flow(subject, RECEIVER),
    abort_after_a_host_has_died: abort_after_a_host_has_died,
    aborted_set_ups: aborted_set_ups,
    flags_follow_their_data: flags_follow_their_data,
}

const LARGE: &[usize] = &[200_000];

/// The flow's packets are sent again when it heals, after its successor has completed the receive.
fn late_write_of_a_dropped_flow(subject: &Subject) -> Outcome {
    // The sender gives the flow up first, so that the receiver sees only its side channel close.
    let mut network = Network::new(subject, 1);
    let patient = ["WEFT_LIBFABRIC_PATIENCE", "WEFT_UCX_PATIENCE"].map(|name| (name, "6s".into()));
    network.sites[RECEIVER].settings.extend(patient);
    let mut job = Job::on(subject, network, &[]);
    let connection = job.connect(SENDER, &[70_000]);
    let total = job.drain(connection) + 1;
    job.ranks[RECEIVER].order(Order::Limit(connection.id, total));
    job.run_for(0.3);
    job.network.begin(RECEIVER, 0, Fault::DataFlowBothWays);
    job.set_limit(connection, total);
    job.wait(EVENTUALLY, "the message", |job| job.end(RECEIVER, connection).done == total);
    assert!(job.network.has_struck());
    job.network.heal();
    // TCP has doubled its timeout to about as long as the fault lasted.
    job.watch(8.0);
    Ok(())
}

/// The other end must fail, and must find none of what the first wrote after its abort.
fn see_abort_through(job: &mut Job, aborted: crate::job::Connection, other: usize) {
    job.await_failure(other, aborted, EVENTUALLY);
    job.watch(0.3);
    job.close(other, aborted);
}

fn abort_with_a_long_queue(subject: &Subject, rank: usize) -> Outcome {
    let mut job = Job::new(subject, 1);
    let bystander = job.connect(SENDER, &[8, 5000]);
    job.network.shape(SENDER, 0, "rate 20mbit burst 32kb latency 200ms");
    for round in 0..5 {
        let doomed = job.open(SENDER, &[65_536], usize::MAX);
        job.run_for(0.5 + f64::from(round) / 100.0);
        job.close(rank, doomed);
        see_abort_through(&mut job, doomed, 1 - rank);
    }
    job.heal_and_watch(bystander);
    Ok(())
}

fn abort_with_a_stopped_peer(subject: &Subject, rank: usize) -> Outcome {
    let mut job = Job::new(subject, 1);
    let [bystander, doomed] = [MIXED, LARGE].map(|sizes| job.connect(SENDER, sizes));
    job.ranks[1 - rank].set_stopped(true);
    job.run_for(0.3);
    job.close(rank, doomed);
    job.ranks[1 - rank].set_stopped(false);
    see_abort_through(&mut job, doomed, 1 - rank);
    job.heal_and_watch(bystander);
    Ok(())
}

/// The peer's kernel has taken and acknowledged all of it, and its process has read none.
fn abort_of_a_send_that_lies_unread(subject: &Subject) -> Outcome {
    let mut job = Job::new(subject, 1);
    let doomed = job.connect(SENDER, &[70_000]);
    let total = job.drain(doomed) + 1;
    job.ranks[RECEIVER].order(Order::Limit(doomed.id, total));
    job.run_for(0.3);
    job.ranks[RECEIVER].set_stopped(true);
    job.ranks[SENDER].order(Order::Limit(doomed.id, total));
    job.run_for(0.5);
    job.close(SENDER, doomed);
    job.ranks[RECEIVER].set_stopped(false);
    // Its message may arrive whole, but the next one cannot.
    job.ranks[RECEIVER].order(Order::Limit(doomed.id, usize::MAX));
    see_abort_through(&mut job, doomed, RECEIVER);
    Ok(())
}

/// An elastic job aborts and starts again at once, whatever its last sends have come to.
fn abort_after_a_host_has_died(subject: &Subject) -> Outcome {
    subject.check_sends_can_end_early()?;
    let mut job = Job::new(subject, 1);
    let doomed = job.connect(SENDER, &[100]);
    let total = job.drain(doomed) + 1;
    job.network.begin(RECEIVER, 0, Fault::CablePulled);
    job.ranks[SENDER].order(Order::Limit(doomed.id, total));
    job.wait(EVENTUALLY, "the send", |job| job.end(SENDER, doomed).done == total);
    let start = Instant::now();
    job.close(SENDER, doomed);
    job.ranks[SENDER].order(Order::Finalize(0));
    assert!(start.elapsed() < promised(Duration::from_secs(8)), "{:?}", start.elapsed());
    assert_says(&job.ranks[SENDER].log(), &["has not received the last messages"]);
    job.network.heal();
    job.ranks[RECEIVER].order(Order::Limit(doomed.id, total));
    job.wait(EVENTUALLY, "the last message", |job| job.end(RECEIVER, doomed).done == total);
    job.watch(0.5);
    Ok(())
}

fn abort_with_a_dropped_flow(subject: &Subject, rank: usize) -> Outcome {
    let mut job = Job::new(subject, 1);
    let doomed = job.connect(SENDER, LARGE);
    job.network.begin(RECEIVER, 0, Fault::DataFlow(Way::In));
    job.await_strike();
    job.close(rank, doomed);
    job.network.heal();
    see_abort_through(&mut job, doomed, 1 - rank);
    job.watch(2.0);
    let next = job.connect(SENDER, MIXED);
    job.heal_and_watch(next);
    Ok(())
}

/// Another communicator lives throughout, so nothing is freed by the plugin's going to rest.
fn aborted_set_ups(subject: &Subject) -> Outcome {
    let mut job = Job::new(subject, 2);
    let lasting = job.connect(SENDER, MIXED);
    job.drain(lasting);
    job.communicator = 1;
    let abort = |job: &mut Job, times| {
        for _ in 0..times {
            let (connection, Order::Connect(_, handle)) = job.listen(SENDER, MIXED, 0) else {
                unreachable!()
            };
            job.allow_failure(connection);
            job.ranks[SENDER].order(Order::AbortConnect(handle));
            job.close(RECEIVER, connection);
            job.ranks[RECEIVER].order(Order::Finalize(1));
        }
    };
    // Tables and pools grow to their working size.
    abort(&mut job, 20);
    job.run_for(1.0);
    let before = [0, 1].map(|rank| job.footprint(rank));
    abort(&mut job, 100);
    (0..2).for_each(|rank| job.await_footprint(rank, before[rank], 512 << 10));
    job.set_limit(lasting, usize::MAX);
    job.heal_and_watch(lasting);
    Ok(())
}

/// Under LL the GPU trusts any word whose flag has come. The `memcpy` that is preloaded here makes
/// the harm of an unordered copy last long enough to be seen.
fn flags_follow_their_data(subject: &Subject) -> Outcome {
    static MEMCPY: LazyLock<PathBuf> = LazyLock::new(|| {
        let library = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("tail_first.so");
        let source = weft_testing::root().join("tests/faults/tail_first.c");
        weft_testing::build_library(&source, &library, &["-fno-builtin"]);
        library
    });
    // With these sizes the libraries cut messages within a word, as RDMA cards and jumbo frames do.
    let odd_segments = [
        "UCX_TCP_TX_SEG_SIZE",
        "UCX_TCP_RX_SEG_SIZE",
        "FI_NET_PREFETCH_RBUF_SIZE",
        "FI_TCP_PREFETCH_RBUF_SIZE",
    ]
    .map(|name| (name, "8195"));
    let (network, plugin, memcpy) = (Network::new(subject, 1), subject.plugin(), &*MEMCPY);
    for protocols in ["^LL128", "LL128"] {
        let mut check =
            crate::process::command(subject, &network.sites[0], weft_testing::program());
        check
            .args(["check", "--case", "polled-buffer", "--timeout", "60s", "--plugin"])
            .arg(&plugin);
        check.env("LD_PRELOAD", memcpy).env("NCCL_PROTO", protocols).envs(odd_segments);
        let output = check.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    Ok(())
}
