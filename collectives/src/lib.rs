//! Collective operations with no NCCL, over any [`Transport`](weft_core::transport::Transport).
//!
//! ```
//! use weft_collectives::{Communicator, Launch, Operator};
//! use weft_core::{Env, Report};
//!
//! let env = Env::capture();
//! # let env = env.with("NCCL_SOCKET_IFNAME", "=lo").with("RANK", 0).with("WORLD_SIZE", 1);
//! let transport = weft_bundle::open(&env, &mut Report::default())?;
//! let mut job = Communicator::new(transport, Launch::from_env(&env)?)?;
//! let mut gradients = vec![1.0f32; 1000];
//! job.all_reduce(&mut gradients, Operator::Sum)?;
//! assert_eq!(gradients[0], job.ranks() as f32);
//! # Ok::<(), weft_core::Error>(())
//! ```
//!
//! A `schedule` turns a call into a list of steps. The `window` finds which of them may overlap,
//! and the `executor` runs those over the `mesh` of connections and a `device`. The `job` module
//! brings ranks together, and tells them all why one has failed. A [`pipeline`] runs
//! all-reduces for a caller that cannot wait.

mod call;
mod communicator;
mod cuda;
mod device;
mod executor;
mod job;
mod mesh;
mod operands;
pub mod pipeline;
mod reduce;
mod schedule;
#[cfg(test)]
mod tests;
mod window;

pub use call::{Call, DataType, Operation, Operator};
pub use communicator::{Communicator, Location};
pub use cuda::{Gpu, GpuBuffer};
pub use half::{bf16, f16};
#[cfg(fuzzing)]
pub use job::fuzzing;
pub use job::{Launch, MAX_RANKS};
pub use mesh::Route;
pub use operands::{Element, Elements, Operands};
pub use weft_encryption::Key;
