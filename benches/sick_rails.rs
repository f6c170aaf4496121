//! What a sick second rail costs the shipped plugin, with no settings.
//!
//! Each cell runs beside the same traffic on one healthy rail. Words on the command line choose the
//! cells whose names hold them all.
#![allow(clippy::print_stdout)]

use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};
use weft_testing::hosts::{Host, isolated, isolated_with};
use weft_testing::traffic::{Place, Traffic};

/// The fault begins after this long. The rate is taken from `SETTLING` after that, for `MEASURED`,
/// and stalls count throughout.
const HEALTHY: Duration = Duration::from_secs(1);
const SETTLING: Duration = Duration::from_secs(3);
const MEASURED: Duration = Duration::from_secs(8);
const BURST_BYTES: usize = 1 << 20;
const BURST_PAUSE: Duration = Duration::from_millis(300);
const HALF_A_FLAP: Duration = Duration::from_millis(1500);
/// Of two hosts, in one process. A process has one cell of six hosts.
const CELLS_AT_ONCE: usize = 4;
/// A process is started for each such share of the machine. Six hosts saturate a smaller one.
const CORES_FOR_A_BATCH: usize = 4;
/// The variable that names a process's cells.
const BATCH: &str = "BENCH_CELLS";

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    /// Two healthy rails, which should give twice the rate.
    None,
    /// In percent, each way.
    Loss(u32),
    /// By this factor.
    Slow(u64),
    Mtu,
    Flaps,
}

#[derive(Clone, Copy)]
struct Cell {
    hosts: usize,
    size: usize,
    in_bursts: bool,
    fault: Fault,
    /// That of the first host. Connections are opened on rail 0.
    sick_rail: usize,
    is_from_the_start: bool,
}

impl Cell {
    fn name(&self) -> String {
        let fault = match self.fault {
            Fault::None => "none".into(),
            Fault::Loss(percent) => format!("loss-{percent}%"),
            Fault::Slow(factor) => format!("1/{factor}x"),
            Fault::Mtu => "mtu".into(),
            Fault::Flaps => "flaps".into(),
        };
        format!(
            "{}-hosts {fault:8} rail{} {:10} {:4}KiB {:6}",
            self.hosts,
            self.sick_rail,
            if self.is_from_the_start { "from-start" } else { "later" },
            self.size >> 10,
            if self.in_bursts { "bursts" } else { "steady" }
        )
    }
}

/// Hosts whose rails each meet at a bridge of one switch.
struct Cluster {
    switch: Host,
    hosts: Vec<Host>,
}

impl Cluster {
    fn new(hosts: usize, rails: usize) -> Self {
        let cluster =
            Self { switch: Host::alone(), hosts: (0..hosts).map(|_| Host::alone()).collect() };
        for rail in 0..rails {
            cluster.switch.sh(&format!("ip link add name bridge{rail} up type bridge"));
            for (index, host) in cluster.hosts.iter().enumerate() {
                let (port, switch) = (format!("port{index}{rail}"), cluster.switch.path());
                // Packets are cut to size before they leave, so that loss strikes them singly.
                host.sh(&format!(
                    "ip link add rail{rail} up gso_max_segs 1 type veth peer name {port} netns {switch}
                     ip address add 10.77.{rail}.{}/24 dev rail{rail}
                     nsenter --net={switch} ip link set {port} master bridge{rail} up",
                    index + 1
                ));
                cluster.shape(index, rail, cluster.rate_kbit());
                host.await_running(&format!("rail{rail}"));
            }
        }
        cluster
    }

    /// Low enough that the cells that run side by side leave two cores time to spare.
    fn rate_kbit(&self) -> u64 {
        if self.hosts.len() == 2 { 200_000 } else { 60_000 }
    }

    /// As when a link changes its speed, what was queued is lost: a new handle makes a new queue.
    fn shape(&self, host: usize, rail: usize, kbit: u64) {
        let handle = 1 + u8::from(kbit < self.rate_kbit());
        let queue = format!("root handle {handle}: tbf rate {kbit}kbit burst 32kb latency 50ms");
        self.hosts[host].sh(&format!("tc qdisc replace dev rail{rail} {queue}"));
        self.switch.sh(&format!("tc qdisc replace dev port{host}{rail} {queue}"));
    }

    /// Drops these packets in the switch, on their way to or from the first host.
    fn drop_packets(&self, rail: usize, packets: &str) {
        self.switch.sh(&format!(
            "nft 'table bridge fault {{ chain rules {{ type filter hook forward priority 0; \
               iifname port0{rail} {packets} drop; oifname port0{rail} {packets} drop; }}; }}'"
        ));
    }

    /// Returns at once, but for flaps, which go on `until` then.
    fn suffer(&self, fault: Fault, rail: usize, until: Instant) {
        match fault {
            Fault::None => {}
            Fault::Loss(percent) => {
                self.drop_packets(rail, &format!("numgen random mod 100 < {percent}"));
            }
            Fault::Slow(factor) => self.shape(0, rail, self.rate_kbit() / factor),
            Fault::Mtu => self.drop_packets(rail, "meta length > 1200"),
            Fault::Flaps => {
                for state in ["down", "up"].iter().cycle().take_while(|_| Instant::now() < until) {
                    self.switch.sh(&format!("ip link set port0{rail} {state}"));
                    thread::sleep(HALF_A_FLAP);
                }
            }
        }
    }
}

struct Outcome {
    bytes_per_second: f64,
    longest_stall: Duration,
}

/// Runs until every connection has finished its messages before `limit`. Returns the longest time
/// in which no message finished.
fn finish_step(connections: &mut [Traffic], limit: usize, lookahead: usize) -> Duration {
    let mut progressed_at = Instant::now();
    let mut longest = Duration::ZERO;
    while connections.iter().any(|traffic| traffic.sink.done < limit) {
        let mut has_progressed = false;
        for traffic in connections.iter_mut() {
            let before = traffic.sink.done;
            traffic.step_sender(limit + lookahead).unwrap();
            traffic.step_receiver(limit + lookahead).unwrap();
            if traffic.sink.done > before {
                longest =
                    longest.max(std::mem::replace(&mut progressed_at, Instant::now()).elapsed());
                has_progressed = true;
            }
        }
        if !has_progressed {
            thread::sleep(Duration::from_micros(200));
        }
    }
    longest
}

/// With two hosts the first sends to the second. With more, each sends to all.
fn measure(cell: Cell, is_sick: bool) -> Outcome {
    let cluster = &Cluster::new(cell.hosts, if is_sick { 2 } else { 1 });
    let is_there_already = is_sick && cell.is_from_the_start;
    if is_there_already {
        cluster.suffer(cell.fault, cell.sick_rail, Instant::now());
    }
    let plugins: Vec<_> = cluster.hosts.iter().map(Host::plugin).collect();
    let place = |host: usize| Place(&cluster.hosts[host], &plugins[host], 0);
    let senders = if cell.hosts == 2 { 1 } else { cell.hosts };
    let pairs = (0..senders).flat_map(|from| (0..cell.hosts).map(move |to| (from, to)));
    let connect = |(from, to)| Traffic::new(place(from), place(to), &[cell.size]).unwrap();
    let mut connections: Vec<_> = pairs.filter(|(from, to)| from != to).map(connect).collect();

    let start = Instant::now() + HEALTHY + SETTLING;
    let end = start + MEASURED;
    thread::scope(|scope| {
        if is_sick && !is_there_already {
            scope.spawn(move || {
                thread::sleep(HEALTHY);
                cluster.suffer(cell.fault, cell.sick_rail, end);
            });
        }
        let step = BURST_BYTES / cell.size;
        let lookahead = if cell.in_bursts { 0 } else { 4 * step };
        let (mut limit, mut bytes, mut busy) = (0, 0, Duration::ZERO);
        let mut longest_stall = Duration::ZERO;
        let delivered = |connections: &[Traffic]| -> u64 {
            connections.iter().map(|traffic| traffic.sink.bytes).sum()
        };
        while Instant::now() < end || busy.is_zero() {
            let (began, before) = (Instant::now(), delivered(&connections));
            limit += step;
            longest_stall = longest_stall.max(finish_step(&mut connections, limit, lookahead));
            if began >= start {
                (bytes, busy) = (bytes + delivered(&connections) - before, busy + began.elapsed());
            }
            if cell.in_bursts {
                thread::sleep(BURST_PAUSE);
            }
        }
        Outcome { bytes_per_second: bytes as f64 / busy.as_secs_f64(), longest_stall }
    })
}

fn cells() -> Vec<Cell> {
    let faults = [1, 5, 20, 50].map(Fault::Loss).into_iter();
    let faults =
        faults.chain([Fault::Slow(100), Fault::Slow(1000), Fault::Mtu, Fault::Flaps, Fault::None]);
    let mut cells = Vec::new();
    for (hosts, fault) in
        [2, 6].into_iter().flat_map(|hosts| faults.clone().map(move |it| (hosts, it)))
    {
        for variant in 0..16 {
            let is = |bit: u32| variant >> bit & 1 == 1;
            let cell = Cell {
                hosts,
                fault,
                in_bursts: is(0),
                size: if is(1) { 1 << 20 } else { 8 << 10 },
                sick_rail: is(2).into(),
                is_from_the_start: is(3),
            };
            let differs = match fault {
                Fault::None => cell.sick_rail == 0 && !cell.is_from_the_start,
                Fault::Flaps => !cell.is_from_the_start,
                _ => true,
            };
            cells.extend(differs.then_some(cell));
        }
    }
    cells
}

fn run_side_by_side(cells: &[Cell]) {
    thread::scope(|scope| {
        let start =
            |&cell| [true, false].map(|is_sick| scope.spawn(move || measure(cell, is_sick)));
        for (cell, runs) in cells.iter().zip(cells.iter().map(start).collect::<Vec<_>>()) {
            let [sick, healthy] = runs.map(|run| run.join().unwrap());
            println!(
                "{}  {:4.0}% of {:5.1} MB/s, longest stall {:.2} s beside {:.2} s",
                cell.name(),
                100.0 * sick.bytes_per_second / healthy.bytes_per_second,
                healthy.bytes_per_second / 1e6,
                sick.longest_stall.as_secs_f64(),
                healthy.longest_stall.as_secs_f64()
            );
        }
    });
}

fn main() {
    if let Ok(batch) = env::var(BATCH) {
        let mut cells = cells();
        cells.retain(|cell| batch.contains(&cell.name()));
        return isolated(|| run_side_by_side(&cells));
    }
    let words: Vec<_> = env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    let is_chosen = |cell: &Cell| words.iter().all(|word| cell.name().contains(word));
    let chosen: Vec<_> = cells().into_iter().filter(is_chosen).collect();
    // A loaded plugin is never unloaded, so each batch has a process of its own.
    let batches = chosen
        .chunk_by(|left, right| left.hosts == right.hosts)
        .flat_map(|alike| alike.chunks(if alike[0].hosts == 2 { CELLS_AT_ONCE } else { 1 }));
    let batches = Mutex::new(batches);
    let next = || batches.lock().unwrap().next();
    let work = || {
        while let Some(batch) = next() {
            let names: String = batch.iter().map(Cell::name).collect();
            isolated_with(|command| _ = command.env(BATCH, names), || {});
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get().div_ceil(CORES_FOR_A_BATCH) {
            // The name tells `isolated_with` that this is no test.
            thread::Builder::new().name("main".into()).spawn_scoped(scope, work).unwrap();
        }
    });
}
