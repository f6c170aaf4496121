//! One link between two network namespaces, driven as the engine drives it.

mod framing;
mod liveness;
mod round_trip;
mod streams;

use crate::Tcp;
use crate::link::TcpLink;
use crate::listener::Listener;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};
use weft_core::fabric::{Event, Fabric, Link, Posted, Put, Readiness, Span, Target};
use weft_core::{Env, MemoryKind, Qos, Report, Result};
use weft_testing::hosts::Host;
use weft_testing::traffic::until;

const SENDER: usize = 0;
const RECEIVER: usize = 1;
const TICK: Duration = Duration::from_millis(100);
/// Only a hang takes this long.
const EVENTUALLY: Duration = Duration::from_secs(30);
const PIECE: usize = 800 * weft_core::LINE;
const PIECES: usize = 8;

fn is_readable(readiness: Readiness<'_>) -> bool {
    let Readiness::Descriptor(descriptor) = readiness else { panic!("it offers no descriptor") };
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())).unwrap() > 0
}

fn span(memory: &mut [u8]) -> Span<'static, ()> {
    Span { address: memory.as_mut_ptr(), len: memory.len(), kind: MemoryKind::Host, key: &() }
}

struct End {
    link: TcpLink,
    /// It makes no call, as if its process were stopped.
    is_stopped: bool,
    tended: Duration,
    notes: usize,
    /// The puts that were reported sent, or landed.
    puts: usize,
}

impl End {
    /// A quiet link gets no call until its descriptor is readable.
    fn step(&mut self, now: Duration) -> Result<()> {
        if self.is_stopped || (self.link.is_quiet() && !is_readable(self.link.arm())) {
            return Ok(());
        }
        self.link.poll(&mut |event| match event {
            Event::Note(_) => self.notes += 1,
            _ => self.puts += 1,
        })?;
        if !self.link.is_quiet() && now >= self.tended + TICK {
            self.tended = now;
            self.link.tend(now)?;
        }
        Ok(())
    }

    fn tell(&mut self, note: &[u8]) -> Posted {
        let posted = self.link.tell(note).unwrap();
        self.link.push().unwrap();
        posted
    }
}

struct Rig {
    /// They are dropped before the memory that they may touch.
    ends: [End; 2],
    source: Vec<u8>,
    room: Vec<u8>,
    /// The pieces that the sender's link has yet to take, by index.
    unposted: VecDeque<(usize, Target)>,
    hosts: [Host; 2],
    fabrics: [Tcp; 2],
    listener: Listener,
    started: Instant,
    /// How far the links' clock is ahead of the real one.
    skipped: Duration,
}

impl Rig {
    /// A quiet link, over which each end has sent one note.
    fn new(settings: &[(&str, &str)]) -> Self {
        Self::between(Host::pair(1), settings)
    }

    fn between(hosts: [Host; 2], settings: &[(&str, &str)]) -> Self {
        let env = settings.iter().fold(Env::default(), |env, (name, value)| env.with(name, value));
        let fabrics = hosts.each_ref().map(|host| {
            host.enter();
            Tcp::open(&env, &mut Report::default()).unwrap()
        });
        let (mut listener, address) = fabrics[RECEIVER].listen(0).unwrap();
        hosts[SENDER].enter();
        let mut dial = fabrics[SENDER].dial(0, &address, Qos::default()).unwrap();
        let dialled = until(|| fabrics[SENDER].poll_dial(&mut dial));
        let accepted = until(|| fabrics[RECEIVER].poll_accept(&mut listener));
        let end = |link: Result<TcpLink>| End {
            link: link.unwrap(),
            is_stopped: false,
            tended: Duration::ZERO,
            notes: 0,
            puts: 0,
        };
        let mut rig = Self {
            ends: [dialled, accepted].map(end),
            source: vec![0; PIECES * PIECE],
            room: vec![0; PIECES * PIECE],
            unposted: VecDeque::new(),
            hosts,
            fabrics,
            listener,
            started: Instant::now(),
            skipped: Duration::ZERO,
        };
        rig.ends.iter_mut().for_each(|end| assert_eq!(end.tell(b"hello"), Posted::Yes));
        rig.run_until(|rig| rig.ends.iter().all(|end| end.notes == 1) && rig.is_quiet()).unwrap();
        rig
    }

    fn step(&mut self) -> Result<()> {
        let receiver = &self.fabrics[RECEIVER];
        if !self.ends[RECEIVER].is_stopped && is_readable(receiver.arm_listener(&mut self.listener))
        {
            assert!(receiver.poll_accept(&mut self.listener)?.is_none());
        }
        if !self.unposted.is_empty() && !self.ends[SENDER].is_stopped {
            self.put_pieces()?;
        }
        let now = self.started.elapsed() + self.skipped;
        for (end, host) in self.ends.iter_mut().zip(&self.hosts) {
            host.enter();
            end.step(now)?;
        }
        Ok(())
    }

    #[track_caller]
    fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) -> Result<()> {
        let deadline = Instant::now() + EVENTUALLY;
        while !is_done(self) {
            assert!(Instant::now() < deadline, "it never happened");
            self.step()?;
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn run_for(&mut self, time: Duration) -> Result<()> {
        let start = Instant::now();
        self.run_until(|_| start.elapsed() > time)
    }

    fn is_quiet(&self) -> bool {
        self.ends.iter().all(|end| end.link.is_quiet())
    }

    /// The connected sockets that one end holds.
    fn sockets(&self, side: usize) -> usize {
        self.hosts[side].sh("ss -Htnp").lines().filter(|row| row.contains("pid=")).count()
    }

    /// Exposes the receiver's buffer, and begins to put a new message into it.
    fn start_message(&mut self) {
        let fill = self.source[0].wrapping_add(1);
        self.source.iter_mut().zip(0..).for_each(|(byte, at)| *byte = fill ^ (at % 251) as u8);
        self.ends.iter_mut().for_each(|end| end.puts = 0);
        // SAFETY: the buffer outlives the link, and is read only after it is withdrawn.
        let target = unsafe { self.ends[RECEIVER].link.expose(0, span(&mut self.room)) }.unwrap();
        self.unposted.extend((0..PIECES).map(|index| (index, target)));
        self.put_pieces().unwrap();
    }

    /// Gives the sender's link pieces until it is busy.
    fn put_pieces(&mut self) -> Result<()> {
        self.hosts[SENDER].enter();
        let sender = &mut self.ends[SENDER].link;
        while let Some(&(index, target)) = self.unposted.front() {
            let (op, offset) = (index as u32, index * PIECE);
            let source = span(&mut self.source[offset..offset + PIECE]);
            // SAFETY: the source outlives the link, and changes only after the message has landed.
            if unsafe { sender.put(Put { op, source, target, offset, stamp: op }) }? == Posted::Busy
            {
                break;
            }
            self.unposted.pop_front();
        }
        sender.push().map(drop)
    }

    fn finish_message(&mut self) {
        self.run_until(|rig| rig.ends.iter().all(|end| end.puts == PIECES)).unwrap();
        self.ends[RECEIVER].link.withdraw(0);
        assert!(self.source == self.room);
    }

    fn send_message(&mut self) {
        self.start_message();
        self.finish_message();
    }

    /// Adds a rule to the firewall for what arrives at the receiver.
    fn filter(&self, rule: &str) {
        self.hosts[RECEIVER].filter_input("test", rule);
    }
}
