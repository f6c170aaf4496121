//! Runs programs against the kernel's real RDMA stack, in the guest of `tests/rigs/rxe-guest`.

use std::ffi::OsStr;
use std::process::Command;

/// A command that boots a guest with `devices` Soft-RoCE devices and runs `program` in it.
///
/// The guest sees the host's files, and its `NCCL_`, `WEFT_`, `FI_` and `UCX_` variables. Device
/// `rxeN` is cabled to the bridge port `swN`. A boot takes seconds, so give each one many checks.
pub fn in_guest(devices: usize, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(crate::root().join("tests/rigs/rxe-guest"));
    command.env("RXE_GUEST_DEVICES", devices.to_string()).arg(program);
    command
}
