//! GPU buffers over a fabric that reaches only host memory.
//!
//! Each put of GPU memory is copied to or from the host by a [`Copier`]. Host memory passes straight
//! through, and the wire is the inner fabric's, so the peer need not stage anything itself.

mod inbound;
mod link;
mod outbound;

pub use link::StagedLink;

use weft_core::fabric::{Address, Fabric, Reach, Readiness, Span, Tuning};
use weft_core::settings::Declaration;
use weft_core::staging::Stageable;
use weft_core::{Device, DeviceId, Env, Memory, MemoryKind, Qos, Report, Result};
use weft_cuda::{Copier, Driver};

/// `F`, whose devices also take GPU memory if this host has a usable CUDA driver. All memory must be
/// registered. It costs no thread, pinned memory or GPU memory until GPU memory is sent or received.
pub struct Staged<F> {
    inner: F,
    devices: Vec<Device>,
}

/// A registration with a [`Staged`] fabric.
pub enum Key<K> {
    /// The inner fabric's.
    Host(K),
    /// What reaches the memory, or why nothing does. That fails only a put: while the fabric is a
    /// spare, the memory may never need it.
    Gpu(Result<&'static Copier>),
}

impl<F: Fabric<Link: Stageable>> Staged<F> {
    /// Wraps an open fabric. This loads the CUDA driver, and makes no context.
    pub fn new(inner: F) -> Self {
        let has_gpu = Driver::probe_with_copies().is_ok();
        let mut devices = inner.devices().to_vec();
        for device in &mut devices {
            // A dma-buf comes with the memory's address, which is all that a copy needs.
            device.cuda = has_gpu;
            device.dmabuf = has_gpu;
        }
        Self { inner, devices }
    }

    /// The fabric that carries the bytes.
    pub fn inner(&self) -> &F {
        &self.inner
    }
}

impl<F: Fabric<Link: Stageable>> Fabric for Staged<F> {
    const NAME: &'static str = F::NAME;
    const SETTINGS: &'static [Declaration] = F::SETTINGS;

    type Key = Key<F::Key>;
    type Listener = F::Listener;
    type Dial = F::Dial;
    type Link = StagedLink<F::Link>;

    fn name(&self) -> &'static str {
        self.inner.name()
    }

    fn open(env: &Env, report: &mut Report) -> Result<Self> {
        F::open(env, report).map(Self::new)
    }

    fn open_as_fallback(env: &Env, report: &mut Report) -> Result<Self> {
        F::open_as_fallback(env, report).map(Self::new)
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn tuning(&self) -> Tuning {
        self.inner.tuning()
    }

    fn listen(&self, device: DeviceId) -> Result<(F::Listener, Address)> {
        self.inner.listen(device)
    }

    fn poll_accept(&self, listener: &mut F::Listener) -> Result<Option<Self::Link>> {
        Ok(self.inner.poll_accept(listener)?.map(StagedLink::new))
    }

    fn arm_listener<'a>(&self, listener: &'a mut F::Listener) -> Readiness<'a> {
        self.inner.arm_listener(listener)
    }

    fn dial(&self, device: DeviceId, peer: &Address, qos: Qos) -> Result<F::Dial> {
        self.inner.dial(device, peer, qos)
    }

    fn poll_dial(&self, dial: &mut F::Dial) -> Result<Option<Self::Link>> {
        Ok(self.inner.poll_dial(dial)?.map(StagedLink::new))
    }

    fn awaits_peer(&self, dial: &F::Dial) -> bool {
        self.inner.awaits_peer(dial)
    }

    /// A put is reported landed only once the GPU sees it. What a closing link still writes has not
    /// been reported, and shows by the time that it is closed.
    unsafe fn flush_device(&self, _: DeviceId, _: Span<'_, Self::Key>) -> bool {
        true
    }

    unsafe fn register(&self, device: DeviceId, memory: Memory<'_>) -> Result<Self::Key> {
        match memory.kind {
            // SAFETY: the memory stays mapped as long as the outer key, which holds the inner one.
            MemoryKind::Host => unsafe { self.inner.register(device, memory) }.map(Key::Host),
            MemoryKind::Cuda => Ok(Key::Gpu(Copier::for_memory(memory.address))),
        }
    }

    /// A key of GPU memory holds none of it.
    fn shares_keys_with_parts(&self) -> bool {
        self.inner.shares_keys_with_parts()
    }

    fn reach(&self, device: DeviceId, peer: &Address) -> Reach {
        self.inner.reach(device, peer)
    }

    fn describe(&self, peer: &Address) -> String {
        self.inner.describe(peer)
    }
}
