//! Drives plugins from C, one process a case, as NCCL does. The cases are in `c/`.

mod driver;
mod library;
mod manual;
mod memcheck;
mod rccl;
mod shim;
mod traffic;
