//! Finds out how many bytes a port's work requests can carry in themselves.

use crate::port::Port;
use crate::queue::{CompletionQueue, QueuePair, Shape};
use std::fs;
use weft_core::Result;

/// The most that fits a 256-byte work request of an mlx5 NIC, which the CPU hands over in one
/// burst, and then the limits of other NICs.
const SIZES: [usize; 3] = [220, 96, 48];

/// The PCI vendor of Azure's MANA. Its provider grants any inline size and then ignores
/// `IBV_SEND_INLINE`, so the NIC would read a note later, from memory that has no key.
const MICROSOFT: &str = "0x1414";

/// The most inline bytes that a queue pair is granted. No call reports the limit, so this tries,
/// which also shows that the port has reliable connections at all.
pub fn largest(port: &Port) -> Result<usize> {
    let completions = CompletionQueue::new(&port.nic, 2)?;
    let attempt = |inline| {
        let shape = Shape { inline, ..Shape::default() };
        QueuePair::new(port, &completions, shape).map(|pair| pair.inline)
    };
    let vendor = fs::read_to_string(port.nic.folder.join("device/vendor")).unwrap_or_default();
    if port.settings.inline.0 == Some(false) || vendor.trim() == MICROSOFT {
        return attempt(0);
    }
    SIZES.into_iter().find_map(|inline| attempt(inline).ok()).map_or_else(|| attempt(0), Ok)
}
