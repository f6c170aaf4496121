//! `weft collective`: times and checks one collective, as nccl-tests does.

mod measure;
mod pattern;
mod ranks;
mod report;
mod values;

use crate::exit::{Failure, Result, Status};
use crate::output::Output;
use crate::sweep::{Data, Sweep, count, host_memory, value};
use crate::target::{self, TargetArgs};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use measure::Bench;
use ranks::Followers;
use report::Report;
use serde::Serialize;
use std::time::Duration;
use weft_collectives::{Communicator, DataType, Gpu, Launch, MAX_RANKS, Operation, Operator};
use weft_core::Env;

const MAX_ITERATIONS: usize = 1_000_000_000;
const LOADING_TIMEOUT: Duration = Duration::from_secs(60);

/// Time a collective operation over any transport, with every element checked
///
/// Under mpirun, torchrun or srun, each process is one rank, and they meet at MASTER_ADDR and
/// MASTER_PORT. Otherwise it starts local ranks over loopback. Only rank 0 prints.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weft collective all-reduce --ranks 4 -b 8 -e 128M -f 2
  weft collective reduce-scatter --device cuda --type bf16 --operator avg
  weft collective all-gather --data bf16
  mpirun -H a,b -x MASTER_ADDR=a weft collective all-to-all --transport verbs
  torchrun --nproc-per-node 8 --no-python weft collective all-gather --json")]
pub struct Args {
    /// The operation
    #[arg(value_name = "OP")]
    collective: Collective,
    /// Start this many ranks on this machine [default: the launcher's, or 2]
    #[arg(long, value_name = "N", value_parser = count::<1, MAX_RANKS>)]
    ranks: Option<usize>,
    #[command(flatten)]
    // A collective moves in chunks, so only memory limits its size.
    sweep: Sweep<{ 1 << 40 }>,
    /// Where the buffers live. Ranks on one host take its GPUs in turn
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// What the inputs hold
    #[arg(long, value_name = "KIND", default_value = "random")]
    data: Data,
    /// The type of the elements [default: that of --data, or f32]
    #[arg(short = 'd', long = "type", alias = "datatype", value_name = "TYPE")]
    #[arg(value_parser = named(DataType::ALL, DataType::name))]
    datatype: Option<DataType>,
    /// How a reduction combines elements
    #[arg(short = 'o', long, alias = "op", default_value = "sum")]
    #[arg(value_parser = named(Operator::ALL, Operator::name))]
    operator: Operator,
    /// The root of a broadcast or reduce
    #[arg(short = 'r', long, value_name = "RANK", default_value = "0")]
    #[arg(value_parser = count::<0, MAX_RANKS>)]
    root: usize,
    /// Timed calls at each size
    #[arg(short = 'n', long, value_name = "N", default_value = "20")]
    #[arg(value_parser = count::<1, MAX_ITERATIONS>)]
    iters: usize,
    /// Untimed calls before those
    #[arg(short = 'w', long, alias = "warmup_iters", value_name = "N", default_value = "5")]
    #[arg(value_parser = count::<0, MAX_ITERATIONS>)]
    warmup: usize,
    #[command(flatten)]
    target: TargetArgs,
    /// Give up when a rank is missing for this long [default: WEFT_TIMEOUT, or 60s]
    #[arg(long, value_name = "TIME", value_parser = value::<Duration>)]
    timeout: Option<Duration>,
    /// Be one of the ranks that --ranks starts
    #[arg(long, hide = true)]
    follow: bool,
}

fn named<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let find = move |text: String| all.iter().copied().find(|&value| name(value) == text);
    PossibleValuesParser::new(all.iter().map(|&value| name(value)))
        .map(move |text| find(text).expect("it is one of the names"))
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    AllToAll,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Device {
    Cpu,
    Cuda,
}

impl Args {
    fn datatype(&self) -> DataType {
        self.datatype.or(self.data.datatype()).unwrap_or(DataType::F32)
    }

    fn operation(&self) -> Operation {
        let Self { operator, root, .. } = *self;
        match self.collective {
            Collective::AllReduce => Operation::AllReduce(operator),
            Collective::AllGather => Operation::AllGather,
            Collective::ReduceScatter => Operation::ReduceScatter(operator),
            Collective::Broadcast => Operation::Broadcast { root },
            Collective::Reduce => Operation::Reduce { operator, root },
            Collective::AllToAll => Operation::AllToAll,
        }
    }
}

pub fn main(args: Args, output: &mut Output) -> Result<Status> {
    output.reserve_stdout();
    let env = Env::capture();
    let leads = !args.follow && (args.ranks.is_some() || !Launch::is_in(&env));
    let launch = if leads {
        let ranks = args.ranks.unwrap_or(2);
        // SAFETY: nothing has started a thread yet.
        unsafe { target::share_this_host(ranks) };
        Launch::local(ranks).and_then(|mut all| all.swap_remove(0).with_timeout_from(&env))
    } else {
        Launch::from_env(&env)
    };
    let mut launch = launch.map_err(Failure::usage)?;
    if let Some(timeout) = args.timeout {
        launch = launch.with_timeout(timeout);
    }
    if launch.rank() != 0 {
        output.mute();
    }

    // What can fail here fails once, before there are other ranks to repeat it.
    let (sizes, ranks) = (args.sweep.sizes()?, launch.ranks());
    if let Some(needed) = args.data.datatype().filter(|&needed| needed != args.datatype()) {
        let (data, needed) = (args.data.describe(), needed.name());
        return Err(Failure::usage(format!("{data} has the type {needed}; leave out --type")));
    }
    if args.root >= ranks {
        return Err(Failure::usage(format!("--root {} is not one of {ranks} ranks", args.root)));
    }
    // The kernel would grant the memory, and kill some process when it was filled.
    let needed = 2 * sizes[sizes.len() - 1] * if leads { ranks } else { 1 };
    if needed > host_memory() {
        let needed = crate::text::size(needed);
        return Err(Failure::usage(format!(
            "the buffers need {needed}, more than this host's memory; lower -e"
        )));
    }
    let open_gpu = || Gpu::new(launch.local_rank() % Gpu::count()?);
    let gpu = (args.device == Device::Cuda).then(open_gpu).transpose();
    let gpu = gpu.map_err(|cause| Failure::usage(format!("{cause}; use --device cpu")))?;
    let target = args.target.one()?;
    if !args.follow {
        target.survives_loading(args.timeout.unwrap_or(LOADING_TIMEOUT))?;
    }
    let (transport, identity) = target.open()?;

    let followers = leads.then(|| Followers::start(&launch)).transpose()?;
    let result = Communicator::new(transport, launch).map_err(Failure::from).and_then(|job| {
        let report = Report::new(&args, &job, &identity);
        sweep(Bench::new(&args, job, gpu), &sizes, report, output)
    });
    match (followers, result) {
        (Some(followers), result) => followers.finish(result),
        // Its parent has heard of a failure of the job, and prints it.
        (None, Err(Failure { status: Status::Failed, .. })) if args.follow => Ok(Status::Failed),
        (None, result) => result,
    }
}

fn sweep(
    mut bench: Bench,
    sizes: &[usize],
    mut report: Report,
    output: &mut Output,
) -> Result<Status> {
    output.text(&report.heading())?;
    for &size in sizes {
        let row = bench.measure(size)?;
        output.text(&report.add(row))?;
    }
    output.text(&report.footing())?;
    output.document(&report)?;
    match report.wrong() {
        0 => Ok(Status::Success),
        wrong => Err(Failure::failed(format!("{wrong} elements were wrong; run `weft check`"))),
    }
}
