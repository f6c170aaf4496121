//! Checked traffic between two test hosts, driven from one thread.

use crate::hosts::Host;
use std::thread;
use std::time::{Duration, Instant};
use weft_conformance::traffic::{Failure, Plan, Sink, Source};
use weft_core::transport::{Buffer, Connection, Receiver, Request, Sender, Transport};
use weft_core::{DeviceId, MemoryKind, Qos, Result};

/// Long enough for a loaded machine. Only a hang reaches it.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Repeats `attempt` until it gives a value or an error.
pub fn until<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        assert!(start.elapsed() < PATIENCE, "nothing happened in {PATIENCE:?}");
        thread::sleep(Duration::from_micros(200));
    }
}

/// The first size of a request, once it is done.
pub fn finish(end: &dyn Connection, request: Request) -> Result<usize> {
    let mut sizes = [0; _];
    until(|| end.test(request, &mut sizes)).map(|_| sizes[0])
}

/// An unregistered buffer with tag 0.
pub fn lend(memory: &mut [u8]) -> Buffer {
    Buffer { address: memory.as_mut_ptr(), len: memory.len(), tag: 0, region: None }
}

/// One device of a transport on a host.
#[derive(Clone, Copy)]
pub struct Place<'a>(pub &'a Host, pub &'a dyn Transport, pub DeviceId);

/// Opens a connection.
pub fn connect(from: Place<'_>, to: Place<'_>) -> Result<(Box<dyn Sender>, Box<dyn Receiver>)> {
    to.0.enter();
    let (mut listener, mut handle) = to.1.listen(to.2)?;
    from.0.enter();
    let sender = until(|| from.1.connect(from.2, &mut handle, Qos::default()))?;
    to.0.enter();
    Ok((sender, until(|| listener.accept())?))
}

/// A wrong byte is never an outcome that a test expects.
fn unless_wrong<T>(outcome: Result<T, Failure>) -> Result<T> {
    outcome.map_err(|failure| match failure {
        Failure::Wrong(fault) => panic!("{fault}"),
        Failure::Call(error) => error,
    })
}

/// An endless stream of checked messages, with both ends in this process.
pub struct Traffic {
    /// The sending end.
    pub sender: Box<dyn Sender>,
    /// The receiving end.
    pub receiver: Box<dyn Receiver>,
    /// What it sends.
    pub source: Source,
    /// What it receives.
    pub sink: Sink,
    hosts: [Host; 2],
}

impl Traffic {
    /// Connects, to send messages of each of `sizes` in turn.
    pub fn new(from: Place<'_>, to: Place<'_>, sizes: &[usize]) -> Result<Self> {
        Self::over(from, to, sizes, MemoryKind::Host)
    }

    /// The same, between the first devices of two transports on this host.
    pub fn local(from: &dyn Transport, to: &dyn Transport, sizes: &[usize]) -> Self {
        let host = Host::current();
        Self::new(Place(&host, from, 0), Place(&host, to, 0), sizes).expect("connecting")
    }

    /// Any `kind` but the host's is a pretence, for a stand-in library.
    pub fn over(from: Place<'_>, to: Place<'_>, sizes: &[usize], kind: MemoryKind) -> Result<Self> {
        let ((sender, receiver), plan) = (connect(from, to)?, Plan::cycling(sizes, 0));
        let source = Source::new(&*sender, plan.clone(), kind)?;
        let sink = Sink::new(&*receiver, plan, kind)?;
        Ok(Self { sender, receiver, source, sink, hosts: [from.0.clone(), to.0.clone()] })
    }

    /// Gives the sender a turn, to send the messages before `limit`.
    pub fn step_sender(&mut self, limit: usize) -> Result<()> {
        self.hosts[0].enter();
        self.source.limit = limit;
        unless_wrong(self.source.advance(&*self.sender)).map(drop)
    }

    /// Gives the receiver a turn, to receive the messages before `limit`.
    pub fn step_receiver(&mut self, limit: usize) -> Result<()> {
        self.hosts[1].enter();
        self.sink.limit = limit;
        unless_wrong(self.sink.advance(&*self.receiver)).map(drop)
    }

    fn step(&mut self, limit: usize) -> Result<()> {
        let before = self.sink.done;
        self.step_sender(limit)?;
        self.step_receiver(limit)?;
        if self.sink.done == before {
            thread::yield_now();
        }
        Ok(())
    }

    /// Keeps the messages flowing until `is_enough`, and returns how long that took.
    pub fn run_until(&mut self, mut is_enough: impl FnMut() -> bool) -> Result<Duration> {
        let start = Instant::now();
        while !is_enough() {
            assert!(start.elapsed() < PATIENCE, "stuck after {} messages", self.sink.done);
            self.step(usize::MAX)?;
        }
        Ok(start.elapsed())
    }

    /// Keeps the messages flowing for `time`.
    pub fn run_for(&mut self, time: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < time {
            self.step(usize::MAX)?;
        }
        Ok(())
    }

    /// Finishes the messages under way and `more`, leaving nothing pending.
    pub fn deliver(&mut self, more: usize) -> Result<()> {
        let (start, limit) = (Instant::now(), self.source.posted.max(self.sink.posted) + more);
        while self.sink.done.min(self.source.done) < limit {
            assert!(start.elapsed() < PATIENCE, "{} of {limit} messages arrived", self.sink.done);
            self.step(limit)?;
        }
        Ok(())
    }
}
