//! Staged TCP on the stand-in CUDA driver of `tests/nic`, and the copier on a real GPU.

mod aborts;
mod gpu;
mod links;
mod stand_in;
mod traffic;
