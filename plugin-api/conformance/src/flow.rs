//! A planned series of messages on one connection, posted and polled as NCCL's proxy does it, with
//! every byte checked.

use crate::rig::{Checked, Pair, Rig, Stop, ensure};
use crate::{Pages, Pattern};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering};
use weft_core::transport::{Buffer, Connection, MAX_GROUP, Receiver, Region, Request, Sender};

/// The requests that NCCL keeps in flight on one stream.
pub const DEPTH: usize = 8;
/// The blank bytes after each buffer.
const GAP: usize = 128;
/// What a size holds until the subject reports it.
const UNREPORTED: usize = usize::MAX;

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub len: usize,
    /// The size of its receive buffer.
    pub room: usize,
    pub tag: i32,
    /// How far its buffers lie from a multiple of 128.
    pub skew: usize,
}

impl Message {
    pub fn of(len: usize) -> Self {
        Self { len, room: len, tag: 3, skew: 0 }
    }
}

/// A message with its place in both arenas, and the sizes that `test` gave for it.
pub struct Placed {
    pub message: Message,
    pub offset: usize,
    pub pattern: Pattern,
    pub sent: Option<usize>,
    pub received: Option<usize>,
}

/// Registered memory. It is leaked unless the flow is released.
pub struct Arena {
    pub pages: ManuallyDrop<Pages>,
    pub region: Region,
}

impl Arena {
    pub fn new(connection: &dyn Connection, len: usize) -> Checked<Self> {
        let pages = ManuallyDrop::new(Pages::new(len)?);
        // SAFETY: the pages are unmapped only by `free`.
        let region = unsafe { connection.register(pages.memory()) }?;
        Ok(Self { pages, region })
    }

    /// The arena is not posted again.
    pub fn deregister(&self, connection: &dyn Connection) -> Checked {
        // SAFETY: each case deregisters an arena once, on the connection that registered it.
        Ok(unsafe { connection.deregister(self.region) }?)
    }

    pub fn free(self, connection: &dyn Connection) -> Checked {
        self.deregister(connection)?;
        drop(ManuallyDrop::into_inner(self.pages));
        Ok(())
    }

    fn buffer(&self, offset: usize, len: usize, tag: i32) -> Buffer {
        Buffer { address: self.pages.at(offset, len), len, tag, region: Some(self.region) }
    }
}

/// The sends of one tag.
struct Stream {
    tag: i32,
    waiting: VecDeque<usize>,
    posted: VecDeque<(usize, Request)>,
}

pub struct Flow {
    pub messages: Vec<Placed>,
    pub source: Arena,
    pub destination: Arena,
    /// The most requests in flight for each tag, and at the receiver.
    pub depth: usize,
    /// Overwrites each send buffer as soon as its send is done.
    pub reuses_sources: bool,
    /// Checks each message at the moment that its receive is reported done.
    pub checks_at_completion: bool,
    pub sends_done: usize,
    pub receives_done: usize,
    streams: Vec<Stream>,
    waiting: VecDeque<std::ops::Range<usize>>,
    posted: VecDeque<(std::ops::Range<usize>, Request)>,
}

impl Flow {
    /// One receive for each message.
    pub fn new(rig: &Rig<'_>, pair: &Pair, messages: &[Message]) -> Checked<Self> {
        let groups: Vec<_> = messages.iter().map(|&message| vec![message]).collect();
        Self::grouped(rig, pair, &groups)
    }

    /// One receive for each group. The tags that come last are sent first.
    pub fn grouped(rig: &Rig<'_>, pair: &Pair, groups: &[Vec<Message>]) -> Checked<Self> {
        // No two flows share contents, so a message on the wrong connection shows.
        static NEXT_SEED: AtomicUsize = AtomicUsize::new(0);
        let (mut messages, mut streams) = (Vec::new(), Vec::<Stream>::new());
        let (mut waiting, mut end) = (VecDeque::new(), GAP);
        for group in groups {
            waiting.push_back(messages.len()..messages.len() + group.len());
            for &message in group {
                let Message { len, room, tag, skew } = message;
                let stream = streams.iter().position(|stream| stream.tag == tag);
                if stream.is_none() {
                    streams.insert(0, Stream { tag, waiting: [].into(), posted: [].into() });
                }
                streams[stream.unwrap_or(0)].waiting.push_back(messages.len());
                let pattern = Pattern(NEXT_SEED.fetch_add(1, Ordering::Relaxed));
                let offset = end + skew;
                messages.push(Placed { message, offset, pattern, sent: None, received: None });
                end = (offset + len.max(room) + GAP).next_multiple_of(GAP);
            }
        }
        rig.step("calling regMr");
        let source = Arena::new(&**pair.sender, end)?;
        let destination = Arena::new(&**pair.receiver, end)?;
        for Placed { message, offset, pattern, .. } in &messages {
            // SAFETY: nothing is posted yet.
            pattern.write(unsafe { source.pages.bytes(*offset, message.len) });
        }
        let flow = Self {
            messages,
            source,
            destination,
            depth: DEPTH,
            reuses_sources: false,
            checks_at_completion: true,
            sends_done: 0,
            receives_done: 0,
            streams,
            waiting,
            posted: VecDeque::new(),
        };
        flow.blank();
        Ok(flow)
    }

    /// Offers sends until the sender declines, and polls the oldest of each tag.
    pub fn advance_sender(&mut self, sender: &dyn Sender) -> Checked<usize> {
        for stream in &mut self.streams {
            while let Some(&index) = stream.waiting.front()
                && stream.posted.len() < self.depth
            {
                let Placed { message, offset, .. } = self.messages[index];
                // SAFETY: the range is this message's alone, and outlives its registration.
                let posted =
                    unsafe { sender.send(&self.source.buffer(offset, message.len, stream.tag)) };
                let Some(request) = posted? else { break };
                stream.waiting.pop_front();
                stream.posted.push_back((index, request));
            }
            let mut sizes = [UNREPORTED; MAX_GROUP];
            if let Some(&(index, request)) = stream.posted.front()
                && sender.test(request, &mut sizes)?.is_some()
            {
                stream.posted.pop_front();
                self.sends_done += 1;
                let placed = &mut self.messages[index];
                placed.sent = Some(sizes[0]).filter(|&size| size != UNREPORTED);
                if self.reuses_sources {
                    // SAFETY: the send is done.
                    let source =
                        unsafe { self.source.pages.bytes(placed.offset, placed.message.len) };
                    source.fill(Pattern::REUSED);
                }
            }
        }
        Ok(self.sends_done)
    }

    /// Offers receives until the receiver declines, and polls the oldest.
    pub fn advance_receiver(&mut self, receiver: &dyn Receiver) -> Checked<usize> {
        while let Some(group) = self.waiting.front().cloned()
            && self.posted.len() < self.depth
        {
            let buffer = |placed: &Placed| {
                self.destination.buffer(placed.offset, placed.message.room, placed.message.tag)
            };
            let buffers: Vec<_> = self.messages[group.clone()].iter().map(buffer).collect();
            // SAFETY: the ranges are these messages' alone, and outlive their registration.
            let Some(request) = unsafe { receiver.receive(&buffers) }? else { break };
            self.waiting.pop_front();
            self.posted.push_back((group, request));
        }
        let mut sizes = [UNREPORTED; MAX_GROUP];
        if let Some((group, request)) = self.posted.front().cloned()
            && receiver.test(request, &mut sizes)?.is_some()
        {
            self.posted.pop_front();
            for (index, size) in group.zip(sizes) {
                self.messages[index].received = Some(size).filter(|&size| size != UNREPORTED);
                self.receives_done += 1;
                if self.checks_at_completion {
                    self.verify(index)?;
                }
            }
        }
        Ok(self.receives_done)
    }

    /// Advances both ends, and returns the number of sends and receives that are done.
    pub fn advance(&mut self, pair: &Pair) -> Checked<usize> {
        Ok(self.advance_receiver(&**pair.receiver)? + self.advance_sender(&**pair.sender)?)
    }

    /// Advances both ends until all is done.
    pub fn run(&mut self, rig: &Rig<'_>, pair: &Pair, step: impl Into<String>) -> Checked {
        rig.step(step);
        rig.until(2 * self.messages.len(), || self.advance(pair))
    }

    pub fn release(self, rig: &Rig<'_>, pair: &Pair) -> Checked {
        rig.step("calling deregMr");
        self.source.free(&**pair.sender)?;
        self.destination.free(&**pair.receiver)
    }

    /// Blanks every receive buffer. None may be in flight.
    pub fn blank(&self) {
        let pages = &self.destination.pages;
        // SAFETY: the receives are all unposted, done or abandoned.
        unsafe { pages.bytes(0, pages.memory().len) }.fill(Pattern::BLANK);
    }

    /// The first offset in `range` of the receiving arena that is not blank.
    pub fn first_written(&self, range: std::ops::Range<usize>) -> Option<usize> {
        const BLANKS: [u8; 4096] = [Pattern::BLANK; _];
        // SAFETY: the cases ask only about bytes that the subject has no right to write.
        let bytes = unsafe { self.destination.pages.bytes(range.start, range.len()) };
        let run = bytes.chunks(BLANKS.len()).position(|run| *run != BLANKS[..run.len()])?;
        (run * BLANKS.len()..bytes.len()).find(|&at| bytes[at] != Pattern::BLANK)
    }

    /// Fails if anything was written since [`blank`](Self::blank).
    pub fn ensure_blank(&self, when: &str) -> Checked {
        let written = self.first_written(0..self.destination.pages.memory().len);
        ensure!(written.is_none(), "a receive buffer was written {when}");
        Ok(())
    }

    pub fn verify(&self, index: usize) -> Checked {
        let Placed { message: Message { len, room, tag, .. }, offset, pattern, .. } =
            self.messages[index];
        let this = || format!("message {index} ({len} bytes, tag {tag})");
        // SAFETY: its receive is done.
        let bytes = unsafe { self.destination.pages.bytes(offset, len) };
        if let Some(at) = pattern.first_difference(bytes) {
            let head = &bytes[..len.min(16)];
            let holds = |other: &Placed| len >= 4 && other.pattern.first_difference(head).is_none();
            let fault = match (self.messages.iter().position(holds), bytes[at]) {
                (Some(other), _) if self.messages[other].message.tag != tag => {
                    format!(
                        "its buffer holds the message for tag {}",
                        self.messages[other].message.tag
                    )
                }
                (Some(other), _) if other != index => {
                    format!("out of order: its buffer holds message {other}")
                }
                (_, Pattern::BLANK) => {
                    format!("byte {at} had not arrived when the receive was done")
                }
                (_, Pattern::REUSED) => format!("byte {at} was read after its send was done"),
                (_, found) => format!(
                    "wrong bytes: {found:#04x} at offset {at}, not {:#04x}",
                    pattern.byte(at)
                ),
            };
            return Err(Stop::Fault(format!("{}: {fault}", this())));
        }
        if let Some(at) = self.first_written(offset + len..offset + room.max(len) + GAP) {
            let place = if len + at < room { "message, inside its buffer" } else { "buffer" };
            return Err(Stop::Fault(format!("{}: a write past the end of the {place}", this())));
        }
        let before = self.first_written(offset - GAP..offset);
        ensure!(before.is_none(), "{}: a write before the start of the buffer", this());
        Ok(())
    }
}

/// Moves `messages`, with their own registrations.
pub fn transfer(rig: &Rig<'_>, pair: &Pair, messages: &[Message]) -> Checked {
    let mut flow = Flow::new(rig, pair, messages)?;
    let step = match messages {
        [Message { len, room, .. }] => format!("sending {len} bytes into a buffer of {room}"),
        _ => format!("sending {} messages", messages.len()),
    };
    flow.run(rig, pair, step)?;
    flow.release(rig, pair)
}

/// Moves one small and one large message, to show that a connection works.
pub fn exercise(rig: &Rig<'_>, pair: &Pair) -> Checked {
    transfer(rig, pair, &[64, 256 << 10].map(|len| Message::of(rig.size(len))))
}
