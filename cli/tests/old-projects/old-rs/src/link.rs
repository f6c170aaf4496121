//! The data path. Each note or put is one frame: four big-endian words (slot, length, offset and
//! stamp), then its bytes. One frame leaves at a time.

use socket2::{Socket, TcpKeepalive};
use std::io::{self, ErrorKind, Read};
use std::ptr::{null_mut, slice_from_raw_parts};
use std::time::Duration;
use weft_kit::{Event, Link, Posted, Put, Result, SLOTS, Span, Target, copy_in_order, error};

const HEADER: usize = 16;
/// The slot of a frame that is a note.
const NOTE: usize = SLOTS;
/// Frames are read in chunks of this size, which holds any note.
const CHUNK: usize = 64 << 10;

pub struct Connection {
    socket: Socket,
    exposed: [(*mut u8, usize); SLOTS],
    /// What has yet to leave: a header with any note, and then a put's source.
    head: Vec<u8>,
    source: *const [u8],
    put: Option<u32>,
    /// The header of the frame that is arriving, and how many of its bytes are in place.
    frame: Option<([usize; 4], usize)>,
    chunk: Vec<u8>,
    filled: usize,
}

// SAFETY: the pointers are to memory that is lent to the link, whichever thread runs it.
unsafe impl Send for Connection {}

/// The bytes that a call moved. A socket that is full or empty moves none.
fn moved(outcome: io::Result<usize>) -> Result<usize> {
    match outcome {
        Ok(0) => Err(error!(Remote, "the peer closed the link")),
        Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(0),
        outcome => Ok(outcome?),
    }
}

impl Connection {
    pub fn new(socket: Socket) -> Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        // A link's whole part in failover is to fail when its path is silent.
        let second = Duration::from_secs(1);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(second).with_interval(second))?;
        socket.set_tcp_user_timeout(Some(3 * second))?;
        let (exposed, head, chunk) = ([(null_mut(), 0); SLOTS], Vec::new(), vec![0; CHUNK]);
        Ok(Self { socket, exposed, head, source: &[], put: None, frame: None, chunk, filled: 0 })
    }

    fn begin(&mut self, header: [usize; 4]) -> Result<Posted> {
        if self.put.is_some() || !self.push()? {
            return Ok(Posted::Busy);
        }
        self.head.extend(header.into_iter().flat_map(|word| (word as u32).to_be_bytes()));
        Ok(Posted::Yes)
    }

    /// Whether the next `len` bytes have all arrived in `chunk`.
    fn fill(&mut self, len: usize) -> Result<bool> {
        if self.filled < len {
            self.filled += moved(self.socket.read(&mut self.chunk[self.filled..len]))?;
        }
        let full = self.filled == len;
        self.filled = if full { 0 } else { self.filled };
        Ok(full)
    }

    /// Takes one header or one chunk, if it is there.
    fn receive(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<bool> {
        let wanted = self.frame.map_or(HEADER, |([_, len, ..], done)| CHUNK.min(len - done));
        if !self.fill(wanted)? {
            return Ok(false);
        }
        let bytes = &self.chunk[..wanted];
        let Some((header @ [slot, len, offset, stamp], done)) = self.frame.take() else {
            let word = |index: usize| u32::from_be_bytes(bytes.as_chunks().0[index]) as usize;
            self.frame = Some((std::array::from_fn(word), 0));
            return Ok(true);
        };
        match self.exposed.get(slot) {
            None if slot == NOTE && len == wanted => sink(Event::Note(bytes)),
            Some(&(buffer, room)) if len > 0 && offset + len <= room => {
                // SAFETY: the range lies within a host buffer that is still exposed.
                unsafe { copy_in_order(bytes, buffer.add(offset + done)) };
                if done + wanted < len {
                    self.frame = Some((header, done + wanted));
                } else {
                    sink(Event::Landed { stamp: stamp as u32, len });
                }
            }
            _ => return Err(error!(Remote, "the peer sent a frame that fits no buffer")),
        }
        Ok(true)
    }
}

// SAFETY: memory is touched only during calls, and is written through `copy_in_order`.
unsafe impl Link for Connection {
    type Key = ();

    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        let posted = self.begin([NOTE, note.len(), 0, 0])?;
        if posted == Posted::Yes {
            self.head.extend(note);
        }
        Ok(posted)
    }

    unsafe fn expose(&mut self, slot: u8, buffer: Span<'_, ()>) -> Result<Target> {
        self.exposed[usize::from(slot)] = (buffer.address, buffer.len);
        Ok(Target { address: 0, key: slot.into() })
    }

    fn withdraw(&mut self, slot: u8) {
        self.exposed[usize::from(slot)] = (null_mut(), 0);
    }

    unsafe fn put(&mut self, put: Put<'_, ()>) -> Result<Posted> {
        let Put { op, source, target, offset, stamp } = put;
        let posted = self.begin([target.key as usize, source.len, offset, stamp as usize])?;
        if posted == Posted::Yes {
            (self.source, self.put) = (slice_from_raw_parts(source.address, source.len), Some(op));
        }
        Ok(posted)
    }

    fn push(&mut self) -> Result<bool> {
        // SIGPIPE would end the job.
        let send = |bytes: &[u8]| moved(self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL));
        if !self.head.is_empty() {
            self.head.drain(..send(&self.head)?);
        }
        if self.head.is_empty() && !self.source.is_empty() {
            // SAFETY: a put's source is host memory that stays unchanged until `Event::Sent`.
            let source = unsafe { &*self.source };
            self.source = &source[send(source)?..];
        }
        Ok(self.head.is_empty())
    }

    fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        // The bound keeps a fast peer from holding the caller.
        for _ in 0..64 {
            if !self.receive(sink)? {
                break;
            }
        }
        self.push()?;
        if let Some(op) = self.put.take_if(|_| self.source.is_empty()) {
            sink(Event::Sent(op));
        }
        Ok(())
    }
}
