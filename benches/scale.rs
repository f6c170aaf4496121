//! Set-up time, memory and interference, from 200 to 2,000 connections over veth.
#![allow(clippy::print_stdout)]

use std::time::{Duration, Instant};
use weft_testing::footprint::{allow_all_descriptors, descriptors, heap_bytes, plugin_threads};
use weft_testing::hosts::{Host, isolated};
use weft_testing::traffic::{Place, Traffic, connect, until};

const COUNTS: [usize; 3] = [200, 1000, 2000];
const BATCH: usize = 200;
const ROUNDS: usize = 15;

/// One round's figures at one count of idle connections.
struct Sample {
    micros: f64,
    kib: f64,
    descriptors: f64,
    threads: f64,
    /// The busy connections' rates, over their rates with no idle connection.
    speeds: [f64; 2],
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// In messages a second. A run is no shorter than the period at which idle connections are polled.
fn rate(traffic: &mut Traffic) -> f64 {
    let time = Duration::from_millis(100);
    let rate = median((0..3).map(|_| {
        let before = traffic.sink.done;
        traffic.run_for(time).unwrap();
        (traffic.sink.done - before) as f64 / time.as_secs_f64()
    }));
    traffic.deliver(0).unwrap();
    rate
}

/// A machine's speed drifts by more than idle connections cost, so each round has its own baseline.
fn round(a: Place<'_>, b: Place<'_>, busy: &mut [Traffic; 2]) -> [Sample; 3] {
    let (alone, at_rest) = (busy.each_mut().map(rate), descriptors());
    let mut idle = Vec::with_capacity(COUNTS[2]);
    let samples = COUNTS.map(|count| {
        idle.resize_with(count - BATCH, || connect(a, b).unwrap());
        let (heap, open, start) = (heap_bytes(), descriptors(), Instant::now());
        idle.resize_with(count, || connect(a, b).unwrap());
        let each = |total: usize| total as f64 / BATCH as f64;
        Sample {
            micros: each(start.elapsed().as_micros() as usize),
            kib: each(heap_bytes() - heap) / 1024.0,
            descriptors: each(descriptors() - open),
            threads: plugin_threads().len() as f64,
            speeds: [0, 1].map(|size| rate(&mut busy[size]) / alone[size]),
        }
    });
    drop(idle);
    until(|| Ok((descriptors() <= at_rest).then_some(()))).unwrap();
    samples
}

fn main() {
    isolated(|| {
        allow_all_descriptors();
        let hosts = Host::pair(1);
        let plugins = hosts.each_ref().map(Host::plugin);
        let [a, b] = [0, 1].map(|side| Place(&hosts[side], &plugins[side], 0));
        let mut busy = [8, 1 << 20].map(|size| Traffic::new(a, b, &[size]).unwrap());
        println!("Medians of {ROUNDS} rounds, with both ends in this process.");
        println!("Costs are for each of the last {BATCH} connections.");
        let rounds = [(); ROUNDS].map(|()| round(a, b, &mut busy));
        println!("connections  set-up    memory  descriptors  threads  busy 8 B  busy 1 MiB");
        for (row, count) in COUNTS.into_iter().enumerate() {
            let of = |figure: fn(&Sample) -> f64| median(rounds.iter().map(|r| figure(&r[row])));
            println!(
                "{count:11} {:4.0} us {:5.0} KiB {:12.0} {:8} {:8.2}x {:10.2}x",
                of(|sample| sample.micros),
                of(|sample| sample.kib),
                of(|sample| sample.descriptors),
                of(|sample| sample.threads),
                of(|sample| sample.speeds[0]),
                of(|sample| sample.speeds[1]),
            );
        }
    });
}
