//! `weft bench`: its arithmetic, its formats and its failures. No test here judges a speed.

use crate::support::*;
use serde_json::{Value, json};
use std::io::Write;
use std::net::TcpStream;
use std::{fs, thread, time::Duration};
use weft_testing::hosts::{Host, isolated};

const QUICK: &str = "bench --time 5ms --rounds 1";

fn column(report: &Value, field: &str) -> Value {
    list(&report["results"]).iter().map(|row| row[field].clone()).collect()
}

#[test]
fn a_sweep_measures_every_pattern_at_every_size_over_loopback() {
    let mut bench = weft(&format!("{QUICK} --json -b 0 -e 300K -f 67 --connections 3 --depth 5"));
    let report = run(&mut bench).exits(0).json();
    assert_eq!(column(&report, "bytes"), json!([0, 1, 67, 4489, 300_763]));
    assert_eq!(column(&report, "wrong"), json!([0, 0, 0, 0, 0]));
    assert_eq!(report["subjects"][0]["device"], "lo");
    assert!(report["subjects"][0]["connect_us"].as_f64().unwrap() > 0.0);
    for row in &list(&report["results"])[1..] {
        let figure = |name: &str| row[name].as_f64().expect(name);
        let latency = ["p50", "p99", "max"].map(|rank| figure(&format!("latency_{rank}_us")));
        assert!(latency[0] > 0.0 && latency.is_sorted(), "{row}");
        assert!(figure("two_way_gb_per_s") > 0.0 && figure("cpu_s_per_gb") > 0.0, "{row}");
        let bandwidth = figure("messages_per_s") * figure("bytes") / 1e9;
        assert!((bandwidth / figure("one_way_gb_per_s") - 1.0).abs() < 1e-9, "{row}");
    }
}

#[test]
fn every_kind_of_data_is_checked_and_every_format_names_it() {
    let plain = run(&mut weft(&format!("{QUICK} -e 8"))).exits(0).stdout;
    assert_says(&plain, &["Data: random"]);
    let folder = tempfile::tempdir().unwrap();
    for (data, words) in [
        ("random", "Data: random"),
        ("bf16", "Data: Gaussian bf16."),
        ("bf16-in-fp32", "widened to fp32"),
        ("fp32", "Data: Gaussian fp32"),
        ("zeros", "Data: zeros"),
    ] {
        let arguments =
            format!("{QUICK} --json --pattern one-way -b 131075 -e 131075 --data {data}");
        let mut bench = weft(&format!("{arguments} --csv csv --html html"));
        assert_eq!(run(bench.current_dir(&folder)).exits(0).json()["plan"]["data"], data);
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_says(&read("csv"), &[",data\n", &format!(",{data}\n")]);
        assert_says(&read("html"), &[words]);
        assert_says(&run(&mut weft_on("wrong-bytes", &arguments)).exits(1).stderr, &["were wrong"]);
    }
}

#[test]
fn several_subjects_get_medians_spreads_and_ratios() {
    let mut bench = weft("bench --json --time 5ms --pattern one-way -b 4K -e 4K --transport tcp");
    let library = weft_testing::library();
    let report =
        run(bench.arg("--plugin").arg(&library).arg("--plugin").arg(&library)).exits(0).json();
    let labels = json!(["libnccl-net-weft.so #1", "libnccl-net-weft.so #2", "tcp"]);
    assert_eq!(column(&report, "subject"), labels);
    let first = report["results"][0]["one_way_gb_per_s"].as_f64().unwrap();
    for row in list(&report["results"]) {
        let ratio = row["one_way_gb_per_s"].as_f64().unwrap() / first;
        assert!((row["one_way_ratio"].as_f64().unwrap() / ratio - 1.0).abs() < 1e-9, "{row}");
        assert!(row["one_way_spread"].is_number() && row["latency_p50_us"].is_null(), "{row}");
    }
}

#[test]
fn wrong_messages_are_counted_and_fail_the_run() {
    for (fault, bytes) in [("wrong-bytes", "128K"), ("nothing", "8"), ("reorder", "64")] {
        let arguments = format!("{QUICK} --json -b {bytes} -e {bytes}");
        let ran = run(&mut weft_on(fault, &arguments)).exits(1);
        assert!(ran.json()["results"][0]["wrong"].as_u64().unwrap() > 0, "{fault}");
        assert_says(&ran.stderr, &["were wrong"]);
    }
    // NCCL needs no sizes from a plugin for host memory, and some give none.
    run(&mut weft_on("no-sizes", &format!("{QUICK} -e 8"))).exits(0);
}

#[test]
fn names_stay_text_in_every_format() {
    let folder = tempfile::tempdir().unwrap();
    let [plugin, csv, html] =
        ["=1+2,\"<i>.so", "r.csv", "r.html"].map(|name| folder.path().join(name));
    fs::copy(faulty(), &plugin).unwrap();
    let bench = |arguments: &str| {
        let mut bench = weft(&format!("{QUICK} -e 32 --transport tcp {arguments} --plugin"));
        bench.arg(&plugin).arg("--csv").arg(&csv).arg("--html").arg(&html).env("FAULT", "rude");
        run(&mut bench).exits(0)
    };
    let table = bench("").stdout;
    assert!(!table.contains('\x1b') && !table.contains("a line on stdout"), "{table}");
    assert_eq!(bench("--json").json()["subjects"][0]["device"], "<script>\x1b[2J&\"");

    let csv = fs::read_to_string(csv).unwrap();
    assert!(csv.starts_with("subject,bytes,") && csv.lines().count() == 5, "{csv}");
    assert_says(&csv, &["\n\"'=1+2,\"\"<i>.so\",8,"]);
    let html = fs::read_to_string(html).unwrap();
    assert_says(&html, &["&lt;script&gt;", "&lt;i&gt;.so"]);
    assert!(!html.contains("<script") && !html.contains("<i>") && !html.contains("src="));
    assert_eq!(html.matches("<svg").count(), 4);
}

#[test]
fn a_failed_run_keeps_an_earlier_report() {
    let folder = tempfile::tempdir().unwrap();
    let (old, new) = (folder.path().join("old.csv"), folder.path().join("new.html"));
    fs::write(&old, "earlier").unwrap();
    run(weft_on("init-fails", "bench --csv").arg(&old).arg("--html").arg(&new)).exits(2);
    assert_eq!(fs::read_to_string(old).unwrap(), "earlier");
    assert!(!new.exists());
}

#[test]
fn a_plugin_that_stalls_or_blocks_ends_the_run_with_a_reason() {
    for (fault, cause) in [("loses-empty", "nothing moved for"), ("hang", "has not returned")] {
        let ran =
            run(&mut weft_on(fault, &format!("{QUICK} --json -b 0 -e 0 --timeout 4s"))).exits(1);
        assert_says(ran.json()["error"].as_str().unwrap(), &[cause]);
    }
}

#[test]
fn the_end_that_gave_up_first_is_quoted_by_the_other() {
    let mut hasty = weft_on("loses-empty", "bench --timeout 4s --listen 127.0.0.1:0");
    let (listener, port) = Running::listening(&mut hasty);
    let arguments = format!("{QUICK} --json -b 0 -e 0 --connect 127.0.0.1:{port}");
    let ran = run(&mut weft_on("loses-empty", &arguments)).exits(1);
    assert_says(ran.json()["error"].as_str().unwrap(), &["the other end failed", "nothing moved"]);
    listener.finish().exits(1);
}

#[test]
fn between_two_hosts_every_counted_byte_crosses_the_interface() {
    isolated(|| {
        let [a, b] = Host::pair(1);
        let (listener, port) = Running::listening(&mut weft_at(&b, "bench --json --listen 0"));
        let arguments =
            "bench --json --pattern one-way -b 64K -e 64K --time 3s --rounds 1 --connect";
        let report = run(weft_at(&a, arguments).arg(format!("10.77.0.2:{port}"))).exits(0).json();
        assert_eq!(
            listener.finish().exits(0).json()["results"][0]["messages"],
            report["results"][0]["messages"]
        );
        assert_eq!(report["subjects"][0]["peer_device"], "rail0");
        let sent = a.sent_bytes("rail0") as f64;
        let counted = report["results"][0]["messages"].as_f64().unwrap() * 65_536.0;
        // The rest is the warm-up and the headers.
        assert!(counted < sent && sent < 2.0 * counted, "{counted} counted, {sent} sent");
    });
}

#[test]
fn strangers_do_not_keep_the_real_peer_waiting() {
    let (listener, port) = Running::listening(&mut weft_on("", "bench --listen 127.0.0.1:0"));
    let _silent = TcpStream::connect(("127.0.0.1", port)).unwrap();
    TcpStream::connect(("127.0.0.1", port)).unwrap().write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    run(&mut weft_on("", &format!("{QUICK} -e 8 --connect 127.0.0.1:{port}"))).exits(0);
    listener.finish().exits(0);
}

#[test]
fn more_silent_strangers_than_the_queue_holds_do_not_keep_the_real_peer_out() {
    let listen = "bench --listen 127.0.0.1:0 --timeout 60s";
    let (listener, port) = Running::listening(&mut weft_on("", listen));
    let call = |_| TcpStream::connect(("127.0.0.1", port)).unwrap();
    let _silent: Vec<_> = (0..100).map(call).collect();
    run(&mut weft_on("", &format!("{QUICK} -e 8 --connect 127.0.0.1:{port}"))).exits(0);
    listener.finish().exits(0);
}

#[test]
fn both_ends_say_when_they_measure_different_things() {
    let (listener, port) = Running::listening(&mut weft_on("", "bench --listen 127.0.0.1:0"));
    let mut two = weft_on("", &format!("{QUICK} --connect 127.0.0.1:{port}"));
    assert_says(
        &run(two.arg("--plugin").arg(faulty())).exits(2).stderr,
        &["give both the same --plugin"],
    );
    assert_says(&listener.finish().exits(2).stderr, &["give both the same --plugin"]);
}

#[test]
fn a_peer_that_dies_is_an_error_and_not_a_hang() {
    let (mut listener, port) =
        Running::listening(&mut weft_on("deaf", "bench --listen 127.0.0.1:0"));
    let arguments = format!("bench --time 60s --timeout 5s --connect 127.0.0.1:{port}");
    let client = Running::start(&mut weft_on("deaf", &arguments));
    thread::sleep(Duration::from_millis(500));
    listener.child().kill().unwrap();
    let stderr = client.finish().exits(1).stderr;
    assert!(!stderr.contains("nothing moved") && !stderr.contains("said nothing"), "{stderr}");
}
