//! Loads and launches the kernels of `kernels/reduce.cu`.

use super::{Gpu, GpuBuffer, driver, sys};
use crate::call::{DataType, Operator};
use crate::reduce::Reduction;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::time::{Duration, Instant};
use weft_core::{Context, Result};

const PTX: &str = concat!(include_str!("../../kernels/reduce.ptx"), "\0");
const THREADS: usize = 256;
const BYTES_PER_THREAD: usize = 16;

/// It must be made, used and dropped with one context current.
pub struct Kernels {
    module: sys::CUmodule,
    /// By type, then by operator.
    functions: Vec<sys::CUfunction>,
}

fn names() -> impl Iterator<Item = String> {
    DataType::ALL.iter().flat_map(|datatype| {
        Operator::ALL.iter().map(|operator| format!("{}_{}", operator.name(), datatype.name()))
    })
}

impl Kernels {
    pub fn load() -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: the text ends with a zero, and the call stores one pointer.
        unsafe { driver!(cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }.context(|| {
            "cannot load the kernels, which need a Pascal or newer GPU and the driver's PTX compiler"
        })?;
        let mut kernels = Self { module, functions: Vec::new() };
        for name in names() {
            let name = CString::new(name).expect("a name has no zero");
            let mut function = null_mut();
            // SAFETY: the module is loaded, and the call stores one pointer.
            unsafe { driver!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
            kernels.functions.push(function);
        }
        Ok(kernels)
    }

    /// Queues a reduction of `len` bytes at the addresses `[to, left, right]`.
    ///
    /// # Safety
    /// As for [`reduce`](crate::reduce::reduce), until the kernel is done. The addresses must be
    /// aligned for the type, and the stream live.
    pub unsafe fn launch(
        &self,
        how: Reduction,
        addresses: [usize; 3],
        len: usize,
        stream: sys::CUstream,
    ) -> Result<()> {
        let function =
            self.functions[how.datatype as usize * Operator::ALL.len() + how.operator as usize];
        let [mut to, mut left, mut right] = addresses.map(|address| address as u64);
        let (mut count, mut ranks) = ((len / how.datatype.size()) as u64, how.ranks);
        let mut arguments: [*mut c_void; 5] = [
            (&raw mut to).cast(),
            (&raw mut left).cast(),
            (&raw mut right).cast(),
            (&raw mut count).cast(),
            (&raw mut ranks).cast(),
        ];
        let blocks = len.div_ceil(THREADS * BYTES_PER_THREAD).clamp(1, i32::MAX as usize) as u32;
        let (threads, arguments) = (THREADS as u32, arguments.as_mut_ptr());
        // SAFETY: the stream is live, and the addresses are aligned and valid for `len` bytes until
        // the kernel is done. Every kernel takes these five arguments.
        unsafe {
            driver!(cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                arguments,
                null_mut()
            ))
        }
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and every call waits for its kernels.
        unsafe { sys::cuModuleUnload(self.module) };
    }
}

impl Gpu {
    /// For benchmarks: the mean time to sum two buffers of `len` bytes into a third, or with no
    /// type, for the driver to copy one.
    #[doc(hidden)]
    pub fn time(&self, sum_of: Option<DataType>, len: usize, repeats: u32) -> Result<Duration> {
        // Such bytes are normal numbers of every type, and do not compress.
        let noise =
            |at: usize| 0x20 | (at.wrapping_mul(at).wrapping_mul(0x9e37_79b1) >> 24) as u8 & 0x1f;
        let bytes: Vec<u8> = (0..len).map(noise).collect();
        let buffer = || GpuBuffer::from_slice(self, &bytes);
        let buffers = [buffer()?, buffer()?, buffer()?];
        let addresses = buffers.each_ref().map(|buffer| buffer.as_ptr().addr());
        let (_entered, [to, from, _]) = (self.enter()?, addresses.map(|address| address as u64));
        let kernels = self.kernels()?;
        let run = |repeats| {
            let start = Instant::now();
            // SAFETY: the buffers are ours and hold `len` bytes, and freeing one waits for the GPU.
            unsafe {
                (0..repeats).try_for_each(|_| match sum_of {
                    Some(datatype) => {
                        let how = Reduction { datatype, operator: Operator::Sum, ranks: 2 };
                        kernels.launch(how, addresses, len, null_mut())
                    }
                    None => driver!(cuMemcpyDtoDAsync_v2(to, from, len, null_mut())),
                })?;
                driver!(cuStreamSynchronize(null_mut())).map(|()| start.elapsed())
            }
        };
        run(repeats / 4)?;
        Ok(run(repeats)? / repeats)
    }
}
