//! How a receiving peer makes GPU memory visible: through its links, or in the stead of lost ones.
//! Each flow keeps its own record of those, since flows may write to different GPUs.

use super::{Joined, Receiving};
use crate::buffer::UserBuffer;
use crate::flow::Flushes;
use crate::ids::{FlowKey, RailId};
use crate::peer::common::LinkError;
use crate::peer::health::Loss;
use crate::registry;
use weft_core::fabric::{Fabric, Link, Posted};
use weft_core::transport::Request;
use weft_core::{DeviceId, Result};

/// # Safety
/// The registration of `last` must not end during the call.
unsafe fn flush_for_lost_links<F: Fabric>(fabric: &F, flushes: &mut Flushes, last: &UserBuffer) {
    for device in flushes.orphaning_devices.drain(..) {
        // SAFETY: `last` stays registered, and `span` registers it with this device if need be.
        let is_flushed = unsafe {
            registry::span(fabric, device, last, 0..last.len())
                .is_ok_and(|last| fabric.flush_device(device, last))
        };
        flushes.has_orphaned_writes |= !is_flushed;
    }
}

impl<F: Fabric> Receiving<F> {
    /// Starts a flush. `last` is the newest buffer in GPU memory.
    ///
    /// # Safety
    /// The registration of `last` must not end during the call.
    pub unsafe fn flush(&mut self, key: FlowKey, last: UserBuffer) -> Result<Request> {
        let live = self.live();
        let flushes = &mut self.protocol.flows[key].flow.flushes;
        let request = flushes.begin(last, live)?;
        // SAFETY: this function requires the same.
        unsafe { flush_for_lost_links(&self.common.host.fabric, flushes, &last) };
        self.post_flushes(key);
        Ok(request)
    }

    /// The link of `rail`, on `device`, has been given up.
    pub(super) fn orphan_writes(&mut self, rail: RailId, device: DeviceId) {
        for (_, entry) in self.protocol.flows.iter_mut() {
            let flushes = &mut entry.flow.flushes;
            if let Some(last) = flushes.handle_link_lost(rail, device) {
                // SAFETY: its flush was unfinished, so ending its registration needs this peer's
                // lock, which is held.
                unsafe { flush_for_lost_links(&self.common.host.fabric, flushes, &last) };
            }
        }
    }

    pub(super) fn test_flush(&mut self, key: FlowKey, request: Request) -> Result<bool> {
        self.poll_every_rail();
        self.post_flushes(key);
        self.report(false);
        if !self.common.poll_closing_links() {
            return Ok(false);
        }
        let flushes = &mut self.protocol.flows[key].flow.flushes;
        if flushes.has_orphaned_writes {
            self.common.host.fabric.flush_closed_links()?;
            flushes.has_orphaned_writes = false;
        }
        flushes.finish(request)
    }

    fn post_flushes(&mut self, key: FlowKey) {
        let fabric = &self.common.host.fabric;
        let flushes = &mut self.protocol.flows[key].flow.flushes;
        let posted = flushes.iter_mut().try_for_each(|(index, flush)| {
            flush.unposted.into_iter().try_for_each(|rail| {
                let Joined { link, device, .. } =
                    self.links[rail].as_mut().expect("a flush forgets lost rails");
                // SAFETY: the flush completes only when the link reports it, and ending its
                // registration sooner drops the link first.
                let posted = unsafe {
                    registry::span(fabric, *device, &flush.memory, 0..flush.memory.len())
                        .and_then(|last| link.flush(Flushes::op(key, index), last))
                };
                if posted.map_err(|error| LinkError(rail, error))? == Posted::Yes {
                    flush.unposted.remove(rail);
                }
                link.push().map(drop).map_err(|error| LinkError(rail, error))
            })
        });
        posted.unwrap_or_else(|LinkError(rail, error)| self.lose(rail, Loss::Failed(error)));
    }
}
