//! Finding a plugin, and explaining a file that is none.

use crate::support::*;
use std::fs;

#[test]
fn a_file_that_cannot_be_used_is_a_loading_error_that_says_why() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name| folder.path().join(name);
    fs::write(file("notes.so"), "these are notes, and no library; ".repeat(9)).unwrap();
    let unresolved = "extern int absent; void *ncclNetPlugin_v8[19] = {&absent};";
    for (plugin, cause) in [
        (file("absent.so"), "absent.so is not found"),
        ("absent".into(), "absent or libnccl-net-absent.so is not found"),
        (file("notes.so"), "is not a shared library"),
        (folder.path().into(), "is not a shared library"),
        (compile(&file("other.so"), "int other;", &[]), "is not an NCCL net plugin"),
        (outdated(folder.path()), "exports only ABI v4, older than v6"),
        (needy(folder.path()), "needs the library libgone.so"),
        (compile(&file("unresolved.so"), unresolved, &[]), "undefined symbol: absent"),
        (compile(&file("empty.so"), "void *ncclNetPlugin_v8[19];", &[]), "init is NULL"),
    ] {
        for command in ["check --json --plugin", "bench --json --plugin"] {
            let ran = run(weft(command).arg(&plugin)).exits(2);
            assert_says(&ran.stderr, &[cause]);
            assert_says(ran.json()["error"].as_str().unwrap(), &[cause]);
        }
    }
}

#[test]
fn a_failed_init_shows_the_plugins_warning_and_a_crashed_one_its_signal() {
    let failed = run(&mut weft_on("init-fails", "check")).exits(2);
    assert_says(&failed.stderr, &["init returned ncclSystemError", "no card in slot 7"]);
    for command in ["check --json", "bench --json", "collective all-reduce --json"] {
        let crashed = run(&mut weft_on("init-crashes", command)).exits(2);
        assert_says(crashed.json()["error"].as_str().unwrap(), &["signal 6", "calling init"]);
    }
}

#[test]
fn a_plugin_that_never_finishes_loading_is_given_up() {
    let folder = tempfile::tempdir().unwrap();
    let source = "#include <unistd.h>\n__attribute__((constructor)) void f(void) { pause(); }";
    let stuck = compile(&folder.path().join("stuck.so"), source, &[]);
    let start =
        |command| Running::start(weft(command).args(["--timeout=1s", "--plugin"]).arg(&stuck));
    for running in ["check", "bench", "collective all-reduce"].map(start) {
        assert_says(&running.finish().exits(2).stderr, &["hung", "while loading"]);
    }
}

#[test]
fn the_other_local_processes_understand_arguments_after_two_dashes() {
    run(&mut weft("bench -e 8 --time 1ms --rounds 1 --")).exits(0);
    run(&mut weft("collective -e 8 -- all-reduce")).exits(0);
}

#[test]
fn a_bare_name_is_found_as_nccl_finds_it() {
    let mut check = weft("check --json --case message --plugin faulty");
    let report = run(check.env("LD_LIBRARY_PATH", faulty().parent().unwrap())).exits(0).json();
    assert_eq!(report["subject"]["path"], faulty().to_str().unwrap());
    assert_eq!(report["subject"]["abi"], 11);
}

/// An empty entry of `LD_LIBRARY_PATH` means the current folder, which may hold a checkout.
#[test]
fn a_folder_or_a_program_of_the_same_name_does_not_hide_a_plugin() {
    let [with_folder, with_program] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    fs::create_dir(with_folder.path().join("faulty")).unwrap();
    fs::write(with_program.path().join("faulty"), "#!/bin/sh\n".repeat(20)).unwrap();
    for first in [with_folder.path(), with_program.path()] {
        let path = std::env::join_paths([first, faulty().parent().unwrap()]).unwrap();
        let mut check = weft("check --json --case message --plugin faulty");
        let report = run(check.env("LD_LIBRARY_PATH", path)).exits(0).json();
        assert_eq!(report["subject"]["path"], faulty().to_str().unwrap());
    }
}

#[test]
fn wrong_arguments_are_usage_errors_that_name_the_choices() {
    for (arguments, cause) in [
        ("check --abi 8", "has no ABI v8; choose among v11"),
        ("check --abi 5", "expected 6 to 12"),
        ("check --case nonsense", "nonsense"),
        ("check --transport tcp", "one --plugin or one --transport"),
        ("check --peer-device 2", "no device 2, only 0 (first), 1 (second)"),
        ("check --junit /proc/nowhere/x.xml", "cannot write /proc/nowhere/x.xml"),
        ("bench --device 2", "no device 2"),
        ("bench -b 2K -e 1K", "above -e"),
        ("bench --csv a --html a", "the same file"),
        ("bench --peer-device 99", "99"),
        ("bench -e 2G", "a size from 0 to 1GiB"),
        ("bench -f 1", "a number from 2"),
        ("bench --depth 0", "a number from 1 to 32"),
        ("bench -e 1G -f 2 --connections 256", "of this host's memory"),
        ("bench --transport pigeon", "tcp"),
    ] {
        assert_says(&run(&mut weft_on("", arguments)).exits(2).stderr, &[cause]);
    }
}

#[test]
fn an_argument_that_does_not_parse_still_gets_its_json_document() {
    let ran = run(&mut weft("bench --json -e x")).exits(2);
    assert_says(ran.json()["error"].as_str().unwrap(), &["invalid value 'x'", "a size"]);
    assert_eq!(run(&mut weft("bench -e x")).exits(2).stdout, "");
}
