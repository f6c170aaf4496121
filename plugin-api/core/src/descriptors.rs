//! Weft's share of the process's descriptors.

use crate::fork::open_descriptors;
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, getrlimit};
use std::os::fd::AsRawFd;

/// Whether a descriptor that only adds speed, such as a data stream or a further rail, should be
/// left to the application: Weft holds half of the limit, or the process three quarters of it.
pub fn descriptors_are_scarce() -> bool {
    let Some(limit) = getrlimit(Resource::Nofile).current else { return false };
    // A new descriptor gets the lowest free number, so all those below it are taken.
    let taken = eventfd(0, EventfdFlags::CLOEXEC).map_or(limit, |fd| fd.as_raw_fd() as u64);
    open_descriptors() as u64 >= limit / 2 || taken >= limit / 4 * 3
}
