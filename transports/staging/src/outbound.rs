//! The puts of one link whose source is GPU memory: copied out, and then sent from the copy.

use std::collections::VecDeque;
use weft_core::fabric::{Posted, Put, Span, Target};
use weft_core::staging::Stageable;
use weft_core::{MemoryKind, Result};
use weft_cuda::{Copier, Transfer};

/// A link that holds this many bytes or puts takes no more. It is enough to keep eight streams busy.
const HELD_BYTES: usize = 8 << 20;
const HELD_PUTS: usize = 64;

struct StagedPut {
    op: u32,
    target: Target,
    offset: usize,
    stamp: u32,
    transfer: Transfer,
}

/// It must outlive the inner link, which reads its blocks.
#[derive(Default)]
pub struct Outbound {
    /// Not yet taken by the inner link.
    waiting: VecDeque<StagedPut>,
    sending: Vec<StagedPut>,
    held_bytes: usize,
}

impl Outbound {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.sending.is_empty()
    }

    /// # Safety
    /// `copier` must reach the source, which must stay mapped until the put is sent or this is closed.
    pub unsafe fn add<K>(&mut self, put: &Put<'_, K>, copier: &'static Copier) -> Result<Posted> {
        if self.held_bytes >= HELD_BYTES || self.waiting.len() + self.sending.len() >= HELD_PUTS {
            return Ok(Posted::Busy);
        }
        let Put { op, ref source, target, offset, stamp } = *put;
        // SAFETY: the block is the copier's, and the transfer ends before the put is sent.
        let transfer = unsafe { copier.copy_out(source.address, copier.block(source.len)?) }?;
        self.held_bytes += source.len;
        self.waiting.push_back(StagedPut { op, target, offset, stamp, transfer });
        Ok(Posted::Yes)
    }

    /// Gives `link` the puts whose copies are complete.
    ///
    /// # Safety
    /// `link` must be dropped before this is, and be the one whose events this is told.
    #[inline]
    pub unsafe fn advance(&mut self, link: &mut impl Stageable) -> Result<()> {
        let before = self.sending.len();
        while let Some(next) = self.waiting.front()
            && next.transfer.is_complete()?
        {
            let (StagedPut { op, target, offset, stamp, .. }, block) =
                (next, next.transfer.block());
            let (address, len) = (block.address(), block.size());
            let source = Span { address, len, kind: MemoryKind::Host, key: &() };
            let put = Put { op: *op, source, target: *target, offset: *offset, stamp: *stamp };
            // SAFETY: the block is held until the link has reported it sent or is dropped.
            if unsafe { link.put_staged(put) }? == Posted::Busy {
                break;
            }
            self.sending.extend(self.waiting.pop_front());
        }
        if self.sending.len() > before {
            link.push()?;
        }
        Ok(())
    }

    /// `op` may also be that of a put of host memory.
    #[inline]
    pub fn handle_sent(&mut self, op: u32) {
        if let Some(index) = self.sending.iter().position(|put| put.op == op) {
            self.held_bytes -= self.sending.swap_remove(index).transfer.block().size();
        }
    }

    /// Returns whether no copy reads GPU memory any more.
    pub fn poll_close(&mut self) -> bool {
        self.waiting.retain(|put| !put.transfer.poll_cancel());
        self.waiting.is_empty()
    }
}
