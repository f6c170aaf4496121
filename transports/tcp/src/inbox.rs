//! Reads frames from a socket, checks them, and lands their puts in the caller's memory.
//!
//! Nobody can have used the bytes of a frame that fails its check. A note is passed on only after
//! it. A polled buffer is written only after it. Any other buffer is read only once its puts have
//! been reported, which that one never is. So the link fails, and the engine sends the rest again.

use crate::checksum::RunningSum;
use crate::frames::{HEADER, Header, Kind, MAX_ASIDE, QUANTUM};
use crate::put::{Destination, PutHeader};
use crate::streaming_copy;
use crate::wire::{Received, Wire, iovec, iovec_into};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::{ptr, slice};
use weft_core::{ByteQueue, Error, Result, copy_in_order, error};

/// What is read of a frame that may be a put. A short note fits whole.
const PEEK_BYTES: usize = 512;
/// What a worker reads at once through its own cache, and the shortest body for which it does.
const CACHED_BYTES: usize = 128 << 10;

/// A read ends with a note of this length. The next message is better left in the socket until its
/// buffer is posted: the engine would copy it once more, and the GPU would wait for this one.
const LAST_NOTE_BYTES: usize = 8 << 10;

/// Takes the frames that an [`Inbox`] reads.
///
/// # Safety
/// `claim` must return memory that is writable for the put's length until `landed`, or until the
/// inbox is dropped. Unless it is polled, nothing else may touch it meanwhile.
pub unsafe trait Recipient {
    fn note(&mut self, note: &[u8]) -> Result<()>;
    fn claim(&mut self, put: PutHeader) -> Result<Destination>;
    fn landed(&mut self, put: PutHeader) -> Result<()>;

    /// Only a data stream may end.
    fn end_of_stream(&mut self) -> Result<()> {
        Err(error!(Remote, "the peer sent a data stream's end frame on the control socket"))
    }

    /// Whether a listener's refusal can come now.
    fn may_be_refused(&self) -> bool {
        false
    }

    /// Whether the next frame is likelier to be a put than a long note.
    fn expects_put(&self) -> bool {
        false
    }

    /// Whether this thread only moves the bytes, so that they are of no use in its caches.
    fn is_worker(&self) -> bool {
        false
    }

    /// Fails once the sender has taken back the pages that the socket refers to.
    fn check_source(&self) -> Result<()> {
        Ok(())
    }
}

/// A put that has been claimed, and how much of it is in place.
#[derive(Clone, Copy)]
struct Landing {
    put: PutHeader,
    destination: Destination,
    done: usize,
}

/// The frame of a put whose body is being read.
#[derive(Clone, Copy)]
struct Body {
    header: Header,
    landing: Landing,
    /// Where it is read to: its place in the destination, or the inbox's own buffer.
    address: usize,
    filled: usize,
    /// Of what is filled, if the header has a checksum.
    sum: RunningSum,
}

impl Body {
    /// Counts `bytes` as its next.
    #[inline]
    fn add(&mut self, bytes: &[u8]) {
        self.filled += bytes.len();
        if self.header.checksum.is_some() {
            self.sum.add(bytes);
        }
    }

    /// The kernel's copy leaves nothing in the core's cache if the buffer was not there. So summing
    /// a long body in place fetches it from memory, which costs more than reading it through the cache.
    fn suits_the_cache(&self) -> bool {
        let is_in_place = self.header.kind == Kind::Put && !self.landing.destination.is_polled;
        let is_long = self.header.body_len as usize >= CACHED_BYTES;
        streaming_copy::IS_FASTER && is_in_place && is_long && self.header.checksum.is_some()
    }

    #[inline]
    fn missing(&self) -> usize {
        self.header.body_len as usize - self.filled
    }
}

/// The frames that have partly arrived.
pub struct Inbox {
    /// Headers and notes. It is empty while a body is being read.
    bytes: ByteQueue,
    /// A put that is between two of its frames.
    landing: Option<Landing>,
    body: Option<Body>,
    /// Holds a body that cannot go straight to its place, and after it what that decompresses to.
    aside: Vec<u8>,
    bytes_read: u64,
    is_corrupt: bool,
}

impl Inbox {
    /// No frame but a put's may be longer than `capacity`.
    pub fn new(capacity: usize) -> Self {
        let bytes = ByteQueue::new(capacity);
        Self {
            bytes,
            landing: None,
            body: None,
            aside: Vec::new(),
            bytes_read: 0,
            is_corrupt: false,
        }
    }

    #[inline]
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    /// Whether a read has failed because bytes changed on the way.
    pub fn is_corrupt(&self) -> bool {
        self.is_corrupt
    }

    /// Reads until the socket is empty, a quantum is used up or a long note has come. Returns
    /// whether it is still open.
    #[inline]
    pub fn read(
        &mut self,
        socket: RawFd,
        wire: &mut Wire,
        recipient: &mut impl Recipient,
    ) -> Result<bool> {
        self.read_frames(socket, wire, recipient).map_err(|error| {
            if wire.is_corrupt() {
                self.corruption("a record failed authentication")
            } else {
                error
            }
        })
    }

    #[inline]
    fn read_frames(
        &mut self,
        socket: RawFd,
        wire: &mut Wire,
        recipient: &mut impl Recipient,
    ) -> Result<bool> {
        let mut total = 0;
        while total < QUANTUM || wire.has_unread()? {
            let received = match self.body {
                Some(body) if recipient.is_worker() && body.suits_the_cache() => {
                    self.read_body_through_cache(body, socket, wire, recipient)?
                }
                Some(body) => self.read_body(body, socket, wire, recipient)?,
                None => {
                    // A put's payload should not be copied twice.
                    let is_wary = recipient.expects_put() && self.bytes.is_empty();
                    let ahead =
                        self.bytes.room().min(if is_wary { PEEK_BYTES } else { usize::MAX });
                    // SAFETY: the vector is the queue's own room, of which `parse` leaves some.
                    let received =
                        unsafe { wire.receive(socket, &[iovec_into(self.bytes.spare(ahead))]) }?;
                    self.bytes.commit(received.len);
                    received
                }
            };
            if received.len > 0 {
                self.bytes_read += received.len as u64;
                if self.parse(recipient)? >= LAST_NOTE_BYTES {
                    total = QUANTUM;
                }
            }
            if !received.has_more {
                return Ok(!received.is_closed);
            }
            total += received.len;
        }
        Ok(true)
    }

    /// Reads the rest of `body`, and the next header, which is usually that of another put.
    fn read_body(
        &mut self,
        mut body: Body,
        socket: RawFd,
        wire: &mut Wire,
        recipient: &mut impl Recipient,
    ) -> Result<Received> {
        let (start, missing) = (body.address + body.filled, body.missing());
        let vectors = [iovec(start, missing), iovec_into(self.bytes.spare(HEADER))];
        recipient.check_source()?;
        // SAFETY: `begin_body` has found room for the whole body, and the other vector is the queue's.
        let received = unsafe { wire.receive(socket, &vectors) }?;
        let len = received.len.min(missing);
        recipient.check_source().inspect_err(|_| {
            // The pages were taken back during the read, so it may have seen what they hold now.
            // SAFETY: the read has just written this much there.
            unsafe { ptr::with_exposed_provenance_mut::<u8>(start).write_bytes(0, len) };
        })?;
        self.bytes.commit(received.len - len);
        // SAFETY: the read has written this much, and nothing else touches the room of a body.
        body.add(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(start), len) });
        self.advance(body, recipient).map(|()| received)
    }

    /// The same, for part of a body that [suits the cache](Body::suits_the_cache).
    #[inline(never)]
    fn read_body_through_cache(
        &mut self,
        mut body: Body,
        socket: RawFd,
        wire: &mut Wire,
        recipient: &mut impl Recipient,
    ) -> Result<Received> {
        #[repr(align(64))]
        struct Lines([MaybeUninit<u8>; CACHED_BYTES]);
        let mut lines = Lines([MaybeUninit::uninit(); _]);
        let (start, room) =
            (body.address + body.filled, &mut lines.0[..body.missing().min(CACHED_BYTES)]);
        let ahead = if room.len() == body.missing() { HEADER } else { 0 };
        let cached = iovec(room.as_mut_ptr().expose_provenance(), room.len());
        // SAFETY: the vectors are `room`, which is not empty, and the queue's own.
        let received =
            unsafe { wire.receive(socket, &[cached, iovec_into(self.bytes.spare(ahead))]) }?;
        recipient.check_source()?;
        // SAFETY: the read has filled this much of `room`.
        let bytes = unsafe { room[..received.len.min(room.len())].assume_init_ref() };
        body.add(bytes);
        // SAFETY: `begin_body` has found room for the whole body, which lacked at least this much.
        unsafe { streaming_copy::copy(bytes, ptr::with_exposed_provenance_mut(start)) };
        self.bytes.commit(received.len - bytes.len());
        self.advance(body, recipient).map(|()| received)
    }

    /// Returns the length of the longest note that it passed on.
    #[inline]
    fn parse(&mut self, recipient: &mut impl Recipient) -> Result<usize> {
        let mut longest_note = 0;
        while let Some((header, rest)) = self.bytes.bytes().split_first_chunk() {
            let Some(header) = Header::decode(header)? else {
                return Err(self.corruption("a frame's header failed its checksum"));
            };
            let len = header.body_len as usize;
            let here = len.min(rest.len());
            match header.kind {
                Kind::Note if here == len => {
                    if !header.matches(&rest[..len]) {
                        return Err(self.corruption("a note failed its checksum"));
                    }
                    recipient.note(&rest[..len])?;
                    longest_note = longest_note.max(len);
                }
                Kind::Note if len - here <= self.bytes.room() => break,
                Kind::Ping if len == 0 => {}
                Kind::EndOfStream if len == 0 && self.landing.is_none() => {
                    recipient.end_of_stream()?;
                }
                Kind::Put | Kind::CompressedPut if len > 0 => {
                    let mut body = self.begin_body(header, recipient)?;
                    let start = ptr::with_exposed_provenance_mut::<u8>(body.address);
                    let first = &self.bytes.bytes()[HEADER..][..here];
                    // SAFETY: `begin_body` has found room for `len` bytes, and `here` is no more.
                    unsafe { start.copy_from(first.as_ptr(), here) };
                    body.add(first);
                    self.advance(body, recipient)?;
                }
                Kind::Refusal if recipient.may_be_refused() => {
                    return Err(crate::wire::refused(header.put.slot));
                }
                kind => {
                    return Err(error!(Remote, "the peer sent a {kind:?} frame of {len} bytes"));
                }
            }
            self.bytes.consume(HEADER + here);
        }
        Ok(longest_note)
    }

    /// Finds room for the body that `header` announces, and checks that it fits its put.
    fn begin_body(&mut self, header: Header, recipient: &mut impl Recipient) -> Result<Body> {
        let (put, body_len, part_len) =
            (header.put, header.body_len as usize, header.part_len as usize);
        let landing = match self.landing.take() {
            Some(landing) => landing,
            None => Landing { put, destination: recipient.claim(put)?, done: 0 },
        };
        let is_compressed = header.kind == Kind::CompressedPut;
        let is_aside = is_compressed || landing.destination.is_polled;
        let fits = landing.put == put
            && part_len <= put.len as usize - landing.done
            && (body_len == part_len || (is_compressed && body_len < part_len))
            && (part_len <= MAX_ASIDE || !is_aside);
        if !fits {
            return Err(error!(Remote, "the peer sent a frame that does not fit its put"));
        }
        self.reserve();
        let mut address = landing.destination.address + landing.done;
        if is_aside {
            let expanded =
                if is_compressed && landing.destination.is_polled { part_len } else { 0 };
            if self.aside.len() < body_len + expanded {
                self.aside.resize(body_len + expanded, 0);
            }
            address = self.aside.as_mut_ptr().expose_provenance();
        }
        Ok(Body { header, landing, address, filled: 0, sum: RunningSum::EMPTY })
    }

    /// Keeps `body` until it is whole. Then checks it, places it, and reports a put that it ends.
    fn advance(&mut self, body: Body, recipient: &mut impl Recipient) -> Result<()> {
        self.body = Some(body).filter(|body| body.missing() > 0);
        if self.body.is_some() {
            return Ok(());
        }
        let Body { header, mut landing, sum, .. } = body;
        if header.checksum.is_some_and(|checksum| checksum != sum.value()) {
            return Err(self.corruption("a payload failed its checksum"));
        }
        // SAFETY: `claim` has promised the put's memory, in which `begin_body` has found this part.
        unsafe { self.place(&header, &landing) }?;
        landing.done += header.part_len as usize;
        if landing.done == landing.put.len as usize {
            return recipient.landed(landing.put);
        }
        self.landing = Some(landing);
        Ok(())
    }

    /// Moves a body that was read aside to its place.
    ///
    /// # Safety
    /// The destination must be writable for the frame's part, after what is done.
    unsafe fn place(&mut self, header: &Header, landing: &Landing) -> Result<()> {
        let (body_len, part_len) = (header.body_len as usize, header.part_len as usize);
        let Destination { address, is_polled } = landing.destination;
        let place = ptr::with_exposed_provenance_mut(address + landing.done);
        let decompress = |block: &[u8], part: &mut [u8]| {
            weft_codec::decompress(block, part)
                .map_err(|_| error!(Remote, "the peer sent a block that does not decompress"))
        };
        let part = match (header.kind == Kind::CompressedPut, is_polled) {
            (false, false) => return Ok(()),
            (false, true) => &self.aside[..part_len],
            (true, false) => {
                // SAFETY: the part is writable, and nothing else touches a buffer that is not polled.
                let part = unsafe { slice::from_raw_parts_mut(place, part_len) };
                return decompress(&self.aside[..body_len], part);
            }
            (true, true) => {
                let (block, part) = self.aside[..body_len + part_len].split_at_mut(body_len);
                decompress(block, part)?;
                part
            }
        };
        // SAFETY: `part` is as long as the writable part of the destination.
        unsafe { copy_in_order(part, place) };
        Ok(())
    }

    #[cold]
    fn corruption(&mut self, what: &str) -> Error {
        self.is_corrupt = true;
        error!(
            Remote,
            "bytes changed on the way ({what}); check the NICs, cables and switches of this path"
        )
    }

    /// Makes room for any body, so that later frames allocate nothing. Its pages stay untouched
    /// until one needs them.
    pub fn reserve(&mut self) {
        self.aside.reserve_exact(2 * MAX_ASIDE - self.aside.len());
    }

    pub fn has_buffer(&self) -> bool {
        self.aside.capacity() > 0
    }

    /// Gives back the room for bodies, unless it is in use.
    pub fn shrink(&mut self) {
        if self.body.is_none() {
            self.aside = Vec::new();
        }
    }
}
