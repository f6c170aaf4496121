//! Each language's project, from its source to a failover.

use super::{connect, dmabuf_of, generate, tool, with_plugin};
use crate::support::{Running, assert_says, list, run, weft};
use serde_json::Value;
use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use weft_core::transport::Transport;
use weft_core::{DmaBuf, Memory};
use weft_testing::hosts::Host;
use weft_testing::traffic::until;

#[test]
fn a_rust_project_is_a_whole_plugin() {
    let build = |parent: &Path| {
        let project = generate(parent, "acme-rs", "");
        reuse_workspace_lock(&project);
        let plugin = build_and_package(&project, "acme-rs", reuse_target);
        let tree = run(tool("cargo", &project).args(["tree", "--prefix=none"])).exits(0).stdout;
        assert!(tree.contains("nccl-weft-kit") && !tree.contains("/transports/"), "{tree}");
        plugin
    };
    with_plugin(build, exercise);
}

#[test]
fn a_c_project_is_a_whole_plugin() {
    let build = |parent: &Path| {
        let project = generate(parent, "acme-c", "--lang c");
        build_and_package(&project, "acme-c", hide_rust)
    };
    with_plugin(build, exercise);
}

#[test]
fn an_old_rust_project_still_builds_and_passes_its_check() {
    let folder = tempfile::tempdir().unwrap();
    let project = copy_old_project(folder.path(), "old-rs");
    let kit = weft_testing::root().join("plugin-api/kit").canonicalize().unwrap();
    let dependency = format!("path = {}", Value::from(kit.to_str().unwrap()));
    let manifest = fs::read_to_string(project.join("Cargo.toml.in")).unwrap();
    fs::write(project.join("Cargo.toml"), manifest.replace("@KIT@", &dependency)).unwrap();
    reuse_workspace_lock(&project);
    make_test(&project, "old-rs", reuse_target);
}

#[test]
fn an_old_c_project_still_builds_and_passes_its_check() {
    let folder = tempfile::tempdir().unwrap();
    make_test(&copy_old_project(folder.path(), "old-c"), "old-c", hide_rust);
}

/// Copies into `parent` a project that an earlier `weft new` wrote.
fn copy_old_project(parent: &Path, name: &str) -> PathBuf {
    let stored = weft_testing::root().join("cli/tests/old-projects").join(name);
    run(tool("cp", parent).arg("-R").arg(stored).arg(".")).exits(0);
    parent.join(name)
}

/// Holds the project to the workspace's versions of its dependencies, which are downloaded already.
fn reuse_workspace_lock(project: &Path) {
    fs::copy(weft_testing::root().join("Cargo.lock"), project.join("Cargo.lock")).unwrap();
}

/// All Rust projects share one target directory, which lasts between runs.
fn reuse_target(command: &mut Command) {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("vendor");
    command.env("CARGO_TARGET_DIR", target).env("CARGO_INCREMENTAL", "0");
    command.env("PROFILE", "debug").env("CARGO_PROFILE_DEV_DEBUG", "false");
}

/// A C project must build with no Rust toolchain on the path.
fn hide_rust(command: &mut Command) {
    let weft = weft_testing::shipped("bin");
    command.env("PATH", format!("{}:/usr/bin:/bin", weft.display()));
}

fn make_test(project: &Path, name: &str, prepare: impl Fn(&mut Command)) {
    let mut make = tool("make", project);
    prepare(make.arg("test"));
    assert_check_passed(&run(&mut make).exits(0).stdout, name);
}

/// `log` must hold the report of a `weft check` that ran every case on the plugin `name`.
fn assert_check_passed(log: &str, name: &str) {
    assert_says(log, &[&format!("\n{name} from "), "ABI v12", " 0 failed, 0 skipped"]);
}

/// Returns the library from the project's Debian package.
fn build_and_package(project: &Path, name: &str, prepare: impl Fn(&mut Command)) -> PathBuf {
    let sources = fs::read_dir(project.join("src")).unwrap().map(|entry| entry.unwrap().path());
    let sources = sources.chain([project.join("build.rs")]).filter(|file| file.exists());
    let lines: usize = sources.map(|file| fs::read_to_string(file).unwrap().lines().count()).sum();
    assert!((100..=300).contains(&lines), "the vendor's own code has {lines} lines");

    // Packaging runs `make test`. The kit and `weft` are at hand, though not as packages.
    let mut package = tool("dpkg-buildpackage", project);
    prepare(package.args(["-b", "--no-sign", "--no-check-builddeps"]));
    let log = run(package.env("DEB_BUILD_OPTIONS", "noautodbgsym")).exits(0).stdout;
    assert_check_passed(&log, name);

    let unpack =
        format!("dpkg-deb --extract libnccl-net-{name}_0.1.0_*.deb root; ls root/usr/lib/*/*");
    let parent = project.parent().unwrap();
    let installed = run(tool("sh", parent).args(["-ec", &unpack])).exits(0).stdout;
    let (plugin, file) = (parent.join(installed.trim()), format!("libnccl-net-{name}.so"));
    assert!(plugin.ends_with(&file), "{installed}");

    let dynamic = run(tool("readelf", parent).arg("--dynamic").arg(&plugin)).exits(0).stdout;
    assert_says(&dynamic, &["NODELETE", &format!("[{file}]")]);
    assert!(!dynamic.contains("weft"), "{dynamic}");
    let symbols = tool("nm", project).args(["-C", &format!("build/{file}")]).output().unwrap();
    let symbols = String::from_utf8_lossy(&symbols.stdout);
    assert!(symbols.contains("ncclNetPlugin_v12") && !symbols.contains("weft_tcp"));
    plugin
}

fn exercise(plugin: &Path) {
    a_dmabuf_reaches_the_vendor(plugin);
    its_guids_are_this_host_s(plugin);
    it_stripes_and_outlives_a_device(plugin);
}

fn its_guids_are_this_host_s(plugin: &Path) {
    let (plugin, ..) = connect(plugin);
    let device = plugin.devices().remove(0);
    assert_eq!(device.guid, weft_core::guid_on_this_host(&device.name));
}

/// Only the vendor's code compares a range with the size of its dma-buf.
fn a_dmabuf_reaches_the_vendor(plugin: &Path) {
    let (_plugin, _sender, receiver) = connect(plugin);
    let (dmabuf, mut bytes) = (dmabuf_of(8192), [0; 4096]);
    let mut register = |offset| {
        let dmabuf = Some(DmaBuf { fd: dmabuf.as_fd(), offset });
        let memory = Memory { dmabuf, ..Memory::host(bytes.as_mut_ptr(), bytes.len()) };
        // SAFETY: the registration ends at once.
        unsafe { receiver.register(memory).and_then(|region| receiver.deregister(region)) }
    };
    register(4096).unwrap();
    assert_says(&register(4097).unwrap_err().to_string(), &["passes the end of its dma-buf"]);
}

/// What `weft metrics` says of the rail `name` of the process `pid`.
fn rail_counter(pid: u32, name: &str, counter: &str) -> u64 {
    let census = run(&mut weft("metrics --json")).json();
    let engines = list(&census["engines"]).iter().filter(|engine| engine["pid"] == pid);
    let peers = engines.flat_map(|engine| list(&engine["peers"]));
    let rails = peers.flat_map(|peer| list(&peer["rails"])).filter(|rail| rail["name"] == name);
    rails.map(|rail: &Value| rail[counter].as_u64().unwrap()).sum()
}

fn it_stripes_and_outlives_a_device(plugin: &Path) {
    const MUCH: u64 = 4 << 20;
    let [here, there] = Host::pair(2);
    // The runs end with the test. Until then they check every message, and exit on a wrong one.
    let bench = |arguments: &str| {
        let mut command = weft(arguments);
        command.arg("--plugin").arg(plugin).args(["--timeout", "90s"]);
        command
    };
    there.enter();
    let (mut receiver, port) = Running::listening(&mut bench("bench --listen 10.77.1.2:0"));
    here.enter();
    let mut sender = Running::start(&mut bench(&format!(
        "bench --connect 10.77.1.2:{port} --pattern one-way -b 1M -e 1M --time 120s --rounds 1"
    )));
    let (from, to) = (sender.child().id(), receiver.child().id());
    let mut wait_for = |condition: &dyn Fn() -> bool| {
        let attempt = || {
            std::thread::sleep(Duration::from_millis(100));
            for end in [&mut sender, &mut receiver] {
                let Some(status) = end.child().try_wait()? else { continue };
                let log = std::io::read_to_string(end.child().stderr.take().unwrap())?;
                panic!("weft bench ended with {status}: {log}");
            }
            Ok(condition().then_some(()))
        };
        until(attempt).unwrap();
    };

    for rail in ["rail0", "rail1"] {
        wait_for(&|| rail_counter(from, rail, "sent_bytes") > MUCH);
        assert!(here.sent_bytes(rail) > MUCH / 2, "{rail} did not carry what was counted");
    }
    let census = run(&mut weft("metrics --json")).json();
    let engine = list(&census["engines"]).iter().find(|engine| engine["pid"] == from).unwrap();
    assert!(engine["transport"].as_str().unwrap().starts_with("acme"), "{engine}");

    // It is the device that the benchmark chose, and nothing tells the sender's socket.
    there.sh("ip link set rail0 down");
    wait_for(&|| rail_counter(from, "rail0", "failovers") > 0);
    // More than the benchmark keeps in flight, so the interrupted messages have arrived too.
    let before = rail_counter(to, "rail1", "received_bytes");
    wait_for(&|| rail_counter(to, "rail1", "received_bytes") > before + 8 * MUCH);
}
