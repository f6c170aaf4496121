//! Verbs with TCP as its fallback, in the guest. RDMA has the first two cables, and TCP the others.

use crate::faults::{Fault, failures};
use crate::hosts::host;
use crate::{assert_says, output_of};
use std::net::TcpListener;
use std::process::Command;
use std::thread;
use std::time::Instant;
use weft_core::fabric::Fabric;
use weft_core::transport::Transport;
use weft_core::{Env, Report};
use weft_engine::{Engine, Mixed};
use weft_tcp::Tcp;
use weft_testing::traffic::Traffic;
use weft_verbs::Verbs;

const SIZES: &[usize] = &[300_000, 8, 65_536, 1000, 0];

/// The engine at `end` 0 or 1.
fn open<F: Fabric>(end: usize, timeout: &str) -> Engine<F> {
    let env = Env::default()
        .with("NCCL_IB_HCA", format!("rxe{end}"))
        .with("NCCL_SOCKET_IFNAME", format!("=rail{}", 2 + end))
        .with("WEFT_TIMEOUT", timeout);
    Engine::open(&env, &mut Report::default()).unwrap()
}

fn auto(end: usize, timeout: &str) -> Engine<Mixed<Verbs, Tcp>> {
    open(end, timeout)
}

fn bytes_on<F: Fabric>(host: &Engine<F>, device: &str) -> u64 {
    let rails = host.status().remove(0).rails;
    rails.iter().filter(|rail| rail.device == device).map(|rail| rail.counters.bytes).sum()
}

fn is_up<F: Fabric>(host: &Engine<F>, device: &str) -> bool {
    host.status().remove(0).rails.iter().any(|rail| rail.device == device && rail.up)
}

pub fn traffic_goes_on_over_tcp_and_returns_to_rdma() {
    let (from, to) = (auto(0, "60s"), auto(1, "60s"));
    let mut traffic = Traffic::local(&from, &to, SIZES);
    traffic.run_until(|| bytes_on(&to, "rxe1") > 1 << 20).unwrap();
    for (what, fault, device) in [
        ("every packet", Fault::silent_loss as fn(_) -> _, 1),
        ("the receiver's cable", Fault::pulled_cable, 1),
        ("the sender's cable", Fault::pulled_cable, 0),
    ] {
        let (before, fault) = (bytes_on(&to, "rail3"), fault(device));
        let start = Instant::now();
        let noticed = traffic.run_until(|| !is_up(&from, "rxe0")).unwrap();
        traffic.run_until(|| bytes_on(&to, "rail3") > before).unwrap();
        let resumed = start.elapsed();
        traffic.deliver(20).unwrap();

        drop(fault);
        let before = bytes_on(&to, "rxe1");
        let returned = traffic.run_until(|| bytes_on(&to, "rxe1") > before).unwrap();
        traffic.deliver(10).unwrap();
        let on_tcp = bytes_on(&to, "rail3");
        traffic.run_until(|| bytes_on(&to, "rxe1") > before + (4 << 20)).unwrap();
        assert_eq!(bytes_on(&to, "rail3"), on_tcp);
        println!(
            "lost {what}: noticed in {noticed:.2?}, and on TCP in {resumed:.2?}; RDMA returned in \
             {returned:.2?}"
        );
    }
}

pub fn a_peer_that_rdma_does_not_reach_is_reached_by_tcp() {
    let (from, to) = (auto(0, "60s"), auto(1, "60s"));
    let fault = Fault::silent_loss(1);
    let start = Instant::now();
    let mut traffic = Traffic::local(&from, &to, SIZES);
    println!("connected in {:.2?}", start.elapsed());
    traffic.deliver(20).unwrap();
    assert_eq!(bytes_on(&to, "rxe1"), 0);
    drop(fault);
    traffic.run_until(|| bytes_on(&to, "rxe1") > 1 << 20).unwrap();
}

pub fn verbs_by_name_at_either_end_never_becomes_tcp() {
    let (named, auto) = (host("rxe0", &[("WEFT_TIMEOUT", "5s")]), auto(1, "5s"));
    let pairs: [[&dyn Transport; 2]; 2] = [[&named, &auto], [&auto, &named]];
    for [from, to] in pairs {
        let mut traffic = Traffic::local(from, to, SIZES);
        traffic.deliver(7).unwrap();
        let _fault = Fault::pulled_cable(1);
        for failure in failures(&mut traffic) {
            assert_says(&failure, &["has been dead for 5s (WEFT_TIMEOUT)"]);
        }
    }
}

/// The shipped program, with two ranks that have RDMA and one that has none.
pub fn hosts_with_and_without_rdma_run_a_job() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let settings = [("NCCL_IB_HCA", "rxe0"), ("NCCL_IB_DISABLE", "1"), ("NCCL_IB_HCA", "rxe1")];
    let run = |rank: usize| {
        let mut weft = Command::new(weft_testing::program());
        weft.args([
            "collective",
            "all-to-all",
            "-b",
            "12",
            "-e",
            "1M",
            "-f",
            "16",
            "-n",
            "2",
            "-w",
            "1",
        ]);
        weft.envs(
            [("RANK", rank), ("WORLD_SIZE", 3), ("MASTER_PORT", port.into())]
                .map(|(name, number)| (name, number.to_string())),
        );
        weft.envs([("MASTER_ADDR", "127.0.0.1"), ("NCCL_SOCKET_IFNAME", "=rail2"), settings[rank]]);
        output_of(weft.env("NCCL_DEBUG", "WARN"))
    };
    let outputs = thread::scope(|scope| {
        [0, 1, 2].map(|rank| scope.spawn(move || run(rank))).map(|rank| rank.join().unwrap())
    });
    println!("{}", outputs[0]);
    for output in [&outputs[0], &outputs[2]] {
        assert_eq!(output.matches("such peers are reached over tcp").count(), 1, "{output}");
    }
}
