//! Every pair of interfaces between two hosts, in both directions, and what the results mean.

use super::findings::{Findings, Level, Topic::Paths};
use super::probe::{self, Endpoint, MAX_INTERFACES, Reach};
use super::transports::Entry;
use crate::exit::{Failure, Result};
use crate::peer::Channel;
use crate::text;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;
use weft_core::Env;
use weft_tcp::diagnosis::Diagnosis;

#[derive(Serialize, Deserialize)]
struct Host {
    transport: Option<String>,
    fallback: Option<String>,
    problem: Option<String>,
    endpoints: Vec<Endpoint>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Outcome {
    Ok,
    /// It works, and the two interfaces' MTUs differ.
    MtuMismatch,
    /// Small packets arrive and full-sized ones do not.
    MtuBlackHole,
    /// The two are on one subnet, and cannot connect.
    Blocked,
    /// Both hosts have the address.
    SameAddress,
    NoPath,
}

impl Outcome {
    fn works(self) -> bool {
        matches!(self, Self::Ok | Self::MtuMismatch)
    }
}

/// One direction between two interfaces.
#[derive(Serialize)]
pub struct Path {
    /// Whether it starts on this host.
    outgoing: bool,
    from: String,
    to: String,
    address: SocketAddr,
    from_mtu: u32,
    to_mtu: u32,
    /// Whether Weft would use both interfaces.
    chosen: bool,
    /// It starts at an interface that Weft uses on the chance that it is a cable to the peer.
    #[serde(skip)]
    is_from_link_local: bool,
    result: Outcome,
    error: Option<String>,
}

pub struct Survey {
    /// This host's, then the other's.
    endpoints: [Vec<Endpoint>; 2],
    pub paths: Vec<Path>,
}

pub fn survey(
    env: &Env,
    transports: &[Entry],
    timeout: Duration,
    channel: &mut Channel,
    findings: &mut Findings,
) -> Result<Survey> {
    let chosen =
        transports.iter().find(|entry| entry.name == "tcp").map_or(&[][..], |tcp| &tcp.devices);
    // Settings that keep TCP from opening have been reported, and the paths are still of interest.
    let host = &Diagnosis::new(env).or_else(|_| Diagnosis::new(&Env::default()))?;
    let (endpoints, listeners) = probe::listen(env, host, chosen)?;
    let transport = transports.iter().find(|entry| entry.selected).map(|entry| entry.name.into());
    let fallback = transports.iter().find_map(|entry| entry.fallback.clone());
    let ours = Host { transport, fallback, problem: findings.first_problem(), endpoints };
    let token = channel.agree(weft_core::random_bytes()?)?;
    let mut theirs = channel.exchange(&ours)?;
    theirs.endpoints.truncate(MAX_INTERFACES);

    let stop = AtomicBool::new(false);
    let (outgoing, incoming) = thread::scope(|scope| {
        scope.spawn(|| probe::serve(&listeners, token, timeout, &stop));
        let start = |(from, to): (&'_ Endpoint, &'_ Endpoint)| {
            let (from, to) = (from.clone(), to.clone());
            scope.spawn(move || from.probe(host, &to, token, timeout))
        };
        let probes: Vec<_> = pairs(&ours.endpoints, &theirs.endpoints).map(start).collect();
        let outgoing: Vec<_> =
            probes.into_iter().map(|probe| probe.join().expect("probes do not panic")).collect();
        let incoming = channel.exchange(&outgoing);
        stop.store(true, Relaxed);
        incoming.map(|incoming| (outgoing, incoming))
    })?;
    if incoming.len() != outgoing.len() {
        return Err(Failure::failed("the other end tried the wrong number of paths"));
    }

    let mut paths = Vec::new();
    for (outgoing, results, from, to) in
        [(true, outgoing, &ours, &theirs), (false, incoming, &theirs, &ours)]
    {
        let tried = pairs(&from.endpoints, &to.endpoints).zip(results);
        paths
            .extend(tried.map(|(pair, result)| Path::new(outgoing, pair, result, &from.endpoints)));
    }
    compare_hosts(&ours, &theirs, findings);
    // RDMA takes its own paths, on which a failure of TCP says little.
    let severity =
        if ours.transport.as_deref() == Some("tcp") { Level::Problem } else { Level::Warning };
    judge(&paths, severity, findings);
    Ok(Survey { endpoints: [ours.endpoints, theirs.endpoints], paths })
}

fn pairs<'a>(
    from: &'a [Endpoint],
    to: &'a [Endpoint],
) -> impl Iterator<Item = (&'a Endpoint, &'a Endpoint)> {
    from.iter().flat_map(move |from| to.iter().map(move |to| (from, to)))
}

impl Path {
    fn new(
        outgoing: bool,
        (from, to): (&Endpoint, &Endpoint),
        (reach, error): (Reach, Option<String>),
        siblings: &[Endpoint],
    ) -> Self {
        let address = to.advertised;
        let result = match reach {
            Reach::Works if from.mtu == to.mtu => Outcome::Ok,
            Reach::Works => Outcome::MtuMismatch,
            Reach::SmallPacketsOnly => Outcome::MtuBlackHole,
            Reach::Never if !from.shares_subnet_with(address.ip()) => Outcome::NoPath,
            Reach::Never if siblings.iter().any(|own| own.address == address.ip()) => {
                Outcome::SameAddress
            }
            Reach::Never => Outcome::Blocked,
        };
        let (from_mtu, to_mtu, chosen) = (from.mtu, to.mtu, from.chosen && to.chosen);
        let is_from_link_local = from.is_link_local();
        let (from, to) = (from.name.clone(), to.name.clone());
        Self {
            outgoing,
            from,
            to,
            address,
            from_mtu,
            to_mtu,
            chosen,
            is_from_link_local,
            result,
            error,
        }
    }

    fn title(&self) -> String {
        let (start, end) = if self.outgoing { ("here", "there") } else { ("there", "here") };
        format!("{} {start} to {} {end}", self.from, self.to)
    }
}

fn compare_hosts(ours: &Host, theirs: &Host, findings: &mut Findings) {
    if let Some(problem) = &theirs.problem {
        findings.add(Paths, Level::Problem, "the other host", problem).remedy("see its own report");
    }
    let offers = |host: &Host| [host.transport.clone(), host.fallback.clone()];
    let shared =
        offers(ours).into_iter().flatten().find(|it| offers(theirs).contains(&Some(it.clone())));
    if let (Some(ours), Some(theirs)) = (&ours.transport, &theirs.transport)
        && ours != theirs
    {
        let difference = format!("this host would use {ours}, and the other {theirs}");
        match shared {
            Some(shared) => findings
                .add(
                    Paths,
                    Level::Warning,
                    "transports",
                    format!("{difference}, so they would meet over {shared}"),
                )
                .remedy("if that is not meant, see in each host's report why it chose as it did"),
            None => findings
                .add(Paths, Level::Problem, "transports", difference)
                .remedy("set WEFT_TRANSPORT to the same name on both"),
        }
    }
}

/// Explains the paths that a job would use.
fn judge(paths: &[Path], severity: Level, findings: &mut Findings) {
    let used = || paths.iter().filter(|path| path.chosen);
    if used().next().is_none() {
        findings
            .add(Paths, severity, "interfaces", "one host has no interface with an address to try")
            .remedy("give one an address, and name it in NCCL_SOCKET_IFNAME");
    }
    for path in used() {
        let Path { from, to, address, from_mtu, to_mtu, .. } = path;
        let (port, error) = (address.port(), path.error.as_deref().unwrap_or_default());
        // Rails are often separate networks: what matters is that each interface has a partner.
        let has_partner = used().any(|other| {
            other.outgoing == path.outgoing && other.from == *from && other.result.works()
        });
        let is_dispensable = path.is_from_link_local
            && used().any(|other| other.outgoing == path.outgoing && other.result.works());
        let severity = if is_dispensable { Level::Warning } else { severity };
        let open_port = "allow a range of TCP ports in the firewall, and set WEFT_TCP_PORTS to it";
        let mut add = |level, reason: String, remedy: &str| {
            findings.add(Paths, level, path.title(), reason).remedy(remedy)
        };
        match path.result {
            Outcome::Ok if path.outgoing => {
                findings.add(
                    Paths,
                    Level::Ok,
                    path.title(),
                    format!("full-sized packets pass, MTU {from_mtu}"),
                );
            }
            Outcome::MtuMismatch if path.outgoing => add(
                Level::Warning,
                format!(
                    "MTU mismatch, {from_mtu} against {to_mtu}: TCP adapts, but RDMA and UDP lose large packets"
                ),
                &format!(
                    "give {from} and {to} the same MTU, with `ip link set NAME mtu {}`",
                    from_mtu.min(to_mtu)
                ),
            ),
            Outcome::MtuBlackHole => add(
                severity,
                format!(
                    "small packets pass, and those of MTU {} are lost on the way",
                    from_mtu.min(to_mtu)
                ),
                "raise the MTU of the switches in between, or lower both ends' with `ip link set NAME mtu 1500`",
            ),
            Outcome::SameAddress => add(
                severity,
                format!("both hosts have the address {}", address.ip()),
                &format!("leave the interface out with NCCL_SOCKET_IFNAME=^{to}"),
            ),
            Outcome::Blocked => add(
                if has_partner { Level::Warning } else { severity },
                format!(
                    "port {port} of {} is blocked, or the link does not reach it: {error}",
                    address.ip()
                ),
                open_port,
            ),
            Outcome::NoPath if !has_partner => add(
                severity,
                format!(
                    "{address} is on another subnet, and has no route or a blocked port: {error}"
                ),
                &format!(
                    "name interfaces that reach each other in NCCL_SOCKET_IFNAME, or {open_port}"
                ),
            ),
            _ => {}
        }
    }
}

impl Survey {
    /// A matrix for each direction.
    pub fn text(&self) -> String {
        let [ours, theirs] = &self.endpoints;
        let label = |end: &Endpoint| {
            format!("{}{} {}", end.name, if end.chosen { "*" } else { "" }, end.address)
        };
        let cell = |Path { result, from_mtu, to_mtu, .. }: &Path| match result {
            Outcome::Ok => format!("ok, MTU {from_mtu}"),
            Outcome::MtuMismatch => format!("MTU {from_mtu} / {to_mtu}"),
            Outcome::MtuBlackHole => "small packets only".into(),
            Outcome::Blocked => "blocked".into(),
            Outcome::SameAddress => "same address".into(),
            Outcome::NoPath => "-".into(),
        };
        let (mut paths, mut rows) = (self.paths.iter(), Vec::new());
        for (corner, from, to) in [("from here to", ours, theirs), ("from there to", theirs, ours)]
        {
            rows.push([format!("  {corner}")].into_iter().chain(to.iter().map(label)).collect());
            for start in from {
                let cells = paths.by_ref().take(to.len()).map(cell);
                rows.push([format!("  {}", label(start))].into_iter().chain(cells).collect());
            }
            rows.push(Vec::new());
        }
        text::table(&rows, usize::MAX) + "  * Weft would use this interface.  - No path.\n"
    }
}
