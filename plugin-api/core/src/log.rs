//! Logging through `tracing`, with no global subscriber.
//!
//! The plugin names a destination with [`route_to`]. [`warn!`](crate::warn!) and
//! [`info!`](crate::info!) make it current for the one event, on whichever thread they run, so a
//! call that logs nothing pays nothing. With no destination named, events go to the program's own
//! subscriber.

use std::sync::OnceLock;
use tracing::Dispatch;

#[doc(hidden)]
pub use tracing;

// No lock guards it, since a forked child could inherit one that is held.
static DESTINATION: OnceLock<Dispatch> = OnceLock::new();

/// Sends this library's later events to `destination`. Only the first call counts.
pub fn route_to(destination: Dispatch) {
    let _ = DESTINATION.set(destination);
}

#[doc(hidden)]
#[cold]
pub fn routed(emit: impl FnOnce()) {
    match DESTINATION.get() {
        Some(destination) => tracing::dispatcher::with_default(destination, emit),
        None => emit(),
    }
}

/// Logs something that the user should act on.
#[macro_export]
macro_rules! warn {
    ($($event:tt)+) => { $crate::log::routed(|| $crate::log::tracing::warn!($($event)+)) };
}

/// Logs a line that shows under `NCCL_DEBUG=INFO`.
#[macro_export]
macro_rules! info {
    ($($event:tt)+) => { $crate::log::routed(|| $crate::log::tracing::info!($($event)+)) };
}
