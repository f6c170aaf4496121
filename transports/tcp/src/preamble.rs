//! The first bytes on every socket, which say what it is for.

use crate::lending::Location;
use crate::socket::connect_error;
use socket2::Socket;
use std::io;
use weft_core::Result;
use weft_core::wire::{Reader, Writer};

const MAGIC: [u8; 5] = *b"wtcp3";
const CONTROL: u8 = 0;
const STREAM: u8 = 1;
const PROBE: u8 = 2;

/// The most data streams of one link.
pub const MAX_STREAMS: usize = 16;

/// A link's random secret. Whoever knows it can add a stream to the link.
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
    pub const LEN: usize = 31;

    /// Sends it on a new socket. Returns false while the socket is still connecting.
    pub fn send(self, socket: &Socket) -> Result<bool> {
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
        match socket.send_with_flags(&bytes, libc::MSG_NOSIGNAL) {
            Ok(Self::LEN) => Ok(true),
            Ok(_) => Err(io::Error::from(io::ErrorKind::WriteZero).into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(connect_error(socket, error)),
        }
    }

    /// Whether `bytes` could be the start of one.
    pub fn may_begin_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic)
    }

    pub fn decode(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let mut reader = Reader::new(bytes.strip_prefix(&MAGIC)?);
        let (kind, streams): (u8, u8) = (reader.get().ok()?, reader.get().ok()?);
        let link = LinkId(reader.get().ok()?);
        let page = Location { process: reader.get().ok()?, descriptor: reader.get().ok()? };
        let page = Some(page).filter(|page| page.process != 0);
        match (kind, usize::from(streams)) {
            (CONTROL, 0) => Some(Self::Control { link }),
            (STREAM, 1..=MAX_STREAMS) => Some(Self::Stream { link, streams, page }),
            (PROBE, 0) => Some(Self::Probe { link }),
            _ => None,
        }
    }
}
