//! Every fault on every transport, through the shipped file's ABI and nothing else.
//!
//! A case runs two ranks, each a process on a test host of its own, and breaks the network between
//! them or the ranks themselves. Then it heals the fault, and watches the buffers.
//! docs/testing.md has the rules, and the variables that steer a run.
#![allow(clippy::print_stdout, clippy::print_stderr)]

mod cards;
mod cases;
mod job;
mod mix;
mod network;
mod orders;
mod process;
mod rank;
mod subject;
mod threads;

use libtest_mimic::{Arguments, Completion, Trial};
use std::env;
use std::process::{Command, ExitCode};
use subject::{SUBJECTS, Subject};
use weft_testing::hosts::{isolated, role};

/// Most of a case is waiting, so many can share two cores.
const AT_ONCE: usize = 8;

fn trials(subjects: impl Iterator<Item = &'static Subject> + Clone) -> Vec<Trial> {
    let pairs = cases::all().flat_map(|case| subjects.clone().map(move |subject| (case, subject)));
    let trial = |(case, subject): (&'static cases::Case, &'static Subject)| {
        Trial::ignorable_test(case.name_on(subject), move || {
            Ok(case.run(subject).map_or_else(Completion::ignored_with, |()| Completion::Completed))
        })
    };
    pairs.map(trial).collect()
}

/// Boots the guest, and runs this program in it with the same arguments.
fn run_in_guest() -> ExitCode {
    let mut guest: Command = weft_testing::in_guest(4, env::current_exe().unwrap());
    guest
        .args(env::args().skip(1))
        .env("RXE_GUEST_ENV", "TEST_.*")
        .env("RXE_GUEST_TIMEOUT", "3600");
    if guest.status().unwrap().success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn main() -> ExitCode {
    if role().as_deref() == Some("rank") {
        rank::serve();
    }
    let mut arguments = Arguments::from_args();
    if network::is_guest() {
        network::keep_hooks_patched();
        // The cases share the guest's four devices.
        arguments.test_threads = Some(1);
        let subjects = SUBJECTS.iter().filter(|subject| subject.needs_guest());
        return libtest_mimic::run(&arguments, trials(subjects)).exit_code();
    }
    if env::var_os("TEST_GUEST").is_some() {
        return run_in_guest();
    }
    arguments.test_threads.get_or_insert(AT_ONCE);
    isolated(|| libtest_mimic::run(&arguments, trials(SUBJECTS.iter())).exit_if_failed());
    ExitCode::SUCCESS
}
