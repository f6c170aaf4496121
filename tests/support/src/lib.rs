//! What Weft's tests share. They load what `make` ships, not a debug build of it.

pub mod delay_line;
pub mod footprint;
pub mod hosts;
pub mod nic;
pub mod simulation;
pub mod traffic;

mod guest;

pub use guest::in_guest;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The root of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is two levels down")
}

/// A file under `dist/`, or under the folder of another build that `TEST_DIST` names.
pub fn shipped(relative: &str) -> PathBuf {
    let path = env::var_os("TEST_DIST").map_or(root().join("dist"), PathBuf::from).join(relative);
    assert!(path.exists(), "{} is missing: run make", path.display());
    path
}

/// The shipped plugin.
pub fn library() -> PathBuf {
    shipped("lib/libnccl-net-weft.so")
}

/// The shipped `weft` program.
pub fn program() -> PathBuf {
    shipped("bin/weft")
}

/// What runs programs that are built for the test's own architecture, if the host cannot.
pub fn emulator() -> Option<PathBuf> {
    env::var_os("TEST_EMULATOR").map(PathBuf::from)
}

/// One of the plugins that Cargo builds as examples.
pub fn example_plugin(name: &str) -> PathBuf {
    let test = env::current_exe().expect("the test's own path");
    let path = test.with_file_name(format!("../examples/lib{name}.so"));
    assert!(path.exists(), "{} is missing: run cargo build --examples", path.display());
    path
}

/// Fails unless the checked-in file at `relative` holds `expected`. Under `make generate`, writes it.
pub fn assert_generated(relative: &str, expected: &str) {
    let path = root().join(relative);
    if env::var_os("REGENERATE").is_some() {
        fs::write(&path, expected).expect("writing the generated file");
    }
    let found = fs::read_to_string(&path).unwrap_or_default();
    assert!(found == expected, "{relative} is stale: run make generate");
}

/// Fails unless `text` holds each of `phrases`.
#[track_caller]
pub fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

/// Builds the C file `source` into the shared `library`. The compiler runs in the source's folder.
pub fn build_library(source: &Path, library: &Path, options: &[impl AsRef<OsStr>]) {
    let mut cc = Command::new("cc");
    cc.current_dir(source.parent().expect("the source is a file"));
    cc.args(["-Wall", "-Werror", "-shared", "-fPIC", "-o"]).args([library, source]).args(options);
    let built = cc.output().expect("running cc");
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
}

/// Copies a program. A file that this process had open for writing could still be open in another
/// test's child, and then could not be run.
pub fn copy_program(from: &Path, to: &Path) {
    let status = Command::new("cp").args([from, to]).status().expect("running cp");
    assert!(status.success(), "cannot copy {} to {}", from.display(), to.display());
}

/// Open MPI's launcher, for `ranks` local processes. Use it within [`hosts::isolated`].
pub fn mpirun(ranks: usize) -> Command {
    let mut command = Command::new("mpirun");
    command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
    // Two launchers race to create and remove the session folder that they would share.
    let session = env::temp_dir().join(format!("weft-mpi-{}", std::process::id()));
    command.args(["--mca", "orte_top_session_dir"]).arg(session);
    command.args(["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]);
    command.args(["--mca", "mpi_yield_when_idle", "1", "-n", &ranks.to_string()]);
    command
}

/// The path of a key file in `folder`, whose secret is all `digit`.
pub fn key_file(folder: &str, digit: char) -> String {
    use std::io::Write;
    use std::os::unix::fs::OpenOptionsExt;
    let path = format!("{folder}/key-{digit}");
    // It is never truncated, so a test that reads it meanwhile finds it whole.
    let mut options = std::fs::File::options();
    let file = options.write(true).create(true).truncate(false).mode(0o600).open(&path);
    let secret = digit.to_string().repeat(64);
    file.and_then(|mut file| file.write_all(secret.as_bytes())).expect("writing a key file");
    path
}
