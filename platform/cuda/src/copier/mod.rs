//! Copies between GPU memory and host memory while the application's kernels run.
//!
//! A copy in the application's context stalls while the application waits in the driver for a kernel,
//! as `cudaFree` does, and that kernel may be waiting for the copy. So each GPU gets a thread with a
//! context of its own, at its first copy. Only that thread makes a driver call that can wait.

mod context;
mod pool;
mod steps;
mod transfer;

pub use pool::Block;
pub use transfer::Transfer;

use crate::{Driver, check};
use context::Context;
use cudarc::driver::sys::{self, CUcontext, CUdeviceptr, CUpointer_attribute};
use pool::Pool;
use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use transfer::{Direction, Job};
use weft_core::{Context as _, Error, PerProcess, Result, error, info, lock};

/// The first driver whose streams write single words with no module parameter.
const COPY_VERSION: u32 = 11_070;
/// Making a context takes a fraction of a second, even while the application blocks in the driver.
const START_PATIENCE: Duration = Duration::from_secs(60);

static COPIERS: PerProcess<Mutex<BTreeMap<i32, &'static Copier>>> = PerProcess::new(Mutex::default);

#[derive(Default)]
enum Thread {
    #[default]
    Absent,
    Starting(Instant),
    Running,
}

#[derive(Default)]
struct Queue {
    jobs: Vec<Arc<Job>>,
    thread: Thread,
}

/// Reaches the memory of one GPU. It holds no memory, thread or context until it is used, and then
/// keeps them as long as the process lives.
///
/// Its errors are of the kind [`Usage`](weft_core::ErrorKind::Usage) where trying again on another
/// path would not help.
pub struct Copier {
    gpu: i32,
    pool: Pool,
    queue: Mutex<Queue>,
    has_jobs: Condvar,
}

impl Driver {
    /// Finds the driver, and fails unless a [`Copier`] can use it.
    pub fn probe_with_copies() -> Result<Self> {
        let driver = Self::probe()?;
        if driver.version() < COPY_VERSION {
            return Err(error!(System, "{driver} cannot copy GPU memory in order; 11.7 can"));
        }
        Ok(driver)
    }
}

impl Copier {
    /// The copier that reaches the GPU memory at `address`, or why none can. It does not wait.
    pub fn for_memory(address: *const u8) -> Result<&'static Self> {
        use CUpointer_attribute::{
            CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        };
        let (mut owner, mut gpu): (CUcontext, i32) = (ptr::null_mut(), 0);
        let mut ask = || {
            Driver::probe_with_copies()?;
            [
                (CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut owner).cast()),
                (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut gpu).cast()),
            ]
            .into_iter()
            .try_for_each(|(attribute, value)| {
                // SAFETY: the driver is initialised, and each value has its attribute's type.
                let asked =
                    unsafe { sys::cuPointerGetAttribute(value, attribute, on_gpu(address)) };
                check("cuPointerGetAttribute", asked)
            })
        };
        ask().map_err(|cause| {
            error!(
                Usage,
                "cannot find the GPU of the memory at {address:p}: {cause}; set \
                 NCCL_NET_GDR_LEVEL=LOC to use host memory"
            )
        })?;
        // A copy of memory that a context owns waits for that context, whichever context makes it.
        if !owner.is_null() {
            return Err(error!(
                Usage,
                "the GPU memory at {address:p} is from cudaMalloc or cuMemAlloc, and copying it \
                 beside a running kernel could deadlock; set NCCL_CUMEM_ENABLE=1, and take buffers \
                 that NCCL registers from ncclMemAlloc, or set NCCL_LOCAL_REGISTER=0 and \
                 NCCL_GRAPH_REGISTER=0"
            ));
        }
        let new = || -> &'static Self {
            let (pool, queue) = Default::default();
            Box::leak(Box::new(Self { gpu, pool, queue, has_jobs: Condvar::new() }))
        };
        Ok(*lock(COPIERS.get()).entry(gpu).or_insert_with(new))
    }

    /// Host memory for one copy, with arbitrary contents. It calls no driver and does not wait: when
    /// the pinned memory is all taken, the block is plain memory, whose copy is slower.
    pub fn block(&'static self, len: usize) -> Result<Block> {
        self.pool.take(len)
    }

    /// Starts copying all of `source` to the GPU.
    ///
    /// A kernel may poll the destination if its address and length are multiples of 8. No such word
    /// is torn, and in a destination of whole [`LINE`](weft_core::LINE)s, the last word of each line
    /// shows after the rest. A finished copy needs no flush.
    ///
    /// # Safety
    /// `source` must be from this copier, and this must be the copier [for](Self::for_memory) the
    /// destination, which must stay mapped until the transfer has ended or is dropped.
    pub unsafe fn copy_in(&'static self, source: Block, destination: *mut u8) -> Result<Transfer> {
        self.submit(Direction::In, source, on_gpu(destination))
    }

    /// Starts filling `destination` from the GPU.
    ///
    /// # Safety
    /// As for [`copy_in`](Self::copy_in), with the two exchanged.
    pub unsafe fn copy_out(
        &'static self,
        source: *const u8,
        destination: Block,
    ) -> Result<Transfer> {
        self.submit(Direction::Out, destination, on_gpu(source))
    }

    fn submit(&'static self, direction: Direction, block: Block, gpu: u64) -> Result<Transfer> {
        let mut queue = lock(&self.queue);
        if matches!(queue.thread, Thread::Absent) {
            weft_core::spawn("weft-copy", || self.run())?;
            queue.thread = Thread::Starting(Instant::now());
        }
        let (transfer, job) = Transfer::new(self, direction, block, gpu);
        queue.jobs.push(job);
        drop(queue);
        self.has_jobs.notify_one();
        Ok(transfer)
    }

    /// Turns a driver that would make the context wait for the application into an error.
    fn check_start(&self) -> Result<()> {
        match lock(&self.queue).thread {
            Thread::Starting(since) if since.elapsed() > START_PATIENCE => {
                Err(self
                    .failure(&error!(System, "the driver made no context in {START_PATIENCE:?}")))
            }
            _ => Ok(()),
        }
    }

    fn failure(&self, cause: &Error) -> Error {
        error!(
            Usage,
            "cannot copy the memory of GPU {} through the host: {cause}; that takes about 300 MiB \
             of free GPU memory, or set NCCL_NET_GDR_LEVEL=LOC to use host memory",
            self.gpu
        )
    }

    fn run(&'static self) {
        let opened = self.pool.pinned_range().and_then(|pinned| Context::new(self.gpu, pinned));
        let mut context = match opened {
            Ok(context) => context,
            Err(cause) => {
                // The next copy tries again, since the application may have freed memory by then.
                let Queue { jobs, .. } = std::mem::take(&mut *lock(&self.queue));
                let error = self.failure(&cause);
                return jobs.iter().for_each(|job| job.end(Err(error.clone())));
            }
        };
        lock(&self.queue).thread = Thread::Running;
        info!("GPU {} is now also reached by copies through host memory", self.gpu);
        let (mut batch, mut started) = (Vec::new(), Vec::new());
        loop {
            let waited = self.has_jobs.wait_while(lock(&self.queue), |queue| queue.jobs.is_empty());
            std::mem::swap(&mut waited.unwrap_or_else(PoisonError::into_inner).jobs, &mut batch);
            for job in batch.drain(..).filter(|job| job.begin()) {
                // SAFETY: a transfer keeps both sides of a job that has begun until the job ends.
                started.push((unsafe { context.start(&job) }, job));
            }
            // Even a job that failed may have started a part of its copy.
            let finished = context.wait();
            for (outcome, job) in started.drain(..) {
                let outcome = outcome.and(finished.clone());
                let outcome = outcome.map_err(|cause| error!(Usage, "{cause}"));
                job.end(outcome.context(|| format!("cannot copy the memory of GPU {}", self.gpu)));
            }
        }
    }
}

fn on_gpu(address: *const u8) -> CUdeviceptr {
    address.addr() as CUdeviceptr
}
