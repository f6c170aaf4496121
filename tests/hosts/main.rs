//! What the shipped library chooses on the hosts that people rent. The hosts are descriptions, and
//! their NICs and GPUs are stand-ins.

mod description;
mod job;
mod libfabric;
mod probe;
mod sysfs;
mod verbs;
