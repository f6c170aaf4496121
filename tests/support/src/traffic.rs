//! Checked traffic between two test hosts, driven from one thread.

use crate::hosts::Host;
use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};
use weft_core::transport::{Buffer, Connection, Receiver, Request, Sender, Transport};
use weft_core::{DeviceId, Qos, Result};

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

const DEPTH: usize = 8;
/// Message `n` starts `n` bytes into the pattern, modulo this prime.
const PHASES: usize = 4093;

/// A stream of messages, each checked on arrival. The transport must need no registration.
pub struct Traffic {
    // The ends go first, since they use the buffers.
    /// The sending end.
    pub sender: Box<dyn Sender>,
    /// The receiving end.
    pub receiver: Box<dyn Receiver>,
    hosts: [Host; 2],
    sizes: Vec<usize>,
    pattern: Vec<u8>,
    rooms: Vec<Vec<u8>>,
    sends: VecDeque<Request>,
    receives: VecDeque<Request>,
    sent: usize,
    /// The messages that have arrived.
    pub received: usize,
    /// Their bytes.
    pub bytes: u64,
}

impl Traffic {
    /// Connects, to send messages of each of `sizes` in turn.
    pub fn new(from: Place<'_>, to: Place<'_>, sizes: &[usize]) -> Result<Self> {
        let (sender, receiver) = connect(from, to)?;
        let largest = sizes.iter().copied().max().unwrap_or(0);
        let period: Vec<u8> = (0..65_521u32)
            .map(|at| (at.wrapping_mul(at).wrapping_mul(0x9e37_79b1) >> 24) as u8)
            .collect();
        Ok(Self {
            sender,
            receiver,
            hosts: [from.0.clone(), to.0.clone()],
            sizes: sizes.into(),
            pattern: period.repeat((largest + PHASES).div_ceil(period.len())),
            rooms: (0..DEPTH).map(|_| vec![0; largest]).collect(),
            sends: VecDeque::with_capacity(DEPTH),
            receives: VecDeque::with_capacity(DEPTH),
            sent: 0,
            received: 0,
            bytes: 0,
        })
    }

    fn place_in_pattern(&self, message: usize) -> std::ops::Range<usize> {
        message % PHASES..message % PHASES + self.sizes[message % self.sizes.len()]
    }

    /// Gives the sender a turn, to send the messages before `limit`.
    pub fn step_sender(&mut self, limit: usize) -> Result<()> {
        self.hosts[0].enter();
        while self.sends.len() < DEPTH && self.sent < limit {
            let range = self.place_in_pattern(self.sent);
            // SAFETY: the pattern never changes, and outlives the sender.
            let Some(request) = (unsafe { self.sender.send(&lend(&mut self.pattern[range])) })?
            else {
                break;
            };
            self.sends.push_back(request);
            self.sent += 1;
        }
        while let Some(&oldest) = self.sends.front()
            && self.sender.test(oldest, &mut [0; _])?.is_some()
        {
            self.sends.pop_front();
        }
        Ok(())
    }

    /// Gives the receiver a turn, to receive the messages before `limit`.
    pub fn step_receiver(&mut self, limit: usize) -> Result<()> {
        self.hosts[1].enter();
        while self.receives.len() < DEPTH && self.received + self.receives.len() < limit {
            let room = lend(&mut self.rooms[(self.received + self.receives.len()) % DEPTH]);
            // SAFETY: a room serves one receive at a time, and outlives the receiver.
            let Some(request) = (unsafe { self.receiver.receive(&[room]) })? else { break };
            self.receives.push_back(request);
        }
        let mut sizes = [0; _];
        while let Some(&oldest) = self.receives.front()
            && self.receiver.test(oldest, &mut sizes)?.is_some()
        {
            let expected = &self.pattern[self.place_in_pattern(self.received)];
            assert!(
                self.rooms[self.received % DEPTH][..sizes[0]] == *expected,
                "message {} is wrong",
                self.received
            );
            self.receives.pop_front();
            self.received += 1;
            self.bytes += sizes[0] as u64;
        }
        Ok(())
    }

    fn step(&mut self, limit: usize) -> Result<()> {
        let before = self.received;
        self.step_sender(limit)?;
        self.step_receiver(limit)?;
        if self.received == before {
            thread::yield_now();
        }
        Ok(())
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
        let (start, limit) =
            (Instant::now(), self.sent.max(self.received + self.receives.len()) + more);
        while self.received < limit || !self.sends.is_empty() {
            assert!(
                start.elapsed() < PATIENCE,
                "only {} of {limit} messages arrived",
                self.received
            );
            self.step(limit)?;
        }
        Ok(())
    }
}
