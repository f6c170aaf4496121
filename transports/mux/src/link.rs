//! The engine's handle on one of a shared endpoint's links.

use crate::frame::LinkId;
use crate::monitor::{Action, Activity, PathMonitor};
use crate::provider::{Buffer, Endpoint, Plan, Region};
use crate::shared::{EndpointRef, SharedEndpoint};
use std::sync::MutexGuard;
use std::time::Duration;
use weft_core::fabric::{Event, Fabric, Link, Posted, Put, Span, Target};
use weft_core::{Memory, Result, error, lock};
use weft_oob::{Channel, peer_hung_up};

// The messages on an open link's out-of-band channel.
/// Asks whether the peer's process is running.
const STATUS_REQUEST: &[u8] = b"?";
const STATUS_REPLY: &[u8] = b"!";
/// Writes of this end's have finished. The peer's library does not tell it so, and the frames that
/// do can wait for seconds behind further writes.
const WRITES_DONE: &[u8] = b"+";

/// A registration with one shared endpoint.
pub struct Key<E: Endpoint> {
    shared: EndpointRef<E>,
    region: Region,
}

impl<E: Endpoint> Key<E> {
    /// # Safety
    /// The memory must stay mapped until the key is dropped.
    pub(crate) unsafe fn new(shared: EndpointRef<E>, memory: Memory<'_>) -> Result<Self> {
        // SAFETY: the memory stays mapped until `drop` deregisters it.
        let region = unsafe { lock(&shared).endpoint.register(memory) }?;
        Ok(Self { shared, region })
    }
}

impl<E: Endpoint> Drop for Key<E> {
    fn drop(&mut self) {
        lock(&self.shared).deregister(self.region);
    }
}

#[inline]
fn buffer<E: Endpoint>(span: Span<'_, Key<E>>) -> Buffer {
    Buffer { address: span.address, len: span.len, kind: span.kind, region: span.key.region }
}

/// A link on the endpoint `E`, whose out-of-band channel crosses the fabric `F`.
pub struct MuxLink<E: Endpoint, F: Fabric> {
    shared: EndpointRef<E>,
    index: usize,
    /// `None` once the peer has hung up.
    oob: Option<Channel<F>>,
    monitor: PathMonitor,
    /// The peer asks only once, so an answer that finds no room must be kept.
    owes_answer: bool,
    /// The count of finished writes at the last [`WRITES_DONE`].
    reported_writes: u32,
}

impl<E: Endpoint, F: Fabric> MuxLink<E, F> {
    /// Also returns what the other end needs: the endpoint's address, and the link's id there.
    pub(crate) fn new(
        handle: &EndpointRef<E>,
        mut shared: MutexGuard<'_, SharedEndpoint<E>>,
        oob: Channel<F>,
        plan: &Plan,
        accepted: bool,
    ) -> Result<(Self, Vec<u8>, LinkId)> {
        let (address, id) = (shared.endpoint.address()?, shared.add(accepted)?);
        let link = Self {
            shared: EndpointRef::clone(handle),
            index: id.index as usize,
            oob: Some(oob),
            monitor: PathMonitor::new(plan.patience),
            owes_answer: false,
            reported_writes: 0,
        };
        Ok((link, address, id))
    }

    pub(crate) fn oob(&mut self) -> &mut Channel<F> {
        self.oob.as_mut().expect("the channel is kept until the handshake is done")
    }

    pub(crate) fn join(&mut self, address: &[u8], remote: LinkId) -> Result<()> {
        lock(&self.shared).join(self.index, address, remote)
    }

    pub(crate) fn ping(&mut self) {
        lock(&self.shared).ping(self.index);
    }

    pub(crate) fn replace_connection(&mut self) {
        lock(&self.shared).replace_connection(self.index);
    }

    /// Advances the shared endpoint, for a link that the engine does not poll yet.
    pub(crate) fn poll_activity(&mut self) -> Result<Activity> {
        let mut shared = lock(&self.shared);
        shared.progress();
        shared.links[self.index].failure.clone().map_or(Ok(()), Err)?;
        Ok(shared.activity(self.index))
    }

    fn poll_oob(&mut self) {
        let Some(oob) = &mut self.oob else { return };
        let mut wrote = false;
        let polled = oob.receive(|message| match message {
            STATUS_REQUEST => self.owes_answer = true,
            STATUS_REPLY => self.monitor.on_status_reply(),
            WRITES_DONE => wrote = true,
            _ => {}
        });
        if polled.is_err() {
            self.oob = None;
            return self.monitor.on_hang_up();
        }
        let mut shared = lock(&self.shared);
        if wrote {
            shared.on_writes_reported(self.index);
        }
        let writes = shared.finished_writes(self.index);
        drop(shared);
        // A failure to send either shows in the next poll.
        if self.owes_answer {
            self.owes_answer = matches!(oob.send(STATUS_REPLY), Ok(Posted::Busy));
        }
        if std::mem::replace(&mut self.reported_writes, writes) != writes {
            let _ = oob.send(WRITES_DONE);
        }
    }

    fn check(&mut self, now: Duration) -> Result<()> {
        self.poll_oob();
        let activity = lock(&self.shared).activity(self.index);
        match (self.monitor.check(now, activity), &mut self.oob) {
            (Action::Ping, _) => self.ping(),
            (Action::RequestStatus, Some(oob)) => match oob.send(STATUS_REQUEST) {
                Ok(Posted::Busy) => self.monitor.on_request_blocked(),
                // A failure shows in the next poll.
                Ok(Posted::Yes) | Err(_) => lock(&self.shared).on_silence(),
            },
            (Action::CheckHost, Some(oob)) => oob.check_host(now)?,
            (Action::HungUp, _) => return Err(peer_hung_up()),
            (Action::FlushStalled, _) => {
                return Err(error!(System, "the NIC did not finish a flush of GPU memory"));
            }
            (Action::TimedOut(silence), _) => {
                self.replace_connection();
                return Err(error!(
                    Remote,
                    "the peer is running, but was not heard for {silence:.1?}"
                ));
            }
            _ => {}
        }
        Ok(())
    }
}

impl<E: Endpoint, F: Fabric> Drop for MuxLink<E, F> {
    fn drop(&mut self) {
        lock(&self.shared).remove(self.index);
    }
}

// SAFETY: `SharedEndpoint::remove` returns only when the endpoint holds none of the link's buffers
// and the peer can write none. The shared endpoint itself fills host buffers that the GPU may poll,
// and devices claim GPU memory only under the rule in `gpu`.
unsafe impl<E: Endpoint, F: Fabric> Link for MuxLink<E, F> {
    type Key = Key<E>;

    #[inline]
    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        Ok(lock(&self.shared).send_note(self.index, note))
    }

    #[inline]
    unsafe fn expose(&mut self, slot: u8, span: Span<'_, Key<E>>) -> Result<Target> {
        // SAFETY: the buffer stays valid until the slot is withdrawn, or `drop` removes the link.
        unsafe { lock(&self.shared).expose(self.index, slot, buffer(span)) }
    }

    #[inline]
    fn withdraw(&mut self, slot: u8) {
        lock(&self.shared).withdraw(self.index, slot);
    }

    #[inline]
    unsafe fn put(&mut self, put: Put<'_, Key<E>>) -> Result<Posted> {
        let mut shared = lock(&self.shared);
        if shared.links[self.index].is_busy() {
            return Ok(Posted::Busy);
        }
        let Put { op, source, target, offset, stamp } = put;
        // SAFETY: the source stays valid until it is reported sent, or `drop` removes the link.
        unsafe { shared.put(self.index, (op, stamp), buffer(source), (target, offset)) };
        Ok(Posted::Yes)
    }

    unsafe fn flush(&mut self, op: u32, last: Span<'_, Key<E>>) -> Result<Posted> {
        let mut shared = lock(&self.shared);
        if !shared.links[self.index].takes_flush() {
            return Ok(Posted::Busy);
        }
        // SAFETY: the buffer stays valid until it is reported flushed, or `drop` removes the link.
        unsafe { shared.flush(self.index, op, buffer(last)) };
        Ok(Posted::Yes)
    }

    #[inline]
    fn push(&mut self) -> Result<bool> {
        let state = &lock(&self.shared).links[self.index];
        Ok(state.messages == 0 && state.failure.is_none())
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        let mut shared = lock(&self.shared);
        let state = &shared.links[self.index];
        // Another link's poll may have brought events already, and progress can cost a system call.
        if state.notes.is_empty() && state.events.is_empty() {
            shared.progress();
        }
        let state = &mut shared.links[self.index];
        state.events.drain(..).for_each(&mut *sink);
        if state.notes.is_empty() {
            return state.failure.clone().map_or(Ok(()), Err);
        }
        shared.deliver_notes(self.index, |note| sink(Event::Note(note)));
        shared.links[self.index].failure.clone().map_or(Ok(()), Err)
    }

    fn tend(&mut self, now: Duration) -> Result<()> {
        self.check(now).inspect_err(|_| lock(&self.shared).links[self.index].has_timed_out = true)
    }

    fn poll_close(&mut self) -> bool {
        lock(&self.shared).poll_close(self.index)
    }
}
