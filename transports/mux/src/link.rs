//! The engine's handle on one of a shared endpoint's links.

use crate::frame::{Frame, LinkId};
use crate::monitor::{Action, Activity, PathMonitor};
use crate::shared::SharedEndpoint;
use crate::{Buffer, Endpoint, EndpointRef, Plan, Region};
use std::sync::MutexGuard;
use std::time::Duration;
use weft_core::fabric::{Event, Link, Posted, Put, Span, Target};
use weft_core::{Memory, Result, error, lock};

const STATUS_REQUEST: &[u8] = b"?";
const STATUS_REPLY: &[u8] = b"!";
/// Writes of this end's have finished. The peer's library does not tell it so, and the frames that
/// do can wait for seconds behind further writes.
const WRITES_DONE: &[u8] = b"+";

/// A registration with one shared endpoint.
pub struct Key<P: Endpoint> {
    shared: EndpointRef<P>,
    region: Region,
}

impl<P: Endpoint> Key<P> {
    /// # Safety
    /// The memory must stay mapped until the key is dropped.
    pub(crate) unsafe fn new(shared: EndpointRef<P>, memory: Memory<'_>) -> Result<Self> {
        // SAFETY: the memory stays mapped until `drop` deregisters it.
        let region = unsafe { lock(&shared).endpoint.register(memory) }?;
        Ok(Self { shared, region })
    }
}

impl<P: Endpoint> Drop for Key<P> {
    fn drop(&mut self) {
        lock(&self.shared).deregister(self.region);
    }
}

#[inline]
fn buffer<P: Endpoint>(span: Span<'_, Key<P>>) -> Buffer {
    Buffer { address: span.address, len: span.len, kind: span.kind, region: span.key.region }
}

/// A link on the endpoint `P`, with an out-of-band channel `S`.
pub struct MuxLink<P: Endpoint, S: Link> {
    shared: EndpointRef<P>,
    index: usize,
    /// `None` once the peer has hung up.
    oob: Option<S>,
    monitor: PathMonitor,
    /// The peer asks only once, so an answer that finds no room must be kept.
    owes_answer: bool,
    /// The count of finished writes at the last [`WRITES_DONE`].
    reported_writes: u32,
}

impl<P: Endpoint, S: Link> MuxLink<P, S> {
    /// Also returns what the other end needs: the endpoint's address, and the link's name there.
    pub(crate) fn new(
        handle: &EndpointRef<P>,
        mut shared: MutexGuard<'_, SharedEndpoint<P>>,
        oob: S,
        plan: &Plan,
        accepted: bool,
    ) -> Result<(Self, Vec<u8>, LinkId)> {
        let (address, name) = (shared.endpoint.address()?, shared.add(accepted)?);
        let link = Self {
            shared: EndpointRef::clone(handle),
            index: name.index as usize,
            oob: Some(oob),
            monitor: PathMonitor::new(plan.patience),
            owes_answer: false,
            reported_writes: 0,
        };
        Ok((link, address, name))
    }

    pub(crate) fn oob(&mut self) -> &mut S {
        self.oob.as_mut().expect("only an open link serves its side channel")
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
        let polled = oob.poll(&mut |event| match event {
            Event::Note(STATUS_REQUEST) => self.owes_answer = true,
            Event::Note(STATUS_REPLY) => self.monitor.on_answer(),
            Event::Note(WRITES_DONE) => wrote = true,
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
        // A failure to say either shows in the next poll.
        if self.owes_answer {
            self.owes_answer = matches!(say(oob, STATUS_REPLY), Ok(Posted::Busy));
        }
        if std::mem::replace(&mut self.reported_writes, writes) != writes {
            let _ = say(oob, WRITES_DONE);
        }
    }

    fn check(&mut self, now: Duration) -> Result<()> {
        self.poll_oob();
        let activity = lock(&self.shared).activity(self.index);
        match (self.monitor.look(now, activity), &mut self.oob) {
            (Action::Ping, _) => self.ping(),
            (Action::Ask, Some(oob)) => match say(oob, STATUS_REQUEST) {
                Ok(Posted::Busy) => self.monitor.ask_again(),
                // A failure shows in the next poll.
                Ok(Posted::Yes) | Err(_) => lock(&self.shared).on_silence(),
            },
            (Action::Probe, Some(oob)) => oob.tend(now)?,
            (Action::HungUp, _) => {
                return Err(error!(Remote, "the peer has exited, or has dropped the link"));
            }
            (Action::FlushStalled, _) => {
                return Err(error!(System, "the NIC did not finish a flush of GPU memory"));
            }
            (Action::Unheard(silence), _) => {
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

pub fn say(oob: &mut impl Link, note: &[u8]) -> Result<Posted> {
    let posted = oob.tell(note)?;
    oob.push().map(|_| posted)
}

impl<P: Endpoint, S: Link> Drop for MuxLink<P, S> {
    fn drop(&mut self) {
        lock(&self.shared).remove(self.index);
    }
}

// SAFETY: `SharedEndpoint::remove` returns only when the endpoint holds none of the link's buffers
// and the peer can write none. The shared endpoint itself fills host buffers that the GPU may poll,
// and devices claim GPU memory only under the rule in `gpu`.
unsafe impl<P: Endpoint, S: Link> Link for MuxLink<P, S> {
    type Key = Key<P>;

    #[inline]
    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        let mut shared = lock(&self.shared);
        if shared.links[self.index].is_busy() {
            return Ok(Posted::Busy);
        }
        shared.send(self.index, Frame::Note(note));
        Ok(Posted::Yes)
    }

    #[inline]
    unsafe fn expose(&mut self, slot: u8, span: Span<'_, Key<P>>) -> Result<Target> {
        // SAFETY: the buffer stays valid until the slot is withdrawn, or `drop` removes the link.
        unsafe { lock(&self.shared).expose(self.index, slot, buffer(span)) }
    }

    #[inline]
    fn withdraw(&mut self, slot: u8) {
        lock(&self.shared).withdraw(self.index, slot);
    }

    #[inline]
    unsafe fn put(&mut self, put: Put<'_, Key<P>>) -> Result<Posted> {
        let mut shared = lock(&self.shared);
        if shared.links[self.index].is_busy() {
            return Ok(Posted::Busy);
        }
        let Put { op, source, target, offset, stamp } = put;
        // SAFETY: the source stays valid until it is reported sent, or `drop` removes the link.
        unsafe { shared.put(self.index, (op, stamp), buffer(source), (target, offset)) };
        Ok(Posted::Yes)
    }

    unsafe fn flush(&mut self, op: u32, last: Span<'_, Key<P>>) -> Result<Posted> {
        let mut shared = lock(&self.shared);
        if shared.links[self.index].failure.is_some() {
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
        // Another link's poll may have brought news already, and progress can cost a system call.
        if state.notes.is_empty() && state.events.is_empty() {
            shared.progress();
        }
        let state = &mut shared.links[self.index];
        state.events.drain(..).for_each(&mut *sink);
        state.notes.drain(|note| sink(Event::Note(note)));
        state.failure.clone().map_or(Ok(()), Err)
    }

    fn tend(&mut self, now: Duration) -> Result<()> {
        self.check(now).inspect_err(|_| lock(&self.shared).links[self.index].has_timed_out = true)
    }

    fn poll_close(&mut self) -> bool {
        lock(&self.shared).poll_close(self.index)
    }
}
