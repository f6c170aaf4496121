//! `weft collective`, under each way of launching it, and through faults.

use crate::support::{Ran, Running, assert_says, list, run, weft, weft_on};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::time::{Duration, Instant};
use weft_testing::hosts::{Host, isolated};

const QUICK: &str = "-n 2 -w 1";
/// A call that rides behind labels, one that fills a wave, and one that fills several.
const SIZES: &str = "-b 1000 -e 10M -f 100";
const ENDLESS: &str = "collective all-reduce -b 1M -e 1M -n 1000000000";

#[track_caller]
fn assert_right(ran: Ran, ranks: usize) -> Value {
    let report = ran.exits(0).json();
    assert_eq!(report["ranks"], ranks);
    let rows = list(&report["results"]);
    assert!(!rows.is_empty() && rows.iter().all(|row| row["wrong"] == 0), "{report}");
    report
}

fn as_rank(mut command: Command, rank: usize, ranks: usize, master: &str) -> Command {
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", ranks.to_string());
    command.env("MASTER_ADDR", master).env("MASTER_PORT", "4000");
    command
}

#[test]
fn every_operation_is_right_and_sizes_round_down_to_whole_blocks() {
    for (operation, first) in [
        ("all-reduce --type bf16 --operator avg", 1000),
        ("all-gather --type u8", 999),
        ("reduce-scatter --type f64 --operator prod", 984),
        ("broadcast --type f16 --root 2", 1000),
        ("reduce --type i64 --operator min --root 1", 1000),
        ("all-to-all", 996),
    ] {
        let arguments = format!("collective {operation} --ranks 3 --json {QUICK} {SIZES}");
        let report = assert_right(run(&mut weft(&arguments)), 3);
        assert_eq!(report["results"][0]["bytes"], first, "{operation}");
    }
}

#[test]
fn every_kind_of_data_is_named_and_right() {
    for (data, datatype) in [
        ("random", "f32"),
        ("bf16", "bf16"),
        ("bf16-in-fp32", "f32"),
        ("fp32", "f32"),
        ("zeros", "f32"),
    ] {
        for operation in ["all-reduce", "reduce-scatter --ranks 3", "all-gather"] {
            let arguments =
                format!("collective {operation} --data {data} --json -b 3M -e 3M {QUICK}");
            let report = run(&mut weft(&arguments)).exits(0).json();
            assert_eq!([&report["data"], &report["type"]], [data, datatype]);
        }
    }
}

#[test]
fn random_bits_sum_exactly_in_every_type() {
    for datatype in weft_collectives::DataType::ALL.iter().map(|datatype| datatype.name()) {
        let arguments =
            format!("collective all-reduce --type {datatype} --json -b 1M -e 1M {QUICK}");
        assert_eq!(assert_right(run(&mut weft(&arguments)), 2)["data"], "random");
    }
}

#[test]
fn compression_saves_nothing_on_the_default_data_however_many_calls_are_made() {
    isolated(|| {
        let sent_share = |arguments: &str| {
            let (host, calls) = (Host::current(), 100);
            let before = host.sent_bytes("lo");
            let sizes = format!("-b 256K -e 256K -n {calls} -w 0");
            let mut command = weft(&format!("collective all-reduce {sizes} {arguments}"));
            run(command.env("WEFT_COMPRESSION", "on")).exits(0);
            // Two ranks send the size in each call, out of place and in place.
            (host.sent_bytes("lo") - before) as f64 / f64::from(4 * calls * (256 << 10))
        };
        let shares = ["--type f32", "--type i32", "--data bf16-in-fp32"].map(sent_share);
        assert!(shares[0] > 1.0 && shares[1] > 1.0 && shares[2] < 0.6, "{shares:?}");
    });
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let arguments = format!("collective all-reduce --ranks 4 -b 0 -e 1M -f 1024 {QUICK}");
    let text = run(&mut weft(&arguments)).exits(0).stdout;
    assert_says(
        &text,
        &["# Data: random", "algbw", "busbw", "#wrong", "Out of bounds values : 0 OK"],
    );
    let rows: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
    let last: Vec<_> = rows[3].split_whitespace().collect();
    assert_eq!((rows.len(), last.len()), (4, 13), "{text}");
    assert_eq!(last[..5], ["1048576", "262144", "f32", "sum", "-1"]);
    let [time, algbw, busbw] = [5, 6, 7].map(|at| last[at].parse::<f64>().unwrap());
    assert!((algbw - 1048.576 / time).abs() < 0.02 && (busbw - 1.5 * algbw).abs() < 0.02, "{text}");
}

#[test]
fn it_runs_under_mpirun_over_each_transport() {
    isolated(|| {
        // Verbs needs a device, and has a test of its own.
        for name in weft_bundle::TRANSPORTS.iter().map(|one| one.name).filter(|&n| n != "verbs") {
            let arguments =
                format!("collective all-reduce --json --transport {name} {QUICK} {SIZES}");
            let mut mpirun = weft_testing::mpirun(3);
            mpirun.arg(weft_testing::program()).args(arguments.split_whitespace());
            assert_eq!(assert_right(run(&mut mpirun), 3)["transport"], name);
        }
    });
}

#[test]
fn it_runs_under_mpirun_over_soft_roce() {
    let (mpirun, mut guest) = (weft_testing::mpirun(2), weft_testing::in_guest(2, "mpirun"));
    guest.args(mpirun.get_args()).arg(weft_testing::program());
    let arguments = "collective all-reduce --transport verbs -b 1000 -e 1M -f 1000 -n 1 -w 0";
    let ran = run(guest.args(arguments.split_whitespace())).exits(0);
    assert_says(&ran.stdout, &["verbs", "1000000", "Out of bounds values : 0 OK"]);
}

#[test]
fn it_runs_over_plugins_and_a_wrong_element_fails_it() {
    let arguments = format!("collective all-to-all --ranks 3 --json -b 1M -e 1M {QUICK}");
    assert_right(run(weft(&arguments).arg("--plugin").arg(weft_testing::library())), 3);
    assert_right(run(&mut weft_on("", &arguments)), 3);
    let ran = run(&mut weft_on("wrong-bytes", &arguments)).exits(1);
    assert!(ran.json()["results"][0]["wrong"].as_u64().unwrap() > 0);
    assert_says(&ran.stderr, &["were wrong"]);
}

#[test]
fn sixty_four_ranks_run() {
    let arguments = "collective all-reduce --ranks 64 --json -b 8 -e 128K -f 16384 -n 1 -w 0";
    assert_right(run(&mut weft(arguments)), 64);
}

#[test]
fn memory_beyond_the_buffers_stays_under_64_mib() {
    let arguments = "collective all-reduce --ranks 3 -b 128M -e 128M -n 1 -w 0";
    #[expect(clippy::zombie_processes, reason = "`wait4` reaps it")]
    let child = weft(arguments).stdout(std::process::Stdio::null()).spawn().unwrap();
    // SAFETY: all zeroes are a valid `rusage`, and both pointers are to locals.
    let (status, peak_kib) = unsafe {
        let (mut status, mut usage) = (-1, std::mem::zeroed::<libc::rusage>());
        libc::wait4(child.id() as i32, &mut status, 0, &mut usage);
        (status, usage.ru_maxrss)
    };
    assert!(status == 0 && (256..256 + 64).contains(&(peak_kib >> 10)), "{peak_kib} KiB");
}

#[test]
fn what_cannot_run_is_a_usage_error_said_once() {
    for (arguments, words) in [
        ("all-reduce --device cuda", "cannot use CUDA"),
        ("reduce --ranks 4 --root 4", "--root 4"),
        ("all-gather --transport pigeon", "pigeon"),
        ("all-gather --ranks 64 -e 1024G", "more than this host's memory"),
        ("all-gather --data bf16 --type f32", "leave out --type"),
        ("all-gather -b 2M -e 1M", "swap them"),
    ] {
        let mut command = weft(&format!("collective {arguments}"));
        let stderr = run(command.env("CUDA_VISIBLE_DEVICES", "-1")).exits(2).stderr;
        assert_eq!((stderr.contains(words), stderr.lines().count()), (true, 1), "{stderr}");
    }
}

#[test]
fn every_survivor_names_a_rank_that_was_killed_or_stopped() {
    isolated(|| {
        for (victim, signal) in [(0, libc::SIGKILL), (2, libc::SIGKILL), (3, libc::SIGSTOP)] {
            let start = |rank| {
                let command = weft(&format!("{ENDLESS} --timeout 8s"));
                Running::start(&mut as_rank(command, rank, 5, "127.0.0.1"))
            };
            let mut ranks: Vec<_> = (0..5).map(start).collect();
            // The heading shows that the job has gathered.
            let stdout = ranks[0].child().stdout.as_mut().unwrap();
            BufReader::new(stdout).read_line(&mut String::new()).unwrap();
            let mut victim_process = ranks.remove(victim);
            // SAFETY: it takes no pointer, and the process is our child.
            unsafe { libc::kill(victim_process.child().id() as i32, signal) };
            for survivor in ranks {
                assert_says(&survivor.finish().exits(1).stderr, &[&format!("rank {victim}")]);
            }
        }
    });
}

#[test]
fn both_rails_carry_data_and_the_job_outlives_the_one_that_it_met_on() {
    isolated(|| {
        let hosts = Host::pair(2);
        // 200 MiB leave each host, which takes seconds at these rates.
        let arguments = "collective all-reduce --transport tcp --json -b 4M -e 4M -n 24 -w 0";
        let [first, second] = [0, 1].map(|rank| {
            ["rail0", "rail1"].iter().for_each(|rail| hosts[rank].shape(rail, "300mbit"));
            hosts[rank].enter();
            Running::start(&mut as_rank(weft(arguments), rank, 2, "10.77.0.1"))
        });
        let start = Instant::now();
        while ["rail0", "rail1"].iter().any(|rail| hosts[0].sent_bytes(rail) < 4 << 20) {
            assert!(start.elapsed() < Duration::from_secs(60), "a rail stays idle");
            std::thread::sleep(Duration::from_millis(10));
        }
        hosts[0].sh("ip link set rail0 down");
        let before = hosts[0].sent_bytes("rail1");
        let report = assert_right(first.finish(), 2);
        assert_eq!(report["results"][0]["bytes"], json!(4 << 20));
        assert_eq!(second.finish().exits(0).stdout, "");
        assert!(hosts[0].sent_bytes("rail1") - before > 8 << 20, "the job was over too soon");
    });
}
