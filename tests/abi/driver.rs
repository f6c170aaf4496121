//! Builds and runs the C driver.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::OnceLock;
use std::{env, fs};

pub const VERSIONS: RangeInclusive<usize> = 6..=12;
pub const NEWEST: usize = *VERSIONS.end();

pub fn scratch() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR"))
}

/// The C compiler, set to build files in `c/` against our header.
pub fn compiler() -> Command {
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    cc.current_dir(weft_testing::root().join("tests/abi/c"));
    cc.args(["-Wall", "-Wextra", "-Werror", "-I.", "-I../../../include"]);
    cc
}

/// The driver for one version of the ABI.
pub fn executable(version: usize) -> &'static Path {
    static BUILT: [OnceLock<PathBuf>; NEWEST + 1] = [const { OnceLock::new() }; _];
    BUILT[version].get_or_init(|| {
        let path = scratch().join(format!("driver-v{version}"));
        // Another test process may be running the last one built.
        let fresh = path.with_extension(process::id().to_string());
        let mut cc = compiler();
        cc.args(["-std=gnu2x", "-D_GNU_SOURCE", &format!("-DVERSION={version}")]);
        cc.args(["host.c", "traffic.c", "process.c", "shim.c", "teardown.c"]);
        cc.args(["-pthread", "-ldl", "-o"]);
        output(cc.arg(&fresh));
        fs::rename(fresh, &path).unwrap();
        path
    })
}

/// One case, with no setting but that traffic stays on loopback.
pub fn case(plugin: &Path, version: usize, name: &str) -> Command {
    let mut driver = Command::new(executable(version));
    driver.arg(plugin).arg(name).env_clear().env("NCCL_SOCKET_IFNAME", "lo");
    driver
}

/// The standard output of a command, which must succeed and leave standard error empty.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let clean = output.status.success() && stderr.is_empty();
    assert!(clean, "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}

/// The lines of `log` that contain `text`.
pub fn lines_with<'a>(log: &'a str, text: &str) -> Vec<&'a str> {
    log.lines().filter(|line| line.contains(text)).collect()
}
