//! The structs that calls exchange, named after the version that introduced each layout.

use crate::constants::{MAX_FUSED_V9, MAX_FUSED_V12};
use core::ffi::{c_char, c_int, c_void};

/// What a device is. Older versions hold a subset of these fields.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PropertiesV12 {
    /// The key of the device's topology node. Like `pci_path`, it is never freed.
    pub name: *mut c_char,
    /// The resolved sysfs path of the PCI function, or null.
    pub pci_path: *mut c_char,
    /// Devices equal in `guid` and `port` share one bandwidth budget.
    pub guid: u64,
    /// The `PTR_` bits of the memory that it reaches.
    pub ptr_support: c_int,
    /// Whether one registration serves every comm and every contained range.
    pub reg_is_global: c_int,
    /// 1 if a receive into GPU memory needs a flush whatever the topology.
    pub force_flush: c_int,
    /// Link speed in Mbit/s.
    pub speed: c_int,
    /// The port's number on its card.
    pub port: c_int,
    /// One-way latency in microseconds.
    pub latency: f32,
    /// The most comms. NCCL does not enforce it.
    pub max_comms: c_int,
    /// The most buffers in one receive.
    pub max_recvs: c_int,
    /// `DEVICE_HOST`, unless NCCL's kernels take part.
    pub net_device_type: c_int,
    /// The version of that offload, or 0.
    pub net_device_version: c_int,
    /// The physical devices behind this one: itself, unless fused.
    pub v_props: VDevicePropsV12,
    /// The largest message. NCCL checks its range and never splits by it.
    pub max_p2p_bytes: usize,
    /// The largest in-network collective.
    pub max_coll_bytes: usize,
    /// Unread by NCCL.
    pub max_multi_request_size: c_int,
    /// The rail, or -1.
    pub rail_id: i16,
    /// The plane, or -1.
    pub plane_id: i16,
}

/// A device's properties in v11.
#[expect(missing_docs, reason = "see `PropertiesV12`")]
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PropertiesV11 {
    pub name: *mut c_char,
    pub pci_path: *mut c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub force_flush: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    pub v_props: VDevicePropsV9,
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
    pub max_multi_request_size: c_int,
}

/// A device's properties in v9 and v10.
#[expect(missing_docs, reason = "see `PropertiesV12`")]
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PropertiesV9 {
    pub name: *mut c_char,
    pub pci_path: *mut c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub force_flush: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    pub v_props: VDevicePropsV9,
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
}

/// A device's properties in v8.
#[expect(missing_docs, reason = "see `PropertiesV12`")]
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PropertiesV8 {
    pub name: *mut c_char,
    pub pci_path: *mut c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
}

/// A device's properties in v7.
#[expect(missing_docs, reason = "see `PropertiesV12`")]
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PropertiesV7 {
    pub name: *mut c_char,
    pub pci_path: *mut c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
}

/// A device's properties in v6.
#[expect(missing_docs, reason = "see `PropertiesV12`")]
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PropertiesV6 {
    pub name: *mut c_char,
    pub pci_path: *mut c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
}

/// The members of a fused device in v9 to v11.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VDevicePropsV9 {
    /// How many entries of `devs` count.
    pub ndevs: c_int,
    /// Indices of physical devices.
    pub devs: [c_int; MAX_FUSED_V9],
}

/// The members of a fused device in v12.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VDevicePropsV12 {
    /// How many entries of `devs` count.
    pub ndevs: c_int,
    /// Indices of physical devices.
    pub devs: [c_int; MAX_FUSED_V12],
}

/// What a communicator asks of the network, from v10.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CommConfig {
    /// A number whose meaning is the plugin's own, or `TRAFFIC_CLASS_UNSET`.
    pub traffic_class: c_int,
}

/// Hints about one direction of the traffic to come. -1 means unknown.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CommAttr {
    /// The most peers active at once.
    pub max_concurrent_peers: i32,
    /// The fewest peers active at once.
    pub min_concurrent_peers: i32,
    /// The most comms to one peer.
    pub max_flows_per_peer: i32,
    /// The fewest comms to one peer.
    pub min_flows_per_peer: i32,
}

/// Hints about the traffic to come, from v11.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NetAttr {
    /// About sending.
    pub send_comm_attr: CommAttr,
    /// About receiving.
    pub recv_comm_attr: CommAttr,
    /// A mask of operations.
    pub op: u32,
    /// A mask of algorithms.
    pub algo: u32,
    /// A mask of protocols.
    pub proto: u32,
}

/// State shared with NCCL's kernels by a plugin with device offload, from v7.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeviceHandle {
    /// The kind of offload.
    pub net_device_type: c_int,
    /// Its version.
    pub net_device_version: c_int,
    /// The state, in GPU memory.
    pub handle: *mut c_void,
    /// The size of that state.
    pub size: usize,
    /// Whether NCCL's progress thread still has to poll.
    pub needs_proxy_progress: c_int,
}
