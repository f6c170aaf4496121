//! Brings the ranks together, and afterwards tells them all why one has failed.
//!
//! Each rank is a [`Member`] with one TCP line to the `hub`, a thread of rank 0. Once they have
//! swapped handles, the lines are silent until something goes wrong, so a job that loses them keeps
//! running. The hub passes on only the first failure: the rest are its echoes.

#[cfg(fuzzing)]
pub mod fuzzing;
mod hub;
mod launch;
mod line;
mod member;

pub use launch::Launch;
pub use member::Member;

use std::time::Duration;

/// The most ranks in a job. Rank 0 holds a socket for each, and briefly a handle for each pair.
pub const MAX_RANKS: usize = 1024;

/// The last part of a timeout, which goes to finding out whose fault it is.
fn inquest(timeout: Duration) -> Duration {
    (timeout / 4).min(Duration::from_secs(2))
}
