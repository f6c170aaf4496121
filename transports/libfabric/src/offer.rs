//! Asks the library what it offers.

use crate::api::{Api, Version, text};
use crate::sys::*;
use std::ffi::{CStr, CString, c_int};
use std::ptr::{self, NonNull};
use weft_core::{Device, Result, error, guid_on_this_host, pci_function};
use weft_loader::keeping_signals;
use weft_mux::{LONGEST_PUT, Transfer};

/// Every way of registering memory that `Domain` follows.
const MR_MODES: u32 =
    FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM;

/// What to ask for, besides messages on a reliable datagram endpoint.
#[derive(Clone, Copy, Default)]
pub struct Request<'a> {
    pub provider: Option<&'a str>,
    pub transfer: Option<Transfer>,
    pub gpu: bool,
}

/// One `fi_info`: a provider's terms for one domain.
pub struct Offer {
    pub api: Api,
    info: NonNull<fi_info>,
}

// SAFETY: it is plain data, which changes only through `&mut self`.
unsafe impl Send for Offer {}
// SAFETY: a shared reference only reads it.
unsafe impl Sync for Offer {}

impl Offer {
    /// # Safety
    /// `info` must be null, for an empty one, or come from the library.
    unsafe fn copy(api: Api, info: *const fi_info) -> Result<Self> {
        // SAFETY: `fi_dupinfo` takes null or an `fi_info` of the library's, as `copy` requires.
        let info = NonNull::new(unsafe { (api.dupinfo)(info) });
        Ok(Self { api, info: info.ok_or_else(|| error!(System, "fi_dupinfo: out of memory"))? })
    }

    fn hints(api: Api, request: Request<'_>) -> Result<Self> {
        // SAFETY: an empty `fi_info` has all its attributes.
        unsafe {
            let mut hints = Self::copy(api, ptr::null())?;
            if let Some(name) = request.provider.and_then(|name| CString::new(name).ok()) {
                hints.set_provider(&name);
            }
            let info = &mut *hints.raw();
            let domain = &mut *info.domain_attr;
            info.caps = u64::from(match request.transfer {
                None => FI_MSG,
                Some(Transfer::Tagged) => FI_MSG | FI_TAGGED,
                Some(Transfer::Rma) => FI_MSG | FI_RMA,
            });
            domain.mr_mode = MR_MODES as _;
            if request.gpu {
                // A flush is a read, however puts travel.
                info.caps |= FI_HMEM | u64::from(FI_RMA);
                if request.provider == Some("cxi") {
                    // See `Domain::random_key`.
                    domain.mr_mode &= !FI_MR_PROV_KEY as c_int;
                }
            }
            info.mode = FI_CONTEXT | FI_CONTEXT2;
            (*info.ep_attr).type_ = FI_EP_RDM;
            domain.threading = FI_THREAD_DOMAIN;
            domain.resource_mgmt = FI_RM_ENABLED;
            // A provider's own thread would only contend with NCCL's, which polls anyway.
            domain.data_progress = FI_PROGRESS_MANUAL;
            if request.transfer == Some(Transfer::Tagged) {
                // A put's stamp travels as completion data.
                domain.cq_data_size = size_of::<u32>();
            }
            Ok(hints)
        }
    }

    /// The offers that meet `request`, best first.
    pub fn find(api: Api, request: Request<'_>) -> Result<Vec<Self>> {
        let (hints, mut list) = (Self::hints(api, request)?, ptr::null_mut());
        // SAFETY: the hints are whole. The first call loads the providers.
        let status = keeping_signals(|| unsafe {
            (api.getinfo)(
                api.version.min(Version::DMABUF).0,
                ptr::null(),
                ptr::null(),
                0,
                hints.raw(),
                &mut list,
            )
        });
        if status != -libc::ENODATA {
            api.check("fi_getinfo", status)?;
        }
        let Some(list) = NonNull::new(list).map(|info| Self { api, info }) else {
            return Ok(Vec::new());
        };
        // SAFETY: the entries live until `list` is dropped.
        let mut offers = unsafe {
            std::iter::successors(Some(list.info), |info| NonNull::new(info.as_ref().next))
                .map(|info| Self::copy(api, info.as_ptr()))
                .collect::<Result<Vec<_>>>()?
        };
        // EFA's direct fabric limits messages to one packet, whatever it says of writes.
        offers.retain(|offer| offer.max_message() >= LONGEST_PUT && offer.fabric() != "efa-direct");
        Ok(offers)
    }

    pub fn duplicate(&self) -> Result<Self> {
        // SAFETY: it came from the library.
        unsafe { Self::copy(self.api, self.raw()) }
    }

    pub fn raw(&self) -> *mut fi_info {
        self.info.as_ptr()
    }

    pub fn info(&self) -> &fi_info {
        // SAFETY: it lives as long as `self`.
        unsafe { self.info.as_ref() }
    }

    pub fn domain(&self) -> &fi_domain_attr {
        // SAFETY: every `fi_info` has these attributes.
        unsafe { &*self.info().domain_attr }
    }

    /// The stack of providers, such as `verbs;ofi_rxm`.
    pub fn provider(&self) -> String {
        // SAFETY: every `fi_info` has these attributes, and their names are terminated.
        unsafe { text((*self.info().fabric_attr).prov_name) }
    }

    pub fn set_provider(&mut self, name: &CStr) {
        // SAFETY: every `fi_info` has these attributes. The name is null or from `malloc`, and
        // the library frees the new one with them.
        unsafe {
            let slot = &mut (*self.info().fabric_attr).prov_name;
            libc::free(std::mem::replace(slot, libc::strdup(name.as_ptr())).cast());
        }
    }

    /// The provider at the bottom of the stack.
    pub fn core(&self) -> String {
        self.provider().split(';').next().unwrap_or_default().to_owned()
    }

    fn fabric(&self) -> String {
        // SAFETY: as in `provider`.
        unsafe { text((*self.info().fabric_attr).name) }
    }

    fn max_message(&self) -> usize {
        // SAFETY: every `fi_info` has these attributes.
        unsafe { (*self.info().ep_attr).max_msg_size }
    }

    pub fn inject_size(&self) -> usize {
        // SAFETY: every `fi_info` has these attributes.
        unsafe { (*self.info().tx_attr).inject_size }
    }

    /// How many sends, and how many receives, an endpoint holds.
    pub fn depths(&self) -> (usize, usize) {
        // SAFETY: every `fi_info` has these attributes.
        unsafe { ((*self.info().tx_attr).size, (*self.info().rx_attr).size) }
    }

    /// Whether the provider heeds `FI_MR_DMABUF`. One that does not may take the description of a
    /// dma-buf for an empty range and report success, as `cxi` does before 2.5. Since then it uses
    /// only the address, so a pointer serves it as well.
    pub fn takes_dmabuf(&self) -> bool {
        self.api.version >= Version::DMABUF && matches!(&*self.core(), "efa" | "verbs")
    }

    /// Whether a write's completion data has room for its length, beside a signal. The socket
    /// providers do not always report that length themselves.
    pub fn has_wide_signals(&self) -> bool {
        self.domain().cq_data_size >= size_of::<u64>()
    }

    pub fn has_mr_mode(&self, mode: u32) -> bool {
        self.domain().mr_mode as u32 & mode != 0
    }

    /// The bus address of its card. As text, these sort in PCI order.
    pub fn pci_address(&self) -> Option<String> {
        // SAFETY: a NIC's attributes are each null or whole, and the type says which bus it is on.
        let fi_pci_attr { domain_id, bus_id, device_id, function_id } = unsafe {
            let bus = self.info().nic.as_ref()?.bus_attr.as_ref()?;
            (bus.bus_type == FI_BUS_PCI).then_some(bus.attr.pci)?
        };
        Some(format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"))
    }

    /// The domain as a device.
    pub fn device(&self) -> Device {
        // SAFETY: names are null or terminated, and a NIC's attributes are each null or whole.
        unsafe {
            let mut device = Device::new(text(self.domain().name));
            let nic = self.info().nic.as_ref();
            let link = nic.and_then(|nic| nic.link_attr.as_ref());
            let card = nic.and_then(|nic| nic.device_attr.as_ref());
            let address = link.map(|link| text(link.address)).unwrap_or_default();
            device.guid = guid_on_this_host(&format!("{} {address}", device.name));
            if let Some(link) = link.filter(|link| link.speed >= 1_000_000) {
                device.speed_mbps = u32::try_from(link.speed / 1_000_000).unwrap_or(u32::MAX);
            }
            if self.core() == "efa" {
                let model = card.map(|card| text(card.device_id)).unwrap_or_default();
                device.latency_us = efa_latency_us(&model);
            }
            let on_bus = self.pci_address().map(|at| format!("/sys/bus/pci/devices/{at}"));
            let by_name =
                || card.map(|card| format!("/sys/class/infiniband/{}/device", text(card.name)));
            device.pci_path = on_bus.or_else(by_name).and_then(pci_function);
            device
        }
    }
}

/// NCCL's own estimate suits InfiniBand, and on EFA would favour algorithms of many steps. These
/// are the figures that AWS's plugin gives NCCL for the hosts with each PCI device id.
fn efa_latency_us(device_id: &str) -> f32 {
    match device_id {
        "0xefa0" | "0xefa1" | "" => 75.0,
        _ => 35.0,
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        // SAFETY: it came from the library, and is ours.
        unsafe { (self.api.freeinfo)(self.raw()) };
    }
}
