//! Everything that the engine puts on the wire. `docs/protocol.md` is the specification.
#![forbid(unsafe_code)]

mod fields;
pub mod handle;
pub mod handshake;
mod preface;
pub mod record;
pub mod stamp;
pub mod transport_name;
