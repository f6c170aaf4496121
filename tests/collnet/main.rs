//! Drives the shipped library's CollNet table as NCCL does, with no GPU.

mod results;
mod rig;
