//! Reads frames from a socket, and lands their puts in the caller's memory.

use crate::frames::{
    END_OF_STREAM, HEADER, NOTE, PING, PUT, PutHeader, QUANTUM, iovec, message, moved,
};
use socket2::Socket;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use weft_core::wire::Reader;
use weft_core::{ByteQueue, Result, copy_in_order, error};

/// What is read of a frame that may be a put. A short note fits whole.
const PEEK_BYTES: usize = 512;
/// What is read at once of a put that the kernel may not place.
const STAGED_BYTES: usize = 64 << 10;

/// Where a put lands.
#[derive(Clone, Copy)]
pub struct Destination {
    pub address: usize,
    /// The GPU may read it while it fills. No CPU promises the order of the kernel's copy, so
    /// such a put is read aside and placed by `copy_in_order`.
    pub is_polled: bool,
}

/// Takes the frames that an [`Inbox`] reads.
///
/// # Safety
/// `claim` must return memory that is writable for the put's length until `landed`, or until the
/// inbox is dropped.
pub unsafe trait Recipient {
    fn note(&mut self, note: &[u8]) -> Result<()>;
    fn claim(&mut self, put: PutHeader) -> Result<Destination>;
    fn landed(&mut self, put: PutHeader) -> Result<()>;

    /// Only a data stream may end.
    fn end_of_stream(&mut self) -> Result<()> {
        Err(error!(Remote, "the peer sent a data stream's end frame on the control socket"))
    }

    /// Whether the next frame is likelier to be a put than a long note.
    fn expects_put(&self) -> bool {
        false
    }

    /// Fails once the sender has taken back the pages that the socket refers to.
    fn check_source(&self) -> Result<()> {
        Ok(())
    }
}

/// A put whose payload is being read.
struct Landing {
    put: PutHeader,
    next: Destination,
    left: usize,
}

impl Landing {
    /// How much of it one call may read.
    #[inline]
    fn next_read(&self) -> usize {
        if self.next.is_polled { self.left.min(STAGED_BYTES) } else { self.left }
    }
}

/// # Safety
/// `first` must be writable.
unsafe fn read_both(socket: RawFd, first: libc::iovec, spare: &mut [u8]) -> isize {
    let mut vectors = [first, iovec(spare.as_mut_ptr().expose_provenance(), spare.len())];
    // SAFETY: both ranges are writable.
    unsafe { libc::recvmsg(socket, &mut message(&mut vectors), 0) }
}

/// Reads the rest of `landing` into its memory, and what follows into `spare`.
///
/// # Safety
/// That memory must be writable.
unsafe fn read_in_place(
    socket: RawFd,
    landing: &Landing,
    spare: &mut [u8],
    recipient: &impl Recipient,
) -> Result<Option<usize>> {
    recipient.check_source()?;
    // SAFETY: the vector is the landing's memory.
    let read =
        moved(unsafe { read_both(socket, iovec(landing.next.address, landing.left), spare) })?;
    recipient.check_source().map(|()| read).inspect_err(|_| {
        // The pages were taken back during the read, so it may have seen what they hold now.
        let start = ptr::with_exposed_provenance_mut::<u8>(landing.next.address);
        // SAFETY: the kernel has just written this much of the landing's memory.
        unsafe { start.write_bytes(0, read.unwrap_or(0).min(landing.left)) };
    })
}

/// As [`read_in_place`], for a buffer that the GPU polls.
///
/// # Safety
/// The landing's memory must be writable.
#[inline(never)]
unsafe fn read_in_order(
    socket: RawFd,
    landing: &Landing,
    spare: &mut [u8],
    recipient: &impl Recipient,
) -> Result<Option<usize>> {
    let mut staged = [MaybeUninit::<u8>::uninit(); STAGED_BYTES];
    let staged = &mut staged[..landing.next_read()];
    recipient.check_source()?;
    let room = iovec(staged.as_mut_ptr().expose_provenance(), staged.len());
    // SAFETY: the vector is `staged`.
    let read = moved(unsafe { read_both(socket, room, spare) })?;
    recipient.check_source()?;
    let len = read.unwrap_or(0).min(staged.len());
    let destination = ptr::with_exposed_provenance_mut(landing.next.address);
    // SAFETY: the kernel has filled this much of `staged`, which is no more than the landing lacks.
    unsafe { copy_in_order(staged[..len].assume_init_ref(), destination) };
    Ok(read)
}

/// The frames that have partly arrived.
pub struct Inbox {
    bytes: ByteQueue,
    landing: Option<Landing>,
}

impl Inbox {
    /// No frame but a put may be longer than `capacity`.
    pub fn new(capacity: usize) -> Self {
        Self { bytes: ByteQueue::new(capacity), landing: None }
    }

    /// Reads until the socket is empty or a quantum is used up. Returns whether it is still open.
    #[inline]
    pub fn read(&mut self, socket: &Socket, recipient: &mut impl Recipient) -> Result<bool> {
        let (fd, mut total) = (socket.as_raw_fd(), 0);
        while total < QUANTUM {
            let direct = self.landing.as_ref().map_or(0, Landing::next_read);
            // A put's payload should not be copied twice, and what follows one is usually another.
            let ahead = match direct {
                0 if recipient.expects_put() && self.bytes.is_empty() => {
                    PEEK_BYTES.min(self.bytes.room())
                }
                0 => self.bytes.room(),
                _ if self.landing.as_ref().is_some_and(|landing| landing.left > direct) => 0,
                _ => HEADER,
            };
            let spare = self.bytes.spare(ahead);
            // SAFETY: `claim` has promised the landing's memory.
            let read = unsafe {
                match &self.landing {
                    None => moved(libc::recv(fd, spare.as_mut_ptr().cast(), ahead, 0)),
                    Some(landing) if landing.next.is_polled => {
                        read_in_order(fd, landing, spare, recipient)
                    }
                    Some(landing) => read_in_place(fd, landing, spare, recipient),
                }
            };
            let len = match read? {
                None => break,
                Some(0) => return Ok(false),
                Some(len) => len,
            };
            self.advance(len.min(direct), recipient)?;
            self.bytes.commit(len.saturating_sub(direct));
            self.parse(recipient)?;
            if len < direct + ahead {
                break;
            }
            total += len;
        }
        Ok(true)
    }

    #[inline]
    fn advance(&mut self, len: usize, recipient: &mut impl Recipient) -> Result<()> {
        let Some(landing) = &mut self.landing else { return Ok(()) };
        landing.next.address += len;
        landing.left -= len;
        self.landing
            .take_if(|landing| landing.left == 0)
            .map_or(Ok(()), |done| recipient.landed(done.put))
    }

    #[inline]
    fn parse(&mut self, recipient: &mut impl Recipient) -> Result<()> {
        while let Some((header, body)) = self.bytes.bytes().split_first_chunk::<HEADER>() {
            let (kind, mut fields) = (header[0], Reader::new(&header[4..]));
            let put = PutHeader {
                slot: header[1],
                len: fields.get()?,
                offset: fields.get()?,
                stamp: fields.get()?,
            };
            let len = put.len as usize;
            let here = &body[..len.min(body.len())];
            let consumed = HEADER + here.len();
            match kind {
                NOTE if here.len() == len => recipient.note(here)?,
                NOTE if len - here.len() <= self.bytes.room() => break,
                PING if len == 0 => {}
                END_OF_STREAM if len == 0 => recipient.end_of_stream()?,
                PUT if len > 0 => {
                    let next = recipient.claim(put)?;
                    // SAFETY: `claim` promises `len` bytes, and `here` has no more.
                    unsafe { copy_in_order(here, ptr::with_exposed_provenance_mut(next.address)) };
                    self.landing = Some(Landing { put, next, left: len });
                    self.advance(consumed - HEADER, recipient)?;
                }
                _ => {
                    return Err(error!(
                        Remote,
                        "the peer sent a frame of kind {kind} and {len} bytes"
                    ));
                }
            }
            self.bytes.consume(consumed);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frames::{Outbox, Outgoing};
    use socket2::{Domain, Type};

    #[derive(Default)]
    struct Recorder {
        notes: Vec<Vec<u8>>,
        memory: Vec<u8>,
        landed: Vec<u32>,
    }

    // SAFETY: the tests size `memory` for every put, and never resize it.
    unsafe impl Recipient for Recorder {
        fn note(&mut self, note: &[u8]) -> Result<()> {
            self.notes.push(note.to_vec());
            Ok(())
        }

        fn claim(&mut self, put: PutHeader) -> Result<Destination> {
            let address = self.memory.as_mut_ptr().expose_provenance() + put.offset as usize;
            Ok(Destination { address, is_polled: put.stamp.is_multiple_of(2) })
        }

        fn landed(&mut self, put: PutHeader) -> Result<()> {
            self.landed.push(put.stamp);
            Ok(())
        }
    }

    fn pair() -> (Socket, Socket) {
        let (left, right) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
        left.set_send_buffer_size(4096).unwrap();
        (left, right)
    }

    #[test]
    fn notes_and_puts_survive_any_cutting_by_the_socket() {
        let lens = [1, 15, 16, 17, 70_000, 3, 4000, 129, 9000, 2, 2, 2];
        let source: Vec<u8> = (0..lens.iter().sum::<u32>()).map(|at| (at % 251) as u8).collect();
        let notes: Vec<Vec<u8>> =
            (0..lens.len()).map(|index| vec![index as u8; index * 5]).collect();
        let (mut outbox, mut offset) = (Outbox::new(4096, 16), 0);
        for ((op, len), note) in (0..).zip(lens).zip(&notes) {
            let (header, at) = (PutHeader { slot: 0, len, offset, stamp: op }, offset as usize);
            // SAFETY: `source` outlives the outbox's use.
            assert!(unsafe {
                outbox.add_put(Outgoing {
                    header,
                    source: source[at..].as_ptr().expose_provenance(),
                    op,
                    may_lend: true,
                })
            });
            assert!(outbox.add_note(note));
            offset += len;
        }
        let ((left, right), mut inbox, mut sent) = (pair(), Inbox::new(HEADER + 55), Vec::new());
        let mut recorder = Recorder { memory: vec![0; source.len()], ..Recorder::default() };
        for _ in 0..1000 {
            outbox.write(&left, |op| sent.push(op)).unwrap();
            inbox.read(&right, &mut recorder).unwrap();
        }
        let all: Vec<u32> = (0..lens.len() as u32).collect();
        assert_eq!((&sent, &recorder.landed, &recorder.notes), (&all, &all, &notes));
        assert!(recorder.memory == source && outbox.is_empty());
    }

    #[test]
    fn a_note_that_can_never_fit_is_an_error() {
        let ((left, right), mut outbox) = (pair(), Outbox::new(200, 0));
        assert!(outbox.add_note(&[0; 100]));
        outbox.write(&left, |_| {}).unwrap();
        assert!(Inbox::new(HEADER + 99).read(&right, &mut Recorder::default()).is_err());
    }
}
