//! Which transports and devices work here.

use super::findings::{Findings, Level, Topic};
use serde::Serialize;
use std::path::Path;
use weft_core::{Device, Env, Report, Verdict};

#[derive(Serialize)]
pub struct Entry {
    pub name: &'static str,
    usable: bool,
    reason: String,
    /// Whether a job would use it.
    pub selected: bool,
    pub devices: Vec<String>,
    /// What such a job would take to a peer that this does not reach.
    #[serde(skip)]
    pub fallback: Option<String>,
}

pub fn examine(env: &Env, findings: &mut Findings) -> Vec<Entry> {
    let mut selection = Report::default();
    let selected = weft_bundle::open(env, &mut selection);
    let fallback = selected.as_ref().ok().and_then(|it| it.fallback_name().map(String::from));
    let selected = selected.map(|transport| (transport.name().to_owned(), transport.devices()));
    let (mut entries, mut seen) = (Vec::new(), Vec::new());
    for bundled in weft_bundle::TRANSPORTS {
        let (name, mut report) = (bundled.name, Report::default());
        let is_selected = selected.as_ref().is_ok_and(|(selected, _)| selected == name);
        let opened = (bundled.open)(env, &mut report).map(|transport| transport.devices());
        let devices: Vec<_> = opened.iter().flatten().map(|device| device.name.clone()).collect();
        let reason = match &opened {
            Ok(_) if is_selected => format!("a job would use it, on {}", devices.join(", ")),
            Ok(_) => format!("it works, on {}", devices.join(", ")),
            Err(error) => error.to_string(),
        };
        match &opened {
            Ok(_) if is_selected => _ = findings.add(Topic::Transports, Level::Ok, name, &reason),
            Ok(_) => findings
                .add(Topic::Transports, Level::Unused, name, &reason)
                .remedy(format!("set WEFT_TRANSPORT={name} to use it")),
            Err(_) => {
                let otherwise = "correct that if the job should use this transport";
                findings.add_error(Topic::Transports, Level::Unused, name, &reason, otherwise);
            }
        }
        for finding in report.findings() {
            let (topic, level) = match finding.verdict {
                Verdict::Chosen => {
                    (Topic::Devices, if is_selected { Level::Ok } else { Level::Unused })
                }
                Verdict::Skipped => (Topic::Devices, Level::Unused),
                Verdict::Warning => (Topic::Transports, Level::Warning),
                _ => (Topic::Transports, Level::Note),
            };
            let subject = match &finding.subject {
                subject if subject == name => name.into(),
                subject => format!("{subject} ({name})"),
            };
            let added = findings.add(topic, level, subject, &finding.reason);
            finding.remedy.iter().for_each(|remedy| added.remedy(remedy));
        }
        seen.extend_from_slice(report.findings());
        entries.push(Entry {
            name,
            usable: opened.is_ok(),
            reason,
            selected: is_selected,
            devices,
            fallback: fallback.clone().filter(|_| is_selected),
        });
    }

    for finding in selection.findings().iter().filter(|it| it.subject.starts_with("fallback of ")) {
        findings.add(Topic::Transports, Level::Note, &finding.subject, &finding.reason);
    }
    let is_news = |finding: &&weft_core::Finding| {
        finding.verdict == Verdict::Warning && !seen.contains(finding)
    };
    for finding in selection.findings().iter().filter(is_news) {
        let added =
            findings.add(Topic::Settings, Level::Warning, &finding.subject, &finding.reason);
        finding.remedy.iter().for_each(|remedy| added.remedy(remedy));
    }
    match selected {
        Ok((name, devices)) => {
            let has_driver = Path::new("/proc/driver/nvidia/version").exists();
            gpu_direct(&name, &devices, has_driver, findings);
        }
        Err(error) => {
            let (error, otherwise) = (error.to_string(), "correct that, or unset the variable");
            findings.add_error(
                Topic::Transports,
                Level::Problem,
                "Weft cannot start",
                &error,
                otherwise,
            );
        }
    }
    entries
}

fn gpu_direct(transport: &str, devices: &[Device], has_driver: bool, findings: &mut Findings) {
    // libfabric and UCX stay on host memory for many reasons, and each reports its own.
    let remedy = match transport {
        "verbs" => {
            "load NVIDIA's open kernel modules, for dma-buf, or run `modprobe nvidia-peermem`"
        }
        _ => {
            "see the line that begins \"host memory only\" for the cause, and any setting to change"
        }
    };
    let mut add = |level, reason: String| {
        let finding = findings.add(Topic::Devices, level, "GPUDirect", reason);
        if level == Level::Warning {
            finding.remedy(remedy);
        }
    };
    if transport == "tcp" {
        return add(Level::Note, "TCP has none, so NCCL stages through host memory".into());
    }
    for Device { name, cuda, dmabuf, .. } in devices {
        match (cuda, dmabuf) {
            (true, true) => add(Level::Ok, format!("{name} has it, by pointer and by dma-buf")),
            (true, false) => add(Level::Ok, format!("{name} has it, by pointer")),
            (false, true) => add(Level::Ok, format!("{name} has it, by dma-buf")),
            _ if has_driver => add(Level::Warning, format!("{name} cannot reach GPU memory")),
            _ => add(Level::Note, format!("{name} has none, and no NVIDIA driver is loaded")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_verbs_is_told_to_load_kernel_modules() {
        for (transport, words) in
            [("verbs", "modprobe"), ("libfabric", "host memory only"), ("ucx", "host memory only")]
        {
            let mut findings = Findings::default();
            gpu_direct(transport, &[Device::new("nic0")], true, &mut findings);
            let findings = serde_json::to_value(findings).unwrap();
            assert!(findings[0]["remedy"].as_str().unwrap().contains(words), "{findings}");
        }
    }
}
