//! NICs on one subnet, between which the kernel may mix up the traffic.

use super::findings::{Findings, Level, Topic};
use weft_core::Env;
use weft_tcp::diagnosis::{ARP_REMEDY, Diagnosis};

pub fn examine(env: &Env, findings: &mut Findings) {
    // Whatever keeps TCP from opening is reported with the transports.
    if let Ok(host) = Diagnosis::new(env)
        && let Some((chosen, other)) = host.confusable_nics()
    {
        let reason = format!("{other} is on the same subnet, and may get the traffic of {chosen}");
        findings.add(Topic::Devices, Level::Warning, chosen, reason).remedy(ARP_REMEDY);
    }
}
