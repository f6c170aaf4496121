//! What a vendor implements: [`Fabric`] to find devices and open links, [`Link`] to move bytes.
//!
//! A link is one reliable path between two devices. It carries small ordered *notes* both ways,
//! and *puts* from the end that dialled into buffers that the other end exposed. It knows nothing
//! of tags, matching, acknowledgements, striping or failover: on any trouble it returns an error,
//! and the engine drops it and dials another.

use crate::settings::Declaration;
use crate::{Device, DeviceId, Env, Memory, MemoryKind, Qos, Report, Result, error};
use std::ops::{Add, AddAssign};
use std::os::fd::BorrowedFd;
use std::time::Duration;

/// Every link carries notes of this many bytes in both directions. From the end that dialled, it
/// also carries notes longer by [`Tuning::eager_limit`].
pub const NOTE_BYTES: usize = 1024;

/// From this round trip a path is long: waiting for its far end costs more than copying a message.
pub const LONG_PATH: Duration = Duration::from_millis(2);

/// The number of buffers that can be exposed on one link at once.
pub const SLOTS: usize = 256;

/// Where a device listens, in the fabric's own encoding. It comes from a peer, so check it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(Vec<u8>);

impl Address {
    /// The longest address: what NCCL's handle has room for.
    pub const MAX_LEN: usize = 88;

    /// Wraps at most [`MAX_LEN`](Self::MAX_LEN) bytes.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > Self::MAX_LEN {
            let (len, limit) = (bytes.len(), Self::MAX_LEN);
            return Err(error!(Argument, "an address of {len} bytes exceeds the limit of {limit}"));
        }
        Ok(Self(bytes.to_vec()))
    }

    /// The encoding.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// How well a device reaches an address. The engine pairs the devices of two hosts by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// There is no path.
    Never,
    /// There may be a path.
    Routed,
    /// Both are on one subnet.
    Direct,
}

/// The message sizes and the times that suit a fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// Host messages up to this size travel inside a note, with no wait for the receiver. At most
    /// 64 KiB. The engine uses 0 where the receiving device reaches GPU memory.
    pub eager_limit: usize,
    /// For links on which a put gains from threads, rails or compression. Messages longer than this
    /// are eager only where they would arrive sooner, and never while the link
    /// [wants puts](Link::wants_puts).
    pub short_eager_limit: Option<usize>,
    /// Longer messages are cut into puts of about this size.
    pub piece_bytes: usize,
    /// For links that move several puts at once. A message too short for four whole pieces is still
    /// cut in up to four, of about this size or more, unless its connection has several under way.
    pub short_piece_bytes: Option<usize>,
    /// Raises the default of `WEFT_TIMEOUT` to this, where the fabric's own settings ask to outlive
    /// longer outages.
    pub min_timeout: Duration,
    /// For links on which a put costs little. Over several rails, a message is cut so that each
    /// has a share, into pieces of about this size or more.
    pub least_share_bytes: Option<usize>,
    /// How long a receiver's news may wait for more to share its note, while the sender has other
    /// work. The default suits TCP, where a note costs as much as moving 32 KiB does.
    pub note_delay: Duration,
    /// For links whose poll makes no system call. One send that has no credit yet is taken, and
    /// starts in the poll that brings the credit.
    pub defers_sends: bool,
}

impl Tuning {
    /// See the fields.
    pub const fn new(eager_limit: usize, piece_bytes: usize) -> Self {
        Self {
            eager_limit,
            short_eager_limit: None,
            piece_bytes,
            short_piece_bytes: None,
            min_timeout: Duration::ZERO,
            least_share_bytes: None,
            note_delay: Duration::from_micros(60),
            defers_sends: false,
        }
    }
}

/// The lesser of two fabrics that the engine has joined into one.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Fallback {
    /// Its own [`Fabric::name`].
    pub name: &'static str,
    /// This device and all later ones are its own, and are hidden from the caller.
    pub first_device: DeviceId,
    /// For a peer that only it reaches.
    pub tuning: Tuning,
}

/// A kind of network. Its methods are off the data path, run on any thread, and never wait for a
/// peer.
pub trait Fabric: Send + Sync + Sized + 'static {
    /// Its name in `WEFT_TRANSPORT` and in errors. Peers compare the first 12 bytes.
    const NAME: &'static str;
    /// The settings that [`open`](Self::open) reads.
    const SETTINGS: &'static [Declaration] = &[];

    /// A registration with one device. Dropping it deregisters.
    type Key: Send + Sync + 'static;
    /// Accepts any number of links on one device.
    type Listener: Send + 'static;
    /// A link being opened. Dropping it gives up.
    type Dial: Send + 'static;
    /// An open link.
    type Link: Link<Key = Self::Key>;

    /// Stands in for [`NAME`](Self::NAME) where that is not known at compile time.
    fn name(&self) -> &'static str {
        Self::NAME
    }

    /// Finds the devices, and says in `report` why each is used or not. Fails if none is usable.
    fn open(env: &Env, report: &mut Report) -> Result<Self>;

    /// The usable devices. The list never changes.
    fn devices(&self) -> &[Device];

    /// The message sizes that suit this fabric.
    fn tuning(&self) -> Tuning {
        Tuning::new(1024, 1 << 20)
    }

    /// Starts listening on `device`. The engine keeps one listener a device for all connections.
    fn listen(&self, device: DeviceId) -> Result<(Self::Listener, Address)>;

    /// A link that a peer opened, if one is ready. Strangers are dropped without an error.
    fn poll_accept(&self, listener: &mut Self::Listener) -> Result<Option<Self::Link>>;

    /// Says how to wait until [`poll_accept`](Self::poll_accept) has work. It is also called about
    /// twice a second whatever this says, so that a listener can keep its deadlines.
    fn arm_listener<'a>(&self, _listener: &'a mut Self::Listener) -> Readiness<'a> {
        Readiness::Poll
    }

    /// Starts opening a link from `device` to a listener.
    fn dial(&self, device: DeviceId, peer: &Address, qos: Qos) -> Result<Self::Dial>;

    /// The link, once it is open. The engine supplies the deadline and the retries.
    /// [`Refused`](crate::ErrorKind::Refused) means that the listener no longer exists.
    fn poll_dial(&self, dial: &mut Self::Dial) -> Result<Option<Self::Link>>;

    /// Whether the peer's host has taken the call, and only its process has yet to answer. That
    /// process may be stopped, so the engine then sets no deadline, and
    /// [`poll_dial`](Self::poll_dial) must fail if the host stops answering.
    fn awaits_peer(&self, _dial: &Self::Dial) -> bool {
        false
    }

    /// Does for the lost links of `device` what their [`Link::flush`] would have done, and
    /// returns whether it could. It may wait for the device, and runs on any thread.
    ///
    /// The engine does not wait for [`Link::poll_close`] first, and does not call again. A fabric
    /// whose links can still write while they close must return false, and flush in
    /// [`flush_closed_links`](Self::flush_closed_links).
    ///
    /// # Safety
    /// `last` must be registered with `device` until the call returns.
    unsafe fn flush_device(&self, _device: DeviceId, _last: Span<'_, Self::Key>) -> bool {
        false
    }

    /// Makes what links that have since been closed wrote to GPU memory visible to the GPU, where
    /// [`flush_device`](Self::flush_device) has not. It runs on the caller's thread.
    fn flush_closed_links(&self) -> Result<()> {
        Ok(())
    }

    /// Registers `memory` with `device`. The engine caches the result. An error of the kind
    /// [`Remote`](crate::ErrorKind::Remote) says that this device is out of service, and that the
    /// others may be used without it.
    ///
    /// # Safety
    /// The memory must stay mapped until the key is dropped, unless
    /// [`shares_keys_with_parts`](Self::shares_keys_with_parts) allows otherwise.
    unsafe fn register(&self, device: DeviceId, memory: Memory<'_>) -> Result<Self::Key>;

    /// Whether the key of a range may also serve a later registration of a part of it. Such a key
    /// lives as long as the part's registration, so it must do no harm once the rest of its range
    /// is unmapped. That holds where the kernel pins the pages, and nothing registers them again.
    fn shares_keys_with_parts(&self) -> bool {
        false
    }

    /// A key that fits any host memory, if this fabric needs no registration.
    fn universal_key(&self) -> Option<&Self::Key> {
        None
    }

    /// How well `device` reaches `peer`.
    fn reach(&self, _device: DeviceId, _peer: &Address) -> Reach {
        Reach::Routed
    }

    /// `peer` as a person would write it.
    fn describe(&self, peer: &Address) -> String {
        peer.bytes().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// The same as [`open`](Self::open), to stand in for a fabric whose network may die.
    #[doc(hidden)]
    fn open_as_fallback(env: &Env, report: &mut Report) -> Result<Self> {
        Self::open(env, report)
    }

    /// Whether NCCL may be given other defaults for a rank on this fabric. Ranks that differ in
    /// those hang, so it must not share a job with hosts that lack it.
    #[doc(hidden)]
    fn has_job_defaults(&self) -> bool {
        false
    }

    /// Only a fabric that is made of two has one.
    #[doc(hidden)]
    fn fallback(&self) -> Option<Fallback> {
        None
    }

    /// The same as [`describe`](Self::describe), for an address of the fabric that `device` is of.
    #[doc(hidden)]
    fn describe_from(&self, _device: DeviceId, peer: &Address) -> String {
        self.describe(peer)
    }
}

/// A non-empty range of registered memory. It is never a slice: a device may be writing it, and
/// the CPU may be unable to read it.
pub struct Span<'a, K> {
    /// The first byte.
    pub address: *mut u8,
    /// The length in bytes.
    pub len: usize,
    /// Where it lives.
    pub kind: MemoryKind,
    /// A registration with the link's device that covers it.
    pub key: &'a K,
}

/// Names an exposed buffer to the peer's link, in whatever way the fabric likes: an address and a
/// remote key, or just the slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    /// The fabric's first word.
    pub address: u64,
    /// The fabric's second word.
    pub key: u64,
}

/// One write into a buffer that the peer exposed. A buffer takes several, in any order.
pub struct Put<'a, K> {
    /// Comes back in [`Event::Sent`].
    pub op: u32,
    /// The bytes.
    pub source: Span<'a, K>,
    /// What the peer's [`Link::expose`] returned.
    pub target: Target,
    /// Where the bytes go within that buffer: a multiple of [`LINE`](crate::LINE).
    pub offset: usize,
    /// Reaches the peer in [`Event::Landed`], like the immediate of an RDMA write.
    #[doc(alias = "immediate")]
    pub stamp: u32,
}

/// Whether a link took some work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// It did.
    Yes,
    /// It is full, and nothing happened. The engine polls and tries again.
    Busy,
}

/// How the engine's thread learns that a link or a listener has work, while the job makes no call.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Readiness<'a> {
    /// It must ask, about ten times a second.
    Poll,
    /// This descriptor is readable while there is work. It stays open as long as its owner lives.
    Descriptor(BorrowedFd<'a>),
}

/// What a link reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// The peer's next note.
    Note(&'a [u8]),
    /// The link has done its part for the put with this `op`. The engine holds the source until the
    /// peer has acknowledged it as well.
    Sent(u32),
    /// All the bytes of one of the peer's puts are in place.
    #[doc(alias = "remote completion")]
    Landed {
        /// The put's stamp.
        stamp: u32,
        /// The put's length.
        len: usize,
    },
    /// The flush with this `op` is done.
    Flushed(u32),
}

/// What compression and checking did on one link. Each count only grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WireCounts {
    /// The payload bytes that this end sent compressed, as it was given them.
    pub bytes_before_compression: u64,
    /// What those bytes came to on the wire.
    pub bytes_after_compression: u64,
    /// The frames that this end received with a bad checksum or authentication tag.
    pub corrupt_frames: u64,
}

impl Add for WireCounts {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        self += other;
        self
    }
}

impl AddAssign for WireCounts {
    fn add_assign(&mut self, other: Self) {
        self.bytes_before_compression += other.bytes_before_compression;
        self.bytes_after_compression += other.bytes_after_compression;
        self.corrupt_frames += other.corrupt_frames;
    }
}

/// One reliable path. The engine makes one call at a time, from any thread. After an error it only
/// closes and drops the link.
///
/// # Safety
/// A link depends on a put's source only until it has reported [`Event::Sent`] and the put has
/// landed, and writes an exposed buffer only as the peer's puts direct.
/// **Once it is dropped, nothing touches either again**: no thread, no
/// kernel operation, no device. It writes each [`LINE`](crate::LINE) whole or in address order,
/// as [`copy_in_order`](crate::copy_in_order) does.
pub unsafe trait Link: Send + 'static {
    /// The fabric's [`Key`](Fabric::Key).
    type Key;

    /// Copies `note` for delivery after all earlier notes. See [`NOTE_BYTES`] for its length. A
    /// new link takes its first note without being busy.
    #[doc(alias = "send", alias = "active message")]
    fn tell(&mut self, note: &[u8]) -> Result<Posted>;

    /// Lets the peer put into `buffer` until `slot` is withdrawn. `slot` is not exposed already.
    ///
    /// # Safety
    /// The buffer and its key must stay valid until then, or until the link is dropped.
    #[doc(alias = "advertise")]
    unsafe fn expose(&mut self, slot: u8, buffer: Span<'_, Self::Key>) -> Result<Target>;

    /// Says that no more puts will come for `slot`. A link that places bytes in software rejects
    /// any that do.
    fn withdraw(&mut self, _slot: u8) {}

    /// Starts a put.
    ///
    /// # Safety
    /// The source and its key must stay valid and unchanged until the put is both
    /// [`Sent`](Event::Sent) and [`Landed`](Event::Landed), or until the link is dropped. If the
    /// link [has copied it](Self::has_copied_puts), `Sent` is enough.
    #[doc(alias = "RDMA write")]
    unsafe fn put(&mut self, put: Put<'_, Self::Key>) -> Result<Posted>;

    /// Starts making what has landed in GPU memory visible to the GPU. `last` lies in the newest
    /// such buffer. Only links of devices that reach GPU memory are asked.
    ///
    /// # Safety
    /// `last` and its key must stay valid until [`Event::Flushed`], or until the link is dropped.
    unsafe fn flush(&mut self, _op: u32, _last: Span<'_, Self::Key>) -> Result<Posted> {
        Err(error!(Internal, "this fabric claims GPU memory and does not implement flush"))
    }

    /// Follows each batch of notes, puts and flushes, so that a link may hold them back and start
    /// them in one call. Returns whether every note so far will arrive with no further call.
    #[doc(alias = "doorbell")]
    fn push(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Advances the link and reports what happened. Notes that arrived before a failure are
    /// reported before it.
    #[doc(alias = "progress")]
    fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()>;

    /// Runs about ten times a second, with a monotonic time, unless the link [is
    /// quiet](Self::is_quiet). Fails if the path has stopped answering. A peer that merely makes
    /// no calls must not fail it.
    #[doc(alias = "tick")]
    fn tend(&mut self, _now: Duration) -> Result<()> {
        Ok(())
    }

    /// Follows a poll, and says how to wait for the next note or for the link's failure.
    fn arm(&mut self) -> Readiness<'_> {
        Readiness::Poll
    }

    /// Whether the link needs neither [`tend`](Self::tend) nor [`poll`](Self::poll) until the
    /// descriptor of [`arm`](Self::arm) is readable, or the engine gives it work.
    fn is_quiet(&self) -> bool {
        false
    }

    /// Whether the peer's host is known to hold every note so far, so that they would be read even
    /// if this process exited now. Without that, a close waits for the peer's process to say so.
    fn is_delivered(&self) -> bool {
        false
    }

    /// For a link whose drop would have to wait: starts or advances the closing, and returns
    /// whether nothing touches the caller's memory any more. From the first call the engine makes
    /// no other, completes no request and ends no registration, until it returns true.
    fn poll_close(&mut self) -> bool {
        true
    }

    /// The shortest round trip that the path has shown, if the link knows. Over a [`LONG_PATH`],
    /// longer messages are sent eagerly. The engine asks often, so it must cost no system call.
    fn least_round_trip(&self) -> Option<Duration> {
        None
    }

    /// Whether every put that the link has reported sent was copied, so that its source may change
    /// before it has landed. Over a long path, the engine then completes such sends early.
    fn has_copied_puts(&self) -> bool {
        false
    }

    /// Whether messages above [`Tuning::short_eager_limit`] should be puts for now, as when the link
    /// would compress them.
    fn wants_puts(&self) -> bool {
        false
    }

    /// How many bytes the peer's host has acknowledged, if the link knows. Where several puts share
    /// the wire they land in bunches, and this tells a slow link from a stuck one in between.
    fn acknowledged_bytes(&self) -> Option<u64> {
        None
    }

    /// How many bytes the link has read, if a [`poll`](Self::poll) can stop in the middle of a put
    /// that has notes behind it. To get those, the engine polls again while this grows. It must cost
    /// no system call.
    fn bytes_read(&self) -> u64 {
        0
    }

    /// How many packets the link has sent again, if it knows.
    fn retransmits(&self) -> u64 {
        0
    }

    /// What the link has compressed, and what it has found corrupt. The engine asks often, so it
    /// must cost no system call. It asks once more after an error, so the frame that failed the
    /// link must be counted by then.
    fn wire_counts(&self) -> WireCounts {
        WireCounts::default()
    }
}
