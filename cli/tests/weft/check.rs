//! `weft check` passes what is correct, and names each fault in what is not.

use crate::support::*;
use serde_json::Value;
use std::{fs, thread};

fn with_result<'a>(report: &'a Value, result: &str) -> Vec<&'a str> {
    let cases = list(&report["cases"]).iter().filter(|case| case["result"] == result);
    cases.map(|case| case["name"].as_str().unwrap()).collect()
}

#[test]
fn weft_passes_every_case_through_every_abi() {
    let check = |abi| {
        let mut check = weft(&format!("check --json --strict --abi {abi} --plugin"));
        let report = run(check.arg(weft_testing::library())).exits(0).json();
        assert_eq!(report["subject"]["abi"], abi);
        let lacking = match abi {
            6 | 7 => &["optional-completion", "fused-device", "two-contexts", "reload"][..],
            8 => &["optional-completion", "fused-device", "two-contexts"],
            9 => &["two-contexts"],
            10 => &["two-contexts", "reload"],
            _ => &[],
        };
        assert_eq!(with_result(&report, "skip"), lacking, "v{abi}");
    };
    thread::scope(|scope| {
        scope.spawn(|| (6..=9).for_each(check));
        (10..=12).for_each(check);
    });
}

#[test]
fn the_built_in_transport_passes_with_and_without_workers() {
    for workers in ["0", "2"] {
        let mut check = weft("check --json --strict --transport tcp --max-bytes 2M");
        let report = run(check.env("WEFT_TCP_WORKERS", workers)).exits(0).json();
        assert_eq!(report["subject"]["devices"], serde_json::json!(["lo"]));
        assert!(with_result(&report, "pass").contains(&"abort-midway"));
    }
}

#[test]
fn the_test_plugin_passes_when_it_has_no_fault() {
    let report = run(&mut weft_on("", "check --json --strict --peer-device 1")).exits(0).json();
    assert_eq!(with_result(&report, "skip"), ["fused-device"]);
}

/// Each fault, the case that finds it, and what that case says.
const REQUIRED: &[[&str; 3]] = &[
    ["unset-property", "properties", "speed is left uninitialised"],
    ["blocking-connect", "connect-nonblocking", "calling connect before the peer calls accept"],
    ["long-handle", "connect", "8 bytes past the 128 of its handle"],
    ["in-progress", "connect", "ncclInProgress"],
    ["hang", "message", "hung for"],
    ["wrong-bytes", "sizes", "wrong bytes"],
    ["overrun", "sizes", "past the end of the buffer"],
    ["crash", "zero-bytes", "signal 11 (Segmentation fault) while sending 0 bytes"],
    ["loses-empty", "zero-bytes", "while sending 0 bytes"],
    ["pads", "short-sends", "past the end of the message"],
    ["wrong-size", "reported-sizes", "wrong size: 2 for the receive of 1 bytes"],
    ["reorder", "order", "out of order"],
    ["early-done", "no-further-calls", "whose send is done"],
    ["reads-late", "buffer-reuse", "read after its send was done"],
    ["swapped-tags", "tags", "holds the message for tag 1021"],
    ["scratch", "polled-buffer", "scratch data"],
    ["aligned-only", "overlapping-registrations", "regMr returned ncclInvalidArgument"],
    ["one-thread", "register-during-traffic", "another thread"],
    ["stale-request", "outputs", "isend returned without storing a request"],
    ["unset-done", "outputs", "without storing `done`"],
    ["needs-sizes", "null-sizes", "signal 11"],
    ["close-refuses", "abort-pending", "closeRecv returned ncclInternalError"],
    ["write-after-deregister", "write-after-deregister", "written after deregMr"],
    ["shared-context", "two-contexts", "test returned ncclInternalError"],
    ["thread-leak", "reload", "signal 11"],
];

const ROBUST: &[[&str; 3]] = &[
    ["same-name", "unique-names", "two devices have the name first"],
    ["blocking-accept", "accept-nonblocking", "calling accept before the peer calls connect"],
    ["no-sizes", "sizes-present", "no size for a receive"],
    ["truncates", "oversize", "cut to fit"],
    ["deaf", "peer-gone", "waiting for an error"],
    ["descriptor-leak", "descriptor-leaks", "descriptors grew"],
    ["thread-leak", "thread-leaks", "threads grew"],
];

#[test]
fn each_fault_is_named_by_its_case_and_only_required_ones_fail_the_run() {
    let catch = |[fault, name, words]: [&str; 3], status| {
        let arguments = format!("check --json --timeout 4s --max-bytes 1M --case {name}");
        let report = run(&mut weft_on(fault, &arguments)).exits(status).json();
        let [case] = list(&report["cases"]) else { panic!("{report}") };
        assert_eq!(case["result"], "fail", "{fault}");
        assert_says(case["reason"].as_str().unwrap(), &[words]);
        assert_says(case["rerun"].as_str().unwrap(), &["--timeout 4s", &format!("--case {name}")]);
        assert!(case["consequence"].is_string());
    };
    // Most of the time goes to waiting for deadlines, so the faults share it.
    let all: Vec<_> =
        REQUIRED.iter().map(|&row| (row, 1)).chain(ROBUST.iter().map(|&row| (row, 0))).collect();
    thread::scope(|scope| {
        for share in all.chunks(4) {
            scope.spawn(move || share.iter().for_each(|&(row, status)| catch(row, status)));
        }
    });
}

#[test]
fn a_fault_fails_only_the_cases_about_it() {
    let report = run(&mut weft_on("swapped-tags", "check --json --max-bytes 1M")).exits(1).json();
    assert_eq!(with_result(&report, "fail"), ["tags", "early-tag", "repeated-tags", "full-queue"]);
}

#[test]
fn a_plugin_that_cannot_connect_is_not_blamed_for_everything_else() {
    let report = run(&mut weft_on("long-handle", "check --json")).exits(1).json();
    assert_eq!(with_result(&report, "fail"), ["connect-nonblocking"]);
}

#[test]
fn strict_makes_a_robust_case_count() {
    let ran = run(&mut weft_on("no-sizes", "check --strict --case sizes-present")).exits(1);
    assert_says(&ran.stdout, &["--case sizes-present --strict"]);
}

#[test]
fn junit_is_well_formed_and_tells_failures_from_weaknesses() {
    let folder = tempfile::tempdir().unwrap();
    let (junit, plugin) = (folder.path().join("junit.xml"), folder.path().join("<a&'b\">.so"));
    fs::copy(faulty(), &plugin).unwrap();
    let mut check = weft("check --case message,reload,thread-leaks --timeout 4s --junit");
    let ran =
        run(check.arg(&junit).arg("--plugin").arg(&plugin).env("FAULT", "thread-leak")).exits(1);
    assert_says(
        &ran.stdout,
        &["FAIL  required  reload", "weak  robust    thread-leaks", "in NCCL:"],
    );

    let xml = fs::read_to_string(junit).unwrap();
    let xml = roxmltree::Document::parse(&xml).unwrap();
    let tagged = |tag| xml.descendants().filter(|node| node.has_tag_name(tag)).collect::<Vec<_>>();
    assert_eq!(["testcase", "failure", "skipped"].map(|tag| tagged(tag).len()), [3, 1, 1]);
    assert_says(tagged("testsuite")[0].attribute("name").unwrap(), &[plugin.to_str().unwrap()]);

    // The line for running the case again works in a shell.
    let rerun = ran.stdout.lines().find_map(|line| line.split_once("rerun: weft")).unwrap().1;
    let script = format!("'{}' {rerun}", weft_testing::program().display());
    let again = run(clean("sh").args(["-c", &script]).env("FAULT", "thread-leak")).exits(1);
    assert_says(&again.stdout, &["0 passed, 1 failed"]);
}
