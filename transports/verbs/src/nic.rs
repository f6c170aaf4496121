//! An open RDMA device with its protection domain, and its asynchronous events.

use crate::api::{Api, Zeroed, created, succeeded};
use crate::data_direct::DataDirect;
use crate::sys::*;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use weft_core::{Context, Result, error, info, lock, warn};

/// Every link asks for events, and one look in this time serves them all.
const LOOK: Duration = Duration::from_millis(40);

/// What the kernel's rxe driver gives for a vendor.
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

/// The devices that libibverbs has a provider for.
pub struct DeviceList {
    api: &'static Api,
    list: NonNull<*mut ibv_device>,
    len: usize,
}

/// A device that is not open yet.
#[derive(Clone, Copy)]
pub struct Listed<'a> {
    api: &'static Api,
    device: &'a *mut ibv_device,
}

impl DeviceList {
    pub fn new(api: &'static Api) -> Result<Self> {
        let mut len = 0;
        // SAFETY: the call stores one `int`.
        match created(unsafe { (api.get_device_list)(&mut len) }) {
            Ok(list) => Ok(Self { api, list, len: len as usize }),
            Err(cause) if cause.raw_os_error() == Some(libc::ENOSYS) => {
                Err(error!(System, "the kernel has no RDMA support (the module ib_uverbs)"))
            }
            Err(cause) => Err(cause).context(|| "cannot list the RDMA devices"),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Listed<'_>> {
        // SAFETY: the list holds `len` devices until it is freed.
        let devices = unsafe { std::slice::from_raw_parts(self.list.as_ptr(), self.len) };
        devices.iter().map(|device| Listed { api: self.api, device })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and devices that were opened outlive it.
        unsafe { (self.api.free_device_list)(self.list.as_ptr()) };
    }
}

impl Listed<'_> {
    pub fn name(self) -> String {
        // SAFETY: the device is listed, and its name is terminated.
        unsafe { CStr::from_ptr((**self.device).name.as_ptr()) }.to_string_lossy().into()
    }

    /// Its directory under `/sys/class/infiniband`.
    pub fn folder(self) -> PathBuf {
        // SAFETY: the device is listed, and its path is terminated.
        let path = unsafe { CStr::from_ptr((**self.device).ibdev_path.as_ptr()) };
        OsStr::from_bytes(path.to_bytes()).into()
    }

    pub fn open(self) -> Result<Nic> {
        let (api, mut attributes) = (self.api, ibv_device_attr::zeroed());
        // SAFETY: the device is listed, each call gets the context that the first returned, and a
        // failure closes it.
        let (context, pd) = unsafe {
            let context = created((api.open_device)(*self.device)).context(
                || "it cannot be opened (a container needs the files under /dev/infiniband)",
            )?;
            let events = (*context.as_ptr()).async_fd;
            libc::fcntl(events, libc::F_SETFL, libc::O_NONBLOCK);
            let pd = succeeded((api.query_device)(context.as_ptr(), &mut attributes))
                .and_then(|()| created((api.alloc_pd)(context.as_ptr())))
                .inspect_err(|_| _ = (api.close_device)(context.as_ptr()));
            (context, pd.context(|| "it gives no protection domain")?)
        };
        Ok(Nic {
            api,
            name: self.name(),
            folder: self.folder(),
            guid: u64::from_be(attributes.sys_image_guid),
            is_soft_roce: attributes.vendor_id == SOFT_ROCE_VENDOR,
            data_direct: None,
            outages: (0..attributes.phys_port_cnt).map(|_| AtomicU32::new(0)).collect(),
            looked: Mutex::new(Instant::now()),
            context,
            pd,
        })
    }
}

pub struct Nic {
    pub api: &'static Api,
    pub name: String,
    pub folder: PathBuf,
    /// The same for every function of one card.
    pub guid: u64,
    pub is_soft_roce: bool,
    /// Only if the settings allow it.
    pub data_direct: Option<DataDirect>,
    /// How often each port has gone down.
    outages: Box<[AtomicU32]>,
    looked: Mutex<Instant>,
    context: NonNull<ibv_context>,
    pd: NonNull<ibv_pd>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Nic {}
// SAFETY: libibverbs locks the context and the domain itself, and the rest is `Sync`.
unsafe impl Sync for Nic {}

impl Nic {
    pub fn context(&self) -> *mut ibv_context {
        self.context.as_ptr()
    }

    pub fn pd(&self) -> *mut ibv_pd {
        self.pd.as_ptr()
    }

    pub fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table never changes.
        unsafe { &*ptr::addr_of!((*self.context()).ops) }
    }

    /// Ports count from 1.
    pub fn port_count(&self) -> u8 {
        self.outages.len() as u8
    }

    pub fn query_port(&self, port: u8) -> Result<ibv_port_attr> {
        let mut attributes = ibv_port_attr::zeroed();
        // SAFETY: the context is open, and this version of the call fills no more than the struct.
        succeeded(unsafe { (self.api.query_port)(self.context(), port, &mut attributes) })
            .context(|| format!("cannot query port {port} of {}", self.name))?;
        Ok(attributes)
    }

    /// How often `port` has gone down, as of a moment ago or, if `exactly`, as of now.
    pub fn outages(&self, port: u8, exactly: bool) -> u32 {
        let mut looked = lock(&self.looked);
        if exactly || looked.elapsed() >= LOOK {
            *looked = Instant::now();
            while let Some(event) = self.next_event() {
                self.on_event(&event);
            }
        }
        self.outages[usize::from(port) - 1].load(Relaxed)
    }

    fn next_event(&self) -> Option<ibv_async_event> {
        let mut event = ibv_async_event::zeroed();
        // SAFETY: the context is open and its descriptor does not block. Acknowledging at once
        // lets the event's queue be destroyed, so its pointer is never followed.
        unsafe {
            ((self.api.get_async_event)(self.context(), &mut event) == 0).then(|| {
                (self.api.ack_async_event)(&mut event);
                event
            })
        }
    }

    /// A queue's own failure needs nothing here: it shows in its completions or its heartbeats.
    fn on_event(&self, event: &ibv_async_event) {
        // SAFETY: the event began as zeroes, so any member can be read.
        let (name, port) = (&self.name, unsafe { event.element.port_num });
        let count = |outages: &AtomicU32| _ = outages.fetch_add(1, Relaxed);
        match event.event_type {
            IBV_EVENT_PORT_ERR => {
                warn!("port {port} of {name} went down; check its cable and its switch");
                self.outages.get((port as usize).wrapping_sub(1)).map(count);
            }
            IBV_EVENT_DEVICE_FATAL => {
                warn!("{name} reported a fatal error; see `dmesg`");
                self.outages.iter().for_each(count);
            }
            IBV_EVENT_PORT_ACTIVE => info!("port {port} of {name} is up"),
            _ => {}
        }
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        // SAFETY: everything made from the device holds it, so all of that is gone.
        unsafe {
            (self.api.dealloc_pd)(self.pd());
            (self.api.close_device)(self.context());
        }
    }
}
