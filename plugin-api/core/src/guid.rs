//! GUIDs for cards that have none of their own.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};

/// A [`Device::guid`](crate::Device::guid) for the card that this host knows by `name`.
///
/// Under multi-node NVLink NCCL joins the topologies of many hosts, and gives all devices of one
/// GUID a single bandwidth budget. So it differs between hosts, which are told apart as NCCL does
/// it: by name and boot. All processes of one host get the same.
pub fn guid_on_this_host(name: &str) -> u64 {
    let host = ["/proc/sys/kernel/hostname", "/proc/sys/kernel/random/boot_id"]
        .map(|file| fs::read(file).unwrap_or_default());
    let mut hasher = DefaultHasher::new();
    (host, name).hash(&mut hasher);
    hasher.finish()
}
