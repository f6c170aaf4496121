//! Decides which ports become devices, and says why.

use crate::api::Api;
use crate::data_direct::{self, DataDirect};
use crate::gid::preferences_met;
use crate::gpudirect::Trial;
use crate::nic::{DeviceList, Listed, Nic};
use crate::port::Port;
use crate::settings::{Settings, is_disabled};
use crate::{inline, memlock, numbering};
use std::sync::Arc;
use weft_core::settings::NameFilter;
use weft_core::{Env, Error, ErrorKind, Report, Result, Verdict, error};

/// As many as NCCL's own verbs transport takes.
const MAX_PORTS: usize = 32;

/// What became of the ports seen so far.
struct Survey<'a> {
    settings: Arc<Settings>,
    report: &'a mut Report,
    chosen: Vec<Port>,
    /// Every port, as its card's name and its number.
    seen: Vec<(String, u32)>,
    /// The ports that the settings allow and that do not work.
    failures: Vec<Error>,
    /// `NCCL_IB_HCA` as NCCL's own transport reads it, and how many devices that makes of the
    /// ports.
    nccl_filter: Option<NameFilter>,
    listed_by_nccl: usize,
}

/// The usable ports. An error of kind `Usage` says that the settings are to blame.
pub fn ports(env: &Env, report: &mut Report) -> Result<Vec<Port>> {
    if is_disabled(env)? {
        return Err(error!(System, "NCCL_IB_DISABLE=1 turns it off"));
    }
    let api = Api::get()?;
    let list = DeviceList::new(api)?;
    let mut cards: Vec<_> = list.iter().collect();
    if cards.is_empty() {
        return Err(error!(
            System,
            "libibverbs finds no RDMA device; if there is one, install its provider \
             (ibverbs-providers), and give a container /dev/infiniband"
        ));
    }
    report.add(Verdict::Note, "libibverbs", api.path.display().to_string());
    api.prepare_for_forks();

    let settings = Arc::new(Settings::read(env)?);
    numbering::sort(&mut cards, &settings);
    let mut survey = Survey {
        settings,
        report,
        chosen: Vec::new(),
        seen: Vec::new(),
        failures: Vec::new(),
        nccl_filter: env.raw("NCCL_IB_HCA").map(NameFilter::verbatim),
        listed_by_nccl: 0,
    };
    cards.into_iter().for_each(|card| survey.visit(card));
    survey.warn_of_unmatched_entries();
    if survey.chosen.is_empty() {
        return Err(survey.failure(env));
    }
    memlock::report(survey.report);
    survey.probe_gpudirect();
    Ok(apply_data_direct(survey.chosen, survey.report))
}

impl Survey<'_> {
    fn allows(&self, name: &str, port: u32) -> bool {
        self.settings.hca_list.as_ref().is_none_or(|list| list.filter.allows(name, Some(port)))
    }

    fn visit(&mut self, card: Listed<'_>) {
        let name = card.name();
        // A card that both Weft and NCCL leave out is not even opened.
        let count = card.folder().join("ports").read_dir().map_or(1, Iterator::count) as u8;
        let mut opened = None;
        for number in 1..=count {
            let subject = format!("{name} port {number}");
            self.seen.push((name.clone(), number.into()));
            let mut open =
                |survey: &mut Self| opened.get_or_insert_with(|| survey.open(card)).clone();
            let port = Some(number.into());
            let nccl_index = match self.nccl_filter.as_ref().is_none_or(|it| it.allows(&name, port))
            {
                true => open(self).ok().and_then(|nic| self.take_nccl_index(&nic, number)),
                false => None,
            };
            if !self.allows(&name, number.into()) {
                self.report.add(Verdict::Skipped, subject, "NCCL_IB_HCA leaves it out");
                continue;
            }
            match open(self).and_then(|nic| self.try_port(&nic, number, nccl_index)) {
                Ok(port) => self.choose(subject, port),
                Err(cause) => {
                    self.failures.push(Error::new(cause.kind(), format!("{subject}: {cause}")));
                    self.report.add(Verdict::Skipped, subject, cause.to_string());
                }
            }
        }
    }

    fn open(&mut self, card: Listed<'_>) -> Result<Arc<Nic>> {
        let mut nic = card.open()?;
        if self.settings.data_direct.0 != 0 {
            // SAFETY: `nic` holds its context open.
            nic.data_direct = unsafe { DataDirect::find(nic.context(), &nic.name, self.report) };
        }
        Ok(Arc::new(nic))
    }

    fn take_nccl_index(&mut self, nic: &Nic, number: u8) -> Option<usize> {
        nic.query_port(number).ok().filter(numbering::is_listed_by_nccl)?;
        let is_listed_twice = nic.data_direct.is_some() && self.settings.lists_both_functions();
        let index = self.listed_by_nccl;
        self.listed_by_nccl += if is_listed_twice { 2 } else { 1 };
        Some(index)
    }

    fn try_port(&self, nic: &Arc<Nic>, number: u8, nccl_index: Option<usize>) -> Result<Port> {
        let mut port = Port::open(nic, number, &self.settings)?;
        port.nccl_index = nccl_index;
        if self.chosen.len() == MAX_PORTS {
            return Err(error!(System, "{MAX_PORTS} ports are in use already"));
        }
        port.inline = inline::largest(&port)?;
        Ok(port)
    }

    fn choose(&mut self, subject: String, port: Port) {
        let (entry, device) = (port.entry(), port.device());
        let reason = format!(
            "active at {} Gbit/s, {} (index {}), {} bytes inline, {} ordering, {}",
            f64::from(device.speed_mbps) / 1000.0,
            entry.gid,
            entry.index,
            port.inline,
            if port.relaxes_ordering() { "relaxed" } else { "strict" },
            device.pci_path.map_or("not on PCI".into(), |path| format!("at {}", path.display())),
        );
        self.report.add(Verdict::Chosen, &subject, reason);
        if port.is_ethernet && self.settings.gid_index.0.is_none() {
            let unmet = preferences_met(entry.gid, &self.settings).into_iter().filter(|p| !p.1);
            for (setting, _) in unmet {
                self.report.add(Verdict::Warning, &subject, format!("no GID suits {setting}"));
            }
        }
        if port.is_ethernet && entry.gid.is_link_local() {
            self.report
                .add(Verdict::Warning, subject, "its GID is link-local, and crosses no router")
                .remedy("give its interface an IP address, and leave NCCL_IB_GID_INDEX unset");
        }
        self.chosen.push(port);
    }

    fn inventory(&self) -> String {
        let names: Vec<_> = self.seen.iter().map(|(name, port)| format!("{name}:{port}")).collect();
        names.join(", ")
    }

    fn warn_of_unmatched_entries(&mut self) {
        let inventory = self.inventory();
        for pattern in self.settings.hca_list.iter().flat_map(|list| list.filter.patterns()) {
            if !self.seen.iter().any(|(name, port)| pattern.matches(name, Some(*port))) {
                let reason = format!("{} matches no port", pattern.text);
                let finding = self.report.add(Verdict::Warning, "NCCL_IB_HCA", reason);
                finding.remedy(format!("this host has {inventory}"));
            }
        }
    }

    fn failure(&mut self, env: &Env) -> Error {
        if self.failures.is_empty() {
            // Excluding every card is a way to ask for TCP. Naming only absent ones is a mistake.
            let is_meant =
                self.settings.hca_list.as_ref().is_some_and(|list| list.filter.is_negated());
            let kind = if is_meant { ErrorKind::System } else { ErrorKind::Usage };
            let list = env.get("NCCL_IB_HCA").unwrap_or_default();
            return Error::new(
                kind,
                format!("NCCL_IB_HCA={list} allows none of {}", self.inventory()),
            );
        }
        let is_usage = self.failures.iter().any(|failure| failure.kind() == ErrorKind::Usage);
        let reasons: Vec<_> = self.failures.iter().map(Error::to_string).collect();
        let kind = if is_usage { ErrorKind::Usage } else { ErrorKind::System };
        Error::new(kind, format!("no RDMA port is usable. {}", reasons.join(". ")))
    }

    fn probe_gpudirect(&mut self) {
        let Some(trial) = Trial::prepare(&self.settings, self.report) else { return };
        for card in self.chosen.chunk_by_mut(|left, right| Arc::ptr_eq(&left.nic, &right.nic)) {
            let modes = trial.run(&card[0].nic, self.report);
            card.iter_mut().for_each(|port| port.gpu = modes);
        }
    }
}

/// Moves each port that can to its card's Data Direct function, or adds it there a second time.
///
/// No registration with that function is tried first. It may reach only its own GPU, and every rank
/// of a host must list the same devices.
fn apply_data_direct(ports: Vec<Port>, report: &mut Report) -> Vec<Port> {
    let mut applied = Vec::new();
    for mut port in ports {
        if let Some(DataDirect { function, .. }) = &port.nic.data_direct {
            let reason = if port.gpu.dmabuf {
                format!("through {}", function.display())
            } else {
                "off, because it takes only GPU memory that comes as a dma-buf".into()
            };
            report.add(Verdict::Note, data_direct::subject(&port.nic.name), reason);
            if port.gpu.dmabuf && port.settings.lists_both_functions() {
                let second = port.listed_again();
                applied.push(std::mem::replace(&mut port, second));
            }
            port.uses_data_direct = port.gpu.dmabuf;
        }
        applied.push(port);
    }
    applied
}
