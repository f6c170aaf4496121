//! The honest user of the engine's end, who watches its memory.

use crate::stage::{EAGER_LIMIT, Stage};
use std::ops::Range;
use weft_core::transport::{Buffer, Connection, Receiver, Request, Sender};
use weft_core::{ErrorKind, Memory, MemoryKind, Result};

const SIZES: [usize; 6] = [0, 8, EAGER_LIMIT, EAGER_LIMIT + 1, 5000, 13_000];
const MARGIN: usize = 16;
/// Fills memory that the engine must not write.
const UNTOUCHED: u8 = 0;

pub enum End {
    Sender(Box<dyn Sender>),
    Receiver(Box<dyn Receiver>),
}

impl End {
    fn connection(&self) -> &dyn Connection {
        match self {
            Self::Sender(sender) => &**sender,
            Self::Receiver(receiver) => &**receiver,
        }
    }
}

/// A buffer between two margins. Its region is `None` once it is deregistered.
struct Block {
    memory: Vec<u8>,
    buffer: Buffer,
    kind: MemoryKind,
}

impl Block {
    fn range(&self) -> Range<usize> {
        self.buffer.address.addr()..self.buffer.address.addr() + self.buffer.len
    }
}

/// Whatever a peer does, it is no bug of ours and no bad argument.
pub fn tolerate<T>(outcome: Result<T>) -> Option<T> {
    let ours = [ErrorKind::Internal, ErrorKind::Argument];
    outcome.inspect_err(|error| assert!(!ours.contains(&error.kind()), "{error:?}")).ok()
}

pub struct Caller {
    /// `None` once closed.
    end: Option<End>,
    stage: Stage,
    blocks: Vec<Block>,
    /// Each with its blocks.
    requests: Vec<(Request, Range<usize>)>,
}

impl Caller {
    pub fn new(end: End, stage: Stage) -> Self {
        Self { end: Some(end), stage, blocks: Vec::new(), requests: Vec::new() }
    }

    /// Lends a new buffer to the engine.
    fn lend(&mut self, size: usize, tag: i32, kind: MemoryKind) -> Option<Buffer> {
        let (end, len) = (self.end.as_ref()?, SIZES[size % SIZES.len()]);
        let mut memory = vec![UNTOUCHED; MARGIN + len + MARGIN];
        let address = memory.as_mut_ptr().wrapping_add(MARGIN);
        // SAFETY: the block keeps the memory until the connection is closed.
        let region =
            unsafe { end.connection().register(Memory { kind, ..Memory::host(address, len) }) };
        let buffer = Buffer { address, len, tag, region: Some(region.expect("registering")) };
        let block = Block { memory, buffer, kind };
        self.stage.state().lent.push(block.range());
        self.blocks.push(block);
        Some(buffer)
    }

    fn reclaim(&mut self, index: usize) {
        let block = &mut self.blocks[index];
        let range = block.range();
        if self.stage.state().lent.contains(&range) {
            self.stage.state().reclaim(&range);
            if block.kind == MemoryKind::Host {
                block.memory[MARGIN..][..range.len()].fill(UNTOUCHED);
            }
        }
    }

    pub fn post(&mut self, size: usize, tag: bool, buffers: usize, kind: MemoryKind) {
        let count = if matches!(self.end, Some(End::Sender(_))) { 1 } else { buffers };
        let first = self.blocks.len();
        let group: Vec<_> = (0..count).filter_map(|_| self.lend(size, tag.into(), kind)).collect();
        // SAFETY: the blocks keep the memory, and change it only once it is reclaimed.
        let posted = unsafe {
            match &self.end {
                Some(End::Sender(sender)) => sender.send(&group[0]),
                Some(End::Receiver(receiver)) => receiver.receive(&group),
                None => return,
            }
        };
        self.track(posted, first);
    }

    pub fn flush(&mut self, kind: MemoryKind) {
        let first = self.blocks.len();
        let Some(buffer) = self.lend(1, 0, kind) else { return };
        let posted = match &self.end {
            // SAFETY: as in `post`.
            Some(End::Receiver(receiver)) => unsafe { receiver.flush(&[buffer]) },
            _ => Ok(None),
        };
        self.track(posted, first);
    }

    fn track(&mut self, posted: Result<Option<Request>>, first: usize) {
        let blocks = first..self.blocks.len();
        match tolerate(posted).flatten() {
            Some(request) => {
                assert!(self.requests.iter().all(|(other, _)| *other != request));
                self.requests.push((request, blocks));
            }
            None => blocks.for_each(|block| self.reclaim(block)),
        }
    }

    pub fn test(&mut self, which: usize) {
        let (Some(end), Some(which)) = (&self.end, which.checked_rem(self.requests.len())) else {
            return;
        };
        let mut sizes = [0; _];
        if tolerate(end.connection().test(self.requests[which].0, &mut sizes)).flatten().is_some() {
            for (block, size) in self.requests.remove(which).1.zip(sizes) {
                assert!(size <= self.blocks[block].buffer.len, "a message outgrew its buffer");
                self.reclaim(block);
            }
        }
    }

    pub fn deregister(&mut self, which: usize) {
        let (Some(end), Some(block)) = (&self.end, which.checked_rem(self.blocks.len())) else {
            return;
        };
        if let Some(region) = self.blocks[block].buffer.region.take() {
            // SAFETY: the region is this connection's, and has just been forgotten.
            unsafe { end.connection().deregister(region) }.expect("deregistering");
            self.reclaim(block);
        }
    }

    pub fn close(&mut self) {
        if self.end.take().is_some() {
            (0..self.blocks.len()).for_each(|block| self.reclaim(block));
        }
    }

    /// Once closed: nothing was written late, outside a buffer, or to GPU memory by the CPU.
    pub fn check_memory(&self) {
        let untouched = vec![UNTOUCHED; MARGIN + SIZES[SIZES.len() - 1] + MARGIN];
        assert!(self.blocks.iter().all(|block| untouched.starts_with(&block.memory)));
    }
}
