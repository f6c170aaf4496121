//! What a run measures. The leader sends it to the other end.

use crate::exit::{Failure, Result};
use crate::sweep::{Data, MAX_BYTES, host_memory};
use crate::text;
use serde::{Deserialize, Serialize};
use weft_core::LINE;
use weft_core::transport::MAX_RECEIVES;

pub const MAX_CONNECTIONS: usize = 256;
pub const MAX_ROUNDS: usize = 1000;
/// The depth falls where the buffers of one direction would exceed this.
const BUFFER_BUDGET: usize = 512 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Traffic {
    /// Latency: one message there, and one back
    PingPong,
    /// Bandwidth, message rate and CPU cost of a stream from the end that connects
    OneWay,
    /// The bandwidth of a stream each way, added up
    TwoWay,
}

impl Traffic {
    pub const ALL: [Self; 3] = [Self::PingPong, Self::OneWay, Self::TwoWay];

    pub fn name(self) -> &'static str {
        ["ping-pong", "one-way", "two-way"][self as usize]
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub sizes: Vec<usize>,
    pub patterns: Vec<Traffic>,
    /// A report from before there was a choice has none, and its data was random.
    #[serde(default)]
    pub data: Data,
    pub depth: usize,
    pub connections: usize,
    pub rounds: usize,
    /// For each pattern and size, in each round.
    pub seconds: f64,
}

/// The distance between the buffers of successive messages.
pub fn stride(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(LINE)
}

impl Plan {
    /// Bounds a plan, which may come from a peer, by what this host can hold.
    pub fn validate(&self) -> Result<()> {
        let in_range = (1..=64).contains(&self.sizes.len())
            && self.sizes.iter().all(|&bytes| bytes <= MAX_BYTES)
            && (1..=Traffic::ALL.len()).contains(&self.patterns.len())
            && (1..=MAX_RECEIVES).contains(&self.depth)
            && (1..=MAX_CONNECTIONS).contains(&self.connections)
            && (1..=MAX_ROUNDS).contains(&self.rounds);
        if !in_range {
            return Err(Failure::usage("the other end's plan is out of range"));
        }
        let needed = 2 * self.connections * self.ring_bytes();
        // The other end may be on this machine too.
        if needed > host_memory() / 3 {
            return Err(Failure::usage(format!(
                "each end needs {} of buffers, over a third of this host's memory; lower -e, \
                 --depth or --connections",
                text::size(needed)
            )));
        }
        Ok(())
    }

    /// The messages of this size that are in flight on one connection.
    pub fn depth_at(&self, bytes: usize) -> usize {
        (BUFFER_BUDGET / self.connections / stride(bytes)).clamp(1, self.depth)
    }

    /// The memory of one end of one connection.
    pub fn ring_bytes(&self) -> usize {
        self.sizes.iter().map(|&bytes| stride(bytes) * self.depth_at(bytes)).max().unwrap_or(0)
    }
}
