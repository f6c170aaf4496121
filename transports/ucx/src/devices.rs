//! Chooses devices among a context's resources.

use crate::api::Uct;
use crate::context::{Context, Resource};
use crate::mapping::Mapping;
use crate::sys::*;
use std::ffi::{CStr, CString};
use std::{fs, mem, ptr};
use weft_core::{Device, Env, Report, Result, Verdict, error, guid_on_this_host, pci_function};
use weft_core::{Memory, MemoryKind, bus_id};
use weft_cuda::{Driver, Scratch};
use weft_mux::prefer_interfaces;

/// A network device, and its transports.
struct Found {
    name: String,
    transports: Vec<String>,
}

impl Found {
    /// The card and the port, for an RDMA device.
    fn card(&self) -> Option<(&str, u32)> {
        let (card, port) = self.name.split_once(':').filter(|_| self.transports != ["tcp"])?;
        Some((card, port.parse().ok()?))
    }

    fn device(&self, interfaces: &[Device]) -> Device {
        let interface = interfaces.iter().find(|interface| interface.name == self.name);
        let mut device = interface.cloned().unwrap_or_else(|| Device::new(&self.name));
        device.guid = guid_on_this_host(self.card().map_or(&self.name, |(card, _)| card));
        if let Some((card, port)) = self.card() {
            let folder = format!("/sys/class/infiniband/{card}");
            let rate =
                fs::read_to_string(format!("{folder}/ports/{port}/rate")).unwrap_or_default();
            let gigabits = rate.split(' ').next().and_then(|number| number.parse::<f32>().ok());
            device.speed_mbps = gigabits.map_or(device.speed_mbps, |rate| (rate * 1e3) as u32);
            (device.pci_path, device.port) = (pci_function(format!("{folder}/device")), port);
        }
        device
    }
}

/// Shared memory and GPUs reach only this host. And `rc_gda`, by which a GPU drives a card itself,
/// lists that card again for each visible GPU, under a name such as `cuda0-mlx5_0:1`.
fn is_network(Resource { transport, device, .. }: &Resource) -> bool {
    transport == "tcp" || (device.contains(':') && transport != "rc_gda")
}

/// The devices, each with its card if it is an RDMA port.
pub fn choose(
    resources: &[Resource],
    env: &Env,
    interfaces: &[Device],
    report: &mut Report,
) -> Result<Vec<(Device, Option<String>)>> {
    let mut found: Vec<Found> = Vec::new();
    for Resource { transport, device, .. } in resources.iter().filter(|it| is_network(it)) {
        match found.iter_mut().find(|known| known.name == *device) {
            Some(known) => known.transports.push(transport.clone()),
            None => found.push(Found { name: device.clone(), transports: vec![transport.clone()] }),
        }
    }
    if found.iter().any(|device| device.card().is_some()) {
        for interface in found.extract_if(.., |device| device.card().is_none()) {
            report.add(Verdict::Skipped, interface.name, "it has only tcp, and there is RDMA");
        }
    } else if env.get("UCX_NET_DEVICES").is_none_or(|list| list == "all") {
        prefer_interfaces(&mut found, |device| &device.name, interfaces, report);
    }
    if found.is_empty() {
        return Err(error!(
            System,
            "UCX has no network device within UCX_TLS={} and UCX_NET_DEVICES={}; `ucx_info -d` \
             lists them",
            env.get("UCX_TLS").unwrap_or("all"),
            env.get("UCX_NET_DEVICES").unwrap_or("all")
        ));
    }
    let mut found: Vec<_> = found.iter().map(|found| (found.device(interfaces), found)).collect();
    // Names follow the order of probing, so only this gives a card the same number on every host.
    // Interfaces keep UCX's order.
    found.sort_by_cached_key(|(device, found)| {
        let function = found.card().and(device.pci_path.as_deref()).and_then(bus_id);
        // A domain may have more than four digits.
        (function.is_none(), function.map(|name| (name.len(), name.to_owned())), device.port)
    });
    let chosen = found.into_iter().map(|(device, found)| {
        let reason = format!("{}, at {} Mbit/s", found.transports.join(", "), device.speed_mbps);
        report.add(Verdict::Chosen, &device.name, reason);
        (device, found.card().map(|(card, _)| card.to_owned()))
    });
    Ok(chosen.collect())
}

/// How a card could register GPU memory.
pub enum GpuRegistration {
    None,
    /// By its address, through a peer-memory module.
    PeerMemory,
    /// As a dma-buf, provided that this UCX and the GPU's driver can export one.
    DmaBuf,
}

pub fn gpu_registration(uct: &Uct, card: &str) -> GpuRegistration {
    /// From 1.14, and so not in the bindings.
    const UCT_MD_FLAG_REG_DMABUF: u64 = 1 << 10;
    let (card, none) = (CString::new(card).unwrap_or_default(), ptr::null());
    let (mut components, mut count) = (ptr::null_mut(), 0);
    // SAFETY: all zeros are valid attributes, and each object is released once, after its last
    // use. The second set of attributes is room for whatever a later release appends.
    unsafe {
        if (uct.uct_query_components)(&mut components, &mut count) != UCS_OK {
            return GpuRegistration::None;
        }
        let ib = (0..count as usize).map(|index| *components.add(index)).find(|&component| {
            let field_mask = UCT_COMPONENT_ATTR_FIELD_NAME.into();
            let mut attributes = uct_component_attr_t { field_mask, ..mem::zeroed() };
            (uct.uct_component_query)(component, &mut attributes) == UCS_OK
                && CStr::from_ptr(attributes.name.as_ptr()) == c"ib"
        });
        let (mut config, mut domain) = (ptr::null_mut(), ptr::null_mut());
        let mut attributes: [uct_md_attr_t; 2] = mem::zeroed();
        if let Some(ib) = ib
            && (uct.uct_md_config_read)(ib, none, none, &mut config) == UCS_OK
        {
            if (uct.uct_md_open)(ib, card.as_ptr(), config, &mut domain) == UCS_OK {
                (uct.uct_md_query)(domain, attributes.as_mut_ptr());
                (uct.uct_md_close)(domain);
            }
            (uct.uct_config_release)(config.cast());
        }
        (uct.uct_release_component_list)(components);
        let abilities = attributes[0].cap;
        if abilities.reg_mem_types & 1 << UCS_MEMORY_TYPE_CUDA != 0 {
            GpuRegistration::PeerMemory
        } else if abilities.flags & UCT_MD_FLAG_REG_DMABUF != 0 {
            GpuRegistration::DmaBuf
        } else {
            GpuRegistration::None
        }
    }
}

/// The cards with which `context` registers a trial allocation of GPU memory. The context must
/// [know CUDA](Context::knows_cuda).
///
/// `ucp_mem_print_info` would name them, but it reports its failures on the job's standard output.
pub fn cards_that_map_gpu_memory(context: &Context, resources: &[Resource]) -> Result<Vec<String>> {
    let scratch = Scratch::new(Driver::probe()?)?;
    let (address, len, kind) = (scratch.address(), Scratch::LEN, MemoryKind::Cuda);
    // SAFETY: the scratch memory outlives the mapping.
    let mut mapping =
        unsafe { Mapping::new(context, Memory { address, len, kind, dmabuf: None }) }?;
    let registered =
        resources.iter().filter(|resource| mapping.is_registered_with(resource.domain));
    let cards = registered.filter_map(|it| Some(it.device.split_once(':')?.0.to_owned())).collect();
    // SAFETY: the mapping is this context's, and is not used again.
    unsafe { mapping.unmap(context) };
    Ok(cards)
}
