//! The device table that NCCL sees. Its strings are never freed, since NCCL keeps the pointers.

use crate::logger::c_string;
use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int};
use std::os::unix::ffi::OsStrExt;
use weft_abi::{MAX_FUSED_V12, PTR_CUDA, PTR_DMABUF, PTR_HOST, PropertiesV12, VDevicePropsV12};
use weft_core::transport::{MAX_GROUP, Transport};
use weft_core::{Device, DeviceId, Result, error, warn};

/// `test` reports sizes as `int`.
pub const MAX_MESSAGE: usize = c_int::MAX as usize;

struct Entry {
    /// The transport's own index, which differs from ours for some fused devices.
    id: DeviceId,
    members: Vec<DeviceId>,
    properties: PropertiesV12,
}

// SAFETY: the properties point only to strings that are never changed or freed.
unsafe impl Send for Entry {}

/// The physical devices, then the fused ones.
pub struct Devices {
    entries: Vec<Entry>,
    physical: usize,
    /// How many `devices` reports. See [`Self::uncount_fused`].
    counted: usize,
    /// The devices that [`Self::warn_of_missing_flush`] has named.
    warned: BTreeSet<DeviceId>,
}

impl Devices {
    pub fn new(transport: &dyn Transport) -> Result<Self> {
        let devices = transport.devices();
        if devices.is_empty() {
            return Err(error!(System, "the {} transport has no device", transport.name()));
        }
        let entries = devices.iter().enumerate().map(|(id, device)| entry(id, device, vec![id]));
        let (physical, warned) = (devices.len(), BTreeSet::new());
        Ok(Self { entries: entries.collect(), physical, counted: physical, warned })
    }

    pub fn count(&self) -> c_int {
        self.counted as c_int
    }

    /// The transport's index for NCCL's.
    pub fn id(&self, index: c_int) -> Result<DeviceId> {
        Ok(self.entry(index)?.id)
    }

    pub fn properties(&self, index: c_int) -> Result<PropertiesV12> {
        Ok(self.entry(index)?.properties)
    }

    /// Says why an old ABI is offered no GPU memory on a device. NCCL asks often, and is told once.
    pub fn warn_of_missing_flush(&mut self, index: c_int) -> Result<()> {
        let &Entry { id, properties, .. } = self.entry(index)?;
        if self.warned.insert(id) {
            // SAFETY: an entry's name is a string that is never freed.
            let name = unsafe { CStr::from_ptr(properties.name) }.to_string_lossy();
            warn!(
                "{name}: host memory only: it needs a flush after every receive into GPU memory, \
                 which this NCCL cannot be asked for; use NCCL 2.24 or later to turn GPUDirect on"
            );
        }
        Ok(())
    }

    fn entry(&self, index: c_int) -> Result<&Entry> {
        let entry = usize::try_from(index).ok().and_then(|index| self.entries.get(index));
        let last = self.counted - 1;
        entry.ok_or_else(|| error!(Argument, "there is no device {index}: choose 0 to {last}"))
    }

    /// Leaves the fused devices out of the count until they are asked for again.
    ///
    /// An NCCL that reloads us takes every counted device for a physical one and fuses anew. One
    /// that kept us loaded does not count again, and goes on using the indices, which stay valid.
    pub fn uncount_fused(&mut self) {
        self.counted = self.physical;
    }

    /// Adds the device that stands for `members`, or finds it.
    pub fn fuse(&mut self, transport: &dyn Transport, members: &[c_int]) -> Result<c_int> {
        let members = self.check_members(members)?;
        let fused = &self.entries[self.physical..];
        let known = fused.iter().position(|entry| entry.members == members);
        let index = match known.map(|position| self.physical + position) {
            Some(index) if index < self.counted => return Ok(index as c_int),
            Some(index) => index,
            None => {
                self.entries.push(self.create(transport, members)?);
                self.entries.len() - 1
            }
        };
        self.entries.swap(index, self.counted);
        self.counted += 1;
        Ok(self.count() - 1)
    }

    /// Gives each physical device among `members` a fused one that holds nothing else.
    pub fn fuse_each_alone(&mut self, transport: &dyn Transport, members: &[c_int]) -> Result<()> {
        for member in members {
            if !self.is_fused(member) {
                self.fuse(transport, &[*member])?;
            }
        }
        Ok(())
    }

    fn is_fused(&self, index: &c_int) -> bool {
        usize::try_from(*index).is_ok_and(|index| (self.physical..self.counted).contains(&index))
    }

    /// Whether NCCL can place the device that would stand for `members`. It offers to fuse virtual
    /// interfaces, then leaves the result out of its topology, hides the members and fails.
    /// Before 2.27 it does the same with devices of one PCI function.
    pub fn can_be_placed(&self, members: &[c_int]) -> bool {
        // NCCL 2.28.3 counts again for each communicator, and takes fused devices for physical.
        if members.iter().any(|member| self.is_fused(member)) {
            return false;
        }
        // Members that are unknown or repeated are for `fuse` to refuse.
        let Ok(members) = self.check_members(members) else { return true };
        let path = |&member: &DeviceId| {
            let path = self.entries[member].properties.pci_path;
            // SAFETY: an entry's path is null, or a string that lives as long as the entry.
            (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })
        };
        let paths: BTreeSet<_> = members.iter().filter_map(path).collect();
        members.len() == 1 || paths.len() == members.len()
    }

    fn check_members(&self, members: &[c_int]) -> Result<Vec<DeviceId>> {
        let mut checked = Vec::new();
        for &member in members {
            match usize::try_from(member) {
                Ok(id) if id < self.physical && !checked.contains(&id) => checked.push(id),
                _ => {
                    let last = self.physical - 1;
                    return Err(error!(
                        Argument,
                        "cannot fuse devices {members:?}: choose different ones from 0 to {last}"
                    ));
                }
            }
        }
        Ok(checked)
    }

    fn create(&self, transport: &dyn Transport, members: Vec<DeviceId>) -> Result<Entry> {
        // NCCL 2.24 to 2.26 ask for groups of one and then hide the physical devices, so these must
        // work even on a transport that cannot fuse. A second name is all that they need.
        let id = if let [only] = members[..] { only } else { transport.fuse(&members)? };
        let mut device = (transport.devices().into_iter().nth(id))
            .ok_or_else(|| error!(Internal, "the transport does not list its device {id}"))?;
        if members.len() == 1 {
            device.name.push_str("-alone");
        }
        Ok(entry(id, &device, members))
    }
}

fn entry(id: DeviceId, device: &Device, members: Vec<DeviceId>) -> Entry {
    let int = |value: u32| c_int::try_from(value).unwrap_or(c_int::MAX);
    let bit = |set: bool, bit: c_int| if set { bit } else { 0 };
    let id_or_none = |id: Option<u16>| id.and_then(|id| i16::try_from(id).ok()).unwrap_or(-1);
    let pci_path = device.pci_path.as_ref();
    let pci_path = pci_path.and_then(|path| CString::new(path.as_os_str().as_bytes()).ok());
    let mut devs = [0; MAX_FUSED_V12];
    devs.iter_mut().zip(&members).for_each(|(slot, &member)| *slot = member as c_int);
    let properties = PropertiesV12 {
        name: c_string(&device.name).into_raw(),
        pci_path: pci_path.map_or(std::ptr::null_mut(), CString::into_raw),
        guid: device.guid,
        ptr_support: PTR_HOST | bit(device.cuda, PTR_CUDA) | bit(device.dmabuf, PTR_DMABUF),
        // A region belongs to one connection.
        reg_is_global: 0,
        force_flush: device.force_flush.into(),
        speed: int(device.speed_mbps),
        port: int(device.port),
        latency: device.latency_us,
        max_comms: 1 << 16,
        max_recvs: device.max_recvs.clamp(1, MAX_GROUP) as c_int,
        v_props: VDevicePropsV12 { ndevs: members.len() as c_int, devs },
        max_p2p_bytes: device.max_message.clamp(1, MAX_MESSAGE),
        rail_id: id_or_none(device.rail_id),
        plane_id: id_or_none(device.plane_id),
        ..PropertiesV12::default()
    };
    Entry { id, members, properties }
}
