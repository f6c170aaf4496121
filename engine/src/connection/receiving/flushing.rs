//! How the receiving end makes GPU memory visible: through its links, or in the stead of lost ones.

use super::{Joined, Receiving};
use crate::flow::Loan;
use crate::registry;
use weft_core::fabric::{Fabric, Link, Posted};
use weft_core::transport::{Buffer, Request};
use weft_core::{MemoryKind, Result};

impl<F: Fabric> Receiving<F> {
    /// # Safety
    /// As for [`Receiver::flush`](weft_core::transport::Receiver::flush).
    pub unsafe fn flush(&mut self, group: &[Buffer]) -> Result<Option<Request>> {
        for buffer in group.iter().rev() {
            // SAFETY: the caller's promise.
            let loan = unsafe { registry::borrow(&self.life.host.fabric, buffer, buffer.len) }?;
            if loan.kind == MemoryKind::Cuda {
                let request = self.session.flushes.begin(loan, self.live())?;
                // SAFETY: the caller's promise.
                unsafe { self.flush_for_lost_links(&loan) };
                self.post_flushes();
                return Ok(Some(request));
            }
        }
        Ok(None)
    }

    /// # Safety
    /// The lease of `loan` must be held.
    pub(super) unsafe fn flush_for_lost_links(&mut self, loan: &Loan) {
        let (fabric, flushes) = (&self.life.host.fabric, &mut self.session.flushes);
        for device in flushes.orphaning_devices.drain(..) {
            // SAFETY: the caller's promise.
            let is_flushed = unsafe {
                registry::span(fabric, device, loan, (0, loan.len as usize))
                    .is_ok_and(|last| fabric.flush_device(device, last))
            };
            flushes.has_orphaned_writes |= !is_flushed;
        }
    }

    pub(super) fn test_flush(&mut self, request: Request) -> Result<bool> {
        self.poll_every_rail();
        self.report(false);
        if !self.life.poll_closing_links() {
            return Ok(false);
        }
        if self.session.flushes.has_orphaned_writes {
            self.life.host.fabric.flush_closed_links()?;
            self.session.flushes.has_orphaned_writes = false;
        }
        self.session.flushes.finish(request)
    }

    pub(super) fn post_flushes(&mut self) {
        let posted = self.session.flushes.iter_mut().try_for_each(|(op, flush)| {
            flush.unposted.into_iter().try_for_each(|rail| {
                let Joined { link, device, .. } =
                    self.links[rail].as_mut().expect("a flush forgets lost rails");
                // SAFETY: the flush holds the loan until the link reports it or is dropped, and
                // its lease is released only after that.
                let posted = unsafe {
                    registry::span(
                        &self.life.host.fabric,
                        *device,
                        &flush.loan,
                        (0, flush.loan.len as usize),
                    )
                    .and_then(|last| link.flush(op, last))
                };
                if posted.map_err(|error| (rail, error))? == Posted::Yes {
                    flush.unposted.remove(rail);
                }
                link.push().map(drop).map_err(|error| (rail, error))
            })
        });
        posted.unwrap_or_else(|(rail, error)| self.lose(rail, error));
    }
}
