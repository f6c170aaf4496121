//! Which plugin NCCL would end up with.

use super::config::Config;
use super::findings::{Findings, Level, Topic::Plugin};
use crate::target::{self, Identity};
use crate::{child, run};
use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

const WEFT: &str = "weft";
const SELECT: &str = "start the job with `weft run -- COMMAND`, or set NCCL_NET_PLUGIN to the path of libnccl-net-weft.so";
const LOOK_CLOSER: &str = "run this again with NCCL_DEBUG=INFO for the plugin's own account";

/// Returns the plugin that NCCL would use, if any.
pub fn examine(config: &Config, patience: Duration, findings: &mut Findings) -> Option<Identity> {
    let load = |name: &OsStr| {
        if name.len() > run::MAX_PLUGIN_NAME {
            let most = run::MAX_PLUGIN_NAME;
            return Err(format!("NCCL ignores a name of over {most} bytes; use a shorter path"));
        }
        let mut command = child::this_program().map_err(|failure| failure.message)?;
        command.args(["doctor", "--probe"]).arg(name);
        target::probe(&mut command, patience).map_err(|failure| failure.message)
    };
    let (list, filter) = (config.raw("NCCL_NET_PLUGIN"), config.raw("NCCL_NET"));
    let subject =
        list.map_or("NCCL_NET_PLUGIN is unset".into(), |list| format!("NCCL_NET_PLUGIN={list}"));
    // A path need not be UTF-8.
    let exact = list.and(env::var_os("NCCL_NET_PLUGIN")).unwrap_or("libnccl-net.so".into());
    let names = exact.as_bytes().split(|&byte| byte == b',').filter(|name| !name.is_empty());
    let (mut chosen, mut failures) = (None, Vec::new());
    for name in names.take_while(|name| !name.eq_ignore_ascii_case(b"none")) {
        match load(OsStr::from_bytes(name)) {
            Ok(plugin) if filter.is_none_or(|net| net.eq_ignore_ascii_case(&plugin.name)) => {
                chosen = Some(plugin);
                break;
            }
            Ok(plugin) => failures.push(format!("NCCL_NET leaves out {plugin}; set NCCL_NET=weft")),
            Err(failure) => failures.push(failure),
        }
    }
    let is_weft = chosen.as_ref().is_some_and(|plugin| plugin.name == WEFT);
    let instead = match (&chosen, filter) {
        (Some(plugin), _) => format!("NCCL would use {plugin}"),
        (None, Some(net)) if !["ib", "socket"].contains(&&*net.to_lowercase()) => {
            format!("NCCL would fail, finding no network named {net}")
        }
        (None, _) => "NCCL would use its own IB or Socket transport, with no warning".into(),
    };

    if list.is_some() {
        let level = if is_weft { Level::Warning } else { Level::Problem };
        failures
            .iter()
            .for_each(|failure| findings.add_error(Plugin, level, &subject, failure, LOOK_CLOSER));
    }
    if is_weft {
        findings.add(Plugin, Level::Ok, &subject, instead);
        check_selectors(config, findings);
    } else if list.is_some() {
        findings.add(Plugin, Level::Problem, &subject, instead).remedy(SELECT);
    } else {
        // Nobody asked for another plugin, so it is enough that Weft is there to be selected.
        findings.add(Plugin, Level::Warning, &subject, instead).remedy(SELECT);
        let library = run::find_library();
        match load(library.as_ref().map_or(WEFT.as_ref(), |path| path.as_os_str())) {
            Ok(weft) => {
                _ = findings.add(Plugin, Level::Ok, run::LIBRARY, format!("{weft}, starts"))
            }
            Err(failure) => {
                let failure =
                    library.err().filter(|_| failure.contains("search path")).unwrap_or(failure);
                findings.add_error(Plugin, Level::Problem, run::LIBRARY, &failure, LOOK_CLOSER);
            }
        }
    }
    // NCCL takes even an empty value for a name.
    if let Some(net) = env::var_os("NCCL_NET").filter(|net| !net.eq_ignore_ascii_case(WEFT)) {
        findings
            .add(
                Plugin,
                Level::Problem,
                format!("NCCL_NET={}", net.display()),
                "NCCL uses only the network of exactly this name",
            )
            .remedy("set NCCL_NET=weft");
    }
    chosen
}

fn check_selectors(config: &Config, findings: &mut Findings) {
    if env::var_os("NCCL_NET").is_none() {
        findings
            .add(
                Plugin,
                Level::Warning,
                "NCCL_NET is unset",
                "if Weft fails to start on some host, NCCL falls back to sockets with no warning",
            )
            .remedy("set NCCL_NET=weft, which makes that an error");
    }
    let count = config.raw("NCCL_NET_PLUGIN_REF_COUNT");
    let is_held = count.is_some_and(|count| count.trim().parse().is_ok_and(|count: u32| count > 0));
    if config.raw("NCCL_NET_PLUGIN").is_some() && !is_held {
        findings
            .add(
                Plugin,
                Level::Warning,
                format!("NCCL_NET_PLUGIN_REF_COUNT is {}", count.unwrap_or("unset")),
                "NCCL 2.28 and 2.29 forget the plugin when their last communicator ends",
            )
            .remedy("set NCCL_NET_PLUGIN_REF_COUNT=1");
    }
}
