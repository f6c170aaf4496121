//! What every handle and every handshake begins with.

use weft_core::wire::{Reader, Writer};
use weft_core::{Result, error};

const MAGIC: [u8; 4] = *b"weft";

/// The version of the handle, the handshake and the records together. A capability that a peer may
/// lack needs a bit in [`Features`](super::handshake::Features), and no new version.
const VERSION: u8 = 3;

pub fn write(writer: &mut Writer<'_>) {
    writer.put(MAGIC).put(VERSION);
}

pub fn check(reader: &mut Reader<'_>) -> Result<()> {
    if reader.get::<[u8; 4]>()? != MAGIC {
        return Err(error!(
            Usage,
            "the peer does not use this plugin, so NCCL probably fell back to another there; \
             set NCCL_NET on every host to make that an error, and run `weft doctor` on the peer"
        ));
    }
    match reader.get::<u8>()? {
        VERSION => Ok(()),
        other => Err(error!(
            Usage,
            "the peer speaks wire version {other} and this host version {VERSION}; \
             install the same release on every host"
        )),
    }
}
