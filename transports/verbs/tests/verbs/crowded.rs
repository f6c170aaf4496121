//! One link on the software NIC under the load of hundreds of flows, driven with no engine.

use crate::stand_in::Host;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;
use weft_core::fabric::{Address, Event, Fabric, Link, Posted, Put, SLOTS, Span, Target};
use weft_core::{Env, LINE, Memory, MemoryKind, Qos, Report};
use weft_testing::hosts::isolated_with;
use weft_testing::traffic::until;
use weft_verbs::Verbs;

type VerbsLink = <Verbs as Fabric>::Link;
type Key = <Verbs as Fabric>::Key;

/// Each slot's buffer takes this many puts of one line each.
const PIECES: usize = 4;
const PUTS: usize = SLOTS * PIECES;
/// The memory has the sources, and then the slots' buffers.
const HALF: usize = PUTS * LINE;

fn one_card(command: &mut Command) {
    Host::with_one_card().configure(command).env("NCCL_SOCKET_IFNAME", "=lo");
}

/// A card that talks to itself.
struct Card {
    listener: <Verbs as Fabric>::Listener,
    address: Address,
    /// It is never freed.
    memory: *mut u8,
    key: Key,
    verbs: Verbs,
}

impl Card {
    fn open(env: &Env) -> Self {
        let verbs = Verbs::open(env, &mut Report::default()).unwrap();
        let (listener, address) = verbs.listen(0).unwrap();
        let bytes = (0..2 * HALF).map(|at| if at < HALF { (at % 251 + 1) as u8 } else { 0 });
        let memory = Vec::from_iter(bytes).leak().as_mut_ptr();
        // SAFETY: the memory is never freed.
        let key = unsafe { verbs.register(0, Memory::host(memory, 2 * HALF)) }.unwrap();
        Self { listener, address, memory, key, verbs }
    }

    fn connect(&mut self) -> [VerbsLink; 2] {
        let mut dial = self.verbs.dial(0, &self.address, Qos::default()).unwrap();
        let mut accepted = None;
        let mut accept = || {
            if accepted.is_none() {
                accepted = self.verbs.poll_accept(&mut self.listener).unwrap();
            }
            accepted.is_some()
        };
        let dialled = until(|| {
            accept();
            self.verbs.poll_dial(&mut dial)
        });
        until(|| Ok(accept().then_some(()))).unwrap();
        [dialled.unwrap(), accepted.unwrap()]
    }

    fn span(&self, offset: usize, len: usize) -> Span<'_, Key> {
        let address = self.memory.wrapping_add(offset);
        Span { address, len, kind: MemoryKind::Host, key: &self.key }
    }

    fn expose_all(&self, link: &mut VerbsLink) -> Vec<Target> {
        let expose = |slot| {
            let buffer = self.span(HALF + usize::from(slot) * PIECES * LINE, PIECES * LINE);
            // SAFETY: the buffer is never freed, and its key outlives the link.
            unsafe { link.expose(slot, buffer) }.unwrap()
        };
        (0..=u8::MAX).map(expose).collect()
    }

    /// Starts the puts from `next` on, until the link is busy. Returns the first that it refused.
    fn put_from(&self, link: &mut VerbsLink, targets: &[Target], next: usize) -> usize {
        let refused = (next..PUTS).find(|&index| {
            let (source, number) = (self.span(index * LINE, LINE), !(index as u32));
            let (target, offset) = (targets[index / PIECES], index % PIECES * LINE);
            // SAFETY: the source is never freed or changed, and its key outlives the link.
            let posted =
                unsafe { link.put(Put { op: number, source, target, offset, stamp: number }) };
            posted.unwrap() == Posted::Busy
        });
        link.push().unwrap();
        refused.unwrap_or(PUTS)
    }
}

#[test]
fn a_stopped_receiver_with_more_puts_coming_than_receives_posted_fails_no_link() {
    isolated_with(one_card, || {
        let mut card = Card::open(&Env::capture());
        let [mut dialled, mut accepted] = card.connect();
        let targets = card.expose_all(&mut accepted);
        let (mut next, mut sent, mut landed) = (0, Vec::new(), Vec::new());
        let mut send_more = |link: &mut VerbsLink| {
            next = card.put_from(link, &targets, next);
            let mut record = |event: Event<'_>| match event {
                Event::Sent(op) => sent.push(!op),
                other => panic!("{other:?}"),
            };
            link.poll(&mut record).unwrap();
            sent.len()
        };
        for tick in 1..=45 {
            assert!(send_more(&mut dialled) < PUTS);
            dialled.tend(Duration::from_millis(100) * tick).unwrap();
            sleep(Duration::from_millis(100));
        }
        let resumed = until(|| {
            accepted.poll(&mut |event| match event {
                Event::Landed { stamp, len: LINE } => landed.push(!stamp),
                other => panic!("{other:?}"),
            })?;
            Ok((send_more(&mut dialled) + landed.len() == 2 * PUTS).then_some(()))
        });
        resumed.unwrap();
        assert!(sent.iter().copied().eq(0..PUTS as u32) && sent == landed);
        // SAFETY: the range is the whole allocation, and every put has landed.
        let memory = unsafe { std::slice::from_raw_parts(card.memory, 2 * HALF) };
        assert!(memory[..HALF] == memory[HALF..]);
    });
}

/// Puts to a receiver that is ticked and never polled go unanswered, as on a lane that has died.
#[test]
fn a_lane_that_stalls_while_the_peer_runs_fails_its_link() {
    isolated_with(one_card, || {
        let mut card = Card::open(&Env::capture());
        let [mut dialled, mut accepted] = card.connect();
        let (targets, mut next) = (card.expose_all(&mut accepted), 0);
        let failure = (1..=45).find_map(|tick| {
            sleep(Duration::from_millis(100));
            next = card.put_from(&mut dialled, &targets, next);
            dialled.poll(&mut |_| {}).unwrap();
            // At this pace of its clock it keeps sending heartbeats, and misses no answer yet.
            accepted.tend(Duration::from_millis(25) * tick).unwrap();
            dialled.tend(Duration::from_millis(100) * tick).err()
        });
        crate::assert_says(&failure.unwrap().to_string(), &["one queue pair gets no answer"]);
    });
}

#[test]
fn flushes_are_bounded_and_keep_all_bits_of_their_ops() {
    isolated_with(one_card, || {
        // Only GPU memory may be read back, so these are the flushes that need no read.
        let mut card = Card::open(&Env::capture().with("NCCL_GDR_FLUSH_DISABLE", 1));
        let [_dialled, mut accepted] = card.connect();
        for _ in 0..2 {
            // SAFETY: the buffer is never freed, and its key outlives the link.
            let mut flush = |op| unsafe { accepted.flush(op, card.span(HALF, 1)) }.unwrap();
            let taken = (0..1000).find(|index| flush(!index) == Posted::Busy).unwrap();
            let mut flushed = Vec::new();
            let mut record = |event: Event<'_>| match event {
                Event::Flushed(op) => flushed.push(!op),
                other => panic!("{other:?}"),
            };
            accepted.poll(&mut record).unwrap();
            assert!(taken > 0 && flushed.into_iter().eq(0..taken));
        }
    });
}

#[test]
fn a_healthy_link_that_is_dropped_delivers_its_last_note_and_is_dialled_again() {
    isolated_with(one_card, || {
        let mut card = Card::open(&Env::capture());
        for round in 0..50 {
            let [mut dialled, mut accepted] = card.connect();
            assert_eq!(dialled.tell(&[round]).unwrap(), Posted::Yes);
            drop(dialled);
            let last_note = until(|| {
                let mut is_here = false;
                accepted.poll(&mut |event| is_here |= event == Event::Note(&[round]))?;
                Ok(is_here.then_some(()))
            });
            last_note.unwrap();
        }
    });
}
