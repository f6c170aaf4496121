//! The connections to other ranks, and what is registered with each.
//!
//! Every rank listens for every other from the start, but a connection is made only when a step
//! needs it: a ring and a butterfly need few.

use crate::device::{Device, pointer};
use crate::schedule::Space;
use std::ops::Range;
use std::os::fd::AsFd;
use weft_core::transport::{Connection, Handle, Listener, Receiver, Region, Sender, Transport};
use weft_core::{Context, DeviceId, DmaBuf, Memory, MemoryKind, Qos, Result, error};

/// NCCL fuses no more, so neither need a plugin.
const MAX_FUSED: usize = 8;

/// How a call's data got between its buffers and the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Route {
    /// The buffers were registered by address. For GPU memory, that is peermem.
    Direct,
    /// GPU buffers were registered as dma-bufs.
    DmaBuf,
    /// Some or all of it was copied through host memory, which is pinned for a GPU.
    Staged,
}

/// One of the two connections that this rank has with a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    To(usize),
    From(usize),
}

enum LinkState {
    Dialling(Box<Handle>),
    Listening(Box<dyn Listener>),
    Sending(Box<dyn Sender>),
    Receiving(Box<dyn Receiver>),
}

struct Registration {
    space: Space,
    start: usize,
    /// An error is kept too, so that a refusal costs one attempt.
    outcome: Result<(Region, Route)>,
}

struct Link {
    end: LinkState,
    registrations: Vec<Registration>,
}

impl Link {
    fn connection(&self) -> Option<&dyn Connection> {
        match &self.end {
            LinkState::Sending(sender) => Some(&**sender),
            LinkState::Receiving(receiver) => Some(&**receiver),
            LinkState::Dialling(_) | LinkState::Listening(_) => None,
        }
    }

    fn deregister(&mut self, unwanted: impl Fn(Space) -> bool) -> Result<()> {
        while let Some(at) = self.registrations.iter().position(|known| unwanted(known.space)) {
            let Registration { outcome, .. } = self.registrations.swap_remove(at);
            if let (Ok((region, _)), Some(connection)) = (outcome, self.connection()) {
                // SAFETY: this connection made the region, which is now forgotten.
                unsafe { connection.deregister(region) }?;
            }
        }
        Ok(())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // Closing follows, and ends all access whatever happens here.
        while self.deregister(|_| true).is_err() {}
    }
}

pub struct Mesh {
    /// Those to each rank, then those from each. A rank's own are `None`.
    links: Vec<Option<Link>>,
    /// The links on which the caller's buffers are registered.
    with_user_buffers: Vec<Direction>,
    device: DeviceId,
    properties: weft_core::Device,
    transport: Box<dyn Transport>,
}

impl Mesh {
    /// Listens for every other rank, and returns the handle for each.
    pub fn listen(
        transport: Box<dyn Transport>,
        rank: usize,
        ranks: usize,
    ) -> Result<(Self, Vec<Handle>)> {
        let all: Vec<_> = (0..transport.devices().len().min(MAX_FUSED)).collect();
        // A plugin that cannot fuse devices still works on its first.
        let device = if all.len() > 1 { transport.fuse(&all).unwrap_or(0) } else { 0 };
        let properties = transport.devices().into_iter().nth(device);
        let properties =
            properties.ok_or_else(|| error!(System, "{} has no device", transport.name()))?;
        let links = (0..2 * ranks).map(|_| None).collect();
        let mut mesh = Self { links, with_user_buffers: Vec::new(), device, properties, transport };
        let mut handles = vec![[0; _]; ranks];
        for peer in (0..ranks).filter(|&peer| peer != rank) {
            let listener;
            (listener, handles[peer]) =
                mesh.transport.listen(device).context(|| "cannot listen")?;
            mesh.links[ranks + peer] =
                Some(Link { end: LinkState::Listening(listener), registrations: Vec::new() });
        }
        Ok((mesh, handles))
    }

    /// Takes the handle that each rank made for this one.
    pub fn set_peer_handles(&mut self, rank: usize, handles: &[Handle]) {
        for (peer, handle) in handles.iter().enumerate().filter(|&(peer, _)| peer != rank) {
            self.links[peer] = Some(Link {
                end: LinkState::Dialling(Box::new(*handle)),
                registrations: Vec::new(),
            });
        }
    }

    pub fn device_name(&self) -> &str {
        &self.properties.name
    }

    fn index(&self, direction: Direction) -> usize {
        match direction {
            Direction::To(peer) => peer,
            Direction::From(peer) => self.links.len() / 2 + peer,
        }
    }

    fn end(&self, direction: Direction) -> Option<&LinkState> {
        self.links[self.index(direction)].as_ref().map(|link| &link.end)
    }

    /// Advances a connection that is not yet open, and says whether it is now.
    #[inline]
    pub fn open(&mut self, direction: Direction) -> Result<bool> {
        let index = self.index(direction);
        let link = self.links[index].as_mut().expect("no schedule sends to its own rank");
        let opened = match &mut link.end {
            LinkState::Sending(_) | LinkState::Receiving(_) => return Ok(true),
            LinkState::Dialling(handle) => {
                self.transport.connect(self.device, handle, Qos::default())?.map(LinkState::Sending)
            }
            LinkState::Listening(listener) => listener.accept()?.map(LinkState::Receiving),
        };
        Ok(opened.map(|end| link.end = end).is_some())
    }

    /// The connection must be open.
    pub fn sender(&self, peer: usize) -> &dyn Sender {
        let Some(LinkState::Sending(sender)) = self.end(Direction::To(peer)) else {
            unreachable!("not open")
        };
        &**sender
    }

    /// The connection must be open.
    pub fn receiver(&self, peer: usize) -> &dyn Receiver {
        let Some(LinkState::Receiving(end)) = self.end(Direction::From(peer)) else {
            unreachable!("not open")
        };
        &**end
    }

    /// Whether the network may be able to reach this kind of memory.
    pub fn reaches(&self, kind: MemoryKind) -> bool {
        kind == MemoryKind::Host || self.properties.reaches_gpu()
    }

    /// The registration of `space`, which lies at `extent`, with an open connection.
    ///
    /// # Safety
    /// The caller's buffers must stay mapped until [`release`](Self::release) or the mesh's end,
    /// and the other spaces until the mesh's end.
    #[inline]
    pub unsafe fn region<D: Device>(
        &mut self,
        direction: Direction,
        (space, extent): (Space, Range<usize>),
        device: &D,
    ) -> Result<(Region, Route)> {
        let index = self.index(direction);
        let link = self.links[index].as_mut().expect("no schedule sends to its own rank");
        let start = extent.start;
        let mut known = link.registrations.iter();
        if let Some(known) = known.find(|known| (known.space, known.start) == (space, start)) {
            return known.outcome.clone();
        }
        let connection = link.connection().expect("the connection is open");
        let kind = if space == Space::Staging { MemoryKind::Host } else { D::KIND };
        // SAFETY: the extent stays mapped until `release` or the mesh's end, which deregister it.
        let outcome = unsafe { register(connection, &self.properties, kind, extent, device) };
        link.registrations.push(Registration { space, start, outcome: outcome.clone() });
        if is_user_buffer(space) {
            self.with_user_buffers.push(direction);
        }
        outcome
    }

    /// Deregisters the caller's buffers, which may be unmapped as soon as the call returns.
    pub fn release(&mut self) -> Result<()> {
        while let Some(direction) = self.with_user_buffers.pop() {
            let index = self.index(direction);
            self.links[index].as_mut().map_or(Ok(()), |link| link.deregister(is_user_buffer))?;
        }
        Ok(())
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        self.links.clear();
        self.transport.settle();
    }
}

fn is_user_buffer(space: Space) -> bool {
    matches!(space, Space::Input | Space::Output)
}

/// # Safety
/// As for [`Connection::register`].
#[cold]
unsafe fn register(
    connection: &dyn Connection,
    nic: &weft_core::Device,
    kind: MemoryKind,
    extent: Range<usize>,
    device: &impl Device,
) -> Result<(Region, Route)> {
    let memory =
        |range: Range<usize>| Memory { kind, ..Memory::host(pointer(range.start), range.len()) };
    if kind == MemoryKind::Cuda && nic.dmabuf {
        // SAFETY: `sysconf` takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let pages = extent.start / page * page..extent.end.next_multiple_of(page);
        if let Some(fd) = device.export(pages.clone()) {
            let memory =
                Memory { dmabuf: Some(DmaBuf { fd: fd.as_fd(), offset: 0 }), ..memory(pages) };
            // SAFETY: the extent outlives the registration, and memory is mapped in whole pages.
            if let Ok(region) = unsafe { connection.register(memory) } {
                return Ok((region, Route::DmaBuf));
            }
        }
    }
    if kind == MemoryKind::Cuda && !nic.cuda {
        return Err(error!(System, "{} cannot register this GPU memory", nic.name));
    }
    // SAFETY: the extent stays mapped until it is deregistered.
    Ok((unsafe { connection.register(memory(extent)) }?, Route::Direct))
}
