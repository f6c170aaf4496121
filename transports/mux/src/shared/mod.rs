//! One device's endpoint, and the links that share it.

mod backoff;
mod closing;
mod flushing;
mod grace;
mod link_state;
mod note_window;
mod pool;
mod progress;
mod reopening;
mod staged_targets;
mod state;
mod transfers;
mod unflushed;

pub use state::{EndpointRef, SharedEndpoint};
