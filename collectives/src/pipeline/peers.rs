//! A pipeline's connections, and the memory that is registered with all of them.

use crate::device::pointer;
use std::mem::MaybeUninit;
use std::ops::Range;
use weft_core::transport::{Buffer, Connection, Receiver, Region, Sender};
use weft_core::{Context, LINE, Memory, Result, error};

/// Names memory that is registered with a [`Pipeline`](super::Pipeline). The number is never 0,
/// and a stale or invented one is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registration(pub usize);

impl Registration {
    pub(super) const SCRATCH: Self = Self(0);
}

pub struct Peer {
    pub rank: usize,
    pub sender: Box<dyn Sender>,
    pub receiver: Box<dyn Receiver>,
}

struct Area {
    extent: Range<usize>,
    /// In the order of [`Peers::connections`].
    regions: Vec<Region>,
}

#[repr(C, align(128))]
struct Line([u8; LINE]);

pub struct Peers {
    /// Empty once closed.
    peers: Vec<Peer>,
    /// By registration.
    areas: Vec<Option<Area>>,
    /// Only ever reached by its address. It comes last, so that it outlives the connections.
    _scratch: Vec<MaybeUninit<Line>>,
    scratch_start: usize,
}

impl Peers {
    pub fn new(peers: Vec<Peer>, scratch_len: usize) -> Result<Self> {
        let mut scratch = Box::<[Line]>::new_uninit_slice(scratch_len.div_ceil(LINE)).into_vec();
        let start = scratch.as_mut_ptr().expose_provenance();
        let mut this = Self { peers, areas: Vec::new(), _scratch: scratch, scratch_start: start };
        // SAFETY: the scratch outlives the connections.
        unsafe { this.register(start..start + scratch_len) }?;
        Ok(this)
    }

    pub fn scratch_start(&self) -> usize {
        self.scratch_start
    }

    /// Each peer's sender and then its receiver.
    fn connections(&self) -> impl Iterator<Item = &dyn Connection> {
        self.peers.iter().flat_map(|peer| [&*peer.sender as &dyn Connection, &*peer.receiver])
    }

    /// # Safety
    /// The memory must stay mapped until it is deregistered or the connections are closed.
    pub unsafe fn register(&mut self, extent: Range<usize>) -> Result<Registration> {
        let memory = Memory::host(pointer(extent.start), extent.len());
        let mut regions = Vec::new();
        let outcome = self.connections().try_for_each(|connection| {
            // SAFETY: the caller keeps the memory mapped for as long as it is registered.
            unsafe { connection.register(memory) }.map(|region| regions.push(region))
        });
        let vacant = self.areas.iter().position(Option::is_none).unwrap_or(self.areas.len());
        self.areas.resize_with(self.areas.len().max(vacant + 1), || None);
        self.areas[vacant] = Some(Area { extent, regions });
        if outcome.is_err() {
            // The first failure is the one to report.
            _ = self.deregister(Registration(vacant));
        }
        outcome.context(|| format!("cannot register {} bytes of host memory", memory.len))?;
        Ok(Registration(vacant))
    }

    pub fn deregister(&mut self, registration: Registration) -> Result<()> {
        let area = self.areas.get_mut(registration.0).and_then(Option::take);
        let regions = area.into_iter().flat_map(|area| area.regions);
        // SAFETY: each region came from that connection, and has just been forgotten.
        let end =
            |(connection, region): (&dyn Connection, _)| unsafe { connection.deregister(region) };
        self.connections().zip(regions).map(end).fold(Ok(()), Result::and)
    }

    /// The addresses of memory that the caller has registered.
    pub fn extent(&self, registration: Registration) -> Result<Range<usize>> {
        match self.areas.get(registration.0) {
            Some(Some(area)) if registration != Registration::SCRATCH => Ok(area.extent.clone()),
            _ => Err(error!(Argument, "a memory handle is NULL, stale or of another group")),
        }
    }

    /// Ends all access to all memory. The peers' pending calls fail, and so in turn do their peers'.
    pub fn close(&mut self) {
        self.peers.clear();
    }

    /// The connections with `rank`, and their regions for `registration`: the sender's and then the
    /// receiver's.
    pub fn with(&self, rank: usize, registration: Registration) -> (&Peer, [Region; 2]) {
        let index = self.peers.iter().position(|peer| peer.rank == rank);
        let index = index.expect("a schedule names only the peers that it lists");
        let area = self.areas[registration.0].as_ref().expect("busy memory stays registered");
        (&self.peers[index], [area.regions[2 * index], area.regions[2 * index + 1]])
    }
}

pub fn buffer(address: usize, len: usize, tag: i32, region: Region) -> Buffer {
    Buffer { address: pointer(address), len, tag, region: Some(region) }
}
