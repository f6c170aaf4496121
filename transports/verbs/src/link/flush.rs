//! Makes received data visible to the GPU. PCIe lets no read pass an earlier write, so the NIC
//! reads one byte of the buffer back, through a queue pair that is connected to itself.

use super::path::Path;
use super::pinned::Pinned;
use super::work::{Id, kind, request, set_remote};
use crate::key::Key;
use crate::port::Port;
use crate::queue::{CompletionQueue, QueuePair, Shape};
use crate::sys::*;
use crate::wire::ServiceClass;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};
use weft_core::fabric::{Posted, Span, Target};
use weft_core::transport::MAX_RECEIVES;
use weft_core::{Context, Result, error};

/// A card that works reads its own host's memory in microseconds.
const READ_PATIENCE: Duration = Duration::from_millis(100);

/// Flushes through `port` with no link, and waits for that.
///
/// # Safety
/// `last` must be registered with the port's card.
pub unsafe fn flush_port(port: &Arc<Port>, last: Span<'_, Key>) -> Result<()> {
    let path = Path::new(port, ServiceClass::default())?;
    let completions = CompletionQueue::new(&port.nic, Flusher::DEPTH)?;
    let mut flusher = Flusher::new(&mut Pinned::new(port, Flusher::BYTES)?);
    // SAFETY: `last` is registered for all of this call, and the flusher is dropped within it.
    let _ = unsafe { flusher.start((&path, &completions), 0, last) }?;
    let (deadline, mut space) = (Instant::now() + READ_PATIENCE, [MaybeUninit::uninit(); 1]);
    loop {
        let is_late = Instant::now() > deadline;
        match completions.poll(&mut space)? {
            [read] if read.status == IBV_WC_SUCCESS => return Ok(()),
            [failed] => return Err(path.failure(failed)),
            _ if is_late => return Err(error!(System, "{port} does not finish a read")),
            _ => std::thread::yield_now(),
        }
    }
}

pub struct Flusher {
    /// Made at the first flush, which recent GPUs never ask for.
    pair: Option<QueuePair>,
    sink: Pinned,
    in_flight: u32,
}

impl Flusher {
    pub const DEPTH: u32 = MAX_RECEIVES as u32;
    pub const BYTES: usize = 64;

    pub fn new(memory: &mut Pinned) -> Self {
        Self { pair: None, sink: memory.split(Self::BYTES), in_flight: 0 }
    }

    /// # Safety
    /// `last` must stay registered until the read completes, or the flusher is dropped.
    pub unsafe fn start(
        &mut self,
        (path, completions): (&Path, &Arc<CompletionQueue>),
        op: u32,
        last: Span<'_, Key>,
    ) -> Result<Posted> {
        if self.in_flight == Self::DEPTH {
            return Ok(Posted::Busy);
        }
        let pair = match &mut self.pair {
            Some(pair) => pair,
            none => none.insert(Self::connect(path, completions)?),
        };
        let mut sink = self.sink.buffer(0, 1);
        let id = Id { kind: kind::FLUSH, lane: 0, number: op };
        let mut read = request(id, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED);
        read.sg_list = &mut sink;
        set_remote(
            &mut read,
            Target { address: last.address.addr() as u64, key: last.key.remote.into() },
        );
        self.in_flight += 1;
        // SAFETY: `start` requires `last` to stay registered until the read ends, and `sink`
        // outlives the pair.
        unsafe { pair.send(&mut read) }.map(|()| Posted::Yes)
    }

    #[cold]
    fn connect(path: &Path, completions: &Arc<CompletionQueue>) -> Result<QueuePair> {
        let shape =
            Shape { sends: Self::DEPTH, access: IBV_ACCESS_REMOTE_READ, ..Shape::default() };
        let pair = QueuePair::new(&path.port, completions, shape)?;
        pair.connect(&path.port, &path.to_itself(pair.number()))
            .context(|| format!("cannot connect {} to itself for a flush", path.port))?;
        Ok(pair)
    }

    pub fn on_flushed(&mut self) {
        self.in_flight -= 1;
    }
}
