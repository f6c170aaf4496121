//! Which of this host's defaults a job would get.

use super::config::Config;
use super::findings::{Findings, Level, Topic::Settings};
use crate::run;
use std::path::Path;
use weft_bundle::JobDefault;
use weft_core::Env;

/// Returns `env` with the defaults that Weft's env plugin would give NCCL, and warns of the others.
pub fn examine(config: &Config, mut env: Env, findings: &mut Findings) -> Env {
    let has_plugin =
        config.raw("NCCL_ENV_PLUGIN").is_some_and(|file| Path::new(file).ends_with(run::LIBRARY))
            && config.raw("NCCL_NET").is_some_and(|net| net.eq_ignore_ascii_case("weft"));
    for JobDefault { name, value, effect, .. } in weft_bundle::missing_defaults(&env) {
        let subject = format!("{name} is unset");
        if has_plugin && JobDefault::is_nccl_variable(name) {
            let reason =
                format!("from NCCL 2.28, Weft's env plugin makes it {value}, which {effect}");
            findings.add(Settings, Level::Ok, subject, reason);
            env = env.with(name, value);
        } else {
            findings
                .add(
                    Settings,
                    Level::Warning,
                    subject,
                    format!("it should be {value}, which {effect}"),
                )
                .remedy("start the job with `weft run -- COMMAND`, which sets it");
        }
    }
    env
}
