//! What needs a NIC or a GPU. Stand-ins play the hardware's part on top of the system's libraries;
//! their headers say how.

mod cards;
mod defaults;
mod flushing;
mod gpu;
mod providers;
mod rccl;

use crate::alone_under;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};
use weft_testing::hosts::role;

const SIMPLE: (&str, &str) = ("NCCL_PROTO", "Simple");

fn folder() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-ins")
}

fn build() {
    let (source, out) = (weft_testing::root().join("tests/fabrics/stand-ins"), folder());
    for (name, file, options) in [
        ("cuda.c", "cuda/libcuda.so.1", &[][..]),
        ("fabric.c", "lib/libfabric.so.1", &["-Wl,--version-script=fabric.map"]),
        ("ucp.c", "lib/libucp.so.0", &["-Wl,--no-as-needed", "-lucp", "-luct"]),
    ] {
        fs::create_dir_all(out.join(file).parent().unwrap()).unwrap();
        weft_testing::build_library(&source.join(name), &out.join(file), options);
    }
}

/// Runs `test` alone, with the stand-ins in place of all three libraries.
fn with_stand_ins(transport: &[(&str, &str)], test: impl FnOnce()) {
    with_stand_ins_under(&[], transport, test);
}

/// The same, in a process that `launcher` starts.
fn with_stand_ins_under(launcher: &[&str], transport: &[(&str, &str)], test: impl FnOnce()) {
    static BUILT: OnceLock<()> = OnceLock::new();
    if role().is_none() {
        BUILT.get_or_init(build);
    }
    let (prefix, driver) = (folder(), folder().join("cuda"));
    let (prefix, driver) = (prefix.to_str().unwrap(), driver.to_str().unwrap());
    let paths = [
        ("WEFT_LIBFABRIC_PREFIX", prefix),
        ("WEFT_UCX_PREFIX", prefix),
        ("LD_LIBRARY_PATH", driver),
    ];
    alone_under(launcher, &[transport, &paths].concat(), test);
}

fn log_path() -> PathBuf {
    folder().join(format!("{}.log", std::process::id()))
}

/// Tells the stand-ins what to be.
fn pretend(traits: &str) {
    // SAFETY: the test is alone in its process, and has no transport open.
    unsafe {
        env::set_var("STAND_IN", traits);
        env::set_var("STAND_IN_LOG", log_path());
    }
    take_log();
}

/// The calls that the stand-ins have seen since the last look.
fn take_log() -> String {
    let log = fs::read_to_string(log_path()).unwrap_or_default();
    let _ = fs::remove_file(log_path());
    log
}
