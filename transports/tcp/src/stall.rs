//! Finds one flow that makes no progress while its path is alive, as when a firewall forgets it or
//! a switch hashes it onto a dead link. The probe is another flow, and so sees nothing.

use crate::socket;
use socket2::{SockRef, TcpKeepalive};
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;
use weft_core::{Result, error};

const STATE_CLOSED: u8 = 7;

/// Watches what one socket sends.
#[derive(Clone, Copy, Default)]
pub struct SendWatch {
    /// Since when the kernel has been trying in vain, and how much was acknowledged then.
    stalled: Option<(Duration, u64)>,
}

impl SendWatch {
    /// Whether the peer's kernel has yet to acknowledge something. Fails if it never will.
    pub fn check(&mut self, socket: RawFd, now: Duration, patience: Duration) -> Result<bool> {
        let (is_unacknowledged, info) = (socket::unacknowledged(socket) > 0, socket::info(socket));
        // Nobody waits on a stream that has taken its last put, so its reset would go unseen.
        if info.tcpi_state == STATE_CLOSED {
            return Err(error!(Remote, "a stream was reset"));
        }
        // The kernel probes instead of retransmitting when the window is closed, and when this
        // host drops the packets. A peer that has only stopped reading answers every other probe.
        let is_retrying = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
        let same = self.stalled.filter(|&(_, acknowledged)| acknowledged == info.tcpi_bytes_acked);
        self.stalled = is_retrying.then(|| same.unwrap_or((now, info.tcpi_bytes_acked)));
        match self.stalled {
            Some((since, _)) if now > since + 2 * patience => {
                Err(error!(Remote, "one stream gets no answer, although the path is up"))
            }
            _ => Ok(is_unacknowledged),
        }
    }
}

/// Has the kernel check a socket on which puts or a first answer are awaited, or stop doing so.
///
/// A sender that faces a closed window probes it ever more rarely, up to minutes apart. This end
/// has nothing to send, so here keepalive works.
pub fn watch_arrivals(socket: RawFd, patience: Option<Duration>) -> Result<()> {
    const SECOND: Duration = Duration::from_secs(1);
    // SAFETY: the link that owns the socket is the caller.
    let socket = unsafe { BorrowedFd::borrow_raw(socket) };
    let socket = SockRef::from(&socket);
    let Some(patience) = patience else { return Ok(socket.set_keepalive(false)?) };
    let probes = (patience.as_secs() + 2).min(i8::MAX as u64) as u32;
    let keepalive = TcpKeepalive::new().with_time(SECOND).with_interval(SECOND);
    Ok(socket.set_tcp_keepalive(&keepalive.with_retries(probes))?)
}
