//! Checked messages in registered memory, between engines that this program links.

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use weft_core::transport::{Buffer, Connection, Receiver, Request, Sender, Transport};
use weft_core::{Env, Memory, Qos, Report, Result};
use weft_engine::Engine;
use weft_testing::traffic::{PATIENCE, until};
use weft_verbs::Verbs;

pub type Host = Engine<Verbs>;

const DEPTH: usize = 4;
const SIZES: [usize; 5] = [300_000, 8, 65_536, 1000, 0];
const LARGEST: usize = SIZES[0];
/// Message `n` starts `n` bytes into the pattern, modulo this prime.
const PHASES: usize = 251;

/// A host with the devices in `cards`.
pub fn host(cards: &str, settings: &[(&str, &str)]) -> Host {
    let env = Env::default().with("NCCL_IB_HCA", cards);
    let env = settings.iter().fold(env, |env, (name, value)| env.with(name, value));
    Engine::open(&env, &mut Report::default()).unwrap()
}

pub fn connect(from: &Host, to: &Host) -> Result<(Box<dyn Sender>, Box<dyn Receiver>)> {
    let (mut listener, mut handle) = to.listen(0)?;
    let sender = until(|| from.connect(0, &mut handle, Qos::default()))?;
    Ok((sender, until(|| listener.accept())?))
}

/// # Safety
/// The memory must stay mapped until it is deregistered, or `end` is dropped.
pub unsafe fn register(end: &dyn Connection, address: *mut u8, len: usize) -> Buffer {
    // SAFETY: the caller's promise.
    let region = unsafe { end.register(Memory::host(address, len)) }.unwrap();
    Buffer { address, len, tag: 0, region: Some(region) }
}

fn pattern() -> Vec<u8> {
    let period: Vec<u8> = (0..4093u32).map(|at| ((at * at) >> 3) as u8).collect();
    period.repeat((LARGEST + PHASES).div_ceil(period.len()))
}

pub struct Sending {
    // The end goes first, since it uses the memory.
    end: Box<dyn Sender>,
    _pattern: Vec<u8>,
    whole: Buffer,
    pending: VecDeque<Request>,
    sent: usize,
}

impl Sending {
    pub fn new(end: Box<dyn Sender>) -> Self {
        let mut pattern = pattern();
        // SAFETY: the pattern outlives the end.
        let whole = unsafe { register(&*end, pattern.as_mut_ptr(), pattern.len()) };
        Self { end, _pattern: pattern, whole, pending: VecDeque::new(), sent: 0 }
    }

    pub fn step(&mut self) -> Result<()> {
        while self.pending.len() < DEPTH {
            let address = self.whole.address.wrapping_add(self.sent % PHASES);
            let message = Buffer { address, len: SIZES[self.sent % SIZES.len()], ..self.whole };
            // SAFETY: the pattern never changes, and outlives the end.
            let Some(request) = (unsafe { self.end.send(&message) })? else { break };
            self.pending.push_back(request);
            self.sent += 1;
        }
        while let Some(&oldest) = self.pending.front()
            && self.end.test(oldest, &mut [0; _])?.is_some()
        {
            self.pending.pop_front();
        }
        Ok(())
    }
}

pub struct Receiving {
    end: Box<dyn Receiver>,
    rooms: Vec<u8>,
    whole: Buffer,
    pattern: Vec<u8>,
    pending: VecDeque<Request>,
    pub received: usize,
}

impl Receiving {
    pub fn new(end: Box<dyn Receiver>) -> Self {
        let mut rooms = vec![0; DEPTH * LARGEST];
        // SAFETY: the rooms outlive the end.
        let whole = unsafe { register(&*end, rooms.as_mut_ptr(), rooms.len()) };
        Self { end, rooms, whole, pattern: pattern(), pending: VecDeque::new(), received: 0 }
    }

    pub fn step(&mut self) -> Result<()> {
        while self.pending.len() < DEPTH {
            let room = (self.received + self.pending.len()) % DEPTH * LARGEST;
            let address = self.whole.address.wrapping_add(room);
            // SAFETY: a room serves one receive at a time, and outlives the end.
            let request =
                unsafe { self.end.receive(&[Buffer { address, len: LARGEST, ..self.whole }]) }?;
            self.pending.push_back(request.expect("few receives are pending"));
        }
        let mut sizes = [0; _];
        while let Some(&oldest) = self.pending.front()
            && self.end.test(oldest, &mut sizes)?.is_some()
        {
            let expected =
                &self.pattern[self.received % PHASES..][..SIZES[self.received % SIZES.len()]];
            let arrived = &self.rooms[self.received % DEPTH * LARGEST..][..sizes[0]];
            assert!(arrived == expected, "message {} is wrong", self.received);
            self.pending.pop_front();
            self.received += 1;
        }
        Ok(())
    }

    /// Closes with receives pending, and returns their memory, zeroed.
    pub fn abort(self) -> Vec<u8> {
        let Self { end, mut rooms, whole, .. } = self;
        // SAFETY: the region is this end's, and is not used again.
        unsafe { end.deregister(whole.region.unwrap()) }.unwrap();
        rooms.fill(0);
        rooms
    }
}

/// Both ends of a connection.
pub struct Stream(pub Sending, pub Receiving);

impl Stream {
    pub fn new(from: &Host, to: &Host) -> Self {
        let (sender, receiver) = connect(from, to).unwrap();
        Self(Sending::new(sender), Receiving::new(receiver))
    }

    /// Keeps messages flowing until `is_enough`, and returns how long that took.
    pub fn run_until(&mut self, mut is_enough: impl FnMut(&Self) -> bool) -> Duration {
        let start = Instant::now();
        while !is_enough(self) {
            assert!(start.elapsed() < PATIENCE, "stuck after {} messages", self.1.received);
            self.0.step().and_then(|()| self.1.step()).unwrap();
            std::thread::yield_now();
        }
        start.elapsed()
    }

    pub fn deliver(&mut self, messages: usize) -> Duration {
        let goal = self.1.received + messages;
        self.run_until(|stream| stream.1.received >= goal)
    }
}
