//! The messages of a link: a [`Header`], and then a [`Frame`].

use weft_core::fabric::{NOTE_BYTES, Target};
use weft_core::wire::{Reader, Writer};
use weft_core::{Result, error};

/// The length of the longest [`Work::Message`](crate::Work::Message) under `eager_limit`.
pub const fn longest_message(eager_limit: usize) -> usize {
    Header::SIZE + 1 + NOTE_BYTES + eager_limit
}

/// Identifies one end of a link at its shared endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkId {
    pub index: u32,
    /// Random, so that a late message for an earlier link at this index is not taken.
    pub secret: u32,
}

impl LinkId {
    #[inline]
    pub fn write(self, writer: &mut Writer<'_>) {
        writer.put(self.index).put(self.secret);
    }

    #[inline]
    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self { index: reader.get()?, secret: reader.get()? })
    }
}

pub struct Header {
    pub to: LinkId,
    /// Counts the link's frames in this direction, and wraps.
    pub sequence: u32,
}

impl Header {
    const SIZE: usize = 12;

    #[inline]
    pub fn write(self, writer: &mut Writer<'_>) {
        self.to.write(writer);
        writer.put(self.sequence);
    }

    #[inline]
    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self { to: LinkId::read(reader)?, sequence: reader.get()? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Note(&'a [u8]),
    Control(Control),
}

/// What the shared endpoints tell each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// `sent` counts the puts that the library has finished at this end, and wraps.
    Ping {
        sent: u32,
    },
    Pong {
        sent: u32,
    },
    /// A tagged put is coming for which no receive is waiting.
    Announce {
        tag: u32,
        offset: u32,
        len: u32,
    },
    /// A write is in place.
    Landed {
        stamp: u32,
        len: u32,
        /// Where its first byte went.
        target: Target,
    },
    /// This end has started `puts` puts in all, and starts no more.
    Close {
        puts: u32,
    },
    /// This end has passed on notes that took this many `bytes` of its room for them.
    Credit {
        bytes: u32,
    },
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn write(self, writer: &mut Writer<'_>) {
        use Control::*;
        match self {
            Self::Note(note) => writer.put(0u8).bytes(note),
            Self::Control(Ping { sent }) => writer.put(1u8).put(sent),
            Self::Control(Pong { sent }) => writer.put(2u8).put(sent),
            Self::Control(Announce { tag, offset, len }) => {
                writer.put(3u8).put(tag).put(offset).put(len)
            }
            Self::Control(Landed { stamp, len, target }) => {
                writer.put(4u8).put(stamp).put(len).put(target.address).put(target.key)
            }
            Self::Control(Close { puts }) => writer.put(5u8).put(puts),
            Self::Control(Credit { bytes }) => writer.put(6u8).put(bytes),
        };
    }

    #[inline]
    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes);
        Ok(Self::Control(match reader.get::<u8>()? {
            0 => return Ok(Self::Note(reader.rest())),
            1 => Control::Ping { sent: reader.get()? },
            2 => Control::Pong { sent: reader.get()? },
            3 => {
                Control::Announce { tag: reader.get()?, offset: reader.get()?, len: reader.get()? }
            }
            4 => Control::Landed {
                stamp: reader.get()?,
                len: reader.get()?,
                target: Target { address: reader.get()?, key: reader.get()? },
            },
            5 => Control::Close { puts: reader.get()? },
            6 => Control::Credit { bytes: reader.get()? },
            kind => return Err(error!(Remote, "the peer sent a frame of the unknown kind {kind}")),
        }))
    }
}

/// A tag that no put has, since no link has the serial number 0. An endpoint may use it for
/// messages.
pub const SPARE_TAG: u32 = 0;

/// Matches one tagged put: the receiving link's serial number, the slot, and an ordinal.
///
/// The receiver gives one of the [`WAITING_ORDINALS`](Self::WAITING_ORDINALS) to the receive that
/// waits at the start of an exposed buffer. The sender gives the others to its announced puts in
/// rotation, which is safe because a buffer takes at most 32 and a slot is exposed again only when
/// they have landed.
#[derive(Clone, Copy)]
pub struct Tag(pub u32);

impl Tag {
    pub const SERIALS: u32 = 1 << 18;
    /// The ordinals below this are for waiting receives.
    pub const WAITING_ORDINALS: u8 = 8;
    const ORDINALS: u8 = 1 << 6;

    pub fn new(serial: u32, slot: u8) -> Self {
        Self(serial << 14 | u32::from(slot) << 6)
    }

    pub fn with_ordinal(self, ordinal: u8) -> Self {
        Self(self.0 & !u32::from(Self::ORDINALS - 1) | u32::from(ordinal))
    }

    /// The ordinal for the announced put that follows one with `ordinal`.
    pub fn next_announced(ordinal: u8) -> u8 {
        if ordinal + 1 == Self::ORDINALS { Self::WAITING_ORDINALS } else { ordinal + 1 }
    }

    pub fn serial(self) -> u32 {
        self.0 >> 14
    }

    pub fn slot(self) -> u8 {
        (self.0 >> 6) as u8
    }
}

/// What a write tells its target, in place of a [`Control::Landed`]: the receiving link's index and
/// the put's stamp. EFA has only 32 bits for it.
///
/// It needs no secret. A link gives its index up only when all of its peer's puts have landed, or
/// when the endpoint that they were sent to has closed.
#[derive(Clone, Copy)]
pub struct Signal(pub u32);

impl Signal {
    /// The 19 bits that the engine's stamps use: 8 for the slot, 5 for the piece, 6 for their
    /// count.
    const LOW: u32 = 0x1fff;
    const HIGH: u32 = 0x3f << 16;
    const GAP: u32 = 3;
    const STAMP_BITS: u32 = (Self::LOW | Self::HIGH).count_ones();

    /// `None` if they do not fit.
    #[inline]
    pub fn new(link: u32, stamp: u32) -> Option<Self> {
        let fits = link <= u32::MAX >> Self::STAMP_BITS && stamp & !(Self::LOW | Self::HIGH) == 0;
        let packed = stamp & Self::LOW | (stamp & Self::HIGH) >> Self::GAP;
        fits.then_some(Self(link << Self::STAMP_BITS | packed))
    }

    #[inline]
    pub fn link(self) -> usize {
        (self.0 >> Self::STAMP_BITS) as usize
    }

    #[inline]
    pub fn stamp(self) -> u32 {
        self.0 & Self::LOW | self.0 << Self::GAP & Self::HIGH
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_carries_its_link_and_stamp_exactly_or_is_refused() {
        let read_back = |link, stamp| Signal::new(link, stamp).map(|it| (it.link(), it.stamp()));
        for bit in 0..32 {
            let (one, is_stamps) = (1 << bit, (0..13).contains(&bit) || (16..22).contains(&bit));
            assert_eq!(read_back(8191, one), is_stamps.then_some((8191, one)), "bit {bit}");
            assert_eq!(read_back(one, 0x3f1fff), (bit < 13).then_some((one as usize, 0x3f1fff)));
        }
    }
}
