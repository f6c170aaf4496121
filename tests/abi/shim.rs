//! What the shim does for any transport, seen through one that follows a script.

use crate::driver::{self, NEWEST, VERSIONS, lines_with, output};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

fn case(version: usize, name: &str) -> Command {
    driver::case(&weft_testing::example_plugin("scripted"), version, name)
}

/// The calls that failed in a run of every call, as `name code`.
fn failures(log: &str) -> String {
    lines_with(log, " returned ").join(", ").replace(" returned ", " ")
}

#[test]
fn the_header_has_the_layouts_of_nccl() {
    output(driver::compiler().args(["-fsyntax-only", "-std=c11", "-pedantic", "layout.c"]));
}

#[test]
fn bad_arguments_are_refused_with_a_reason_and_null_outputs() {
    for version in VERSIONS {
        let log = output(&mut case(version, "bad-arguments"));
        assert!(log.contains("WARN NET/scripted: there is no device 8: choose 0 to 7"), "{log}");
        let size = if version >= 9 { "4294967297 bytes exceeds" } else { "-1 bytes is negative" };
        assert!(log.contains(size), "{log}");
    }
}

#[test]
fn gpu_memory_and_its_properties_reach_the_transport() {
    for version in VERSIONS {
        let log = output(&mut case(version, "gpu-memory"));
        assert!(log.contains("registering 4294967296 bytes of Cuda at offset Some(4096)"), "{log}");
    }
}

#[test]
fn an_abi_that_cannot_force_a_flush_is_told_once_why_it_gets_host_memory_only() {
    for version in VERSIONS {
        let log = output(&mut case(version, "gpu-memory"));
        let expected = usize::from(version < 9);
        assert_eq!(lines_with(&log, "host memory only").len(), expected, "{log}");
        let warning = "WARN NET/scripted: port7: host memory only: it needs a flush";
        assert_eq!(lines_with(&log, warning).len(), expected, "{log}");
    }
}

#[test]
fn each_communicator_connects_with_its_own_traffic_class() {
    for version in VERSIONS {
        let log = output(&mut case(version, "contexts"));
        let classes: Vec<_> = log.lines().filter_map(|line| line.split(" class ").nth(1)).collect();
        assert_eq!(classes, [if version >= 10 { "Some(96)" } else { "None" }, "None"]);
    }
}

#[test]
fn finalize_closes_its_own_listeners_and_the_last_one_settles() {
    let log = output(&mut case(NEWEST, "contexts"));
    let ending = "finalizing the first\n\
                  INFO NET/scripted: no longer listening on 1\n\
                  finalizing the second\n\
                  INFO NET/scripted: no longer listening on 2\n\
                  INFO NET/scripted: settling\n";
    let log = log.replace("WARN NET/scripted: accept's listener is NULL or closed\n", "");
    assert!(log.ends_with(ending), "{log}");
    assert_eq!(lines_with(&log, "not using port9").len(), 1, "the transport opens once");
}

#[test]
fn fused_devices_take_the_next_index_and_lead_to_the_right_device() {
    for version in 9..=NEWEST {
        let log = output(&mut case(version, "fusion"));
        let listening = ["INFO NET/scripted: listening on 3", "INFO NET/scripted: listening on 8"];
        assert_eq!(lines_with(&log, ": listening"), listening);
        assert_eq!(lines_with(&log, "WARN").len(), 5, "one for each bad argument: {log}");
    }
}

/// Any other code is a mere refusal to NCCL 2.24, and `ncclInvalidUsage` is fatal.
#[test]
fn a_fusion_that_nccl_would_lose_is_declined_quietly() {
    for places in ["virtual", "one-function"] {
        let log = output(case(NEWEST, "every-call").env("PLACES", places));
        assert_eq!(failures(&log), "makeVDevice 3", "{log}");
        assert!(lines_with(&log, "WARN").is_empty(), "{log}");
    }
}

/// NCCL 2.24 and 2.25 use only fused devices once there is one.
#[test]
fn the_members_of_a_declined_fusion_stay_visible_through_v9() {
    for version in 9..=NEWEST {
        let log = output(case(version, "declined-fusion").env("PLACES", "virtual"));
        let alone = ["fused: 1 device, number 1", "fused: 1 device, number 4"];
        assert_eq!(lines_with(&log, "fused:"), if version == 9 { &alone[..] } else { &[] });
    }
}

#[test]
fn no_panic_crosses_into_c_and_a_comm_that_panicked_stays_dead() {
    for (call, expected) in [
        ("open", "init 3"),
        ("fuse", "makeVDevice 3"),
        ("listen", "listen 3"),
        ("connect", "connect 3"),
        ("accept", "accept 3"),
        ("register", "regMr 3, isend 3, isend 3"),
        ("send", "isend 3, isend 3"),
        ("test", "test 3, isend 3"),
        ("receive", "irecv 3, iflush 3"),
        ("flush", "iflush 3"),
        ("settle", "finalize 3"),
        // An error from these would cut NCCL's cleanup short.
        ("unlisten", ""),
        ("deregister", ""),
        ("close", ""),
    ] {
        let log = output(case(NEWEST, "every-call").env("PANIC_IN", call));
        assert_eq!(failures(&log), expected, "{call}");
        let warning = format!("WARN NET/scripted: internal error: scripted panic in {call};");
        assert_eq!(lines_with(&log, &warning).len(), if call == "close" { 2 } else { 1 }, "{log}");
    }
}

#[test]
fn a_comm_that_panicked_still_lets_go_of_its_memory() {
    let log = output(case(NEWEST, "every-call").env("PANIC_IN", "send"));
    assert!(log.contains("deregistering"), "{log}");
}

#[test]
fn an_error_is_returned_every_time_and_logged_once_as_written() {
    for (call, expected) in [("test", "test 6, test 6"), ("deregister", "")] {
        let log = output(case(NEWEST, "every-call").env("FAIL_IN", call));
        assert_eq!(failures(&log), expected);
        let warning = format!("WARN NET/scripted: scripted failure in {call}: 100%s%n");
        assert_eq!(lines_with(&log, "WARN"), [warning]);
    }
}

#[test]
fn a_failed_init_warns_with_its_findings_and_then_its_error() {
    let log = output(case(NEWEST, "every-call").env("FAIL_IN", "open"));
    let warnings = [
        "WARN NET/scripted: not using port9: it is down; bring it up",
        "WARN NET/scripted: cannot start: scripted failure in open: 100%s%n",
    ];
    assert_eq!(lines_with(&log, "WARN"), warnings);
}

#[test]
fn init_works_after_one_that_panicked() {
    output(case(NEWEST, "failed-init").env("PANIC_IN", "open").env("BAD_SETTING", "PANIC_IN"));
}

#[test]
fn the_sealed_environment_catches_a_late_read() {
    let run = case(NEWEST, "sealed-environment").env("GETENV_IN", "listen").output().unwrap();
    assert_eq!(run.status.signal(), Some(libc::SIGSEGV));
}
