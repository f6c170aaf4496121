//! Set-up time, memory, descriptors, idle CPU time and interference, with up to 20,000 connections
//! to 200 peers over two veth rails. The peers are engines in a second process, so that this one's
//! figures are those of one rank.
#![allow(clippy::print_stdout)]

use std::io::{Read, Write, stdin, stdout};
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};
use weft_core::transport::{Buffer, Handle, Listener, Receiver, Sender, Transport};
use weft_core::{Env, Qos, Report};
use weft_engine::Engine;
use weft_tcp::Tcp;
use weft_testing::footprint::{allow_all_descriptors, descriptors, heap_bytes, plugin_threads};
use weft_testing::hosts::{Host, isolated, rerun, role};
use weft_testing::traffic::{Place, Traffic, connect, finish, until};

const PEERS: [usize; 2] = [20, 200];
/// Each peer has this many connections each way.
const EACH_WAY: usize = 50;
const RAILS: usize = 2;
const ROUNDS: usize = 3;
/// Longer than a connection keeps its tables, or a link its streams.
const QUIET_AFTER: Duration = Duration::from_secs(17);
const IDLE_WINDOW: Duration = Duration::from_secs(3);

/// One process's ends of the connections.
struct Ends {
    senders: Vec<Box<dyn Sender>>,
    receivers: Vec<Box<dyn Receiver>>,
}

/// The listeners of one process, with the transport of each.
struct Listening<'a>(Vec<(&'a dyn Transport, Box<dyn Listener>, Handle)>);

impl<'a> Listening<'a> {
    fn new(transports: impl Iterator<Item = &'a dyn Transport>) -> Self {
        let each = transports.flat_map(|transport| [transport; EACH_WAY]).enumerate();
        let listen = |(index, transport): (usize, &'a dyn Transport)| {
            let (listener, handle) = transport.listen(index % RAILS).unwrap();
            (transport, listener, handle)
        };
        Self(each.map(listen).collect())
    }

    fn write_handles(&self, to: &mut impl Write) {
        self.0.iter().for_each(|(.., handle)| to.write_all(handle).unwrap());
        to.flush().unwrap();
    }

    fn read_handles(&self, from: &mut impl Read) -> Vec<Handle> {
        let mut handles = vec![[0; _]; self.0.len()];
        from.read_exact(handles.as_flattened_mut()).unwrap();
        handles
    }

    /// Begins every connect and every accept, and then polls them all in turn, as NCCL does.
    fn open_all(mut self, mut handles: Vec<Handle>) -> Ends {
        let mut senders: Vec<_> = handles.iter().map(|_| None).collect();
        let mut receivers: Vec<_> = handles.iter().map(|_| None).collect();
        until(|| {
            for (index, (transport, listener, _)) in self.0.iter_mut().enumerate() {
                if senders[index].is_none() {
                    let handle = &mut handles[index];
                    senders[index] = transport.connect(index % RAILS, handle, Qos::default())?;
                }
                if receivers[index].is_none() {
                    receivers[index] = listener.accept()?;
                }
            }
            let are_open =
                senders.iter().all(Option::is_some) && receivers.iter().all(Option::is_some);
            Ok(are_open.then_some(()))
        })
        .unwrap();
        Ends {
            senders: senders.into_iter().flatten().collect(),
            receivers: receivers.into_iter().flatten().collect(),
        }
    }
}

impl Ends {
    /// Moves one message over every connection.
    fn exchange(&self) {
        for sender in &self.senders {
            // SAFETY: the buffer is empty.
            finish(&**sender, until(|| unsafe { sender.send(&Buffer::EMPTY) }).unwrap()).unwrap();
        }
        for receiver in &self.receivers {
            // SAFETY: the buffer is empty.
            let request = until(|| unsafe { receiver.receive(&[Buffer::EMPTY]) }).unwrap();
            finish(&**receiver, request).unwrap();
        }
    }
}

/// The second process. It exchanges messages at a byte on its input, and leaves at the end of it.
fn play_peers(count: usize) {
    let open = |_| Engine::<Tcp>::open(&Env::default(), &mut Report::default()).unwrap();
    let engines: Vec<_> = (0..count).map(open).collect();
    let listening = Listening::new(engines.iter().map(|engine| engine as _));
    listening.write_handles(&mut stdout());
    let handles = listening.read_handles(&mut stdin());
    let ends = listening.open_all(handles);
    while stdin().read(&mut [0]).unwrap() > 0 {
        ends.exchange();
    }
}

/// One round's figures at one count of peers.
struct Sample {
    micros: f64,
    /// Of a connection that is new, and of one that has been used and is idle again.
    kib: [f64; 2],
    descriptors: f64,
    percent_of_a_core: f64,
    /// The busy connections' rates, over their rates with no idle connection.
    speeds: [f64; 2],
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// In messages a second. A run is no shorter than the service thread's longest period.
fn rate(traffic: &mut Traffic) -> f64 {
    let time = weft_metrics::INTERVAL;
    let rate = median((0..3).map(|_| {
        let before = traffic.sink.done;
        traffic.run_for(time).unwrap();
        (traffic.sink.done - before) as f64 / time.as_secs_f64()
    }));
    traffic.deliver(0).unwrap();
    rate
}

fn idle_percent() -> f64 {
    let before: u64 = plugin_threads().iter().sum();
    thread::sleep(IDLE_WINDOW);
    (plugin_threads().iter().sum::<u64>() - before) as f64 / IDLE_WINDOW.as_nanos() as f64 * 100.0
}

/// A machine's speed drifts by more than idle connections cost, so each round has its own baseline,
/// from before and after them.
fn round(peers: usize, [a, b]: [Place<'_>; 2], busy: &mut [Traffic; 2]) -> Sample {
    let before = busy.each_mut().map(rate);
    thread::sleep(QUIET_AFTER);
    b.0.enter();
    let mut command = rerun(&[], &peers.to_string());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut to_peers, mut from_peers) =
        (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    a.0.enter();
    let (heap, open) = (heap_bytes(), descriptors());
    let each = |total: f64| total / (2 * EACH_WAY * peers) as f64;
    let kib = || each(heap_bytes().saturating_sub(heap) as f64) / 1024.0;

    let listening = Listening::new(std::iter::repeat_n(a.1, peers));
    let handles = listening.read_handles(&mut from_peers);
    let start = Instant::now();
    listening.write_handles(&mut to_peers);
    let ends = listening.open_all(handles);
    let micros = each(start.elapsed().as_micros() as f64);
    thread::sleep(IDLE_WINDOW);
    let new_kib = kib();

    to_peers.write_all(&[0]).unwrap();
    ends.exchange();
    thread::sleep(QUIET_AFTER);
    let kib = [new_kib, kib()];
    let descriptors = (descriptors() - open) as f64 / (peers * RAILS) as f64;
    let percent_of_a_core = idle_percent();
    // The busy connections share their own peer with as many as any other has.
    let siblings: Vec<_> = (0..EACH_WAY).map(|_| connect(a, b).unwrap()).collect();
    thread::sleep(IDLE_WINDOW);
    let beside = busy.each_mut().map(rate);

    drop((ends, siblings, to_peers));
    assert!(child.wait().unwrap().success());
    thread::sleep(IDLE_WINDOW);
    let after = busy.each_mut().map(rate);
    let speeds = [0, 1].map(|size| 2.0 * beside[size] / (before[size] + after[size]));
    Sample { micros, kib, descriptors, percent_of_a_core, speeds }
}

fn main() {
    allow_all_descriptors();
    if let Some(count) = role().and_then(|role| role.parse().ok()) {
        return play_peers(count);
    }
    isolated(|| {
        let hosts = Host::pair(RAILS);
        let plugins = hosts.each_ref().map(Host::plugin);
        let places = [0, 1].map(|side| Place(&hosts[side], &plugins[side], 0));
        let mut busy =
            [8, 1 << 20].map(|size| Traffic::new(places[0], places[1], &[size]).unwrap());
        println!("Medians of {ROUNDS} rounds. Set-up and memory are for each connection, and");
        println!("descriptors for each peer and rail.");
        println!(
            "connections peers  set-up       new      used descriptors   idle busy 8 B busy 1 MiB"
        );
        for peers in PEERS {
            let samples: Vec<_> = (0..ROUNDS).map(|_| round(peers, places, &mut busy)).collect();
            let of = |figure: fn(&Sample) -> f64| median(samples.iter().map(figure));
            println!(
                "{:11} {peers:5} {:4.0} us {:5.1} KiB {:5.1} KiB {:11.2} {:5.2}% {:7.2}x {:9.2}x",
                2 * EACH_WAY * peers,
                of(|sample| sample.micros),
                of(|sample| sample.kib[0]),
                of(|sample| sample.kib[1]),
                of(|sample| sample.descriptors),
                of(|sample| sample.percent_of_a_core),
                of(|sample| sample.speeds[0]),
                of(|sample| sample.speeds[1]),
            );
        }
    });
}
