//! Reads and writes key files. No error shows what one holds.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
};
use weft_core::{Error, Result, error, random_bytes};

/// A longer file was named by mistake.
const LONGEST_FILE: u64 = 4096;

/// Kubernetes gives a secret to a pod's user through its group, so the group may have access.
const OPEN_TO_OTHERS: u32 = 0o006;

/// Writes 256 random bits as text to a new file that only its owner can read.
pub fn create_key_file(path: &Path) -> Result<()> {
    let digits: String = random_bytes::<32>()?.iter().map(|byte| format!("{byte:02x}")).collect();
    let name = path.display();
    let created = File::options().write(true).create_new(true).mode(0o600).open(path);
    let mut file = created.map_err(|cause| match cause.kind() {
        io::ErrorKind::AlreadyExists => {
            error!(Usage, "{name} exists, and a job may need it; remove it or name another file")
        }
        _ => error!(Usage, "cannot create {name}: {cause}"),
    })?;
    writeln!(file, "{digits}").and_then(|()| file.sync_all()).map_err(|cause| {
        // Half a key must not be taken for a key.
        let _ = fs::remove_file(path);
        error!(System, "cannot write {name}: {cause}")
    })
}

/// The contents of a key file, after any symbolic links.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    // Opening a FIFO would otherwise wait for a writer.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path).map_err(unreadable)?;
    let metadata = file.metadata().map_err(unreadable)?;
    if metadata.is_dir() {
        return Err(error!(Usage, "this is a directory; name the key file inside it"));
    }
    if !metadata.is_file() {
        return Err(error!(
            Usage,
            "this is a pipe or a device, and the key is read more than once; name a regular file"
        ));
    }
    let mode = metadata.permissions().mode() & 0o777;
    if mode & OPEN_TO_OTHERS != 0 {
        return Err(error!(
            Usage,
            "every user can read or change this file (mode {mode:03o}); run `chmod 600` on it, or \
             give a Kubernetes secret `defaultMode: 0440`"
        ));
    }
    let mut contents = Vec::new();
    file.take(LONGEST_FILE + 1).read_to_end(&mut contents).map_err(unreadable)?;
    if contents.len() as u64 > LONGEST_FILE {
        return Err(error!(
            Usage,
            "this file has more than {LONGEST_FILE} bytes, so it is no key; make one with `weft key`"
        ));
    }
    Ok(contents)
}

/// The path for a message, unless it looks like a key that was given in place of its file's name.
pub fn printable_path(path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_encoded = |byte: u8| byte.is_ascii_alphanumeric() || b"+/=-_".contains(&byte);
    let has_directory = path.parent().is_some_and(Path::is_dir);
    let may_be_secret = text.len() >= 32 && text.bytes().all(is_encoded);
    if may_be_secret && !path.is_absolute() && !has_directory && !path.exists() {
        return "(not shown, since it looks like a key and not a path)".into();
    }
    text.into_owned()
}

fn unreadable(cause: io::Error) -> Error {
    let remedy = match cause.kind() {
        io::ErrorKind::NotFound => "copy the job's key file here, or make one with `weft key`",
        io::ErrorKind::PermissionDenied => "give the file to the user who runs the job",
        _ => "name a file that `weft key` wrote",
    };
    error!(Usage, "cannot read the key file: {cause}; {remedy}")
}
