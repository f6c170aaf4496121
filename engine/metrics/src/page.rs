//! The publisher's side.

use std::ffi::CStr;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::{FileExt, PermissionsExt};

const NAME: &CStr = c"weft-metrics";
/// Where a page's descriptor points, in `/proc`.
pub const LINK_TARGET: &str = "/memfd:weft-metrics (deleted)";

/// An anonymous file that holds an engine's latest snapshot, for its user alone.
#[derive(Default)]
pub struct Page {
    /// The file, and the process that made it.
    file: Option<(File, u32)>,
}

impl Page {
    /// Replaces the snapshot, and allocates nothing. The first call makes the file.
    pub fn publish(&mut self, snapshot: &[u8]) -> io::Result<()> {
        let pid = std::process::id();
        // A forked child must leave its parent's page alone, and may have closed and reused the
        // descriptor.
        std::mem::forget(self.file.take_if(|(_, maker)| *maker != pid));
        let (file, _) = match &mut self.file {
            Some(made) => made,
            none => none.insert((create()?, pid)),
        };
        file.write_all_at(snapshot, 0)
    }
}

fn create() -> io::Result<File> {
    let attempt = |flags: libc::c_uint| {
        // SAFETY: the name is a C string. glibc has no wrapper before 2.27.
        let descriptor = unsafe { libc::syscall(libc::SYS_memfd_create, NAME.as_ptr(), flags) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(unsafe { File::from_raw_fd(descriptor as RawFd) })
    };
    // Linux before 6.3 refuses the seal, and a later one may be set to demand it.
    let file = attempt(libc::MFD_CLOEXEC | libc::MFD_NOEXEC_SEAL)
        .or_else(|_| attempt(libc::MFD_CLOEXEC))?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    Ok(file)
}
