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
    /// A receive into GPU memory needs a flush whatever the topology.
    pub force_flush: bool,
    /// The most buffers in one receive. The engine fills this in.
    pub max_recvs: usize,
    /// The largest message in bytes. The engine fills this in.
    pub max_message: usize,
    /// The physical devices behind this one: itself, unless fused. The engine fills this in.
    pub members: Vec<DeviceId>,
}

impl Device {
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
            max_recvs: 1,
            max_message: i32::MAX as usize,
            members: Vec::new(),
        }
    }

    /// Whether buffers on this device may lie in GPU memory.
    pub fn reaches_gpu(&self) -> bool {
        self.cuda || self.dmabuf
    }
}

/// The PCI function behind a sysfs `device` link, for [`Device::pci_path`]. NCCL takes the last
/// component for a bus id, so anything below the function, such as `virtio0`, is cut off.
pub fn pci_function(link: impl AsRef<Path>) -> Option<PathBuf> {
    let is_function = |path: &&Path| {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        matches!(name, [.., b':', _, _, b':', _, _, b'.', _])
    };
    link.as_ref().canonicalize().ok()?.ancestors().find(is_function).map(Path::to_path_buf)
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
