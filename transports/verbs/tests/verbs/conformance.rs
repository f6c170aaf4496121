//! The conformance suite on the software NIC, which also checks every key, queue depth and grant.

use crate::stand_in::Host;
use crate::{assert_says, output_of};
use std::process::Command;
use std::time::Duration;
use weft_conformance::{Options, Outcome, Subject, cases};
use weft_core::MemoryKind;
use weft_testing::hosts::isolated_with;

/// It watches a buffer fill, as a GPU does under LL, so it needs writes that show with no flush.
const POLLING: &str = "polled-buffer";

fn check(host: &Host) -> String {
    let mut check = host.command(weft_testing::program());
    check.args(["check", "--strict", "--timeout", "30s", "--max-bytes", "1M", "--plugin"]);
    output_of(check.arg(weft_testing::library()).env_remove("STAND_IN_JOURNAL"))
}

#[test]
fn infiniband_conforms() {
    assert_says(&check(&Host::with_one_card()), &["mlx5_0 to mlx5_0"]);
}

/// Two RoCE ports whose cards take the suite's buffers for GPU memory.
fn with_gpu(command: &mut Command, modes: &str) {
    let host = Host::bare().roce("a", 0, &["::ffff:10.0.0.1"]).roce("b", 0, &["::ffff:10.0.0.2"]);
    let host = host.gpu();
    host.configure(command).env("STAND_IN_GPU", modes).env("NCCL_SOCKET_IFNAME", "=lo");
}

fn run_on_gpu_memory(name: &str) -> Outcome {
    let (library, mut options) = (weft_testing::library(), Options::default());
    (options.memory, options.max_bytes) = (MemoryKind::Cuda, 1 << 20);
    options.timeout = Duration::from_secs(30);
    // SAFETY: it is our own plugin.
    let subject = unsafe { Subject::plugin(library.as_os_str(), None) };
    cases().find(|case| case.name == name).unwrap().run(&subject, &options, &|_step| {})
}

#[test]
fn gpu_memory_conforms_while_writes_show_only_after_a_flush() {
    isolated_with(
        |command| with_gpu(command, "peermem mapped"),
        || {
            for case in cases().filter(|case| !case.needs_own_process && case.name != POLLING) {
                assert_eq!(run_on_gpu_memory(case.name), Outcome::Passed, "{}", case.name);
            }
        },
    );
}

#[test]
fn gpu_memory_can_be_polled_where_writes_need_no_flush() {
    isolated_with(
        |command| with_gpu(command, "peermem mapped ordered"),
        || assert_eq!(run_on_gpu_memory(POLLING), Outcome::Passed),
    );
}

#[test]
fn gpu_memory_is_stale_without_the_flush() {
    isolated_with(
        |command| with_gpu(command.env("NCCL_GDR_FLUSH_DISABLE", "1"), "peermem mapped"),
        || assert_says(&format!("{:?}", run_on_gpu_memory("message")), &["had not arrived"]),
    );
}
