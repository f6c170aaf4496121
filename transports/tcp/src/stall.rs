//! Finds one flow that makes no progress while its path is alive, as when a firewall forgets it or
//! a switch hashes it onto a dead link. Pings take the control socket, and so see only that.

use crate::socket::SendStatus;
use std::time::Duration;
use weft_core::{Result, error};

/// The silence after which the kernel checks a data stream. A sender that faces a closed window
/// probes it ever more rarely, up to minutes apart. The receiver has nothing to send, so there
/// keepalive works.
pub const STREAM_KEEPALIVE: Duration = Duration::from_secs(1);

/// Watches what one socket sends.
#[derive(Clone, Copy, Default)]
pub struct SendWatch {
    /// Since when the kernel has been trying in vain, and how much was acknowledged then.
    stalled: Option<(Duration, u64)>,
}

impl SendWatch {
    /// Fails if the peer's kernel will never acknowledge what the socket holds.
    pub fn check(&mut self, status: &SendStatus, now: Duration, patience: Duration) -> Result<()> {
        let acknowledged = status.progress.acknowledged_bytes;
        let unchanged = self.stalled.filter(|&(_, before)| before == acknowledged);
        self.stalled = status.is_retrying.then(|| unchanged.unwrap_or((now, acknowledged)));
        match self.stalled {
            Some((since, _)) if now > since + 2 * patience => {
                Err(error!(Remote, "one stream gets no answer, although the path is up"))
            }
            _ => Ok(()),
        }
    }
}
