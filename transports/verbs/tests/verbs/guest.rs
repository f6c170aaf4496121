//! Everything that runs on Soft-RoCE. One test boots the guest and runs itself again in it, where
//! it goes through the checks. `RUST_TEST_CHECKS` keeps only those whose names contain its value.

use crate::hosts::{connect, host, traffic};
use crate::{assert_says, fallback, faults, output_of, stand_in};
use std::process::Command;
use std::time::Instant;
use std::{env, panic, ptr};
use weft_core::transport::{Buffer, Connection, Transport};
use weft_core::{Env, Memory, Qos, Report};
use weft_engine::Engine;
use weft_testing::traffic::{finish, until};

/// The arguments that make this program run the test below.
const ITSELF: [&str; 3] = ["--exact", "guest::soft_roce", "--nocapture"];

macro_rules! named {
    ($($check:path,)+) => { [$((stringify!($check), $check as fn())),+] };
}

#[test]
fn soft_roce() {
    if env::var_os("RXE_GUEST_OUT").is_none() {
        let mut guest = weft_testing::in_guest(4, env::current_exe().unwrap());
        guest.args(ITSELF).env("RUST_TEST_DRIVER", stand_in::driver());
        guest.env("RXE_GUEST_TIMEOUT", "1800");
        return assert!(guest.status().unwrap().success());
    }
    let checks = named![
        conformance_on_one_device,
        conformance_across_two_devices,
        several_queue_pairs_and_adaptive_routing,
        a_low_memlock_limit_is_explained,
        hosts_that_chose_differently_say_so,
        registrations_cover_their_range_and_die_with_it,
        faults::a_pulled_cable_costs_no_data_and_its_rail_returns,
        faults::losing_the_only_path_fails_both_ends,
        faults::a_switch_with_a_small_mtu_fails_both_ends,
        faults::a_failed_completion_names_both_ends,
        fallback::traffic_goes_on_over_tcp_and_returns_to_rdma,
        fallback::a_peer_that_rdma_does_not_reach_is_reached_by_tcp,
        fallback::verbs_by_name_at_either_end_never_becomes_tcp,
        fallback::hosts_with_and_without_rdma_run_a_job,
    ];
    let wanted = env::var("RUST_TEST_CHECKS").unwrap_or_default();
    let mut failed = Vec::new();
    for (name, check) in checks.into_iter().filter(|(name, _)| name.contains(&wanted)) {
        let (start, passed) = (Instant::now(), panic::catch_unwind(check).is_ok());
        println!("{name}: {} in {:.1?}", if passed { "ok" } else { "FAILED" }, start.elapsed());
        failed.extend((!passed).then_some(name));
    }
    assert!(failed.is_empty(), "{failed:?}");
}

fn conformance(cards: &str, rails: &str, peer_device: &str) -> String {
    let mut check = Command::new(weft_testing::program());
    check.args(["check", "--strict", "--timeout", "30s", "--max-bytes", "256K", "--peer-device"]);
    check.args([peer_device, "--plugin"]).arg(weft_testing::library());
    output_of(check.env("NCCL_IB_HCA", cards).env("WEFT_RAILS", rails))
}

fn conformance_on_one_device() {
    assert_says(&conformance("rxe0", "8", "0"), &["rxe0 to rxe0"]);
}

/// With more rails, each device would also talk to itself, which crosses no cable.
fn conformance_across_two_devices() {
    assert_says(&conformance("rxe0,rxe1", "1", "1"), &["rxe0 to rxe1"]);
}

fn several_queue_pairs_and_adaptive_routing() {
    let tuned = [
        ("NCCL_IB_QPS_PER_CONNECTION", "3"),
        ("NCCL_IB_SPLIT_DATA_ON_QPS", "1"),
        ("NCCL_IB_ADAPTIVE_ROUTING", "1"),
        ("NCCL_IB_USE_INLINE", "0"),
    ];
    traffic(&host("rxe0", &tuned), &host("rxe1", &[])).deliver(50).unwrap();
}

fn a_low_memlock_limit_is_explained() {
    // Root is free of the limit until it gives up the capability.
    let mut limited = Command::new("prlimit");
    limited.args(["--memlock=1048576", "setpriv", "--bounding-set=-ipc_lock"]);
    limited.arg(env::var_os("RUST_TEST_DRIVER").unwrap()).arg(weft_testing::library());
    let output = limited.arg("across").env("NCCL_IB_HCA", "rxe0").output().unwrap();
    let log = String::from_utf8_lossy(&output.stdout);
    let expected = [
        "memlock: this process may pin only 1048576 bytes",
        "cannot register 4194304 bytes of host memory with rxe0 port 1: Cannot allocate memory",
        "its memlock limit is 1048576 bytes",
        "ulimit -l unlimited",
    ];
    assert_says(&log, &expected);
    let pinned =
        log.split("has pinned ").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok());
    assert!(matches!(pinned, Some(4096..1_048_576)), "{log}");
}

fn hosts_that_chose_differently_say_so() {
    let tcp = Engine::<weft_tcp::Tcp>::open(&Env::default(), &mut Report::default()).unwrap();
    let verbs = host("rxe0", &[]);
    let refusal = |from: &dyn Transport, to: &dyn Transport, later_version: u8| {
        let (_listener, mut handle) = to.listen(0).unwrap();
        handle[4] += later_version;
        until(|| from.connect(0, &mut handle, Qos::default())).err().unwrap().to_string()
    };
    assert_says(&refusal(&verbs, &tcp, 0), &["transport verbs and the peer chose tcp"]);
    assert_says(&refusal(&tcp, &verbs, 0), &["transport tcp and the peer chose verbs"]);
    assert_says(&refusal(&verbs, &verbs, 1), &["wire version", "and this host version"]);
}

/// A stale registration would name the old pages, which the kernel keeps pinned.
fn registrations_cover_their_range_and_die_with_it() {
    const PAGE: usize = 4096;
    let hosts = [host("rxe0", &[]), host("rxe1", &[])];
    let (sender, receiver) = connect(&hosts[0], &hosts[1]).unwrap();
    let mut page = ptr::null_mut::<libc::c_void>();
    for round in 1..=3 {
        // SAFETY: the page is ours, each part of it is registered while in use, and it is mapped
        // again only when none is.
        unsafe {
            let fixed = if page.is_null() { 0 } else { libc::MAP_FIXED };
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | fixed;
            page = libc::mmap(page, PAGE, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            let part = |index: usize| page.cast::<u8>().add(index * 1000);
            part(0).write_bytes(round, 500);
            let register = |end: &dyn Connection, address, len| {
                let region = Some(end.register(Memory::host(address, len)).unwrap());
                Buffer { address, len, tag: 0, region }
            };
            let from = register(&*sender, part(0), 500);
            let rooms: [Buffer; 2] = [1, 2].map(|index| register(&*receiver, part(index), 500));
            for room in rooms {
                let receive = receiver.receive(&[room]).unwrap().unwrap();
                let send = until(|| sender.send(&from)).unwrap();
                assert_eq!(finish(&*receiver, receive).unwrap(), 500);
                finish(&*sender, send).unwrap();
                assert_eq!(room.address.cast::<[u8; 500]>().read(), [round; 500]);
                receiver.deregister(room.region.unwrap()).unwrap();
            }
            sender.deregister(from.region.unwrap()).unwrap();
        }
    }
}
