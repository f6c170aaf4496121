//! A started plugin: one context, its devices and its listeners.

use crate::connection::End;
use crate::library::{Library, list_versions};
use crate::properties::Devices;
use crate::table::{POISON, Raw, Table, call, slot};
use std::ffi::{OsStr, c_int};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use weft_abi as abi;
use weft_core::transport::{Handle, Listener, Receiver, Sender, Transport};
use weft_core::{Context, Device, DeviceId, Error, Qos, Result, error, lock};

/// The ways in which NCCL's calls vary. The default is the easiest on a plugin.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CallQuirks {
    /// Leaves rubbish in the outputs of `isend`, `irecv` and `test`, as NCCL does, and fails a
    /// call that does not overwrite it or that stores too many sizes.
    pub dirty_outputs: bool,
    /// From v9, marks single receives as needing no completion, as NCCL does for LL and LL128.
    pub optional_completion: bool,
    /// Passes no `sizes` to `test`, as NCCL's bootstrap does.
    pub null_sizes: bool,
}

/// What the connections share. The last one to go finalizes the context.
pub struct Session {
    pub table: Table,
    pub version: u32,
    pub quirks: CallQuirks,
    context: Raw,
    close_failure: Arc<Mutex<Option<Error>>>,
}

// SAFETY: NCCL uses a context from several threads.
unsafe impl Send for Session {}
// SAFETY: plugins allow calls on one context from several threads at once.
unsafe impl Sync for Session {}

impl Session {
    /// Keeps the first failure of a close, which `drop` cannot return.
    pub fn closed(&self, result: Result<()>) {
        if let Err(failure) = result {
            lock(&self.close_failure).get_or_insert(failure);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: the context is live, and its connections are closed.
        self.closed(unsafe { self.table.finalize(self.context) });
    }
}

/// A plugin after its `init`. From v11 it is one context, finalized when this and all its
/// connections are dropped.
pub struct Foreign {
    session: Arc<Session>,
    name: String,
    path: PathBuf,
    devices: Mutex<Devices>,
}

impl Foreign {
    /// Opens a plugin as [`Library::open`] does, and starts it through ABI `version` or else its
    /// newest.
    ///
    /// # Safety
    /// The plugin's code runs in this process, and must keep to NCCL's interface.
    pub unsafe fn load(name: impl AsRef<OsStr>, version: Option<u32>) -> Result<Self> {
        // SAFETY: the caller trusts the plugin.
        unsafe { Self::start(&Library::open(name)?, version, CallQuirks::default()) }
    }

    /// Calls `init` in an open library.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    pub unsafe fn start(
        library: &Library,
        version: Option<u32>,
        quirks: CallQuirks,
    ) -> Result<Self> {
        let (path, versions) = (library.path().to_owned(), library.versions());
        let version = version.or(versions.last().copied()).unwrap_or_default();
        let Some(address) = library.table(version).filter(|_| versions.contains(&version)) else {
            let (path, versions) = (path.display(), list_versions(&versions));
            return Err(error!(Usage, "{path} has no ABI v{version}; choose among {versions}"));
        };
        let attempt = || format!("cannot start {}", path.display());
        let communicator = u64::from_ne_bytes(weft_core::random_bytes()?);
        // SAFETY: the address is that version's table, and the caller trusts the plugin.
        unsafe {
            let table = Table::read(address, version);
            // NCCL, too, takes the name before `init`.
            let name = table.name();
            let context = table.init(communicator).context(attempt)?;
            // Some plugins fill in their table during `init`.
            let table = Table::read(address, version);
            let session =
                Session { table, version, quirks, context, close_failure: Arc::default() };
            let devices = Mutex::new(Devices::read(&table, version).context(attempt)?);
            Ok(Self { session: Arc::new(session), name, path, devices })
        }
    }

    /// The ABI version in use.
    pub fn abi(&self) -> u32 {
        self.session.version
    }

    /// The plugin's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The properties that the plugin left unwritten or out of range. [`Transport::devices`] shows
    /// harmless values in their place.
    pub fn property_faults(&self) -> Vec<String> {
        lock(&self.devices).faults.clone()
    }

    /// Makes the calls with which NCCL tears down a connection that failed to open.
    pub fn close_null(&self) -> Result<()> {
        let table = &self.session.table;
        // SAFETY: NCCL passes these too.
        unsafe {
            call!("closeSend", slot!(table, close_send), null_mut())?;
            call!("closeRecv", slot!(table, close_recv), null_mut())
        }
    }

    /// Drops the plugin, and returns the first failure of a close or of `finalize` so far.
    pub fn finish(self) -> Result<()> {
        let failure = self.session.close_failure.clone();
        drop(self);
        lock(&failure).take().map_or(Ok(()), Err)
    }

    /// Plugins index their device tables unchecked.
    fn index(&self, device: DeviceId) -> Result<c_int> {
        let count = lock(&self.devices).list.len();
        if device >= count {
            return Err(error!(Argument, "{} has no device {device}, only {count}", self.name));
        }
        Ok(device as c_int)
    }
}

impl Transport for Foreign {
    fn name(&self) -> &str {
        &self.name
    }

    fn devices(&self) -> Vec<Device> {
        lock(&self.devices).list.clone()
    }

    fn fuse(&self, members: &[DeviceId]) -> Result<DeviceId> {
        let refusal = || error!(Usage, "{} cannot fuse devices {members:?}", self.name);
        let mut group = abi::VDevicePropsV12::default();
        for (position, &member) in members.iter().enumerate() {
            *group.devs.get_mut(position).ok_or_else(refusal)? = self.index(member)?;
            group.ndevs += 1;
        }
        let Session { table, version, .. } = &*self.session;
        // SAFETY: the plugin is initialised, and the members exist.
        unsafe {
            let device = table.fuse(group)?.ok_or_else(refusal)?;
            *lock(&self.devices) = Devices::read(table, *version)?;
            Ok(device as DeviceId)
        }
    }

    fn listen(&self, device: DeviceId) -> Result<(Box<dyn Listener>, Handle)> {
        let session = &self.session;
        // The spare room catches a handle that is too long.
        let mut room = [POISON; 8 * abi::HANDLE_BYTES];
        room[..abi::HANDLE_BYTES].fill(0);
        let device = self.index(device)?;
        // SAFETY: the context is live, and there is room for a handle.
        let raw =
            unsafe { session.table.listen(session.context, device, room.as_mut_ptr().cast()) }?;
        if raw.is_null() {
            return Err(error!(Internal, "listen returned success and no listener"));
        }
        let listener = Listening { session: session.clone(), raw, used: false };
        if let Some(last) = room[abi::HANDLE_BYTES..].iter().rposition(|&byte| byte != POISON) {
            let over = last + 1;
            return Err(error!(Internal, "listen wrote {over} bytes past the 128 of its handle"));
        }
        Ok((Box::new(listener), std::array::from_fn(|at| room[at])))
    }

    fn connect(
        &self,
        device: DeviceId,
        handle: &mut Handle,
        qos: Qos,
    ) -> Result<Option<Box<dyn Sender>>> {
        let session = &self.session;
        let class = qos.traffic_class.and_then(|class| class.try_into().ok());
        let config = abi::CommConfig { traffic_class: class.unwrap_or(abi::TRAFFIC_CLASS_UNSET) };
        let (device, handle) = (self.index(device)?, handle.as_mut_ptr().cast());
        // SAFETY: the context is live, and the handle is writable.
        let comm = unsafe { session.table.connect(session.context, device, config, handle) }?;
        Ok((!comm.is_null()).then(|| Box::new(End::<true>::new(session.clone(), comm)) as _))
    }
}

struct Listening {
    session: Arc<Session>,
    raw: Raw,
    used: bool,
}

// SAFETY: NCCL does not tie a listener to a thread.
unsafe impl Send for Listening {}

impl Listener for Listening {
    fn accept(&mut self) -> Result<Option<Box<dyn Receiver>>> {
        if self.used {
            return Err(error!(Usage, "a listener yields only one connection; listen again"));
        }
        // SAFETY: the listener is open.
        let comm = unsafe { self.session.table.accept(self.raw) }?;
        self.used = !comm.is_null();
        Ok(self.used.then(|| Box::new(End::<false>::new(self.session.clone(), comm)) as _))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let close = slot!(&self.session.table, close_listen);
        // SAFETY: the listener is open, and is not used again.
        self.session.closed(unsafe { call!("closeListen", close, self.raw) });
    }
}
