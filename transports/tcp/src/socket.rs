//! A connected socket, and what the kernel can say about one.

use socket2::Socket;
use std::net::Shutdown;
use std::os::fd::RawFd;
use std::time::Duration;
use weft_core::{Result, error};

/// This many timeouts in a row take at least three seconds.
const HOPELESS_TIMEOUTS: u8 = 4;
const STATE_CLOSED: u8 = 7;

/// A connection that ends when this is dropped, even if a forked child, such as a data loader,
/// still holds its descriptor.
pub struct Connected {
    socket: Socket,
    owner: u32,
}

impl Connected {
    pub fn new(socket: Socket) -> Self {
        Self { socket, owner: std::process::id() }
    }
}

impl std::ops::Deref for Connected {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.socket
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        // The child, for its part, must not end its parent's connection.
        if self.owner == std::process::id() {
            // It fails only on a connection that has ended already.
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }
}

fn info(socket: RawFd) -> libc::tcp_info {
    // SAFETY: all zeroes are a valid `tcp_info`, and `len` keeps the kernel within it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let mut len = size_of_val(&info) as libc::socklen_t;
        libc::getsockopt(
            socket,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        );
        info
    }
}

pub fn round_trip(socket: RawFd) -> Duration {
    Duration::from_micros(info(socket).tcpi_rtt.into())
}

pub fn retransmits(socket: RawFd) -> u64 {
    info(socket).tcpi_total_retrans.into()
}

/// Whether a write would make progress, or fail.
pub fn is_writable(socket: RawFd) -> bool {
    let mut poll = libc::pollfd { fd: socket, events: libc::POLLOUT, revents: 0 };
    // SAFETY: the pointer is to one `pollfd`.
    unsafe { libc::poll(&mut poll, 1, 0) > 0 }
}

/// Whether the peer's kernel has yet to acknowledge something that was written.
pub fn is_unacknowledged(socket: RawFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request stores one `int`.
    unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &raw mut bytes) };
    bytes > 0
}

/// As [`is_unacknowledged`], but fails if those bytes will never arrive.
///
/// Nobody waits on a stream that has taken its last put, so its reset would go unseen. And a switch
/// or a firewall can drop one flow while the probe's gets through. A peer that has only stopped
/// reading closes its window, which causes no timeouts.
pub fn check_delivery(socket: RawFd) -> Result<bool> {
    let (unacknowledged, info) = (is_unacknowledged(socket), info(socket));
    if info.tcpi_state == STATE_CLOSED {
        return Err(error!(Remote, "a stream was reset"));
    }
    if info.tcpi_retransmits >= HOPELESS_TIMEOUTS {
        return Err(error!(Remote, "one stream gets no answer, although the path is up"));
    }
    Ok(unacknowledged)
}
