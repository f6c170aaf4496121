//! Link flags of the shipped library.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl-net-weft.so");
    // NCCL calls `dlclose` after its last communicator, when our threads may still be running.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
