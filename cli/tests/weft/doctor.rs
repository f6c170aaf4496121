//! `weft doctor` names the cause and the remedy of the failures that jobs meet in the field.

use crate::support::*;
use serde_json::Value;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use weft_testing::hosts::{Host, isolated};

/// Fails unless one finding of `level` has all the `words`.
#[track_caller]
pub fn assert_finding(report: &Value, level: &str, words: &[&str]) {
    let fits = |finding: &Value| {
        let text =
            format!("{}: {} -> {}", finding["subject"], finding["reason"], finding["remedy"]);
        finding["level"] == level && words.iter().all(|word| text.contains(word))
    };
    let findings = list(&report["findings"]);
    assert!(findings.iter().any(fits), "no {level} has {words:?}: {:#}", report["findings"]);
    let needs_remedy =
        |finding: &&Value| finding["level"] == "problem" || finding["level"] == "warning";
    assert!(findings.iter().filter(needs_remedy).all(|finding| finding["remedy"].is_string()));
}

pub fn named<'a>(entries: &'a Value, name: &str) -> &'a Value {
    list(entries).iter().find(|entry| entry["name"] == name).expect(name)
}

#[test]
fn with_no_settings_a_job_could_run_and_the_report_says_how_to_select_weft() {
    let report = run(&mut weft("doctor --json")).exits(0).json();
    assert_eq!(named(&report["transports"], "tcp")["usable"], true);
    assert!(list(&report["transports"]).iter().all(|entry| entry["reason"] != ""));
    assert_finding(&report, "warning", &["NCCL_NET_PLUGIN is unset", "weft run"]);
    assert_says(
        &run(&mut weft("doctor")).exits(0).stdout,
        &["memlock", "GPUDirect", "WEFT_TRANSPORT"],
    );
}

#[test]
fn under_weft_run_nccl_would_find_the_shipped_library() {
    let mut doctor = weft("run --");
    let report =
        run(doctor.arg(weft_testing::program()).args(["doctor", "--json"])).exits(0).json();
    assert_eq!(report["plugin"]["path"], weft_testing::library().to_str().unwrap());
    let about_plugin =
        list(&report["findings"]).iter().filter(|finding| finding["topic"] == "plugin");
    assert_eq!(about_plugin.map(|finding| &finding["level"]).collect::<Vec<_>>(), ["ok"]);
}

#[test]
fn a_plugin_that_nccl_would_skip_is_a_problem_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    for (plugin, words) in [
        ("wfet".into(), ["libnccl-net-wfet.so is not found", "LD_LIBRARY_PATH"]),
        ("none".into(), ["its own IB or Socket", "weft run"]),
        (outdated(folder.path()), ["exports only ABI v4", "use a build"]),
        (needy(folder.path()), ["needs the library libgone.so", "install it"]),
        (faulty().into(), ["NCCL would use faulty", "weft run"]),
    ] {
        let report = run(weft("doctor --json").env("NCCL_NET_PLUGIN", plugin)).exits(1).json();
        assert_finding(&report, "problem", &words);
    }
}

#[test]
fn a_list_of_plugins_and_the_net_filter_are_followed() {
    let list = format!("absent,{},{}", faulty().display(), weft_testing::library().display());
    let doctor =
        |net| run(weft("doctor --json").env("NCCL_NET_PLUGIN", &list).env("NCCL_NET", net));
    assert_eq!(doctor("WEFT").exits(0).json()["plugin"]["name"], "weft");
    assert_eq!(doctor("").exits(1).json()["plugin"]["name"], "faulty");
    assert_finding(
        &doctor("Socket").exits(1).json(),
        "problem",
        &["NCCL_NET=Socket", "NCCL_NET=weft"],
    );
}

#[test]
fn settings_come_from_the_environment_and_then_nccl_conf() {
    let home = tempfile::tempdir().unwrap();
    let conf = home.path().join(".nccl.conf");
    let lines = "# WEFT_TRANSPORT=x\r\nWEFT_TCP_WORKERS=3\r\nWEFT_TCP_PORTS=1-2\r\n\
                 export NCCL_NET=weft\r\nWEFT_TCP_WROKERS=1\r\nLD_LIBRARY_PATH=/opt\r\n";
    fs::write(&conf, lines).unwrap();
    let mut doctor = weft("doctor --json");
    let report =
        run(doctor.env("HOME", home.path()).env("WEFT_TCP_PORTS", "40000-40009")).exits(0).json();
    for (name, value, origin) in [
        ("WEFT_TRANSPORT", "auto", "default"),
        ("WEFT_TCP_WORKERS", "3", &format!("{}:2", conf.display())),
        ("WEFT_TCP_PORTS", "40000-40009", "environment"),
    ] {
        let setting = named(&report["settings"], name);
        assert_eq!([&setting["value"], &setting["origin"]], [value, origin]);
    }
    assert_finding(&report, "warning", &[".nccl.conf:4", "write NCCL_NET=weft"]);
    assert_finding(&report, "warning", &["WEFT_TCP_WROKERS", "WEFT_TCP_WORKERS"]);
    assert_finding(&report, "warning", &["LD_LIBRARY_PATH has no effect"]);

    fs::write(&conf, "WEFT_TCP_WORKERS=many\n").unwrap();
    let report = run(weft("doctor --json").env("NCCL_CONF_FILE", &conf)).exits(1).json();
    assert_finding(&report, "problem", &["WEFT_TCP_WORKERS=many", "a number from 0"]);
}

/// The report under an nccl.conf with these `contents`.
#[track_caller]
fn report_under(contents: impl AsRef<[u8]>, status: i32) -> Value {
    let conf = tempfile::NamedTempFile::new().unwrap();
    fs::write(&conf, contents).unwrap();
    run(weft("doctor --json").env("NCCL_CONF_FILE", conf.path())).exits(status).json()
}

#[test]
fn a_file_saved_on_windows_is_judged_as_nccl_reads_it() {
    let report = report_under("NCCL_NET=weft\r\nNCCL_PROTO=Simple\r\n", 1);
    assert_finding(&report, "problem", &[":1", "CR for part of NCCL_NET", "LF line endings"]);
    assert_finding(&report, "warning", &[":2", "CR for part of NCCL_PROTO"]);

    let wide: Vec<_> =
        "\u{feff}NCCL_NET=weft\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_finding(&report_under(wide, 0), "warning", &["UTF-16", "save it as UTF-8"]);
    assert_finding(&report_under("NCCL_SOCKET_IFNAME=lo\r\n", 1), "problem", &["CR for part"]);
    assert_finding(&report_under("NCCL_NET=Socket\0x\n\0", 1), "problem", &["NCCL_NET=Socket"]);
    let commented = report_under("\u{feff}# NCCL_NET=Socket\n", 0);
    assert!(!commented["findings"].to_string().contains("NCCL_NET=Socket"));
}

#[test]
fn a_fabric_library_sees_the_settings_of_nccl_conf() {
    for (provider, status) in [("tcp", 0), ("efa", 1)] {
        let settings = "WEFT_TRANSPORT=libfabric\nNCCL_SOCKET_IFNAME=lo\nFI_PROVIDER=";
        let report = report_under(format!("{settings}{provider}\n"), status);
        assert_eq!(named(&report["transports"], "libfabric")["usable"], status == 0);
    }
}

#[test]
fn the_file_in_the_home_of_the_password_database_counts_too() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join(".nccl.conf"), "NCCL_NET=Socket\n").unwrap();
    let entry = format!("root:x:0:0::{}:/bin/sh\n", home.path().display());
    fs::write(home.path().join("passwd"), entry).unwrap();
    let script = "mount --bind passwd /etc/passwd && exec \"$0\" doctor --json";
    let mut doctor = clean("unshare");
    doctor.args(["--mount", "sh", "-c", script]).arg(weft_testing::program());
    let report = run(doctor.current_dir(&home).env("HOME", "/nowhere")).exits(1).json();
    assert_finding(&report, "warning", &[".nccl.conf", "before 2.30", "NCCL_CONF_FILE"]);
    assert_finding(&report, "problem", &["NCCL_NET=Socket"]);
}

#[test]
fn selectors_are_judged_by_their_values() {
    let library = weft_testing::library();
    let report = |name: &str, value: &OsStr, status| {
        let mut doctor = weft("doctor --json");
        run(doctor.env("NCCL_NET_PLUGIN", &library).env(name, value)).exits(status).json()
    };
    assert_finding(&report("NCCL_NET", "".as_ref(), 1), "problem", &["exactly this name"]);
    let unheld = report("NCCL_NET_PLUGIN_REF_COUNT", "0".as_ref(), 0);
    assert_finding(&unheld, "warning", &["NCCL_NET_PLUGIN_REF_COUNT is 0"]);
    let long = format!("{}{}", "/".repeat(255), library.display());
    assert_finding(&report("NCCL_NET_PLUGIN", long.as_ref(), 1), "problem", &["over 254 bytes"]);

    let folder = tempfile::tempdir().unwrap();
    let latin = folder.path().join(OsStr::from_bytes(b"caf\xe9.so"));
    std::os::unix::fs::symlink(&library, &latin).unwrap();
    assert_eq!(report("NCCL_NET_PLUGIN", latin.as_ref(), 0)["plugin"]["name"], "weft");
}

#[test]
fn low_limits_are_reported_as_this_process_sees_them() {
    let script = "ulimit -l 64; ulimit -n 512; exec \"$0\" doctor --json";
    let mut doctor = clean("sh");
    doctor.args(["-c", script]).arg(weft_testing::program()).env("WEFT_TRANSPORT", "tcp");
    let report = run(&mut doctor).exits(0).json();
    assert_finding(&report, "note", &["memlock", "64 KiB", "ulimit -l"]);
    assert_finding(&report, "warning", &["descriptors", "512", "ulimit -n"]);
}

#[test]
fn an_interface_list_that_matches_nothing_usable_names_what_exists() {
    isolated(|| {
        let [a, _b] = Host::pair(1);
        a.sh(
        "ip link add idle0 type veth peer name idle1; ip link add bare0 type veth peer name bare1",
    );
        a.sh("echo 1 > /proc/sys/net/ipv6/conf/bare0/disable_ipv6; ip link set bare0 up; ip link set bare1 up");
        a.await_running("bare0");
        for (name, state) in [
            ("eth9", "rail0 (10.77.0.1)"),
            ("idle0", "idle0 (it is down"),
            ("bare0", "bare0 (it has no address"),
        ] {
            let report =
                run(weft_at(&a, "doctor --json").env("NCCL_SOCKET_IFNAME", name)).exits(1).json();
            assert_eq!(named(&report["transports"], "tcp")["usable"], false);
            assert_finding(
                &report,
                "problem",
                &[&format!("NCCL_SOCKET_IFNAME={name}"), "choose among", state],
            );
        }
    });
}

/// Runs the doctor on both hosts, and returns the report of `a`.
#[track_caller]
fn between(a: &Host, b: &Host, env: &[(&str, &str)], status: i32) -> Value {
    let mut listen = weft_at(b, "doctor --json --listen 0");
    let (listener, port) = Running::listening(listen.envs(env.iter().copied()));
    let mut connect = weft_at(a, &format!("doctor --json --connect 10.77.0.2:{port}"));
    let report = run(connect.envs(env.iter().copied())).exits(status).json();
    assert_eq!(
        list(&listener.finish().exits(status).json()["paths"]).len(),
        list(&report["paths"]).len()
    );
    report
}

/// The results from rail0 to the interface `to`: from here to there, then the other way.
fn results<'a>(report: &'a Value, to: &str) -> Vec<&'a Value> {
    let paths =
        list(&report["paths"]).iter().filter(|path| path["from"] == "rail0" && path["to"] == to);
    paths.map(|path| &path["result"]).collect()
}

#[test]
fn container_interfaces_lose_and_are_a_problem_only_when_named() {
    isolated(|| {
        let [a, b] = Host::pair(1);
        for host in [&a, &b] {
            host.sh("ip link add local0 up type veth peer name local1; ip link set local1 up");
            for (name, address) in [("docker0", "172.17.0.1/16"), ("br-1a2b", "172.18.0.1/16")] {
                host.sh(&format!(
                    "ip link add {name} up type veth peer name {name}p; ip link set {name}p up"
                ));
                host.sh(&format!("ip address add {address} dev {name}"));
                host.await_running(name);
            }
        }
        let report = between(&a, &b, &[], 0);
        assert_finding(&report, "ok", &["rail0 (tcp)", "10.77.0.1"]);
        for (name, why) in
            [("docker0", "container"), ("br-1a2b", "container"), ("local0", "link-local")]
        {
            assert_finding(&report, "unused", &[name, why, "NCCL_SOCKET_IFNAME"]);
        }
        assert_eq!(results(&report, "rail0"), ["ok", "ok"]);
        assert_eq!(results(&report, "docker0"), ["no-path"; 2]);

        let report = between(&a, &b, &[("NCCL_SOCKET_IFNAME", "docker0")], 1);
        assert_finding(&report, "problem", &["both hosts have the address 172.17.0.1", "^docker0"]);
    });
}

#[test]
fn the_paths_are_tried_on_every_address_that_a_job_would_use() {
    isolated(|| {
        let [a, b] = Host::pair(1);
        a.cable("mixed0", "fd61::1/64", &b, "fd61::2/64");
        a.sh("ip address add 10.69.0.1/24 dev mixed0");
        a.cable("direct0", "", &b, "");
        let report = between(&a, &b, &[], 0);
        for name in ["mixed0", "direct0"] {
            let is_along = |path: &&Value| path["from"] == name && path["to"] == name;
            let along = list(&report["paths"]).iter().filter(is_along);
            assert_eq!(along.map(|path| &path["result"]).collect::<Vec<_>>(), ["ok"; 2], "{name}");
        }
    });
}

#[test]
fn nics_on_one_subnet_get_the_arp_settings_until_those_are_made() {
    isolated(|| {
        let [a, b] = Host::pair(1);
        a.cable("other0", "10.77.0.3/24", &b, "");
        let report = || run(&mut weft_at(&a, "doctor --json")).exits(0).json();
        a.sh("cd /proc/sys/net/ipv4/conf; echo 0 | tee */arp_ignore */arp_filter");
        assert_finding(&report(), "warning", &["other0 is on the same subnet", "arp_ignore=1"]);
        a.sh("cd /proc/sys/net/ipv4/conf/all; echo 1 | tee arp_ignore rp_filter");
        assert_finding(&report(), "warning", &["traffic of other0", "rp_filter=2"]);
        a.sh("echo 2 >/proc/sys/net/ipv4/conf/all/rp_filter");
        assert!(!report().to_string().contains("arp_ignore"));
    });
}

#[test]
fn a_blocked_port_is_named_with_its_direction() {
    isolated(|| {
        let [a, b] = Host::pair(1);
        b.filter_input("f", "tcp dport 20000 drop");
        let report = between(&a, &b, &[("WEFT_TCP_PORTS", "20000-20009")], 1);
        assert_eq!(results(&report, "rail0"), ["blocked", "ok"]);
        assert_finding(
            &report,
            "problem",
            &["port 20000 of 10.77.0.2 is blocked", "firewall", "WEFT_TCP_PORTS"],
        );
        between(&a, &b, &[("WEFT_TCP_PORTS", "20001-20009")], 0);
    });
}

#[test]
fn unequal_mtus_are_named_with_both_values() {
    isolated(|| {
        let [a, b] = Host::pair(1);
        a.sh("ip link set rail0 mtu 9000");
        let report = between(&a, &b, &[], 0);
        assert_eq!(results(&report, "rail0"), ["mtu-mismatch"; 2]);
        assert_finding(&report, "warning", &["MTU mismatch, 9000 against 1500", "mtu 1500"]);
    });
}

#[test]
fn a_switch_with_a_small_mtu_is_found_by_a_full_sized_packet() {
    isolated(|| {
        let [a, b, switch] = [(); 3].map(|()| Host::alone());
        switch.sh("ip link add switch up type bridge");
        for (host, name, address) in [(&a, "rail0", "10.77.0.1/24"), (&b, "uplink", "10.77.0.2/24")]
        {
            host.cable(name, address, &switch, "");
            switch.sh(&format!("ip link set {name} master switch"));
            host.sh(&format!("ip link set {name} mtu 9000"));
        }
        switch.await_running("switch");
        let report = between(&a, &b, &[], 1);
        assert_eq!(results(&report, "uplink"), ["mtu-black-hole"]);
        assert_finding(&report, "problem", &["MTU 9000 are lost", "switches"]);
    });
}
