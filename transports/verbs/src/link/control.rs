//! The control queue pair: notes both ways, and heartbeats.
//!
//! A note is sent only when the peer is known to have a receive posted for it. So nothing here
//! ever waits for the peer's *process*, and a heartbeat is answered as long as its NIC can be
//! reached. Each end *grants* receives by writing their count, modulo 256, into a byte of the
//! other's memory. A heartbeat is that same write again, padded to a full packet if it must show
//! that the path carries those. A second byte counts the heartbeats, to show that the process runs.

use super::pinned::Pinned;
use super::receives::{BATCH, Receives};
use super::work::{Id, buffer, flag_if, kind, request, set_remote};
use crate::port::Port;
use crate::queue::{CompletionQueue, QueuePair, Shape};
use crate::sys::*;
use std::sync::Arc;
use weft_core::Result;
use weft_core::fabric::{Event, NOTE_BYTES, Posted, Target};

/// With the engine's header, a message of this size is still inline.
pub const EAGER_LIMIT: usize = 192;
const CACHE_LINE: usize = 64;
const SLOT_BYTES: usize = (NOTE_BYTES + EAGER_LIMIT).next_multiple_of(CACHE_LINE);
/// The largest MTU.
const FULL_PACKET: usize = 4096;
/// The count of receives, and the count of heartbeats.
const GRANT_BYTES: usize = 2;
const RECEIVES: u32 = 64;
/// Notes fill only this much of the send queue, which leaves room for grants.
const NOTE_DEPTH: u32 = 32;
const SEND_DEPTH: u32 = 64;
/// One note in this many asks for a completion, which retires those before it.
const SIGNAL_EVERY: u32 = 16;

pub struct Control {
    pub pair: QueuePair,
    receives: Receives,
    /// For notes that are too long to go inline: a slot for each that can be in flight.
    staging: Pinned,
    /// The peer's latest grant, and the source of ours.
    granted: Pinned,
    granting: Pinned,
    pub peer_grants: Target,
    // The requests that the send queue has taken, that are known to be done, and up to its last
    // note.
    posted: u32,
    retired: u32,
    last_note: u32,
    // Notes sent, notes read and receives posted again, modulo 256.
    notes_sent: u8,
    read: u8,
    reposted: u8,
    /// Heartbeats sent, modulo 256.
    heartbeats: u8,
    grant_is_due: bool,
}

impl Control {
    pub const COMPLETIONS: u32 = RECEIVES + SEND_DEPTH;
    pub const BYTES: usize = (RECEIVES + NOTE_DEPTH) as usize * SLOT_BYTES + 2 * FULL_PACKET;

    pub fn new(
        port: &Port,
        completions: &Arc<CompletionQueue>,
        memory: &mut Pinned,
    ) -> Result<Self> {
        let access = IBV_ACCESS_REMOTE_WRITE;
        let shape = Shape { sends: SEND_DEPTH, receives: RECEIVES, inline: port.inline, access };
        let pair = QueuePair::new(port, completions, shape)?;
        let id = Id { kind: kind::NOTE, lane: 0, number: 0 };
        let slots = memory.split(RECEIVES as usize * SLOT_BYTES);
        Ok(Self {
            // SAFETY: `pair` is the first field, and on a failure the caller's `memory` outlives
            // it.
            receives: unsafe { Receives::post(&pair, id, slots, (RECEIVES, SLOT_BYTES)) }?,
            pair,
            staging: memory.split(NOTE_DEPTH as usize * SLOT_BYTES),
            granted: memory.split(FULL_PACKET),
            granting: memory.split(FULL_PACKET),
            peer_grants: Target::default(),
            posted: 0,
            retired: 0,
            last_note: 0,
            notes_sent: 0,
            read: 0,
            reposted: 0,
            heartbeats: 0,
            grant_is_due: false,
        })
    }

    /// Where the peer should write its grants.
    pub fn grants(&self) -> Target {
        self.granted.target()
    }

    #[inline]
    fn in_flight(&self) -> u32 {
        self.posted.wrapping_sub(self.retired)
    }

    #[inline]
    fn next_id(&mut self) -> Id {
        self.posted = self.posted.wrapping_add(1);
        Id { kind: kind::CONTROL_SEND, lane: 0, number: self.posted }
    }

    #[inline(always)]
    pub fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        // SAFETY: the byte is mapped, and a write of one byte is never seen in part.
        let granted = unsafe { self.granted.at(0, 1).read_volatile() };
        if self.in_flight() >= NOTE_DEPTH || self.notes_sent.wrapping_sub(granted) >= RECEIVES as u8
        {
            return Ok(Posted::Busy);
        }
        let (id, is_inline) = (self.next_id(), note.len() <= self.pair.inline);
        (self.notes_sent, self.last_note) = (self.notes_sent.wrapping_add(1), id.number);
        let mut source = match is_inline {
            true => buffer(note.as_ptr(), note.len(), 0),
            false => self.stage(id, note),
        };
        let signal = flag_if(id.number.is_multiple_of(SIGNAL_EVERY), IBV_SEND_SIGNALED);
        let mut send = request(id, IBV_WR_SEND, signal | flag_if(is_inline, IBV_SEND_INLINE));
        send.sg_list = &mut source;
        // SAFETY: an inline note is copied within the call, and `staging` outlives the pair.
        unsafe { self.pair.send(&mut send) }.map(|()| Posted::Yes)
    }

    #[inline(never)]
    fn stage(&mut self, id: Id, note: &[u8]) -> ibv_sge {
        assert!(note.len() <= SLOT_BYTES);
        self.staging.stage((id.number % NOTE_DEPTH) as usize * SLOT_BYTES, note)
    }

    /// Starts to load the slots of the next two notes, whether they have come or not. A note and
    /// its completion are each a cache miss, and a ready message may be waiting for a credit.
    #[inline(always)]
    pub fn prefetch(&self) {
        for ahead in 0..2 {
            self.receives.touch((u32::from(self.read) + ahead) % RECEIVES);
        }
    }

    /// Passes on the note of a completed receive.
    #[inline(always)]
    pub fn on_note(&mut self, received: &ibv_wc, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        let slot = Id::of(received).number;
        // SAFETY: the slot has completed, and is posted again only once it counts as read.
        sink(Event::Note(unsafe { self.receives.bytes(slot, received.byte_len) }));
        self.read = self.read.wrapping_add(1);
        // Posting receives would delay the answer to this note, so a batch waits for an idle poll.
        if self.unposted() == 2 * BATCH { self.repost() } else { Ok(()) }
    }

    /// Follows a poll that found nothing.
    #[inline(always)]
    pub fn on_idle(&mut self) -> Result<()> {
        if self.unposted() >= BATCH { self.repost() } else { Ok(()) }
    }

    /// The slots that have been read, and not posted again.
    #[inline(always)]
    fn unposted(&self) -> u32 {
        self.read.wrapping_sub(self.reposted).into()
    }

    /// Posts the oldest batch of slots again, and grants them.
    #[inline(never)]
    fn repost(&mut self) -> Result<()> {
        // SAFETY: the pair is the ring's own, and both callers have seen a whole batch read.
        unsafe { self.receives.post_batch(&self.pair, u32::from(self.reposted) % RECEIVES) }?;
        self.reposted = self.reposted.wrapping_add(BATCH as u8);
        self.grant()
    }

    #[inline]
    pub fn on_sent(&mut self, number: u32) -> Result<()> {
        self.retired = number;
        if self.grant_is_due { self.grant() } else { Ok(()) }
    }

    /// Writes the grant now, or as soon as the queue has room. Its completion shows that the
    /// peer's NIC has everything before it.
    pub fn grant(&mut self) -> Result<()> {
        self.write_grant(GRANT_BYTES)
    }

    /// Writes a grant that differs from the last, even if no receive has been posted since. A full
    /// packet is lost on any path that loses payload for its length.
    pub fn send_heartbeat(&mut self, in_full_packet: bool) -> Result<()> {
        self.heartbeats = self.heartbeats.wrapping_add(1);
        self.write_grant(if in_full_packet { FULL_PACKET } else { GRANT_BYTES })
    }

    /// A value that only the peer's process changes, and not its NIC: by a note, a grant or a
    /// heartbeat.
    pub fn peer_activity(&self) -> u32 {
        // SAFETY: the bytes are mapped, and each is read alone, so neither is seen in part.
        let [granted, heartbeats] =
            [0, 1].map(|at| unsafe { self.granted.at(at, 1).read_volatile() });
        u32::from_le_bytes([granted, heartbeats, self.read, 0])
    }

    fn write_grant(&mut self, len: usize) -> Result<()> {
        self.grant_is_due = self.in_flight() == SEND_DEPTH;
        if self.grant_is_due {
            return Ok(());
        }
        // An earlier write that has yet to read these bytes may as well carry the newer counts.
        self.granting.stage(0, &[self.reposted, self.heartbeats]);
        let mut source = self.granting.buffer(0, len);
        let flags = IBV_SEND_SIGNALED | flag_if(len <= self.pair.inline, IBV_SEND_INLINE);
        let mut write = request(self.next_id(), IBV_WR_RDMA_WRITE, flags);
        write.sg_list = &mut source;
        set_remote(&mut write, self.peer_grants);
        // SAFETY: `granting` outlives the pair.
        unsafe { self.pair.send(&mut write) }
    }

    /// Whether the peer's NIC is known to have every note.
    pub fn is_delivered(&self) -> bool {
        self.posted.wrapping_sub(self.last_note) >= self.in_flight()
    }
}
