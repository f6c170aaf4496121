//! A copier's own CUDA context, and every call that is made in it.

use super::pool::THREAD_BYTES;
use super::steps::{self, Step};
use super::transfer::{Direction, Job};
use crate::check;
use cudarc::driver::sys::{self, CUcontext, CUlimit, CUmemorytype, CUstream};
use std::ops::Range;
use std::ptr;
use weft_core::{LINE, Result};

/// Blocks that are not pinned pass through this many of the thread's bytes. A [`Step::Peek`] goes to
/// the line that follows.
const BOUNCE_BYTES: usize = THREAD_BYTES - LINE;

/// It runs no kernel, and these make up half of a context's GPU memory.
const UNUSED_LIMITS: [CUlimit; 3] = [
    CUlimit::CU_LIMIT_STACK_SIZE,
    CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE,
    CUlimit::CU_LIMIT_PRINTF_FIFO_SIZE,
];

/// Current on the thread that made it, which it cannot leave.
pub struct Context {
    context: CUcontext,
    stream: CUstream,
    bounce: *mut u8,
}

impl Context {
    /// `pinned` is the [pool's range](super::pool::Pool::pinned_range).
    pub fn new(gpu: i32, pinned: Range<usize>) -> Result<Self> {
        let (mut device, mut context) = (0, ptr::null_mut());
        // Otherwise this thread's calls would fail, and ruin the graph, while the application captures one.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let flags = sys::CUctx_flags::CU_CTX_SCHED_YIELD as u32;
        // SAFETY: the driver is initialised, and each call stores only through its arguments. The
        // pool's pages are never unmapped.
        unsafe {
            let relaxed = sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            check("cuThreadExchangeStreamCaptureMode", relaxed)?;
            check("cuDeviceGet", sys::cuDeviceGet(&mut device, gpu))?;
            check("cuCtxCreate", sys::cuCtxCreate_v2(&mut context, flags, device))?;
            let bounce = ptr::with_exposed_provenance_mut(pinned.end - THREAD_BYTES);
            let mut this = Self { context, stream: ptr::null_mut(), bounce };
            for limit in UNUSED_LIMITS {
                // A refusal only costs memory.
                sys::cuCtxSetLimit(limit, 0);
            }
            let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            check("cuStreamCreate", sys::cuStreamCreate(&mut this.stream, non_blocking))?;
            let start = ptr::with_exposed_provenance_mut(pinned.start);
            check("cuMemHostRegister", sys::cuMemHostRegister_v2(start, pinned.len(), 0))?;
            Ok(this)
        }
    }

    /// Returns when nothing that was started touches memory any more, even if it fails.
    pub fn wait(&mut self) -> Result<()> {
        // SAFETY: the stream is ours.
        check("cuStreamSynchronize", unsafe { sys::cuStreamSynchronize(self.stream) })
    }

    /// # Safety
    /// Both sides of `job` must stay valid until the next [`wait`](Self::wait) has returned.
    pub unsafe fn start(&mut self, job: &Job) -> Result<()> {
        let host = ptr::with_exposed_provenance_mut::<u8>(job.host);
        if job.is_pinned {
            // SAFETY: this function requires the same.
            return unsafe { self.start_pinned(job.direction, host, job.gpu, job.len) };
        }
        for offset in (0..job.len).step_by(BOUNCE_BYTES) {
            let len = BOUNCE_BYTES.min(job.len - offset);
            // SAFETY: the part lies within the job, and fits the bounce buffer, which is idle
            // between the waits below.
            unsafe {
                if matches!(job.direction, Direction::In) {
                    self.bounce.copy_from_nonoverlapping(host.add(offset), len);
                }
                let gpu = job.gpu + offset as u64;
                self.start_pinned(job.direction, self.bounce, gpu, len).and(self.wait())?;
                if matches!(job.direction, Direction::Out) {
                    self.bounce.copy_to_nonoverlapping(host.add(offset), len);
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`start`](Self::start), and `host` must be pinned and start a page.
    unsafe fn start_pinned(
        &self,
        direction: Direction,
        host: *mut u8,
        gpu: u64,
        len: usize,
    ) -> Result<()> {
        // SAFETY: both sides have `len` bytes, and no step goes beyond those.
        unsafe {
            match direction {
                Direction::In => steps::plan(gpu, len)
                    .into_iter()
                    .try_for_each(|step| self.start_step(step, host, gpu, len)),
                Direction::Out => {
                    let started = sys::cuMemcpyDtoHAsync_v2(host.cast(), gpu, len, self.stream);
                    check("cuMemcpyDtoHAsync", started)
                }
            }
        }
    }

    /// # Safety
    /// As for [`start_pinned`](Self::start_pinned), and `step` must be planned for this copy.
    unsafe fn start_step(&self, step: Step, host: *const u8, gpu: u64, len: usize) -> Result<()> {
        let stream = self.stream;
        // SAFETY: the step lies within both sides, and a word is aligned on both.
        unsafe {
            match step {
                Step::Rows { offset, width, rows } => {
                    let copy = rows_to_gpu(host.add(offset), gpu + offset as u64, width, rows);
                    check("cuMemcpy2DAsync", sys::cuMemcpy2DAsync_v2(&copy, stream))
                }
                Step::Peek => {
                    let unread = self.bounce.add(BOUNCE_BYTES).cast();
                    check("cuMemcpyDtoHAsync", sys::cuMemcpyDtoHAsync_v2(unread, gpu, 1, stream))
                }
                // With no flag, a barrier comes before each word.
                Step::Word { offset, width } => {
                    let (word, to) = (host.add(offset), gpu + offset as u64);
                    let started = match width {
                        8 => sys::cuStreamWriteValue64_v2(stream, to, word.cast::<u64>().read(), 0),
                        _ => sys::cuStreamWriteValue32_v2(stream, to, word.cast::<u32>().read(), 0),
                    };
                    check("cuStreamWriteValue", started)
                }
                Step::Plain => {
                    let started = sys::cuMemcpyHtoDAsync_v2(gpu, host.cast(), len, stream);
                    check("cuMemcpyHtoDAsync", started)
                }
            }
        }
    }
}

fn rows_to_gpu(host: *const u8, gpu: u64, width: usize, rows: usize) -> sys::CUDA_MEMCPY2D {
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
        srcHost: host.cast(),
        srcDevice: 0,
        srcArray: ptr::null_mut(),
        srcPitch: LINE,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: ptr::null_mut(),
        dstDevice: gpu,
        dstArray: ptr::null_mut(),
        dstPitch: LINE,
        WidthInBytes: width,
        Height: rows,
    }
}

/// Only a context that could not be completed is dropped.
impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and has no work.
        unsafe { sys::cuCtxDestroy_v2(self.context) };
    }
}
