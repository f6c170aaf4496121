//! What the fuzzer chooses, and its encoding. Most choices are well formed and close to valid, so
//! that a run gets past the parsers and into the state machines. `Raw` ones are any bytes at all.

use crate::stage::{DEVICES, EAGER_LIMIT, Reception};
use arbitrary::Arbitrary;

pub const PREFACE: &[u8] = b"weft\x03";
/// The connections that the engine has with the peer.
pub const FLOWS: usize = 2;

/// One run.
#[derive(Arbitrary, Debug)]
pub struct Script {
    pub(crate) reaches_gpu: bool,
    /// The rails that an honest opening sets up before the first act: none, or up to three.
    pub(crate) rails: u8,
    pub(crate) acts: Vec<Act>,
}

#[derive(Arbitrary, Debug)]
pub enum Act {
    Call {
        device: u8,
        handshake: Handshake,
    },
    Receive(Reception),
    On {
        wire: u8,
        act: LinkAct,
    },
    /// Acts on the first connection, or on the second.
    Use {
        is_second: bool,
        call: Call,
    },
    Wait(u8),
}

/// What the engine's own user does with a connection.
#[derive(Arbitrary, Debug)]
pub enum Call {
    Post { size: u8, tag: bool, buffers: u8, on_gpu: bool },
    Test(u8),
    Flush,
    Deregister(u8),
    Close,
}

/// What happens on one link.
#[derive(Arbitrary, Debug)]
pub enum LinkAct {
    Handshake(Handshake),
    Tell(Vec<Record>),
    Land {
        slot: u8,
        piece: u8,
        pieces: u8,
        len: Number,
    },
    LandRaw {
        stamp: u32,
        len: u32,
    },
    /// Finishes this many more puts or flushes than one.
    Finish(u8),
    SetBusy(bool),
    Break,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Number {
    Zero,
    One,
    Small(u8),
    Medium(u16),
    BelowLimit(u8),
    Any(u64),
}

impl Number {
    pub fn get(self) -> u64 {
        match self {
            Self::Zero => 0,
            Self::One => 1,
            Self::Small(number) => (number % 8).into(),
            Self::Medium(number) => number.into(),
            Self::BelowLimit(by) => u64::MAX - u64::from(by % 4),
            Self::Any(number) => number,
        }
    }

    fn wide(self) -> [u8; 8] {
        self.get().to_le_bytes()
    }

    fn narrow(self) -> [u8; 4] {
        (self.get() as u32).to_le_bytes()
    }
}

#[derive(Arbitrary, Debug)]
pub struct Generations([Number; DEVICES]);

impl Generations {
    pub const FIRST: Self = Self([Number::Zero; _]);

    fn encode(&self) -> Vec<u8> {
        let mut bytes = self.0.map(Number::narrow).concat();
        bytes.resize(32, 0);
        bytes
    }
}

#[derive(Arbitrary, Debug)]
pub enum PeerInfo {
    Honest,
    Chosen { features: Number, eager_limit: Number, is_short: bool, addresses: Vec<(bool, u8)> },
    Raw(Vec<u8>),
}

impl PeerInfo {
    fn encode(&self) -> Vec<u8> {
        let (features, limit, is_short, addresses) = match self {
            Self::Honest => {
                (Number::Zero, Number::Medium(1024), false, &[(true, 0), (true, 1), (true, 2)][..])
            }
            Self::Chosen { features, eager_limit, is_short, addresses } => {
                (*features, *eager_limit, *is_short, &addresses[..])
            }
            Self::Raw(bytes) => return bytes.clone(),
        };
        let counts = [is_short.into(), addresses.len() as u8];
        let mut bytes = [&features.wide()[..], b"\x04peer", &limit.narrow(), &counts].concat();
        for &(near, subnet) in addresses {
            // The flag 4 says that the name of the address's transport follows.
            bytes.extend([&[4 | u8::from(near)][..], b"\x05stage", &[1, subnet]].concat());
        }
        bytes
    }
}

#[derive(Arbitrary, Debug)]
pub enum Handshake {
    Hello { rail: u8, generation: Number, sender: PeerInfo },
    Probe(Generations),
    Welcome { opened: bool, info: PeerInfo },
    Raw { has_preface: bool, bytes: Vec<u8> },
}

/// What the peer knows.
#[derive(Default)]
pub struct Knowledge {
    pub tokens: [[u8; 16]; FLOWS],
    pub peer: [u8; 16],
    /// For each flow, the number that the engine expects on the next eager message.
    sequences: [u64; FLOWS],
    /// For each flow, the next buffer that has not been offered.
    buffers: [u64; FLOWS],
}

impl Handshake {
    pub fn encode(&self, Knowledge { tokens, peer, .. }: &Knowledge) -> Vec<u8> {
        match self {
            Self::Hello { rail, generation, sender } => {
                let link = [&[rail % 9][..], &generation.narrow()].concat();
                [PREFACE, &[1], &tokens[0], peer, &link, &sender.encode()].concat()
            }
            Self::Probe(generations) => [PREFACE, &[2], peer, &generations.encode()].concat(),
            Self::Welcome { opened, info } => {
                [PREFACE, &[3, u8::from(*opened)], &info.encode()].concat()
            }
            Self::Raw { has_preface, bytes } => {
                [if *has_preface { PREFACE } else { &[] }, bytes].concat()
            }
        }
    }
}

#[derive(Arbitrary, Debug)]
pub enum Record {
    /// One id in five is of no flow.
    Flow(u8, FlowRecord),
    Recover {
        epoch: Number,
        live: u8,
        fenced: u8,
        generations: Generations,
    },
    Recovered {
        epoch: Number,
        fenced: u8,
    },
    Progress {
        rail: u8,
        bytes: Number,
    },
    Lost(Generations),
    Fence,
    Dead(u8),
    Corrupt {
        rail: u8,
        generation: Number,
    },
    Shutdown,
    Probe {
        sequence: Number,
        is_trial: bool,
        padding: u8,
    },
    Echo {
        sequence: Number,
        retransmits: Number,
        paused: Number,
    },
    Raw(Vec<u8>),
}

/// A missing number stands for the one that an honest peer would use.
#[derive(Arbitrary, Debug)]
pub enum FlowRecord {
    Eager { tag: bool, sequence: Option<Number>, from: Number, len: u16, repeats: Option<u8> },
    Open { has_token: bool },
    CreditRequest,
    SlotRequest(Number),
    Settled(Number),
    Resume(Number),
    Ack { seen: Number, matched: Number },
    Credit { buffer: Option<Number>, tag: bool, room: Option<Number>, place: Place },
    Done(Number),
    CreditStop,
    Released,
    Close(Number, Number),
}

/// Where a credit says that its buffer is, and what it holds already.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Place {
    landed: u8,
    slot: u8,
    rails: u8,
}

fn take(next: &mut u64) -> Number {
    Number::Any(std::mem::replace(next, *next + 1))
}

fn join(kind: u8, fields: &[&[u8]]) -> Vec<u8> {
    [vec![kind], fields.concat()].concat()
}

impl Record {
    pub fn encode(&self, knowledge: &mut Knowledge) -> Vec<u8> {
        match self {
            Self::Flow(id, record) => {
                record.encode([0, 1, 0, 1, 2][usize::from(*id) % 5], knowledge)
            }
            Self::Recover { epoch, live, fenced, generations } => {
                join(64, &[&epoch.wide(), &[*live, *fenced], &generations.encode()])
            }
            Self::Recovered { epoch, fenced } => join(65, &[&epoch.wide(), &[*fenced]]),
            Self::Progress { rail, bytes } => join(66, &[&[rail % 9], &bytes.wide()]),
            Self::Lost(generations) => join(67, &[&generations.encode()]),
            Self::Fence => vec![68],
            Self::Dead(rails) => vec![72, *rails],
            Self::Corrupt { rail, generation } => join(73, &[&[rail % 9], &generation.narrow()]),
            Self::Probe { sequence, is_trial, padding } => {
                let fields = [u8::from(*is_trial), *padding, 0];
                [&[70], &sequence.wide()[..], &fields, &vec![0; usize::from(*padding)]].concat()
            }
            Self::Echo { sequence, retransmits, paused } => {
                [&[71], &sequence.wide()[..], &retransmits.narrow(), &paused.wide()].concat()
            }
            Self::Shutdown => vec![69],
            Self::Raw(bytes) => bytes.clone(),
        }
    }
}

impl FlowRecord {
    fn encode(&self, id: u16, knowledge: &mut Knowledge) -> Vec<u8> {
        let (flow, id) = (usize::from(id) % FLOWS, &id.to_le_bytes());
        match *self {
            Self::Eager { tag, sequence, from, len, repeats } => {
                let payload = vec![1; usize::from(len) % (EAGER_LIMIT + 2)];
                let (len, tag) =
                    ((payload.len() as u32).to_le_bytes(), i32::from(tag).to_le_bytes());
                let one = |_| {
                    let sequence = sequence.unwrap_or_else(|| take(&mut knowledge.sequences[flow]));
                    join(1, &[&[0], id, &len, &tag, &sequence.narrow(), &from.wide(), &payload])
                };
                (0..=repeats.unwrap_or(0)).map(one).collect::<Vec<_>>().concat()
            }
            Self::Open { has_token } => {
                join(2, &[id, if has_token { &knowledge.tokens[flow] } else { &[0; 16] }])
            }
            Self::CreditRequest => join(3, &[id]),
            Self::SlotRequest(buffer) => join(4, &[id, &buffer.wide()]),
            Self::Settled(buffer) => join(5, &[id, &buffer.wide()]),
            Self::Resume(base) => join(6, &[id, &base.wide()]),
            Self::Ack { seen, matched } => join(7, &[id, &seen.wide(), &matched.wide()]),
            Self::Credit { buffer, tag, room, place: Place { landed, slot, rails } } => {
                let buffer = buffer.unwrap_or_else(|| take(&mut knowledge.buffers[flow])).wide();
                let (tag, room) =
                    (i32::from(tag).to_le_bytes(), room.map_or([!0; 4], Number::narrow));
                let (landed, rails) = (u32::from(landed).to_le_bytes(), rails % 16);
                let targets = vec![0; 16 * rails.count_ones() as usize];
                join(8, &[id, &buffer, &tag, &room, &landed, &[slot, rails], &targets])
            }
            Self::Done(buffer) => join(9, &[id, &buffer.wide()]),
            Self::CreditStop => join(10, &[id]),
            Self::Released => join(11, &[id]),
            Self::Close(len, room) => join(12, &[id, &len.narrow(), &room.narrow()]),
        }
    }
}
