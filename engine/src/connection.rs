//! The caller's end of a connection: one flow of a peer, and the memory registered for it.

use crate::buffer::{MAX_MESSAGE, UserBuffer};
use crate::ids::FlowKey;
use crate::peer::{Accepted, Peer, Receiving, Sending, Shared};
use crate::registry::{self, MrRef};
use std::sync::{Arc, Mutex};
use weft_core::fabric::Fabric;
use weft_core::transport::{Buffer, Connection, MAX_GROUP, Receiver, Region, Request, Sender};
use weft_core::{Memory, MemoryKind, Process, Result, error, lock};

/// Boxed, because their addresses are the caller's regions.
type Registrations<F> = Vec<Box<MrRef<<F as Fabric>::Key>>>;

/// Dropping it closes the connection, which the service thread then sees through.
pub struct ConnectionEnd<P: Peer> {
    pub peer: Arc<Shared<P>>,
    pub flow: FlowKey,
    registrations: Mutex<Registrations<P::Fabric>>,
    /// The host's, kept where every call can reach it in one step.
    process: Process,
}

impl<P: Peer> ConnectionEnd<P> {
    pub fn new(peer: Arc<Shared<P>>, flow: FlowKey) -> Self {
        Self { process: peer.host.process, peer, flow, registrations: Mutex::default() }
    }
}

impl<F: Fabric> From<Accepted<F>> for ConnectionEnd<Receiving<F>> {
    fn from(Accepted { peer, flow }: Accepted<F>) -> Self {
        Self::new(peer, flow)
    }
}

impl<P: Peer> Connection for ConnectionEnd<P> {
    unsafe fn register(&self, memory: Memory<'_>) -> Result<Region> {
        self.process.check()?;
        let Shared { host, near_devices, .. } = &*self.peer;
        // SAFETY: the caller keeps the memory mapped until `deregister` or `drop` releases it.
        let reference = unsafe { host.registry.acquire(&host.fabric, near_devices, memory) }?;
        let region = reference.region();
        lock(&self.registrations).push(reference);
        Ok(region)
    }

    unsafe fn deregister(&self, region: Region) -> Result<()> {
        if !self.process.is_current() {
            // Nothing touches a child's copy of the memory.
            return Ok(());
        }
        let mut registrations = lock(&self.registrations);
        let position = registrations.iter().rposition(|it| it.region() == region);
        let position =
            position.ok_or_else(|| error!(Argument, "this connection has no such registration"))?;
        self.peer.revoke(
            self.flow,
            |buffer| registrations[position].backs(buffer),
            || error!(Usage, "memory was deregistered with requests pending on it"),
        );
        let host = &self.peer.host;
        host.registry.release(&host.fabric, *registrations.swap_remove(position));
        Ok(())
    }

    fn test(&self, request: Request, sizes: &mut [usize; MAX_GROUP]) -> Result<Option<usize>> {
        self.process.check()?;
        self.peer.with(|peer| peer.test(self.flow, request, sizes))
    }
}

impl<F: Fabric> Sender for ConnectionEnd<Sending<F>> {
    unsafe fn send(&self, buffer: &Buffer) -> Result<Option<Request>> {
        self.process.check()?;
        // SAFETY: `Sender::send` requires a live region of this connection, and valid memory.
        let message = unsafe { registry::check(&self.peer.host.fabric, buffer, buffer.len) }?;
        self.peer.with(|peer| peer.send(self.flow, &message, buffer.tag))
    }
}

impl<F: Fabric> Receiver for ConnectionEnd<Receiving<F>> {
    unsafe fn receive(&self, group: &[Buffer]) -> Result<Option<Request>> {
        self.process.check()?;
        // No message is longer than the limit, so the rest of a buffer is moot.
        // SAFETY: `Receiver::receive` requires a live region of this connection, and memory that
        // stays writable until the receive is done. `deregister` and `drop` stop the flow first.
        let check = |buffer: &Buffer| unsafe {
            registry::check(&self.peer.host.fabric, buffer, buffer.len.min(MAX_MESSAGE))
        };
        if let [buffer] = group {
            let group = [(check(buffer)?, buffer.tag)];
            return self.peer.with(|peer| peer.receive(self.flow, &group));
        }
        if !(1..=MAX_GROUP).contains(&group.len()) {
            let count = group.len();
            return Err(error!(Argument, "a receive takes 1 to {MAX_GROUP} buffers, not {count}"));
        }
        // A bad buffer must fail the call before any of the group is posted.
        let mut checked = [(UserBuffer::EMPTY, 0); MAX_GROUP];
        for (checked, buffer) in checked.iter_mut().zip(group) {
            *checked = (check(buffer)?, buffer.tag);
        }
        self.peer.with(|peer| peer.receive(self.flow, &checked[..group.len()]))
    }

    unsafe fn flush(&self, group: &[Buffer]) -> Result<Option<Request>> {
        self.process.check()?;
        for buffer in group.iter().rev() {
            // SAFETY: `Receiver::flush` requires a live region of this connection, and valid memory.
            let last = unsafe { registry::check(&self.peer.host.fabric, buffer, buffer.len) }?;
            if last.kind() == MemoryKind::Cuda {
                // SAFETY: that region stays live throughout this call.
                return self.peer.with(|peer| unsafe { peer.flush(self.flow, last) }).map(Some);
            }
        }
        Ok(None)
    }
}

impl<P: Peer> Drop for ConnectionEnd<P> {
    fn drop(&mut self) {
        let registrations = self.registrations.get_mut().unwrap_or_else(|held| held.into_inner());
        if !self.process.is_current() {
            // Its links and registrations are the parent's, so a child never drops them.
            return std::mem::forget((Arc::clone(&self.peer), std::mem::take(registrations)));
        }
        self.peer.release(self.flow);
        // Latest first, so that a part goes before its whole and needs no key of its own.
        let host = &self.peer.host;
        for reference in registrations.drain(..).rev() {
            host.registry.release(&host.fabric, *reference);
        }
    }
}
