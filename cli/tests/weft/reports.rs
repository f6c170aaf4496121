//! Reports reach wherever they are sent, and replace nothing else.

use crate::support::*;
use std::fs::{self, File};
use std::process::Command;

fn bench(more: &str) -> Command {
    weft(&format!("bench -b 8 -e 8 --time 1ms --rounds 1 {more}"))
}

#[test]
fn a_report_on_stdout_replaces_the_answer_and_spares_the_log() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("job.log");
    fs::write(&log, "earlier\n").unwrap();
    let logged = |mut command: Command| {
        run(command.stderr(File::options().append(true).open(&log).unwrap())).exits(0).stdout
    };
    for name in ["-", "/dev/stdout"] {
        assert_eq!(logged(bench(&format!("--csv {name}"))).lines().count(), 2);
        assert!(logged(weft(&format!("check --case message --junit {name}"))).starts_with('<'));
        for rival in ["--json", "--html -"] {
            let refused = run(&mut bench(&format!("--csv {name} {rival}"))).exits(2);
            assert_says(&refused.stderr, &["only one of"]);
        }
    }
    logged(bench("--csv /dev/stderr"));
    let log = fs::read_to_string(log).unwrap();
    assert!(log.starts_with("earlier\n") && log.lines().count() == 3, "{log}");
}

#[test]
fn a_report_reaches_a_descriptor_that_the_shell_has_redirected() {
    let folder = tempfile::tempdir().unwrap();
    let bench = "\"$0\" bench -b 8 -e 8 --time 1ms --rounds 1 --csv";
    for script in [
        format!("{bench} /dev/stderr >log 2>&1 && cat log"),
        format!("exec 3<>gone; rm gone; {bench} /dev/fd/3 && cat <&3"),
    ] {
        let mut shell = clean("sh");
        shell.args(["-c", &script]).arg(weft_testing::program()).current_dir(&folder);
        assert_says(&run(&mut shell).exits(0).stdout, &["Latency is half a round trip", ",wrong"]);
    }
}

#[test]
fn a_report_reaches_the_reader_of_a_named_pipe() {
    let folder = tempfile::tempdir().unwrap();
    run(clean("mkfifo").arg("pipe").current_dir(&folder)).exits(0);
    let reader = Running::start(clean("cat").arg("pipe").current_dir(&folder));
    let writer = Running::start(bench("--csv pipe").current_dir(&folder));
    assert_eq!(reader.finish().stdout.lines().count(), 2);
    writer.finish().exits(0);
}

#[test]
fn one_report_never_costs_another() {
    let folder = tempfile::tempdir().unwrap();
    let within = |more| run(bench(more).current_dir(&folder)).exits(2).stderr;
    assert_says(&within("--csv report --html ./report"), &["the same file"]);
    assert!(!folder.path().join("report").exists());
    assert_says(&within("--csv /dev/full --html report"), &["cannot write /dev/full"]);
    assert_says(&fs::read_to_string(folder.path().join("report")).unwrap(), &["<svg"]);
}
