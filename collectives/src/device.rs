//! Where a call's buffers live, and what copies and reduces them there.

use crate::call::Label;
use crate::reduce::{Reduction, reduce};
use crate::schedule::{Limits, Place};
use crate::window;
use std::os::fd::OwnedFd;
use std::ptr::{self, with_exposed_provenance_mut};
use std::{io, ops::Range};
use weft_core::{Context, MemoryKind, Result};

/// The staging slots for each direction.
pub const STAGING_SLOTS: usize = 8;
/// The pieces of work that may be unfinished: a window each for a send and a receive.
pub const TICKETS: usize = 2 * window::SLOTS;

impl Limits {
    /// The bytes from one staging slot to the next.
    pub const fn staging_slot(&self) -> usize {
        let labelled = (Label::LEN + self.small).next_multiple_of(self.align);
        if labelled > self.max_chunk { labelled } else { self.max_chunk }
    }

    pub const fn staging(&self) -> usize {
        2 * STAGING_SLOTS * self.staging_slot()
    }
}

// A communicator has one set for the host, and may have another for a GPU.
const _: () = assert!(2 * (Limits::DEFAULT.staging() + Limits::DEFAULT.scratch()) <= 64 << 20);

/// A step that needs no peer. Its places are addresses.
#[derive(Clone, Copy)]
pub enum Work {
    Copy { to: Place, from: Place, len: usize },
    Reduce { how: Reduction, to: Place, left: Place, right: Place, len: usize },
}

pub trait Device {
    /// The kind of every space but staging.
    const KIND: MemoryKind;

    /// The addresses of the scratch and the staging memory, of the sizes that [`Limits`] gives.
    fn workspace(&self) -> (usize, usize);

    /// Starts `work`, and says whether it has finished already. Pieces may run in any order.
    ///
    /// # Safety
    /// Its memory must be valid, and free of conflicting access, until it finishes.
    unsafe fn start(&mut self, ticket: usize, work: Work) -> Result<bool>;

    fn has_finished(&mut self, ticket: usize) -> Result<bool>;

    /// A dma-buf for whole pages, if the device can make one.
    fn export(&self, _pages: Range<usize>) -> Option<OwnedFd> {
        None
    }
}

/// The processor, which finishes its work at once.
pub struct Host {
    /// Pages take memory only once they are used, so small calls cost little.
    mapping: Range<usize>,
    staging: usize,
}

impl Host {
    pub fn new(limits: &Limits) -> Result<Self> {
        let len = limits.scratch() + limits.staging();
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping touches nothing that exists.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error()).context(|| "cannot map scratch memory");
        }
        let start = start.expose_provenance();
        Ok(Self { mapping: start..start + len, staging: start + limits.scratch() })
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the connections that used it are dropped first.
        unsafe { libc::munmap(pointer(self.mapping.start).cast(), self.mapping.len()) };
    }
}

pub fn pointer(address: usize) -> *mut u8 {
    with_exposed_provenance_mut(address)
}

impl Device for Host {
    const KIND: MemoryKind = MemoryKind::Host;

    fn workspace(&self) -> (usize, usize) {
        (self.mapping.start, self.staging)
    }

    #[inline]
    unsafe fn start(&mut self, _: usize, work: Work) -> Result<bool> {
        // SAFETY: each place is valid for `len` bytes, with no conflicting access. A schedule's
        // places are equal or apart.
        unsafe {
            match work {
                Work::Copy { to, from, len } => ptr::copy(pointer(from.at), pointer(to.at), len),
                Work::Reduce { how, to, left, right, len } => {
                    reduce(how, pointer(to.at), pointer(left.at), pointer(right.at), len);
                }
            }
        }
        Ok(true)
    }

    fn has_finished(&mut self, _: usize) -> Result<bool> {
        Ok(true)
    }
}
