//! The frames that carry notes and puts. docs/protocol.md has their layout.
//!
//! A put is one frame or several, in order, and only notes and pings come between them. A header
//! has a checksum of its own, since a damaged one could send sound bytes to the wrong place.

use crate::checksum::crc32c;
use crate::put::PutHeader;
use weft_core::wire::{Reader, Writer};
use weft_core::{Result, error};

pub const HEADER: usize = 32;
/// The part of a header that its own checksum covers.
const FIELDS: usize = HEADER - size_of::<u32>();

/// The flags of a header.
const SUMMED: u16 = 1;
const NETWORK_BOUND: u16 = 2;

/// One call returns to its caller after about this many bytes, and no frame carries more.
pub const QUANTUM: usize = 512 << 10;
/// The most that a frame carries if it must be read aside: compressed, or for a polled buffer.
pub const MAX_ASIDE: usize = weft_codec::MAX_BLOCK;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Note = 1,
    /// The next bytes of a put, as they are.
    Put = 2,
    /// Gives the peer's kernel something to acknowledge. The peer ignores it.
    Ping = 3,
    /// The last frame of a data stream.
    EndOfStream = 4,
    /// The next bytes of a put, as one block of the codec.
    CompressedPut = 5,
    /// All that a listener says to a caller whose key differs. The slot holds the reason.
    Refusal = 6,
}

impl Kind {
    #[inline]
    fn decode(byte: u8) -> Option<Self> {
        use Kind::*;
        [Note, Put, Ping, EndOfStream, CompressedPut, Refusal]
            .into_iter()
            .find(|&kind| kind as u8 == byte)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub kind: Kind,
    /// The same in every frame of one put.
    pub put: PutHeader,
    /// The bytes that follow the header.
    pub body_len: u32,
    /// How many bytes of the put they stand for.
    pub part_len: u32,
    /// Of the body, unless the sender leaves it out.
    pub checksum: Option<u32>,
}

impl Header {
    /// A frame that says nothing but its kind.
    #[inline]
    pub fn bare(kind: Kind) -> Self {
        Self { kind, put: PutHeader::default(), body_len: 0, part_len: 0, checksum: None }
    }

    /// The same for `body`, which is read only if it `is_summed`.
    #[inline]
    pub fn with_body(self, body: &[u8], is_summed: bool) -> Self {
        Self { body_len: body.len() as u32, checksum: is_summed.then(|| crc32c(body)), ..self }
    }

    /// Whether `body` is what the sender summed, if it did.
    #[inline]
    pub fn matches(&self, body: &[u8]) -> bool {
        self.checksum.is_none_or(|checksum| checksum == crc32c(body))
    }

    #[inline]
    pub fn encode(self) -> [u8; HEADER] {
        let Self { kind, put, body_len, part_len, checksum } = self;
        let mut bytes = [0; HEADER];
        let (fields, own_checksum) = bytes.split_at_mut(FIELDS);
        let mut writer = Writer::new(fields);
        let flags = (SUMMED * u16::from(checksum.is_some()))
            | (NETWORK_BOUND * u16::from(put.is_network_bound));
        writer.put(kind as u8).put(put.slot).put(flags);
        writer.put(put.len).put(put.offset).put(put.stamp);
        writer.put(body_len).put(part_len).put(checksum.unwrap_or(0));
        own_checksum.copy_from_slice(&crc32c(fields).to_le_bytes());
        bytes
    }

    /// `None` if it has changed on the way.
    #[inline]
    pub fn decode(bytes: &[u8; HEADER]) -> Result<Option<Self>> {
        let (fields, own_checksum) = bytes.split_at(FIELDS);
        if own_checksum != crc32c(fields).to_le_bytes() {
            return Ok(None);
        }
        let mut reader = Reader::new(fields);
        let (kind, slot, flags): (u8, u8, u16) = (reader.get()?, reader.get()?, reader.get()?);
        let (len, offset, stamp) = (reader.get()?, reader.get()?, reader.get()?);
        let put =
            PutHeader { slot, len, offset, stamp, is_network_bound: flags & NETWORK_BOUND != 0 };
        let (body_len, part_len) = (reader.get()?, reader.get()?);
        let checksum = Some(reader.get()?).filter(|_| flags & SUMMED != 0);
        let kind = Kind::decode(kind)
            .ok_or_else(|| error!(Remote, "the peer sent a frame of the unknown kind {kind}"))?;
        Ok(Some(Self { kind, put, body_len, part_len, checksum }))
    }
}
