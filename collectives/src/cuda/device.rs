//! A GPU as the executor's device.
//!
//! Kernels run on the caller's stream. Copies to and from the host each have a stream of ours, so
//! all three overlap. The streams never wait for one another: the executor starts a step only
//! after it has seen the events of those that it depends on.

use super::kernels::Kernels;
use super::{Entered, Gpu, GpuBuffer, driver, sys};
use crate::call::DataType;
use crate::communicator::UserBuffers;
use crate::device::{Device, TICKETS, Work};
use crate::schedule::{Limits, Space};
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::null_mut;
use weft_core::{MemoryKind, Result, error};

/// What a communicator keeps on its GPU.
pub struct Cuda {
    scratch: GpuBuffer<u8>,
    /// Pinned host memory. This and the streams are null until they are made.
    staging: *mut c_void,
    to_host: sys::CUstream,
    from_host: sys::CUstream,
    /// One for each ticket.
    events: Vec<sys::CUevent>,
}

// SAFETY: the driver's objects may be used from any thread on which their context is current.
unsafe impl Send for Cuda {}

impl Cuda {
    pub fn new(gpu: &Gpu, limits: &Limits) -> Result<Self> {
        let _entered = gpu.enter()?;
        let mut cuda = Self {
            scratch: GpuBuffer::uninitialised(gpu, limits.scratch())?,
            staging: null_mut(),
            to_host: null_mut(),
            from_host: null_mut(),
            events: Vec::with_capacity(TICKETS),
        };
        let apart = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let untimed = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the context is current, and each call stores one pointer.
        unsafe {
            driver!(cuMemHostAlloc(&mut cuda.staging, limits.staging(), 0))?;
            driver!(cuStreamCreate(&mut cuda.to_host, apart))?;
            driver!(cuStreamCreate(&mut cuda.from_host, apart))?;
            for _ in 0..TICKETS {
                let mut event = null_mut();
                driver!(cuEventCreate(&mut event, untimed))?;
                cuda.events.push(event);
            }
        }
        Ok(cuda)
    }

    /// Checks a call's buffers, and waits for the work that makes them.
    ///
    /// # Safety
    /// The stream must be null, or live until the session is dropped.
    pub unsafe fn begin<'a>(
        &'a mut self,
        gpu: &'a Gpu,
        stream: *mut c_void,
        buffers: &UserBuffers,
        datatype: DataType,
    ) -> Result<Session<'a>> {
        if gpu != self.scratch.gpu() {
            return Err(error!(
                Argument,
                "a communicator serves one GPU; make another for this one"
            ));
        }
        let entered = gpu.enter()?;
        for extent in buffers.iter().filter(|extent| !extent.is_empty()) {
            check_buffer(extent, datatype)?;
        }
        let (kernels, stream) = (gpu.kernels()?, stream.cast());
        // SAFETY: the stream is null or live, and the GPU's context is current.
        unsafe { driver!(cuStreamSynchronize(stream)) }?;
        Ok(Session { cuda: self, kernels, stream, unfinished: 0, _entered: entered })
    }
}

/// A kernel's fault would ruin the caller's whole context, so likely mistakes are caught first.
fn check_buffer(extent: &Range<usize>, datatype: DataType) -> Result<()> {
    let (start, len) = (extent.start, extent.len());
    if start % datatype.size() != 0 {
        return Err(error!(
            Argument,
            "the GPU buffer at {start:#x} is not aligned for {}",
            datatype.name()
        ));
    }
    for address in [start, extent.end - 1] {
        let (mut kind, wanted) = (0u32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
        // SAFETY: this attribute is one `unsigned int`, and any address may be asked about.
        unsafe { driver!(cuPointerGetAttribute((&raw mut kind).cast(), wanted, address as u64)) }
            .map_err(|_| error!(Argument, "the {len} bytes at {start:#x} are not CUDA memory"))?;
    }
    Ok(())
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let Ok(_entered) = self.scratch.gpu().enter() else { return };
        // SAFETY: they are ours. No session is left, and the connections are dropped first.
        unsafe {
            for &event in &self.events {
                sys::cuEventDestroy_v2(event);
            }
            for stream in [self.to_host, self.from_host].into_iter().filter(|made| !made.is_null())
            {
                sys::cuStreamDestroy_v2(stream);
            }
            if !self.staging.is_null() {
                sys::cuMemFreeHost(self.staging);
            }
        }
    }
}

/// One call. Dropping it waits for whatever a failure left running.
pub struct Session<'a> {
    cuda: &'a Cuda,
    kernels: &'a Kernels,
    stream: sys::CUstream,
    unfinished: usize,
    _entered: Entered,
}

impl Device for Session<'_> {
    const KIND: MemoryKind = MemoryKind::Cuda;

    fn workspace(&self) -> (usize, usize) {
        (self.cuda.scratch.as_ptr().addr(), self.cuda.staging.expose_provenance())
    }

    unsafe fn start(&mut self, ticket: usize, work: Work) -> Result<bool> {
        let stream = match work {
            Work::Copy { to, .. } if to.space == Space::Staging => self.cuda.to_host,
            Work::Copy { from, .. } if from.space == Space::Staging => self.cuda.from_host,
            _ => self.stream,
        };
        self.unfinished += 1;
        // SAFETY: the caller keeps the work's memory valid and free of conflicting access until it
        // finishes. `begin` checked the alignment, which schedules keep.
        unsafe {
            match work {
                Work::Copy { to, from, len } => {
                    driver!(cuMemcpyAsync(to.at as u64, from.at as u64, len, stream))?;
                }
                Work::Reduce { how, to, left, right, len } => {
                    self.kernels.launch(how, [to.at, left.at, right.at], len, stream)?;
                }
            }
            driver!(cuEventRecord(self.cuda.events[ticket], stream)).map(|()| false)
        }
    }

    fn has_finished(&mut self, ticket: usize) -> Result<bool> {
        // SAFETY: the event is ours.
        let status = unsafe { sys::cuEventQuery(self.cuda.events[ticket]) };
        if status == sys::CUresult::CUDA_ERROR_NOT_READY {
            return Ok(false);
        }
        weft_cuda::check("a copy or kernel", status)?;
        self.unfinished -= 1;
        Ok(true)
    }

    fn export(&self, pages: Range<usize>) -> Option<OwnedFd> {
        self.cuda.scratch.gpu().0.driver.export(pages.start as u64, pages.len()).ok()
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if self.unfinished > 0 {
            for stream in [self.stream, self.cuda.to_host, self.cuda.from_host] {
                // SAFETY: the streams are live. A failure means that the context runs nothing more.
                unsafe { sys::cuStreamSynchronize(stream) };
            }
        }
    }
}
