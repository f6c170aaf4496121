//! Ports, cables, and the wires that links are made of.

use crate::key::Loan;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use weft_core::fabric::Event;
use weft_core::{LINE, Result, copy_in_order, error, lock};

/// A small seeded generator (SplitMix64), so that a seed replays a run exactly.
#[derive(Clone, Debug)]
pub struct Rng(pub u64);

impl Rng {
    /// A number below `bound`, which must not be zero.
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    /// True once in `times`.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }
}

pub struct Transfer {
    pub op: u32,
    pub source: Loan,
    pub destination: usize,
    pub len: usize,
    pub stamp: u32,
    /// Taken from the source when the transfer first moves.
    pub bytes: Option<Vec<u8>>,
    pub written: usize,
}

pub enum Arrived {
    Note(Vec<u8>),
    Other(Event<'static>),
}

#[derive(Default)]
pub struct End {
    pub dropped: bool,
    /// This end knows that the wire is broken.
    pub failed: bool,
    pub corrupt_frames: u64,
    pub outgoing: VecDeque<Vec<u8>>,
    pub arrived: VecDeque<Arrived>,
}

/// End 0 dialled, and end 1 accepted.
#[derive(Default)]
pub struct Wire {
    pub cable: usize,
    pub ends: [End; 2],
    pub transfers: Vec<Transfer>,
    /// The buffers of end 1, by their slots.
    pub exposed: BTreeMap<u8, Loan>,
    /// Nothing crosses any more. Each end finds out in its own time.
    pub broken: bool,
    /// One end has given up on it. What was under way still crosses, slowly, and ahead of the news.
    pub lagging: bool,
}

impl Wire {
    fn pass_note(&mut self, from: usize) {
        match self.ends[from].outgoing.pop_front() {
            Some(note) => self.ends[1 - from].arrived.push_back(Arrived::Note(note)),
            None if self.lagging && !self.transfers.is_empty() => {}
            // A close arrives after the notes that went before it.
            None => self.ends[1 - from].failed |= self.ends[from].dropped,
        }
    }

    /// Writes up to `lines` more lines of a transfer.
    fn advance(&mut self, index: usize, lines: usize) {
        let transfer = &mut self.transfers[index];
        if transfer.bytes.is_none() {
            assert!(transfer.source.is_registered(), "a source lost its key before it was sent");
            let source = std::ptr::with_exposed_provenance(transfer.source.range.start);
            // SAFETY: a put's source is readable until `Sent`, or until its link is dropped, which
            // removes the transfers that have not been read.
            transfer.bytes =
                Some(unsafe { std::slice::from_raw_parts(source, transfer.len) }.to_vec());
            self.ends[0].arrived.push_back(Arrived::Other(Event::Sent(transfer.op)));
        }
        let rest = &transfer.bytes.as_deref().unwrap_or_default()[transfer.written..];
        let part = &rest[..rest.len().min(lines.saturating_mul(LINE))];
        if !self.ends[1].dropped {
            let start = transfer.destination + transfer.written;
            let holds = |loan: &Loan| {
                loan.is_registered()
                    && loan.range.start <= start
                    && start + part.len() <= loan.range.end
            };
            assert!(self.exposed.values().any(holds), "a put landed outside every exposed buffer");
            let destination = std::ptr::with_exposed_provenance_mut(start);
            // SAFETY: the range is exposed, and the receiver's link lives.
            unsafe { copy_in_order(part, destination) };
        }
        transfer.written += part.len();
        if transfer.written == transfer.len {
            let Transfer { stamp, len, .. } = self.transfers.remove(index);
            self.ends[1].arrived.push_back(Arrived::Other(Event::Landed { stamp, len }));
        }
    }

    pub fn deliver_all(&mut self) {
        while !self.transfers.is_empty() {
            self.advance(0, usize::MAX);
        }
        for from in 0..2 {
            (0..=self.ends[from].outgoing.len()).for_each(|_| self.pass_note(from));
        }
    }
}

#[derive(Default)]
pub struct State {
    pub wires: BTreeMap<u64, Wire>,
    /// The wires that each open port has yet to accept.
    ports: BTreeMap<u64, VecDeque<u64>>,
    next_id: u64,
    /// A bit for each cable that is cut.
    cut: u64,
    failing_listeners: Option<usize>,
    pub panics_in_next_poll: bool,
    /// `None` on a network that delivers at once.
    pub rng: Option<Rng>,
}

impl State {
    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    pub fn is_cut(&self, cable: usize) -> bool {
        self.cut >> cable & 1 != 0
    }

    pub fn by_chance(&mut self, times: usize) -> bool {
        self.rng.as_mut().is_some_and(|rng| rng.one_in(times))
    }

    pub fn open_port(&mut self) -> u64 {
        let port = self.new_id();
        self.ports.insert(port, VecDeque::new());
        port
    }

    pub fn close_port(&mut self, port: u64) {
        self.ports.remove(&port).into_iter().flatten().for_each(|wire| self.drop_end(wire, 1));
    }

    pub fn accept(&mut self, cable: usize, port: u64) -> Result<Option<u64>> {
        if self.failing_listeners == Some(cable) {
            return Err(error!(System, "the device has failed"));
        }
        Ok(self.ports.get_mut(&port).and_then(VecDeque::pop_front))
    }

    pub fn connect(&mut self, cable: usize, port: u64) -> Result<Option<u64>> {
        if self.is_cut(cable) || self.by_chance(2) {
            return Ok(None);
        }
        let id = self.new_id();
        self.ports.get_mut(&port).ok_or_else(|| error!(Refused, "nobody listens"))?.push_back(id);
        self.wires.insert(id, Wire { cable, ..Wire::default() });
        Ok(Some(id))
    }

    pub fn drop_end(&mut self, id: u64, end: usize) {
        let Some(wire) = self.wires.get_mut(&id) else { return };
        wire.ends[end].dropped = true;
        if end == 0 {
            // What has left the source is still on its way, and may land long after.
            wire.transfers.retain(|transfer| transfer.bytes.is_some());
        }
        if wire.ends.iter().all(|end| end.dropped) {
            self.wires.remove(&id);
        }
    }
}

/// What the hosts of a test are plugged into.
#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

impl Network {
    /// Delivers whatever is sent as soon as either end polls.
    pub fn instant() -> Self {
        Self(Arc::default())
    }

    /// Delivers only in [`step`](Self::step), in an order that `seed` decides.
    pub fn seeded(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State { rng: Some(Rng(seed)), ..State::default() })))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// Moves a note or part of a put on some of the wires.
    pub fn step(&self) {
        let State { wires, rng: Some(rng), cut, .. } = &mut *self.state() else { return };
        for wire in wires.values_mut().filter(|wire| *cut >> wire.cable & 1 == 0) {
            match rng.below(4) {
                end @ 0..2 if wire.broken => wire.ends[end].failed |= rng.one_in(4),
                _ if wire.broken || (wire.lagging && !rng.one_in(4)) => {}
                from @ 0..2 => wire.pass_note(from),
                _ if wire.transfers.is_empty() => {}
                _ => wire.advance(rng.below(wire.transfers.len()), rng.below(64)),
            }
        }
    }

    /// Breaks one wire, or makes an end of the busiest believe so. Some of what had arrived may go
    /// unreported, as after a fatal NIC error.
    pub fn reset_one(&self) {
        let State { wires, rng: Some(rng), .. } = &mut *self.state() else { return };
        if let Some(wire) = wires.values_mut().max_by_key(|wire| wire.transfers.len())
            && !wire.transfers.is_empty()
            && rng.one_in(2)
        {
            // Its puts have left their sources, as into a socket's buffer.
            (0..wire.transfers.len()).for_each(|index| wire.advance(index, 0));
            (wire.lagging, wire.ends[usize::from(rng.one_in(4))].failed) = (true, true);
            return;
        }
        let count = wires.len();
        let Some(wire) = wires.values_mut().nth(rng.below(count.max(1))) else { return };
        wire.broken = true;
        for end in &mut wire.ends {
            end.arrived.truncate(rng.below(end.arrived.len() + 1));
        }
    }

    /// Discards the notes that ends which were dropped had sent, as a reset does to those that a
    /// socket had yet to send.
    pub fn lose_last_notes(&self) {
        let mut state = self.state();
        let ends = state.wires.values_mut().flat_map(|wire| &mut wire.ends);
        ends.filter(|end| end.dropped).for_each(|end| end.outgoing.clear());
    }

    /// Breaks every wire by a frame that reaches `end` corrupt: 0 dialled, and 1 accepted.
    pub fn corrupt_frames_to(&self, end: usize) {
        for wire in self.state().wires.values_mut() {
            wire.ends[end].corrupt_frames += 1;
            wire.ends[end].failed = true;
        }
    }

    /// How many links there are that either end still holds.
    pub fn links(&self) -> usize {
        self.state().wires.len()
    }

    /// The most buffers that any link has exposed now.
    pub fn most_exposed(&self) -> usize {
        self.state().wires.values().map(|wire| wire.exposed.len()).max().unwrap_or(0)
    }

    /// Makes every accept on one cable fail, and none on the others.
    pub fn fail_listeners(&self, cable: usize) {
        self.state().failing_listeners = Some(cable);
    }

    /// Makes the next poll of any link panic, as a bug in a fabric would.
    pub fn panic_in_next_poll(&self) {
        self.state().panics_in_next_poll = true;
    }

    /// Cuts or mends a cable. A cut one holds everything back and says nothing.
    pub fn set_cut(&self, cable: usize, cut: bool) {
        let mut state = self.state();
        state.cut = state.cut & !(1 << cable) | u64::from(cut) << cable;
    }
}
