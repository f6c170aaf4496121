//! The types of the header. Their comments are written for a reader of C.

use crate::services::{Events, Setup};
use std::ffi::{c_char, c_int, c_void};

/// The layout of `WeftKitFabric` and of all that it mentions.
pub const VERSION: u32 = 1;
/// The longest address.
pub const ADDRESS_BYTES: usize = 88;
/// The longest note. From the end that dialled, a note may be longer by `eager_limit`.
pub const NOTE_BYTES: usize = 1024;
/// The number of buffers that can be exposed on one link at once.
pub const SLOTS: usize = 256;
/// The GPU polls a flag at the end of each line of this many bytes.
pub const LINE: usize = 128;

/// From `reach`: there is no path.
pub const REACH_NEVER: c_int = 0;
/// From `reach`: there may be a path.
pub const REACH_ROUTED: c_int = 1;
/// From `reach`: both are on one subnet.
pub const REACH_DIRECT: c_int = 2;

// The header's generator reads only literals.
const _: () = {
    use weft_core::fabric;
    assert!(ADDRESS_BYTES == fabric::Address::MAX_LEN && NOTE_BYTES == fabric::NOTE_BYTES);
    assert!(SLOTS == fabric::SLOTS && LINE == weft_core::LINE);
};

/// One network port, as NCCL's topology search sees it. Only `name` is required.
#[repr(C)]
pub struct Device {
    /// Unique on this host.
    pub name: *const c_char,
    /// Its `device` link in sysfs, such as /sys/class/net/eth0/device. NULL if it is virtual.
    pub sysfs_path: *const c_char,
    /// Devices equal in `guid` and `port` share one bandwidth budget, under multi-node NVLink even
    /// between hosts.
    pub guid: u64,
    /// The port's number on its card.
    pub port: u32,
    /// Link speed in Mbit/s; 0 stands for 10 Gbit/s.
    pub speed_mbps: u32,
    /// One-way latency in microseconds; 0 leaves NCCL's own estimate.
    pub latency_us: f32,
    /// It reads and writes GPU memory named by a pointer. Like `dmabuf`, this requires `flush`,
    /// and promises that each aligned line becomes visible whole.
    pub cuda: bool,
    /// It registers GPU memory named by a dma-buf.
    pub dmabuf: bool,
    /// A receive into GPU memory needs a flush whatever the topology.
    pub force_flush: bool,
}

/// Where a device listens, in the fabric's own encoding. It comes from a peer, so check it.
#[repr(C)]
pub struct Address {
    /// The encoding.
    pub bytes: [u8; ADDRESS_BYTES],
    /// How many of the bytes are used.
    pub len: usize,
}

/// A range of the caller's memory, offered for registration.
#[repr(C)]
pub struct Memory {
    /// The first byte.
    pub address: *mut c_void,
    /// The length in bytes.
    pub len: usize,
    /// It is GPU memory, which the CPU must not touch.
    pub on_gpu: bool,
    /// The dma-buf that backs it, or -1. The descriptor is only borrowed.
    pub dmabuf_fd: c_int,
    /// Where the range starts within the dma-buf.
    pub dmabuf_offset: u64,
}

/// A non-empty range of registered memory.
#[repr(C)]
pub struct Span {
    /// The first byte.
    pub address: *mut c_void,
    /// The length in bytes.
    pub len: usize,
    /// It is GPU memory, which the CPU must not touch.
    pub on_gpu: bool,
    /// What `register_memory` stored, for this memory and the link's device.
    pub key: *mut c_void,
}

/// Names an exposed buffer to the peer: an address and a remote key, say, or just the slot.
#[repr(C)]
pub struct Target {
    /// The fabric's first word.
    pub address: u64,
    /// The fabric's second word.
    pub key: u64,
}

/// One write into a buffer that the peer exposed. A buffer takes several, in any order.
#[repr(C)]
pub struct Put {
    /// The bytes.
    pub source: Span,
    /// What the peer's `expose` stored.
    pub target: Target,
    /// Where the bytes go within that buffer: a multiple of `WEFT_KIT_LINE`.
    pub offset: usize,
    /// For `weft_kit_sent` at this end.
    pub op: u32,
    /// For `weft_kit_landed` at the peer, like the immediate of an RDMA write.
    pub stamp: u32,
}

/// A kind of network. A link is one reliable path between two devices: it carries small ordered
/// notes both ways, and puts from the end that dialled into buffers that the other end exposed.
///
/// Unless it says otherwise, a function returns 0 or a negative errno. None waits for a peer, and
/// the structures that it is passed last only for the call. Calls come from any thread, one at a
/// time for each link or listener. After a failure a link is only closed, and the kit dials
/// another. An optional function may be NULL.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Fabric {
    /// `WEFT_KIT_VERSION`.
    pub version: u32,
    /// Host messages up to this size travel inside a note. At most 64 KiB.
    pub eager_limit: usize,
    /// Longer messages are cut into puts of about this size; 0 stands for 1 MiB.
    pub piece_bytes: usize,

    /// Finds the devices and passes each to `weft_kit_add_device`. It is called again only if the
    /// plugin failed to start, so the fabric's state may be static.
    pub open: Option<unsafe extern "C" fn(setup: *mut Setup) -> c_int>,
    /// Starts listening for any number of links.
    pub listen: Option<
        unsafe extern "C" fn(
            device: usize,
            listener: *mut *mut c_void,
            address: *mut Address,
        ) -> c_int,
    >,
    /// Stores a link that a peer opened, or returns -EAGAIN. Strangers are no failure.
    pub poll_accept:
        Option<unsafe extern "C" fn(listener: *mut c_void, link: *mut *mut c_void) -> c_int>,
    /// Frees a listener. Its links outlive it.
    pub close_listener: Option<unsafe extern "C" fn(listener: *mut c_void)>,
    /// Starts opening a link. `traffic_class` is NCCL's, or -1.
    pub dial: Option<
        unsafe extern "C" fn(
            device: usize,
            peer: *const Address,
            traffic_class: c_int,
            link: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Returns -EAGAIN until a dialled link is open. The kit supplies the deadline and the retries.
    /// Here and from `dial`, -ECONNREFUSED means that the listener no longer exists.
    pub poll_dial: Option<unsafe extern "C" fn(link: *mut c_void) -> c_int>,
    /// Frees a link, open or not. Once it returns, no thread, kernel operation or device may touch
    /// the link's exposed buffers or the sources of its puts.
    pub close_link: Option<unsafe extern "C" fn(link: *mut c_void)>,
    /// Optional. Registers memory with a device, and stores a key. The kit caches it.
    pub register_memory: Option<
        unsafe extern "C" fn(device: usize, memory: *const Memory, key: *mut *mut c_void) -> c_int,
    >,
    /// Optional. Ends a registration.
    pub deregister_memory: Option<unsafe extern "C" fn(key: *mut c_void)>,
    /// Optional. Returns one of `WEFT_KIT_REACH_*`, by which the kit pairs two hosts' devices.
    pub reach: Option<unsafe extern "C" fn(device: usize, peer: *const Address) -> c_int>,
    /// Optional. Writes an address as a person would, as `snprintf` does.
    pub describe:
        Option<unsafe extern "C" fn(peer: *const Address, text: *mut c_char, size: usize)>,

    /// Copies a note for delivery after all earlier notes. -EAGAIN means that the link is full and
    /// nothing happened, which a new link may not say of its first note.
    pub tell:
        Option<unsafe extern "C" fn(link: *mut c_void, note: *const c_void, len: usize) -> c_int>,
    /// Lets the peer put into a buffer until `slot` is withdrawn. Each line must be written whole
    /// or in address order, as `weft_kit_copy_in_order` does.
    pub expose: Option<
        unsafe extern "C" fn(
            link: *mut c_void,
            slot: u8,
            buffer: *const Span,
            target: *mut Target,
        ) -> c_int,
    >,
    /// Optional. No more puts will come for `slot`. A link that places bytes in software rejects
    /// any that do.
    pub withdraw: Option<unsafe extern "C" fn(link: *mut c_void, slot: u8)>,
    /// Starts a put, which may read its source until `weft_kit_sent`. -EAGAIN is as for `tell`.
    pub put: Option<unsafe extern "C" fn(link: *mut c_void, put: *const Put) -> c_int>,
    /// Optional unless a device reaches GPU memory. Starts making what has landed there visible to
    /// the GPU. `last` lies in the newest such buffer. -EAGAIN is as for `tell`.
    pub flush: Option<unsafe extern "C" fn(link: *mut c_void, op: u32, last: *const Span) -> c_int>,
    /// Optional. Follows each batch of notes, puts and flushes, so that a link may start them in
    /// one go. Returns -EAGAIN if some note needs a further call in order to arrive.
    pub push: Option<unsafe extern "C" fn(link: *mut c_void) -> c_int>,
    /// Advances the link, and reports what happened to `events`. Notes that arrived before a
    /// failure are reported first. -EAGAIN is as good as 0.
    pub poll: Option<unsafe extern "C" fn(link: *mut c_void, events: *mut Events) -> c_int>,
    /// Optional. Runs about ten times a second, with a monotonic time. Fails if the path has
    /// stopped answering, but not because the peer makes no calls.
    pub tend: Option<unsafe extern "C" fn(link: *mut c_void, now_us: u64) -> c_int>,
    /// Optional. Returns how many packets the link has sent again.
    pub retransmits: Option<unsafe extern "C" fn(link: *mut c_void) -> u64>,
}
