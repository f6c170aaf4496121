//! An open domain, and the memory that is registered with it.

use crate::api::{Object, call};
use crate::later::{FI_MR_DMABUF, Grown, fi_mr_dmabuf};
use crate::offer::Offer;
use crate::sys::*;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::{mem, ptr};
use weft_core::fabric::Target;
use weft_core::{Context, Memory, MemoryKind, Result, random_bytes};
use weft_cuda::cudarc::driver::sys as cuda;
use weft_loader::keeping_signals;
use weft_mux::{Buffer, Region, Slab, Transfer};

/// A range of memory, with all that it takes to register it again with a new endpoint.
struct Range {
    /// `None` if the provider needs no registration, or while there is no endpoint to bind it to.
    mr: Option<Object<fid_mr>>,
    address: usize,
    len: usize,
    /// The number of its GPU.
    gpu: Option<c_int>,
    dmabuf: Option<(OwnedFd, u64)>,
}

pub struct Domain {
    // Each field depends on those after it.
    ranges: Slab<Range>,
    pub object: Object<fid_domain>,
    _fabric: Object<fid_fabric>,
    pub offer: Offer,
    pub transfer: Transfer,
}

impl Domain {
    pub fn open(offer: &Offer, transfer: Transfer) -> Result<Self> {
        let (api, offer, none) = (offer.api, offer.duplicate()?, ptr::null_mut());
        // SAFETY: the offer is the library's own, and both objects start with a `fid`. A provider
        // may load its device's library here.
        keeping_signals(|| unsafe {
            let attributes = offer.info().fabric_attr;
            let fabric = api.open("fi_fabric", |new| (api.fabric)(attributes, new, none))?;
            let object = api.open("fi_domain", |new| {
                call!(fabric.raw(), ops.domain(fabric.raw(), offer.raw(), new, none))
            })?;
            Ok(Self { ranges: Slab::with_capacity(0), object, _fabric: fabric, offer, transfer })
        })
    }

    /// # Safety
    /// The memory must stay mapped until it is deregistered.
    pub unsafe fn register(
        &mut self,
        memory: Memory<'_>,
        endpoint: &Object<fid_ep>,
    ) -> Result<Region> {
        let keep = |fd: std::os::fd::BorrowedFd<'_>| fd.try_clone_to_owned();
        let dmabuf = memory.dmabuf.map(|dmabuf| keep(dmabuf.fd).map(|fd| (fd, dmabuf.offset)));
        let mut range = Range {
            mr: None,
            address: memory.address.expose_provenance(),
            len: memory.len,
            gpu: (memory.kind == MemoryKind::Cuda).then(|| gpu_of(memory.address)).transpose()?,
            dmabuf: dmabuf.transpose().context(|| "cannot keep a dma-buf")?,
        };
        range.mr = self.open_mr(&range, endpoint)?;
        Ok(Region(self.ranges.insert(range)))
    }

    pub fn deregister(&mut self, region: Region) {
        self.ranges.remove(region.0);
    }

    /// Closes the registrations that would keep the endpoint from closing.
    pub fn unbind(&mut self) {
        if self.offer.has_mr_mode(FI_MR_ENDPOINT) {
            self.ranges.iter_mut().for_each(|(_, range)| range.mr = None);
        }
    }

    /// Undoes [`unbind`](Self::unbind).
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
        let key_bytes = self.offer.domain().mr_key_size.clamp(1, 8);
        // SAFETY: all zeros are valid attributes, and what they point to outlives the calls. The
        // range is mapped, as `register` was promised.
        unsafe {
            let mut attributes = Grown::new(fi_mr_attr {
                mr_iov: dmabuf.as_ref().map_or(&raw const whole, |it| ptr::from_ref(it).cast()),
                iov_count: 1,
                access: (FI_SEND | FI_RECV | if rma { FI_WRITE | FI_REMOTE_WRITE } else { 0 })
                    .into(),
                iface: if range.gpu.is_some() { FI_HMEM_CUDA } else { FI_HMEM_SYSTEM },
                ..mem::zeroed()
            });
            attributes.0.device.cuda = range.gpu.unwrap_or(0);
            if !self.offer.has_mr_mode(FI_MR_PROV_KEY) {
                // A key admits any peer's writes, so it is not one to be guessed.
                attributes.0.requested_key =
                    u64::from_le_bytes(random_bytes()?) >> (65 - 8 * key_bytes);
            }
            let (domain, flags) = (&self.object, if dmabuf.is_some() { FI_MR_DMABUF } else { 0 });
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
