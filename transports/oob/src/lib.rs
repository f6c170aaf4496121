//! The out-of-band channel: a TCP link beside each link of verbs, libfabric and UCX.
//!
//! The two ends exchange their RDMA addresses on it. It is a link of the TCP transport, so it
//! follows the same settings and rejects the same strangers. It also tells a dead process, whose
//! host closes the channel and refuses the next, from a dead path, which is silent.
//!
//! Everything is generic over the [`Fabric`] underneath, so that a simulator can stand in for TCP.
#![forbid(unsafe_code)]

mod channel;
mod listener;
mod network;
mod racing_dial;

pub use channel::{CLOSE_GRACE, Channel, HangUpDetector, peer_hung_up};
pub use listener::Listener;
pub use network::Network;
pub use racing_dial::RacingDial;
pub use weft_tcp::Tcp;

#[cfg(doc)]
use weft_core::fabric::Fabric;
