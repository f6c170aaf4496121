//! Host memory that behaves like a GPU's: work finishes late and in any order, and unless the
//! network is meant to reach it, its addresses fault when the processor touches them.

use crate::device::{Device, Host, Work};
use crate::schedule::{Limits, Place, Space};
use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use weft_core::{MemoryKind, Result};
use weft_sim::Rng;

pub struct StandIn {
    host: Host,
    /// The bits by which a device address differs from the real one.
    mask: usize,
    exports: bool,
    queued: HashMap<usize, Work>,
    rng: Rng,
}

impl StandIn {
    pub fn new(limits: &Limits, reachable: bool, exports: bool) -> Self {
        let (host, mask) = (Host::new(limits).unwrap(), usize::from(!reachable) << 55);
        Self { host, mask, exports, queued: HashMap::new(), rng: Rng(5) }
    }

    pub fn disguise(&self, real: *mut u8) -> *mut u8 {
        std::ptr::without_provenance_mut(real.expose_provenance() ^ self.mask)
    }

    pub fn is_idle(&self) -> bool {
        self.queued.is_empty()
    }
}

impl Device for StandIn {
    const KIND: MemoryKind = MemoryKind::Cuda;

    fn workspace(&self) -> (usize, usize) {
        let (scratch, staging) = self.host.workspace();
        (scratch ^ self.mask, staging)
    }

    unsafe fn start(&mut self, ticket: usize, work: Work) -> Result<bool> {
        let real = |place: Place| match place.space {
            Space::Staging => place,
            space => space.at(place.at ^ self.mask),
        };
        let work = match work {
            Work::Copy { to, from, len } => Work::Copy { to: real(to), from: real(from), len },
            Work::Reduce { how, to, left, right, len } => {
                let places = [to, left, right];
                assert!(places.iter().all(|place| place.space != Space::Staging));
                assert!(places.iter().all(|place| place.at % how.datatype.size() == 0));
                Work::Reduce { how, to: real(to), left: real(left), right: real(right), len }
            }
        };
        assert!(self.queued.insert(ticket, work).is_none(), "ticket {ticket} is in use");
        Ok(false)
    }

    fn has_finished(&mut self, ticket: usize) -> Result<bool> {
        if !self.rng.one_in(6) {
            return Ok(false);
        }
        // SAFETY: the caller of `start` keeps the work's memory valid until it has finished, which
        // is now.
        unsafe { self.host.start(ticket, self.queued.remove(&ticket).unwrap()) }
    }

    fn export(&self, _: Range<usize>) -> Option<OwnedFd> {
        self.exports.then(|| std::fs::File::open("/dev/null").unwrap().into())
    }
}
