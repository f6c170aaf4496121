//! Rails: the pairs of devices that may join two processes, and how load is shared among them.
#![forbid(unsafe_code)]

pub mod dialer;
pub mod pairing;
mod pci;
pub mod quality;
pub mod stripe;
pub mod topology;
mod topology_file;
