//! The process that runs on a described host, and asks the shipped library what NCCL would.

use serde::{Deserialize, Serialize};
use std::ffi::{CStr, c_int, c_void};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::{env, fs, mem, ptr};
use weft_core::transport::{Buffer, Connection, Transport};
use weft_core::{Device, DmaBuf, Memory, MemoryKind};
use weft_foreign::Foreign;
use weft_testing::hosts::Host;
use weft_testing::traffic::{Place, connect, finish, until};

/// Names the file for the [`Answer`].
pub const ANSWER_FILE: &str = "TEST_ANSWER";
/// Long enough to be striped.
const LEN: usize = 512 << 10;

#[derive(Deserialize, Serialize)]
pub struct Answer {
    pub devices: Vec<Properties>,
    /// What became of a message to GPU memory on the first device, if that takes any.
    pub flush: Option<Flush>,
    /// `NCCL_PROTO`, as `weft run` left it.
    pub protocols: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Properties {
    pub name: String,
    pub bus_id: String,
    pub guid: u64,
    pub port: u32,
    pub gbit: u32,
    pub gpudirect: GpuDirect,
    pub force_flush: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum GpuDirect {
    Off,
    Pointer,
    DmaBuf,
    Both,
}

/// The stand-in NICs hold a write to GPU memory back until it is read through the same NIC, and the
/// stand-in drivers' own flush does nothing, as on Grace.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Flush {
    ReadsThroughNic,
    LeavesStaleBytes,
    /// The message was there before it, so the stand-in showed nothing.
    Untested,
}

impl Properties {
    fn of(device: &Device) -> Self {
        let path = device.pci_path.as_ref().expect("every described NIC is on PCI");
        Self {
            name: device.name.clone(),
            bus_id: path.file_name().unwrap().to_str().unwrap().into(),
            guid: device.guid,
            port: device.port,
            gbit: device.speed_mbps / 1000,
            gpudirect: match (device.cuda, device.dmabuf) {
                (false, false) => GpuDirect::Off,
                (true, false) => GpuDirect::Pointer,
                (false, true) => GpuDirect::DmaBuf,
                (true, true) => GpuDirect::Both,
            },
            force_flush: device.force_flush,
        }
    }
}

pub fn run() {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    // SAFETY: `weft run` has named our own plugin.
    let plugin = unsafe { Foreign::load(env::var_os("NCCL_NET_PLUGIN").unwrap(), None) }.unwrap();
    let devices = plugin.devices();
    let answer = Answer {
        devices: devices.iter().map(Properties::of).collect(),
        flush: devices[0].reaches_gpu().then(|| send_and_flush(&plugin, devices[0].dmabuf)),
        protocols: env::var("NCCL_PROTO").ok(),
    };
    fs::write(env::var_os(ANSWER_FILE).unwrap(), serde_json::to_vec(&answer).unwrap()).unwrap();
}

fn send_and_flush(plugin: &Foreign, by_dmabuf: bool) -> Flush {
    let place = Place(&Host::current(), plugin, 0);
    let (sender, receiver) = connect(place, place).unwrap();
    let message: Vec<u8> = (0..LEN).map(|at| (at % 251) as u8 + 1).collect();
    let from = gpu_buffer(&*sender, &message, by_dmabuf);
    let to = gpu_buffer(&*receiver, &vec![0; LEN], by_dmabuf);
    // SAFETY: the buffers are registered, and are never freed.
    let (receive, send) = unsafe {
        (until(|| receiver.receive(&[to])).unwrap(), until(|| sender.send(&from)).unwrap())
    };
    assert_eq!(finish(&*receiver, receive).unwrap(), LEN);
    finish(&*sender, send).unwrap();
    if contents(&to) == message {
        return Flush::Untested;
    }
    // SAFETY: as above.
    if let Some(flush) = unsafe { receiver.flush(&[to]) }.unwrap() {
        finish(&*receiver, flush).unwrap();
    }
    if contents(&to) == message { Flush::ReadsThroughNic } else { Flush::LeavesStaleBytes }
}

/// Allocates GPU memory that holds `bytes`, and registers it as NCCL would.
fn gpu_buffer(end: &dyn Connection, bytes: &[u8], by_dmabuf: bool) -> Buffer {
    type Allocate = unsafe extern "C" fn(*mut *mut u8, usize) -> c_int;
    type Export = unsafe extern "C" fn(*mut c_int, *mut u8, usize, c_int, u64) -> c_int;
    const DMA_BUF_HANDLE: c_int = 1;
    let (mut address, mut fd, len) = (ptr::null_mut(), -1, bytes.len());
    // SAFETY: these are the driver's signatures. The memory has `len` bytes and is never freed, and
    // the descriptor is new.
    unsafe {
        assert_eq!(driver::<Allocate>(c"cuMemAlloc_v2")(&mut address, len), 0);
        copy(address, bytes.as_ptr(), len);
        let export = driver::<Export>(c"cuMemGetHandleForAddressRange");
        assert_eq!(export(&mut fd, address, len, DMA_BUF_HANDLE, 0), 0);
        let fd = OwnedFd::from_raw_fd(fd);
        let dmabuf = by_dmabuf.then(|| DmaBuf { fd: fd.as_fd(), offset: 0 });
        let region = end.register(Memory { address, len, kind: MemoryKind::Cuda, dmabuf }).unwrap();
        Buffer { address, len, tag: 0, region: Some(region) }
    }
}

fn contents(buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len];
    // SAFETY: both have that length.
    unsafe { copy(bytes.as_mut_ptr(), buffer.address, buffer.len) };
    bytes
}

/// # Safety
/// Each address must have `len` bytes of host or GPU memory.
unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    type Copy = unsafe extern "C" fn(*mut u8, *const u8, usize) -> c_int;
    // SAFETY: that is the driver's signature, and the caller vouches for the memory.
    assert_eq!(unsafe { driver::<Copy>(c"cuMemcpy")(to, from, len) }, 0);
}

/// # Safety
/// `F` must be the type of a pointer to the CUDA driver's function `name`.
unsafe fn driver<F>(name: &CStr) -> F {
    // SAFETY: the names are terminated, the library is a stand-in of ours, and the caller vouches for `F`.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        let function = libc::dlsym(library, name.as_ptr());
        assert!(!function.is_null(), "the driver lacks {name:?}");
        mem::transmute_copy::<*mut c_void, F>(&function)
    }
}
