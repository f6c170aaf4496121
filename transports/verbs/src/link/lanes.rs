//! The queue pairs that carry payload, from the end that dialled to the other.
//!
//! A put is one RDMA write whose immediate is its stamp. Switches route adaptively only writes
//! that have no immediate, so there a put is a plain write and then a send of the stamp and the
//! length. Either way it uses up one receive. A receiver that is late makes the sender's NIC wait.

use super::pinned::Pinned;
use super::receives::Receives;
use super::work::{Id, buffer, flag_if, kind, request, set_remote};
use crate::key::Key;
use crate::port::Port;
use crate::queue::{CompletionQueue, QueuePair, Shape};
use crate::sys::*;
use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;
use weft_core::fabric::{Event, Posted, Put, Target};
use weft_core::{MemoryKind, Result, error};

/// The requests of a sending lane, and the receives of a receiving one.
pub const DEPTH: u32 = 256;
/// A put this long gets a completion of its own, or a slow lane would seem stalled for a whole
/// batch.
const SIGNALLED_BYTES: usize = 64 << 10;
const LENGTH_BYTES: usize = size_of::<u32>();
/// Each lane's share of the link's registered memory.
pub const BYTES: usize = DEPTH as usize * LENGTH_BYTES;
/// The most requests that wait for one doorbell.
const BATCH: usize = 16;
/// A stall is the lane's fault once the peer has shown activity at this many checks within it. The
/// first may date from just before the peer stopped, and the last from just after it resumed.
const PEER_RUNS_IN_A_STALL: u32 = 3;

/// A time in which a lane has had puts and finished none.
struct Stall {
    since: Duration,
    /// The lane's count of finished requests, all through it.
    retired: u32,
    /// At how many checks the peer's process had shown activity.
    peer_runs: u32,
}

pub struct SendingLane {
    pub pair: QueuePair,
    lengths: Pinned,
    index: u8,
    adaptive_threshold: usize,
    batch: Vec<(ibv_send_wr, ibv_sge)>,
    /// Each unfinished put's `op`, and the number of its last request.
    puts: VecDeque<(u32, u32)>,
    posted: u32,
    retired: u32,
    stall: Option<Stall>,
}

// SAFETY: the batch's pointers are null except during `start`.
unsafe impl Send for SendingLane {}

impl SendingLane {
    pub fn new(
        port: &Port,
        completions: &Arc<CompletionQueue>,
        memory: &mut Pinned,
        index: u8,
    ) -> Result<Self> {
        let shape = Shape { sends: DEPTH, inline: port.inline, ..Shape::default() };
        Ok(Self {
            pair: QueuePair::new(port, completions, shape)?,
            lengths: memory.split(BYTES),
            index,
            adaptive_threshold: port.adaptive_threshold(),
            batch: Vec::with_capacity(BATCH),
            puts: VecDeque::with_capacity(DEPTH as usize),
            posted: 0,
            retired: 0,
            stall: None,
        })
    }

    /// Adds `put` to the batch.
    ///
    /// # Safety
    /// Its source must stay registered until it is reported sent, or the lane is dropped.
    #[inline]
    pub unsafe fn add(&mut self, put: &Put<'_, Key>) -> Result<Posted> {
        if self.posted.wrapping_sub(self.retired) + 2 > DEPTH {
            return Ok(Posted::Busy);
        }
        if self.batch.len() + 2 > BATCH {
            self.start()?;
        }
        let (len, is_host) = (put.source.len, put.source.kind == MemoryKind::Host);
        let source = buffer(put.source.address, len, put.source.key.local);
        let address = put.target.address.wrapping_add(put.offset as u64);
        let is_adaptive = len > self.adaptive_threshold;
        let opcode = if is_adaptive { IBV_WR_RDMA_WRITE } else { IBV_WR_RDMA_WRITE_WITH_IMM };
        set_remote(
            self.append(opcode, source, is_host, put.stamp),
            Target { address, ..put.target },
        );
        if is_adaptive {
            let offset = (self.posted % DEPTH) as usize * LENGTH_BYTES;
            let length = self.lengths.stage(offset, &(len as u32).to_le_bytes());
            self.append(IBV_WR_SEND_WITH_IMM, length, true, put.stamp);
        }
        if let Some((last, _)) = self.batch.last_mut().filter(|_| len >= SIGNALLED_BYTES) {
            last.send_flags |= IBV_SEND_SIGNALED;
        }
        self.puts.push_back((put.op, self.posted));
        Ok(Posted::Yes)
    }

    #[inline]
    fn append(
        &mut self,
        opcode: u32,
        source: ibv_sge,
        is_host: bool,
        stamp: u32,
    ) -> &mut ibv_send_wr {
        self.posted = self.posted.wrapping_add(1);
        let id = Id { kind: kind::PUT, lane: self.index, number: self.posted };
        // The CPU copies an inline request's bytes, and it cannot read GPU memory.
        let is_inline = is_host && source.length as usize <= self.pair.inline;
        let mut request = request(id, opcode, flag_if(is_inline, IBV_SEND_INLINE));
        request.__bindgen_anon_1.imm_data = stamp.to_be();
        let position = self.batch.len();
        self.batch.push((request, source));
        &mut self.batch[position].0
    }

    /// Posts the batch as one chain, whose last request asks for a completion.
    #[inline]
    pub fn start(&mut self) -> Result<()> {
        let Some((last, _)) = self.batch.last_mut() else { return Ok(()) };
        last.send_flags |= IBV_SEND_SIGNALED;
        let mut first = ptr::null_mut();
        for (request, source) in self.batch.iter_mut().rev() {
            (request.next, request.sg_list) = (first, source);
            first = request;
        }
        // SAFETY: the chain lies in the batch, and `add` requires its sources to stay registered.
        let posted = unsafe { self.pair.send(first) };
        self.batch.clear();
        posted
    }

    pub fn has_puts(&self) -> bool {
        !self.puts.is_empty()
    }

    /// Whether it has had puts for `limit` and finished none, although the peer's process runs. One
    /// that is stopped posts no receives, and so may hold up a healthy lane for any time.
    ///
    /// `peer_has_run` says whether that process has shown activity since the last call. The lane
    /// must have just been polled.
    pub fn check_stalled(&mut self, now: Duration, limit: Duration, peer_has_run: bool) -> bool {
        if !self.has_puts() {
            self.stall = None;
            return false;
        }
        match &mut self.stall {
            Some(stall) if stall.retired == self.retired => {
                stall.peer_runs += u32::from(peer_has_run);
                now > stall.since + limit && stall.peer_runs >= PEER_RUNS_IN_A_STALL
            }
            other => {
                *other = Some(Stall { since: now, retired: self.retired, peer_runs: 0 });
                false
            }
        }
    }

    /// The request `number` is done, and so are all before it.
    #[inline]
    pub fn on_sent(&mut self, number: u32, sink: &mut impl FnMut(Event<'_>)) {
        self.retired = number;
        let is_done = |&mut (_, last): &mut (u32, u32)| number.wrapping_sub(last) < DEPTH;
        while let Some((op, _)) = self.puts.pop_front_if(is_done) {
            sink(Event::Sent(op));
        }
    }
}

pub struct ReceivingLane {
    pub pair: QueuePair,
    receives: Receives,
}

impl ReceivingLane {
    pub fn new(
        port: &Port,
        completions: &Arc<CompletionQueue>,
        memory: &mut Pinned,
        index: u8,
    ) -> Result<Self> {
        let shape = Shape { receives: DEPTH, access: IBV_ACCESS_REMOTE_WRITE, ..Shape::default() };
        let pair = QueuePair::new(port, completions, shape)?;
        let id = Id { kind: kind::LANDING, lane: index, number: 0 };
        // SAFETY: `pair` is the first field, and on a failure the caller's `memory` outlives it.
        let receives =
            unsafe { Receives::post(&pair, id, memory.split(BYTES), (DEPTH, LENGTH_BYTES)) }?;
        Ok(Self { pair, receives })
    }

    #[inline]
    pub fn on_landed(&mut self, slot: u32, completion: &ibv_wc) -> Result<Event<'static>> {
        let len = match completion.opcode {
            IBV_WC_RECV_RDMA_WITH_IMM => completion.byte_len,
            // SAFETY: the slot has completed, and is recycled below.
            _ => match unsafe { self.receives.bytes(slot, completion.byte_len) }.try_into() {
                Ok(length) => u32::from_le_bytes(length),
                Err(_) => return Err(error!(Remote, "the peer sent a put with no length")),
            },
        };
        // SAFETY: the pair is the ring's own, and both members of the union are plain integers.
        let stamp = unsafe {
            self.receives.recycle(&self.pair, slot)?;
            u32::from_be(completion.__bindgen_anon_1.imm_data)
        };
        Ok(Event::Landed { stamp, len: len as usize })
    }
}
