//! A fabric whose far end is the fuzzer. It checks all that the engine promises a link.

use arbitrary::Arbitrary;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use weft_core::fabric::{
    Address, Event, Fabric, Link, NOTE_BYTES, Posted, Put, Reach, Span, Target, Tuning,
};
use weft_core::{Device, DeviceId, Env, LINE, Memory, Qos, Report, Result, error, lock};

pub const DEVICES: usize = 3;
pub const EAGER_LIMIT: usize = 512;

/// What becomes of a dial.
#[derive(Arbitrary, Clone, Copy, Debug, Default)]
pub enum Reception {
    #[default]
    Accepted,
    Ignored,
    Refused,
}

pub enum Cue {
    Note(Vec<u8>),
    Other(Event<'static>),
}

/// The state of a link that the engine has not dropped.
#[derive(Default)]
pub struct Wire {
    pub cues: VecDeque<Cue>,
    pub broken: bool,
    pub busy: bool,
    /// The puts and flushes under way, each with the event that ends it.
    pub working: VecDeque<(Event<'static>, Range<usize>)>,
    exposed: BTreeMap<u8, Range<usize>>,
    has_told: bool,
}

impl Wire {
    /// A broken wire fails only its polls, unless it is busy too.
    fn admit(&self) -> Result<Posted> {
        match (self.broken, self.busy) {
            (true, true) => Err(error!(Remote, "the wire is broken")),
            (false, true) => Ok(Posted::Busy),
            (_, false) => Ok(Posted::Yes),
        }
    }
}

#[derive(Default)]
pub struct State {
    pub wires: BTreeMap<u64, Wire>,
    pub reception: Reception,
    /// The first note that the engine sent.
    pub first_note: Option<Vec<u8>>,
    /// The caller's buffers that the engine may use.
    pub lent: Vec<Range<usize>>,
    callers: [VecDeque<u64>; DEVICES],
    wires_made: u64,
}

impl State {
    fn new_wire(&mut self) -> u64 {
        self.wires_made += 1;
        self.wires.insert(self.wires_made, Wire::default());
        self.wires_made
    }

    /// Opens a link to the engine's listener on `device`.
    pub fn call(&mut self, device: DeviceId, handshake: Vec<u8>) {
        let id = self.new_wire();
        self.callers[device].push_back(id);
        self.wires.entry(id).or_default().cues.push_back(Cue::Note(handshake));
    }

    /// Takes a buffer back. No link may still hold any of it.
    pub fn reclaim(&mut self, buffer: &Range<usize>) {
        self.lent.retain(|lent| lent != buffer);
        for wire in self.wires.values() {
            let mut held = wire.exposed.values().chain(wire.working.iter().map(|(_, held)| held));
            assert!(!held.any(|held| buffer.contains(&held.start)), "a link outlasts its buffer");
        }
    }

    fn checked(&self, span: &Span<'_, ()>) -> Range<usize> {
        let range = span.address.addr()..span.address.addr() + span.len;
        let covers = |lent: &Range<usize>| lent.start <= range.start && range.end <= lent.end;
        assert!(span.len > 0 && self.lent.iter().any(covers), "a link got memory that is not lent");
        range
    }
}

#[derive(Clone)]
pub struct Stage {
    state: Arc<Mutex<State>>,
    devices: [Device; DEVICES],
}

impl Stage {
    pub fn new(reaches_gpu: bool) -> Self {
        let device = |name| {
            let mut device = Device::new(name);
            device.cuda = reaches_gpu;
            device
        };
        Self { state: Arc::default(), devices: ["a", "b", "c"].map(device) }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn link(&self, id: u64) -> StageLink {
        StageLink { state: Arc::clone(&self.state), id }
    }
}

impl Fabric for Stage {
    const NAME: &'static str = "stage";

    type Key = ();
    type Listener = DeviceId;
    type Dial = ();
    type Link = StageLink;

    fn open(_: &Env, _: &mut Report) -> Result<Self> {
        Ok(Self::new(false))
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn tuning(&self) -> Tuning {
        Tuning::new(EAGER_LIMIT, 4096)
    }

    fn listen(&self, device: DeviceId) -> Result<(DeviceId, Address)> {
        Ok((device, Address::new(&[device as u8])?))
    }

    fn poll_accept(&self, device: &mut DeviceId) -> Result<Option<StageLink>> {
        Ok(self.state().callers[*device].pop_front().map(|id| self.link(id)))
    }

    fn dial(&self, _: DeviceId, _: &Address, _: Qos) -> Result<()> {
        Ok(())
    }

    fn poll_dial(&self, (): &mut ()) -> Result<Option<StageLink>> {
        let mut state = self.state();
        match state.reception {
            Reception::Accepted => Ok(Some(self.link(state.new_wire()))),
            Reception::Ignored => Ok(None),
            Reception::Refused => Err(error!(Refused, "nobody listens")),
        }
    }

    unsafe fn register(&self, _: DeviceId, _: Memory<'_>) -> Result<()> {
        Ok(())
    }

    fn reach(&self, device: DeviceId, peer: &Address) -> Reach {
        match peer.bytes().first() {
            None => Reach::Never,
            Some(&subnet) if usize::from(subnet) == device => Reach::Direct,
            Some(_) => Reach::Routed,
        }
    }
}

pub struct StageLink {
    state: Arc<Mutex<State>>,
    id: u64,
}

impl StageLink {
    fn with<T>(&self, work: impl FnOnce(&mut Wire) -> T) -> T {
        work(lock(&self.state).wires.get_mut(&self.id).expect("a wire outlives its link"))
    }

    fn start(&self, end: Event<'static>, span: &Span<'_, ()>) -> Result<Posted> {
        let range = lock(&self.state).checked(span);
        self.with(|wire| {
            let posted = wire.admit()?;
            wire.working.extend((posted == Posted::Yes).then_some((end, range)));
            Ok(posted)
        })
    }
}

// SAFETY: it never touches the caller's memory.
unsafe impl Link for StageLink {
    type Key = ();

    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        assert!(note.len() <= NOTE_BYTES + EAGER_LIMIT, "a note of {} bytes", note.len());
        lock(&self.state).first_note.get_or_insert_with(|| note.to_vec());
        self.with(|wire| match std::mem::replace(&mut wire.has_told, true) {
            true => wire.admit(),
            false => Ok(Posted::Yes),
        })
    }

    unsafe fn expose(&mut self, slot: u8, buffer: Span<'_, ()>) -> Result<Target> {
        let range = lock(&self.state).checked(&buffer);
        self.with(|wire| {
            let _ = wire.admit()?;
            assert!(wire.exposed.insert(slot, range).is_none(), "slot {slot} is exposed twice");
            Ok(Target::default())
        })
    }

    fn withdraw(&mut self, slot: u8) {
        assert!(
            self.with(|wire| wire.exposed.remove(&slot)).is_some(),
            "slot {slot} is not exposed"
        );
    }

    unsafe fn put(&mut self, put: Put<'_, ()>) -> Result<Posted> {
        assert!(put.offset.is_multiple_of(LINE), "a put at offset {}", put.offset);
        self.start(Event::Sent(put.op), &put.source)
    }

    unsafe fn flush(&mut self, op: u32, last: Span<'_, ()>) -> Result<Posted> {
        self.start(Event::Flushed(op), &last)
    }

    fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        let (cues, failed) = self.with(|wire| (std::mem::take(&mut wire.cues), wire.broken));
        for cue in &cues {
            sink(match cue {
                Cue::Note(note) => Event::Note(note),
                Cue::Other(event) => *event,
            });
        }
        if failed { Err(error!(Remote, "the wire is broken")) } else { Ok(()) }
    }
}

impl Drop for StageLink {
    fn drop(&mut self) {
        lock(&self.state).wires.remove(&self.id);
    }
}
