//! Set-up time, memory and interference, from 200 to 2,000 connections over veth.
#![allow(clippy::print_stdout)]

use std::time::{Duration, Instant};
use weft_testing::footprint::{allow_all_descriptors, descriptors, heap_bytes, plugin_threads};
use weft_testing::hosts::{Host, isolated};
use weft_testing::traffic::{Place, Traffic, connect};

const BATCH: usize = 200;

/// The median of several runs, in messages a second.
fn rate(traffic: &mut Traffic) -> f64 {
    let mut rates = [0; 7].map(|_| {
        let (before, time) = (traffic.received, Duration::from_millis(300));
        traffic.run_for(time).unwrap();
        (traffic.received - before) as f64 / time.as_secs_f64()
    });
    traffic.deliver(0).unwrap();
    rates.sort_by(f64::total_cmp);
    rates[3]
}

fn main() {
    isolated(|| {
        allow_all_descriptors();
        let hosts = Host::pair(1);
        let plugins = hosts.each_ref().map(Host::plugin);
        let [a, b] = [0, 1].map(|side| Place(&hosts[side], &plugins[side], 0));
        let mut busy = [8, 1 << 20].map(|size| Traffic::new(a, b, &[size]).unwrap());
        let alone = busy.each_mut().map(rate);
        let mut idle = Vec::with_capacity(2000);
        println!(
            "Both ends are in this process. Costs are for each of the last {BATCH} connections."
        );
        println!("connections  set-up    memory  descriptors  threads  busy 8 B  busy 1 MiB");
        for goal in [200, 1000, 2000] {
            idle.resize_with(goal - BATCH, || connect(a, b).unwrap());
            let (start, heap, open) = (Instant::now(), heap_bytes(), descriptors());
            idle.resize_with(goal, || connect(a, b).unwrap());
            let micros = start.elapsed().as_micros() as usize / BATCH;
            let (kib, open) =
                ((heap_bytes() - heap) / BATCH / 1024, (descriptors() - open) / BATCH);
            let beside = busy.each_mut().map(rate);
            let (threads, small, large) =
                (plugin_threads().len(), beside[0] / alone[0], beside[1] / alone[1]);
            println!(
                "{goal:11} {micros:4} us {kib:5} KiB {open:12} {threads:8} {small:8.2}x {large:10.2}x"
            );
        }
    });
}
