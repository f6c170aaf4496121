//! GPU memory that Rust owns.

use super::{Gpu, driver, sys};
use crate::operands::Element;
use std::marker::PhantomData;
use weft_core::{Result, error};

/// A buffer on a GPU. Calls on it use the default stream.
pub struct GpuBuffer<T> {
    gpu: Gpu,
    address: sys::CUdeviceptr,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> GpuBuffer<T> {
    /// A copy of `elements` on `gpu`.
    pub fn from_slice(gpu: &Gpu, elements: &[T]) -> Result<Self> {
        let mut buffer = Self::uninitialised(gpu, elements.len())?;
        buffer.copy_from(elements).map(|()| buffer)
    }

    pub(super) fn uninitialised(gpu: &Gpu, len: usize) -> Result<Self> {
        let (_entered, mut address) = (gpu.enter()?, 0);
        // SAFETY: the context is current, and the call stores one address. It refuses 0 bytes.
        unsafe { driver!(cuMemAlloc_v2(&mut address, (len * size_of::<T>()).max(1))) }?;
        Ok(Self { gpu: gpu.clone(), address, len, element: PhantomData })
    }

    /// Overwrites the start of the buffer.
    pub fn copy_from(&mut self, elements: &[T]) -> Result<()> {
        let (_entered, bytes) = (self.gpu.enter()?, self.fitting(elements)?);
        // SAFETY: both sides hold that many bytes, and the source is read before the call returns.
        unsafe { driver!(cuMemcpyHtoD_v2(self.address, elements.as_ptr().cast(), bytes)) }
    }

    /// Fills `elements` from the start of the buffer.
    pub fn copy_to(&self, elements: &mut [T]) -> Result<()> {
        let (_entered, bytes) = (self.gpu.enter()?, self.fitting(elements)?);
        // SAFETY: both sides hold that many bytes, and any bits are a valid element.
        unsafe { driver!(cuMemcpyDtoH_v2(elements.as_mut_ptr().cast(), self.address, bytes)) }
    }

    fn fitting(&self, elements: &[T]) -> Result<usize> {
        if elements.len() > self.len {
            return Err(error!(
                Argument,
                "the GPU buffer has {} elements, not {}",
                self.len,
                elements.len()
            ));
        }
        Ok(size_of_val(elements))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its device address, which the processor must not touch.
    pub fn as_ptr(&self) -> *mut T {
        std::ptr::without_provenance_mut(self.address as usize)
    }

    /// The GPU that holds it.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }
}

impl<T> Drop for GpuBuffer<T> {
    fn drop(&mut self) {
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: the allocation is ours, and no call outlasts its borrow of the buffer.
            unsafe { sys::cuMemFree_v2(self.address) };
        }
    }
}
