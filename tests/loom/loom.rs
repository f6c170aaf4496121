//! Runs the hand-written atomics under loom, which tries the interleavings and the stale reads that
//! Rust's memory model allows. Neither x86 nor an emulator on it would show them.
//!
//! The modules below are the product's own files. They take their atomics and locks from
//! `crate::sync`, which is the standard library's in the product and loom's here.

#![expect(dead_code, reason = "a model uses only part of a product file")]

mod explore;
mod models;
mod sync;

#[path = "../../transports/tcp/src/handoff.rs"]
mod handoff;
#[path = "../../plugin-api/core/src/ordered_copy.rs"]
mod ordered_copy;
#[path = "../../engine/src/peer/lock.rs"]
mod peer_lock;
#[path = "../../plugin-api/core/src/per_process.rs"]
mod per_process;
#[path = "../../transports/tcp/src/put.rs"]
mod put;
#[path = "../../transports/tcp/src/revocation_flags.rs"]
mod revocation_flags;
#[path = "../../transports/tcp/src/streams/shared.rs"]
mod stream_shared;

// What those files name beside `sync`. None of it takes part in their synchronisation.
use models::per_process::Process;
use weft_core::LINE;
