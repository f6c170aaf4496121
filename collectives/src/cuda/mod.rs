//! GPUs, through the driver that is found at run time.

mod buffer;
mod device;
mod kernels;

pub use buffer::GpuBuffer;
pub use device::Cuda;

use kernels::Kernels;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};
use weft_core::{Context, Result, error};
use weft_cuda::Driver;
use weft_cuda::cudarc::driver::sys;

/// Calls a function of the driver, and names it in any error. It needs an `unsafe` block.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        weft_cuda::check(stringify!($function), sys::$function($($argument),*))
    };
}
use driver;

/// A CUDA context. Clones share it.
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    driver: Driver,
    context: sys::CUcontext,
    /// The GPU, if this is its primary context and we hold a reference to that.
    retained: Option<sys::CUdevice>,
    kernels: OnceLock<Result<Kernels>>,
}

// SAFETY: contexts, modules and functions may be used from any thread, by several at once.
unsafe impl Send for Shared {}
// SAFETY: the driver lets several threads use a context, module or function at once.
unsafe impl Sync for Shared {}

fn probe() -> Result<Driver> {
    Driver::probe().context(|| "cannot use CUDA")
}

impl Gpu {
    /// The number of GPUs that this process sees. Fails if there is none, or no driver.
    pub fn count() -> Result<usize> {
        probe().map(Driver::gpus)
    }

    /// The primary context of GPU number `ordinal`, which is the one that the CUDA runtime uses.
    pub fn new(ordinal: usize) -> Result<Self> {
        let driver = probe()?;
        if ordinal >= driver.gpus() {
            let gpus = driver.gpus();
            return Err(error!(
                Argument,
                "there is no GPU {ordinal} among {gpus}; check CUDA_VISIBLE_DEVICES"
            ));
        }
        let (mut device, mut context) = (0, null_mut());
        // SAFETY: the driver is initialised, and each call stores one value.
        unsafe {
            driver!(cuDeviceGet(&mut device, ordinal as i32))?;
            driver!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Self(Arc::new(Shared {
            driver,
            context,
            retained: Some(device),
            kernels: OnceLock::new(),
        })))
    }

    /// This thread's current context, or like the CUDA runtime, GPU 0 if it has none.
    ///
    /// # Safety
    /// The context must outlive the result, its clones and every communicator that has used them.
    pub unsafe fn current() -> Result<Self> {
        let (driver, mut context) = (probe()?, null_mut());
        // SAFETY: the driver is initialised, and the call stores one pointer.
        unsafe { driver!(cuCtxGetCurrent(&mut context)) }?;
        if context.is_null() {
            return Self::new(0);
        }
        Ok(Self(Arc::new(Shared { driver, context, retained: None, kernels: OnceLock::new() })))
    }

    /// Makes the context current for a while, and leaves the caller's as it was.
    fn enter(&self) -> Result<Entered> {
        self.0.enter()
    }

    /// The context must be current.
    fn kernels(&self) -> Result<&Kernels> {
        self.0.kernels.get_or_init(Kernels::load).as_ref().map_err(Clone::clone)
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.0.context == other.0.context
    }
}

impl Shared {
    fn enter(&self) -> Result<Entered> {
        // SAFETY: the context lives as long as `self`.
        unsafe { driver!(cuCtxPushCurrent_v2(self.context)) }.map(|()| Entered(self.context))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Ok(_entered) = self.enter() {
            self.kernels.take();
        }
        // SAFETY: this gives back the reference that `new` took.
        self.retained.map(|device| unsafe { sys::cuDevicePrimaryCtxRelease_v2(device) });
    }
}

/// The pointer keeps it on the thread that pushed the context.
struct Entered(sys::CUcontext);

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this undoes one push, on the same thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut self.0) };
    }
}
