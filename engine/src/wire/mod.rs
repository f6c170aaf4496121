//! Everything that the engine puts on the wire. `docs/protocol.md` is the specification.
#![forbid(unsafe_code)]

pub mod greeting;
pub mod handle;
pub mod record;

use weft_core::wire::{Reader, Writer};
use weft_core::{Result, error};

const MAGIC: [u8; 4] = *b"weft";

/// The version of the handle, the greetings and the records together.
pub const VERSION: u8 = 2;

/// A random number that only the two ends know: a listener's token or a connection's id.
pub type Secret = u128;

fn write_preface(writer: &mut Writer<'_>) {
    writer.put(MAGIC).put(VERSION);
}

fn check_preface(reader: &mut Reader<'_>) -> Result<()> {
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
