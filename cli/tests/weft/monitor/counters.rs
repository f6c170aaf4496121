//! What engines publish, and who sees it.

use super::{Job, MESSAGE, engines, eventually, page_named, private};
use crate::support::{Running, assert_says, clean, list, run, weft};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use weft_core::transport::Transport;
use weft_metrics::{Encoder, Flow, Page, Source};

/// The one peer of rank 4 and of rank 5.
fn peers() -> [Value; 2] {
    let engines = engines();
    [0, 1].map(|at| engines.get(at).map_or(Value::Null, |engine| engine["peers"][0].clone()))
}

/// Fails if a counter has gone back or away since the last call.
fn assert_no_counter_falls(last: &mut HashMap<String, f64>) {
    let text = run(&mut weft("metrics")).exits(0).stdout;
    let series = text.lines().filter(|line| line.contains("_total{"));
    let series = series.map(|line| line.rsplit_once(' ').unwrap());
    let now: HashMap<_, _> = series.map(|(name, n)| (name.into(), n.parse().unwrap())).collect();
    for (name, before) in &*last {
        assert!(now[name] >= *before, "{name} fell from {before} to {}", now[name]);
    }
    *last = now;
}

#[test]
fn totals_are_exact_and_outlive_connections_and_the_service_thread() {
    private(|| {
        let (job, mut counters) = (Job::new(), HashMap::new());
        for round in 1..=3 {
            job.traffic().deliver(10).unwrap();
            job.engines.iter().for_each(Transport::settle);
            let has_service = || {
                let mut tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
                let name = |task: fs::DirEntry| fs::read(task.path().join("comm"));
                tasks.any(|task| name(task).is_ok_and(|name| name == b"weft-service\n"))
            };
            eventually(has_service, |runs| !runs);
            assert_no_counter_falls(&mut counters);

            let ([to, from], bytes) = (peers(), (10 * round * MESSAGE) as u64);
            for (peer, way, moved) in
                [(to, "send", "sent_bytes"), (from, "receive", "received_bytes")]
            {
                assert_eq!(peer[way]["messages"], 10 * round);
                assert_eq!(peer[way]["message_bytes"], bytes);
                assert_eq!([&peer[way]["connections"], &peer[way]["failures"]], [0, 0]);
                let rails = list(&peer["rails"]);
                let sum = |key| rails.iter().map(|rail| rail[key].as_u64().unwrap()).sum::<u64>();
                // A rail that joins may have pieces sent again.
                assert!((bytes..2 * bytes).contains(&sum(moved)), "{peer}");
                assert_eq!([sum("links_up"), sum("links_down")], [0, 0]);
            }
        }
        let label = |engine: &Value| json!([engine["rank"], engine["transport"], engine["pid"]]);
        let labels: Value = engines().iter().map(label).collect();
        assert_eq!(labels, json!([[4, "tcp", 1], [5, "tcp", 1]]));
        drop(job);
        assert_eq!(engines(), [] as [Value; 0]);
    });
}

#[test]
fn a_lost_rail_is_counted_and_so_is_its_return() {
    private(|| {
        let (job, mut counters) = (Job::new(), HashMap::new());
        let mut traffic = job.traffic();
        let mut await_rail = |is_right: fn(&Value) -> bool| {
            let look = || {
                traffic.deliver(4).unwrap();
                assert_no_counter_falls(&mut counters);
                peers().map(|peer| peer["rails"].clone())
            };
            eventually(look, |ends| ends.iter().all(|r| r[1]["links_up"] == 1 && is_right(&r[0])))
        };
        await_rail(|rail| rail["links_up"] == 1 && rail["losses"] == 0);
        job.hosts[0].sh("ip link set rail0 down");
        for rails in await_rail(|rail| rail["links_down"] == 1) {
            assert_eq!(rails[0]["name"], "rail0");
            assert_eq!([&rails[0]["links_up"], &rails[0]["failovers"]], [0, 1]);
        }
        job.hosts[0].sh("ip link set rail0 up");
        for rails in await_rail(|rail| rail["links_up"] == 1) {
            assert_eq!([&rails[0]["links_down"], &rails[0]["reconnects"]], [0, 1]);
        }
    });
}

#[test]
fn a_caller_that_spins_on_a_late_peer_is_seen_waiting_and_then_failing() {
    private(|| {
        let job = Job::new();
        let mut traffic = job.traffic();
        traffic.deliver(3).unwrap();
        let (done, receiving) = (AtomicBool::new(false), || peers()[1]["receive"].clone());
        let flow = std::thread::scope(|scope| {
            let watcher = scope.spawn(|| {
                let has_waited = |flow: &Value| flow["stall_seconds"].as_f64() > Some(1.0);
                let flow = std::panic::catch_unwind(|| eventually(receiving, has_waited));
                done.store(true, Relaxed);
                flow.unwrap()
            });
            while !done.load(Relaxed) {
                traffic.step_receiver(5).unwrap();
            }
            watcher.join().unwrap()
        });
        assert_eq!(flow["oldest"], json!({ "after_messages": 3, "waits_for": "peer" }));
        assert_eq!([&flow["pending_messages"], &flow["pending_bytes"]], [2, 2 * MESSAGE]);
        assert!(flow["peer_wait_seconds"].as_f64() > Some(1.0), "{flow}");

        drop(traffic.sender);
        let flow = eventually(receiving, |flow| flow["failures"] == 1 && flow["oldest"].is_null());
        assert_eq!([&flow["connections"], &flow["pending_messages"]], [0, 0]);
    });
}

#[test]
fn the_shipped_plugin_publishes_and_a_crash_leaves_nothing() {
    private(|| {
        let mut bench = weft("bench --pattern one-way -b 64K -e 64K --time 90s --rounds 1");
        bench.arg("--plugin").arg(weft_testing::library()).env("SLURM_PROCID", "11");
        let _bench = Running::start(&mut bench);
        let sends = |engine: &Value| engine["peers"][0]["send"]["messages"].as_u64() > Some(0);
        let all = eventually(engines, |all| all.iter().any(sends));
        assert!(all.iter().all(|engine| engine["rank"] == 11 && engine["transport"] == "tcp"));

        // The page is kept open, as an orphaned child of the job would keep it.
        let _kept =
            fs::File::open(format!("/proc/{}/fd/{}", all[0]["pid"], all[0]["engine"])).unwrap();
        for engine in &all {
            // SAFETY: it takes no pointer, and every process in this namespace is the test's.
            unsafe { libc::kill(engine["pid"].as_i64().unwrap() as i32, libc::SIGKILL) };
        }
        eventually(engines, Vec::is_empty);
    });
}

#[test]
fn what_tcp_compresses_is_counted_before_and_after() {
    private(|| {
        let mut bench = weft("bench --pattern one-way -b 1M -e 1M --time 90s --data bf16-in-fp32");
        let _bench = Running::start(bench.env("WEFT_COMPRESSION", "on"));
        let rails = || -> Vec<Value> {
            engines().iter().map(|engine| engine["peers"][0]["rails"][0].clone()).collect()
        };
        let has_sent = |rail: &Value| rail["bytes_before_compression"].as_u64() > Some(16 << 20);
        let rail = eventually(rails, |all| all.iter().any(has_sent)).into_iter().find(has_sent);
        let count = |name: &str| rail.as_ref().unwrap()[name].as_f64().unwrap();
        let ratio = count("bytes_before_compression") / count("bytes_after_compression");
        assert!((2.0..3.1).contains(&ratio) && count("corrupt_frames") == 0.0, "{rail:?}");
    });
}

#[test]
fn a_forked_child_appears_only_with_a_page_of_its_own() {
    private(|| {
        let (mut page, mut encoder) = (page_named("parent"), Encoder::default());
        let children = [false, true].map(|publishes| {
            // SAFETY: the child allocates nothing, takes no lock, and never returns.
            let child = unsafe { libc::fork() };
            if child == 0 {
                encoder.begin(None, "child");
                let _ = publishes.then(|| page.publish(encoder.finish()));
                loop {
                    // SAFETY: it takes no argument.
                    unsafe { libc::pause() };
                }
            }
            child
        });
        let all = eventually(engines, |all| all.iter().any(|e| e["transport"] == "child"));
        let seen: Value = all.iter().map(|e| json!([e["pid"], e["transport"]])).collect();
        assert_eq!(seen, json!([[1, "parent"], [children[1], "child"]]));
    });
}

#[test]
fn a_rank_in_a_container_is_seen_from_its_host() {
    private(|| {
        let mut bench = clean("unshare");
        bench.args(["--pid", "--kill-child", "--mount-proc"]).arg(weft_testing::program());
        bench.args("bench --pattern one-way -b 64K -e 64K --time 90s --rounds 1".split(' '));
        let _bench = Running::start(&mut bench);
        let all = eventually(engines, |all| !all.is_empty());
        let status = fs::read_to_string(format!("/proc/{}/status", all[0]["pid"])).unwrap();
        let ids = status.lines().find(|line| line.starts_with("NSpid:")).unwrap();
        assert_eq!(ids.split_whitespace().count(), 3, "{ids}");
    });
}

#[test]
fn another_user_sees_nothing() {
    private(|| {
        let _page = page_named("private");
        let page = format!("/proc/self/fd/{}", engines()[0]["engine"]);
        assert_eq!(fs::metadata(page).unwrap().permissions().mode() & 0o7777, 0o600);

        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join("weft");
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        weft_testing::copy_program(&weft_testing::program(), &program);
        let ran = run(clean(program).arg("metrics").uid(65534).gid(65534)).exits(0);
        assert_says(&ran.stdout, &["\nweft_engines 0\n"]);
        assert_says(&ran.stderr, &["no process here is using Weft", "as the job's user"]);
    });
}

#[test]
fn an_unreadable_page_is_named_and_hides_no_other() {
    private(|| {
        let (_good, mut newer, mut damaged) =
            (page_named("good"), Page::default(), page_named("x"));
        newer.publish(&[&b"WEFTSTAT"[..], &[9], &[0; 15]].concat()).unwrap();
        damaged.publish(&[&b"WEFTSTAT"[..], &[2, 0, 0, 0, 9], &[0; 11]].concat()).unwrap();
        let ran = run(&mut weft("metrics")).exits(1);
        assert_says(&ran.stdout, &["\nweft_engines 1\n", "\nweft_unreadable_engines 2\n", "good"]);
        assert_says(&ran.stderr, &["process 1", "has version 9", "is damaged"]);
    });
}

#[test]
fn a_reader_never_sees_parts_of_two_snapshots() {
    private(|| {
        let mut page = page_named("first");
        let source = Source::all().unwrap()[0];
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let (mut encoder, names) =
                    (Encoder::default(), (0..200).map(|n| format!("{n:250}")));
                let names: Vec<_> = names.collect();
                for messages in 0..1000 {
                    encoder.begin(None, "busy");
                    let flows = [Flow { messages, ..Flow::default() }; 2];
                    names.iter().for_each(|name| encoder.peer(name, &flows, [].into_iter()));
                    page.publish(encoder.finish()).unwrap();
                }
            });
            while !writer.is_finished() {
                // This writer never pauses, so every attempt of a read may meet a write.
                let peers = match source.read() {
                    Err(torn) if torn.to_string().contains("is damaged") => continue,
                    whole => whole.unwrap().unwrap().peers,
                };
                assert!(peers.iter().all(|peer| peer.receive == peers[0].send));
            }
        });
        assert_eq!(source.read().unwrap().unwrap().peers[199].send.messages, 999);
    });
}
