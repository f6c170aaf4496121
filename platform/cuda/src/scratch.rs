use crate::{Driver, check};
use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdeviceptr, CUmemRangeHandleType};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;
use weft_core::{Result, error};

/// The first driver that exports memory as a dma-buf.
const DMABUF_VERSION: u32 = 11_070;

/// A little GPU memory for a trial registration. It stays on the thread that made it.
pub struct Scratch {
    address: CUdeviceptr,
    driver: Driver,
    _context: Context,
}

impl Scratch {
    /// Its length: one large GPU page, so that it shares its page with nothing.
    pub const LEN: usize = 2 << 20;

    /// Allocates on the GPU that this thread or process already uses, or else on the first.
    pub fn new(driver: Driver) -> Result<Self> {
        let (context, mut address) = (Context::enter(driver)?, 0);
        // SAFETY: a context is current, and the call stores one pointer.
        check("cuMemAlloc", unsafe { sys::cuMemAlloc_v2(&mut address, Self::LEN) })?;
        Ok(Self { address, driver, _context: context })
    }

    /// Its first byte, which the CPU must not touch.
    pub fn address(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.address as usize)
    }

    /// A dma-buf of all of it.
    pub fn export(&self) -> Result<OwnedFd> {
        self.driver.export(self.address, Self::LEN)
    }
}

impl Driver {
    /// A dma-buf of whole pages of GPU memory. Their context must be current.
    pub fn export(self, address: CUdeviceptr, len: usize) -> Result<OwnedFd> {
        if self.version() < DMABUF_VERSION {
            return Err(error!(System, "{self} cannot export a dma-buf; 11.7 can"));
        }
        let (mut fd, kind) = (-1, CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        // SAFETY: the driver checks the range, and a handle of this kind is one `int`.
        let exported = unsafe {
            let handle = (&raw mut fd).cast();
            sys::cuMemGetHandleForAddressRange(handle, address, len, kind, 0)
        };
        check("cuMemGetHandleForAddressRange", exported)?;
        // SAFETY: the driver opened this descriptor for us.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and its context is still current.
        unsafe { sys::cuMemFree_v2(self.address) };
    }
}

/// Keeps a context current on this thread.
struct Context {
    _current: CUcontext,
    /// The GPU whose primary context we retained and pushed, if the thread had none.
    retained: Option<CUdevice>,
}

impl Context {
    fn enter(driver: Driver) -> Result<Self> {
        let mut current = ptr::null_mut();
        // SAFETY: the driver is initialised, and each call stores only through its arguments.
        unsafe {
            check("cuCtxGetCurrent", sys::cuCtxGetCurrent(&mut current))?;
            if !current.is_null() {
                return Ok(Self { _current: current, retained: None });
            }
            // A new context costs hundreds of megabytes on a GPU that may be another rank's.
            let is_in_use = |&gpu: &CUdevice| {
                let (mut flags, mut active) = (0, 0);
                sys::cuDevicePrimaryCtxGetState(gpu, &mut flags, &mut active);
                active != 0
            };
            let gpu = (0..driver.gpus() as CUdevice).find(is_in_use).unwrap_or(0);
            check("cuDevicePrimaryCtxRetain", sys::cuDevicePrimaryCtxRetain(&mut current, gpu))?;
            check("cuCtxPushCurrent", sys::cuCtxPushCurrent_v2(current))
                .inspect_err(|_| _ = sys::cuDevicePrimaryCtxRelease_v2(gpu))?;
            Ok(Self { _current: current, retained: Some(gpu) })
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let Some(gpu) = self.retained else { return };
        // SAFETY: this undoes `enter`, on the same thread.
        unsafe {
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
            sys::cuDevicePrimaryCtxRelease_v2(gpu);
        }
    }
}
