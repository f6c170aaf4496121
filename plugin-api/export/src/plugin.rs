//! The process-wide state: the transport, its devices, and the contexts and listeners in use.

use crate::devices::Devices;
use crate::guard::Guard;
use crate::{Plugin, key, logger};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use weft_abi::Logger;
use weft_core::transport::{Handle, Listener, Transport};
use weft_core::{Context as _, Env, Qos, Report, Result, Verdict, error, info, lock, warn};
use weft_core::{DeviceId, PerProcess, Process};

/// A forked child starts afresh, so what it finalizes or opens is never its parent's.
static STATE: PerProcess<Mutex<Option<State>>> = PerProcess::new(Mutex::default);

/// Names a context or a listener to C. Unlike a pointer, a stale one is harmless.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(usize);

impl Key {
    /// The context of callers before v11, which names none.
    pub const NONE: Self = Self(0);

    pub fn of(pointer: *mut c_void) -> Self {
        Self(pointer.addr())
    }

    pub fn pointer(self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.0)
    }
}

/// A listener that has not been closed.
pub struct Listening {
    pub listener: Mutex<Box<dyn Listener>>,
    pub guard: Guard,
    pub context: Key,
    pub device: DeviceId,
}

/// What NCCL says about a communicator when it asks for a context.
pub struct Communicator {
    /// The same on all of its ranks.
    pub id: u64,
    pub qos: Qos,
    /// The handles of its unfinished connects, for which NCCL has no call to give up.
    connecting: BTreeSet<Handle>,
}

impl Communicator {
    pub fn new(id: u64, qos: Qos) -> Self {
        Self { id, qos, connecting: BTreeSet::new() }
    }
}

/// What the first successful `init` creates. No data call touches it.
pub struct State {
    pub transport: &'static dyn Transport,
    pub devices: Devices,
    pub listeners: BTreeMap<Key, Arc<Listening>>,
    contexts: BTreeMap<Key, Communicator>,
    /// A caller of v6 to v10 is present, and will never say that it has left.
    used_without_context: bool,
    last_key: usize,
}

impl State {
    pub fn new_key(&mut self) -> Key {
        self.last_key += 1;
        Key(self.last_key)
    }

    /// What the communicator behind `context` asked for.
    pub fn qos(&self, context: Key) -> Qos {
        self.contexts.get(&context).map(|communicator| communicator.qos).unwrap_or_default()
    }

    /// The newest context of the communicator with this `id`.
    pub fn context_of(&self, id: u64) -> Option<Key> {
        self.contexts.iter().rev().find(|(_, served)| served.id == id).map(|(&key, _)| key)
    }

    /// Records how a connect of `context` to the listener of `handle` stands.
    pub fn track_connect(&mut self, context: Key, handle: &Handle, is_unfinished: bool) {
        match self.contexts.get_mut(&context) {
            Some(communicator) if is_unfinished => _ = communicator.connecting.insert(*handle),
            Some(communicator) => _ = communicator.connecting.remove(handle),
            None => {}
        }
    }
}

/// Lends the state to `body`, which should be brief: every communicator's set-up shares the lock.
pub fn with<T>(body: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
    let uninitialised = || error!(Usage, "the plugin was called before a successful init");
    body(lock(STATE.get()).as_mut().ok_or_else(uninitialised)?)
}

/// Whether the communicator with this `id` has initialised the plugin, and not finalised it.
pub fn serves(id: u64) -> bool {
    with(|state| Ok(state.context_of(id).is_some())).unwrap_or(false)
}

/// Opens the transport if need be, and adds a user: one with a context if it names itself.
pub fn init<P: Plugin>(
    logger: Logger,
    communicator: Option<Communicator>,
    env: fn() -> Env,
) -> Result<Key> {
    let mut state = lock(STATE.get());
    // SAFETY: `Plugin` promises a constant C string.
    logger::attach(logger, unsafe { CStr::from_ptr(P::NAME) });
    let state = match &mut *state {
        Some(state) => state,
        None => state.insert(open::<P>(&env()).context(|| "cannot start")?),
    };
    let key = state.new_key();
    match communicator {
        Some(communicator) => _ = state.contexts.insert(key, communicator),
        None => state.used_without_context = true,
    }
    Ok(key)
}

fn open<P: Plugin>(env: &Env) -> Result<State> {
    stay_loaded();
    // The standard library reads `RUST_MIN_STACK` once, for its first thread. Have it do so now:
    // later, that `getenv` could race with a `setenv` in the host program.
    _ = std::thread::Builder::new().spawn(|| ()).map(JoinHandle::join);
    let mut report = Report::default();
    let transport = P::open(env, &mut report);
    for finding in report.findings() {
        // After a failure NCCL falls back in silence, and the findings are the explanation.
        if transport.is_err() || finding.verdict == Verdict::Warning {
            warn!("{finding}");
        } else {
            info!("{finding}");
        }
    }
    let transport = transport.or_else(|cause| key::block_fallback(env, cause))?;
    Ok(State {
        devices: Devices::new(&*transport)?,
        transport: Box::leak(transport),
        listeners: BTreeMap::new(),
        contexts: BTreeMap::new(),
        used_without_context: false,
        // Keys that a child has inherited must name nothing here.
        last_key: (Process::current().generation() as usize) << 32,
    })
}

/// Keeps this library mapped after NCCL's `dlclose`, since its threads may still be running. It
/// covers a vendor who did not link with `-z nodelete`.
fn stay_loaded() {
    let mut library = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `library` when it succeeds, and `RTLD_NOLOAD` runs no code.
    unsafe {
        if libc::dladdr((&raw const STATE).cast(), library.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(library.assume_init().dli_fname, flags);
        }
    }
}

/// Ends `context`. NCCL also calls this after a failed `init`, so an unknown one is no error.
pub fn finalize(context: Key) {
    let mut state = lock(STATE.get());
    let Some(state) = &mut *state else { return };
    let Some(communicator) = state.contexts.remove(&context) else { return };
    // NCCL closes neither end of a connection that was still being set up.
    communicator.connecting.iter().for_each(|handle| state.transport.abandon(handle));
    state.listeners.retain(|_, listening| listening.context != context);
    if state.contexts.is_empty() && !state.used_without_context {
        state.devices.uncount_fused();
        // The lock stays held, or this would abandon the connects of a communicator that has just
        // begun. It is brief unless a completed send is still undelivered.
        state.transport.settle();
        logger::detach();
    }
}
