//! An open domain, and the memory that is registered with it.

use crate::api::{Object, call};
use crate::compat::{FI_MR_DMABUF, Grown, fi_mr_dmabuf};
use crate::offer::Offer;
use crate::orphans::Sockets;
use crate::rdm::RdmEndpoint;
use crate::shared_receive;
use crate::sys::*;
use slab::Slab;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::{mem, ptr};
use weft_core::fabric::Target;
use weft_core::{CloseOnFork, Context, Memory, MemoryKind, Result, error, random_bytes};
use weft_cuda::cudarc::driver::sys as cuda;
use weft_loader::keeping_signals;
use weft_mux::{Buffer, Region, Transfer};

const KEY_ATTEMPTS: usize = 64;

/// A range of memory, with all that it takes to register it again with a new endpoint.
struct Range {
    /// `None` if the provider needs no registration, or while there is no endpoint.
    mr: Option<Object<fid_mr>>,
    address: usize,
    len: usize,
    /// The number of its GPU.
    gpu: Option<c_int>,
    /// A forked child that kept the descriptor would keep the GPU's memory allocated.
    dmabuf: Option<(CloseOnFork<OwnedFd>, u64)>,
}

/// The domain goes before its fabric.
type Objects = (Object<fid_domain>, Object<fid_fabric>);

pub struct Domain {
    // Each field depends on those after it.
    ranges: Slab<Range>,
    /// `None` from a [`close`](Self::close) until the next endpoint needs them.
    objects: Option<Objects>,
    pub offer: Offer,
    /// The offer as the library is given it back, for the domain and its endpoints.
    pub terms: Offer,
    pub transfer: Transfer,
}

impl Domain {
    pub fn new(offer: &Offer, transfer: Transfer) -> Result<Self> {
        Ok(Self {
            ranges: Slab::new(),
            objects: None,
            offer: offer.duplicate()?,
            terms: shared_receive::terms(offer)?,
            transfer,
        })
    }

    /// Opens the library's domain, if it is closed.
    pub fn open(&mut self) -> Result<*mut fid_domain> {
        if let Some((domain, _)) = &self.objects {
            return Ok(domain.raw());
        }
        let (api, offer, none) = (self.offer.api, &self.offer, ptr::null_mut());
        // SAFETY: the offer is the library's own, and both objects start with a `fid`. A provider
        // may load its device's library here.
        let objects: Result<Objects> = keeping_signals(|| unsafe {
            let attributes = offer.info().fabric_attr;
            let fabric = api.open("fi_fabric", |new| (api.fabric)(attributes, new, none))?;
            let domain = api.open("fi_domain", |new| {
                call!(fabric.raw(), ops.domain(fabric.raw(), self.terms.raw(), new, none))
            })?;
            Ok((domain, fabric))
        });
        let objects = objects.map_err(|cause| shared_receive::explain(offer, cause))?;
        Ok(self.objects.insert(objects).0.raw())
    }

    /// With no `endpoint`, the provider hears of the memory at the next [`bind`](Self::bind).
    ///
    /// # Safety
    /// The memory must stay mapped until it is deregistered.
    pub unsafe fn register(
        &mut self,
        memory: Memory<'_>,
        endpoint: Option<&Object<fid_ep>>,
    ) -> Result<Region> {
        let keep = |fd: BorrowedFd<'_>| CloseOnFork::open(|| fd.try_clone_to_owned());
        let dmabuf = memory.dmabuf.filter(|_| self.offer.takes_dmabuf());
        let dmabuf = dmabuf.map(|dmabuf| keep(dmabuf.fd).map(|fd| (fd, dmabuf.offset)));
        let mut range = Range {
            mr: None,
            address: memory.address.expose_provenance(),
            len: memory.len,
            gpu: (memory.kind == MemoryKind::Cuda).then(|| gpu_of(memory.address)).transpose()?,
            dmabuf: dmabuf.transpose().context(|| "cannot keep a dma-buf")?,
        };
        if let Some(endpoint) = endpoint {
            range.mr = self.open_mr(&range, endpoint)?;
        }
        Ok(Region(self.ranges.insert(range)))
    }

    pub fn deregister(&mut self, region: Region) {
        self.ranges.try_remove(region.0);
    }

    /// Closes `endpoint`, and all that it was opened on.
    ///
    /// With the remote keys gone, no write from before can land through a later endpoint that
    /// happens to get the same address. The domain must go because the socket providers leave
    /// half-accepted connections in it, which point to the closed endpoint and crash the next poll.
    pub fn close(&mut self, endpoint: RdmEndpoint) {
        let is_over_sockets = matches!(&*self.offer.core(), "tcp" | "net");
        let address = endpoint.address().ok().filter(|_| is_over_sockets);
        let sockets = address.map(|address| Sockets::at(&address)).unwrap_or_default();
        // Registrations that are bound to it would keep it from closing.
        let still_open = self.offer.has_mr_mode(FI_MR_ENDPOINT).then_some(endpoint);
        self.ranges.iter_mut().for_each(|(_, range)| range.mr = None);
        drop(still_open);
        if self.objects.take().is_some_and(|(domain, _fabric)| domain.close()) {
            // SAFETY: the endpoint held their port when they were listed, and a domain closes only
            // after all that was opened on it.
            unsafe { sockets.close_remaining() };
        }
    }

    /// Registers what [`close`](Self::close) has closed, and what has come since.
    pub fn bind(&mut self, endpoint: &Object<fid_ep>) -> Result<()> {
        let closed = self.ranges.iter_mut().filter(|(_, range)| range.mr.is_none());
        for index in closed.map(|(index, _)| index).collect::<Vec<_>>() {
            self.ranges[index].mr = self.open_mr(&self.ranges[index], endpoint)?;
        }
        Ok(())
    }

    fn open_mr(&self, range: &Range, endpoint: &Object<fid_ep>) -> Result<Option<Object<fid_mr>>> {
        let (api, rma) = (self.offer.api, self.transfer == Transfer::Rma);
        if !rma && range.gpu.is_none() && !self.offer.has_mr_mode(FI_MR_LOCAL) {
            return Ok(None);
        }
        let (start, len) = (ptr::with_exposed_provenance_mut::<c_void>(range.address), range.len);
        let whole = iovec { iov_base: start, iov_len: len };
        let dmabuf = range.dmabuf.as_ref().map(|(fd, offset)| fi_mr_dmabuf {
            fd: fd.as_raw_fd(),
            offset: *offset,
            len,
            base_addr: start.wrapping_byte_sub(*offset as usize),
        });
        let for_writes = if rma { FI_WRITE | FI_REMOTE_WRITE } else { 0 };
        // A flush reads GPU memory into a buffer of the endpoint's.
        let for_flushes = if range.gpu.is_some() { FI_REMOTE_READ } else { FI_READ };
        // SAFETY: all zeros are valid attributes, and what they point to outlives the calls. The
        // range is mapped, as `register` was promised.
        unsafe {
            let mut attributes = Grown::new(fi_mr_attr {
                mr_iov: dmabuf.as_ref().map_or(&raw const whole, |it| ptr::from_ref(it).cast()),
                iov_count: 1,
                access: (FI_SEND | FI_RECV | for_writes | for_flushes).into(),
                iface: if range.gpu.is_some() { FI_HMEM_CUDA } else { FI_HMEM_SYSTEM },
                ..mem::zeroed()
            });
            attributes.0.device.cuda = range.gpu.unwrap_or(0);
            if !self.offer.has_mr_mode(FI_MR_PROV_KEY) {
                attributes.0.requested_key = self.random_key()?;
            }
            let (domain, _) = self.objects.as_ref().expect("an endpoint is open on it");
            let flags = if dmabuf.is_some() { FI_MR_DMABUF } else { 0 };
            let mr = api.open("fi_mr_regattr", |new| {
                call!(domain.raw(), mr.regattr(domain.fid(), attributes.as_mut_ptr(), flags, new))
            })?;
            if self.offer.has_mr_mode(FI_MR_ENDPOINT) {
                api.check("fi_mr_bind", call!(mr.fid(), ops.bind(mr.fid(), endpoint.fid(), 0)))?;
                let enabled =
                    call!(mr.fid(), ops.control(mr.fid(), FI_ENABLE as _, ptr::null_mut()));
                api.check("fi_mr_enable", enabled)?;
            }
            Ok(Some(mr))
        }
    }

    /// A key that no other range has. It admits any peer's writes, so it is not one to be guessed.
    ///
    /// It is never small either. To a key below 100, or to one of its own first hundred, `cxi`
    /// sends a short write inside the command, and may copy it there with CUDA.
    fn random_key(&self) -> Result<u64> {
        let bits = 8 * self.offer.domain().mr_key_size.clamp(1, 8) - 1;
        let is_taken = |key| {
            self.ranges
                .iter()
                .any(|(index, _)| self.mr(Region(index)).is_some_and(|it| it.key == key))
        };
        for _ in 0..KEY_ATTEMPTS {
            let key = (u64::from_le_bytes(random_bytes()?) | 1 << 63) >> (64 - bits);
            if !is_taken(key) {
                return Ok(key);
            }
        }
        Err(error!(System, "the provider's keys are too short for so many registrations"))
    }

    #[inline]
    fn mr(&self, region: Region) -> Option<&fid_mr> {
        // SAFETY: it is open, and does not change once it is enabled.
        self.ranges[region.0].mr.as_ref().map(|mr| unsafe { &*mr.raw() })
    }

    #[inline]
    pub fn descriptor(&self, region: Region) -> *mut c_void {
        self.mr(region).map_or(ptr::null_mut(), |mr| mr.mem_desc)
    }

    pub fn target(&self, buffer: Buffer) -> Target {
        let by_address = self.offer.has_mr_mode(FI_MR_VIRT_ADDR);
        let origin = if by_address { 0 } else { self.ranges[buffer.region.0].address };
        let key = self.mr(buffer.region).map_or(0, |mr| mr.key);
        Target { address: (buffer.address.addr() - origin) as u64, key }
    }
}

fn gpu_of(address: *mut u8) -> Result<c_int> {
    let (mut gpu, ordinal) = (0, cuda::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    // SAFETY: GPU memory is offered only once the driver is found, and this attribute is an `int`.
    let status =
        unsafe { cuda::cuPointerGetAttribute((&raw mut gpu).cast(), ordinal, address.addr() as _) };
    weft_cuda::check("cuPointerGetAttribute", status).map(|()| gpu)
}
