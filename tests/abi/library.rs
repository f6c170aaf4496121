//! The shipped file itself: what it exports and what it needs.

use crate::driver::{self, NEWEST, VERSIONS, lines_with, output};
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::{self, Command};
use weft_testing::library;

fn inspect(tool: &str, arguments: &[&str], file: &Path) -> String {
    output(Command::new(tool).env("LC_ALL", "C").args(arguments).arg(file))
}

#[test]
fn it_exports_the_net_and_collnet_tables_the_tuner_and_the_env_plugin_and_nothing_else() {
    let symbols = inspect("nm", &["--dynamic", "--defined-only"], &library());
    let exported: BTreeSet<_> = symbols
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(_, symbol)| symbol.to_owned())
        .collect();
    let tables = VERSIONS.map(|version| format!("D ncclNetPlugin_v{version}"));
    let tables = tables.chain([11, 12].map(|version| format!("D ncclCollNetPlugin_v{version}")));
    let others = [
        "i ncclTunerPlugin_v5",
        "i ncclTunerPlugin_v6",
        "D ncclEnvPlugin_v1",
        "D ncclEnvPlugin_v2",
    ];
    assert_eq!(exported, tables.chain(others.map(Into::into)).collect());
}

#[test]
fn it_links_only_the_c_runtime_and_cannot_be_unloaded() {
    let dynamic = inspect("readelf", &["--dynamic"], &library());
    let runtime =
        ["[libc.so", "[libm.so", "[libdl.so", "[libpthread.so", "[libgcc_s.so", "[ld-linux"];
    let needed = lines_with(&dynamic, "(NEEDED)");
    assert!(!needed.is_empty(), "{dynamic}");
    for line in needed {
        assert!(runtime.iter().any(|part| line.contains(part)), "{line}");
    }
    assert!(dynamic.contains("NODELETE"), "{dynamic}");
    assert!(dynamic.contains("soname: [libnccl-net-weft.so]"), "{dynamic}");
}

#[test]
fn it_is_found_by_its_file_name_on_the_library_path() {
    let mut case = driver::case(Path::new("libnccl-net-weft.so"), NEWEST, "overlap");
    output(case.env("LD_LIBRARY_PATH", library().parent().unwrap()));
}

/// The root has no CUDA, verbs, libfabric or UCX, no unversioned library, no /proc and no /sys.
#[test]
fn it_carries_traffic_in_a_root_that_holds_only_the_c_runtime() {
    let root = driver::scratch().join(format!("bare-root-{}", process::id()));
    let place = |from: &Path, to: &str| {
        let to = root.join(to.trim_start_matches('/'));
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        weft_testing::copy_program(from, &to);
    };
    for (file, name) in [(driver::executable(NEWEST), "driver"), (&library(), "plugin.so")] {
        place(file, name);
        let loaded = inspect("ldd", &[], file);
        for path in loaded.split_whitespace().filter(|word| word.starts_with('/')) {
            place(Path::new(path), path);
        }
    }
    let mut bare = Command::new("/usr/bin/unshare");
    // SAFETY: `geteuid` has no preconditions.
    if unsafe { libc::geteuid() } != 0 {
        bare.arg("--map-root-user");
    }
    bare.arg("--root").arg(&root).args(["/driver", "/plugin.so", "sizes"]);
    let log = output(bare.env_clear().env("NCCL_SOCKET_IFNAME", "lo"));
    fs::remove_dir_all(root).unwrap();
    assert!(!log.contains("WARN"), "{log}");
    let devices = log.lines().filter_map(|line| line.strip_prefix("device "));
    assert_eq!(devices.filter(|name| name.contains("lo")).count(), 1, "{log}");
}
