//! Finds out how a provider would reach GPU memory.

use crate::compat::*;
use crate::domain::Domain;
use crate::offer::Offer;
use crate::rdm::{RdmEndpoint, Setting};
use crate::sys::{FI_HMEM_P2P_REQUIRED, FI_MR_PROV_KEY, FI_OPT_FI_HMEM_P2P};
use std::os::fd::AsFd;
use weft_core::{DmaBuf, Memory, MemoryKind, Result};
use weft_cuda::{Driver, Scratch};
use weft_mux::Transfer;
use weft_mux::gpu::GpuPath;

/// What a trial endpoint showed.
pub struct Trial {
    pub path: GpuPath,
    /// What every endpoint must be given for `path` to hold.
    pub settings: Vec<Setting>,
    pub by_pointer: bool,
    pub by_dmabuf: bool,
}

impl Trial {
    pub fn failed(path: GpuPath) -> Self {
        Self { path, settings: Vec::new(), by_pointer: false, by_dmabuf: false }
    }

    /// `offer` has `FI_HMEM`, which says only that GPU pointers are understood. `None` means that
    /// the provider only emulates writes, with messages that it copies.
    pub fn run(offer: &Offer, transfer: Transfer, driver: Driver) -> Result<Option<Self>> {
        let mut domain = Domain::new(offer, transfer)?;
        // SAFETY: the domain is dropped last.
        let endpoint = unsafe { RdmEndpoint::open(&mut domain) }?;
        // Releases of `efa` that lack these options have no RDMA write, and copy with CUDA.
        let emulates = |option| offer.core() == "efa" && endpoint.get(option) != Some(false);
        if transfer == Transfer::Rma && emulates(FI_OPT_EFA_EMULATED_WRITE) {
            return Ok(None);
        }
        if emulates(FI_OPT_EFA_EMULATED_READ) {
            let reason = "it has no RDMA read to flush with, which takes libfabric 1.18, an \
                          instance type with RDMA, and FI_EFA_USE_DEVICE_RDMA left on";
            return Ok(Some(Self::failed(GpuPath::None(reason.into()))));
        }
        let mut settings = Vec::new();
        // `None` if the provider does not know the option.
        let mut ask = |setting| match -endpoint.set(setting) {
            0 => {
                settings.push(setting);
                Some(true)
            }
            libc::ENOPROTOOPT | libc::ENOSYS => None,
            _ => Some(false),
        };
        let peer_to_peer = ask(Setting::Int(FI_OPT_FI_HMEM_P2P as _, FI_HMEM_P2P_REQUIRED as _))
            // These know no other way, and so have no such option.
            .unwrap_or_else(|| ["cxi", "verbs"].contains(&&*offer.core()));
        let forbids_cuda = ask(Setting::Bool(FI_OPT_CUDA_API_PERMITTED, false));
        let without_cuda = if offer.core() == "cxi" {
            // It grants that only from 2.0, and with GDRCopy. But it copies no write to a key of
            // ours.
            let never_copies = transfer == Transfer::Rma && !offer.has_mr_mode(FI_MR_PROV_KEY);
            never_copies || forbids_cuda == Some(true)
        } else {
            forbids_cuda != Some(false)
        };
        // The layers copy short tagged messages out of their own buffers.
        let layer_copies = transfer == Transfer::Tagged && offer.provider() != offer.core();
        if !peer_to_peer || !without_cuda || layer_copies {
            return Ok(Some(Self::failed(GpuPath::Copied)));
        }
        let in_order = match transfer {
            Transfer::Tagged => FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES,
            Transfer::Rma => FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES,
        };
        let whole_lines = offer.core() == "efa" && ask(Setting::Bool(in_order, true)) == Some(true);
        endpoint.enable()?;

        let scratch = Scratch::new(driver)?;
        let (address, len, kind) = (scratch.address(), Scratch::LEN, MemoryKind::Cuda);
        let mut register = |dmabuf| {
            // SAFETY: the scratch memory outlives the registration.
            let region = unsafe {
                domain.register(Memory { address, len, kind, dmabuf }, Some(&endpoint.object))
            };
            region.map(|region| domain.deregister(region))
        };
        let fd = offer.takes_dmabuf().then(|| scratch.export().ok()).flatten();
        let dmabuf = fd.as_ref().map(|fd| DmaBuf { fd: fd.as_fd(), offset: 0 });
        let by_dmabuf = dmabuf.is_some() && register(dmabuf).is_ok();
        match register(None) {
            Err(error) if !by_dmabuf => Err(error),
            by_pointer => Ok(Some(Self {
                path: GpuPath::Direct { whole_lines },
                settings,
                by_pointer: by_pointer.is_ok(),
                by_dmabuf,
            })),
        }
    }
}
