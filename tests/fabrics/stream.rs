//! One end of a stream of checked messages in registered memory.

use std::collections::VecDeque;
use weft_core::transport::{Buffer, Connection, Receiver, Region, Request, Sender, Transport};
use weft_core::{DeviceId, Memory, MemoryKind, Qos, Result};
use weft_testing::traffic::until;

const DEPTH: usize = 4;

pub enum End {
    Sender(Box<dyn Sender>),
    Receiver(Box<dyn Receiver>),
}

impl End {
    pub fn connection(&self) -> &dyn Connection {
        match self {
            Self::Sender(sender) => &**sender,
            Self::Receiver(receiver) => &**receiver,
        }
    }
}

/// Both ends of a new connection.
pub fn connect(from: &dyn Transport, to: &dyn Transport, device: DeviceId) -> [End; 2] {
    let (mut listener, mut handle) = to.listen(device).unwrap();
    let sender = until(|| from.connect(device, &mut handle, Qos::default())).unwrap();
    [End::Sender(sender), End::Receiver(until(|| listener.accept()).unwrap())]
}

pub struct Stream {
    pub end: End,
    /// A room for each message in flight. It is leaked, so that a late write harms only a test.
    memory: *mut u8,
    room: usize,
    pub region: Region,
    sizes: &'static [usize],
    pending: VecDeque<Request>,
    pub done: usize,
}

/// Depends on the position too, so that a piece at the wrong offset shows.
fn byte(message: usize, page: usize) -> u8 {
    ((message + page) % 251 + 1) as u8
}

impl Stream {
    /// Messages of each of `sizes` in turn.
    pub fn new(end: End, sizes: &'static [usize]) -> Self {
        Self::over(end, sizes, MemoryKind::Host)
    }

    /// Any `kind` but the host's is a pretence, for a stand-in library.
    pub fn over(end: End, sizes: &'static [usize], kind: MemoryKind) -> Self {
        let room = *sizes.iter().max().unwrap();
        let memory = vec![0; DEPTH * room].leak().as_mut_ptr();
        let whole = Memory { kind, ..Memory::host(memory, DEPTH * room) };
        // SAFETY: the memory is never freed.
        let region = unsafe { end.connection().register(whole) }.unwrap();
        Self { end, memory, room, region, sizes, pending: VecDeque::with_capacity(DEPTH), done: 0 }
    }

    pub fn memory(&mut self) -> &mut [u8] {
        // SAFETY: it is never freed, and tests look only when no transfer should be touching it.
        unsafe { std::slice::from_raw_parts_mut(self.memory, DEPTH * self.room) }
    }

    fn bytes(&mut self, message: usize) -> &mut [u8] {
        let (start, len) = (message % DEPTH * self.room, self.sizes[message % self.sizes.len()]);
        // SAFETY: it lies in the memory, and no request is pending on it.
        unsafe { std::slice::from_raw_parts_mut(self.memory.add(start), len) }
    }

    /// Offers the messages before `limit`, and finishes those that are done.
    pub fn step(&mut self, limit: usize) -> Result<()> {
        let sends = matches!(self.end, End::Sender(_));
        while self.pending.len() < DEPTH && self.done + self.pending.len() < limit {
            let (message, region, room) =
                (self.done + self.pending.len(), Some(self.region), self.room);
            let bytes = self.bytes(message);
            for (page, bytes) in bytes.chunks_mut(4096).enumerate().filter(|_| sends) {
                bytes.fill(byte(message, page));
            }
            let buffer = Buffer { address: bytes.as_mut_ptr(), len: bytes.len(), tag: 0, region };
            // SAFETY: a room serves one request at a time.
            let request = unsafe {
                match &self.end {
                    End::Sender(sender) => sender.send(&buffer)?,
                    End::Receiver(receiver) => {
                        receiver.receive(&[Buffer { len: room, ..buffer }])?
                    }
                }
            };
            let Some(request) = request else { break };
            self.pending.push_back(request);
        }
        let (mut sizes, message) = ([0; _], self.done);
        if let Some(&oldest) = self.pending.front()
            && self.end.connection().test(oldest, &mut sizes)?.is_some()
        {
            assert_eq!(sizes[0], self.bytes(message).len());
            for (page, bytes) in self.bytes(message).chunks(4096).enumerate() {
                assert!(*bytes == [byte(message, page); 4096][..bytes.len()], "message {message}");
            }
            self.pending.pop_front();
            self.done += 1;
        }
        Ok(())
    }
}

/// Steps `streams` until each has finished `more` messages than the furthest had been offered.
pub fn deliver(streams: &mut [Stream], more: usize) -> Result<()> {
    let limit = streams.iter().map(|it| it.done + it.pending.len()).max().unwrap() + more;
    until(|| {
        streams.iter_mut().try_for_each(|stream| stream.step(limit))?;
        Ok(streams.iter().all(|stream| stream.done == limit).then_some(()))
    })
}
