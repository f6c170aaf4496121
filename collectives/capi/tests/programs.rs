//! C programs linked with the shipped `libweft.so`, under Open MPI's `mpirun`.

use std::path::{Path, PathBuf};
use std::process::Command;
use weft_testing::hosts::isolated;
use weft_testing::{mpirun, root, shipped};

#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{command:?}: {stdout}{stderr}");
    stdout
}

fn compile(compiler: &str, source: &str) -> PathBuf {
    let source = root().join("collectives").join(source);
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(source.file_stem().unwrap());
    let mut command = Command::new(compiler);
    command.args(["-std=c99", "-O1", "-Wall", "-Werror", "-o"]).args([&program, &source]);
    command.arg("-I").arg(shipped("include")).arg("-L").arg(shipped("lib")).arg("-lweft");
    output(command.arg(format!("-Wl,-rpath,{}", shipped("lib").display())));
    program
}

#[test]
fn the_example_runs() {
    isolated(|| {
        let program = compile("gcc", "examples/average.c");
        assert_eq!(output(mpirun(4).arg(program)), "the average of 4 ranks is 1.5\n");
    });
}

#[test]
fn results_agree_with_open_mpi() {
    isolated(|| {
        let program = compile("mpicc", "capi/tests/against_mpi.c");
        let printed = output(mpirun(3).arg(program).env("CUDA_VISIBLE_DEVICES", "-1"));
        assert_eq!(printed, "256 results agree\n");
    });
}

#[test]
fn the_library_exports_what_the_header_declares_and_no_more() {
    let header = std::fs::read_to_string(shipped("include/weft.h")).unwrap();
    let code = header.lines().filter(|line| !line.starts_with(['/', ' ', '#']));
    let mut declared: Vec<_> =
        code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next()).collect();
    declared.sort_unstable();
    let library = shipped("lib/libweft.so");
    let symbols =
        output(Command::new("nm").args(["-Dj", "--defined-only"]).arg(&library).env("LC_ALL", "C"));
    assert_eq!(symbols.lines().collect::<Vec<_>>(), declared);
    let dynamic = output(Command::new("readelf").arg("-d").arg(library));
    assert!(dynamic.contains("[libweft.so.0]") && !dynamic.contains("cuda"), "{dynamic}");
}
