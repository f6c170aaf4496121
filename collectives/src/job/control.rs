//! The control connection between a member and the rendezvous server. Each message is a 32-bit
//! length, a tag and its fields. With a key, all that follows the handshake is encrypted.

use super::MAX_RANKS;
use socket2::{Domain, Socket, Type};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;
use weft_core::transport::Handle;
use weft_core::wire::Reader;
use weft_core::{CloseOnFork, Error, ErrorKind, Result, error};
use weft_encryption::{HANDSHAKE_BYTES, Refusal, Session};

/// Rises with any change to these messages, to labels, or to a schedule or its limits.
pub const VERSION: u32 = 2;
const MAX_TEXT: usize = 2048;
const MAX_MESSAGE: usize = MAX_RANKS * size_of::<Handle>() + MAX_TEXT + 64;
const KINDS: [ErrorKind; 4] =
    [ErrorKind::Remote, ErrorKind::Usage, ErrorKind::System, ErrorKind::Internal];

pub enum Message {
    /// The server speaks first, so that a member sends nothing to a stranger on its port.
    Hello {
        job: u64,
        version: u32,
    },
    /// With the handle that this rank made for each rank.
    Join {
        job: u64,
        rank: u32,
        ranks: u32,
        transport: String,
        handles: Vec<Handle>,
    },
    /// With the handle that each rank made for this one.
    Welcome(Vec<Handle>),
    /// From a member, a report. From the server, the cause that ends the job.
    Failed(Error),
    /// A member has waited too long, as it describes.
    Stalled(String),
    /// After a stall, the server asks which ranks still respond.
    Ping,
    Pong,
    Left {
        rank: u32,
        collectives: u64,
    },
    /// What a server with a key says first, in place of its hello.
    KeyRequired,
    /// The caller's, and then the server's.
    Handshake([u8; HANDSHAKE_BYTES]),
    /// From whichever end sees that the two have no key in common.
    Refused(Refusal),
}

impl Message {
    fn encode(&self) -> Vec<u8> {
        let text = |text: &str| text.as_bytes()[..text.floor_char_boundary(MAX_TEXT)].to_vec();
        let body = match self {
            Self::Hello { job, version } => {
                [&[0][..], &job.to_le_bytes(), &version.to_le_bytes()].concat()
            }
            Self::Join { job, rank, ranks, transport, handles } => {
                let (job, rank, ranks) =
                    (job.to_le_bytes(), rank.to_le_bytes(), ranks.to_le_bytes());
                [&[1][..], &job, &rank, &ranks, handles.as_flattened(), &text(transport)].concat()
            }
            Self::Welcome(handles) => [&[2], handles.as_flattened()].concat(),
            Self::Failed(error) => {
                let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
                [vec![3, kind as u8], text(&error.to_string())].concat()
            }
            Self::Stalled(what) => [vec![4], text(what)].concat(),
            Self::Ping => vec![5],
            Self::Pong => vec![6],
            Self::Left { rank, collectives } => {
                [&[7][..], &rank.to_le_bytes(), &collectives.to_le_bytes()].concat()
            }
            Self::KeyRequired => vec![8],
            Self::Handshake(message) => [&[9][..], message].concat(),
            Self::Refused(refusal) => vec![10, refusal.to_byte()],
        };
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    }

    fn decode(body: &[u8]) -> Result<Self> {
        let mut fields = Reader::new(body);
        let text = |bytes| String::from_utf8_lossy(bytes).replace(char::is_control, " ");
        Ok(match fields.get::<u8>()? {
            0 => Self::Hello { job: fields.get()?, version: fields.get()? },
            1 => {
                let (job, rank, ranks) = (fields.get()?, fields.get()?, fields.get()?);
                let handles = (0..ranks).map(|_| fields.get()).collect::<Result<_>>()?;
                Self::Join { job, rank, ranks, handles, transport: text(fields.rest()) }
            }
            2 => Self::Welcome(fields.rest().as_chunks().0.to_vec()),
            3 => {
                let kind = KINDS.get(usize::from(fields.get::<u8>()?)).unwrap_or(&KINDS[0]);
                Self::Failed(Error::new(*kind, text(fields.rest())))
            }
            4 => Self::Stalled(text(fields.rest())),
            5 => Self::Ping,
            6 => Self::Pong,
            7 => Self::Left { rank: fields.get()?, collectives: fields.get()? },
            8 => Self::KeyRequired,
            9 => Self::Handshake(fields.get()?),
            10 => Self::Refused(
                Refusal::from_byte(fields.get()?)
                    .ok_or_else(|| error!(Remote, "unknown refusal"))?,
            ),
            tag => return Err(error!(Remote, "unknown message {tag}")),
        })
    }
}

/// Why a connection has ended.
#[derive(PartialEq)]
pub enum Disconnect {
    /// The other process closed it or died, or it is no part of this job.
    Closed,
    /// The path failed or changed the bytes, which says nothing about the other process.
    Lost,
}

pub struct Connection {
    socket: CloseOnFork<Socket>,
    session: Option<Session>,
    /// Messages, after any decryption. The last may be incomplete.
    received: Vec<u8>,
}

impl Connection {
    /// Takes the socket that `open` returns, which must not block.
    pub fn open<S: Into<Socket>>(open: impl FnOnce() -> io::Result<S>) -> io::Result<Self> {
        let socket = CloseOnFork::open(|| open().map(S::into))?;
        // Rank 0's own connection has no such option, and neither is essential.
        let _ = socket.set_tcp_nodelay(true);
        let _ = socket.set_write_timeout(Some(Duration::from_secs(5)));
        Ok(Self { socket, session: None, received: Vec::new() })
    }

    /// Calls `address`, and waits up to `limit` for an answer.
    pub fn connect(address: SocketAddr, limit: Duration) -> io::Result<Self> {
        let connection =
            Self::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))?;
        connection.socket.connect_timeout(&address.into(), limit)?;
        // A call to a free port on one's own host can connect to itself.
        if connection.socket.local_addr()?.as_socket() == Some(address) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(connection)
    }

    /// Both ends of a connection within this process.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        Ok((Self::open(|| Ok(near))?, Self::open(|| Ok(far))?))
    }

    /// Encrypts all that follows the last message sent and the last one returned.
    pub fn encrypt(&mut self, session: Session) -> Result<(), Disconnect> {
        self.session = Some(session);
        // What came behind the handshake must not pass for plaintext.
        let behind = std::mem::take(&mut self.received);
        self.handle_bytes(&behind)
    }

    pub fn is_encrypted(&self) -> bool {
        self.session.is_some()
    }

    pub fn peer(&self) -> Option<IpAddr> {
        Some(self.socket.peer_addr().ok()?.as_socket()?.ip())
    }

    /// A failure shows when the connection is next read.
    pub fn send(&mut self, message: &Message) {
        let mut bytes = message.encode();
        if let Some(session) = &mut self.session {
            if session.seal(&bytes).is_err() {
                return self.shutdown();
            }
            bytes = session.unsent().to_vec();
            session.handle_sent(bytes.len());
            session.shrink();
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match self.socket.send_with_flags(rest, libc::MSG_NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => return,
            }
        }
    }

    /// The next message, if all of it has come.
    pub fn receive(&mut self) -> Result<Option<Message>, Disconnect> {
        loop {
            if let Some((len, rest)) = self.received.split_first_chunk() {
                let len = u32::from_le_bytes(*len) as usize;
                if len > MAX_MESSAGE {
                    return Err(Disconnect::Closed);
                }
                if let Some(body) = rest.get(..len) {
                    let message = Message::decode(body).map_err(|_| Disconnect::Closed)?;
                    self.received = self.received.split_off(size_of::<u32>() + len);
                    return Ok(Some(message));
                }
            }
            let (fd, mut bytes) = (self.socket.as_raw_fd(), [0u8; 4096]);
            // SAFETY: the pointer and the length describe `bytes`.
            let read = unsafe {
                libc::recv(fd, bytes.as_mut_ptr().cast(), bytes.len(), libc::MSG_DONTWAIT)
            };
            match usize::try_from(read).map_err(|_| io::Error::last_os_error().kind()) {
                Ok(0) | Err(io::ErrorKind::ConnectionReset) => return Err(Disconnect::Closed),
                Ok(read) => self.handle_bytes(&bytes[..read])?,
                Err(io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => return Ok(None),
                Err(_) => return Err(Disconnect::Lost),
            }
        }
    }

    fn handle_bytes(&mut self, mut bytes: &[u8]) -> Result<(), Disconnect> {
        let Some(session) = &mut self.session else {
            self.received.extend(bytes);
            return Ok(());
        };
        loop {
            let plain = session.plaintext().map_err(|_| Disconnect::Lost)?;
            if let len @ 1.. = plain.len() {
                self.received.extend(plain);
                session.consume(len);
            } else if bytes.is_empty() {
                // Rank 0 has a session for each rank, and long messages come only once.
                session.shrink();
                return Ok(());
            } else {
                let len = io::Read::read(&mut bytes, session.receive_room()).unwrap_or_default();
                session.handle_received(len);
            }
        }
    }

    /// Ends the connection after what has been sent.
    pub fn shutdown(&self) {
        // It fails only on a connection that has ended already.
        let _ = self.socket.shutdown(std::net::Shutdown::Write);
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> i32 {
        self.socket.as_raw_fd()
    }
}

/// Waits until one of `sockets` has something to read, for at most about `limit`.
pub fn wait(sockets: impl IntoIterator<Item = i32>, limit: Option<Duration>) {
    let watch = |fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let mut watched: Vec<_> = sockets.into_iter().map(watch).collect();
    let millis = limit.map_or(-1, |limit| limit.as_millis().min(60_000) as i32 + 1);
    // SAFETY: the pointer and the length describe `watched`.
    unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as _, millis) };
}
