//! The records that fill the notes of an open connection, and the stamp on a put.

use crate::rails::{MAX_RAILS, RailSet};
use weft_core::fabric::Target;
use weft_core::wire::{Field, Reader, Writer};
use weft_core::{Result, error};

const EAGER: u8 = 1;
const WANT: u8 = 2;
const RECOVER: u8 = 3;
const ACK: u8 = 4;
const CREDIT: u8 = 5;
const DONE: u8 = 6;
const QUIET: u8 = 7;
const PROGRESS: u8 = 8;
const RECOVERED: u8 = 9;
const LOST: u8 = 10;
const BYE: u8 = 11;
const OVERSIZE: u8 = 12;
const SETTLED: u8 = 13;

/// The longest record that carries no message: a credit with a target on every rail.
pub const MAX_CONTROL_RECORD: usize = 22 + MAX_RAILS * Credit::TARGET_BYTES;

/// For each rail, the generation below which all its links are dead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Generations(pub [u32; MAX_RAILS]);

impl Field for Generations {
    const SIZE: usize = MAX_RAILS * 4;

    fn store(self, bytes: &mut [u8]) {
        self.0.into_iter().zip(bytes.chunks_mut(4)).for_each(|(word, bytes)| word.store(bytes));
    }

    fn load(bytes: &[u8]) -> Self {
        Self(std::array::from_fn(|rail| u32::load(&bytes[rail * 4..][..4])))
    }
}

/// A small message, whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Eager<'a> {
    pub tag: i32,
    pub sequence: u64,
    /// It fills the oldest open buffer with its tag whose number is at least this.
    pub from: u64,
    pub payload: &'a [u8],
}

impl<'a> Eager<'a> {
    pub const HEADER: usize = 26;
    /// The offset of a byte that the wire ignores, which a backlog uses as a mark.
    pub const MARK: usize = 1;

    #[inline(always)]
    pub fn write(&self, bytes: &mut [u8]) {
        let (header, payload) = bytes.split_at_mut(Self::HEADER);
        let mut writer = Writer::new(header);
        writer.put(EAGER).put(0u8).put(self.payload.len() as u32);
        writer.put(self.tag).put(self.sequence).put(self.from);
        payload.copy_from_slice(self.payload);
    }

    /// Reads the record at the front of `reader`, kind included.
    #[inline(always)]
    pub fn read(reader: &mut Reader<'a>) -> Result<Self> {
        let mut fields = Reader::new(&reader.take(Self::HEADER)?[2..]);
        let payload = reader.take(fields.get::<u32>()? as usize)?;
        Ok(Self { tag: fields.get()?, sequence: fields.get()?, from: fields.get()?, payload })
    }

    /// The eager record that is all of `note`, if it is one.
    #[inline(always)]
    pub fn whole(note: &'a [u8]) -> Option<Self> {
        let (header, payload) = note.split_first_chunk::<{ Eager::HEADER }>()?;
        let is_whole = header[0] == EAGER && u32::load(&header[2..6]) as usize == payload.len();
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
    pub rails: RailSet,
    /// One encoded target for each of `rails`.
    pub targets: &'a [u8],
}

impl Credit<'_> {
    pub const TARGET_BYTES: usize = 16;

    #[inline]
    pub fn targets(&self) -> impl Iterator<Item = (usize, Target)> {
        let decode = |bytes: &[u8; Credit::TARGET_BYTES]| Target {
            address: u64::load(&bytes[..8]),
            key: u64::load(&bytes[8..]),
        };
        self.rails.zip(self.targets.as_chunks().0.iter().map(decode))
    }
}

/// The sender starts a new epoch on the link that carries this record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recover {
    pub epoch: u64,
    pub live: RailSet,
    pub generations: Generations,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Record<'a> {
    Eager(Eager<'a>),
    /// The sender has a message that needs a credit: credit every buffer until `Quiet`.
    Want,
    Recover(Recover),
    /// All eager messages before `seen` have arrived, and `released` of their cost is delivered.
    Ack {
        seen: u64,
        released: u64,
    },
    Credit(Credit<'a>),
    /// Every piece for this buffer has landed.
    Done {
        buffer: u64,
    },
    /// No more credits come until the next `Want`.
    Quiet,
    /// The bytes that have landed through the current link of a rail.
    Progress {
        rail: usize,
        bytes: u64,
    },
    /// The receiver is in `epoch`, and all buffers before `base` are complete.
    Recovered {
        epoch: u64,
        base: u64,
    },
    /// The receiver has lost links. Valid on any link, in any epoch.
    Lost(Generations),
    /// This end is closed.
    Bye,
    /// A message did not fit its buffer, which fails the connection.
    Oversize {
        len: u32,
        room: u32,
    },
    /// The sender awaits no `Done` for any buffer before this one.
    Settled {
        buffer: u64,
    },
}

pub(super) fn read_rail(reader: &mut Reader<'_>) -> Result<usize> {
    match usize::from(reader.get::<u8>()?) {
        rail @ ..MAX_RAILS => Ok(rail),
        rail => Err(error!(Remote, "the peer named rail {rail}")),
    }
}

impl<'a> Record<'a> {
    /// Appends the record. Eager records are written in place, by [`Eager::write`].
    #[inline(always)]
    pub fn write(&self, writer: &mut Writer<'_>) {
        match *self {
            Self::Eager(_) => unreachable!("eager records are written into their backlog"),
            Self::Want => writer.put(WANT),
            Self::Recover(Recover { epoch, live, generations }) => {
                writer.put(RECOVER).put(epoch).put(live.0).put(generations)
            }
            Self::Ack { seen, released } => writer.put(ACK).put(seen).put(released),
            Self::Credit(Credit { buffer, tag, room, landed, rails, targets }) => {
                writer.put(CREDIT).put(buffer).put(tag).put(room).put(landed);
                writer.put(rails.0).bytes(targets)
            }
            Self::Done { buffer } => writer.put(DONE).put(buffer),
            Self::Quiet => writer.put(QUIET),
            Self::Progress { rail, bytes } => writer.put(PROGRESS).put(rail as u8).put(bytes),
            Self::Recovered { epoch, base } => writer.put(RECOVERED).put(epoch).put(base),
            Self::Lost(generations) => writer.put(LOST).put(generations),
            Self::Bye => writer.put(BYE),
            Self::Oversize { len, room } => writer.put(OVERSIZE).put(len).put(room),
            Self::Settled { buffer } => writer.put(SETTLED).put(buffer),
        };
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

    fn read_control(reader: &mut Reader<'a>) -> Result<Self> {
        Ok(match reader.get::<u8>()? {
            WANT => Self::Want,
            RECOVER => Self::Recover(Recover {
                epoch: reader.get()?,
                live: RailSet(reader.get()?),
                generations: reader.get()?,
            }),
            ACK => Self::Ack { seen: reader.get()?, released: reader.get()? },
            CREDIT => {
                let (buffer, tag) = (reader.get()?, reader.get()?);
                let (room, landed, rails) = (reader.get()?, reader.get()?, RailSet(reader.get()?));
                let targets = reader.take(rails.len() * Credit::TARGET_BYTES)?;
                Self::Credit(Credit { buffer, tag, room, landed, rails, targets })
            }
            DONE => Self::Done { buffer: reader.get()? },
            QUIET => Self::Quiet,
            PROGRESS => Self::Progress { rail: read_rail(reader)?, bytes: reader.get()? },
            RECOVERED => Self::Recovered { epoch: reader.get()?, base: reader.get()? },
            LOST => Self::Lost(reader.get()?),
            BYE => Self::Bye,
            OVERSIZE => Self::Oversize { len: reader.get()?, room: reader.get()? },
            SETTLED => Self::Settled { buffer: reader.get()? },
            kind => return Err(error!(Remote, "the peer sent a record of unknown kind {kind}")),
        })
    }
}

/// The most pieces that a message is cut into: one bit each in a `u32`.
pub const MAX_PIECES: usize = 32;

/// Says which piece of which buffer a put is. It fits the immediate of an RDMA write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    pub slot: u8,
    pub piece: u8,
    /// How many pieces the message has.
    pub pieces: u8,
}

impl Stamp {
    #[inline]
    pub fn encode(self) -> u32 {
        u32::from_le_bytes([self.slot, self.piece, self.pieces, 0])
    }

    #[inline]
    pub fn decode(word: u32) -> Result<Self> {
        let [slot, piece, pieces, _] = word.to_le_bytes();
        if piece >= pieces || usize::from(pieces) > MAX_PIECES {
            return Err(error!(Remote, "the peer sent piece {piece} of {pieces}"));
        }
        Ok(Self { slot, piece, pieces })
    }
}

/// A bit for each of the first `pieces` pieces, of which there is at least one.
#[inline]
pub fn all_pieces(pieces: u8) -> u32 {
    u32::MAX >> (MAX_PIECES - usize::from(pieces))
}
