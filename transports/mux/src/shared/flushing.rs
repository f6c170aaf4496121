//! Makes what the NIC has written to GPU memory visible to the GPU.
//!
//! A completion goes to the host and the bytes go to the GPU, so the one can overtake the other. A
//! read of that GPU by the same NIC cannot: PCIe keeps it behind the writes. The CUDA driver's own
//! flush is no substitute, since it does nothing where the CPU has a path of its own to the GPU,
//! as Grace does.

use super::state::{Purpose, SharedEndpoint};
use crate::provider::{Buffer, Endpoint, Region, Work};
use std::time::Duration;
use weft_core::{Result, error};

impl<E: Endpoint> SharedEndpoint<E> {
    /// # Safety
    /// `last` must stay valid until it is reported flushed, or until the link is removed.
    #[inline]
    pub unsafe fn flush(&mut self, link: usize, op: u32, last: Buffer) {
        // SAFETY: `flush` requires the buffer to stay valid until the read ends or the link is
        // removed.
        unsafe { self.submit(link, Purpose::Flush(op), Work::Flush, Buffer { len: 1, ..last }) };
    }

    /// Ends a registration that no link is using.
    pub fn deregister(&mut self, region: Region) {
        self.links.iter_mut().for_each(|(_, state)| state.written.forget(region));
        self.orphaned.forget(region);
        self.endpoint.deregister(region);
    }

    /// Flushes for the links that have been removed. It waits for the NIC, which needs no peer.
    ///
    /// A failure is reported from then on, since the memory may be another thread's.
    pub fn flush_closed_links(&mut self, patience: Duration) -> Result<()> {
        let buffers = std::mem::take(&mut self.orphaned).into_buffers();
        if !buffers.is_empty() {
            let deadline = self.endpoint.now() + patience;
            let mut read = self.read_back(&buffers, deadline);
            // What closed the links may have begun to reopen the endpoint, which fails a read.
            if read.is_err() && self.endpoint.now() < deadline {
                read = self.read_back(&buffers, deadline);
            }
            self.flush_failure = self.flush_failure.take().or(read.err());
        }
        self.flush_failure.clone().map_or(Ok(()), Err)
    }

    /// Flushes `buffers` on a link of its own, which leads nowhere.
    fn read_back(&mut self, buffers: &[Buffer], deadline: Duration) -> Result<()> {
        // This opens the endpoint, if it is closed.
        self.endpoint.address()?;
        let link = self.add(false)?.index as usize;
        for &buffer in buffers {
            // SAFETY: its region is still registered, and stays so while the shared endpoint is
            // borrowed. The link is removed below.
            unsafe { self.flush(link, 0, buffer) };
        }
        let outcome = loop {
            let is_late = self.endpoint.now() > deadline;
            self.progress();
            match &self.links[link].failure {
                Some(error) => break Err(error.clone()),
                None if self.links[link].flushes == 0 => break Ok(()),
                None if is_late => break Err(error!(System, "the NIC does not answer a read")),
                None => std::thread::yield_now(),
            }
        };
        self.remove(link);
        outcome
    }
}
