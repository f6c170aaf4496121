//! The reader's side. Root may be reading what any user wrote, so it trusts no file.
#![forbid(unsafe_code)]

use crate::page::LINK_TARGET;
use crate::{Snapshot, decode};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;
use weft_core::{Context, Result, error};

/// Room for the most peers that an engine lists, each with dozens of rails.
const MAX_PAGE: u64 = 64 << 20;
/// A write takes well under a millisecond, unless its thread loses the CPU in the middle.
const PAUSES_MS: [u64; 6] = [0, 1, 4, 20, 100, 400];

/// A descriptor that refers to a [`Page`](crate::Page).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    /// The process that holds it, in the reader's PID namespace.
    pub pid: u32,
    /// Its number, which tells the engines of one process apart.
    pub descriptor: u32,
}

impl Source {
    /// The pages of all processes that this one may inspect.
    pub fn all() -> Result<Vec<Self>> {
        let mut sources = Vec::new();
        for pid in numbers_in("/proc").context(|| "cannot list /proc")? {
            // The process has ended, or is someone else's.
            let Ok(descriptors) = numbers_in(&format!("/proc/{pid}/fd")) else { continue };
            let held = descriptors.map(|descriptor| Self { pid, descriptor });
            sources.extend(held.filter(|source| is_page(&source.path())));
        }
        Ok(sources)
    }

    /// The latest snapshot. `None` means that the page is gone or still blank, or that the process
    /// only inherited it.
    pub fn read(self) -> Result<Option<Snapshot>> {
        let attempt = || format!("cannot read the counters of process {}", self.pid);
        let snapshot = self.read_whole().context(attempt)?;
        Ok(snapshot.filter(|snapshot| Some(snapshot.pid) == self.own_pid()))
    }

    fn read_whole(self) -> Result<Option<Snapshot>> {
        for pause in PAUSES_MS {
            std::thread::sleep(Duration::from_millis(pause));
            let Some(page) = self.bytes()?.filter(|page| !page.is_empty()) else { return Ok(None) };
            if let Some(snapshot) = decode(&page)? {
                return Ok(Some(snapshot));
            }
        }
        Err(error!(
            System,
            "its snapshot is damaged; check that `ulimit -f` allows it to be written"
        ))
    }

    fn bytes(self) -> io::Result<Option<Vec<u8>>> {
        // The number may have been reused for a device or a pipe, which merely opening can disturb.
        let pinned = File::options().read(true).custom_flags(libc::O_PATH).open(self.path());
        let Ok(pinned) = pinned else { return Ok(None) };
        let path = format!("/proc/self/fd/{}", pinned.as_raw_fd());
        if !is_page(&path) || !pinned.metadata()?.is_file() {
            return Ok(None);
        }
        let mut page = Vec::new();
        File::open(path)?.take(MAX_PAGE).read_to_end(&mut page)?;
        Ok(Some(page))
    }

    /// The id by which the process knows itself, which differs in a container.
    fn own_pid(self) -> Option<u32> {
        let status = fs::read(format!("/proc/{}/status", self.pid)).ok()?;
        match String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix("NSpid:"))
        {
            Some(ids) => ids.split_whitespace().last()?.parse().ok(),
            None => Some(self.pid),
        }
    }

    fn path(self) -> String {
        format!("/proc/{}/fd/{}", self.pid, self.descriptor)
    }
}

fn is_page(link: &str) -> bool {
    fs::read_link(link).is_ok_and(|target| target.as_os_str() == LINK_TARGET)
}

fn numbers_in(directory: &str) -> io::Result<impl Iterator<Item = u32> + use<>> {
    let entries = fs::read_dir(directory)?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}
