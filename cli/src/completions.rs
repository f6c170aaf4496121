//! `weft completions`.

use crate::exit::{Result, Status};
use crate::output::Output;
use clap::CommandFactory;

/// Print a script that completes weft's arguments in a shell
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  source <(weft completions bash)
  weft completions fish > ~/.config/fish/completions/weft.fish")]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn main(args: Args, output: &mut Output) -> Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Cli::command(), "weft", &mut script);
    let script = String::from_utf8_lossy(&script);
    output.text(&script)?;
    output.document(&serde_json::json!({ "shell": args.shell.to_string(), "script": script }))?;
    Ok(Status::Success)
}
