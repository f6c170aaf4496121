//! `weft run`, completions and man pages.

use crate::support::*;
use std::fs;
use std::os::unix::process::ExitStatusExt;

#[test]
fn the_command_gets_the_variables_and_gives_its_status() {
    let script = "echo $NCCL_NET_PLUGIN $NCCL_NET $NCCL_NET_PLUGIN_REF_COUNT $0; exit 7";
    let ran = run(weft("run sh -c").args([script, "--json"]).env("NCCL_NET", "IB")).exits(7);
    assert_eq!(ran.stdout, format!("{} weft 1 --json\n", weft_testing::library().display()));
    assert_says(&run(&mut weft("run -- no-such-command")).exits(127).stderr, &["no-such-command"]);
    run(&mut weft("run -- /")).exits(126);
}

#[test]
fn warnings_are_shown_unless_the_user_chose_a_level() {
    let level = |name: &str, value: &std::ffi::OsStr| {
        run(weft("run sh -c").arg("echo $NCCL_DEBUG").env(name, value)).exits(0).stdout
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(level("NCCL_CONF_FILE", file.path().as_ref()), "WARN\n");
    assert_eq!(level("NCCL_DEBUG", "INFO".as_ref()), "INFO\n");
    // The environment would override the file.
    fs::write(&file, "# Ours\r\nNCCL_DEBUG=INFO\r\n").unwrap();
    assert_eq!(level("NCCL_CONF_FILE", file.path().as_ref()), "\n");
}

#[test]
fn collnet_is_enabled_unless_the_user_has_chosen() {
    let enabled = |name: &str, value: &std::ffi::OsStr| {
        run(weft("run sh -c").arg("echo $NCCL_COLLNET_ENABLE").env(name, value)).exits(0).stdout
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(enabled("NCCL_CONF_FILE", file.path().as_ref()), "1\n");
    assert_eq!(enabled("NCCL_COLLNET_ENABLE", "0".as_ref()), "0\n");
    fs::write(&file, "NCCL_COLLNET_ENABLE=0\n").unwrap();
    assert_eq!(enabled("NCCL_CONF_FILE", file.path().as_ref()), "\n");
}

#[test]
fn the_command_takes_over_the_process_and_so_its_signals() {
    let mut running = Running::start(weft("run -- sh -c").arg("echo $$"));
    let pid = running.child().id();
    assert_eq!(running.finish().stdout.trim(), pid.to_string());
    // Rust ignores this signal in its own programs, which the command must not inherit.
    let status = weft("run -- sh -c").arg("kill -PIPE $$").status().unwrap();
    assert_eq!(status.signal(), Some(libc::SIGPIPE));
}

#[test]
fn the_library_is_found_wherever_the_program_is_installed() {
    let prefix = tempfile::tempdir().unwrap();
    let [bin, lib64, link] = ["bin", "lib64", "link"].map(|name| prefix.path().join(name));
    [&bin, &lib64].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    weft_testing::copy_program(&weft_testing::program(), &bin);
    std::os::unix::fs::symlink(bin.join("weft"), &link).unwrap();
    let show = || run(clean(&link).args(["run", "--json", "--", "false"]));
    assert_says(&show().exits(2).stderr, &["libnccl-net-weft.so is not in", "pip install"]);

    let library = lib64.join("libnccl-net-weft.so");
    fs::write(&library, "").unwrap();
    assert_eq!(show().exits(0).json()["environment"]["NCCL_NET_PLUGIN"], library.to_str().unwrap());
}

#[test]
fn bash_completes_a_flag() {
    let script = "source <(\"$0\" completions bash); COMP_WORDS=(weft check --ju); COMP_CWORD=2; \
                  _weft weft --ju check; echo ${COMPREPLY[@]}";
    let ran = run(clean("bash").args(["-c", script]).arg(weft_testing::program())).exits(0);
    assert_eq!(ran.stdout, "--junit\n");
}

#[test]
fn each_command_gets_a_man_page() {
    let scratch = tempfile::tempdir().unwrap();
    let directory = scratch.path().join("man/man1");
    run(weft("man").arg(&directory)).exits(0);
    let page = |name| fs::read_to_string(directory.join(name)).unwrap();
    assert_says(&page("weft.1"), &["weft\\-bench(1)"]);
    assert_says(&page("weft-run.1"), &["NCCL_NET_PLUGIN", "torchrun"]);
    assert_says(&run(weft("man").arg(directory.join("weft.1"))).exits(2).stderr, &["cannot write"]);
}

#[test]
fn the_command_inherits_whether_sigpipe_is_ignored() {
    for (trap, expected) in [("trap '' PIPE", true), ("true", false)] {
        let script = format!("{trap}; exec \"$0\" run -- grep SigIgn /proc/self/status");
        let line =
            run(clean("sh").args(["-c", &script]).arg(weft_testing::program())).exits(0).stdout;
        let mask = u64::from_str_radix(line.split_whitespace().last().unwrap(), 16).unwrap();
        assert_eq!(mask >> (libc::SIGPIPE - 1) & 1 == 1, expected);
    }
}
