//! The text format and the server, judged by Prometheus's own programs.

use super::{HOSTILE, Job, engines, eventually, page_named, private};
use crate::support::{Running, assert_says, clean, list, run, weft};
use serde_json::Value;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

/// One of the programs that `make deps` unpacks, or else the system's.
fn tool(name: &str) -> Command {
    let unpacked = Path::new(env!("CARGO_TARGET_TMPDIR")).join("../prometheus/usr/bin").join(name);
    let program = if unpacked.exists() { &unpacked } else { Path::new(name) };
    assert!(clean(program).arg("--version").output().is_ok(), "{name} is missing: run make deps");
    clean(program)
}

fn assert_promtool_accepts(text: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    run(tool("promtool").args(["check", "metrics"]).stdin(File::open(&file).unwrap())).exits(0);
}

/// The answer to `request`, which is empty if nobody listens.
fn ask(address: &str, request: &[u8]) -> String {
    let mut answer = String::new();
    let _ = TcpStream::connect(address).and_then(|mut server| {
        server.write_all(request)?;
        server.read_to_string(&mut answer)
    });
    answer
}

fn get(address: &str, path: &str) -> String {
    ask(address, format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
}

#[test]
fn promtool_accepts_every_metric_and_the_manual_lists_it() {
    private(|| {
        assert_promtool_accepts(&run(&mut weft("metrics")).exits(0).stdout);
        let _pages = [page_named(HOSTILE), page_named("")];
        let text = run(&mut weft("metrics")).exits(0).stdout;
        assert_promtool_accepts(&text);
        assert!(!text.contains(['\x1b', '\u{202e}']), "{text}");
        assert_eq!(engines()[0]["peers"][0]["name"], HOSTILE);

        let manual = fs::read_to_string(weft_testing::root().join("docs/monitoring.md")).unwrap();
        let names = |text: &str, mark| -> Vec<String> {
            let rests = text.lines().filter_map(|line| line.strip_prefix(mark));
            rests.map(|rest| rest.split([' ', '`']).next().unwrap().into()).collect()
        };
        assert_eq!(names(&text, "# TYPE weft_"), names(&manual, "| `weft_"));
    });
}

#[test]
fn prometheus_scrapes_a_running_job() {
    private(|| {
        let job = Job::new();
        let mut traffic = job.traffic();
        traffic.deliver(25).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let config = "scrape_configs: [{job_name: weft, scrape_interval: 1s, \
                      static_configs: [{targets: ['127.0.0.1:9738']}]}]";
        fs::write(folder.path().join("prometheus.yml"), config).unwrap();
        let _server = Running::start(&mut weft("metrics --listen"));
        let mut prometheus = tool("prometheus");
        prometheus.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        prometheus.args(["--web.listen-address=127.0.0.1:9090", "--log.level=error"]);
        let _prometheus = Running::start(prometheus.current_dir(&folder));

        let query = || {
            let answer = get("127.0.0.1:9090", "/api/v1/query?query=weft_messages_total==25");
            let body = answer.split_once("\r\n\r\n").unwrap_or_default().1;
            serde_json::from_str::<Value>(body).unwrap_or_default()["data"]["result"].take()
        };
        let found = eventually(query, |found| found[1].is_object());
        let label = |series: &Value, name| series["metric"][name].as_str().unwrap().to_owned();
        let labels = |series| ["rank", "direction", "transport"].map(|name| label(series, name));
        let mut found: Vec<_> = list(&found).iter().map(labels).collect();
        found.sort();
        assert_eq!(found, [["4", "send", "tcp"], ["5", "receive", "tcp"]]);
        assert_promtool_accepts(&run(&mut weft("metrics")).exits(0).stdout);
    });
}

#[test]
fn the_server_stays_on_loopback_unless_told_and_outlasts_bad_clients() {
    private(|| {
        let _servers = ["metrics --listen 7000", "metrics --listen 0.0.0.0:7001"]
            .map(|arguments| Running::start(&mut weft(arguments)));
        for address in ["127.0.0.1:7000", "127.0.0.2:7001"] {
            eventually(|| get(address, "/metrics?a=b"), |page| page.contains("weft_engines 0"));
        }
        assert_eq!(get("127.0.0.2:7000", "/metrics"), "");

        let address = "127.0.0.1:7000";
        let _silent: Vec<_> = (0..10).map(|_| TcpStream::connect(address).unwrap()).collect();
        assert_says(&get(address, "/"), &["404", "/metrics"]);
        assert_says(&ask(address, b"POST /metrics HTTP/1.1\r\n\r\n"), &["405"]);
        assert_says(&ask(address, b"\x16\x03\x01"), &["400"]);
        assert!(ask(address, b"HEAD /metrics HTTP/1.1\r\n\r\n").ends_with("\r\n\r\n"));
        ask(address, &[b'A'; 1 << 20]);
        assert_says(&get(address, "/metrics"), &["200 OK", "version=0.0.4"]);

        let taken = run(&mut weft("metrics --listen 7000")).exits(2);
        assert_says(&taken.stderr, &["cannot listen on 127.0.0.1:7000", "--listen"]);
        assert_says(&run(&mut weft("metrics --listen here")).exits(2).stderr, &["0.0.0.0:9738"]);
    });
}
