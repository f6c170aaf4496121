//! Passes each call to the inner link, or for GPU memory to the copies on either side of it.

use crate::Key;
use crate::inbound::Inbound;
use crate::outbound::Outbound;
use std::time::Duration;
use weft_core::Result;
use weft_core::fabric::{Event, Link, Posted, Put, Readiness, Span, Target, WireCounts};
use weft_core::staging::Stageable;

/// A link of a [`Staged`](crate::Staged) fabric.
pub struct StagedLink<L> {
    /// First, so that it is dropped before the blocks that it may read.
    inner: L,
    outbound: Outbound,
    /// From the first GPU buffer that is exposed.
    inbound: Option<Inbound>,
    /// The flushes to report at the next poll.
    flushes: Vec<u32>,
}

impl<L> StagedLink<L> {
    pub(crate) fn new(inner: L) -> Self {
        Self { inner, outbound: Outbound::default(), inbound: None, flushes: Vec::new() }
    }

    fn is_idle(&self) -> bool {
        let is_receiving = self.inbound.as_ref().is_some_and(|inbound| !inbound.is_idle());
        self.outbound.is_empty() && !is_receiving && self.flushes.is_empty()
    }
}

// SAFETY: the inner link keeps these promises for host memory. GPU memory is touched only by
// transfers, which end before their put is reported, and are cancelled or awaited when they are
// dropped. A copy in keeps the last word of each line behind the rest.
unsafe impl<L: Stageable> Link for StagedLink<L> {
    type Key = Key<L::Key>;

    #[inline]
    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        self.inner.tell(note)
    }

    unsafe fn expose(&mut self, slot: u8, buffer: Span<'_, Self::Key>) -> Result<Target> {
        let Span { address, len, kind, key } = buffer;
        // SAFETY: the buffer and its key stay valid until it is withdrawn or the link is dropped, and
        // the copier is the one for its registration.
        unsafe {
            match key {
                Key::Host(key) => self.inner.expose(slot, Span { address, len, kind, key }),
                Key::Gpu(copier) => {
                    let inbound = self.inbound.get_or_insert_with(Inbound::new);
                    let placer = inbound.expose(slot, address, len, copier.clone());
                    self.inner.expose_staged(slot, len, placer)
                }
            }
        }
    }

    fn withdraw(&mut self, slot: u8) {
        self.inner.withdraw(slot);
        if let Some(inbound) = &mut self.inbound {
            inbound.withdraw(slot);
        }
    }

    #[inline]
    unsafe fn put(&mut self, put: Put<'_, Self::Key>) -> Result<Posted> {
        let Put { op, source: Span { address, len, kind, key }, target, offset, stamp } = put;
        // SAFETY: the source and its key stay valid until the put is sent and has landed, or the
        // link is dropped, and the copier is the one for its registration.
        unsafe {
            match key {
                Key::Host(key) => {
                    let source = Span { address, len, kind, key };
                    self.inner.put(Put { op, source, target, offset, stamp })
                }
                Key::Gpu(copier) => self.outbound.add(&put, copier.clone()?),
            }
        }
    }

    /// A put is reported landed only once the GPU sees it.
    unsafe fn flush(&mut self, op: u32, _: Span<'_, Self::Key>) -> Result<Posted> {
        self.flushes.push(op);
        Ok(Posted::Yes)
    }

    #[inline]
    fn push(&mut self) -> Result<bool> {
        self.inner.push()
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        let Self { inner, outbound, inbound, flushes } = self;
        // SAFETY: `inner` is dropped before `outbound`, which hears its events below.
        let advanced = unsafe { outbound.advance(inner) };
        let polled = inner.poll(&mut |event| {
            match event {
                Event::Sent(op) => outbound.handle_sent(op),
                Event::Landed { stamp, .. }
                    if inbound.as_mut().is_some_and(|inbound| inbound.handle_landed(stamp)) =>
                {
                    return;
                }
                _ => {}
            }
            sink(event);
        });
        let copied = inbound.as_mut().map_or(Ok(()), |inbound| inbound.poll(sink));
        flushes.drain(..).for_each(|op| sink(Event::Flushed(op)));
        advanced.and(copied).and(polled)
    }

    fn tend(&mut self, now: Duration) -> Result<()> {
        self.inner.tend(now)
    }

    fn arm(&mut self) -> Readiness<'_> {
        self.inner.arm()
    }

    fn is_quiet(&self) -> bool {
        self.is_idle() && self.inner.is_quiet()
    }

    fn is_delivered(&self) -> bool {
        self.inner.is_delivered()
    }

    fn poll_close(&mut self) -> bool {
        let inbound = self.inbound.as_mut().is_none_or(Inbound::poll_close);
        let outbound = self.outbound.poll_close();
        self.inner.poll_close() && inbound && outbound
    }

    #[inline]
    fn least_round_trip(&self) -> Option<Duration> {
        self.inner.least_round_trip()
    }

    fn has_copied_puts(&self) -> bool {
        self.inner.has_copied_puts()
    }

    fn wants_puts(&self) -> bool {
        self.inner.wants_puts()
    }

    fn acknowledged_bytes(&self) -> Option<u64> {
        self.inner.acknowledged_bytes()
    }

    fn bytes_read(&self) -> u64 {
        self.inner.bytes_read()
    }

    fn retransmits(&self) -> u64 {
        self.inner.retransmits()
    }

    fn wire_counts(&self) -> WireCounts {
        self.inner.wire_counts()
    }
}
