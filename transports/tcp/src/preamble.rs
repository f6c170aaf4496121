//! The first bytes on every socket, which say what it is for.

use crate::lending::Location;
use crate::socket::connect_error;
use socket2::Socket;
use std::io;
use weft_core::Result;
use weft_core::wire::{Reader, Writer};

const MAGIC: [u8; 5] = *b"wtcp2";
const PROBE: u8 = u8::MAX;

/// The most data streams of one link.
pub const MAX_STREAMS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Preamble {
    Probe {
        probe: u64,
    },
    /// Socket 0 of a link is its control socket, and the others are its data streams.
    Member {
        probe: u64,
        link: u128,
        position: u8,
        sockets: u8,
        /// The link's [`Revocation`](crate::lending::Revocation), if it has one.
        page: Option<Location>,
    },
}

impl Preamble {
    pub const LEN: usize = 39;

    /// Sends it on a new socket. Returns false while the socket is still connecting.
    pub fn send(self, socket: &Socket) -> Result<bool> {
        let (probe, link, position, sockets, page) = match self {
            Self::Probe { probe } => (probe, 0, PROBE, 0, None),
            Self::Member { probe, link, position, sockets, page } => {
                (probe, link, position, sockets, page)
            }
        };
        let Location { process, descriptor } =
            page.unwrap_or(Location { process: 0, descriptor: 0 });
        let mut bytes = [0; Self::LEN];
        let mut writer = Writer::new(&mut bytes);
        writer.put(MAGIC).put(position).put(sockets).put(probe).put(link);
        writer.put(process).put(descriptor);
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
        let (position, sockets): (u8, u8) = (reader.get().ok()?, reader.get().ok()?);
        let (probe, link) = (reader.get().ok()?, reader.get().ok()?);
        if position == PROBE {
            return Some(Self::Probe { probe });
        }
        let page = Location { process: reader.get().ok()?, descriptor: reader.get().ok()? };
        let page = Some(page).filter(|page| page.process != 0);
        let sound = position < sockets && usize::from(sockets) <= 1 + MAX_STREAMS;
        sound.then_some(Self::Member { probe, link, position, sockets, page })
    }
}
