//! Brings the ranks together, and afterwards tells them all why one has failed.
//!
//! Each rank is a [`Member`] with one TCP connection to the rendezvous `server`, a thread of rank 0.
//! Once the ranks have swapped handles, the connections are silent until something goes wrong, so a
//! job that loses them keeps running. The server passes on only the first failure, since the later
//! ones follow from it.

mod control;
#[cfg(fuzzing)]
pub mod fuzzing;
mod greeting;
mod launch;
mod member;
mod server;

pub use launch::Launch;
pub use member::Member;

use std::time::Duration;

/// The most ranks in a job. Rank 0 holds a socket for each, and briefly a handle for each pair.
pub const MAX_RANKS: usize = 1024;

/// Stands between the names of a rank's transport and of its fallback.
pub const OR_FALLBACK: &str = " or ";

/// The last part of a timeout, which is spent on finding the rank that caused it.
fn diagnosis_time(timeout: Duration) -> Duration {
    (timeout / 4).min(Duration::from_secs(2))
}
