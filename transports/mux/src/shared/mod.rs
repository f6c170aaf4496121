//! One device's endpoint, and the links that share it.

mod backoff;
mod closing;
mod flushing;
mod grace;
mod link_state;
mod pool;
mod progress;
mod reopening;
mod state;
mod transfers;
mod unflushed;

pub use state::{EndpointRef, SharedEndpoint};
