//! Lost paths, lost ranks, and teardown with calls pending.

use crate::rig::{Plugin, Rank, Sums, check_sums, enabled, finish_all, group, group_on};
use crate::rig::{start_all, wait};
use std::ffi::c_void;
use std::time::{Duration, Instant};
use weft_abi::{self as abi, Code};
use weft_testing::hosts::Host;

const MIXED: [usize; 8] = [512, 1 << 20, 32 << 10, 4, 300_000, 64 << 10, 2 << 20, 16 << 10];

/// Four ranks on two hosts, so that each has a peer on the other host.
fn across(hosts: &[Host; 2]) -> Vec<Rank> {
    group_on(&[0, 0, 1, 1].map(|host| hosts[host].clone()))
}

/// Tests each rank's request until all have failed, and returns the codes.
fn await_failures(ranks: &[Rank], requests: &[*mut c_void]) -> Vec<Code> {
    let mut codes = vec![None; ranks.len()];
    wait(|| {
        for ((rank, &request), code) in ranks.iter().zip(requests).zip(&mut codes) {
            match rank.test(request) {
                Ok(done) => assert!(done.is_none() && code.is_none()),
                Err(failure) => *code = Some(failure),
            }
        }
        codes.iter().all(Option::is_some)
    });
    codes.into_iter().flatten().collect()
}

#[test]
fn calls_in_flight_survive_the_loss_of_either_rail() {
    enabled(&[("NCCL_SOCKET_IFNAME", "rail")], || {
        let hosts = Host::pair(2);
        let group = across(&hosts);
        check_sums(&group, 0, &MIXED);
        for (seed, (cut, spare)) in [("rail0", "rail1"), ("rail1", "rail0")].into_iter().enumerate()
        {
            let sums = Sums::prepare(&group, seed + 1, &MIXED);
            let (requests, before) = (start_all(&group, &sums.calls), hosts[0].sent_bytes(spare));
            hosts[0].sh(&format!("ip link set {cut} down"));
            finish_all(&group, &sums.calls, &requests);
            sums.verify(&group);
            assert!(hosts[0].sent_bytes(spare) > before + (2 << 20), "{spare} was not needed");
            hosts[0].sh(&format!("ip link set {cut} up"));
            hosts.iter().for_each(|host| host.await_running(cut));
        }
    });
}

#[test]
fn a_host_that_dies_in_silence_fails_every_rank_after_the_timeout() {
    enabled(&[("NCCL_SOCKET_IFNAME", "rail"), ("WEFT_TIMEOUT", "3")], || {
        let hosts = Host::pair(1);
        let group = across(&hosts);
        let sums = Sums::prepare(&group, 0, &[64 << 10]);
        hosts.iter().for_each(|host| host.set_deaf("rail0", true));
        let requests = start_all(&group[..2], &sums.calls).concat();
        assert_eq!(await_failures(&group[..2], &requests), [abi::REMOTE_ERROR; 2]);
        assert_eq!(group[0].start(&sums.calls[0]), Err(abi::REMOTE_ERROR));
    });
}

/// The timeout is longer than the test's patience, and most ranks have no link to the one that left.
#[test]
fn a_rank_that_leaves_fails_all_the_others_at_once() {
    enabled(&[("WEFT_TIMEOUT", "300")], || {
        let mut group = group(8);
        let sums = Sums::prepare(&group, 0, &[64 << 10]);
        let requests = start_all(&group[..7], &sums.calls).concat();
        group[7].close();
        assert_eq!(await_failures(&group[..7], &requests), [abi::REMOTE_ERROR; 7]);
    });
}

/// Rank 0 has posted its receives, and `leave`s before the others have sent it anything.
fn check_memory_is_let_go(leave: impl Fn(&mut Rank, *mut c_void)) {
    let mut group = group(4);
    let sums = Sums::prepare(&group, 0, &MIXED);
    let pending = start_all(&group[..1], &sums.calls).concat();
    let began = Instant::now();
    leave(&mut group[0], pending[0]);
    assert!(began.elapsed() < Duration::from_secs(5), "leaving took {:?}", began.elapsed());
    group[0].forbid_memory();
    // The last call needs more of rank 0 than it could have sent by itself.
    let mut requests = Vec::new();
    let others = group.split_off(1).into_iter().filter(|rank| {
        let started: Result<Vec<_>, _> = sums.calls.iter().map(|call| rank.start(call)).collect();
        let started = started.inspect_err(|&code| assert_eq!(code, abi::REMOTE_ERROR));
        started.map(|mut all| requests.extend(all.pop())).is_ok()
    });
    let others: Vec<_> = others.collect();
    assert!(await_failures(&others, &requests).iter().all(|&code| code == abi::REMOTE_ERROR));
}

#[test]
fn closing_with_calls_pending_lets_go_of_their_memory() {
    enabled(&[("WEFT_TCP_WORKERS", "2")], || check_memory_is_let_go(|rank, _| rank.close()));
}

/// NCCL frees its buffer once the first of many registrations of it has ended.
#[test]
fn so_does_ending_any_one_registration() {
    enabled(&[("WEFT_TCP_WORKERS", "2")], || {
        for which in 0..2 {
            check_memory_is_let_go(|rank, request| {
                rank.deregister(which);
                assert_eq!(rank.test(request), Err(abi::INVALID_USAGE));
            });
        }
    });
}

#[test]
fn closing_in_the_middle_of_a_transfer_lets_go_of_its_memory() {
    enabled(&[("WEFT_TCP_WORKERS", "2")], || {
        let mut group = group(2);
        let sums = Sums::prepare(&group, 0, &[1 << 20, 7 << 20]);
        let requests = start_all(&group, &sums.calls);
        wait(|| {
            // The second call is far from done, so this only makes progress.
            assert_eq!(group[1].test(requests[1][1]), Ok(None));
            group[0].test(requests[0][0]).unwrap().is_some()
        });
        group[0].close();
        group[0].forbid_memory();
        assert_eq!(await_failures(&group[1..], &requests[1][1..]), [abi::REMOTE_ERROR]);
    });
}

/// NCCL does not tell the hosts of each other's failure, so one that succeeded alone would hang.
#[test]
fn connect_fails_on_every_rank_if_one_never_comes() {
    enabled(&[("WEFT_TIMEOUT", "2")], || {
        let plugins: Vec<_> = (0..4).map(|_| Plugin::load(&Host::current())).collect();
        let (listeners, handles): (Vec<_>, Vec<_>) = plugins.iter().map(Plugin::listen).unzip();
        let began = Instant::now();
        std::thread::scope(|scope| {
            for (rank, plugin) in plugins.iter().enumerate().take(3) {
                let (handles, listener) = (&handles, listeners[rank]);
                let outcome = move || plugin.connect(handles, rank, listener);
                scope.spawn(move || assert_eq!(outcome(), Err(abi::REMOTE_ERROR)));
            }
        });
        assert!(began.elapsed() < Duration::from_secs(15), "it took {:?}", began.elapsed());
    });
}
