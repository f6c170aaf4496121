//! The settings of UCX's that Weft changes in its own contexts.

use crate::api::Version;
use std::ffi::CStr;
use weft_core::Env;

/// A name for `ucp_config_modify`, and its value.
pub type Override = (&'static CStr, &'static str);

/// With these, every put is a read by the receiver's NIC, and none passes through a CUDA copy.
/// UCX would not read what is short enough to arrive within a completion.
pub const ZERO_COPY: [Override; 3] =
    [(c"RNDV_THRESH", "0"), (c"RNDV_SCHEME", "get_zcopy"), (c"IB_TX_INLINE_RESP", "0")];

/// Whether the user's own settings leave [`ZERO_COPY`] to us, or agree with it.
pub fn allows_zero_copy(env: &Env) -> bool {
    ZERO_COPY.iter().all(|(name, value)| {
        env.get(&format!("UCX_{}", name.to_string_lossy())).is_none_or(|theirs| theirs == *value)
    })
}

const SEGMENT_SIZES: [&str; 2] = ["UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"];

/// What both ends must have in common. UCX does not check that a segment fits its receiver.
pub fn compat_id(over_tcp: bool, env: &Env) -> String {
    match SEGMENT_SIZES.iter().find(|name| env.get(name).is_some()) {
        Some(_) if over_tcp => "UCP with UCX_TCP_TX_SEG_SIZE or RX_SEG_SIZE set".into(),
        _ => "UCP".into(),
    }
}

/// What a device with only `tcp` needs. All but the segment sizes keep UCX from ending or hanging
/// the process, and so hold whatever the user has set.
pub fn for_tcp(version: Version, env: &Env) -> Vec<Override> {
    let named = |bare, prefixed| if version < (1, 17) { bare } else { prefixed };
    let mut overrides = vec![
        // If a socket fails in the middle of a send that was not copied, UCX completes that send
        // twice, and a build with assertions aborts.
        (c"ZCOPY_THRESH", "inf"),
        // It also aborts if a socket fails during wire-up, which only these and active messages
        // would start. A put has its buffer waiting and needs no rendezvous, and links ping.
        (c"RNDV_THRESH", "inf"),
        (c"KEEPALIVE_INTERVAL", "inf"),
        (c"RESOLVE_REMOTE_EP_ID", "off"),
        // A connect that fails is dialled again by the engine, which keeps the deadlines.
        (named(c"MAX_CONN_RETRIES", c"TCP_MAX_CONN_RETRIES"), "1"),
        // A connect to a filtered port would block for minutes, with the device's lock held.
        (named(c"CONN_NB", c"TCP_CONN_NB"), "y"),
    ];
    if SEGMENT_SIZES.iter().all(|name| env.get(name).is_none()) {
        // Long segments win much of the copy's cost back.
        overrides.push((named(c"TX_SEG_SIZE", c"TCP_TX_SEG_SIZE"), "256k"));
        overrides.push((named(c"RX_SEG_SIZE", c"TCP_RX_SEG_SIZE"), "256k"));
    }
    overrides
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_chooses_the_segments_and_nothing_that_would_abort() {
        let under = |name| for_tcp((1, 22), &Env::default().with(name, "4k"));
        let guards = [
            (c"ZCOPY_THRESH", "inf"),
            (c"RNDV_THRESH", "inf"),
            (c"KEEPALIVE_INTERVAL", "inf"),
            (c"RESOLVE_REMOTE_EP_ID", "off"),
            (c"TCP_MAX_CONN_RETRIES", "1"),
            (c"TCP_CONN_NB", "y"),
        ];
        let segments = [(c"TCP_TX_SEG_SIZE", "256k"), (c"TCP_RX_SEG_SIZE", "256k")];
        assert_eq!(under("UCX_ZCOPY_THRESH"), [&guards[..], &segments].concat());
        assert_eq!(under("UCX_TCP_CONN_NB"), [&guards[..], &segments].concat());
        assert_eq!(under("UCX_TCP_RX_SEG_SIZE"), guards);
    }
}
