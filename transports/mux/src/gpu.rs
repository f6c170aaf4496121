//! The rule on CUDA pointers.
//!
//! Under LL and LL128 the GPU polls flags in a buffer while it fills, and NCCL turns LL128 on for
//! any nearby NIC that claims GPU memory. A device may therefore claim it only if each 128-byte
//! line arrives whole, or if `NCCL_PROTO` has ruled those protocols out.

use weft_core::settings::Protocols;
use weft_core::{Context, Env, Report, Result, Verdict, error};
use weft_cuda::cudarc::driver::sys;
use weft_cuda::{Driver, check};

/// The first driver with `cuFlushGPUDirectRDMAWrites`.
const FLUSH_VERSION: u32 = 11_030;

/// How a library would bring bytes into GPU memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Path {
    /// It cannot, for this reason.
    None(String),
    /// With CUDA copies, which can wait for ever behind NCCL's spinning kernel.
    Copied {
        /// The setting that accepts the risk, if there is one, and whether it is on.
        opt_in: Option<(&'static str, bool)>,
    },
    /// The NIC writes them.
    Direct {
        /// Each aligned 128-byte line becomes visible whole.
        whole_lines: bool,
    },
}

/// The driver, if it can do all that direct writes need.
pub fn driver() -> Result<Driver> {
    let driver = Driver::probe()?;
    if driver.version() < FLUSH_VERSION {
        return Err(error!(System, "{driver} cannot flush a NIC's writes; 11.3 can"));
    }
    Ok(driver)
}

/// Fails unless every GPU lets the host flush a NIC's writes.
fn check_flush() -> Result<()> {
    use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS as OPTIONS;
    use sys::CUflushGPUDirectRDMAWritesOptions::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST as HOST;
    (0..driver()?.gpus() as i32).try_for_each(|ordinal| {
        let (mut gpu, mut options) = (0, 0);
        // SAFETY: the driver is initialised, and each call stores one `int`.
        unsafe {
            check("cuDeviceGet", sys::cuDeviceGet(&mut gpu, ordinal))?;
            check("cuDeviceGetAttribute", sys::cuDeviceGetAttribute(&mut options, OPTIONS, gpu))?;
        }
        let unable = || error!(System, "GPU {ordinal} cannot flush a NIC's writes");
        (options & HOST as i32 != 0).then_some(()).ok_or_else(unable)
    })
}

/// Whether `device` may claim GPU memory. The report says why, and what would change the answer.
pub fn may_claim(device: &str, path: &Path, env: &Env, report: &mut Report) -> bool {
    const SIMPLE: &str = "NCCL_PROTO=Simple on every rank";
    const COPIES: &str =
        "the library would copy with CUDA, which can deadlock behind NCCL's kernel";
    let Protocols { ll, ll128 } = Protocols::read(env);
    let simple = !ll && !ll128;
    let unflushable = matches!(path, Path::Direct { .. }).then(check_flush).and_then(Result::err);
    let unflushable = unflushable.map(|error| Path::None(error.to_string()));
    let turn_on = |setting: &str| {
        let unset = Protocols::gives_sends_ll(env).map(|name| format!(", and unset {name}"));
        format!("set {setting} to turn GPUDirect on{}", unset.unwrap_or_default())
    };
    let (claims, reason, remedy) = match *unflushable.as_ref().unwrap_or(path) {
        Path::None(ref reason) => (false, &**reason, None),
        Path::Direct { whole_lines: true } => (true, "the NIC writes whole 128-byte lines", None),
        Path::Direct { .. } if simple => (true, "the NIC writes it, under Simple alone", None),
        Path::Direct { .. } => {
            (false, "whole 128-byte lines are not promised", Some(turn_on(SIMPLE)))
        }
        Path::Copied { opt_in: Some((setting, true)) } if simple => {
            (true, COPIES, Some(format!("unset {setting} if the job hangs, as PyTorch DDP does")))
        }
        Path::Copied { opt_in: Some((_, true)) } => {
            (false, "copies do not keep 128-byte lines whole", Some(turn_on(SIMPLE)))
        }
        Path::Copied { opt_in: Some((setting, false)) } => {
            (false, COPIES, Some(turn_on(&format!("{setting}=on and {SIMPLE}"))))
        }
        Path::Copied { opt_in: None } => (false, COPIES, None),
    };
    let risky = claims && matches!(path, Path::Copied { .. });
    let memory = if claims { "GPU memory is on" } else { "host memory only" };
    let verdict = if risky { Verdict::Warning } else { Verdict::Note };
    let finding = report.add(verdict, device, format!("{memory}: {reason}"));
    if let Some(remedy) = remedy {
        finding.remedy(remedy);
    }
    // Left to itself, NCCL keeps LL128 off for host memory.
    if !claims && ll128 && env.get("NCCL_PROTO").is_some() {
        report
            .add(Verdict::Warning, device, "NCCL_PROTO allows LL128, whose lines may arrive torn")
            .remedy("unset it, or leave LL128 out");
    }
    claims
}

/// Makes what NICs have written visible to the GPU of the calling thread's context.
pub(crate) fn flush() -> Result<()> {
    use sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER as OWNER;
    use sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX as CURRENT;
    // SAFETY: a stack says that it writes GPU memory only after `driver` found this function.
    let result = unsafe { sys::cuFlushGPUDirectRDMAWrites(CURRENT, OWNER) };
    // Another link would fare no better, so this is not reported as a fault of the path.
    check("cuFlushGPUDirectRDMAWrites", result)
        .map_err(|cause| error!(Usage, "{cause}; set NCCL_NET_GDR_LEVEL=LOC to use host memory"))
        .context(|| "cannot flush GPU memory")
}
