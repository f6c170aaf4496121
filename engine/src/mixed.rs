//! A fabric and its fallback as one, so that the rails of a peer may be of either.

use std::time::Duration;
use weft_core::fabric::{
    Address, Event, Fabric, Fallback, Link, Posted, Put, Reach, Readiness, Span, Target, Tuning,
    WireCounts,
};
use weft_core::{Device, DeviceId, Env, Memory, MemoryKind, Qos, Report, Result, Verdict, error};

/// The fabric `A`, with `B` for the peers that `A` does not reach, and for as long as it does not.
///
/// The caller sees only the name and the devices of `A`. The peer may have both fabrics or either
/// one alone. A rail joins two devices of one fabric, and a message may begin on one fabric and
/// finish on the other. All memory must be registered.
pub struct Mixed<A, B> {
    first: A,
    second: B,
    devices: Vec<Device>,
}

/// A key, listener, dial or link of one of a [`Mixed`]'s two fabrics.
// A tag of its own is tested in one instruction. One hidden in a spare value takes several.
#[repr(u8)]
pub enum Either<A, B> {
    /// Of the first.
    First(A),
    /// Of the second.
    Second(B),
}

use Either::{First, Second};

/// Marks the second fabric's branch, so that the first's keeps the registers and the straight line.
#[cold]
#[inline]
fn seldom() {}

/// Evaluates `$body` on whichever of the two `$either` holds.
macro_rules! on_either {
    ($either:expr, $inner:pat => $body:expr) => {
        match $either {
            First($inner) => $body,
            Second($inner) => {
                seldom();
                $body
            }
        }
    };
}

#[inline]
fn first_span<'a, A, B>(span: Span<'a, Either<A, B>>) -> Span<'a, A> {
    let First(key) = span.key else { unreachable!("a span has the key of its link's device") };
    Span { address: span.address, len: span.len, kind: span.kind, key }
}

#[inline]
fn second_span<'a, A, B>(span: Span<'a, Either<A, B>>) -> Span<'a, B> {
    let Second(key) = span.key else { unreachable!("a span has the key of its link's device") };
    Span { address: span.address, len: span.len, kind: span.kind, key }
}

impl<A: Fabric, B: Fabric> Mixed<A, B> {
    /// Joins two open fabrics.
    ///
    /// # Panics
    /// If they have the same name, which is how a peer tells their addresses apart.
    pub fn new(first: A, second: B) -> Self {
        assert_ne!(first.name(), second.name());
        let mut devices = first.devices().to_vec();
        for mut device in second.devices().iter().cloned() {
            // Counters and messages know a device only by its name.
            if devices.iter().any(|other| other.name == device.name) {
                device.name = format!("{}-{}", device.name, second.name());
            }
            devices.push(device);
        }
        Self { first, second, devices }
    }

    /// The device's id in its own fabric.
    fn locate(&self, device: DeviceId) -> Either<DeviceId, DeviceId> {
        device.checked_sub(self.first.devices().len()).map_or(First(device), Second)
    }
}

impl<A: Fabric, B: Fabric> Fabric for Mixed<A, B> {
    const NAME: &'static str = A::NAME;

    type Key = Either<A::Key, B::Key>;
    type Listener = Either<A::Listener, B::Listener>;
    type Dial = Either<A::Dial, B::Dial>;
    type Link = Either<A::Link, B::Link>;

    fn name(&self) -> &'static str {
        self.first.name()
    }

    /// Of the second fabric's findings, only new warnings reach `report`. The others would read as
    /// if it had been chosen.
    fn open(env: &Env, report: &mut Report) -> Result<Self> {
        let (first, mut findings) = (A::open(env, report)?, Report::default());
        let second = B::open_as_fallback(env, &mut findings)?;
        for finding in findings.findings() {
            if finding.verdict == Verdict::Warning && !report.findings().contains(finding) {
                report.add(finding.verdict, &finding.subject, &finding.reason).remedy =
                    finding.remedy.clone();
            }
        }
        Ok(Self::new(first, second))
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// That of the first fabric. A link takes a put of any length, but an eager message may be
    /// replayed on the second, and must fit its notes.
    fn tuning(&self) -> Tuning {
        let (mut tuning, second) = (self.first.tuning(), self.second.tuning());
        tuning.eager_limit = tuning.eager_limit.min(second.eager_limit);
        tuning.min_timeout = tuning.min_timeout.max(second.min_timeout);
        tuning
    }

    fn has_job_defaults(&self) -> bool {
        self.first.has_job_defaults()
    }

    fn fallback(&self) -> Option<Fallback> {
        Some(Fallback {
            name: self.second.name(),
            first_device: self.first.devices().len(),
            tuning: self.second.tuning(),
        })
    }

    fn listen(&self, device: DeviceId) -> Result<(Self::Listener, Address)> {
        match self.locate(device) {
            First(device) => self.first.listen(device).map(|(it, address)| (First(it), address)),
            Second(device) => self.second.listen(device).map(|(it, address)| (Second(it), address)),
        }
    }

    fn poll_accept(&self, listener: &mut Self::Listener) -> Result<Option<Self::Link>> {
        Ok(match listener {
            First(listener) => self.first.poll_accept(listener)?.map(First),
            Second(listener) => self.second.poll_accept(listener)?.map(Second),
        })
    }

    fn arm_listener<'a>(&self, listener: &'a mut Self::Listener) -> Readiness<'a> {
        match listener {
            First(listener) => self.first.arm_listener(listener),
            Second(listener) => self.second.arm_listener(listener),
        }
    }

    fn dial(&self, device: DeviceId, peer: &Address, qos: Qos) -> Result<Self::Dial> {
        match self.locate(device) {
            First(device) => self.first.dial(device, peer, qos).map(First),
            Second(device) => self.second.dial(device, peer, qos).map(Second),
        }
    }

    fn poll_dial(&self, dial: &mut Self::Dial) -> Result<Option<Self::Link>> {
        Ok(match dial {
            First(dial) => self.first.poll_dial(dial)?.map(First),
            Second(dial) => self.second.poll_dial(dial)?.map(Second),
        })
    }

    fn awaits_peer(&self, dial: &Self::Dial) -> bool {
        match dial {
            First(dial) => self.first.awaits_peer(dial),
            Second(dial) => self.second.awaits_peer(dial),
        }
    }

    unsafe fn flush_device(&self, device: DeviceId, last: Span<'_, Self::Key>) -> bool {
        // SAFETY: `last` is registered with `device`, which is this device of its own fabric.
        unsafe {
            match self.locate(device) {
                First(device) => self.first.flush_device(device, first_span(last)),
                Second(device) => self.second.flush_device(device, second_span(last)),
            }
        }
    }

    fn flush_closed_links(&self) -> Result<()> {
        self.first.flush_closed_links().and(self.second.flush_closed_links())
    }

    unsafe fn register(&self, device: DeviceId, memory: Memory<'_>) -> Result<Self::Key> {
        // A fabric that needs no keys would not notice, and its CPU would touch the GPU's addresses.
        if memory.kind == MemoryKind::Cuda && !self.devices[device].reaches_gpu() {
            let name = &self.devices[device].name;
            return Err(error!(Usage, "{name} reaches host memory only, not GPU memory"));
        }
        // SAFETY: the memory stays mapped as long as the outer key, which holds the inner one. Parts
        // share keys only if both fabrics allow it.
        unsafe {
            match self.locate(device) {
                First(device) => self.first.register(device, memory).map(First),
                Second(device) => self.second.register(device, memory).map(Second),
            }
        }
    }

    fn shares_keys_with_parts(&self) -> bool {
        self.first.shares_keys_with_parts() && self.second.shares_keys_with_parts()
    }

    fn reach(&self, device: DeviceId, peer: &Address) -> Reach {
        match self.locate(device) {
            First(device) => self.first.reach(device, peer),
            Second(device) => self.second.reach(device, peer),
        }
    }

    fn describe(&self, peer: &Address) -> String {
        self.first.describe(peer)
    }

    fn describe_from(&self, device: DeviceId, peer: &Address) -> String {
        match self.locate(device) {
            First(_) => self.first.describe(peer),
            Second(_) => self.second.describe(peer),
        }
    }
}

// SAFETY: it does nothing but pass each call to a link that keeps the same promises.
unsafe impl<A: Link, B: Link> Link for Either<A, B> {
    type Key = Either<A::Key, B::Key>;

    #[inline(always)]
    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        on_either!(self, link => link.tell(note))
    }

    #[inline(always)]
    unsafe fn expose(&mut self, slot: u8, buffer: Span<'_, Self::Key>) -> Result<Target> {
        // SAFETY: the inner key is part of the outer one, so both stay valid as long as the buffer.
        unsafe {
            match self {
                First(link) => link.expose(slot, first_span(buffer)),
                Second(link) => {
                    seldom();
                    link.expose(slot, second_span(buffer))
                }
            }
        }
    }

    #[inline(always)]
    fn withdraw(&mut self, slot: u8) {
        on_either!(self, link => link.withdraw(slot));
    }

    #[inline(always)]
    unsafe fn put(&mut self, put: Put<'_, Self::Key>) -> Result<Posted> {
        let Put { op, source, target, offset, stamp } = put;
        // SAFETY: the inner key is part of the outer one, so both stay valid as long as the source.
        unsafe {
            match self {
                First(link) => {
                    link.put(Put { op, source: first_span(source), target, offset, stamp })
                }
                Second(link) => {
                    seldom();
                    link.put(Put { op, source: second_span(source), target, offset, stamp })
                }
            }
        }
    }

    unsafe fn flush(&mut self, op: u32, last: Span<'_, Self::Key>) -> Result<Posted> {
        // SAFETY: the inner key is part of the outer one, so both stay valid as long as `last`.
        unsafe {
            match self {
                First(link) => link.flush(op, first_span(last)),
                Second(link) => link.flush(op, second_span(last)),
            }
        }
    }

    #[inline(always)]
    fn push(&mut self) -> Result<bool> {
        on_either!(self, link => link.push())
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        on_either!(self, link => link.poll(sink))
    }

    fn tend(&mut self, now: Duration) -> Result<()> {
        on_either!(self, link => link.tend(now))
    }

    fn arm(&mut self) -> Readiness<'_> {
        on_either!(self, link => link.arm())
    }

    fn is_quiet(&self) -> bool {
        on_either!(self, link => link.is_quiet())
    }

    fn is_delivered(&self) -> bool {
        on_either!(self, link => link.is_delivered())
    }

    fn poll_close(&mut self) -> bool {
        on_either!(self, link => link.poll_close())
    }

    fn least_round_trip(&self) -> Option<Duration> {
        on_either!(self, link => link.least_round_trip())
    }

    fn has_copied_puts(&self) -> bool {
        on_either!(self, link => link.has_copied_puts())
    }

    fn wants_puts(&self) -> bool {
        on_either!(self, link => link.wants_puts())
    }

    fn acknowledged_bytes(&self) -> Option<u64> {
        on_either!(self, link => link.acknowledged_bytes())
    }

    fn bytes_read(&self) -> u64 {
        on_either!(self, link => link.bytes_read())
    }

    fn retransmits(&self) -> u64 {
        on_either!(self, link => link.retransmits())
    }

    fn wire_counts(&self) -> WireCounts {
        on_either!(self, link => link.wire_counts())
    }
}
