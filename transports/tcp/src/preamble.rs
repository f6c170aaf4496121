//! The first bytes on every socket, which say what it is for and start its encryption.

use crate::frames::{Header, Kind};
use crate::lending::Location;
use crate::put::PutHeader;
use crate::socket::connect_error;
use crate::wire::{CONSENT, Wire};
use socket2::Socket;
use std::io;
use std::os::fd::AsRawFd;
use weft_core::Result;
use weft_core::wire::{Reader, Writer};
use weft_encryption::{HANDSHAKE_BYTES, Initiator, Key, Refusal, respond};

const MAGIC: [u8; 5] = *b"wtcp4";
const CONTROL: u8 = 0;
const STREAM: u8 = 1;
const PROBE: u8 = 2;

/// The most data streams of one link.
pub const MAX_STREAMS: usize = 16;

/// A link's random name. Whoever knows it, and has the key if there is one, can add a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub u128);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Preamble {
    /// Opens a link.
    Control { link: LinkId },
    /// Adds a data stream to an open link.
    Stream {
        link: LinkId,
        /// How many are being opened together.
        streams: u8,
        /// Their [`Revocation`](crate::lending::Revocation), if they have one.
        page: Option<Location>,
    },
    /// Opens a [probe connection](crate::path_watch) beside an open link.
    Probe { link: LinkId },
}

impl Preamble {
    const LEN: usize = 32;

    fn encode(self, has_key: bool) -> [u8; Self::LEN] {
        let (kind, link, streams, page) = match self {
            Self::Control { link } => (CONTROL, link, 0, None),
            Self::Stream { link, streams, page } => (STREAM, link, streams, page),
            Self::Probe { link } => (PROBE, link, 0, None),
        };
        let Location { process, descriptor } =
            page.unwrap_or(Location { process: 0, descriptor: 0 });
        let mut bytes = [0; Self::LEN];
        let mut writer = Writer::new(&mut bytes);
        writer.put(MAGIC).put(kind).put(streams).put(link.0).put(process).put(descriptor);
        writer.put(u8::from(has_key));
        bytes
    }

    /// Also says whether the caller has a key.
    fn decode(bytes: &[u8]) -> Option<(Self, bool)> {
        let mut reader = Reader::new(bytes.strip_prefix(&MAGIC)?);
        let (kind, streams): (u8, u8) = (reader.get().ok()?, reader.get().ok()?);
        let link = LinkId(reader.get().ok()?);
        let page = Location { process: reader.get().ok()?, descriptor: reader.get().ok()? };
        let page = Some(page).filter(|page| page.process != 0);
        let has_key = reader.get::<u8>().ok().filter(|&flag| flag <= 1)? == 1;
        let preamble = match (kind, usize::from(streams)) {
            (CONTROL, 0) => Self::Control { link },
            (STREAM, 1..=MAX_STREAMS) => Self::Stream { link, streams, page },
            (PROBE, 0) => Self::Probe { link },
            _ => return None,
        };
        Some((preamble, has_key))
    }
}

/// A preamble, and then the caller's half of the key handshake, or zeros if it has no key. The
/// handshake covers the preamble, so nobody without the key can change what a socket is for.
pub struct Greeting {
    bytes: [u8; Self::LEN],
    /// What the socket that takes the greeting goes on with.
    wire: Option<Wire>,
}

/// What a listener makes of a greeting.
pub enum Verdict {
    /// It has been answered, if there is a key.
    Admitted(Preamble, Wire),
    /// The caller has been told why.
    Refused(Refusal),
    Stranger,
}

impl Greeting {
    pub const LEN: usize = Preamble::LEN + HANDSHAKE_BYTES;

    pub fn new(preamble: Preamble, key: Option<&Key>) -> Result<Self> {
        let (mut bytes, mut wire) = ([0; Self::LEN], Wire::Clear);
        let (prologue, handshake) = bytes.split_at_mut(Preamble::LEN);
        prologue.copy_from_slice(&preamble.encode(key.is_some()));
        if let Some(key) = key {
            let (initiator, message) = Initiator::start(key, prologue)?;
            handshake.copy_from_slice(&message);
            wire = Wire::opening(initiator);
        }
        Ok(Self { bytes, wire: Some(wire) })
    }

    /// Sends it on a new socket, and returns that socket's wire. `None` while the socket is still
    /// connecting. Several may be offered it, but only until one has taken it.
    pub fn send(&mut self, socket: &Socket) -> Result<Option<Wire>> {
        match socket.send_with_flags(&self.bytes, libc::MSG_NOSIGNAL) {
            Ok(Self::LEN) => Ok(self.wire.take()),
            Ok(_) => Err(io::Error::from(io::ErrorKind::WriteZero).into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(connect_error(socket, error)),
        }
    }

    /// Whether `bytes` could be the start of one.
    pub fn may_begin_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic)
    }

    /// Judges the greeting that came on `socket`, for a listener with `key`, and answers it.
    pub fn answer(bytes: &[u8; Self::LEN], key: Option<&Key>, socket: &Socket) -> Verdict {
        let (prologue, message) = bytes.split_last_chunk().expect("it ends with a handshake");
        let Some((preamble, has_key)) = Preamble::decode(prologue) else {
            return Verdict::Stranger;
        };
        let reply = |bytes: &[u8]| Wire::Clear.send_whole(socket.as_raw_fd(), bytes);
        let refusal = match (key, has_key) {
            (None, false) => return Verdict::Admitted(preamble, Wire::Clear),
            (None, true) => Refusal::NoKey,
            (Some(_), false) => Refusal::KeyNeeded,
            (Some(key), true) => match respond(key, prologue, message) {
                Ok((session, message)) => {
                    let admitted = |()| Verdict::Admitted(preamble, Wire::encrypted(session));
                    let replied = reply(&[&[CONSENT][..], &message].concat());
                    return replied.map_or(Verdict::Stranger, admitted);
                }
                Err(_) => Refusal::OtherKey,
            },
        };
        let put = PutHeader { slot: refusal.to_byte(), ..PutHeader::default() };
        // A caller that has gone needs no reason.
        let _ = reply(&Header { put, ..Header::bare(Kind::Refusal) }.encode());
        Verdict::Refused(refusal)
    }
}
