//! A plugin's comm, with its requests numbered.

use crate::plugin::Session;
use crate::table::{Group, Raw, Table, call, narrow, slot};
use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::ptr::{NonNull, null_mut, without_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};
use weft_abi as abi;
use weft_core::transport::{Buffer, Connection, MAX_GROUP, Receiver, Region, Request, Sender};
use weft_core::{Memory, MemoryKind, Result, error};

/// Stands for a null mhandle, which many host-only plugins return.
static NO_MHANDLE: u8 = 0;
/// What a dirty request slot holds. No plugin could hand it out.
const STALE_REQUEST: Raw = without_provenance_mut(usize::MAX - 6);
/// What `done` and `sizes` hold until the plugin writes them.
const UNWRITTEN: c_int = c_int::MIN;

#[derive(Default)]
struct Slot {
    /// The plugin's request, or null when the slot is free.
    request: AtomicPtr<std::ffi::c_void>,
    messages: AtomicUsize,
}

/// One end of a connection. One thread at a time posts and tests, so the atomics need no ordering.
pub struct End<const SENDS: bool> {
    session: Arc<Session>,
    comm: Raw,
    slots: [Slot; Request::LIMIT],
    next: AtomicUsize,
}

// SAFETY: NCCL, too, registers on one thread while another moves data.
unsafe impl<const SENDS: bool> Send for End<SENDS> {}
// SAFETY: plugins allow registration on one thread while another moves data on the same comm.
unsafe impl<const SENDS: bool> Sync for End<SENDS> {}

impl<const SENDS: bool> End<SENDS> {
    pub fn new(session: Arc<Session>, comm: Raw) -> Self {
        let slots = std::array::from_fn(|_| Slot::default());
        Self { session, comm, slots, next: AtomicUsize::new(0) }
    }

    #[inline]
    fn free_slot(&self) -> Option<usize> {
        let next = self.next.load(Relaxed);
        (next..next + Request::LIMIT)
            .map(|index| index % Request::LIMIT)
            .find(|&index| self.slots[index].request.load(Relaxed).is_null())
    }

    /// Numbers the request that `call` stored, if it stored one.
    #[inline]
    fn keep(&self, index: usize, call: &str, raw: Raw, messages: usize) -> Result<Option<Request>> {
        if raw == STALE_REQUEST {
            return Err(error!(Internal, "{call} returned without storing a request or NULL"));
        }
        if raw.is_null() {
            return Ok(None);
        }
        self.slots[index].request.store(raw, Relaxed);
        self.slots[index].messages.store(messages, Relaxed);
        self.next.store(index + 1, Relaxed);
        Ok(Some(Request(index as u16)))
    }

    fn request_slot(&self) -> Raw {
        if self.session.quirks.dirty_outputs { STALE_REQUEST } else { null_mut() }
    }
}

fn mhandle(region: Option<Region>) -> Raw {
    let real = region.filter(|region| region.0 != NonNull::from(&NO_MHANDLE).cast());
    real.map_or(null_mut(), |region| region.0.as_ptr())
}

/// Fills `group` in place: returning it would copy it for every receive.
#[inline]
fn fill(group: &mut Group, buffers: &[Buffer]) -> Result<()> {
    let count = buffers.len();
    if !(1..=MAX_GROUP).contains(&count) {
        return Err(error!(Argument, "a group holds 1 to {MAX_GROUP} buffers, not {count}"));
    }
    group.count = count as c_int;
    for (index, buffer) in buffers.iter().enumerate() {
        group.data[index] = buffer.address.cast();
        group.sizes[index] = buffer.len;
        group.narrow_sizes[index] = narrow(buffer.len)?;
        group.tags[index] = buffer.tag;
        group.mhandles[index] = mhandle(buffer.region);
    }
    Ok(())
}

impl<const SENDS: bool> Connection for End<SENDS> {
    unsafe fn register(&self, memory: Memory<'_>) -> Result<Region> {
        let kind = match memory.kind {
            MemoryKind::Host => abi::PTR_HOST,
            MemoryKind::Cuda => abi::PTR_CUDA,
        };
        let (table, address, len) = (&self.session.table, memory.address.cast(), memory.len);
        let mut raw = null_mut();
        // SAFETY: the comm is open, and the caller keeps the memory mapped.
        unsafe {
            match memory.dmabuf {
                None => raw = table.register(self.comm, address, len, kind)?,
                Some(dmabuf) => {
                    let (offset, fd) = (dmabuf.offset, dmabuf.fd.as_raw_fd());
                    let register = slot!(table, reg_mr_dma_buf);
                    let comm = self.comm;
                    call!("regMrDmaBuf", register, comm, address, len, kind, offset, fd, &mut raw)?;
                }
            }
        }
        Ok(Region(NonNull::new(raw).unwrap_or(NonNull::from(&NO_MHANDLE).cast())))
    }

    unsafe fn deregister(&self, region: Region) -> Result<()> {
        let deregister = slot!(&self.session.table, dereg_mr);
        // SAFETY: the comm is open, and the caller passes one of its live regions.
        unsafe { call!("deregMr", deregister, self.comm, mhandle(Some(region))) }
    }

    fn test(&self, request: Request, sizes: &mut [usize; MAX_GROUP]) -> Result<Option<usize>> {
        let slot = self.slots.get(usize::from(request.0));
        let Some(slot) = slot.filter(|slot| !slot.request.load(Relaxed).is_null()) else {
            return Err(error!(Argument, "{request:?} is not in flight"));
        };
        let (raw, messages) = (slot.request.load(Relaxed), slot.messages.load(Relaxed));
        let quirks = self.session.quirks;
        let mut done = if quirks.dirty_outputs { UNWRITTEN } else { 0 };
        let mut stored = [UNWRITTEN; 2 * MAX_GROUP];
        let wanted = messages > 0 && !quirks.null_sizes;
        let output = if wanted { stored.as_mut_ptr() } else { null_mut() };
        // SAFETY: the request is in flight, and the pointers are to locals.
        unsafe { call!("test", slot!(&self.session.table, test), raw, &mut done, output) }?;
        if done == UNWRITTEN {
            return Err(error!(Internal, "test returned without storing `done`"));
        }
        if done == 0 {
            return Ok(None);
        }
        slot.request.store(null_mut(), Relaxed);
        if SENDS && quirks.dirty_outputs && stored[1..].iter().any(|&size| size != UNWRITTEN) {
            return Err(error!(Internal, "test stored several sizes for a send, which has one"));
        }
        for (size, &stored) in sizes.iter_mut().zip(&stored[..messages]) {
            if stored != UNWRITTEN {
                *size = stored.cast_unsigned() as usize;
            }
        }
        Ok(Some(messages))
    }
}

impl Sender for End<true> {
    unsafe fn send(&self, buffer: &Buffer) -> Result<Option<Request>> {
        let Some(index) = self.free_slot() else { return Ok(None) };
        let (data, mhandle) = ((buffer.address.cast(), buffer.len), mhandle(buffer.region));
        let mut raw = self.request_slot();
        // SAFETY: the comm is open, and the caller lends the buffer.
        unsafe { self.session.table.send(self.comm, data, buffer.tag, mhandle, &mut raw) }?;
        self.keep(index, "isend", raw, 1)
    }
}

impl Receiver for End<false> {
    unsafe fn receive(&self, group: &[Buffer]) -> Result<Option<Request>> {
        let Some(index) = self.free_slot() else { return Ok(None) };
        let Session { table, version, quirks, .. } = &*self.session;
        let mut raw = self.request_slot();
        if quirks.optional_completion && *version >= 9 && group.len() == 1 {
            raw = without_provenance_mut(abi::OPTIONAL_RECV_COMPLETION);
        }
        let mut arrays = Group::default();
        fill(&mut arrays, group)?;
        // SAFETY: the comm is open, and the caller lends the buffers.
        unsafe { table.receive(self.comm, &mut arrays, &mut raw) }?;
        self.keep(index, "irecv", raw, group.len())
    }

    unsafe fn flush(&self, group: &[Buffer]) -> Result<Option<Request>> {
        // Declining is not open to a flush: `None` would say that it is done.
        let index = self.free_slot().ok_or_else(|| error!(Usage, "too many requests in flight"))?;
        let mut arrays = Group::default();
        fill(&mut arrays, group)?;
        let Group { count, mut data, mut narrow_sizes, mut mhandles, .. } = arrays;
        let (data, sizes) = (data.as_mut_ptr(), narrow_sizes.as_mut_ptr());
        let (flush, mut raw) = (slot!(&self.session.table, iflush), null_mut());
        // SAFETY: the comm is open, and the caller lends the buffers.
        unsafe {
            call!("iflush", flush, self.comm, count, data, sizes, mhandles.as_mut_ptr(), &mut raw)?;
        }
        self.keep(index, "iflush", raw, 0)
    }
}

impl<const SENDS: bool> Drop for End<SENDS> {
    fn drop(&mut self) {
        let table = &self.session.table;
        // SAFETY: the comm is open, and is not used again.
        self.session.closed(unsafe {
            match SENDS {
                true => call!("closeSend", slot!(table, close_send), self.comm),
                false => call!("closeRecv", slot!(table, close_recv), self.comm),
            }
        });
    }
}
