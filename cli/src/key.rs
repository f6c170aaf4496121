//! `weft key`.

use crate::exit::{Failure, Result, Status};
use crate::output::Output;
use crate::text::printable;
use std::path::{self, PathBuf};

/// Write a new key file, with which Weft encrypts its traffic
///
/// The file holds 256 random bits, and only its owner can read it. An existing file is never
/// replaced. Copy it to every host of the job, and set WEFT_KEY_FILE to its path on every rank.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weft key ~/.weft-key
  scp -p ~/.weft-key b:
  WEFT_KEY_FILE=~/.weft-key weft run -- torchrun --nproc-per-node 8 train.py")]
pub struct Args {
    /// The file to create
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,
}

pub fn main(args: Args, output: &mut Output) -> Result<Status> {
    if args.file.as_os_str() == "-" {
        return Err(Failure::usage("a key is never printed; name a file"));
    }
    weft_encryption::create_key_file(&args.file).map_err(Failure::usage)?;
    // Ranks may start in other directories.
    let file = path::absolute(&args.file).unwrap_or(args.file);
    let file = file.to_string_lossy();
    output.text(&format!(
        "Wrote a new key. Copy it to every host, and set on every rank:\n  WEFT_KEY_FILE={}\n",
        printable(&file)
    ))?;
    output.document(&serde_json::json!({ "file": file }))?;
    Ok(Status::Success)
}
