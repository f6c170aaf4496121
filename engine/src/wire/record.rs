//! The records that fill the notes of an open link.

use super::fields::read_rail;
use crate::ids::{Epoch, FlowId, Generation, MAX_RAILS, PerRail, RailId, RailSet, SlotId, Token};
use weft_core::fabric::Target;
use weft_core::wire::{Field, Reader, Writer};
use weft_core::{Result, error};

const EAGER: u8 = 1;
const OPEN: u8 = 2;
const CREDIT_REQUEST: u8 = 3;
const SLOT_REQUEST: u8 = 4;
const SETTLED: u8 = 5;
const RESUME: u8 = 6;
const ACK: u8 = 7;
const CREDIT: u8 = 8;
const DONE: u8 = 9;
const CREDIT_STOP: u8 = 10;
const RELEASED: u8 = 11;
const CLOSE: u8 = 12;
// The kinds from here on name no flow.
const RECOVER: u8 = 64;
const RECOVERED: u8 = 65;
const PROGRESS: u8 = 66;
const LOST: u8 = 67;
const FENCE: u8 = 68;
const SHUTDOWN: u8 = 69;
const PROBE: u8 = 70;
const ECHO: u8 = 71;
const DEAD: u8 = 72;
const CORRUPT: u8 = 73;

/// The longest record that carries no message: a credit with a target on every rail.
pub const MAX_CONTROL_RECORD: usize = 25 + MAX_RAILS * Credit::TARGET_BYTES;

/// For each rail, the generation below which all its links are dead.
pub type Generations = PerRail<Generation>;

/// A small message, whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Eager<'a> {
    pub flow: FlowId,
    pub tag: i32,
    /// The low bits of its number in the flow. Notes keep their order, so this is only a check.
    pub sequence: u32,
    /// It fills the oldest open buffer with its tag whose number is at least this.
    pub from: u64,
    pub payload: &'a [u8],
}

impl<'a> Eager<'a> {
    pub const HEADER: usize = 24;
    /// The offset of a byte that the wire ignores, which a backlog uses as a mark.
    pub const MARK: usize = 1;

    #[inline(always)]
    pub fn write(&self, bytes: &mut [u8]) {
        let (header, payload) = bytes.split_at_mut(Self::HEADER);
        let mut writer = Writer::new(header);
        writer.put(EAGER).put(0u8).put(self.flow).put(self.payload.len() as u32);
        writer.put(self.tag).put(self.sequence).put(self.from);
        payload.copy_from_slice(self.payload);
    }

    /// Reads the record at the front of `reader`, kind included.
    #[inline(always)]
    pub fn read(reader: &mut Reader<'a>) -> Result<Self> {
        let mut fields = Reader::new(&reader.take(Self::HEADER)?[2..]);
        let flow = fields.get()?;
        let payload = reader.take(fields.get::<u32>()? as usize)?;
        Ok(Self { flow, tag: fields.get()?, sequence: fields.get()?, from: fields.get()?, payload })
    }

    /// The eager record that is all of `note`, if it is one.
    #[inline(always)]
    pub fn whole(note: &'a [u8]) -> Option<Self> {
        let (header, payload) = note.split_first_chunk::<{ Eager::HEADER }>()?;
        let is_whole = header[0] == EAGER && u32::load(&header[4..8]) as usize == payload.len();
        is_whole.then(|| Self::read(&mut Reader::new(note)).ok())?
    }

    #[inline]
    pub fn encoded_len(&self) -> usize {
        Self::HEADER + self.payload.len()
    }
}

/// The receiver offers one buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Credit<'a> {
    pub buffer: u64,
    pub tag: i32,
    pub room: u32,
    /// A bit for each piece that is already in place.
    pub landed: u32,
    pub slot: SlotId,
    /// The rails that have it exposed in `slot`. With none, it has no slot yet.
    pub rails: RailSet,
    /// One encoded target for each of `rails`.
    pub targets: &'a [u8],
}

impl Credit<'_> {
    pub const TARGET_BYTES: usize = 16;

    #[inline]
    pub fn targets(&self) -> impl Iterator<Item = (RailId, Target)> {
        let decode = |bytes: &[u8; Credit::TARGET_BYTES]| Target {
            address: u64::load(&bytes[..8]),
            key: u64::load(&bytes[8..]),
        };
        self.rails.zip(self.targets.as_chunks().0.iter().map(decode))
    }
}

/// A message that did not fit its buffer, which fails its connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Oversize {
    pub len: u32,
    pub room: u32,
}

/// What the two ends of one flow say to each other, apart from its messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FlowRecord<'a> {
    /// The sender's first record of the flow in each epoch. The token matters only for a flow that
    /// the receiver does not know.
    Open(Token),
    /// The sender has a message that needs a credit: credit every buffer until `CreditStop`.
    CreditRequest,
    /// The sender has a message for this buffer, whose credit had no slot.
    SlotRequest {
        buffer: u64,
    },
    /// The sender awaits no `Done` for any buffer before this one, and never will.
    Settled {
        buffer: u64,
    },
    /// Answers `Open`. All buffers before `base` are complete.
    Resume {
        base: u64,
    },
    /// All eager messages before `seen` have arrived, and `matched` of their cost has found a buffer.
    Ack {
        seen: u64,
        matched: u64,
    },
    Credit(Credit<'a>),
    /// Every piece for this buffer has landed.
    Done {
        buffer: u64,
    },
    /// No more credits come until the next `CreditRequest`.
    CreditStop,
    /// Answers `Open` or `Close`: the receiver has no such flow, and its id is free.
    Released,
    /// This end is closed. From the sender it also says that none of the flow's puts can land.
    Close(Option<Oversize>),
}

/// The sender starts a new epoch on the link that carries this record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recover {
    pub epoch: Epoch,
    pub live: RailSet,
    /// The rails whose link was dropped on purpose since the last epoch that was confirmed.
    pub fenced: RailSet,
    pub generations: Generations,
}

/// The receiver is in this epoch, and has dropped the links that are dead in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recovered {
    pub epoch: Epoch,
    /// The rails whose last dead link was dropped on purpose.
    pub fenced: RailSet,
}

/// The sender asks for an [`Echo`] on the link that carries this.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Probe {
    /// It counts the link's probes, from 1.
    pub sequence: u64,
    /// More follow, and their echoes are timed.
    pub is_trial: bool,
    /// How many bytes follow, which mean nothing.
    pub padding: u16,
}

impl Probe {
    pub const HEADER: usize = 12;

    fn write(&self, writer: &mut Writer<'_>) {
        writer.put(PROBE).put(self.sequence).put(u8::from(self.is_trial)).put(self.padding);
        (0..self.padding).for_each(|_| _ = writer.put(0u8));
    }

    #[cold]
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let (sequence, is_trial) = (reader.get()?, reader.get::<u8>()? != 0);
        let padding: u16 = reader.get()?;
        reader.take(padding.into())?;
        Ok(Self { sequence, is_trial, padding })
    }
}

/// The probes of this link have arrived, up to `sequence`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Echo {
    pub sequence: u64,
    /// The packets that the receiver's end of the link has sent again.
    pub retransmits: u32,
    /// All the time for which the receiver has not been polling fast.
    pub paused_micros: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Record<'a> {
    Eager(Eager<'a>),
    Flow(FlowId, FlowRecord<'a>),
    Recover(Recover),
    Recovered(Recovered),
    /// The bytes that have landed through the current link of a rail.
    Progress {
        rail: RailId,
        bytes: u64,
    },
    /// The receiver has lost links. Valid on any link, in any epoch.
    Lost(Generations),
    /// The link that carries this is being dropped on purpose, to end its access to some memory.
    /// Its path is not known to have failed.
    Fence,
    /// The last links of these rails were fenced, and the sender has since found their paths dead.
    Dead(RailSet),
    /// The receiver is dropping this link because bytes changed on it. Valid on any link, in any epoch.
    Corrupt {
        rail: RailId,
        generation: Generation,
    },
    /// Every flow of this end is closed, and it is dropping its links for good.
    Shutdown,
    /// Like its echo, it is valid on any link, in any epoch.
    Probe(Probe),
    Echo(Echo),
}

impl<'a> FlowRecord<'a> {
    #[inline(always)]
    pub fn write(&self, flow: FlowId, writer: &mut Writer<'_>) {
        match *self {
            Self::Open(token) => writer.put(OPEN).put(flow).put(token),
            Self::CreditRequest => writer.put(CREDIT_REQUEST).put(flow),
            Self::SlotRequest { buffer } => writer.put(SLOT_REQUEST).put(flow).put(buffer),
            Self::Settled { buffer } => writer.put(SETTLED).put(flow).put(buffer),
            Self::Resume { base } => writer.put(RESUME).put(flow).put(base),
            Self::Ack { seen, matched } => writer.put(ACK).put(flow).put(seen).put(matched),
            Self::Credit(Credit { buffer, tag, room, landed, slot, rails, targets }) => {
                writer.put(CREDIT).put(flow).put(buffer).put(tag).put(room).put(landed);
                writer.put(slot).put(rails).bytes(targets)
            }
            Self::Done { buffer } => writer.put(DONE).put(flow).put(buffer),
            Self::CreditStop => writer.put(CREDIT_STOP).put(flow),
            Self::Released => writer.put(RELEASED).put(flow),
            Self::Close(cause) => {
                let Oversize { len, room } = cause.unwrap_or(Oversize { len: 0, room: 0 });
                writer.put(CLOSE).put(flow).put(len).put(room)
            }
        };
    }

    #[inline(always)]
    fn read(kind: u8, reader: &mut Reader<'a>) -> Result<Self> {
        Ok(match kind {
            OPEN => Self::Open(reader.get()?),
            CREDIT_REQUEST => Self::CreditRequest,
            SLOT_REQUEST => Self::SlotRequest { buffer: reader.get()? },
            SETTLED => Self::Settled { buffer: reader.get()? },
            RESUME => Self::Resume { base: reader.get()? },
            ACK => Self::Ack { seen: reader.get()?, matched: reader.get()? },
            CREDIT => {
                let (buffer, tag, room) = (reader.get()?, reader.get()?, reader.get()?);
                let (landed, slot, rails) =
                    (reader.get()?, reader.get()?, reader.get::<RailSet>()?);
                let targets = reader.take(rails.len() * Credit::TARGET_BYTES)?;
                Self::Credit(Credit { buffer, tag, room, landed, slot, rails, targets })
            }
            DONE => Self::Done { buffer: reader.get()? },
            CREDIT_STOP => Self::CreditStop,
            RELEASED => Self::Released,
            CLOSE => {
                let cause = Oversize { len: reader.get()?, room: reader.get()? };
                Self::Close((cause.len > cause.room).then_some(cause))
            }
            kind => return Err(unknown(kind)),
        })
    }
}

#[cold]
fn unknown(kind: u8) -> weft_core::Error {
    error!(Remote, "the peer sent a record of unknown kind {kind}")
}

impl<'a> Record<'a> {
    /// Appends the record. Eager records are written in place, by [`Eager::write`].
    #[inline(always)]
    pub fn write(&self, writer: &mut Writer<'_>) {
        match *self {
            Self::Eager(_) => unreachable!("eager records are written into their backlog"),
            Self::Flow(flow, record) => record.write(flow, writer),
            Self::Recover(Recover { epoch, live, fenced, generations }) => {
                writer.put(RECOVER).put(epoch).put(live).put(fenced).put(generations);
            }
            Self::Recovered(Recovered { epoch, fenced }) => {
                writer.put(RECOVERED).put(epoch).put(fenced);
            }
            Self::Progress { rail, bytes } => {
                writer.put(PROGRESS).put(rail.index() as u8).put(bytes);
            }
            Self::Lost(generations) => _ = writer.put(LOST).put(generations),
            Self::Fence => _ = writer.put(FENCE),
            Self::Dead(rails) => _ = writer.put(DEAD).put(rails),
            Self::Corrupt { rail, generation } => {
                writer.put(CORRUPT).put(rail.index() as u8).put(generation);
            }
            Self::Shutdown => _ = writer.put(SHUTDOWN),
            Self::Probe(probe) => probe.write(writer),
            Self::Echo(Echo { sequence, retransmits, paused_micros }) => {
                writer.put(ECHO).put(sequence).put(retransmits).put(paused_micros);
            }
        }
    }

    /// Calls `visit` on each record of `note`.
    #[inline(always)]
    pub fn each(note: &'a [u8], mut visit: impl FnMut(Self) -> Result<()>) -> Result<()> {
        let mut reader = Reader::new(note);
        while let Some(&kind) = reader.rest().first() {
            visit(match kind {
                EAGER => Self::Eager(Eager::read(&mut reader)?),
                _ => Self::read_control(&mut reader)?,
            })?;
        }
        Ok(())
    }

    #[inline(always)]
    fn read_control(reader: &mut Reader<'a>) -> Result<Self> {
        Ok(match reader.get::<u8>()? {
            kind @ ..RECOVER => Self::Flow(reader.get()?, FlowRecord::read(kind, reader)?),
            RECOVER => Self::Recover(Recover {
                epoch: reader.get()?,
                live: reader.get()?,
                fenced: reader.get()?,
                generations: reader.get()?,
            }),
            RECOVERED => Self::Recovered(Recovered { epoch: reader.get()?, fenced: reader.get()? }),
            PROGRESS => Self::Progress { rail: read_rail(reader)?, bytes: reader.get()? },
            LOST => Self::Lost(reader.get()?),
            FENCE => Self::Fence,
            DEAD => Self::Dead(reader.get()?),
            CORRUPT => Self::Corrupt { rail: read_rail(reader)?, generation: reader.get()? },
            SHUTDOWN => Self::Shutdown,
            PROBE => Self::Probe(Probe::read(reader)?),
            ECHO => Self::Echo(Echo {
                sequence: reader.get()?,
                retransmits: reader.get()?,
                paused_micros: reader.get()?,
            }),
            kind => return Err(unknown(kind)),
        })
    }
}
