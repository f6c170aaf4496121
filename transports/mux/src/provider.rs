//! What a messaging library supplies: [`Provider`] to find devices, [`Endpoint`] to move bytes.

use std::sync::LazyLock;
use std::time::{Duration, Instant};
use weft_core::fabric::{Fabric, Target};
use weft_core::settings::Declaration;
use weft_core::{Device, DeviceId, Env, Error, Memory, MemoryKind, Report, Result};
use weft_oob::Network;

/// A messaging library.
pub trait Provider: Send + Sync + Sized + 'static {
    /// Its name in `WEFT_TRANSPORT`.
    const NAME: &'static str;
    /// The settings that [`discover`](Self::discover) reads.
    const SETTINGS: &'static [Declaration];

    /// Its endpoint on one device.
    type Endpoint: Endpoint;
    /// What its out-of-band channels cross: TCP, except in a simulation.
    type OobFabric: Fabric;

    /// Chooses the interfaces for out-of-band channels.
    fn open_oob(env: &Env, report: &mut Report) -> Result<Network<Self::OobFabric>>;

    /// Loads the library and chooses devices. `interfaces` are those that TCP would use.
    fn discover(env: &Env, interfaces: &[Device], report: &mut Report) -> Result<(Self, Plan)>;

    /// Opens the one endpoint of `device`, when it is first needed.
    fn open_endpoint(&self, device: DeviceId) -> Result<Self::Endpoint>;
}

/// What a [`Provider`] has decided.
pub struct Plan {
    /// The devices. One that has an interface's name is taken to be that interface.
    pub devices: Vec<Device>,
    /// What both ends of a link must have in common, in words that can stand in an error.
    pub compat_id: String,
    /// How puts travel.
    pub transfer: Transfer,
    /// See [`Tuning::eager_limit`](weft_core::fabric::Tuning::eager_limit).
    pub eager_limit: usize,
    /// How long a running peer may go unheard before its path counts as dead.
    pub patience: Duration,
    /// The endpoints take [`Work::SignalledWrite`].
    pub signals_writes: bool,
    /// See [`longest_polled_receive`](weft_core::settings::Protocols::longest_polled_receive).
    pub polled_bytes: usize,
}

/// How puts travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// As [`Work::Send`] and [`Work::Receive`].
    Tagged,
    /// As [`Work::Write`] and [`Work::SignalledWrite`].
    Rma,
}

/// An endpoint's name for another endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerHandle(pub u64);

/// An endpoint's name for a registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region(pub usize);

/// A range of registered memory.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// The first byte.
    pub address: *mut u8,
    /// The length in bytes.
    pub len: usize,
    /// Where it lives.
    pub kind: MemoryKind,
    /// The registration that covers it.
    pub region: Region,
}

// SAFETY: it only names memory. Whoever starts work on it answers for the access.
unsafe impl Send for Buffer {}

/// What an endpoint does with a buffer. All of it is reliable, and none of it is ordered.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// Sends it to the peer's [`Completion::Message`]. It is no longer than
    /// [`longest_message`](crate::longest_message).
    Message(PeerHandle),
    /// Sends it to the peer's receive of the same tag, which may be started later.
    Send {
        /// Where to.
        peer: PeerHandle,
        /// Selects the receive.
        tag: u32,
        /// Reaches the peer in [`Completion::Done`].
        stamp: u32,
    },
    /// Fills it from a send with this tag, from any peer.
    Receive(u32),
    /// Writes it to a peer's memory, and is done only when the bytes are in place there.
    Write(PeerHandle, Target),
    /// The same, and the peer gets this number in a [`Completion::Signal`].
    SignalledWrite(PeerHandle, Target, u32),
    /// Has this endpoint's own NIC read it, which is one byte of GPU memory, and discards the
    /// result.
    Flush,
}

/// What came of [`Endpoint::start`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// A completion will follow.
    Pending,
    /// The buffer is free already, and no completion follows. Never said of a receive.
    Done,
    /// There is no room, and nothing happened.
    Busy,
}

/// What an endpoint reports.
pub enum Completion<'a> {
    /// A peer's message.
    Message(&'a [u8]),
    /// All the bytes of a peer's [`Work::SignalledWrite`] to this endpoint are in place.
    Signal {
        /// The writer's number.
        signal: u32,
        /// The write's length.
        len: usize,
    },
    /// Some work has finished.
    Done {
        /// What it was started with.
        token: usize,
        /// For a receive, the length that was sent.
        len: usize,
        /// For a receive, the sender's stamp.
        stamp: u32,
    },
    /// The receive with this token was cancelled before it matched.
    Cancelled(usize),
    /// The work with this token has failed, and no longer touches its buffer.
    Failed(usize, Error),
    /// This peer can no longer be named. Its pending work still completes or fails.
    Lost(PeerHandle, Error),
}

/// One endpoint that reaches any number of peers. It gets one call at a time, from any thread.
///
/// # Safety
/// Work touches its buffer only until its completion is reported, or until
/// [`reset`](Self::reset) returns. After that no peer's write lands either.
pub unsafe trait Endpoint: Send + 'static {
    /// What a peer passes to [`connect`](Self::connect). After a reset, this opens a new endpoint.
    fn address(&mut self) -> Result<Vec<u8>>;

    /// Learns of a peer. It is asked once for each address, until that peer is lost.
    fn connect(&mut self, address: &[u8]) -> Result<PeerHandle>;

    /// Registers memory, even while no endpoint can be opened. The registration outlasts resets.
    ///
    /// # Safety
    /// The memory must stay mapped until it is deregistered or the endpoint is dropped.
    unsafe fn register(&mut self, memory: Memory<'_>) -> Result<Region>;

    /// Ends a registration on which no work is pending.
    fn deregister(&mut self, region: Region);

    /// Names `buffer` for a peer's [`Work::Write`]. Adding to the address moves within it.
    fn target(&self, _buffer: Buffer) -> Target {
        Target::default()
    }

    /// How many receives may be pending at once.
    fn receive_depth(&self) -> usize;

    /// Starts `work`. Tokens are small numbers, and each names one piece of work at a time.
    ///
    /// # Safety
    /// The buffer must lie in its region, and stay valid until the work ends.
    unsafe fn start(&mut self, token: usize, work: Work, buffer: Buffer) -> Result<Start>;

    /// Cancels a pending receive, unless it has matched.
    fn cancel(&mut self, token: usize);

    /// Advances all work. After an error the endpoint is reset.
    fn progress(&mut self, sink: &mut impl FnMut(Completion<'_>)) -> Result<()>;

    /// Closes the endpoint, and forgets every peer and all pending work.
    fn reset(&mut self);

    /// A monotonic time, by which the shared endpoint sets all its deadlines.
    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }
}
