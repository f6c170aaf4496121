//! Numbers and names the devices so that they agree with NCCL's own.
//!
//! NCCL starts its GIN and RMA transports for InfiniBand beside any net plugin. Its topology has
//! one node for each device name, with one index, which the plugin writes last and all of them
//! read. So a device may have NCCL's name for a port only if it has NCCL's index too.

use crate::nic::Listed;
use crate::port::Port;
use crate::settings::Settings;
use crate::sys::*;
use std::sync::Arc;
use weft_core::{Device, Report, Verdict};

/// Puts `cards`, which are in the order of libibverbs, in NCCL's.
pub fn sort(cards: &mut [Listed<'_>], settings: &Settings) {
    if settings.pci_order.0 != Some(false) {
        cards.sort_by_cached_key(|card| {
            let parent = card.folder().join("device").canonicalize().ok();
            let id = parent.and_then(|path| Some(bus_id(path.file_name()?.to_str()?)));
            (id.is_none(), id)
        });
    }
}

/// The number that NCCL makes of a name like `0000:17:00.1`. It stops at any other character, so a
/// parent that is no PCI function, such as `mlx5_core.sf.2`, comes first.
fn bus_id(name: &str) -> u64 {
    let digits = name.chars().filter(|c| !matches!(c, ':' | '.')).map_while(|c| c.to_digit(16));
    digits.take(16).fold(0, |id, digit| id << 4 | u64::from(digit))
}

/// Whether NCCL gives an index to a port that `NCCL_IB_HCA` allows. It does not try the port.
pub fn is_listed_by_nccl(port: &ibv_port_attr) -> bool {
    let layer = u32::from(port.link_layer);
    port.state == IBV_PORT_ACTIVE
        && matches!(layer, IBV_LINK_LAYER_INFINIBAND | IBV_LINK_LAYER_ETHERNET)
}

/// What NCCL is told of `ports`.
pub fn devices(ports: &[Port], report: &mut Report) -> Vec<Device> {
    let mut devices: Vec<Device> = Vec::new();
    for (index, port) in ports.iter().enumerate() {
        let mut device = port.device();
        let is_same_port =
            |other: &Port| Arc::ptr_eq(&other.nic, &port.nic) && other.number == port.number;
        if let Some(twin) = ports[..index].iter().position(is_same_port) {
            device.port = devices[twin].port;
        } else {
            // Each port of an mlx5 card is port 1 of a function of its own, and NCCL would take
            // equal GUIDs and numbers for one cable.
            while devices.iter().any(|other| (other.guid, other.port) == (device.guid, device.port))
            {
                device.port += 1;
            }
        }
        // NCCL has no names with a port number in them.
        let has_nccl_s_name = port.nic.port_count() == 1;
        if let Some(theirs) = port.nccl_index.filter(|&theirs| has_nccl_s_name && theirs != index) {
            device.name.push_str("-weft");
            let reason = format!(
                "named {}, because it is device {index} here and {theirs} to NCCL's GIN and RMA",
                device.name
            );
            let finding = report.add(Verdict::Note, port.to_string(), reason);
            finding.remedy(
                "to keep its name, list only usable ports in NCCL_IB_HCA, with no spaces or quotes",
            );
        }
        devices.push(device);
    }
    devices
}
