use std::path::{Path, PathBuf};

/// A position in a list of devices. Positions never move.
pub type DeviceId = usize;

/// One network port, as NCCL's topology search sees it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Device {
    /// Unique on this host: NCCL merges devices of equal name.
    pub name: String,
    /// The resolved sysfs directory of the PCI function; `None` for a virtual device.
    pub pci_path: Option<PathBuf>,
    /// Devices equal in `guid` and `port` share one bandwidth budget.
    pub guid: u64,
    /// The port's number on its card.
    pub port: u32,
    /// Link speed in Mbit/s.
    pub speed_mbps: u32,
    /// One-way latency in microseconds; 0 leaves NCCL's own estimate.
    pub latency_us: f32,
    /// The device reads and writes GPU memory named by a pointer. Like `dmabuf`, this promises
    /// that each aligned 128-byte line becomes visible whole.
    pub cuda: bool,
    /// The device registers GPU memory named by a dma-buf.
    pub dmabuf: bool,
    /// A receive into GPU memory needs a flush whatever the topology. NCCL before 2.24 cannot be
    /// told so, and is offered host memory only.
    pub force_flush: bool,
    /// With `NCCL_CROSS_NIC=0`, NCCL joins only devices of one rail. Below 32768.
    pub rail_id: Option<u16>,
    /// NCCL never joins devices of different planes. Below [`FUSED_PLANE`](Self::FUSED_PLANE),
    /// unless the device is fused.
    pub plane_id: Option<u16>,
    /// The most buffers in one receive. The engine fills this in.
    pub max_recvs: usize,
    /// The largest message in bytes. The engine fills this in.
    pub max_message: usize,
    /// The physical devices behind this one: itself, unless fused. The engine fills this in.
    pub members: Vec<DeviceId>,
}

impl Device {
    /// The bit that marks the plane of a fused device, whose lower bits are a set of planes.
    pub const FUSED_PLANE: u16 = 1 << 14;

    /// A virtual 10 Gbit/s device that reaches host memory only.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            pci_path: None,
            guid: 0,
            port: 0,
            speed_mbps: 10_000,
            latency_us: 0.0,
            cuda: false,
            dmabuf: false,
            force_flush: false,
            rail_id: None,
            plane_id: None,
            max_recvs: 1,
            max_message: i32::MAX as usize,
            members: Vec::new(),
        }
    }

    /// Whether buffers on this device may lie in GPU memory.
    pub fn reaches_gpu(&self) -> bool {
        self.cuda || self.dmabuf
    }

    /// Takes the rail and plane of the device that stands for `members` of `physical`. As in NCCL's
    /// own transport, it has a rail if they share one, and a plane for each set of planes.
    pub fn fuse_ids(&mut self, physical: &[Device], members: &[DeviceId]) {
        let members: Vec<_> = members.iter().map(|&member| &physical[member]).collect();
        let Some((first, others)) = members.split_first() else { return };
        self.rail_id = first.rail_id.filter(|_| others.iter().all(|o| o.rail_id == first.rail_id));
        self.plane_id = first.plane_id;
        if others.is_empty() || members.iter().all(|member| member.plane_id.is_none()) {
            return;
        }
        // Each plane has a bit, in the order in which the devices bring them up. NCCL allows 12
        // planes, and any further ones share the last bit.
        let mut planes = vec![None];
        for device in physical {
            if !planes.contains(&device.plane_id) {
                planes.push(device.plane_id);
            }
        }
        let bit = |member: &Device| {
            1 << planes.iter().take_while(|&&plane| plane != member.plane_id).count().min(13)
        };
        self.plane_id =
            Some(members.iter().fold(Self::FUSED_PLANE, |set, member| set | bit(member)));
    }
}

/// The PCI function behind a sysfs `device` link, for [`Device::pci_path`]. NCCL takes the last
/// component for a bus id, so anything below the function, such as `virtio0`, is cut off.
pub fn pci_function(link: impl AsRef<Path>) -> Option<PathBuf> {
    let path = link.as_ref().canonicalize().ok()?;
    path.ancestors().find(|path| bus_id(path).is_some()).map(Path::to_path_buf)
}

/// The last part of `path`, if it names a PCI function, like `0000:18:00.0`.
pub fn bus_id(path: &Path) -> Option<&str> {
    let name = path.file_name()?.to_str()?;
    matches!(name.as_bytes(), [.., b':', _, _, b':', _, _, b'.', _]).then_some(name)
}

/// The quality of service that a communicator asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Qos {
    /// NCCL's `trafficClass`. Each fabric gives it its own meaning.
    pub traffic_class: Option<u32>,
}

impl Qos {
    /// Asks for `traffic_class`, or for the fabric's default.
    pub fn new(traffic_class: Option<u32>) -> Self {
        Self { traffic_class }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fused_device_has_a_shared_rail_and_a_set_of_planes() {
        let given = [(0, 7), (0, 3), (1, 7), (1, 3)].map(|(rail, plane)| (Some(rail), Some(plane)));
        let ids = given.into_iter().chain([(None, None); 2]);
        let physical: Vec<_> = ids
            .map(|(rail_id, plane_id)| Device { rail_id, plane_id, ..Device::new("") })
            .collect();
        let fused = |members: &[DeviceId]| {
            let mut device = Device::new("");
            device.fuse_ids(&physical, members);
            (device.rail_id, device.plane_id)
        };
        assert_eq!(fused(&[1]), (Some(0), Some(3)));
        assert_eq!(fused(&[0, 1]), (Some(0), Some(0x4006)));
        assert_eq!(fused(&[3, 2]), (Some(1), Some(0x4006)));
        assert_eq!(fused(&[0, 2]), (None, Some(0x4002)));
        assert_eq!(fused(&[4, 1]), (None, Some(0x4005)));
        assert_eq!(fused(&[4, 5]), (None, None));
    }
}
