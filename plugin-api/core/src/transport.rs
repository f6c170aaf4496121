//! A network with NCCL's semantics. No call waits for a peer, except to end its access to memory
//! or to deliver a send that has completed.
//!
//! A connection carries messages one way. The k-th send with some tag fills the k-th posted buffer
//! with that tag. Another implementation may decline a send whose tag is not in the oldest
//! unfinished receive, so callers offer it again later.

use crate::{Device, DeviceId, Memory, Qos, Result, error};
use std::{ffi::c_void, ptr::NonNull};

/// The most buffers in one receive.
pub const MAX_GROUP: usize = 8;
/// The receives that a connection holds at once. It holds [`MAX_GROUP`] times as many sends.
pub const MAX_RECEIVES: usize = 32;

/// What a listener's owner passes to the connecting side, by any means.
pub type Handle = [u8; 128];

/// A request in flight: an index below [`Request::LIMIT`], unique on its connection until tested
/// done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request(pub u16);

impl Request {
    /// One more than the highest index.
    pub const LIMIT: usize = MAX_RECEIVES * MAX_GROUP;
}

/// A registration, meaningful only to the connection that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region(pub NonNull<c_void>);

// SAFETY: a region is only a name. Whatever it points to is reached through its connection,
// which is `Sync`.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

/// Memory lent to one send or receive. It is never a slice: devices write it behind Rust's back.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// The first byte.
    pub address: *mut u8,
    /// A send's length, or a receive's capacity.
    pub len: usize,
    /// Pairs a send with a receive buffer.
    pub tag: i32,
    /// A registration that covers it. Empty buffers need none, and neither do some transports.
    pub region: Option<Region>,
}

impl Buffer {
    /// No memory at all.
    pub const EMPTY: Self = Self { address: std::ptr::null_mut(), len: 0, tag: 0, region: None };
}

/// A set of devices that can listen and connect.
pub trait Transport: Send + Sync {
    /// What carries the bytes, such as `tcp`, or a plugin's net name.
    fn name(&self) -> &str;

    /// What carries them to a peer that [`name`](Self::name) does not reach, if anything does.
    fn fallback_name(&self) -> Option<&str> {
        None
    }

    /// The physical devices, then the fused ones.
    fn devices(&self) -> Vec<Device>;

    /// Adds a device that stands for all of `members`.
    fn fuse(&self, members: &[DeviceId]) -> Result<DeviceId> {
        Err(error!(Usage, "{} cannot fuse devices {members:?}", self.name()))
    }

    /// Waits for one connection on `device`.
    fn listen(&self, device: DeviceId) -> Result<(Box<dyn Listener>, Handle)>;

    /// Advances a connection to the listener of `handle`. On `None`, call again with the same
    /// handle, which the transport may write to.
    fn connect(
        &self,
        device: DeviceId,
        handle: &mut Handle,
        qos: Qos,
    ) -> Result<Option<Box<dyn Sender>>>;

    /// Gives up an unfinished [`connect`](Self::connect) to the listener of `handle`.
    fn abandon(&self, _handle: &Handle) {}

    /// Says that the last user has left: abandons unfinished connects, waits up to 6 s for closed
    /// connections to deliver their completed sends, and stops idle threads. The transport stays
    /// usable.
    fn settle(&self) {}
}

/// Yields at most one connection, which outlives it.
pub trait Listener: Send {
    /// The connection, or `None` for "call again".
    fn accept(&mut self) -> Result<Option<Box<dyn Receiver>>>;
}

/// What both ends of a connection can do. Dropping an end closes it, abandons its requests and
/// ends all access to their memory.
///
/// One thread at a time posts and tests; another may register and deregister meanwhile.
pub trait Connection: Send + Sync {
    /// Makes `memory` usable in this connection's buffers.
    ///
    /// # Safety
    /// The memory must stay mapped until it is deregistered.
    unsafe fn register(&self, memory: Memory<'_>) -> Result<Region>;

    /// Ends a registration. If requests still use it, the connection fails; either way the memory
    /// is not touched again.
    ///
    /// # Safety
    /// `region` must come from this connection's `register`, and is not used again.
    unsafe fn deregister(&self, region: Region) -> Result<()>;

    /// Advances the connection. Once `request` is done, frees it, stores the length of each of
    /// its messages at the front of `sizes` and returns their number (0 for a flush).
    fn test(&self, request: Request, sizes: &mut [usize; MAX_GROUP]) -> Result<Option<usize>>;
}

/// The sending end of a connection.
pub trait Sender: Connection {
    /// Starts a send. `None` means "not now": nothing happened, so offer it again.
    ///
    /// # Safety
    /// The buffer must stay valid and unchanged until the request is done, its region is
    /// deregistered or the connection is dropped. Its region must be live and of this connection.
    unsafe fn send(&self, buffer: &Buffer) -> Result<Option<Request>>;
}

/// The receiving end of a connection.
pub trait Receiver: Connection {
    /// Starts one receive of one message into each buffer. `None` means "not now".
    ///
    /// # Safety
    /// As for [`Sender::send`], and nothing else may write to the buffers meanwhile.
    unsafe fn receive(&self, group: &[Buffer]) -> Result<Option<Request>>;

    /// Makes a finished receive visible to the GPU. Here `None` means "already done".
    ///
    /// # Safety
    /// As for [`Sender::send`].
    unsafe fn flush(&self, group: &[Buffer]) -> Result<Option<Request>>;
}
