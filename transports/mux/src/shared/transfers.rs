//! Puts, at both ends.
//!
//! A tagged put at offset 0 finds a receive that has waited since its buffer was exposed. Any
//! other is announced, and the receiver starts a receive for it then. A write needs neither. It
//! signals its own arrival where it can, and is otherwise followed by a frame once it is in place.
//!
//! No library promises the order in which it stores, and the GPU may be polling a short host buffer
//! for flags. So the library fills a *staging* buffer in its place, and the shared endpoint copies
//! in order.

use super::link_state::{Exposure, LinkState};
use super::state::{Purpose, SharedEndpoint};
use crate::frame::{Control, Frame, Signal, Tag};
use crate::provider::{Buffer, Endpoint, Transfer, Work};
use weft_core::fabric::{SLOTS, Target};
use weft_core::{MemoryKind, Result, error};

/// Software providers search their pending receives one by one.
const MAX_WAITING: usize = 512;
/// Each buffer takes 32 puts, beside the receives that wait or were withdrawn.
const MAX_RECEIVES: usize = (32 + Tag::WAITING_ORDINALS as usize) * SLOTS;
/// The key of a tagged target at whose start a receive waits. Its address is that receive's tag.
const IS_WAITING: u64 = 1;
/// Set in the address of a write's target that is staged. The receiver then needs to know where the
/// write went, for which a signal has no room.
const IS_STAGED: u64 = 1 << 63;

impl<E: Endpoint> SharedEndpoint<E> {
    /// # Safety
    /// The buffer must stay valid until the slot is withdrawn or the link is removed.
    #[inline]
    pub unsafe fn expose(&mut self, link: usize, slot: u8, mut buffer: Buffer) -> Result<Target> {
        // The error follows in the next poll, after the notes that came before it. Until then the
        // link takes no note, so the peer never learns this target.
        if self.links[link].failure.is_some() {
            return Ok(Target::default());
        }
        let mut staged_for = None;
        if buffer.kind == MemoryKind::Host && buffer.len <= self.polled_bytes {
            staged_for = Some(buffer.address.expose_provenance());
            buffer = Buffer { len: buffer.len, ..self.staging.take(&mut self.endpoint)? };
        }
        let (state, exposure) =
            (&mut self.links[link], Exposure { buffer, staged_for, waiting: None });
        state.exposures[usize::from(slot)] = Some(exposure);
        if buffer.kind == MemoryKind::Cuda {
            state.written.add(buffer);
        }
        if self.transfer == Transfer::Rma {
            let target = self.endpoint.target(buffer);
            if staged_for.is_none() {
                return Ok(target);
            }
            state.staged_targets.insert(slot, target);
            return Ok(Target { address: target.address | IS_STAGED, ..target });
        }
        let tag = Tag::new(state.serial, slot);
        // A cancellation may take its time, and until then that receive would match its old tag.
        let ordinal = state.withdrawn[usize::from(slot)].trailing_ones() as u8;
        // Half of the endpoint's room is kept for announced puts, which always finish.
        let has_room = self.waiting < MAX_WAITING.min(self.endpoint.receive_depth() / 2);
        if !has_room || ordinal == Tag::WAITING_ORDINALS {
            return Ok(Target { address: tag.0.into(), key: 0 });
        }
        let Tag(tag) = tag.with_ordinal(ordinal);
        self.waiting += 1;
        // SAFETY: the buffer stays valid while it is exposed, and `withdraw` cancels the receive.
        let token = unsafe {
            self.submit(link, Purpose::Waiting { slot, ordinal }, Work::Receive(tag), buffer)
        };
        let waiting = self.ops.get_mut(token).map(|_| token);
        self.links[link].exposures[usize::from(slot)] = Some(Exposure { waiting, ..exposure });
        Ok(Target { address: tag.into(), key: IS_WAITING })
    }

    #[inline]
    pub fn withdraw(&mut self, link: usize, slot: u8) {
        let Some(exposure) = self.links[link].exposures[usize::from(slot)].take() else {
            return;
        };
        self.unstage(exposure);
        let state = &mut self.links[link];
        if exposure.staged_for.is_some() {
            state.staged_targets.remove(slot);
        }
        // The message was eager, or its first piece took another rail.
        let Some(token) = exposure.waiting else { return };
        if let Some(position) = state.backlog.iter().position(|&queued| queued == token) {
            state.backlog.remove(position);
            self.retire(token);
        } else if let Purpose::Waiting { slot, ordinal } = self.ops[token].purpose {
            self.ops[token].purpose = Purpose::Withdrawn { slot, ordinal };
            state.withdrawn[usize::from(slot)] |= 1 << ordinal;
            self.waiting -= 1;
            self.endpoint.cancel(token);
        }
    }

    /// Frees the staging buffer of an exposure that no put will reach any more, if it has one.
    #[inline]
    pub(super) fn unstage(&mut self, exposure: Exposure) {
        if exposure.staged_for.is_some() {
            self.staging.give_back(exposure.buffer);
        }
    }

    /// A write of `len` bytes is in place, in a buffer that is not staged.
    #[inline]
    pub(super) fn on_signal(&mut self, signal: Signal, len: usize) {
        let receives = |state: &&mut LinkState| !state.exposures.is_empty();
        if let Some(state) = self.links.get_mut(signal.link()).filter(receives) {
            state.entry.inspect(|&entry| self.peers[entry].transfers += 1);
            state.on_landed(signal.stamp(), len);
        }
    }

    /// The peer says that its write to `target` is in place.
    #[inline]
    pub(super) fn on_written(&mut self, link: usize, target: Target, len: usize, stamp: u32) {
        let state = &mut self.links[link];
        let staged = state.staged_targets.find(target).filter(|&(slot, offset)| {
            state.exposures[usize::from(slot)].is_some_and(|exposure| offset < exposure.buffer.len)
        });
        match staged {
            Some((slot, offset)) => state.place(slot, offset, len, stamp),
            None => state.on_landed(stamp, len),
        }
    }

    /// # Safety
    /// The source must stay valid until it is reported sent, or until the link is removed.
    #[inline]
    pub unsafe fn put(
        &mut self,
        link: usize,
        (op, stamp): (u32, u32),
        source: Buffer,
        (target, offset): (Target, usize),
    ) {
        let state = &mut self.links[link];
        state.puts_started = state.puts_started.wrapping_add(1);
        let (peer, first) = (state.peer, Tag(target.address as u32));
        let work = if self.transfer == Transfer::Rma {
            let may_signal = self.signals_writes && target.address & IS_STAGED == 0;
            let address = (target.address & !IS_STAGED).wrapping_add(offset as u64);
            let target = Target { address, ..target };
            match Signal::new(state.remote.index, stamp).filter(|_| may_signal) {
                Some(Signal(signal)) => Work::SignalledWrite(peer, target, signal),
                None => Work::Write(peer, target),
            }
        } else if offset == 0 && target.key == IS_WAITING {
            Work::Send { peer, tag: first.0, stamp }
        } else {
            let ordinal = &mut state.ordinals[usize::from(first.slot())];
            *ordinal = Tag::next_announced(*ordinal);
            let Tag(tag) = first.with_ordinal(*ordinal);
            let (offset, len) = (offset as u32, source.len as u32);
            self.send(link, Frame::Control(Control::Announce { tag, offset, len }));
            Work::Send { peer, tag, stamp }
        };
        // SAFETY: `put` requires the source to stay valid until it is sent or the link is removed.
        unsafe { self.submit(link, Purpose::Put { op, stamp }, work, source) };
    }

    pub(super) fn on_announce(&mut self, link: usize, tag: u32, offset: usize, len: usize) {
        let state = &mut self.links[link];
        let slot = Tag(tag).slot();
        let exposure = state.exposures.get(usize::from(slot)).and_then(Option::as_ref);
        let exposure = exposure.filter(|_| !state.is_revoked);
        let fits = |buffer: &Buffer| offset <= buffer.len && len <= buffer.len - offset;
        let is_ours = Tag(tag).serial() == state.serial && state.receives < MAX_RECEIVES;
        match exposure.map(|exposure| exposure.buffer).filter(|buffer| is_ours && fits(buffer)) {
            Some(whole) => {
                let part = Buffer { address: whole.address.wrapping_add(offset), len, ..whole };
                // SAFETY: the part lies in a buffer that stays exposed until its puts have landed.
                unsafe { self.submit(link, Purpose::Announced(slot), Work::Receive(tag), part) };
            }
            None => state.fail(error!(Remote, "the peer sent bytes for no exposed buffer")),
        }
    }
}
