//! A connected socket, and what the kernel can say about one.

use socket2::{Domain, Socket, Type};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;
use weft_core::CloseOnFork;
use weft_core::{Error, error};

/// A socket that ends with this process, whatever children it has forked.
pub type Connected = CloseOnFork<Socket>;

pub fn open(domain: Domain) -> io::Result<Connected> {
    CloseOnFork::open(|| Socket::new(domain, Type::STREAM, None))
}

/// Explains a failed connect. Only a reset says that nobody listens: ICMP gives the same error
/// number, and comes from a firewall.
pub fn connect_error(socket: &Socket, cause: io::Error) -> Error {
    let icmp = || socket.recv_with_flags(&mut [], libc::MSG_ERRQUEUE | libc::MSG_DONTWAIT);
    if cause.kind() == io::ErrorKind::ConnectionRefused && icmp().is_ok() {
        return error!(Remote, "a firewall rejects it");
    }
    cause.into()
}

/// Ends the connection at once, and drops what it had queued.
pub fn reset(socket: &Socket) {
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; _] };
    // SAFETY: the pointer and length describe `nowhere`. Connecting to it resets the connection.
    unsafe { libc::connect(socket.as_raw_fd(), &nowhere, size_of_val(&nowhere) as _) };
}

/// Sends now any acknowledgement that the kernel would have delayed.
pub fn acknowledge(socket: &Socket) {
    // It fails only on a connection that has ended.
    let _ = socket.set_tcp_quickack(true);
}

pub fn info(socket: RawFd) -> libc::tcp_info {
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

/// The bytes that were written, and that the peer's kernel has yet to acknowledge.
pub fn unacknowledged(socket: RawFd) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request stores one `int`.
    unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &raw mut bytes) };
    bytes as u64
}

/// Whether a queue or a device below TCP still holds packets of `socket`.
pub fn has_packets_out(socket: RawFd) -> bool {
    const SO_MEMINFO: libc::c_int = 55;
    const WMEM_ALLOC: usize = 2;
    let mut counters = [0u32; WMEM_ALLOC + 1];
    let mut len = size_of_val(&counters) as libc::socklen_t;
    // SAFETY: `len` keeps the kernel within `counters`.
    unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            SO_MEMINFO,
            counters.as_mut_ptr().cast(),
            &mut len,
        )
    };
    counters[WMEM_ALLOC] > 0
}
