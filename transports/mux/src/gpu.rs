//! The rule on CUDA pointers.
//!
//! Under LL and LL128 the GPU polls flags in a buffer while it fills, and NCCL turns LL128 on for
//! any nearby NIC that claims GPU memory. A device may therefore claim it only if each 128-byte
//! line arrives whole, or if `NCCL_PROTO` has ruled those protocols out.

use weft_core::settings::Protocols;
use weft_core::{Env, Report, Verdict};

/// How a library would bring bytes into GPU memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GpuPath {
    /// It cannot, for this reason.
    None(String),
    /// With CUDA copies, which can wait for ever behind NCCL's spinning kernel.
    Copied,
    /// The NIC writes them, and can read them back to flush.
    Direct {
        /// Each aligned 128-byte line becomes visible whole.
        whole_lines: bool,
    },
}

/// Whether `device` may claim GPU memory. The report says why, and what would change the answer.
pub fn may_claim(device: &str, path: &GpuPath, env: &Env, report: &mut Report) -> bool {
    let is_simple = !Protocols::read(env).polls_flags();
    let mut remedy = None;
    let (claims, reason) = match path {
        GpuPath::None(reason) => (false, &**reason),
        GpuPath::Copied => {
            (false, "the library would copy with CUDA, which deadlocks behind NCCL's kernel")
        }
        GpuPath::Direct { whole_lines: true } => (true, "the NIC writes whole 128-byte lines"),
        GpuPath::Direct { .. } if is_simple => (true, "the NIC writes it, under Simple alone"),
        GpuPath::Direct { .. } => {
            let unset = Protocols::gives_sends_ll(env).map(|name| format!(", and unset {name}"));
            let unset = unset.unwrap_or_default();
            remedy =
                Some(format!("set NCCL_PROTO=Simple on every rank to turn GPUDirect on{unset}"));
            (false, "whole 128-byte lines are not promised")
        }
    };
    let memory = if claims { "GPU memory is on" } else { "host memory only" };
    // Host memory is several times slower, and here one setting avoids it.
    let verdict = if remedy.is_some() { Verdict::Warning } else { Verdict::Note };
    report.add(verdict, device, format!("{memory}: {reason}")).remedy = remedy;
    claims
}
