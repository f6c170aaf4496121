//! Makes what NICs have written to GPU memory visible to the GPU, with no help from a NIC.

use crate::{Driver, check};
use cudarc::driver::sys;
use weft_core::{Context, Result, error};

/// The first driver with `cuFlushGPUDirectRDMAWrites`.
const FLUSH_VERSION: u32 = 11_030;

impl Driver {
    /// Finds the driver, and fails unless [`flush_writes`] works on every GPU.
    pub fn probe_with_flush() -> Result<Self> {
        use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS as OPTIONS;
        use sys::CUflushGPUDirectRDMAWritesOptions::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST as HOST;
        let driver = Self::probe()?;
        if driver.version() < FLUSH_VERSION {
            return Err(error!(System, "{driver} cannot flush a NIC's writes; 11.3 can"));
        }
        for ordinal in 0..driver.gpus() as i32 {
            let (mut gpu, mut options) = (0, 0);
            // SAFETY: the driver is initialised, and each call stores one `int`.
            unsafe {
                check("cuDeviceGet", sys::cuDeviceGet(&mut gpu, ordinal))?;
                let asked = sys::cuDeviceGetAttribute(&mut options, OPTIONS, gpu);
                check("cuDeviceGetAttribute", asked)?;
            }
            if options & HOST as i32 == 0 {
                return Err(error!(System, "GPU {ordinal} cannot flush a NIC's writes"));
            }
        }
        Ok(driver)
    }
}

/// Flushes for the GPU of the calling thread's context, once [`Driver::probe_with_flush`] has passed.
pub fn flush_writes() -> Result<()> {
    use sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER as OWNER;
    use sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX as CURRENT;
    // SAFETY: it takes no pointer.
    let result = unsafe { sys::cuFlushGPUDirectRDMAWrites(CURRENT, OWNER) };
    // Another link would fare no better, so this is not reported as a fault of the path.
    check("cuFlushGPUDirectRDMAWrites", result)
        .map_err(|cause| error!(Usage, "{cause}; set NCCL_NET_GDR_LEVEL=LOC to use host memory"))
        .context(|| "cannot flush GPU memory")
}
