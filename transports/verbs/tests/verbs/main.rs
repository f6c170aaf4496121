//! The verbs transport, on the kernel's Soft-RoCE in a guest and on the software NIC.
#![allow(clippy::print_stdout)]

mod conformance;
mod cost;
mod crowded;
mod data_direct;
mod described;
mod fallback;
mod faults;
mod gpu;
mod guest;
mod hosts;
mod layout;
mod network;
mod registration;
mod stand_in;

use std::process::Command;
use weft_testing::assert_says;

/// All that `command` prints. It must succeed.
fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} ended with {}:\n{text}", output.status);
    text
}
