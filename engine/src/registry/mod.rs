//! The registration cache. It serves a range only while the caller has exactly that range
//! registered, because that alone promises that it is still mapped to the same pages.
//!
//! Equal ranges share an entry. Where the fabric allows it, a part of a registered range borrows
//! the keys of the whole. If the whole is deregistered first, it leaves the cache, and each part
//! gets keys of its own for new requests. The old keys stay, for requests that are under way, until
//! the last part goes.

#[cfg(test)]
mod tests;

use crate::buffer::{MAX_MESSAGE, UserBuffer};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};
use weft_core::fabric::{Fabric, Span};
use weft_core::transport::{Buffer, Region};
use weft_core::{
    CloseOnFork, Context, DeviceId, DmaBuf, ErrorKind, Memory, MemoryKind, Result, error, lock,
};

/// How many of the wholes that start before a range are tried. They rarely overlap, and a miss
/// costs only a registration.
const WHOLES_TRIED: usize = 16;

/// Ranges share keys only if they come the same way, which can decide the NIC's path to them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Source {
    is_on_gpu: bool,
    is_dmabuf: bool,
}

/// With its first address and its end.
type Range = (Source, usize, usize);

struct Registration<K> {
    /// One for each device, made when that device first needs it.
    keys: Box<[OnceLock<K>]>,
    range: Range,
    kind: MemoryKind,
    /// Our own descriptor and the offset, for devices that register later. In a forked child it
    /// would keep the GPU's memory allocated.
    dmabuf: Option<(CloseOnFork<OwnedFd>, u64)>,
    /// What this is a part of. Its memory may be gone, so it is never registered through here.
    whole: Option<Arc<Self>>,
}

impl<K> Registration<K> {
    #[inline]
    fn covers(&self, address: usize, len: usize) -> bool {
        let (_, start, end) = self.range;
        start <= address && address <= end && len <= end - address
    }

    #[inline]
    fn key<F: Fabric<Key = K>>(&self, fabric: &F, device: DeviceId) -> Result<&K> {
        self.keys[device].get().map_or_else(|| self.borrow_or_register(fabric, device), Ok)
    }

    fn key_of_whole(&self, device: DeviceId) -> Option<&K> {
        self.whole.as_ref()?.keys[device].get()
    }

    #[cold]
    fn borrow_or_register<F: Fabric<Key = K>>(&self, fabric: &F, device: DeviceId) -> Result<&K> {
        self.key_of_whole(device).map_or_else(|| self.register(fabric, device), Ok)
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
                // RCCL passes one for GPU memory even to a device that claims only pointers.
                .filter(|_| self.kind == MemoryKind::Host || fabric.devices()[device].dmabuf)
                .map(|(fd, offset)| DmaBuf { fd: fd.as_fd(), offset: *offset }),
        };
        // SAFETY: the memory stays mapped while any reference lives. The key goes with the last, unless
        // the fabric lets parts keep it.
        let key = unsafe { fabric.register(device, memory) }?;
        Ok(self.keys[device].get_or_init(|| key))
    }

    /// Stops borrowing, since freeing the rest of a whole in GPU memory can revoke its keys.
    fn leave_whole<F: Fabric<Key = K>>(&self, fabric: &F) {
        for (device, own) in self.keys.iter().enumerate() {
            if own.get().is_none() && self.key_of_whole(device).is_some() {
                // If this fails, the borrowed key still names the part's own pages, or none.
                let _ = self.register(fabric, device);
            }
        }
    }
}

/// One call of `register`: a reference to a memory region. Its address is the caller's [`Region`].
pub struct MrRef<K> {
    registration: Arc<Registration<K>>,
}

impl<K> MrRef<K> {
    pub fn region(&self) -> Region {
        Region(NonNull::from(self).cast())
    }

    /// Whether a request that holds `buffer` must end before this reference does.
    pub fn backs(&self, buffer: &UserBuffer) -> bool {
        let (_, start, end) = self.registration.range;
        match buffer.region() {
            Some(region) => region == self.region(),
            None => {
                let address = buffer.pointer().addr();
                buffer.len() > 0 && address < end && start < address + buffer.len()
            }
        }
    }

    /// # Safety
    /// `region` must name a reference with keys of this type that lives for `'a`.
    #[inline]
    unsafe fn named<'a>(region: Region) -> &'a Self {
        // SAFETY: a region is the address of a boxed `MrRef`, which the caller says is alive.
        unsafe { region.0.cast().as_ref() }
    }
}

struct Entry<K> {
    registration: Arc<Registration<K>>,
    /// Of exactly this range. Never 0 once the entry's first reference is made.
    references: usize,
}

struct Cache<K> {
    entries: BTreeMap<Range, Entry<K>>,
    /// The entries that may lend their keys.
    wholes: BTreeSet<Range>,
}

impl<K> Cache<K> {
    fn whole_around(&self, (source, start, end): Range) -> Option<Arc<Registration<K>>> {
        let earlier = self.wholes.range((source, 0, 0)..=(source, start, usize::MAX)).rev();
        let whole =
            earlier.take(WHOLES_TRIED).find(|(.., whole_end)| start < end && end <= *whole_end)?;
        Some(Arc::clone(&self.entries[whole].registration))
    }

    fn parts_of(&self, whole: &Arc<Registration<K>>) -> impl Iterator<Item = &Registration<K>> {
        let (source, start, end) = whole.range;
        let within = self.entries.range((source, start, 0)..=(source, end, 0));
        within
            .map(|(_, entry)| &*entry.registration)
            .filter(|part| part.whole.as_ref().is_some_and(|its| Arc::ptr_eq(its, whole)))
    }
}

pub struct Registry<K>(Mutex<Cache<K>>);

impl<K> Default for Registry<K> {
    fn default() -> Self {
        Self(Cache { entries: BTreeMap::new(), wholes: BTreeSet::new() }.into())
    }
}

impl<K> Registry<K> {
    /// Registers `memory` with each of `devices` now, and with others when they need it.
    ///
    /// # Safety
    /// The memory must stay mapped until the reference is released.
    pub unsafe fn acquire<F: Fabric<Key = K>>(
        &self,
        fabric: &F,
        devices: &[DeviceId],
        memory: Memory<'_>,
    ) -> Result<Box<MrRef<K>>> {
        let (start, on_gpu) = (memory.address.expose_provenance(), memory.kind == MemoryKind::Cuda);
        let end = start.checked_add(memory.len);
        let end = end.ok_or_else(|| error!(Argument, "cannot register {} bytes", memory.len))?;
        let mut all = devices.iter().map(|&device| &fabric.devices()[device]);
        if let Some(device) = all.find(|device| on_gpu && !device.reaches_gpu()) {
            return Err(error!(Usage, "{} reaches host memory only, not GPU memory", device.name));
        }
        let range = (Source { is_on_gpu: on_gpu, is_dmabuf: memory.dmabuf.is_some() }, start, end);
        let mut cache = lock(&self.0);
        let registration = match cache.entries.get(&range) {
            Some(entry) => Arc::clone(&entry.registration),
            None => {
                let duplicate = |dmabuf: DmaBuf<'_>| {
                    let fd = CloseOnFork::open(|| dmabuf.fd.try_clone_to_owned());
                    Result::<_>::Ok((fd.context(|| "cannot keep a dma-buf")?, dmabuf.offset))
                };
                Arc::new(Registration {
                    keys: fabric.devices().iter().map(|_| OnceLock::new()).collect(),
                    range,
                    kind: memory.kind,
                    dmabuf: memory.dmabuf.map(duplicate).transpose()?,
                    whole: cache.whole_around(range),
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
        if fabric.shares_keys_with_parts() && registration.whole.is_none() {
            cache.wholes.insert(range);
        }
        let first = || Entry { registration: Arc::clone(&registration), references: 0 };
        cache.entries.entry(range).or_insert_with(first).references += 1;
        Ok(Box::new(MrRef { registration }))
    }

    /// No link may still use the reference.
    pub fn release<F: Fabric<Key = K>>(&self, fabric: &F, reference: MrRef<K>) {
        let mut cache = lock(&self.0);
        let range = reference.registration.range;
        let entry = cache.entries.get_mut(&range).expect("a reference keeps its entry");
        entry.references -= 1;
        if entry.references == 0 {
            cache.entries.remove(&range);
            if cache.wholes.remove(&range) {
                cache.parts_of(&reference.registration).for_each(|part| part.leave_whole(fabric));
            }
        }
        // Under the lock, so that the keys are gone when the last of two releases returns.
        drop(reference);
    }
}

/// Checks the first `len` bytes of a caller's buffer against its registration.
///
/// # Safety
/// The buffer's region, if it has one, must name a live [`MrRef`] of this fabric, and its memory
/// must meet the terms of [`UserBuffer::new`].
#[inline]
pub unsafe fn check<F: Fabric>(fabric: &F, buffer: &Buffer, len: usize) -> Result<UserBuffer> {
    if len > MAX_MESSAGE {
        return Err(error!(
            Argument,
            "a message of {len} bytes exceeds the limit of {MAX_MESSAGE}"
        ));
    }
    if len == 0 {
        return Ok(UserBuffer::EMPTY);
    }
    let address = buffer.address.expose_provenance();
    // SAFETY: the region names a live reference, which this call does not outlast.
    let registration =
        buffer.region.map(|region| &unsafe { MrRef::<F::Key>::named(region) }.registration);
    let (kind, region) = match registration.filter(|it| it.covers(address, len)) {
        Some(registration) => (registration.kind, buffer.region),
        None if address != 0 && fabric.universal_key().is_some() => (MemoryKind::Host, None),
        None => {
            return Err(error!(
                Argument,
                "the {len} bytes at {address:#x} lie outside their registration; register them first"
            ));
        }
    };
    // SAFETY: the caller vouches for the memory, and its registration gives its kind.
    Ok(unsafe { UserBuffer::new(address, len as u32, kind, region) })
}

/// The `part` of `buffer`, with its key for `device`.
///
/// # Safety
/// The buffer must come from [`check`], and its [`MrRef`] must live for `'a`.
#[inline]
pub unsafe fn span<'a, F: Fabric>(
    fabric: &'a F,
    device: DeviceId,
    buffer: &UserBuffer,
    part: std::ops::Range<usize>,
) -> Result<Span<'a, F::Key>> {
    let key = match buffer.region() {
        // SAFETY: `check` took the region from a reference of this fabric, which lives for `'a`.
        Some(region) => unsafe { MrRef::named(region) }.registration.key(fabric, device)?,
        None => fabric.universal_key().expect("`check` required a key"),
    };
    let address = buffer.pointer().wrapping_add(part.start);
    Ok(Span { address, len: part.end - part.start, kind: buffer.kind(), key })
}
