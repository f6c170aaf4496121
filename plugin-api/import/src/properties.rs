//! Reads a plugin's devices, and notes what NCCL would stumble over in their properties.

use crate::table::{POISON, Table, call, slot};
use std::ffi::{CStr, c_char, c_int};
use weft_abi::{self as abi, PropertiesV12};
use weft_core::transport::MAX_GROUP;
use weft_core::{Device, Result, error};

const UNWRITTEN: c_int = c_int::from_ne_bytes([POISON; _]);
/// The devices that NCCL can address.
const MAX_DEVICES: c_int = 128;

#[derive(Default)]
pub struct Devices {
    pub list: Vec<Device>,
    pub faults: Vec<String>,
}

impl Devices {
    /// The table's `init` must have succeeded.
    pub unsafe fn read(table: &Table, version: u32) -> Result<Self> {
        let mut count = 0;
        // SAFETY: the plugin is initialised, and the pointer is to a local.
        unsafe { call!("devices", slot!(table, devices), &mut count) }?;
        if !(1..=MAX_DEVICES).contains(&count) {
            return Err(error!(System, "it reports {count} devices; NCCL_DEBUG=INFO may say why"));
        }
        let mut devices = Self::default();
        for index in 0..count {
            // SAFETY: the plugin is initialised, `index` is below its count, and it keeps its
            // strings valid.
            unsafe { devices.add(&table.properties(index)?, version) }?;
        }
        Ok(devices)
    }

    unsafe fn add(&mut self, raw: &PropertiesV12, version: u32) -> Result<()> {
        let index = self.list.len();
        if ![abi::DEVICE_HOST, UNWRITTEN].contains(&raw.net_device_type) {
            return Err(error!(Usage, "device {index} needs offload code in NCCL's GPU kernels"));
        }
        let mut fault = |text: String| self.faults.push(format!("device {index}: {text}"));
        for (field, unwritten) in [
            ("name", is_unwritten(raw.name)),
            ("pciPath", is_unwritten(raw.pci_path)),
            ("guid", raw.guid == u64::from_ne_bytes([POISON; _])),
            ("ptrSupport", raw.ptr_support == UNWRITTEN),
            ("speed", raw.speed == UNWRITTEN),
            ("port", raw.port == UNWRITTEN),
            ("latency", raw.latency.to_bits() == UNWRITTEN.cast_unsigned()),
            ("maxRecvs", raw.max_recvs == UNWRITTEN),
            ("netDeviceType", raw.net_device_type == UNWRITTEN),
        ] {
            if unwritten {
                fault(format!("{field} is left uninitialised"));
            }
        }
        if raw.ptr_support & abi::PTR_HOST == 0 {
            fault("ptrSupport lacks NCCL_PTR_HOST".into());
        }
        if raw.max_recvs < 1 && raw.max_recvs != UNWRITTEN {
            fault(format!("maxRecvs is {}", raw.max_recvs));
        }
        if !(1..=1 << 40).contains(&raw.max_p2p_bytes) {
            fault(format!("maxP2pBytes is {}, outside 1 to 1 TiB", raw.max_p2p_bytes));
        }
        let room = if version < 12 { abi::MAX_FUSED_V9 } else { abi::MAX_FUSED_V12 };
        let members = raw.v_props.devs[..room].get(..raw.v_props.ndevs as usize);
        if members.is_none() {
            fault(format!("vProps.ndevs is {}, and its array holds {room}", raw.v_props.ndevs));
        }

        // SAFETY: the caller vouches for the strings.
        let (name, pci_path) = unsafe { (text(raw.name), text(raw.pci_path)) };
        let mut device = Device::new(name.unwrap_or_default());
        device.pci_path = pci_path.map(Into::into);
        device.guid = raw.guid;
        device.port = raw.port.try_into().unwrap_or(0);
        device.speed_mbps = raw.speed.try_into().unwrap_or(0);
        device.latency_us = raw.latency;
        device.cuda = raw.ptr_support & abi::PTR_CUDA != 0;
        device.dmabuf = raw.ptr_support & abi::PTR_DMABUF != 0;
        device.force_flush = raw.force_flush == 1;
        device.rail_id = raw.rail_id.try_into().ok();
        device.plane_id = raw.plane_id.try_into().ok();
        device.max_recvs = raw.max_recvs.clamp(1, MAX_GROUP as c_int) as usize;
        device.max_message = raw.max_p2p_bytes.min(c_int::MAX as usize);
        device.members = match members {
            None | Some([]) => vec![index],
            Some(members) => members.iter().map(|&member| member as usize).collect(),
        };
        self.list.push(device);
        Ok(())
    }
}

fn is_unwritten(text: *const c_char) -> bool {
    text.addr() == usize::from_ne_bytes([POISON; _])
}

unsafe fn text(text: *const c_char) -> Option<String> {
    let written = !text.is_null() && !is_unwritten(text);
    // SAFETY: a plugin's strings are terminated and never freed.
    written.then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
}
