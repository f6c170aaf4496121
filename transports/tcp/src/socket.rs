//! A connected socket, and what the kernel can say about one.

use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::net::{RecvFlags, recv};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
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

/// The same, and has it delay the next. That lasts until one has had to be sent for being overdue.
pub fn acknowledge_then_delay(socket: &Socket) {
    // The value 2 would do both, but only if an acknowledgement was due.
    acknowledge(socket);
    // It fails only on a connection that has ended.
    let _ = socket.set_tcp_quickack(false);
}

/// Has the kernel check the connection each second once it has been silent for `idle`, and end it
/// when that many `probes` in a row have had no answer.
pub fn keep_alive(socket: &Socket, idle: Duration, probes: u32) -> io::Result<()> {
    let keepalive = TcpKeepalive::new().with_time(idle).with_interval(Duration::from_secs(1));
    socket.set_tcp_keepalive(&keepalive.with_retries(probes))
}

/// Has the kernel wait `least` instead of 200 ms, besides a round trip, before it sends again a
/// packet of which it has no news. Kernels before 6.15 cannot.
pub fn set_least_timeout(socket: &Socket, least: Duration) -> io::Result<()> {
    const TCP_RTO_MIN_US: c_int = 45;
    set_option(socket, libc::IPPROTO_TCP, TCP_RTO_MIN_US, least.as_micros() as c_int)
}

/// For the integer options that no crate of ours wraps.
pub fn set_option(socket: &Socket, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let (pointer, len) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the pointer and length describe `value`.
    let status = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, len) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The kernel's account of a connection, and how many of its bytes this kernel has filled in.
fn info(socket: RawFd) -> (libc::tcp_info, usize) {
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
        (info, len as usize)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum ConnectionState {
    Open,
    ClosedByPeer,
    /// It was reset, or has timed out.
    Ended,
}

/// It changes whenever the peer's kernel acknowledges something new.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Progress {
    pub acknowledged_bytes: u64,
    /// The packets that have arrived beyond a gap.
    selectively_acknowledged: u32,
}

/// How the bytes that were written to a socket are faring.
pub struct SendStatus {
    pub state: ConnectionState,
    /// See [`unacknowledged`].
    pub unacknowledged: u64,
    pub progress: Progress,
    /// Bytes are waiting because the peer has no room for them.
    pub is_window_closed: bool,
    /// The kernel's last attempt to reach the peer had no answer.
    pub is_retrying: bool,
    /// It has ever sent a packet again.
    pub has_retransmitted: bool,
}

impl SendStatus {
    pub fn of(socket: &Socket) -> Self {
        const TCP_CLOSE: u8 = 7;
        const TCP_CLOSE_WAIT: u8 = 8;
        let unacknowledged = unacknowledged(socket.as_raw_fd());
        let (info, len) = info(socket.as_raw_fd());
        let is_window_closed = if len > std::mem::offset_of!(libc::tcp_info, tcpi_snd_wnd) {
            u64::from(info.tcpi_snd_wnd) < unacknowledged.min(info.tcpi_snd_mss.into())
        } else {
            // Before Linux 5.4 the window is not told, so it is blamed whenever nothing has left.
            unacknowledged > 0 && info.tcpi_unacked == 0
        };
        Self {
            state: match info.tcpi_state {
                TCP_CLOSE => ConnectionState::Ended,
                TCP_CLOSE_WAIT => ConnectionState::ClosedByPeer,
                _ => ConnectionState::Open,
            },
            unacknowledged,
            progress: Progress {
                acknowledged_bytes: info.tcpi_bytes_acked,
                selectively_acknowledged: info.tcpi_sacked,
            },
            is_window_closed,
            // The kernel probes instead of retransmitting when the window is closed, and when this
            // host drops the packets. A peer that has only stopped reading answers every other probe.
            is_retrying: info.tcpi_retransmits > 0 || info.tcpi_probes > 1,
            has_retransmitted: info.tcpi_total_retrans > 0,
        }
    }
}

/// The shortest round trip of the last few minutes, which leaves out the time in queues. Zero if
/// the kernel has measured none.
pub fn least_round_trip(socket: &Socket) -> Duration {
    let micros = info(socket.as_raw_fd()).0.tcpi_min_rtt;
    Duration::from_micros(if micros == u32::MAX { 0 } else { micros.into() })
}

/// What a socket has lately got from its path.
pub struct Pace {
    pub round_trip: Duration,
    /// Bytes are waiting that it has not yet sent once.
    pub has_backlog: bool,
}

impl Pace {
    pub fn of(socket: &Socket) -> Self {
        let (info, _) = info(socket.as_raw_fd());
        Self {
            round_trip: Duration::from_micros(info.tcpi_rtt.into()),
            has_backlog: info.tcpi_notsent_bytes > 0,
        }
    }
}

pub fn acknowledged_bytes(socket: &Socket) -> u64 {
    info(socket.as_raw_fd()).0.tcpi_bytes_acked
}

pub fn retransmits(socket: RawFd) -> u64 {
    info(socket).0.tcpi_total_retrans.into()
}

/// What an epoll set reports `socket` by: its descriptor.
pub fn token(socket: &Socket) -> epoll::EventData {
    epoll::EventData::new_u64(socket.as_raw_fd() as u64)
}

/// The token of one ready member of `set`. With no `timeout`, it sleeps until there is one.
#[inline]
pub fn next_ready(set: &OwnedFd, timeout: Option<&Timespec>) -> Option<u64> {
    let mut room = [MaybeUninit::uninit()];
    let (events, _) = epoll::wait(set, &mut room, timeout).ok()?;
    events.first().map(|event| event.data.u64())
}

/// Whether a write would make progress, or fail.
pub fn is_writable(socket: &Socket) -> bool {
    let mut wanted = [PollFd::new(socket, PollFlags::OUT)];
    poll(&mut wanted, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// Whether the peer has closed the connection in good order, and all that it sent has been read.
pub fn has_read_to_end(socket: &Socket) -> bool {
    matches!(recv(socket, &mut [0u8], RecvFlags::PEEK | RecvFlags::DONTWAIT), Ok((0, _)))
}

/// The bytes that were written, and that the peer's kernel has yet to acknowledge.
pub fn unacknowledged(socket: RawFd) -> u64 {
    let mut bytes: c_int = 0;
    // SAFETY: this request stores one `int`.
    unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &raw mut bytes) };
    bytes as u64
}

/// The memory of the packets of `socket` that a queue or a device below TCP still holds.
fn bytes_below_tcp(socket: RawFd) -> u32 {
    const SO_MEMINFO: c_int = 55;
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
    counters[WMEM_ALLOC]
}

/// Whether a queue or a device below TCP still holds packets of `socket`.
pub fn has_packets_out(socket: RawFd) -> bool {
    bytes_below_tcp(socket) > 0
}

/// The bytes that wait for the network, and not for the peer to read.
pub fn queued_for_network(socket: &Socket) -> u64 {
    /// A NIC reports packets sent only some time after they have left. With a shorter round trip
    /// than this, that is all that the bytes below TCP show.
    const QUEUED_ROUND_TRIP_MICROS: u32 = 200;
    let fd = socket.as_raw_fd();
    let unacknowledged = unacknowledged(fd);
    if unacknowledged == 0 {
        return 0;
    }
    let (info, len) = info(fd);
    let unsent = u64::from(info.tcpi_notsent_bytes);
    let in_flight = unacknowledged.saturating_sub(unsent);
    let allowed = if len > std::mem::offset_of!(libc::tcp_info, tcpi_snd_wnd) {
        u64::from(info.tcpi_snd_wnd).saturating_sub(in_flight)
    } else if in_flight > 0 {
        unsent
    } else {
        0
    };
    let has_queued = info.tcpi_rtt >= QUEUED_ROUND_TRIP_MICROS;
    unsent.min(allowed) + if has_queued { bytes_below_tcp(fd).into() } else { 0 }
}
