//! The registration cache. An entry lives exactly as long as its leases, because a freed address
//! may be mapped again to other pages. Only equal ranges share an entry: a lease of a part could
//! outlive the mapping of the whole, and NCCL registers the same pools over and over anyway.

use crate::flow::{Loan, MAX_MESSAGE};
use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};
use weft_core::fabric::{Fabric, Span};
use weft_core::transport::{Buffer, Region};
use weft_core::{Context, DeviceId, DmaBuf, ErrorKind, Memory, MemoryKind, Result, error, lock};

/// Whether it is GPU memory, its first address and its end.
type Range = (bool, usize, usize);

struct Registration<K> {
    /// One for each device, made when that device first needs it.
    keys: Box<[OnceLock<K>]>,
    range: Range,
    kind: MemoryKind,
    /// Our own descriptor and the offset, for devices that register later.
    dmabuf: Option<(OwnedFd, u64)>,
}

impl<K> Registration<K> {
    #[inline]
    fn covers(&self, address: usize, len: usize) -> bool {
        let (_, start, end) = self.range;
        start <= address && address <= end && len <= end - address
    }

    #[inline]
    fn key<F: Fabric<Key = K>>(&self, fabric: &F, device: DeviceId) -> Result<&K> {
        self.keys[device].get().map_or_else(|| self.register(fabric, device), Ok)
    }

    #[cold]
    fn register<F: Fabric<Key = K>>(&self, fabric: &F, device: DeviceId) -> Result<&K> {
        let (_, start, end) = self.range;
        let memory = Memory {
            address: std::ptr::with_exposed_provenance_mut(start),
            len: end - start,
            kind: self.kind,
            dmabuf: self
                .dmabuf
                .as_ref()
                .map(|(fd, offset)| DmaBuf { fd: fd.as_fd(), offset: *offset }),
        };
        // SAFETY: the memory stays mapped while any lease lives, and the key goes with the last.
        let key = unsafe { fabric.register(device, memory) }?;
        Ok(self.keys[device].get_or_init(|| key))
    }
}

/// One call of `register`. Its address is the caller's [`Region`].
pub struct Lease<K> {
    registration: Arc<Registration<K>>,
}

impl<K> Lease<K> {
    pub fn region(&self) -> Region {
        Region(NonNull::from(self).cast())
    }

    /// Whether a request that holds `loan` must end before this lease does.
    pub fn backs(&self, loan: &Loan) -> bool {
        let (_, start, end) = self.registration.range;
        match loan.region {
            Some(region) => region == self.region(),
            None => loan.len > 0 && loan.address < end && start < loan.address + loan.len as usize,
        }
    }

    /// # Safety
    /// `region` must name a lease with keys of this type that lives for `'a`.
    #[inline]
    unsafe fn named<'a>(region: Region) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { region.0.cast().as_ref() }
    }
}

pub struct Registry<K>(Mutex<HashMap<Range, Arc<Registration<K>>>>);

impl<K> Default for Registry<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K> Registry<K> {
    /// Registers `memory` with each of `devices` now, and with others when they need it.
    ///
    /// # Safety
    /// The memory must stay mapped until the lease is released.
    pub unsafe fn lease<F: Fabric<Key = K>>(
        &self,
        fabric: &F,
        devices: &[DeviceId],
        memory: Memory<'_>,
    ) -> Result<Box<Lease<K>>> {
        let (start, on_gpu) = (memory.address.expose_provenance(), memory.kind == MemoryKind::Cuda);
        let end = start.checked_add(memory.len);
        let end = end.ok_or_else(|| error!(Argument, "cannot register {} bytes", memory.len))?;
        let mut all = devices.iter().map(|&device| &fabric.devices()[device]);
        if let Some(device) = all.find(|device| on_gpu && !device.reaches_gpu()) {
            return Err(error!(Usage, "{} reaches host memory only, not GPU memory", device.name));
        }
        let mut entries = lock(&self.0);
        let registration = match entries.get(&(on_gpu, start, end)) {
            Some(entry) => Arc::clone(entry),
            None => {
                let duplicate = |dmabuf: DmaBuf<'_>| {
                    let fd = dmabuf.fd.try_clone_to_owned().context(|| "cannot keep a dma-buf")?;
                    Result::<_>::Ok((fd, dmabuf.offset))
                };
                Arc::new(Registration {
                    keys: fabric.devices().iter().map(|_| OnceLock::new()).collect(),
                    range: (on_gpu, start, end),
                    kind: memory.kind,
                    dmabuf: memory.dmabuf.map(duplicate).transpose()?,
                })
            }
        };
        for &device in devices.iter().filter(|_| memory.len > 0) {
            match registration.key(fabric, device) {
                // It is out of service, and is asked again if a link ever opens on it.
                Err(error) if error.kind() == ErrorKind::Remote => {}
                key => _ = key?,
            }
        }
        entries.insert(registration.range, Arc::clone(&registration));
        Ok(Box::new(Lease { registration }))
    }

    /// No link may still use the lease.
    pub fn release(&self, lease: Lease<K>) {
        let mut entries = lock(&self.0);
        let range = lease.registration.range;
        // Counts change only under the lock. Two are this lease's and the cache's own.
        if Arc::strong_count(&lease.registration) == 2 {
            entries.remove(&range);
        }
        drop(lease);
    }
}

/// Checks a caller's buffer against its registration.
///
/// # Safety
/// The buffer's region, if it has one, must name a live lease of this fabric.
#[inline]
pub unsafe fn borrow<F: Fabric>(fabric: &F, buffer: &Buffer, len: usize) -> Result<Loan> {
    if len > MAX_MESSAGE {
        return Err(error!(
            Argument,
            "a message of {len} bytes exceeds the limit of {MAX_MESSAGE}"
        ));
    }
    let address = buffer.address.expose_provenance();
    let mut loan = Loan { address, len: len as u32, ..Loan::NONE };
    if len == 0 {
        return Ok(loan);
    }
    // SAFETY: the caller's promise.
    let registration =
        buffer.region.map(|region| &unsafe { Lease::<F::Key>::named(region) }.registration);
    match registration.filter(|registration| registration.covers(address, len)) {
        Some(registration) => (loan.kind, loan.region) = (registration.kind, buffer.region),
        None if address != 0 && fabric.universal_key().is_some() => {}
        None => {
            return Err(error!(
                Argument,
                "the {len} bytes at {address:#x} lie outside their registration; register them first"
            ));
        }
    }
    Ok(loan)
}

/// The part of `loan` from `offset`, with its key for `device`.
///
/// # Safety
/// The loan must come from [`borrow`], and its lease must live for `'a`.
#[inline]
pub unsafe fn span<'a, F: Fabric>(
    fabric: &'a F,
    device: DeviceId,
    loan: &Loan,
    (offset, len): (usize, usize),
) -> Result<Span<'a, F::Key>> {
    let key = match loan.region {
        // SAFETY: the caller's promise.
        Some(region) => unsafe { Lease::named(region) }.registration.key(fabric, device)?,
        None => fabric.universal_key().expect("`borrow` required a key"),
    };
    Ok(Span { address: loan.pointer().wrapping_add(offset), len, kind: loan.kind, key })
}
