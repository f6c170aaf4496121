//! Runs a script.

use crate::caller::{Caller, End, tolerate};
use crate::script::{
    Act, Call, FLOWS, FlowRecord, Generations, Handshake, Knowledge, LinkAct, Number, PREFACE,
    PeerInfo, Record, Script,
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
/// Where a handle has its token, and a hello its peer's id.
const TOKEN_AT: usize = 17;
const PEER_AT: usize = 22;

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

/// One engine and its connections with the peer.
pub struct Play {
    openings: [Option<Opening>; FLOWS],
    callers: [Option<Caller>; FLOWS],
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
        for flow in 0..FLOWS {
            play.openings[flow] = Some(match role {
                Role::Sender => {
                    let (listener, handle) = play.engine.listen(0).expect("listening");
                    play.knowledge.tokens[flow].copy_from_slice(&handle[TOKEN_AT..][..16]);
                    Opening::Listening(listener)
                }
                Role::Receiver => {
                    let token = [[7; 8], [flow as u8; 8]].concat();
                    Opening::Connecting(handle_with(&[&token[..], &[1, 1, 1, 0]].concat()))
                }
            });
            play.advance_opening(flow);
        }
        // Where GPU memory is reached, all devices but the first are spares, which are not dialled.
        let most = if script.reaches_gpu && role == Role::Receiver { 1 } else { DEVICES as u8 };
        play.open_honestly(role, script.rails % (most + 1));
        script.acts.iter().for_each(|act| play.act(act));
        play.finish();
    }

    /// Connects to a handle of `bytes`, which follow a valid beginning if `named`.
    pub fn connect_to(named: bool, bytes: &[u8]) {
        let handle = if named { handle_with(bytes) } else { padded(bytes) };
        let mut play = Self::new(false);
        play.openings[0] = Some(Opening::Connecting(handle));
        (0..PAUSES.len()).for_each(|pause| play.act(&Act::Wait(pause as u8)));
        play.finish();
    }

    fn new(reaches_gpu: bool) -> Self {
        let (stage, clock) = (Stage::new(reaches_gpu), Arc::default());
        let simulation = Simulation { clock: Some(Arc::clone(&clock)), first_sequence: 0 };
        // With LL128 allowed, a device that reaches GPU memory would have no spare.
        let env = Env::default().with("NCCL_PROTO", "Simple");
        let engine = Engine::simulated(stage.clone(), &env, simulation).expect("opening");
        let knowledge = Knowledge::default();
        let (openings, callers) = Default::default();
        Self { openings, callers, engine, stage, clock, knowledge, reaches_gpu }
    }

    /// Besides saving the fuzzer a search, this fails if the script's encoding has gone stale.
    fn open_honestly(&mut self, role: Role, rails: u8) {
        if rails == 0 {
            return;
        }
        for rail in 0..rails {
            self.act(&match role {
                Role::Sender => {
                    let (generation, sender) = (Number::Zero, PeerInfo::Honest);
                    Act::Call {
                        device: rail,
                        handshake: Handshake::Hello { rail, generation, sender },
                    }
                }
                Role::Receiver => {
                    let welcome = Handshake::Welcome { opened: rail == 0, info: PeerInfo::Honest };
                    Act::On { wire: rail, act: LinkAct::Handshake(welcome) }
                }
            });
            self.act(&Act::Wait(0));
        }
        let (epoch, live) = (Number::Small(rails - 1), (1 << rails) - 1);
        self.tell(match role {
            Role::Sender => {
                Record::Recover { epoch, live, fenced: 0, generations: Generations::FIRST }
            }
            Role::Receiver => Record::Recovered { epoch, fenced: 0 },
        });
        for flow in 0..FLOWS as u8 {
            let record = match role {
                Role::Sender => FlowRecord::Open { has_token: true },
                Role::Receiver => FlowRecord::Resume(Number::Zero),
            };
            self.tell(Record::Flow(flow, record));
        }
        let up = self.engine.status()[0].rails.iter().filter(|rail| rail.up).count();
        let are_open = self.callers.iter().all(Option::is_some);
        assert!(
            are_open && up == rails.into(),
            "an honest opening failed: {:#?}",
            self.engine.status()
        );
    }

    fn tell(&mut self, record: Record) {
        self.act(&Act::On { wire: 0, act: LinkAct::Tell(vec![record]) });
        self.act(&Act::Wait(0));
    }

    fn advance_opening(&mut self, flow: usize) {
        let end = match &mut self.openings[flow] {
            None => return,
            Some(Opening::Listening(listener)) => {
                listener.accept().map(|end| end.map(End::Receiver))
            }
            Some(Opening::Connecting(handle)) => {
                let end = self.engine.connect(0, handle, Qos::default());
                if let Some(hello) = &self.stage.state().first_note
                    && let Some(id) = hello.get(PEER_AT..PEER_AT + 16)
                {
                    self.knowledge.peer.copy_from_slice(id);
                }
                end.map(|end| end.map(End::Sender))
            }
        };
        if !matches!(end, Ok(None)) {
            self.openings[flow] = None;
            let end = tolerate(end).flatten();
            self.callers[flow] = end.map(|end| Caller::new(end, self.stage.clone()));
        }
    }

    fn act(&mut self, act: &Act) {
        match act {
            Act::Call { device, handshake } => {
                let handshake = handshake.encode(&self.knowledge);
                self.stage.state().call(usize::from(*device) % DEVICES, handshake);
            }
            Act::Receive(reception) => self.stage.state().reception = *reception,
            Act::On { wire, act } => self.on_wire(usize::from(*wire), act),
            Act::Use { is_second, call } => self.call(usize::from(*is_second), call),
            Act::Wait(pause) => {
                self.clock.fetch_add(PAUSES[usize::from(*pause) % PAUSES.len()], Relaxed);
                self.engine.tick();
            }
        }
        (0..FLOWS).for_each(|flow| self.advance_opening(flow));
    }

    fn call(&mut self, flow: usize, call: &Call) {
        let kind =
            |on_gpu| if on_gpu && self.reaches_gpu { MemoryKind::Cuda } else { MemoryKind::Host };
        let Some(caller) = &mut self.callers[flow] else { return };
        match *call {
            Call::Post { size, tag, buffers, on_gpu } => {
                caller.post(size.into(), tag, 1 + usize::from(buffers) % MAX_GROUP, kind(on_gpu));
            }
            Call::Test(which) => caller.test(which.into()),
            Call::Flush => caller.flush(kind(true)),
            Call::Deregister(which) => caller.deregister(which.into()),
            Call::Close => caller.close(),
        }
    }

    fn on_wire(&mut self, which: usize, act: &LinkAct) {
        let mut state = self.stage.state();
        let Some(which) = which.checked_rem(state.wires.len()) else { return };
        let wire = state.wires.values_mut().nth(which).expect("it is in range");
        let landed = |stamp, len: u32| Cue::Other(Event::Landed { stamp, len: len as usize });
        match *act {
            LinkAct::Handshake(ref handshake) => {
                wire.cues.push_back(Cue::Note(handshake.encode(&self.knowledge)));
            }
            LinkAct::Tell(ref records) => {
                let records = records.iter().map(|record| record.encode(&mut self.knowledge));
                wire.cues.push_back(Cue::Note(records.collect::<Vec<_>>().concat()));
            }
            LinkAct::Land { slot, piece, pieces, len } => {
                let stamp = u32::from_le_bytes([slot % 16, piece % 2, 1 + pieces % 2, 0]);
                wire.cues.push_back(landed(stamp, len.get() as u32));
            }
            LinkAct::LandRaw { stamp, len } => wire.cues.push_back(landed(stamp, len)),
            LinkAct::Finish(more) => {
                let finished = wire.working.drain(..wire.working.len().min(1 + usize::from(more)));
                wire.cues.extend(finished.map(|(end, _)| Cue::Other(end)));
            }
            LinkAct::SetBusy(busy) => wire.busy = busy,
            LinkAct::Break => wire.broken = true,
        }
    }

    /// However the peer left things, its silence from now on must free them all.
    fn finish(mut self) {
        self.openings = Default::default();
        (0..FLOWS).for_each(|flow| self.call(flow, &Call::Close));
        self.engine.settle();
        (0..3).for_each(|_| self.act(&Act::Wait(PAUSES.len() as u8 - 1)));
        assert!(self.engine.status().is_empty(), "a closed connection stays");
        self.callers.iter().flatten().for_each(Caller::check_memory);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use arbitrary::{Arbitrary, Unstructured};

    /// Keeps the script's encoding in step with the wire format, without a fuzzer.
    #[test]
    fn random_scripts_open_honestly_and_break_nothing() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut bytes = [0; 1024];
            rng.fill(&mut bytes);
            let script = Script::arbitrary_take_rest(Unstructured::new(&bytes)).unwrap();
            [Role::Sender, Role::Receiver].into_iter().for_each(|role| Play::run(role, &script));
        }
    }
}
