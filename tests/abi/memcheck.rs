//! The shipped library under Valgrind's Memcheck. `make valgrind` runs only these.

use crate::driver::{self, NEWEST, output};
use std::process::Command;

const FOUND_AN_ERROR: i32 = 99;
const CASES: [&str; 6] =
    ["registration-race", "aborts", "abrupt-closes", "sizes", "oversize", "overlap"];

fn memcheck(case: &str, workers: &str) -> Command {
    let driver = driver::case(&weft_testing::library(), NEWEST, case);
    let mut valgrind = Command::new("valgrind");
    valgrind.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    valgrind.envs(driver.get_envs().filter_map(|(name, value)| Some((name, value?))));
    // Valgrind runs one thread at a time, and by default one that spins starves the rest.
    valgrind.args(["--quiet", "--fair-sched=yes", "--exit-on-first-error=yes"]);
    valgrind.args(["--leak-check=full", "--show-leak-kinds=definite,indirect"]);
    valgrind.arg("--errors-for-leak-kinds=definite,indirect");
    // Freed memory must stay unused for long enough that a late access still hits it.
    valgrind.args(["--freelist-vol=200000000", &format!("--error-exitcode={FOUND_AN_ERROR}")]);
    valgrind.arg(driver.get_program()).args(driver.get_args()).env("WEFT_TCP_WORKERS", workers);
    valgrind
}

fn is_clean(workers: &str) {
    for case in CASES {
        output(&mut memcheck(case, workers));
    }
    let control = memcheck("frees-too-early", workers).output().unwrap();
    let report = String::from_utf8_lossy(&control.stderr);
    assert!(control.status.code() == Some(FOUND_AN_ERROR) && report.contains("free'd"), "{report}");
}

#[test]
fn the_library_is_clean_without_workers() {
    is_clean("0");
}

#[test]
fn the_library_is_clean_with_workers() {
    is_clean("2");
}
