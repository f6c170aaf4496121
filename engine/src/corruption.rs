//! What is said when a link finds that bytes have changed on the way.

use crate::host::Host;
use crate::throttle::Topic;
use weft_core::fabric::{Fabric, Link};
use weft_core::{DeviceId, Error, error, info, warn};

const WORDS: &str = "bytes changed on the way";

/// The corruption that `link` has found, if any. It may have ended with another `error`, or none.
pub fn found_by(link: &impl Link, error: Option<&Error>) -> Option<Error> {
    (link.wire_counts().corrupt_frames > 0).then(|| {
        let named = error.filter(|error| is_named_in(&error.to_string()));
        named.cloned().unwrap_or_else(|| described("a frame failed its check"))
    })
}

pub fn found_by_peer() -> Error {
    described("a frame failed its check at the peer")
}

fn described(evidence: &str) -> Error {
    error!(Remote, "{WORDS} ({evidence}); check the NICs, cables and switches of this path")
}

pub fn is_named_in(text: &str) -> bool {
    text.contains(WORDS)
}

/// Unlike that of other losses, this warning waits for no recovery, since no exit can explain it.
pub fn report<F: Fabric>(host: &Host<F>, device: DeviceId, loss: &str) {
    if host.may_warn(Topic::Corruption(device)) {
        warn!("{loss}; nothing corrupt was delivered");
    } else {
        info!("{loss}");
    }
}
