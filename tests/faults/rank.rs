//! A rank's process. It plays NCCL's proxy thread, and follows the orders on its standard input.
//! A wrong byte ends it with a panic.

use crate::orders::{Child, EndPlan, EndReport, Footprint, Id, Order, Report};
use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{env, fs, mem, process, thread};
use weft_conformance::Pattern;
use weft_conformance::traffic::{Failure, Plan, Sink, Source};
use weft_core::transport::{Handle, Listener, Receiver, Sender, Transport};
use weft_core::{MemoryKind, Qos};
use weft_foreign::Foreign;
use weft_testing::footprint::{descriptors, heap_bytes};

/// The pause between turns, which lets many ranks share a processor.
const NAP: Duration = Duration::from_millis(2);
/// The closed ends whose memory is still watched. That of older ones is unmapped.
const WATCHED: usize = 16;

fn memory_kind() -> MemoryKind {
    if env::var_os("TEST_GPU_MEMORY").is_some() { MemoryKind::Cuda } else { MemoryKind::Host }
}

enum Stage {
    Listening(Box<dyn Listener>),
    Connecting(Box<Handle>),
    Sending(Box<dyn Sender>, Source),
    Receiving(Box<dyn Receiver>, Sink),
}

struct End {
    plan: EndPlan,
    stage: Stage,
    error: Option<String>,
}

impl End {
    fn step(&mut self, plugin: &Foreign) -> Result<(), Failure> {
        let EndPlan { id, device, ref sizes, limit, .. } = self.plan;
        let plan = || Plan::cycling(sizes, id * 1000);
        match &mut self.stage {
            Stage::Listening(listener) => {
                if let Some(receiver) = listener.accept()? {
                    let mut sink = Sink::new(&*receiver, plan(), memory_kind())?;
                    sink.flushes = memory_kind() == MemoryKind::Cuda;
                    self.stage = Stage::Receiving(receiver, sink);
                }
            }
            Stage::Connecting(handle) => {
                if let Some(sender) = plugin.connect(device, handle, Qos::default())? {
                    let source = Source::new(&*sender, plan(), memory_kind())?;
                    self.stage = Stage::Sending(sender, source);
                }
            }
            Stage::Sending(sender, source) => {
                source.limit = limit;
                source.advance(&**sender)?;
            }
            Stage::Receiving(receiver, sink) => {
                sink.limit = limit;
                sink.advance(&**receiver)?;
            }
        }
        Ok(())
    }

    fn report(&self) -> EndReport {
        let (is_open, posted, done) = match &self.stage {
            Stage::Sending(_, source) => (true, source.posted, source.done),
            Stage::Receiving(_, sink) => (true, sink.posted, sink.done),
            Stage::Listening(_) | Stage::Connecting(_) => (false, 0, 0),
        };
        EndReport { is_open, posted, done, error: self.error.clone() }
    }
}

enum Closed {
    Source(Source),
    Sink(Sink),
}

#[derive(Default)]
struct Rank {
    ends: BTreeMap<Id, End>,
    communicators: BTreeMap<usize, Foreign>,
    closed: VecDeque<Closed>,
    children: Vec<libc::pid_t>,
    exits_after: Option<(Id, bool)>,
    longest_turn: Duration,
}

fn init() -> Foreign {
    // SAFETY: it is our own plugin.
    unsafe { Foreign::load(env::var_os("TEST_PLUGIN").unwrap(), None) }.unwrap()
}

/// How long this thread has waited for a processor.
fn time_in_run_queue() -> Duration {
    let counters = fs::read_to_string("/proc/thread-self/schedstat").unwrap();
    Duration::from_nanos(counters.split(' ').nth(1).unwrap().parse().unwrap())
}

impl Rank {
    fn turn(&mut self) {
        for end in self.ends.values_mut().filter(|end| end.error.is_none()) {
            match end.step(&self.communicators[&end.plan.communicator]) {
                Ok(()) => {}
                Err(Failure::Call(error)) => end.error = Some(error.to_string()),
                Err(Failure::Wrong(fault)) => panic!("connection {}: {fault}", end.plan.id),
            }
        }
    }

    fn timed_turn(&mut self) {
        let (start, queued) = (Instant::now(), time_in_run_queue());
        self.turn();
        let took = start.elapsed();
        if took > self.longest_turn {
            let own = took.saturating_sub(time_in_run_queue() - queued);
            self.longest_turn = self.longest_turn.max(own);
        }
    }

    fn add(&mut self, plan: EndPlan, stage: impl FnOnce(&Foreign) -> Stage) {
        let stage = stage(self.communicators.entry(plan.communicator).or_insert_with(init));
        self.ends.insert(plan.id, End { plan, stage, error: None });
    }

    /// NCCL frees and reuses a buffer as soon as `deregMr` has returned, whatever that returned.
    fn close(&mut self, id: Id) {
        // SAFETY: each arena goes back to its own end, which then posts nothing.
        unsafe {
            match self.ends.remove(&id).unwrap().stage {
                Stage::Sending(sender, source) => {
                    let _ = source.arena.deregister(&*sender);
                    source.arena.fill(Pattern::REUSED);
                    self.closed.push_back(Closed::Source(source));
                }
                Stage::Receiving(receiver, mut sink) => {
                    let _ = sink.arena.deregister(&*receiver);
                    sink.abandon().unwrap_or_else(|fault| panic!("connection {id}: {fault}"));
                    self.closed.push_back(Closed::Sink(sink));
                }
                Stage::Listening(_) | Stage::Connecting(_) => {}
            }
        }
        if self.closed.len() > WATCHED {
            self.watch();
            let arena = match self.closed.pop_front().unwrap() {
                Closed::Source(source) => source.arena,
                Closed::Sink(sink) => sink.arena,
            };
            drop(mem::ManuallyDrop::into_inner(arena.pages));
        }
    }

    fn close_all(&mut self) {
        while let Some(&id) = self.ends.keys().next() {
            self.close(id);
        }
        self.communicators.clear();
    }

    fn watch(&self) {
        for end in self.ends.values() {
            if let Stage::Receiving(_, sink) = &end.stage {
                sink.check_idle_buffers().unwrap();
            }
        }
        for closed in &self.closed {
            if let Closed::Sink(sink) = closed {
                sink.check_idle_buffers().expect("after deregMr");
            }
        }
    }

    fn fork(&mut self, child: Child) {
        // SAFETY: this is what a framework does, and the child never returns to the caller.
        match (unsafe { libc::fork() }, child) {
            (0, Child::Lingers) => {
                // SAFETY: the child has no more use for its parent's orders.
                unsafe { libc::close(libc::STDIN_FILENO) };
                thread::sleep(Duration::from_secs(60));
            }
            (0, Child::Exits) => {}
            (0, Child::Meddles) => {
                (0..10).for_each(|_| self.turn());
                self.close_all();
            }
            (process, _) => return self.children.push(process),
        }
        process::exit(0);
    }

    fn obey(&mut self, order: Order) -> Report {
        let mut report = Report::default();
        let handle = |bytes: Vec<u8>| Box::<Handle>::try_from(bytes).unwrap();
        match order {
            Order::Report => {}
            Order::Init(communicator) => _ = self.communicators.insert(communicator, init()),
            Order::Listen(plan) => {
                let device = plan.device;
                self.add(plan, |plugin| {
                    let (listener, handle) = plugin.listen(device).unwrap();
                    report.handle = handle.into();
                    Stage::Listening(listener)
                });
            }
            Order::Connect(plan, bytes) => self.add(plan, |_| Stage::Connecting(handle(bytes))),
            Order::AbortConnect(bytes) => _ = init().connect(0, &mut handle(bytes), Qos::default()),
            Order::Limit(id, limit) => self.ends.get_mut(&id).unwrap().plan.limit = limit,
            Order::Close(id) => self.close(id),
            Order::Finalize(communicator) => _ = self.communicators.remove(&communicator),
            Order::Watch => self.watch(),
            Order::Fork(child) => self.fork(child),
            Order::ExitAfter { id, total, closes } => {
                self.ends.get_mut(&id).unwrap().plan.limit = total;
                self.exits_after = Some((id, closes));
            }
            Order::Measure => {
                let threads = fs::read_dir("/proc/self/task").unwrap().count();
                report.footprint =
                    Footprint { heap: heap_bytes(), descriptors: descriptors(), threads };
            }
        }
        self.children.retain(|&child| {
            let mut status = 0;
            // SAFETY: it is our child, and `status` is valid.
            let has_ended = unsafe { libc::waitpid(child, &mut status, libc::WNOHANG) } == child;
            assert_eq!(status, 0, "a forked child ended badly");
            !has_ended
        });
        report.ends = self.ends.iter().map(|(&id, end)| (id, end.report())).collect();
        Report { children: self.children.len(), longest_turn: self.longest_turn, ..report }
    }

    fn exit_if_due(&mut self) {
        let Some((id, closes)) = self.exits_after else { return };
        let end = &self.ends[&id];
        if end.error.is_some() || end.report().done >= end.plan.limit {
            eprintln!("exiting with {:?}", end.report());
            if closes {
                self.close_all();
            }
            process::exit(0);
        }
    }
}

pub fn serve() -> ! {
    let level = tracing_subscriber::filter::LevelFilter::INFO;
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(std::io::stderr)
        .init();
    if std::env::var_os("TEST_COMPRESSIBLE").is_some() {
        weft_conformance::Pattern::make_all_compressible();
    }
    // SAFETY: the case gave this process a socket for its input, which nothing else uses.
    let socket = unsafe { UnixStream::from_raw_fd(libc::STDIN_FILENO) };
    socket.set_nonblocking(true).unwrap();
    let (mut orders, mut line) = (BufReader::new(&socket), String::new());
    // A panic must not wait for closes.
    let mut rank = mem::ManuallyDrop::new(Rank::default());
    loop {
        match orders.read_line(&mut line) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => thread::sleep(NAP),
            Ok(1..) => {
                let report = rank.obey(serde_json::from_str(&mem::take(&mut line)).unwrap());
                (&socket)
                    .write_all((serde_json::to_string(&report).unwrap() + "\n").as_bytes())
                    .unwrap();
            }
            _ => process::abort(),
        }
        rank.timed_turn();
        rank.exit_if_due();
    }
}
