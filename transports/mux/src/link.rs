//! The engine's handle on one of a hub's links.

use crate::frame::{Frame, Name};
use crate::hub::Hub;
use crate::watch::{Signs, Step, Watch};
use crate::{Buffer, Plan, Port, Region, SharedHub};
use std::sync::MutexGuard;
use std::time::Duration;
use weft_core::fabric::{Event, Link, Posted, Put, Span, Target};
use weft_core::{Memory, Result, error, lock};

const ASK: &[u8] = b"?";
const ANSWER: &[u8] = b"!";
/// Writes of this end's have finished. The peer's library does not tell it so, and the frames that
/// do can wait for seconds behind further writes.
const WROTE: &[u8] = b"+";

/// A registration with one hub.
pub struct Key<P: Port> {
    hub: SharedHub<P>,
    region: Region,
}

impl<P: Port> Key<P> {
    /// # Safety
    /// The memory must stay mapped until the key is dropped.
    pub(crate) unsafe fn new(hub: SharedHub<P>, memory: Memory<'_>) -> Result<Self> {
        // SAFETY: the memory stays mapped until `drop` deregisters it.
        let region = unsafe { lock(&hub).port.register(memory) }?;
        Ok(Self { hub, region })
    }
}

impl<P: Port> Drop for Key<P> {
    fn drop(&mut self) {
        lock(&self.hub).deregister(self.region);
    }
}

#[inline]
fn buffer<P: Port>(span: Span<'_, Key<P>>) -> Buffer {
    Buffer { address: span.address, len: span.len, kind: span.kind, region: span.key.region }
}

/// A link on the port `P`, with a side channel `S`.
pub struct MuxLink<P: Port, S: Link> {
    hub: SharedHub<P>,
    index: usize,
    /// `None` once the peer has hung up.
    side: Option<S>,
    watch: Watch,
    /// The peer asks only once, so an answer that finds no room must be kept.
    owes_answer: bool,
    /// The count of finished writes at the last [`WROTE`].
    reported_writes: u32,
}

impl<P: Port, S: Link> MuxLink<P, S> {
    /// Also returns what the other end needs: the port's address, and the link's name there.
    pub(crate) fn new(
        shared: &SharedHub<P>,
        mut hub: MutexGuard<'_, Hub<P>>,
        side: S,
        plan: &Plan,
        accepted: bool,
    ) -> Result<(Self, Vec<u8>, Name)> {
        let (address, name) = (hub.port.address()?, hub.add(accepted)?);
        let link = Self {
            hub: SharedHub::clone(shared),
            index: name.index as usize,
            side: Some(side),
            watch: Watch::new(plan.patience),
            owes_answer: false,
            reported_writes: 0,
        };
        Ok((link, address, name))
    }

    pub(crate) fn side(&mut self) -> &mut S {
        self.side.as_mut().expect("only an open link serves its side channel")
    }

    pub(crate) fn join(&mut self, address: &[u8], remote: Name) -> Result<()> {
        lock(&self.hub).join(self.index, address, remote)
    }

    pub(crate) fn ping(&mut self) {
        lock(&self.hub).ping(self.index);
    }

    pub(crate) fn replace_flow(&mut self) {
        lock(&self.hub).replace_flow(self.index);
    }

    /// Advances the hub, for a link that the engine does not poll yet.
    pub(crate) fn poll_signs(&mut self) -> Result<Signs> {
        let mut hub = lock(&self.hub);
        hub.progress();
        hub.channels[self.index].failure.clone().map_or(Ok(()), Err)?;
        Ok(hub.signs_of_life(self.index))
    }

    fn serve_side(&mut self) {
        let Some(side) = &mut self.side else { return };
        let mut wrote = false;
        let polled = side.poll(&mut |event| match event {
            Event::Note(ASK) => self.owes_answer = true,
            Event::Note(ANSWER) => self.watch.on_answer(),
            Event::Note(WROTE) => wrote = true,
            _ => {}
        });
        if polled.is_err() {
            self.side = None;
            return self.watch.on_hang_up();
        }
        let mut hub = lock(&self.hub);
        if wrote {
            hub.on_writes_reported(self.index);
        }
        let writes = hub.finished_writes(self.index);
        drop(hub);
        // A failure to say either shows in the next poll.
        if self.owes_answer {
            self.owes_answer = matches!(say(side, ANSWER), Ok(Posted::Busy));
        }
        if std::mem::replace(&mut self.reported_writes, writes) != writes {
            let _ = say(side, WROTE);
        }
    }

    fn check(&mut self, now: Duration) -> Result<()> {
        self.serve_side();
        let signs = lock(&self.hub).signs_of_life(self.index);
        match (self.watch.look(now, signs), &mut self.side) {
            (Step::Ping, _) => self.ping(),
            (Step::Ask, Some(side)) => match say(side, ASK) {
                Ok(Posted::Busy) => self.watch.ask_again(),
                // A failure shows in the next poll.
                Ok(Posted::Yes) | Err(_) => lock(&self.hub).on_silence(),
            },
            (Step::Probe, Some(side)) => side.tend(now)?,
            (Step::HungUp, _) => {
                return Err(error!(Remote, "the peer has exited, or has dropped the link"));
            }
            (Step::FlushStalled, _) => {
                return Err(error!(System, "the NIC did not finish a flush of GPU memory"));
            }
            (Step::Unheard(silence), _) => {
                self.replace_flow();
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

pub fn say(side: &mut impl Link, note: &[u8]) -> Result<Posted> {
    let posted = side.tell(note)?;
    side.push().map(|_| posted)
}

impl<P: Port, S: Link> Drop for MuxLink<P, S> {
    fn drop(&mut self) {
        lock(&self.hub).remove(self.index);
    }
}

// SAFETY: `Hub::remove` returns only when the port holds none of the link's buffers and the peer
// can write none. The hub itself fills host buffers that the GPU may poll, and devices claim GPU
// memory only under the rule in `gpu`.
unsafe impl<P: Port, S: Link> Link for MuxLink<P, S> {
    type Key = Key<P>;

    #[inline]
    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        let mut hub = lock(&self.hub);
        if hub.channels[self.index].is_busy() {
            return Ok(Posted::Busy);
        }
        hub.send(self.index, Frame::Note(note));
        Ok(Posted::Yes)
    }

    #[inline]
    unsafe fn expose(&mut self, slot: u8, span: Span<'_, Key<P>>) -> Result<Target> {
        // SAFETY: the buffer stays valid until the slot is withdrawn, or `drop` removes the link.
        unsafe { lock(&self.hub).expose(self.index, slot, buffer(span)) }
    }

    #[inline]
    fn withdraw(&mut self, slot: u8) {
        lock(&self.hub).withdraw(self.index, slot);
    }

    #[inline]
    unsafe fn put(&mut self, put: Put<'_, Key<P>>) -> Result<Posted> {
        let mut hub = lock(&self.hub);
        if hub.channels[self.index].is_busy() {
            return Ok(Posted::Busy);
        }
        let Put { op, source, target, offset, stamp } = put;
        // SAFETY: the source stays valid until it is reported sent, or `drop` removes the link.
        unsafe { hub.put(self.index, (op, stamp), buffer(source), (target, offset)) };
        Ok(Posted::Yes)
    }

    unsafe fn flush(&mut self, op: u32, last: Span<'_, Key<P>>) -> Result<Posted> {
        let mut hub = lock(&self.hub);
        if hub.channels[self.index].failure.is_some() {
            return Ok(Posted::Busy);
        }
        // SAFETY: the buffer stays valid until it is reported flushed, or `drop` removes the link.
        unsafe { hub.flush(self.index, op, buffer(last)) };
        Ok(Posted::Yes)
    }

    #[inline]
    fn push(&mut self) -> Result<bool> {
        let channel = &lock(&self.hub).channels[self.index];
        Ok(channel.messages == 0 && channel.failure.is_none())
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        let mut hub = lock(&self.hub);
        let channel = &hub.channels[self.index];
        // Another link's poll may have brought news already, and progress can cost a system call.
        if channel.notes.is_empty() && channel.events.is_empty() {
            hub.progress();
        }
        let channel = &mut hub.channels[self.index];
        channel.events.drain(..).for_each(&mut *sink);
        channel.notes.drain(|note| sink(Event::Note(note)));
        channel.failure.clone().map_or(Ok(()), Err)
    }

    fn tend(&mut self, now: Duration) -> Result<()> {
        self.check(now).inspect_err(|_| lock(&self.hub).channels[self.index].is_unheard = true)
    }

    fn poll_close(&mut self) -> bool {
        lock(&self.hub).poll_close(self.index)
    }
}
