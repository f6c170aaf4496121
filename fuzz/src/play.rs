//! Runs a script.

use crate::caller::{Caller, End, tolerate};
use crate::script::{
    Act, Deed, Generations, Greeting, Introduction, Knowledge, Number, PREFACE, Record, Script,
};
use crate::stage::{Cue, DEVICES, Stage};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use weft_core::fabric::Event;
use weft_core::transport::{Handle, Listener, MAX_GROUP, Transport};
use weft_core::{Env, MemoryKind, Qos};
use weft_engine::{Engine, Simulation};

/// In microseconds. The last is longer than `WEFT_TIMEOUT`.
const PAUSES: [u64; 5] = [0, 20_000, 300_000, 4_000_000, 61_000_000];
/// Where a handle has its token, and a hello its connection's id.
const TOKEN_AT: usize = 17;
const CONNECTION_AT: usize = 22;

/// The part that the peer plays.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Sender,
    Receiver,
}

enum Opening {
    Listening(Box<dyn Listener>),
    Connecting(Handle),
}

/// One engine and its one connection.
pub struct Play {
    opening: Option<Opening>,
    caller: Option<Caller>,
    engine: Engine<Stage>,
    stage: Stage,
    clock: Arc<AtomicU64>,
    knowledge: Knowledge,
    reaches_gpu: bool,
}

fn padded(bytes: &[u8]) -> Handle {
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}

fn handle_with(rest: &[u8]) -> Handle {
    padded(&[PREFACE, b"stage\0\0\0\0\0\0\0", rest].concat())
}

impl Play {
    /// Runs `script` against the engine's other role.
    pub fn run(role: Role, script: &Script) {
        let mut play = Self::new(script.reaches_gpu);
        play.opening = Some(match role {
            Role::Sender => {
                let (listener, handle) = play.engine.listen(0).expect("listening");
                play.knowledge.token.copy_from_slice(&handle[TOKEN_AT..][..16]);
                Opening::Listening(listener)
            }
            Role::Receiver => {
                Opening::Connecting(handle_with(&[&[7; 16][..], &[1, 1, 1, 0]].concat()))
            }
        });
        play.advance_opening();
        play.open_honestly(role, script.rails % (DEVICES as u8 + 1));
        script.acts.iter().for_each(|act| play.act(act));
        play.finish();
    }

    /// Connects to a handle of `bytes`, which follow a valid beginning if `named`.
    pub fn connect_to(named: bool, bytes: &[u8]) {
        let handle = if named { handle_with(bytes) } else { padded(bytes) };
        let mut play = Self::new(false);
        play.opening = Some(Opening::Connecting(handle));
        (0..PAUSES.len()).for_each(|pause| play.act(&Act::Wait(pause as u8)));
        play.finish();
    }

    fn new(reaches_gpu: bool) -> Self {
        let (stage, clock) = (Stage::new(reaches_gpu), Arc::default());
        let simulation = Simulation { clock: Some(Arc::clone(&clock)), first_sequence: 0 };
        let engine =
            Engine::simulated(stage.clone(), &Env::default(), simulation).expect("opening");
        let knowledge = Knowledge::default();
        Self { opening: None, caller: None, engine, stage, clock, knowledge, reaches_gpu }
    }

    /// Besides saving the fuzzer a search, this fails if the script's encoding has gone stale.
    fn open_honestly(&mut self, role: Role, rails: u8) {
        let zero = Number::Zero;
        for rail in 0..rails {
            self.act(&match role {
                Role::Sender => {
                    let (epoch, generation, sender) = (zero, zero, Introduction::Honest);
                    let greeting = Greeting::Hello { epoch, rail, generation, first: zero, sender };
                    Act::Call { device: rail, greeting }
                }
                Role::Receiver => {
                    let greeting =
                        Greeting::Welcome { opened: rail == 0, host: Introduction::Honest };
                    Act::On { wire: rail, deed: Deed::Greet(greeting) }
                }
            });
            self.act(&Act::Wait(0));
        }
        if rails > 0 {
            let (epoch, live) = (Number::Small(rails - 1), (1 << rails) - 1);
            let record = match role {
                Role::Sender => Record::Recover { epoch, live, generations: Generations::FIRST },
                Role::Receiver => Record::Recovered { epoch, base: zero },
            };
            self.act(&Act::On { wire: 0, deed: Deed::Tell(vec![record]) });
            self.act(&Act::Wait(0));
            let up = self.engine.status()[0].rails.iter().filter(|rail| rail.up).count();
            assert!(self.caller.is_some() && up == rails.into(), "an honest opening failed");
        }
    }

    fn advance_opening(&mut self) {
        let end = match &mut self.opening {
            None => return,
            Some(Opening::Listening(listener)) => {
                listener.accept().map(|end| end.map(End::Receiver))
            }
            Some(Opening::Connecting(handle)) => {
                let end = self.engine.connect(0, handle, Qos::default());
                if let Some(hello) = &self.stage.state().greeting
                    && let Some(id) = hello.get(CONNECTION_AT..CONNECTION_AT + 16)
                {
                    self.knowledge.connection.copy_from_slice(id);
                }
                end.map(|end| end.map(End::Sender))
            }
        };
        if !matches!(end, Ok(None)) {
            self.opening = None;
            self.caller = tolerate(end).flatten().map(|end| Caller::new(end, self.stage.clone()));
        }
    }

    fn act(&mut self, act: &Act) {
        let kind =
            |on_gpu| if on_gpu && self.reaches_gpu { MemoryKind::Cuda } else { MemoryKind::Host };
        match (act, &mut self.caller) {
            (Act::Call { device, greeting }, _) => {
                let greeting = greeting.encode(&self.knowledge);
                self.stage.state().call(usize::from(*device) % DEVICES, greeting);
            }
            (Act::Receive(reception), _) => self.stage.state().reception = *reception,
            (Act::On { wire, deed }, _) => self.on_wire(usize::from(*wire), deed),
            (Act::Wait(pause), _) => {
                self.clock.fetch_add(PAUSES[usize::from(*pause) % PAUSES.len()], Relaxed);
                self.engine.tick();
            }
            (_, None) => {}
            (&Act::Post { size, tag, buffers, on_gpu }, Some(caller)) => {
                caller.post(size.into(), tag, 1 + usize::from(buffers) % MAX_GROUP, kind(on_gpu));
            }
            (&Act::Test(which), Some(caller)) => caller.test(which.into()),
            (Act::Flush, Some(caller)) => caller.flush(kind(true)),
            (&Act::Deregister(which), Some(caller)) => caller.deregister(which.into()),
            (Act::Close, Some(caller)) => caller.close(),
        }
        self.advance_opening();
    }

    fn on_wire(&mut self, which: usize, deed: &Deed) {
        let mut state = self.stage.state();
        let Some(which) = which.checked_rem(state.wires.len()) else { return };
        let wire = state.wires.values_mut().nth(which).expect("it is in range");
        let landed = |stamp, len: u32| Cue::Other(Event::Landed { stamp, len: len as usize });
        match *deed {
            Deed::Greet(ref greeting) => {
                wire.cues.push_back(Cue::Note(greeting.encode(&self.knowledge)));
            }
            Deed::Tell(ref records) => {
                let records = records.iter().map(|record| record.encode(&mut self.knowledge));
                wire.cues.push_back(Cue::Note(records.collect::<Vec<_>>().concat()));
            }
            Deed::Land { slot, piece, pieces, len } => {
                let stamp = u32::from_le_bytes([slot % 16, piece % 2, 1 + pieces % 2, 0]);
                wire.cues.push_back(landed(stamp, len.get() as u32));
            }
            Deed::LandRaw { stamp, len } => wire.cues.push_back(landed(stamp, len)),
            Deed::Finish(more) => {
                let finished = wire.working.drain(..wire.working.len().min(1 + usize::from(more)));
                wire.cues.extend(finished.map(|(end, _)| Cue::Other(end)));
            }
            Deed::SetBusy(busy) => wire.busy = busy,
            Deed::Break => wire.broken = true,
        }
    }

    /// However the peer left things, its silence from now on must free them all.
    fn finish(mut self) {
        self.opening = None;
        self.act(&Act::Close);
        self.engine.settle();
        (0..3).for_each(|_| self.act(&Act::Wait(PAUSES.len() as u8 - 1)));
        assert!(self.engine.status().is_empty(), "a closed connection stays");
        self.caller.iter().for_each(Caller::check_memory);
    }
}
