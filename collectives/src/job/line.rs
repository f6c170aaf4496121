//! The messages between a member and the hub. Each is a 32-bit length, a tag and its fields.

use super::MAX_RANKS;
use socket2::{Domain, Socket, Type};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;
use weft_core::transport::Handle;
use weft_core::wire::Reader;
use weft_core::{CloseOnFork, Error, ErrorKind, Result, error};

/// Rises with any change to these messages, to labels, or to a schedule or its limits.
pub const VERSION: u32 = 1;
const MAX_TEXT: usize = 2048;
const MAX_MESSAGE: usize = MAX_RANKS * size_of::<Handle>() + MAX_TEXT + 64;
const KINDS: [ErrorKind; 4] =
    [ErrorKind::Remote, ErrorKind::Usage, ErrorKind::System, ErrorKind::Internal];

pub enum Message {
    /// The hub speaks first, so that a member sends nothing to a stranger on its port.
    Banner {
        job: u64,
        version: u32,
    },
    /// With the handle that this rank made for each.
    Join {
        job: u64,
        rank: u32,
        ranks: u32,
        transport: String,
        handles: Vec<Handle>,
    },
    /// With the handle that each rank made for this one.
    Welcome(Vec<Handle>),
    /// From a member, a report. From the hub, the cause that ends the job.
    Failed(Error),
    /// A member has waited too long, as it describes.
    Stalled(String),
    RollCall,
    Present,
    Left {
        rank: u32,
        collectives: u64,
    },
}

impl Message {
    fn encode(&self) -> Vec<u8> {
        let text = |text: &str| text.as_bytes()[..text.floor_char_boundary(MAX_TEXT)].to_vec();
        let body = match self {
            Self::Banner { job, version } => {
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
            Self::RollCall => vec![5],
            Self::Present => vec![6],
            Self::Left { rank, collectives } => {
                [&[7][..], &rank.to_le_bytes(), &collectives.to_le_bytes()].concat()
            }
        };
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    }

    fn decode(body: &[u8]) -> Result<Self> {
        let mut fields = Reader::new(body);
        let text = |bytes| String::from_utf8_lossy(bytes).replace(char::is_control, " ");
        Ok(match fields.get::<u8>()? {
            0 => Self::Banner { job: fields.get()?, version: fields.get()? },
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
            5 => Self::RollCall,
            6 => Self::Present,
            7 => Self::Left { rank: fields.get()?, collectives: fields.get()? },
            tag => return Err(error!(Remote, "unknown message {tag}")),
        })
    }
}

/// Why a line has ended.
#[derive(PartialEq)]
pub enum Ending {
    /// The other process closed it or died, or it is no part of this job.
    Closed,
    /// The path failed, which says nothing about the other process.
    Lost,
}

pub struct Line {
    socket: CloseOnFork<Socket>,
    inbox: Vec<u8>,
}

impl Line {
    /// Takes the socket that `open` returns, which must not block.
    pub fn open<S: Into<Socket>>(open: impl FnOnce() -> io::Result<S>) -> io::Result<Self> {
        let socket = CloseOnFork::open(|| open().map(S::into))?;
        // Rank 0's own line has no such option, and neither is essential.
        let _ = socket.set_tcp_nodelay(true);
        let _ = socket.set_write_timeout(Some(Duration::from_secs(5)));
        Ok(Self { socket, inbox: Vec::new() })
    }

    /// Calls `address`, and waits up to `limit` for an answer.
    pub fn connect(address: SocketAddr, limit: Duration) -> io::Result<Self> {
        let line = Self::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))?;
        line.socket.connect_timeout(&address.into(), limit)?;
        // A call to a free port on one's own host can connect to itself.
        if line.socket.local_addr()?.as_socket() == Some(address) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(line)
    }

    /// Both ends of a line within this process.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        Ok((Self::open(|| Ok(near))?, Self::open(|| Ok(far))?))
    }

    /// A failure shows when the line is next read.
    pub fn send(&self, message: &Message) {
        let bytes = message.encode();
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
    pub fn receive(&mut self) -> Result<Option<Message>, Ending> {
        loop {
            if let Some((len, rest)) = self.inbox.split_first_chunk() {
                let len = u32::from_le_bytes(*len) as usize;
                if len > MAX_MESSAGE {
                    return Err(Ending::Closed);
                }
                if let Some(body) = rest.get(..len) {
                    let message = Message::decode(body).map_err(|_| Ending::Closed)?;
                    self.inbox = self.inbox.split_off(size_of::<u32>() + len);
                    return Ok(Some(message));
                }
            }
            let (fd, mut bytes) = (self.socket.as_raw_fd(), [0u8; 4096]);
            // SAFETY: the pointer and the length describe `bytes`.
            let read = unsafe {
                libc::recv(fd, bytes.as_mut_ptr().cast(), bytes.len(), libc::MSG_DONTWAIT)
            };
            match usize::try_from(read).map_err(|_| io::Error::last_os_error().kind()) {
                Ok(0) | Err(io::ErrorKind::ConnectionReset) => return Err(Ending::Closed),
                Ok(read) => self.inbox.extend(&bytes[..read]),
                Err(io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => return Ok(None),
                Err(_) => return Err(Ending::Lost),
            }
        }
    }

    /// Ends the line after what has been sent.
    pub fn hang_up(&self) {
        // It fails only on a line that has ended already.
        let _ = self.socket.shutdown(std::net::Shutdown::Write);
    }
}

impl AsRawFd for Line {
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
