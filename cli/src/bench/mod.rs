//! `weft bench`: latency and bandwidth between two processes.

mod html;
mod measure;
mod plan;
mod render;
mod results;
mod ring;

use crate::exit::{Failure, Result, Status};
use crate::output::{self, Output};
use crate::peer::{Channel, Role};
use crate::report_file::ReportFile;
use crate::sweep::{Data, MAX_BYTES, Sweep, count, value};
use crate::target::{self, Identity, TargetArgs};
use crate::{text, watchdog};
use measure::Session;
use plan::{MAX_CONNECTIONS, MAX_ROUNDS, Plan, Traffic};
use results::{Report, Tally};
use std::path::PathBuf;
use std::time::Duration;
use weft_core::transport::{MAX_RECEIVES, Transport};

/// Measure latency, bandwidth and CPU cost, with every message checked
///
/// Runs two processes over loopback, or one on each of two hosts. Several --plugin or --transport
/// values are measured in interleaved rounds, and compared with the first. Between hosts, name the
/// same ones on both; the sizes, patterns and data are those of the end that connects.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weft bench
  weft bench --plugin weft --plugin ./libnccl-net.so --html report.html
  weft bench --listen                              (on host a)
  weft bench --connect a -b 8 -e 64M -f 2          (on host b)
  weft bench --connect a --data bf16               (on host b, to see compression)
  weft bench --pattern one-way -b 1M -e 1M --time 5s --rounds 1")]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    role: Role,
    #[command(flatten)]
    sweep: Sweep<MAX_BYTES>,
    /// What to measure [default: all three]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pattern: Vec<Traffic>,
    /// What the messages hold
    #[arg(long, value_name = "KIND", default_value = "random")]
    data: Data,
    /// Messages in flight on each connection
    #[arg(long, value_name = "N", default_value = "8", value_parser = count::<1, MAX_RECEIVES>)]
    depth: usize,
    /// Connections each way; ping-pong uses the first
    #[arg(long, value_name = "N", default_value = "1", value_parser = count::<1, MAX_CONNECTIONS>)]
    connections: usize,
    /// How long to run each pattern at each size, in each round
    #[arg(long, default_value = "50ms", value_parser = value::<Duration>)]
    time: Duration,
    /// How often to repeat everything; the figures are medians over the rounds
    #[arg(long, value_name = "N", default_value = "3", value_parser = count::<1, MAX_ROUNDS>)]
    rounds: usize,
    /// This end's device [default: 0]
    #[arg(long, value_name = "N")]
    device: Option<usize>,
    /// The other end's device, unless it names its own [default: the same number]
    #[arg(long, value_name = "N", conflicts_with = "listen")]
    peer_device: Option<usize>,
    /// Give up when nothing moves for this long
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = value::<Duration>)]
    timeout: Duration,
    /// Also write the results as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Also write a report with plots, as one HTML file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Args {
    fn plan(&self) -> Result<Plan> {
        let wanted = |traffic: &Traffic| self.pattern.is_empty() || self.pattern.contains(traffic);
        let plan = Plan {
            sizes: self.sweep.sizes()?,
            patterns: Traffic::ALL.into_iter().filter(wanted).collect(),
            data: self.data,
            depth: self.depth,
            connections: self.connections,
            rounds: self.rounds,
            seconds: self.time.as_secs_f64(),
        };
        plan.validate().map(|()| plan)
    }
}

pub fn main(args: Args, output: &mut Output) -> Result<Status> {
    let mut prepare = |name: &Option<PathBuf>| {
        ReportFile::prepare(name.as_deref().filter(|_| !args.role.is_child()), output)
    };
    let (csv, html) = (prepare(&args.csv)?, prepare(&args.html)?);
    output.reserve_stdout();
    if args.role.is_local() {
        // SAFETY: nothing has started a thread yet.
        unsafe { target::share_this_host(2) };
    }
    let plan = args.plan()?;
    if args.role.is_child() {
        // The parent reports this end's failures too, and ends it if it hangs.
        return Ok(Status::passed(run(&args, plan).is_ok()));
    }
    if csv.as_ref().zip(html.as_ref()).is_some_and(|(csv, html)| csv.is_same_as(html)) {
        return Err(Failure::usage("--csv and --html name the same file; give each its own"));
    }
    args.target.all().iter().try_for_each(|target| target.survives_loading(args.timeout))?;
    // A stall, or a silent peer, is noticed sooner and explained better.
    let report = watchdog::guard(2 * args.timeout, move || run(&args, plan))?;
    // One that cannot be written must not cost the others.
    let written = [
        output.text(&render::text(&report)),
        output.document(&report),
        csv.map_or(Ok(()), |file| file.write(&render::csv(&report)?)),
        html.map_or(Ok(()), |file| file.write(&html::page(&report)?)),
    ];
    written.into_iter().collect::<Result<()>>()?;
    match report.results.iter().map(|row| row.wrong).sum::<u64>() {
        0 => Ok(Status::Success),
        wrong => Err(Failure::failed(format!("{wrong} messages were wrong; run `weft check`"))),
    }
}

type Opened = (Box<dyn Transport>, Identity);

fn run(args: &Args, plan: Plan) -> Result<Report> {
    let open = || args.target.all().iter().map(target::Target::open).collect::<Result<Vec<_>>>();
    // Someone at a terminal hears of a loading error before any wait for a peer.
    let early = (!args.role.is_child()).then(open).transpose()?;
    if let Some(device) = args.peer_device.filter(|_| args.role.is_local()) {
        early.iter().flatten().try_for_each(|(_, identity)| identity.device(device).map(drop))?;
    }
    let mut channel = args.role.meet("bench", args.timeout)?;
    watchdog::feed();
    let result = early.map_or_else(open, Ok).and_then(|targets| {
        let report = compare(args, plan, &targets, &mut channel);
        if report.is_err() {
            // Closing after a failure could hang, and hide it.
            std::mem::forget(targets);
        }
        report
    });
    watchdog::feed();
    let report = result.map_err(|failure| channel.abandon(failure))?;
    channel.finish().map(|()| report)
}

fn compare(args: &Args, plan: Plan, targets: &[Opened], channel: &mut Channel) -> Result<Report> {
    let (plan, offered) = channel.agree((plan, args.peer_device.or(args.device)))?;
    plan.validate()?;
    let own = args.device.filter(|_| !args.role.is_child());
    let device = own.or(offered.filter(|_| !args.role.leads())).unwrap_or(0);
    let mut tally = Tally::new(plan.clone(), targets, device, channel)?;

    let steps = plan.rounds * targets.len() * plan.sizes.len();
    let bar = (!args.role.is_child()).then(|| output::progress(steps));
    for round in 0..plan.rounds {
        // Each round starts with another target, so that none always runs first.
        for index in (0..targets.len()).map(|turn| (turn + round) % targets.len()) {
            let (transport, Identity { label, .. }) = &targets[index];
            let within = |what: String| {
                move |failure: Failure| {
                    Failure::failed(format!("{label}, {what}: {}", failure.message))
                }
            };
            let mut session = Session::open(&**transport, device, &plan, args.timeout, channel)
                .map_err(within("connecting".into()))?;
            tally.connected(index, session.connect_time);
            for &bytes in &plan.sizes {
                if let Some(bar) = &bar {
                    bar.set_message(text::printable(&format!("{label}, {}", text::size(bytes))));
                    bar.inc(1);
                }
                for &traffic in &plan.patterns {
                    let sample = session.measure(traffic, bytes, channel);
                    let what = format!("{} at {}", traffic.name(), text::size(bytes));
                    tally.add(index, bytes, traffic, sample.map_err(within(what))?);
                }
            }
            session.close(channel).map_err(within("closing".into()))?;
            // Threads that spin for one target must not take time from the next.
            transport.settle();
        }
    }
    channel.agree(tally.report())
}
