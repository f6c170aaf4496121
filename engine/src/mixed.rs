//! Two fabrics as one, so that the rails of a peer may be of either.

use std::time::Duration;
use weft_core::fabric::{
    Address, Event, Fabric, Link, Posted, Put, Reach, Readiness, Span, Target, Tuning,
};
use weft_core::{Device, DeviceId, Env, Memory, Qos, Report, Result, error};

/// A fabric with the devices of `A`, and then those of `B`. Either may be a `Mixed` itself.
///
/// A rail joins two devices of one fabric. Striping and failover go across all rails, so a message
/// may begin on one fabric and finish on the other. All memory must be registered.
pub struct Mixed<A, B> {
    first: A,
    second: B,
    devices: Vec<Device>,
}

/// A key, listener, dial or link of one of a [`Mixed`]'s two fabrics.
pub enum Either<A, B> {
    /// Of the first.
    First(A),
    /// Of the second.
    Second(B),
}

use Either::{First, Second};

/// Evaluates `$body` on whichever of the two `$either` holds.
macro_rules! on_either {
    ($either:expr, $inner:pat => $body:expr) => {
        match $either {
            First($inner) => $body,
            Second($inner) => $body,
        }
    };
}

/// The first byte of an address, which says whose the rest is.
const FIRST_TAG: u8 = 0;
const SECOND_TAG: u8 = 1;

fn tag(tag: u8, address: &Address) -> Result<Address> {
    Address::new(&[&[tag], address.bytes()].concat())
}

fn untag(address: &Address) -> Option<Either<Address, Address>> {
    match address.bytes() {
        [FIRST_TAG, rest @ ..] => Address::new(rest).ok().map(First),
        [SECOND_TAG, rest @ ..] => Address::new(rest).ok().map(Second),
        _ => None,
    }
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
    /// Joins two open fabrics. Their devices' names must differ.
    pub fn new(first: A, second: B) -> Self {
        Self { devices: [first.devices(), second.devices()].concat(), first, second }
    }

    /// The device's id in its own fabric.
    fn locate(&self, device: DeviceId) -> Either<DeviceId, DeviceId> {
        device.checked_sub(self.first.devices().len()).map_or(First(device), Second)
    }
}

impl<A: Fabric, B: Fabric> Fabric for Mixed<A, B> {
    const NAME: &'static str = "mixed";

    type Key = Either<A::Key, B::Key>;
    type Listener = Either<A::Listener, B::Listener>;
    type Dial = Either<A::Dial, B::Dial>;
    type Link = Either<A::Link, B::Link>;

    fn open(env: &Env, report: &mut Report) -> Result<Self> {
        Ok(Self::new(A::open(env, report)?, B::open(env, report)?))
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// A message may be replayed on any rail, and its pieces are fixed when it is taken. So these
    /// suit the first fabric, within what the second can carry.
    fn tuning(&self) -> Tuning {
        let (mut tuning, second) = (self.first.tuning(), self.second.tuning());
        tuning.eager_limit = tuning.eager_limit.min(second.eager_limit);
        tuning.piece_bytes = tuning.piece_bytes.min(second.piece_bytes);
        tuning.min_timeout = tuning.min_timeout.max(second.min_timeout);
        tuning
    }

    fn listen(&self, device: DeviceId) -> Result<(Self::Listener, Address)> {
        match self.locate(device) {
            First(device) => {
                let (listener, address) = self.first.listen(device)?;
                Ok((First(listener), tag(FIRST_TAG, &address)?))
            }
            Second(device) => {
                let (listener, address) = self.second.listen(device)?;
                Ok((Second(listener), tag(SECOND_TAG, &address)?))
            }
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
        match (self.locate(device), untag(peer)) {
            (First(device), Some(First(peer))) => self.first.dial(device, &peer, qos).map(First),
            (Second(device), Some(Second(peer))) => {
                self.second.dial(device, &peer, qos).map(Second)
            }
            _ => Err(error!(Remote, "the peer's address is of another fabric")),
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
        match (self.locate(device), untag(peer)) {
            (First(device), Some(First(peer))) => self.first.reach(device, &peer),
            (Second(device), Some(Second(peer))) => self.second.reach(device, &peer),
            _ => Reach::Never,
        }
    }

    fn describe(&self, peer: &Address) -> String {
        match untag(peer) {
            Some(First(peer)) => self.first.describe(&peer),
            Some(Second(peer)) => self.second.describe(&peer),
            None => "an unreadable address".into(),
        }
    }
}

// SAFETY: it does nothing but pass each call to a link that keeps the same promises.
unsafe impl<A: Link, B: Link> Link for Either<A, B> {
    type Key = Either<A::Key, B::Key>;

    #[inline]
    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        on_either!(self, link => link.tell(note))
    }

    unsafe fn expose(&mut self, slot: u8, buffer: Span<'_, Self::Key>) -> Result<Target> {
        // SAFETY: the inner key is part of the outer one, so both stay valid as long as the buffer.
        unsafe {
            match self {
                First(link) => link.expose(slot, first_span(buffer)),
                Second(link) => link.expose(slot, second_span(buffer)),
            }
        }
    }

    fn withdraw(&mut self, slot: u8) {
        on_either!(self, link => link.withdraw(slot));
    }

    unsafe fn put(&mut self, put: Put<'_, Self::Key>) -> Result<Posted> {
        let Put { op, source, target, offset, stamp } = put;
        // SAFETY: the inner key is part of the outer one, so both stay valid as long as the source.
        unsafe {
            match self {
                First(link) => {
                    link.put(Put { op, source: first_span(source), target, offset, stamp })
                }
                Second(link) => {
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

    #[inline]
    fn push(&mut self) -> Result<bool> {
        on_either!(self, link => link.push())
    }

    #[inline]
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

    fn retransmits(&self) -> u64 {
        on_either!(self, link => link.retransmits())
    }
}
