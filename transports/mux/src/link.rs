//! The engine's handle on one of a hub's links.

use crate::frame::{Frame, Name};
use crate::hub::Hub;
use crate::watch::{Step, Watch};
use crate::{Buffer, Plan, Port, Region, SharedHub, gpu};
use std::thread;
use std::time::{Duration, Instant};
use weft_core::fabric::{Event, Fabric, Link, Posted, Put, Span, Target};
use weft_core::{Memory, Result, error, lock};
use weft_tcp::Tcp;

pub type Side = <Tcp as Fabric>::Link;

const ASK: &[u8] = b"?";
const ANSWER: &[u8] = b"!";

/// How long a dropped link waits for the transfers that are under way. An idle peer looks at its
/// links ten times a second.
const DRAIN: Duration = Duration::from_millis(500);
/// How long it waits for anything that needs no answer.
const MOMENT: Duration = Duration::from_millis(20);

/// A registration with one hub.
pub struct Key<P: Port> {
    hub: SharedHub<P>,
    region: Region,
}

impl<P: Port> Key<P> {
    /// # Safety
    /// The memory must stay mapped until the key is dropped.
    pub(crate) unsafe fn new(hub: SharedHub<P>, memory: Memory<'_>) -> Result<Self> {
        // SAFETY: the caller's promise.
        let region = unsafe { lock(&hub).port.register(memory) }?;
        Ok(Self { hub, region })
    }
}

impl<P: Port> Drop for Key<P> {
    fn drop(&mut self) {
        lock(&self.hub).port.deregister(self.region);
    }
}

#[inline]
fn buffer<P: Port>(span: Span<'_, Key<P>>) -> Buffer {
    Buffer { address: span.address, len: span.len, kind: span.kind, region: span.key.region }
}

pub struct MuxLink<P: Port> {
    hub: SharedHub<P>,
    index: usize,
    /// `None` once the peer has hung up. It closes only after this end is fenced.
    side: Option<Side>,
    watch: Watch,
    writes_gpu: bool,
}

impl<P: Port> MuxLink<P> {
    /// Also returns what the other end needs: the port's address, and the link's name there.
    pub(crate) fn new(
        shared: &SharedHub<P>,
        side: Side,
        plan: &Plan,
        accepted: bool,
    ) -> Result<(Self, Vec<u8>, Name)> {
        let mut hub = lock(shared);
        let (address, name) = (hub.port.address()?, hub.add(accepted)?);
        let link = Self {
            hub: SharedHub::clone(shared),
            index: name.index as usize,
            side: Some(side),
            watch: Watch::new(plan.patience),
            writes_gpu: plan.writes_gpu,
        };
        Ok((link, address, name))
    }

    pub(crate) fn side(&mut self) -> &mut Side {
        self.side.as_mut().expect("only `tend` hangs up")
    }

    pub(crate) fn join(&mut self, address: &[u8], remote: Name) -> Result<()> {
        lock(&self.hub).join(self.index, address, remote)
    }

    pub(crate) fn ping(&mut self) {
        lock(&self.hub).ping(self.index);
    }

    /// Whether anything has come from the other end.
    pub(crate) fn poll_heard(&mut self) -> Result<bool> {
        let mut hub = lock(&self.hub);
        hub.progress();
        let channel = &hub.channels[self.index];
        channel.failure.clone().map_or(Ok(channel.heard > 0), Err)
    }

    fn serve_side(&mut self) {
        let Some(side) = &mut self.side else { return };
        let mut asked = false;
        let polled = side.poll(&mut |event| match event {
            Event::Note(ASK) => asked = true,
            Event::Note(ANSWER) => self.watch.on_answer(),
            _ => {}
        });
        if polled.is_err() {
            self.side = None;
            self.watch.on_hang_up();
        } else if asked {
            // A failure shows in the next poll.
            let _ = say(side, ANSWER);
        }
    }

    /// Advances the hub until `done`, for at most `limit`. Other links carry on meanwhile.
    fn wait(&self, limit: Duration, done: impl Fn(&Hub<P>) -> bool) -> bool {
        let start = Instant::now();
        loop {
            // The last look comes after the deadline, in case this thread was not running.
            let (late, mut hub) = (start.elapsed() > limit, lock(&self.hub));
            if !done(&hub) {
                hub.progress();
            }
            if done(&hub) || late {
                return done(&hub);
            }
            drop(hub);
            // On a crowded host a yield would give up most of the wait.
            thread::sleep(Duration::from_micros(50));
        }
    }
}

pub fn say(side: &mut Side, note: &[u8]) -> Result<()> {
    side.tell(note).and_then(|_| side.push()).map(drop)
}

impl<P: Port> Drop for MuxLink<P> {
    fn drop(&mut self) {
        let link = self.index;
        let mut hub = lock(&self.hub);
        hub.close(link);
        let patience =
            if hub.stalled(link).is_some_and(|stalled| *stalled) { MOMENT } else { DRAIN };
        drop(hub);
        let drained = self.wait(patience, |hub| !hub.is_moving(link));
        // A peer hangs up only when it has exited or is fenced, so it writes nothing more.
        self.serve_side();

        let mut hub = lock(&self.hub);
        if let Some(stalled) = hub.stalled(link) {
            *stalled |= !drained;
        }
        let writable = self.side.is_some() && hub.is_writable(link);
        hub.cancel(link);
        drop(hub);
        if writable || !self.wait(MOMENT, |hub| !hub.holds_buffers(link)) {
            let cause = "the endpoint was reopened to abort a stalled transfer on another link";
            lock(&self.hub).reset(&error!(System, "{cause}"));
        }
        // The last notes should leave, unless nobody is there to read them.
        self.wait(MOMENT, |hub| {
            let channel = &hub.channels[link];
            channel.messages == 0 || channel.heard == 0 || self.side.is_none()
        });
        lock(&self.hub).remove(link);
    }
}

// SAFETY: `drop` returns only when the port holds none of the link's buffers and the peer can
// write none. Devices claim GPU memory only under the rule in `gpu`, which covers the lines.
unsafe impl<P: Port> Link for MuxLink<P> {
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
        // SAFETY: the caller's promise.
        Ok(unsafe { lock(&self.hub).expose(self.index, slot, buffer(span)) })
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
        // SAFETY: the caller's promise.
        unsafe { hub.put(self.index, (op, stamp), buffer(source), (target, offset)) };
        Ok(Posted::Yes)
    }

    unsafe fn flush(&mut self, op: u32, _: Span<'_, Key<P>>) -> Result<Posted> {
        if self.writes_gpu {
            gpu::flush()?;
        }
        lock(&self.hub).channels[self.index].events.push(Event::Flushed(op));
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
        self.serve_side();
        let signs = lock(&self.hub).signs_of_life(self.index, self.side.is_none());
        match (self.watch.look(now, signs)?, &mut self.side) {
            (Step::Ping, _) => self.ping(),
            (Step::Ask, Some(side)) => _ = say(side, ASK),
            (Step::Probe, Some(side)) => side.tend(now)?,
            _ => {}
        }
        Ok(())
    }
}
