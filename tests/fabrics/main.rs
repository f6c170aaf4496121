//! The libfabric and UCX transports, on the real libraries unless a test says otherwise.
//!
//! `TEST_PREFIX` names another installation of both, as `make test-conda` does.

mod choosing;
mod conformance;
#[allow(dead_code, reason = "the tests of the ABI use the rest")]
#[path = "../abi/driver.rs"]
mod driver;
mod footprint;
mod hardware;
mod layout;
mod verbs_provider;

use std::process::{Command, Output};
use weft_core::transport::Transport;
use weft_core::{Env, Report, Result};
use weft_testing::hosts::{end_if_hung, rerun, role};

type Settings = &'static [(&'static str, &'static str)];

const LIBFABRIC: (&str, &str) = ("WEFT_TRANSPORT", "libfabric");
const RXM: Settings = &[LIBFABRIC, ("FI_PROVIDER", "tcp;ofi_rxm")];
/// A provider with no layer above it.
const NET: Settings = &[LIBFABRIC, ("FI_PROVIDER", "net")];
const NET_RMA: Settings = &[LIBFABRIC, ("FI_PROVIDER", "net"), ("WEFT_LIBFABRIC_TRANSFER", "rma")];
/// Strings for addresses, a long inject size, and no connections.
const SHM: Settings = &[LIBFABRIC, ("FI_PROVIDER", "shm")];
const UCX: Settings = &[("WEFT_TRANSPORT", "ucx"), ("UCX_TLS", "tcp")];
const VERBS_RXM: Settings = &[LIBFABRIC, ("FI_PROVIDER", "verbs;ofi_rxm")];
/// Soft-RoCE repeats an event that a card raises once, and UCX asserts that it does not.
const UCX_RC: Settings = &[UCX[0], ("UCX_TLS", "rc"), ("UCX_IB_ASYNC_EVENTS", "n")];

/// Declares a test of `$body` for each of the named stacks.
macro_rules! for_each {
    ($body:ident: $($(#[$mark:meta])? $name:ident = $settings:expr),+) => {
        mod $body {
            $(#[test] $(#[$mark])? fn $name() { super::$body($settings) })+
        }
    };
}
pub(crate) use for_each;

/// Gives `command` these settings, over loopback, and none of the user's.
fn configure<'a>(command: &'a mut Command, settings: &[(&str, &str)]) -> &'a mut Command {
    let is_setting =
        |name: &str| ["NCCL_", "WEFT_", "FI_", "UCX_"].iter().any(|p| name.starts_with(p));
    for (name, _) in std::env::vars().filter(|(name, _)| is_setting(name)) {
        command.env_remove(name);
    }
    command.env("NCCL_SOCKET_IFNAME", "=lo").envs(settings.iter().copied());
    if let Some(prefix) = std::env::var_os("TEST_PREFIX") {
        command.env("WEFT_LIBFABRIC_PREFIX", &prefix).env("WEFT_UCX_PREFIX", &prefix);
        // In libfabric 2, `net` has taken the place of `tcp`.
        if settings.contains(&NET[1]) {
            command.env("FI_PROVIDER", "tcp");
        }
    }
    command
}

/// Runs a command that must succeed, and returns all that it printed.
fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let text = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(status.success(), "{command:?}: {status}\n{text}");
    text
}

/// Runs the calling test in a process of its own, since both libraries read their settings once.
fn alone(settings: &[(&str, &str)], test: impl FnOnce()) {
    alone_under(&[], settings, test);
}

/// The same, in a process that `launcher` starts.
fn alone_under(launcher: &[&str], settings: &[(&str, &str)], test: impl FnOnce()) {
    match role() {
        Some(_) => {
            end_if_hung();
            test()
        }
        None => {
            assert!(
                succeed(configure(&mut rerun(launcher, "alone"), settings)).contains("1 passed")
            )
        }
    }
}

/// Opens the linked transport, with `extra` settings of Weft's, and gives its report as text.
fn open(extra: &[(&str, &str)]) -> (Result<Box<dyn Transport>>, String) {
    let env = extra.iter().fold(Env::capture(), |env, (name, value)| env.with(name, value));
    let mut report = Report::default();
    let transport = weft_bundle::open(&env, &mut report);
    (transport, report.findings().iter().map(|finding| format!("{finding}\n")).collect())
}
