//! Whether this process offers CollNet.
//!
//! NCCL adds the devices of a CollNet table to its topology even when CollNet is off, and before
//! those of the net table, which then cannot change their properties. So the table offers nothing
//! unless CollNet is enabled, and then only devices that have no GPUDirect to lose.
//!
//! Ranks may differ in this. NCCL plans CollNet for the rank with the fewest channels, so one that
//! offers nothing turns it off for the whole communicator.

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;
use weft_core::settings::nccl_integer;
use weft_core::transport::Transport;
use weft_core::{Device, Env, Report, Result, Verdict};

/// What an offer of CollNet comes with.
pub struct Offer {
    /// How long a group may take to form.
    pub timeout: Duration,
}

static OFFER: OnceLock<Offer> = OnceLock::new();

/// `None` until the transport has opened, and for good if CollNet is not offered.
pub fn get() -> Option<&'static Offer> {
    OFFER.get()
}

pub fn is_offered() -> bool {
    get().is_some()
}

/// Settles the matter for the life of the process, as `transport` opens.
pub fn decide(
    env: &Env,
    has_tuner: bool,
    transport: &dyn Transport,
    report: &mut Report,
) -> Result<()> {
    if env.raw("NCCL_COLLNET_ENABLE").is_none_or(|value| nccl_integer(value) != 1) {
        return Ok(());
    }
    let is_named = env.raw("NCCL_ALGO").is_some_and(names_collnet);
    if transport.devices().iter().any(Device::reaches_gpu) {
        let verdict = if is_named { Verdict::Warning } else { Verdict::Note };
        report.add(verdict, "CollNet", "it is not offered, since it would turn GPUDirect off");
    } else if !has_tuner && !is_named {
        report
            .add(
                Verdict::Note,
                "CollNet",
                "it is not offered, since only Weft's tuner knows its cost",
            )
            .remedy("to use it regardless, name CollnetChain in NCCL_ALGO");
    } else if !is_named && count_gpus(Path::new("/dev")) > 1 {
        // Where a host has several ranks, NCCL may start its chain at a GPU that it has not
        // connected, and overruns an array if hosts differ in their number. It tells no plugin that.
        report.add(Verdict::Note, "CollNet", "it is not offered on a host with several GPUs");
    } else {
        let timeout = timeout(env)?;
        OFFER.get_or_init(|| Offer { timeout });
        report.add(Verdict::Note, "CollNet", "it is offered for all-reduces, in host memory");
    }
    Ok(())
}

/// The driver's files are `nvidia0`, `nvidia1` and so on. A container has those of its own GPUs.
fn count_gpus(devices: &Path) -> usize {
    let is_gpu =
        |name: &str| name.strip_prefix("nvidia").is_some_and(|it| it.parse::<u32>().is_ok());
    let entries = devices.read_dir().into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_str().is_some_and(is_gpu)).count()
}

/// The engine's own setting, with its default.
fn timeout(env: &Env) -> Result<Duration> {
    let declared = weft_bundle::settings().into_iter().find(|it| it.name == "WEFT_TIMEOUT");
    let declared = declared.expect("the engine declares it");
    env.read(declared.name, declared.default)
}

/// Whether a value of `NCCL_ALGO` asks for a CollNet algorithm in an all-reduce. Its rules are lists
/// that may start with a collective and a colon, and the last one that applies counts.
fn names_collnet(rules: &str) -> bool {
    let list = rules.rsplit(';').filter(|rule| !rule.is_empty()).find_map(|rule| {
        let (collective, list) = rule.split_once(':').unwrap_or(("AllReduce", rule));
        collective.eq_ignore_ascii_case("AllReduce").then_some(list)
    });
    let is_collnet = |name: &str| {
        ["CollnetChain", "CollnetDirect"].iter().any(|known| name.eq_ignore_ascii_case(known))
    };
    list.is_some_and(|list| !list.starts_with('^') && list.split(',').any(is_collnet))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_list_that_applies_to_all_reduces_and_includes_it_names_collnet() {
        for (rules, is_named) in [
            ("CollnetChain", true),
            ("ring,collnetdirect", true),
            ("ring;allreduce:CollNetChain;broadcast:ring;", true),
            ("Ring,Tree", false),
            ("^Tree", false),
            ("^Ring,CollnetChain", false),
            ("allgather:collnetdirect", false),
            ("collnetchain;allreduce:tree", false),
        ] {
            assert_eq!(names_collnet(rules), is_named, "{rules}");
        }
    }

    #[test]
    fn only_the_files_of_gpus_count_as_gpus() {
        let devices = tempfile::tempdir().unwrap();
        for name in ["nvidia0", "nvidia13", "nvidiactl", "nvidia-uvm", "nvidia-nvswitch0", "null"] {
            std::fs::write(devices.path().join(name), "").unwrap();
        }
        assert_eq!([devices.path(), &devices.path().join("none")].map(count_gpus), [2, 0]);
    }
}
