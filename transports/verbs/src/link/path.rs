//! The two ends of a link: how packets get from one to the other, and why they might not.

use super::work::{Id, kind};
use crate::api::Zeroed;
use crate::port::{LocalAddress, Port, inactivity};
use crate::queue::Destination;
use crate::sys::*;
use crate::wire::{Offer, PortAddress, ServiceClass};
use std::ffi::CStr;
use std::sync::Arc;
use std::{fmt, io};
use weft_core::{Error, Result, error, random_bytes};

const PACKET_NUMBER_MASK: u32 = 0xff_ffff;

pub struct Path {
    pub port: Arc<Port>,
    pub local: LocalAddress,
    /// The same as `local` until the peer has answered.
    pub remote: PortAddress,
    pub service: ServiceClass,
    /// Random, so that a late packet for an earlier pair of the same number is not taken for ours.
    pub first_packet: u32,
    outages: u32,
}

impl Path {
    pub fn new(port: &Arc<Port>, service: ServiceClass) -> Result<Self> {
        let outages = port.nic.outages(port.number, true);
        let (local, first_packet) = (port.local()?, u32::from_le_bytes(random_bytes()?));
        let (port, first_packet) = (Arc::clone(port), first_packet & PACKET_NUMBER_MASK);
        Ok(Self { port, local, remote: local.port_address, service, first_packet, outages })
    }

    /// The peer's queue pair `number`, in traffic class `class`. RoCE switches keep packets with
    /// one `flow` label on one route.
    pub fn to_peer(&self, peer: &Offer, number: u32, class: u8, flow: u32) -> Destination {
        Destination {
            route: self.route(peer.port_address, class, flow),
            mtu: self.local.port_address.mtu.min(peer.port_address.mtu).into(),
            number,
            first_packets: (self.first_packet, peer.first_packet & PACKET_NUMBER_MASK),
            ece: peer.ece,
        }
    }

    pub fn to_itself(&self, number: u32) -> Destination {
        let own = self.local.port_address;
        let route = self.route(own, self.service.data_class, 0);
        Destination { route, mtu: own.mtu.into(), number, first_packets: (0, 0), ece: None }
    }

    fn route(&self, to: PortAddress, traffic_class: u8, flow: u32) -> ibv_ah_attr {
        let (own, is_ethernet) = (self.local.port_address, self.port.is_ethernet);
        let is_routed = !is_ethernet && !own.gid.shares_subnet(to.gid);
        let is_global =
            is_ethernet || is_routed || own.needs_global_header || to.needs_global_header;
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid { raw: to.gid.address.octets() },
                flow_label: if is_ethernet { flow } else { 0 },
                sgid_index: self.local.gid_index,
                hop_limit: u8::MAX,
                traffic_class,
            },
            // The peer's own LID means nothing in another subnet.
            dlid: to.gid.floating_lid().filter(|_| is_routed).unwrap_or(to.lid),
            sl: self.service.level & 0xf,
            is_global: is_global.into(),
            port_num: self.port.number,
            ..Zeroed::zeroed()
        }
    }

    /// Fails if the port has gone down since the link was made.
    pub fn check_port(&self) -> Result<()> {
        match self.port.nic.outages(self.port.number, false) == self.outages {
            true => Ok(()),
            false => Err(error!(System, "the port went down, {self}")),
        }
    }

    fn own_fault(&self) -> Option<String> {
        let state = self.port.nic.query_port(self.port.number).map(|port| inactivity(&port));
        let reason = state.map_or_else(|cause| Some(cause.to_string()), |r| r.map(Into::into))?;
        Some(format!("this host's port is to blame: {reason}"))
    }

    /// The likely causes of packets that vanish.
    fn causes_of_silence(&self) -> String {
        let network = match self.port.is_ethernet {
            true => {
                "whether the GIDs reach each other (ping one from the other), and that every \
                     switch passes their MTU and UDP port 4791"
            }
            false => {
                "that both ports are on one fabric and share the partition NCCL_IB_PKEY or \
                 NCCL_IB_PKEY_VALUE"
            }
        };
        let elsewhere = || format!("check the peer's process and its link, {network}");
        self.own_fault().unwrap_or_else(elsewhere)
    }

    pub fn silence(&self) -> Error {
        let (patience, causes) = (self.port.settings.patience(), self.causes_of_silence());
        error!(Remote, "the peer's NIC has not answered for {patience:?}, {self}; {causes}")
    }

    pub fn stalled_lane(&self) -> Error {
        error!(Remote, "one queue pair gets no answer, although the path is up, {self}")
    }

    pub fn mismatch(&self) -> Error {
        error!(
            Remote,
            "the GIDs are of different kinds, {self}; set NCCL_IB_HCA, NCCL_IB_ADDR_FAMILY and \
             NCCL_IB_ROCE_VERSION_NUM alike on both hosts"
        )
    }

    pub fn unconnected(&self, cause: io::Error) -> Error {
        let causes = self.causes_of_silence();
        error!(Remote, "cannot connect a queue pair ({cause}), {self}; {causes}")
    }

    /// Explains a completion that is not a success. Another link may well work, so it is `Remote`.
    #[cold]
    pub fn failure(&self, completion: &ibv_wc) -> Error {
        let work = match Id::of(completion).kind {
            kind::NOTE | kind::LANDING => "a receive",
            kind::CONTROL_SEND => "a send",
            kind::PUT => "an RDMA write",
            _ => "a flush of GPU memory",
        };
        let cause = match completion.status {
            IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => self.causes_of_silence(),
            IBV_WC_WR_FLUSH_ERR => self.own_fault().unwrap_or_else(|| {
                "the queue pair was stopped, by a link that flapped or an address that changed"
                    .into()
            }),
            IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => {
                "the NIC could not reach the buffer: it was freed while in use, or PCIe ACS or the \
                 IOMMU blocks the way to the GPU"
                    .into()
            }
            IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_OP_ERR => {
                "the peer's NIC could not reach the buffer: it was deregistered, or PCIe ACS or \
                 the IOMMU blocks the way to the GPU there"
                    .into()
            }
            IBV_WC_LOC_LEN_ERR | IBV_WC_REM_INV_REQ_ERR => {
                "the ends disagree about a length; compare their MTUs and releases".into()
            }
            _ => "the NIC or its driver failed; see `dmesg`".into(),
        };
        // SAFETY: the call returns a static string for any number.
        let status =
            unsafe { CStr::from_ptr((self.port.nic.api.wc_status_str)(completion.status)) };
        let (status, code, vendor) =
            (status.to_string_lossy(), completion.status, completion.vendor_err);
        error!(
            Remote,
            "{work} failed with status {code} ({status}, vendor code {vendor:#x}), {self}; {cause}"
        )
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let LocalAddress { port_address, gid_index } = self.local;
        write!(f, "on {} from {port_address} (index {gid_index}) to {}", self.port, self.remote)
    }
}

/// The flow label that the kernel would give two queue pairs. It is the same at both ends.
pub fn flow_label(own: u32, theirs: u32) -> u32 {
    let mut product = u64::from(own) * u64::from(theirs);
    product ^= product >> 20;
    product ^= product >> 40;
    product as u32 & 0xf_ffff
}
