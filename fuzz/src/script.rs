//! What the fuzzer chooses, and its encoding. Most choices are well formed and close to valid, so
//! that a run gets past the parsers and into the state machines. `Raw` ones are any bytes at all.

use crate::stage::{DEVICES, EAGER_LIMIT, Reception};
use arbitrary::Arbitrary;

pub const PREFACE: &[u8] = b"weft\x01";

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
    Call { device: u8, greeting: Greeting },
    Receive(Reception),
    On { wire: u8, deed: Deed },
    Post { size: u8, tag: bool, buffers: u8, on_gpu: bool },
    Test(u8),
    Flush,
    Deregister(u8),
    Close,
    Wait(u8),
}

/// What happens on one link.
#[derive(Arbitrary, Debug)]
pub enum Deed {
    Greet(Greeting),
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
pub enum Introduction {
    Honest,
    Chosen { eager_limit: Number, doors: Vec<(bool, u8)> },
    Raw(Vec<u8>),
}

impl Introduction {
    fn encode(&self) -> Vec<u8> {
        let (limit, doors) = match self {
            Self::Honest => (Number::Medium(1024), &[(true, 0), (true, 1), (true, 2)][..]),
            Self::Chosen { eager_limit, doors } => (*eager_limit, &doors[..]),
            Self::Raw(bytes) => return bytes.clone(),
        };
        let mut bytes = [b"\x04peer", &limit.narrow()[..], &[doors.len() as u8]].concat();
        bytes.extend(doors.iter().flat_map(|&(near, subnet)| [near.into(), 1, subnet]));
        bytes
    }
}

#[derive(Arbitrary, Debug)]
pub enum Greeting {
    Hello { epoch: Number, rail: u8, generation: Number, first: Number, sender: Introduction },
    Knock(Generations),
    Welcome { opened: bool, host: Introduction },
    Raw { has_preface: bool, bytes: Vec<u8> },
}

/// What the peer knows.
#[derive(Default)]
pub struct Knowledge {
    pub token: [u8; 16],
    pub connection: [u8; 16],
    /// The number that the engine expects on the next eager message.
    sequence: u64,
    /// The next buffer that has not been offered.
    buffer: u64,
}

impl Greeting {
    pub fn encode(&self, Knowledge { token, connection, .. }: &Knowledge) -> Vec<u8> {
        match self {
            Self::Hello { epoch, rail, generation, first, sender } => {
                let place = [&epoch.wide()[..], &[rail % 9], &generation.narrow(), &first.wide()];
                [PREFACE, &[1], token, connection, &place.concat(), &sender.encode()].concat()
            }
            Self::Knock(generations) => [PREFACE, &[2], connection, &generations.encode()].concat(),
            Self::Welcome { opened, host } => {
                [PREFACE, &[3, u8::from(*opened)], &host.encode()].concat()
            }
            Self::Raw { has_preface, bytes } => {
                [if *has_preface { PREFACE } else { &[] }, bytes].concat()
            }
        }
    }
}

/// A missing number stands for the one that an honest peer would use.
#[derive(Arbitrary, Debug)]
pub enum Record {
    Eager { tag: bool, sequence: Option<Number>, from: Number, len: u16, repeats: Option<u8> },
    Want,
    Recover { epoch: Number, live: u8, generations: Generations },
    Ack { seen: Number, released: Number },
    Credit { buffer: Option<Number>, tag: bool, room: Option<Number>, landed: u8, rails: u8 },
    Done(Number),
    Quiet,
    Progress { rail: u8, bytes: Number },
    Recovered { epoch: Number, base: Number },
    Lost(Generations),
    Bye,
    Oversize(Number, Number),
    Raw(Vec<u8>),
}

fn take(next: &mut u64) -> [u8; 8] {
    std::mem::replace(next, *next + 1).to_le_bytes()
}

impl Record {
    pub fn encode(&self, knowledge: &mut Knowledge) -> Vec<u8> {
        let join = |kind: u8, fields: &[&[u8]]| [vec![kind], fields.concat()].concat();
        match *self {
            Self::Eager { tag, sequence, from, len, repeats } => {
                let payload = vec![1; usize::from(len) % (EAGER_LIMIT + 2)];
                let (len, tag) =
                    ((payload.len() as u32).to_le_bytes(), i32::from(tag).to_le_bytes());
                let one = |_| {
                    let sequence =
                        sequence.map_or_else(|| take(&mut knowledge.sequence), Number::wide);
                    join(1, &[&[0], &len, &tag, &sequence, &from.wide(), &payload])
                };
                (0..=repeats.unwrap_or(0)).map(one).collect::<Vec<_>>().concat()
            }
            Self::Want => vec![2],
            Self::Recover { epoch, live, ref generations } => {
                join(3, &[&epoch.wide(), &[live], &generations.encode()])
            }
            Self::Ack { seen, released } => join(4, &[&seen.wide(), &released.wide()]),
            Self::Credit { buffer, tag, room, landed, rails } => {
                let buffer = buffer.map_or_else(|| take(&mut knowledge.buffer), Number::wide);
                let (tag, room) =
                    (i32::from(tag).to_le_bytes(), room.map_or([!0; 4], Number::narrow));
                let (landed, rails) = (u32::from(landed).to_le_bytes(), rails % 16);
                let targets = vec![0; 16 * rails.count_ones() as usize];
                join(5, &[&buffer, &tag, &room, &landed, &[rails], &targets])
            }
            Self::Done(buffer) => join(6, &[&buffer.wide()]),
            Self::Quiet => vec![7],
            Self::Progress { rail, bytes } => join(8, &[&[rail % 9], &bytes.wide()]),
            Self::Recovered { epoch, base } => join(9, &[&epoch.wide(), &base.wide()]),
            Self::Lost(ref generations) => join(10, &[&generations.encode()]),
            Self::Bye => vec![11],
            Self::Oversize(len, room) => join(12, &[&len.narrow(), &room.narrow()]),
            Self::Raw(ref bytes) => bytes.clone(),
        }
    }
}
