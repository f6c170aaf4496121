//! One port of a device: what a link needs to know about its own end.

use crate::data_direct::DataDirect;
use crate::gid::{Entry, Table};
use crate::gpudirect::{GPU_ACCESS, Modes};
use crate::hca_list::Ids;
use crate::key::{Key, WRITABLE};
use crate::memlock;
use crate::nic::Nic;
use crate::partition::Partition;
use crate::settings::Settings;
use crate::sys::*;
use crate::wire::PortAddress;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::{fs, io};
use weft_core::{Context, Device, Memory, MemoryKind, Result, error, info, lock, pci_function};

/// `IBV_QPF_GRH_REQUIRED`, which the header defines out of bindgen's sight.
const GLOBAL_HEADER_REQUIRED: u8 = 1;

pub struct Port {
    pub nic: Arc<Nic>,
    pub number: u8,
    pub settings: Arc<Settings>,
    pub is_ethernet: bool,
    pub partition: Arc<Partition>,
    /// The bytes that one of its work requests can carry.
    pub inline: usize,
    pub gpu: Modes,
    /// It stands for its card's Data Direct function.
    pub uses_data_direct: bool,
    /// Its position among the devices of NCCL's own transport, if it is one of them.
    pub nccl_index: Option<usize>,
    folder: PathBuf,
    entry: Mutex<Entry>,
    /// What it had when it was opened.
    first_entry: Entry,
}

/// A port's addresses at one moment.
#[derive(Clone, Copy)]
pub struct LocalAddress {
    pub port_address: PortAddress,
    pub gid_index: u8,
}

/// Why a port carries nothing, if it does not.
pub fn inactivity(attributes: &ibv_port_attr) -> Option<&'static str> {
    match attributes.state {
        IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => None,
        IBV_PORT_INIT | IBV_PORT_ARMED => Some("it is waiting for a subnet manager"),
        _ => Some("it is down"),
    }
}

impl Port {
    pub fn open(nic: &Arc<Nic>, number: u8, settings: &Arc<Settings>) -> Result<Self> {
        let attributes = nic.query_port(number)?;
        if let Some(reason) = inactivity(&attributes) {
            return Err(error!(System, "{reason}"));
        }
        let is_ethernet = u32::from(attributes.link_layer) == IBV_LINK_LAYER_ETHERNET;
        let folder = nic.folder.join(format!("ports/{number}"));
        let entry = Table { port: &folder, is_ethernet }.choose(settings)?;
        Ok(Self {
            nic: Arc::clone(nic),
            number,
            settings: Arc::clone(settings),
            is_ethernet,
            partition: Arc::new(Partition::choose(&folder, settings)?),
            inline: 0,
            gpu: Modes::default(),
            uses_data_direct: false,
            nccl_index: None,
            folder,
            entry: Mutex::new(entry),
            first_entry: entry,
        })
    }

    /// The same port as the next device, for its card's other function.
    pub fn listed_again(&self) -> Self {
        Self {
            nic: Arc::clone(&self.nic),
            settings: Arc::clone(&self.settings),
            partition: Arc::clone(&self.partition),
            nccl_index: self.nccl_index.map(|index| index + 1),
            folder: self.folder.clone(),
            entry: Mutex::new(self.entry()),
            ..*self
        }
    }

    fn data_direct(&self) -> Option<&DataDirect> {
        self.nic.data_direct.as_ref().filter(|_| self.uses_data_direct)
    }

    fn table(&self) -> Table<'_> {
        Table { port: &self.folder, is_ethernet: self.is_ethernet }
    }

    /// The GID that it last used.
    pub fn entry(&self) -> Entry {
        *lock(&self.entry)
    }

    /// Its network interface, if it has one.
    pub fn interface(&self) -> Option<String> {
        self.table().interface(self.entry().index).or_else(|| {
            let first = fs::read_dir(self.nic.folder.join("device/net")).ok()?.flatten().next()?;
            first.file_name().into_string().ok()
        })
    }

    /// Its addresses now. A port that was down may return with another LID or another table.
    pub fn local(&self) -> Result<LocalAddress> {
        let attributes = self.nic.query_port(self.number)?;
        let unusable = || format!("cannot use {self}");
        if let Some(reason) = inactivity(&attributes) {
            return Err(error!(System, "{}: {reason}", unusable()));
        }
        let (table, mut entry) = (self.table(), lock(&self.entry));
        // A GID may only have stood in while the interface lacked a better address.
        let is_makeshift =
            self.is_ethernet && (entry.gid.is_link_local() || entry.gid != self.first_entry.gid);
        if is_makeshift || table.entry(entry.index) != Some(*entry) {
            // This is a fault of the path by now, whatever the settings say.
            let chosen = table.choose(&self.settings).map_err(|cause| error!(System, "{cause}"));
            *entry = chosen.context(unusable)?;
        }
        let port_address = PortAddress {
            gid: entry.gid,
            lid: attributes.lid,
            mtu: attributes.active_mtu as u8,
            needs_global_header: attributes.flags & GLOBAL_HEADER_REQUIRED != 0,
        };
        Ok(LocalAddress { port_address, gid_index: entry.index })
    }

    pub fn device(&self) -> Device {
        let (name, suffix) = (&self.nic.name, if self.uses_data_direct { "_dma" } else { "" });
        let mut device = Device::new(match self.nic.port_count() {
            1 => format!("{name}{suffix}"),
            _ => format!("{name}{suffix}:{}", self.number),
        });
        device.pci_path = match self.data_direct() {
            Some(direct) => Some(direct.function.clone()),
            None => pci_function(self.nic.folder.join("device")),
        };
        // A completion reaches the CPU by another way than the payload takes to the GPU.
        device.force_flush = self.uses_data_direct;
        (device.guid, device.port) = (self.nic.guid, self.number.into());
        device.speed_mbps = self.speed().unwrap_or(device.speed_mbps);
        (device.cuda, device.dmabuf) = (self.gpu.peermem, self.gpu.dmabuf);
        if let Some(hca_list) = &self.settings.hca_list {
            let Ids { rail, plane } = hca_list.ids(&self.nic.name, self.number);
            (device.rail_id, device.plane_id) = (rail, plane);
        }
        device
    }

    /// The kernel writes it as in `400 Gb/sec (4X NDR)`, and knows speeds newer than the library.
    fn speed(&self) -> Option<u32> {
        let rate = fs::read_to_string(self.folder.join("rate")).ok()?;
        let gigabits: f64 = rate.split_whitespace().next()?.parse().ok()?;
        Some((gigabits * 1000.0) as u32).filter(|&speed| speed > 0)
    }

    pub fn relaxes_ordering(&self) -> bool {
        self.settings.relaxed_ordering.0 != Some(false) && self.nic.api.reg_mr_iova2.is_some()
    }

    /// Puts longer than this go in a form that switches may route adaptively.
    pub fn adaptive_threshold(&self) -> usize {
        let wanted = self.settings.adaptive_routing.0.unwrap_or(!self.is_ethernet);
        if wanted { self.settings.adaptive_threshold.0.unwrap_or(8192) } else { usize::MAX }
    }

    /// # Safety
    /// The memory must stay mapped until the key is dropped.
    pub unsafe fn register(&self, memory: Memory<'_>) -> Result<Key> {
        let (range, on_gpu) = ((memory.address, memory.len), memory.kind == MemoryKind::Cuda);
        let relaxed = if self.relaxes_ordering() { IBV_ACCESS_RELAXED_ORDERING } else { 0 };
        let access = relaxed | if on_gpu { GPU_ACCESS } else { WRITABLE };
        // SAFETY: `register` requires the memory to stay mapped until the key is dropped.
        let by_address = || unsafe { Key::by_address(&self.nic, range, access) };
        let has_address = !on_gpu || self.gpu.peermem;
        let key = match memory.dmabuf.filter(|_| self.gpu.dmabuf) {
            Some(dmabuf) => Key::by_dmabuf(&self.nic, range, dmabuf, access, self.data_direct())
                .or_else(|cause| {
                    if !has_address {
                        return Err(cause);
                    }
                    info!("{self} refused a dma-buf ({cause}), so it is registered by its pointer");
                    by_address()
                }),
            None if has_address => by_address(),
            None => Err(io::Error::other("it comes with no dma-buf, and nvidia-peermem is absent")),
        };
        key.map_err(|cause| {
            let (len, kind) = (memory.len, if on_gpu { "GPU" } else { "host" });
            let attempt = format!("cannot register {len} bytes of {kind} memory with {self}");
            match self.nic.query_port(self.number) {
                Ok(_) => memlock::explain(attempt, cause),
                Err(_) => error!(Remote, "{attempt}: the device has been removed"),
            }
        })
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} port {}", self.nic.name, self.number)
    }
}
