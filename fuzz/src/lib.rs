//! Plays a hostile peer against a real engine, on a clock that the fuzzer moves.
//!
//! The peer knows the connections' secrets, and sends anything at any time. The engine may fail
//! the connections. It must not panic, blame itself, break a link's contract, touch memory that it
//! does not hold, or keep anything once it is closed.

mod caller;
mod play;
mod script;
mod stage;

pub use play::{Play, Role};
pub use script::Script;
