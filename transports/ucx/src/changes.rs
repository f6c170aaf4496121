//! The settings of UCX's that Weft changes in its own contexts. The user's always win.

use crate::api::Version;
use std::ffi::CStr;
use weft_core::Env;

/// A name for `ucp_config_modify`, and its value.
pub type Change = (&'static CStr, &'static str);

/// With these, every put is a read by the receiver's NIC, and none passes through a CUDA copy.
/// UCX would not read what is short enough to arrive within a completion.
pub const ZERO_COPY: [Change; 3] =
    [(c"RNDV_THRESH", "0"), (c"RNDV_SCHEME", "get_zcopy"), (c"IB_TX_INLINE_RESP", "0")];

/// Whether the user's own settings leave [`ZERO_COPY`] to us, or agree with it.
pub fn allows_zero_copy(env: &Env) -> bool {
    ZERO_COPY.iter().all(|(name, value)| {
        env.get(&format!("UCX_{}", name.to_string_lossy())).is_none_or(|theirs| theirs == *value)
    })
}

const SEGMENT_SIZES: [&str; 2] = ["UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"];

/// What both ends must have in common. UCX does not check that a segment fits its receiver.
pub fn dialect(over_tcp: bool, env: &Env) -> String {
    match SEGMENT_SIZES.iter().find(|name| env.get(name).is_some()) {
        Some(_) if over_tcp => "UCP with UCX_TCP_TX_SEG_SIZE or RX_SEG_SIZE set".into(),
        _ => "UCP".into(),
    }
}

/// What a device with only `tcp` needs.
pub fn for_tcp(version: Version, env: &Env) -> Vec<Change> {
    let named = |bare, prefixed| if version < (1, 17) { bare } else { prefixed };
    let changes: [(&[&str], Change); 4] = [
        // If a socket fails in the middle of a send that was not copied, UCX completes that send
        // twice, and a build with assertions aborts.
        (&["UCX_ZCOPY_THRESH"], (c"ZCOPY_THRESH", "inf")),
        // Long segments win much of that copy's cost back.
        (&SEGMENT_SIZES, (named(c"TX_SEG_SIZE", c"TCP_TX_SEG_SIZE"), "256k")),
        (&SEGMENT_SIZES, (named(c"RX_SEG_SIZE", c"TCP_RX_SEG_SIZE"), "256k")),
        // A connect to a filtered port would block for minutes, with the device's lock held.
        (&["UCX_TCP_CONN_NB"], (named(c"CONN_NB", c"TCP_CONN_NB"), "y")),
    ];
    let is_ours = |(names, _): &(&[&str], _)| names.iter().all(|name| env.get(name).is_none());
    changes.into_iter().filter(is_ours).map(|(_, change)| change).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_that_the_user_made_is_left_alone() {
        let under =
            |name| for_tcp((1, 22), &Env::default().with(name, "4k").with("UCX_TCP_CONN_NB", "n"));
        let segments = [(c"TCP_TX_SEG_SIZE", "256k"), (c"TCP_RX_SEG_SIZE", "256k")];
        assert_eq!(under("UCX_ZCOPY_THRESH"), segments);
        assert_eq!(under("UCX_TCP_RX_SEG_SIZE"), [(c"ZCOPY_THRESH", "inf")]);
    }
}
