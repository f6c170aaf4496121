//! The files that `--csv`, `--html` and `--junit` name.

use crate::exit::{Failure, Result};
use crate::output::Output;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// A report's file. It is tried before the work starts, and replaced only once the work is done.
pub struct ReportFile {
    name: PathBuf,
    destination: Destination,
}

enum Destination {
    /// A regular file, by its canonical path.
    Replaced(PathBuf),
    /// A pipe, a device or one of our own streams. Closing a pipe would end it for its reader.
    Held(File),
}

impl ReportFile {
    /// Call it before [`Output::reserve_stdout`], which changes what `/dev/stdout` means. A report
    /// on stdout takes the place of the answer.
    pub fn prepare(name: Option<&Path>, output: &mut Output) -> Result<Option<Self>> {
        let Some(name) = name else { return Ok(None) };
        let found = fs::metadata(name).ok();
        let is = |stream: BorrowedFd| found.as_ref().is_some_and(|found| is_behind(stream, found));
        let held = |stream: BorrowedFd| Ok(Destination::Held(stream.try_clone_to_owned()?.into()));
        // Both streams may lead to one file.
        let names_stderr = name == "/dev/stderr" || name == "/dev/fd/2";
        let destination = if name == "-" || (is(io::stdout().as_fd()) && !names_stderr) {
            if output.json || output.is_muted() {
                return Err(Failure::usage("only one of --json and the reports can go to stdout"));
            }
            output.mute();
            held(io::stdout().as_fd())
        } else if is(io::stderr().as_fd()) {
            held(io::stderr().as_fd())
        } else {
            try_out(name, found.is_none())
        };
        let destination = destination.map_err(|cause| failure(name, cause))?;
        Ok(Some(Self { name: name.into(), destination }))
    }

    /// Whether writing either would replace the other.
    pub fn is_same_as(&self, other: &Self) -> bool {
        use Destination::Replaced;
        matches!((&self.destination, &other.destination), (Replaced(a), Replaced(b)) if a == b)
    }

    pub fn write(self, contents: &str) -> Result<()> {
        let written = match self.destination {
            Destination::Replaced(path) => fs::write(path, contents),
            Destination::Held(mut file) => file.write_all(contents.as_bytes()),
        };
        match written {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
                Err(failure(&self.name, cause))
            }
            _ => Ok(()),
        }
    }
}

/// Whether `stream` writes to `file`. A terminal or `/dev/null` takes any number of writers.
fn is_behind(stream: BorrowedFd, file: &Metadata) -> bool {
    let own = stream.try_clone_to_owned().and_then(|stream| File::from(stream).metadata());
    !file.file_type().is_char_device()
        && own.is_ok_and(|own| (own.dev(), own.ino()) == (file.dev(), file.ino()))
}

fn try_out(name: &Path, is_new: bool) -> io::Result<Destination> {
    let file = File::options().create(true).append(true).open(name)?;
    if !file.metadata()?.is_file() {
        return Ok(Destination::Held(file));
    }
    // A file can be writable and have no path that we may follow.
    let path = fs::canonicalize(name).unwrap_or_else(|_| name.into());
    if is_new {
        fs::remove_file(&path)?;
    }
    Ok(Destination::Replaced(path))
}

fn failure(name: &Path, cause: io::Error) -> Failure {
    Failure::usage(format!("cannot write {}: {cause}", name.display()))
}
