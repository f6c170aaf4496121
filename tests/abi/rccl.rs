//! The shipped library under the C driver, loaded and called as RCCL does where it differs.

use crate::driver::{self, NEWEST, VERSIONS, lines_with, output};
use std::path::Path;
use std::process::Command;
use std::{fs, io};
use weft_testing::{assert_says, library};

const NAME: &str = "librccl-net-weft.so";

/// RCCL's search for `NCCL_NET_PLUGIN=weft`.
fn by_name(version: usize, case: &str) -> Command {
    let mut case = driver::case(Path::new(NAME), version, case);
    case.env("LD_LIBRARY_PATH", library().parent().unwrap());
    case
}

#[test]
fn it_moves_host_memory_under_rccls_name_and_rccls_calls() {
    for version in VERSIONS {
        let log = output(&mut by_name(version, "rccl"));
        assert_says(&log, &["reaches host memory only", "descriptor -1 is not a dma-buf"]);
    }
}

#[test]
fn no_link_makes_rccl_load_it_unasked() {
    let unasked = fs::symlink_metadata(library().with_file_name("librccl-net.so"));
    assert_eq!(unasked.unwrap_err().kind(), io::ErrorKind::NotFound);
}

/// The tuner's rules were measured under NCCL, and the speeds are scaled only for them.
#[test]
fn rccl_gets_no_tuner_and_true_speeds_by_name_and_by_path() {
    let outcome = |job: &mut Command| {
        let log = output(job.env("WEFT_TRANSPORT", "tcp"));
        [lines_with(&log, "speed "), lines_with(&log, "sees:")].concat().join(", ")
    };
    let by_path = || driver::case(&library(), NEWEST, "settings");
    let untuned = outcome(by_path().env("WEFT_TUNER", "off"));
    assert!(untuned.ends_with("sees:"), "{untuned}");
    assert_says(&outcome(&mut by_path()), &["sees: tuner"]);
    assert_eq!(outcome(&mut by_name(NEWEST, "settings")), untuned);

    let folder = tempfile::tempdir().unwrap();
    let (source, rccl) = (folder.path().join("empty.c"), folder.path().join("librccl.so.1"));
    fs::write(&source, "").unwrap();
    weft_testing::build_library(&source, &rccl, &[] as &[&str]);
    assert_eq!(outcome(by_path().env("LD_PRELOAD", rccl)), untuned);
}
