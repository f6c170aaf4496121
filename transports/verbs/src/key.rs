//! Memory registered with one device.

use crate::api::created;
use crate::data_direct::{DATA_DIRECT_ACCESS, DataDirect};
use crate::nic::Nic;
use crate::sys::*;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use weft_core::DmaBuf;

/// What the peer may do to memory that it is told of.
pub const WRITABLE: u32 = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

/// A registration. Dropping it deregisters.
pub struct Key {
    pub(crate) local: u32,
    pub(crate) remote: u32,
    region: NonNull<ibv_mr>,
    nic: Arc<Nic>,
}

// SAFETY: the region is only ever passed to `ibv_dereg_mr`, which any thread may call.
unsafe impl Send for Key {}
// SAFETY: a shared reference only reads the two keys, which never change.
unsafe impl Sync for Key {}

impl Key {
    /// Registers host memory, or GPU memory through the kernel module nvidia-peermem.
    ///
    /// # Safety
    /// The memory must stay mapped until the key is dropped.
    pub(crate) unsafe fn by_address(
        nic: &Arc<Nic>,
        (address, len): (*mut u8, usize),
        access: u32,
    ) -> io::Result<Self> {
        let (start, strict) = (address.cast(), access & !IBV_ACCESS_RELAXED_ORDERING);
        // SAFETY: `by_address` requires the range to outlive the key, and `nic` holds the domain
        // open.
        unsafe {
            let region = match nic.api.reg_mr_iova2.filter(|_| access != strict) {
                Some(register) => register(nic.pd(), start, len, address.addr() as u64, access),
                None => (nic.api.reg_mr)(nic.pd(), start, len, strict),
            };
            Self::adopt(nic, region)
        }
    }

    /// Registers the part of `dmabuf` that is mapped at `address`, with the card's own function or
    /// with its `data_direct` one.
    pub(crate) fn by_dmabuf(
        nic: &Arc<Nic>,
        (address, len): (*mut u8, usize),
        dmabuf: DmaBuf<'_>,
        access: u32,
        data_direct: Option<&DataDirect>,
    ) -> io::Result<Self> {
        // The kernel wants the offset and the address equally far into their pages, and NCCL gives
        // the offset of the address's page. Starting both at the page suits either reading.
        let page = page_size();
        let lead = address.addr() % page;
        let (offset, start) = (dmabuf.offset & !(page as u64 - 1), (address.addr() - lead) as u64);
        let (pd, len, fd) = (nic.pd(), lead + len, dmabuf.fd.as_raw_fd());
        // SAFETY: the domain is open, and the kernel checks the range against the dma-buf.
        unsafe {
            let region = match (data_direct, nic.api.reg_dmabuf_mr) {
                (Some(direct), _) => {
                    (direct.register)(pd, offset, len, start, fd, access, DATA_DIRECT_ACCESS)
                }
                (None, Some(register)) => register(pd, offset, len, start, fd, access),
                (None, None) => {
                    let reason = "libibverbs is older than rdma-core 34";
                    return Err(io::Error::new(io::ErrorKind::Unsupported, reason));
                }
            };
            Self::adopt(nic, region)
        }
    }

    /// # Safety
    /// `region` must be what a registration with `nic` has just returned.
    unsafe fn adopt(nic: &Arc<Nic>, region: *mut ibv_mr) -> io::Result<Self> {
        let region = created(region)?;
        // SAFETY: a registration has just returned `region`, and it is not null.
        let ibv_mr { lkey, rkey, .. } = unsafe { region.read() };
        Ok(Self { local: lkey, remote: rkey, region, nic: Arc::clone(nic) })
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        // SAFETY: the region is ours. This fails only when the device is gone.
        unsafe { (self.nic.api.dereg_mr)(self.region.as_ptr()) };
    }
}

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
