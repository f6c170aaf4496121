//! `libnccl-net-weft.so`: the bundled transports, exported under the net name `weft`, a tuner
//! and an env plugin.

mod env;
mod tuner;

weft_export::export_plugin!(
    "weft",
    open = |env, report: &mut weft_core::Report| {
        let env = &env::supply_defaults(env, report);
        let transport = weft_bundle::open(env, report)?;
        if *tuner::IS_WANTED.get_or_init(|| weft_bundle::wants_tuning(env, &*transport)) {
            let speeds = transport.devices().into_iter().map(|device| device.speed_mbps);
            weft_export::scale_speeds(tuner::speed_scale(speeds));
        }
        Ok(transport)
    }
);
