//! `weft man`.

use crate::exit::{Failure, Result, Status};
use crate::output::Output;
use clap::CommandFactory;
use std::fs;
use std::path::PathBuf;

/// Write weft's man pages into a directory
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weft man ~/.local/share/man/man1")]
pub struct Args {
    /// Where the pages go; it is created if need be
    #[arg(value_hint = clap::ValueHint::DirPath)]
    directory: PathBuf,
}

pub fn main(Args { directory }: Args, output: &mut Output) -> Result<Status> {
    let place = directory.display();
    fs::create_dir_all(&directory)
        .and_then(|()| clap_mangen::generate_to(crate::Cli::command(), &directory))
        .map_err(|cause| Failure::usage(format!("cannot write to {place}: {cause}")))?;
    output.document(&serde_json::json!({ "directory": place.to_string() }))?;
    Ok(Status::Success)
}
