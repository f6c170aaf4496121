//! `libnccl-net-weft.so`: the bundled transports, exported under the net name `weft`, CollNet
//! over them, a tuner and an env plugin.

mod collnet;
mod env;
mod rccl;
mod tuner;

use weft_core::transport::Transport;
use weft_core::{Env, Report, Result, Verdict};

weft_export::export_plugin!("weft", open = self::open);

fn open(env: &Env, report: &mut Report) -> Result<Box<dyn Transport>> {
    let env = &env::supply_defaults(env, report);
    let transport = weft_bundle::open(env, report)?;
    let is_rccl = rccl::is_loaded();
    if is_rccl {
        // To RCCL, a claim on CUDA memory is one on HIP memory, which no transport has tried.
        weft_export::offer_host_memory_only();
        report.add(Verdict::Note, "RCCL", "it is offered host memory only, and no tuner");
    }
    let has_tuner = *tuner::IS_OFFERED.get_or_init(|| !is_rccl && weft_bundle::offers_tuner(env));
    if has_tuner && weft_bundle::wants_scaled_speeds(&*transport) {
        let speeds = transport.devices().into_iter().map(|device| device.speed_mbps);
        weft_export::scale_speeds(tuner::speed_scale(speeds));
    }
    if !is_rccl {
        collnet::decide(env, has_tuner, &*transport, report)?;
    }
    Ok(transport)
}
