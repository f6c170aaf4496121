//! `weft doctor`: what a job would find on this host, and on the way to another.

mod arp;
mod config;
mod defaults;
mod findings;
mod key;
mod limits;
mod matrix;
mod plugin;
mod probe;
mod transports;

pub use config::Config;

use crate::exit::{Result, Status};
use crate::output::Output;
use crate::peer::Role;
use crate::sweep::value;
use crate::target::{Identity, Target};
use crate::text;
use config::Setting;
use findings::{Findings, Topic};
use serde::Serialize;
use std::path::PathBuf;
use std::time::Duration;
use weft_core::Env;

/// Say whether a job could run on Weft here, and if not, why
///
/// Run it in the job's own environment: the same container, user, limits and variables. It reads
/// nccl.conf as NCCL does. With --listen on one host and --connect on another, it also tries TCP
/// between every pair of their interfaces. Exits with 1 if it finds a problem.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weft doctor
  weft run -- weft doctor
  weft doctor --listen         (on host a)
  weft doctor --connect a      (on host b)")]
pub struct Args {
    #[command(flatten)]
    role: Role,
    /// The longest wait for a plugin or the other host; a path gets a tenth of it
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = value::<Duration>)]
    timeout: Duration,
    /// Load this plugin in this process, and only say what it is
    #[arg(long, hide = true)]
    probe: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    /// Whether a job could run on Weft.
    ready: bool,
    /// The plugin that NCCL would use in this environment.
    plugin: Option<Identity>,
    transports: Vec<transports::Entry>,
    findings: Findings,
    settings: Vec<Setting>,
    paths: Vec<matrix::Path>,
}

pub fn main(args: Args, output: &mut Output) -> Result<Status> {
    output.reserve_stdout();
    if let Some(name) = args.probe {
        return Target::Plugin { name, abi: None }.answer_probe(output);
    }
    let mut findings = Findings::default();
    let config = Config::read(&mut findings);
    // SAFETY: nothing has started a thread yet.
    unsafe { config.apply() };
    let plugin = plugin::examine(&config, args.timeout, &mut findings);
    let env = defaults::examine(&config, Env::capture(), &mut findings);
    let transports = transports::examine(&env, &mut findings);
    key::examine(&env, &mut findings);
    arp::examine(&env, &mut findings);
    let selected = transports.iter().find(|entry| entry.selected).map(|entry| entry.name);
    limits::examine(&env, selected, &mut findings);
    let settings = config.settings(&env);

    let row = |Setting { name, value, origin }: &Setting| {
        vec![format!("  {name}"), value.clone().unwrap_or("(unset)".into()), origin.clone()]
    };
    let table = text::table(&settings.iter().map(row).collect::<Vec<_>>(), 3);
    let local = [Topic::Plugin, Topic::Transports, Topic::Devices, Topic::Limits, Topic::Settings];
    output.text(&(local.map(|topic| findings.text(topic)).join("\n") + &table))?;

    let mut paths = Vec::new();
    if !args.role.is_local() {
        let mut channel = args.role.meet("doctor", args.timeout)?;
        let survey =
            matrix::survey(&env, &transports, args.timeout / 10, &mut channel, &mut findings);
        let survey = survey.map_err(|failure| channel.abandon(failure))?;
        channel.finish()?;
        output.text(&format!("\n{}\n{}", findings.text(Topic::Paths), survey.text()))?;
        paths = survey.paths;
    }

    let ready = findings.first_problem().is_none();
    output.text(match ready {
        true => "\nA job can run on Weft here.\n",
        false => "\nA job cannot run on Weft here until the problems above are fixed.\n",
    })?;
    output.document(&Report { ready, plugin, transports, findings, settings, paths })?;
    Ok(Status::passed(ready))
}
