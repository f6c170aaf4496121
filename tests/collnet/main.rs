//! Drives the shipped library's CollNet table as NCCL does, with no GPU.

mod faults;
mod misuse;
mod offer;
mod queueing;
mod results;
mod rig;
