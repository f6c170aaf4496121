//! Finds out how a device reaches GPU memory, by registering some.

use crate::key::{Key, WRITABLE};
use crate::nic::Nic;
use crate::settings::Settings;
use crate::sys::IBV_ACCESS_REMOTE_READ;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use weft_core::{Context, DmaBuf, Report, Result, Verdict, error};
use weft_cuda::{Driver, Scratch};

/// A flush reads GPU memory back through the NIC.
pub const GPU_ACCESS: u32 = WRITABLE | IBV_ACCESS_REMOTE_READ;

/// The ways in which a trial registration worked.
#[derive(Clone, Copy, Default)]
pub struct Modes {
    pub dmabuf: bool,
    pub peermem: bool,
}

/// GPU memory to try each device with.
pub struct Trial {
    // The export goes before the memory behind it.
    dmabuf: Result<OwnedFd>,
    scratch: Scratch,
}

impl Trial {
    /// `None`, with the reason in `report`, if this process has no GPU to use.
    pub fn prepare(settings: &Settings, report: &mut Report) -> Option<Self> {
        let scratch = Driver::probe().and_then(Scratch::new).inspect_err(|cause| {
            report.add(Verdict::Note, "GPUDirect RDMA", format!("off, because {cause}"));
        });
        let scratch = scratch.ok()?;
        let dmabuf = match settings.dmabuf.0 {
            Some(false) => Err(error!(System, "NCCL_DMABUF_ENABLE=0")),
            _ => scratch.export(),
        };
        Some(Self { dmabuf, scratch })
    }

    pub fn run(&self, nic: &Arc<Nic>, report: &mut Report) -> Modes {
        let range = (self.scratch.address(), Scratch::LEN);
        let dmabuf = self.dmabuf.as_ref().map_err(Clone::clone).and_then(|fd| {
            let dmabuf = DmaBuf { fd: fd.as_fd(), offset: 0 };
            let key = Key::by_dmabuf(nic, range, dmabuf, GPU_ACCESS, None);
            key.map(drop).context(|| "ibv_reg_dmabuf_mr")
        });
        // SAFETY: the key is dropped at once.
        let peermem = unsafe { Key::by_address(nic, range, GPU_ACCESS) }.map(drop);
        let peermem = peermem.context(|| "ibv_reg_mr");

        let subject = format!("GPUDirect RDMA on {}", nic.name);
        let mut note = |reason: String| _ = report.add(Verdict::Note, &subject, reason);
        match (&dmabuf, &peermem) {
            (Ok(()), Ok(())) => note("through dma-buf, and nvidia-peermem works too".into()),
            (Ok(()), Err(why)) => note(format!("through dma-buf; no nvidia-peermem ({why})")),
            (Err(why), Ok(())) => note(format!("through nvidia-peermem; no dma-buf ({why})")),
            (Err(dmabuf), Err(peermem)) => {
                let reason = format!(
                    "off, so data passes through host memory; no dma-buf ({dmabuf}) and no \
                     nvidia-peermem ({peermem})"
                );
                report.add(Verdict::Warning, &subject, reason).remedy(
                    "use NVIDIA's open kernel modules on Linux 5.12 or later, or run `modprobe \
                     nvidia-peermem`",
                );
            }
        }
        Modes { dmabuf: dmabuf.is_ok(), peermem: peermem.is_ok() }
    }
}
