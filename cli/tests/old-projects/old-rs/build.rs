//! Link flags. The library must outlast NCCL's `dlclose`, since its threads may still be running.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl-net-old-rs.so,-z,nodelete");
}
