//! The `weft` program. Each subcommand has a module; the other modules are what they share.

mod bench;
mod check;
mod child;
mod collective;
mod completions;
mod defaults;
mod doctor;
mod exit;
mod key;
mod log;
mod man;
mod monitor;
mod new;
mod output;
mod peer;
mod report_file;
mod run;
mod sweep;
mod target;
mod text;
mod watchdog;

use clap::{Parser, Subcommand};
use output::Output;
use std::process::ExitCode;

/// Benchmarks, checks and diagnoses NCCL net plugins, with no GPU.
#[derive(Parser)]
#[command(
    name = "weft",
    version,
    after_help = "\
Exit status: 0 for success, 1 when what was tested failed, 2 for a usage or loading error.
`weft COMMAND --help` has examples. NCCL_DEBUG=WARN or INFO shows a plugin's log."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON document on stdout, and nothing else
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Bench(bench::Args),
    Check(check::Args),
    Collective(collective::Args),
    Doctor(doctor::Args),
    Top(monitor::top::Args),
    Metrics(monitor::metrics::Args),
    Run(run::Args),
    Key(key::Args),
    New(new::Args),
    Completions(completions::Args),
    Man(man::Args),
}

/// Ends as clap would, after the document that `--json` promises.
fn refuse(error: &clap::Error) -> ! {
    let mut ours = std::env::args_os().take_while(|argument| argument != "--");
    let json = error.use_stderr() && ours.any(|argument| argument == "--json");
    let text = error.to_string();
    let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    // The message goes to stderr in any case.
    let _ = Output::new(json).document(&serde_json::json!({ "error": cause }));
    error.exit()
}

fn main() -> ExitCode {
    let Cli { command, json } = Cli::try_parse().unwrap_or_else(|error| refuse(&error));
    let mut output = Output::new(json);
    log::install();
    let result = match command {
        Command::Bench(args) => bench::main(args, &mut output),
        Command::Check(args) => check::main(args, &mut output),
        Command::Collective(args) => collective::main(args, &mut output),
        Command::Doctor(args) => doctor::main(args, &mut output),
        Command::Top(args) => monitor::top::main(args, &mut output),
        Command::Metrics(args) => monitor::metrics::main(args, &mut output),
        Command::Run(args) => run::main(args, &mut output),
        Command::Key(args) => key::main(args, &mut output),
        Command::New(args) => new::main(args, &mut output),
        Command::Completions(args) => completions::main(args, &mut output),
        Command::Man(args) => man::main(args, &mut output),
    };
    let status = result.unwrap_or_else(|failure| {
        output.failure(&failure);
        failure.status
    });
    ExitCode::from(status as u8)
}
