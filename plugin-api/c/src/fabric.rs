//! The cold half of a vendor's table.

use crate::link::{Key, Link, Owned};
use crate::services::Setup;
use crate::status::{done, ready};
use crate::table;
use std::ffi::{CStr, c_int};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use weft_core::fabric::{Address, Fabric, Reach, Tuning};
use weft_core::{Device, DeviceId, Env, Memory, MemoryKind, Qos, Report, Result, Verdict, error};

pub struct Vendor {
    table: &'static table::Fabric,
    devices: Vec<Device>,
}

/// A function that [`linked_table`] has found present.
#[inline]
pub fn required<F>(function: Option<F>) -> F {
    function.expect("the table was checked")
}

/// The table that the vendor linked in, once it is known to be of our version and complete.
fn linked_table() -> Result<&'static table::Fabric> {
    // SAFETY: the pointer is constant, and every version's table starts with its number.
    let version = unsafe { crate::weft_kit_fabric.cast::<u32>().read() };
    if version != table::VERSION {
        return Err(error!(
            Internal,
            "the fabric's table has version {version} and libweft-kit.a has {}; set .version to \
             WEFT_KIT_VERSION, and build against the header that came with the archive",
            table::VERSION
        ));
    }
    // SAFETY: a table of this version has this layout, and is constant.
    let table = unsafe { &*crate::weft_kit_fabric };
    macro_rules! require {
        ($($name:ident)+) => {$(
            if table.$name.is_none() {
                let name = stringify!($name);
                return Err(error!(Internal, "the fabric's table needs the function {name}"));
            }
        )+};
    }
    require!(open listen poll_accept close_listener dial poll_dial close_link tell expose put poll);
    Ok(table)
}

fn c_address(address: &Address) -> table::Address {
    let mut copy = table::Address { bytes: [0; _], len: address.bytes().len() };
    copy.bytes[..copy.len].copy_from_slice(address.bytes());
    copy
}

impl Fabric for Vendor {
    const NAME: &'static str = "vendor";
    type Key = Key;
    type Listener = Owned;
    type Dial = Option<Link>;
    type Link = Link;

    fn name(&self) -> &'static str {
        // SAFETY: the vendor's macro defines it as a constant, terminated string.
        unsafe { CStr::from_ptr(&raw const crate::weft_kit_name) }.to_str().unwrap_or(Self::NAME)
    }

    fn open(env: &Env, report: &mut Report) -> Result<Self> {
        let table = linked_table()?;
        let mut setup = Setup { env, devices: Vec::new(), mistake: None };
        // SAFETY: `setup` outlives the call.
        let opened = done("open", unsafe { required(table.open)(&raw mut setup) });
        setup.mistake.map_or(opened, Err)?;
        for device in &setup.devices {
            let name = &device.name;
            if device.reaches_gpu() && (table.flush.is_none() || table.register_memory.is_none()) {
                return Err(error!(
                    Internal,
                    "{name} reaches GPU memory, so the fabric's table needs flush and register_memory"
                ));
            }
            report.add(Verdict::Chosen, name, format!("{} Mbit/s", device.speed_mbps));
        }
        Ok(Self { table, devices: setup.devices })
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn tuning(&self) -> Tuning {
        let table::Fabric { eager_limit, piece_bytes, .. } = *self.table;
        Tuning::new(eager_limit, if piece_bytes == 0 { 1 << 20 } else { piece_bytes })
    }

    fn listen(&self, device: DeviceId) -> Result<(Owned, Address)> {
        let (mut listener, mut address) = (null_mut(), table::Address { bytes: [0; _], len: 0 });
        // SAFETY: both outputs outlive the call, and after a success the listener is ours.
        let listener = unsafe {
            let status = required(self.table.listen)(device, &raw mut listener, &raw mut address);
            done("listen", status)?;
            Owned::new(listener, self.table.close_listener)
        };
        let bytes = address.bytes.get(..address.len).ok_or_else(|| {
            let (len, limit) = (address.len, table::ADDRESS_BYTES);
            error!(Internal, "the fabric's listen gave an address of {len} bytes; {limit} fit")
        })?;
        Ok((listener, Address::new(bytes)?))
    }

    fn poll_accept(&self, listener: &mut Owned) -> Result<Option<Link>> {
        let mut link = null_mut();
        // SAFETY: the listener is live, and after a success the link is ours.
        unsafe {
            let status = required(self.table.poll_accept)(listener.pointer(), &raw mut link);
            Ok(ready("poll_accept", status)?.then(|| Link::new(link, self.table)))
        }
    }

    fn dial(&self, device: DeviceId, peer: &Address, qos: Qos) -> Result<Option<Link>> {
        let class = qos.traffic_class.and_then(|class| c_int::try_from(class).ok()).unwrap_or(-1);
        let mut link = null_mut();
        // SAFETY: the address and the output outlive the call, and after a success the link is ours.
        unsafe {
            let status = required(self.table.dial)(device, &c_address(peer), class, &raw mut link);
            done("dial", status)?;
            Ok(Some(Link::new(link, self.table)))
        }
    }

    fn poll_dial(&self, dial: &mut Option<Link>) -> Result<Option<Link>> {
        let Some(link) = dial else { return Ok(None) };
        // SAFETY: the link is live.
        let open = ready("poll_dial", unsafe { required(self.table.poll_dial)(link.pointer()) })?;
        Ok(dial.take_if(|_| open))
    }

    unsafe fn register(&self, device: DeviceId, memory: Memory<'_>) -> Result<Key> {
        let Some(register) = self.table.register_memory else { return Ok(Key::NONE) };
        let memory = table::Memory {
            address: memory.address.cast(),
            len: memory.len,
            on_gpu: memory.kind == MemoryKind::Cuda,
            dmabuf_fd: memory.dmabuf.map_or(-1, |dmabuf| dmabuf.fd.as_raw_fd()),
            dmabuf_offset: memory.dmabuf.map_or(0, |dmabuf| dmabuf.offset),
        };
        let mut key = null_mut();
        // SAFETY: the caller keeps the memory mapped, and after a success the key is ours.
        unsafe {
            done("register_memory", register(device, &memory, &raw mut key))?;
            Ok(Owned::new(key, self.table.deregister_memory))
        }
    }

    fn universal_key(&self) -> Option<&Key> {
        static NONE: Key = Key::NONE;
        self.table.register_memory.is_none().then_some(&NONE)
    }

    fn reach(&self, device: DeviceId, peer: &Address) -> Reach {
        // SAFETY: the address outlives the call.
        match self.table.reach.map(|reach| unsafe { reach(device, &c_address(peer)) }) {
            Some(table::REACH_NEVER) => Reach::Never,
            Some(table::REACH_DIRECT) => Reach::Direct,
            _ => Reach::Routed,
        }
    }

    fn describe(&self, peer: &Address) -> String {
        let Some(describe) = self.table.describe else {
            return peer.bytes().iter().map(|byte| format!("{byte:02x}")).collect();
        };
        let mut text = [0u8; 256];
        // SAFETY: the pointer and size describe `text`, less a last byte that stays zero.
        unsafe { describe(&c_address(peer), text.as_mut_ptr().cast(), text.len() - 1) };
        CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned()
    }
}
