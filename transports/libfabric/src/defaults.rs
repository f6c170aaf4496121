//! The variables that a job on EFA or Slingshot should have, unless its user has set them.
//!
//! A plugin may not write the environment, so `weft run` and NCCL's env plugin supply them. Either
//! way the transport then opens on the values that NCCL will read, and takes nothing on trust.

use crate::{LibfabricProvider, host_register};
use weft_core::settings::{Protocols, nccl_integer};
use weft_core::{Env, Report};
use weft_mux::Provider;
use weft_mux::gpu::GpuPath;

/// A variable, and the value that it gets where it has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobDefault {
    /// The variable.
    pub name: &'static str,
    /// Its value.
    pub value: &'static str,
    /// What the value does, in words that follow "which".
    pub effect: &'static str,
}

const SIMPLE: JobDefault = JobDefault {
    name: "NCCL_PROTO",
    value: "Simple",
    effect: "rules out the protocols under which GPUDirect is unsafe on this NIC",
};

const NO_HOST_REGISTER: JobDefault = JobDefault {
    name: host_register::SWITCH,
    value: "1",
    effect: "keeps the provider from calls to CUDA that can deadlock behind NCCL's kernel",
};

/// NCCL sizes its steps for InfiniBand's latency, and EFA's is over ten times that.
const EFA_SIZES: [JobDefault; 4] = {
    const fn size(name: &'static str, value: &'static str) -> JobDefault {
        JobDefault { name, value, effect: "keeps enough in flight for EFA's latency" }
    }
    [
        size("NCCL_BUFFSIZE", "8388608"),
        size("NCCL_P2P_NET_CHUNKSIZE", "524288"),
        size("NCCL_NVLS_CHUNKSIZE", "524288"),
        size("NCCL_NVLSTREE_MAX_CHUNKSIZE", "524288"),
    ]
};

impl JobDefault {
    /// Whether NCCL reads the variable `name`, and some host has a default for it.
    pub fn is_nccl_variable(name: &str) -> bool {
        name == SIMPLE.name || EFA_SIZES.iter().any(|size| size.name == name)
    }

    /// Whether data may be corrupted if NCCL takes another value once the transport has opened.
    pub fn is_relied_on(&self) -> bool {
        *self == SIMPLE
    }
}

/// The defaults that `env` lacks. It tries the provider and the GPU, as opening the transport does.
pub fn missing_defaults(env: &Env) -> Vec<JobDefault> {
    // Opening the transport meets the same error, and reports it.
    let Ok((LibfabricProvider { agreement, .. }, _)) =
        LibfabricProvider::discover(env, &[], &mut Report::default())
    else {
        return Vec::new();
    };
    let mut defaults = match &*agreement.provider {
        "efa" => EFA_SIZES.to_vec(),
        "cxi" => vec![NO_HOST_REGISTER],
        _ => return Vec::new(),
    };
    // Simple slows short messages down, within a host too, so it must buy GPUDirect.
    let needs_simple = agreement.gpu_path == GpuPath::Direct { whole_lines: false };
    if needs_simple && Protocols::gives_sends_ll(env).is_none() {
        defaults.insert(0, SIMPLE);
    }
    defaults.retain(|default| env.raw(default.name).is_none());
    defaults
}

/// What two ends must have in common of these variables, in words that follow the provider's name.
///
/// Each host finds its defaults alone, and NCCL does not compare them. Ranks that differ would hang
/// or misread each other's buffers, so they must not connect.
pub fn shared_terms(provider: &str, env: &Env) -> String {
    let mut terms = String::new();
    if ["efa", "cxi"].contains(&provider) && !Protocols::read(env).polls_flags() {
        terms += &format!(", {}={}", SIMPLE.name, SIMPLE.value);
    }
    for JobDefault { name, .. } in EFA_SIZES.iter().filter(|_| provider == "efa") {
        if let Some(size) = env.raw(name).map(nccl_integer) {
            terms += &format!(", {name}={size}");
        }
    }
    terms
}
