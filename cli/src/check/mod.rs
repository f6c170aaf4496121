//! `weft check`: the conformance suite, with a process for each case.

mod report;

use crate::child::{self, ChildMessage, Supervised, answer_and_exit};
use crate::exit::{Result, Status};
use crate::output::{self, Output};
use crate::report_file::ReportFile;
use crate::sweep::{MAX_BYTES, value};
use crate::target::{self, Target, TargetArgs};
use crate::text::{printable, quoted};
use clap::builder::{PossibleValue, PossibleValuesParser};
use report::{Report, Row, Verdict};
use std::cell::RefCell;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use weft_conformance::{Case, Options, Outcome, cases};
use weft_core::settings::Bytes;

/// Check that a plugin does what NCCL needs of it
///
/// Each case runs in a process of its own with a deadline, over loopback unless NCCL_SOCKET_IFNAME
/// says otherwise. Exits with 1 if a case that NCCL requires fails. The "robust" cases are only
/// reported, unless --strict is given.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weft check --plugin ./libnccl-net.so
  weft check --plugin weft --abi 8 --junit check.xml
  weft check --transport verbs --device 0 --peer-device 1 --timeout 60s --max-bytes 1M")]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
    /// Run only these cases
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = case_names())]
    #[arg(hide_possible_values = true)]
    case: Vec<String>,
    /// List the cases, and run none
    #[arg(long)]
    list: bool,
    /// Count the robust cases in the exit status too
    #[arg(long)]
    strict: bool,
    /// The device that sends [default: 0]
    #[arg(long, value_name = "N")]
    device: Option<usize>,
    /// The device that receives [default: the same]
    #[arg(long, value_name = "N")]
    peer_device: Option<usize>,
    /// The longest wait for a call, a connection or a message [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = value::<Duration>)]
    timeout: Option<Duration>,
    /// The largest message [default: 16M]
    #[arg(long, value_name = "SIZE", value_parser = value::<Bytes<1024, MAX_BYTES>>)]
    max_bytes: Option<Bytes<1024, MAX_BYTES>>,
    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Run the one case in this process; with none, only load the target
    #[arg(long, hide = true)]
    child: bool,
}

fn case_names() -> PossibleValuesParser {
    cases().map(|case| PossibleValue::new(case.name)).into()
}

impl Args {
    fn options(&self) -> Options {
        let mut options = Options::default();
        options.send_device = self.device.unwrap_or(0);
        options.receive_device = self.peer_device.unwrap_or(options.send_device);
        options.timeout = self.timeout.unwrap_or(options.timeout);
        options.max_bytes = self.max_bytes.map_or(options.max_bytes, |bytes| bytes.0);
        options
    }

    /// The arguments that run `case` alone in the same way.
    fn repeat(&self, target: &Target, case: Option<&Case>) -> Vec<OsString> {
        let flags = [
            ("--device", self.device.map(|device| device.to_string())),
            ("--peer-device", self.peer_device.map(|device| device.to_string())),
            ("--timeout", self.timeout.map(|time| format!("{}s", time.as_secs_f64()))),
            ("--max-bytes", self.max_bytes.map(|bytes| bytes.0.to_string())),
            ("--case", case.map(|case| case.name.into())),
        ];
        let given =
            flags.into_iter().filter_map(|(flag, value)| Some([flag.into(), value?.into()]));
        let given = given.flatten().chain(self.strict.then(|| "--strict".into()));
        [vec!["check".into()], target.arguments(), given.collect()].concat()
    }

    fn child(&self, target: &Target, case: Option<&Case>) -> Result<Command> {
        let mut command = child::this_program()?;
        command.args(self.repeat(target, case)).arg("--child");
        Ok(command)
    }

    /// A case that is merely stuck says so itself, a little sooner.
    fn patience(&self) -> Duration {
        self.options().timeout.mul_f64(1.2) + Duration::from_secs(1)
    }
}

pub fn main(args: Args, output: &mut Output) -> Result<Status> {
    let wanted =
        |case: &&Case| args.case.is_empty() || args.case.iter().any(|name| name == case.name);
    let chosen: Vec<&Case> = cases().filter(wanted).collect();
    if args.list {
        return report::list(&chosen, output).map(|()| Status::Success);
    }
    let target = args.target.one()?;
    let junit = ReportFile::prepare(args.junit.as_deref(), output)?;
    output.reserve_stdout();
    // SAFETY: nothing has started a thread yet.
    unsafe { target::default_to_loopback() };
    if args.child {
        let case = chosen.first().filter(|_| !args.case.is_empty());
        return run_here(&target, case.copied(), &args.options(), output);
    }

    let identity = target::probe(&mut args.child(&target, None)?, args.patience())?;
    let options = args.options();
    let (from, to) =
        (identity.device(options.send_device)?, identity.device(options.receive_device)?);
    output.text(&(printable(&format!("{identity}; {from} to {to}")) + "\n\n"))?;

    let bar = output::progress(chosen.len());
    let (mut rows, mut broken) = (Vec::new(), None);
    for case in chosen {
        bar.set_message(case.name);
        let row = match broken {
            Some(name) => Row::new(case, Verdict::Skip, Some(format!("{name} failed"))),
            None => run_case(&args, &target, case)?,
        };
        if case.is_foundation && row.result == Verdict::Fail {
            broken = Some(case.name);
        }
        bar.suspend(|| output.text(&row.text()))?;
        bar.inc(1);
        rows.push(row);
    }
    drop(bar);

    let report = Report::new(identity, rows, args.strict);
    let written = junit.map_or(Ok(()), |file| file.write(&report.junit()));
    output.text(&report.summary())?;
    output.document(&report)?;
    written?;
    Ok(Status::passed(report.passed))
}

fn run_case(args: &Args, target: &Target, case: &Case) -> Result<Row> {
    let start = Instant::now();
    let Supervised { answer, abnormal_end, log } =
        child::supervise(&mut args.child(target, Some(case))?, args.patience())?;
    let (verdict, reason) = match (answer, abnormal_end) {
        (Some((Verdict::Fail, reason)), _) => (Verdict::Fail, reason),
        (Some(answer), None) => answer,
        (_, abnormal_end) => (Verdict::Fail, abnormal_end),
    };
    let mut row = Row::new(case, verdict, reason);
    row.seconds = start.elapsed().as_secs_f64();
    if verdict == Verdict::Fail {
        let words = args.repeat(target, Some(case));
        let words: Vec<_> = words.iter().map(|word| quoted(&word.to_string_lossy())).collect();
        row.rerun = Some(format!("weft {}", words.join(" ")));
        row.consequence = Some(case.consequence);
        row.log = log;
    }
    Ok(row)
}

/// The child's part.
fn run_here(
    target: &Target,
    case: Option<&Case>,
    options: &Options,
    output: &mut Output,
) -> Result<Status> {
    let output = RefCell::new(output);
    let on_step = |step: &str| {
        // If the parent has gone, the kernel is about to end this process.
        let _ = output.borrow_mut().write(&ChildMessage::<()>::Step(step.into()).encode());
    };
    let Some(case) = case else {
        return target.answer_probe(output.into_inner());
    };
    let open;
    let suite_subject = match target {
        Target::Plugin { name, abi } => {
            // SAFETY: running the plugin that the user named is what this process is for.
            unsafe { weft_conformance::Subject::plugin(name.as_os_str(), *abi) }
        }
        Target::Linked(name) => {
            open = || target::open_linked(name.as_deref());
            weft_conformance::Subject::linked(&open)
        }
    };
    let outcome = case.run(&suite_subject, options, &on_step);
    let output = output.into_inner();
    match outcome {
        Outcome::Failed(fault) => answer_and_exit((Verdict::Fail, Some(fault)), output),
        Outcome::Skipped(reason) => answer_and_exit((Verdict::Skip, Some(reason)), output),
        // A normal exit runs the plugin's destructors, which are part of the test.
        Outcome::Passed => {
            output.write(&ChildMessage::Answer((Verdict::Pass, None::<String>)).encode())?;
            Ok(Status::Success)
        }
    }
}
