use crate::preamble::MAX_STREAMS;
use socket2::{Domain, Socket, Type};
use std::fs;
use std::net::IpAddr;
use std::time::Duration;
use weft_core::fabric::LONG_PATH;
use weft_core::settings::{Bytes, Count, NameFilter, PortRange, Value};
use weft_core::{Result, error, settings};

/// The keepalives that may go unanswered after the patience is over.
const EXTRA_PROBES: u64 = 2;
/// Most streams of a long path stand idle, while the others overflow its queue. With a tenth of the
/// packets lost, three probes in a row are lost several times a minute.
const EXTRA_PROBES_ON_A_LONG_PATH: u64 = 8;
/// Linux lets a socket have about 3 MB in flight, so a stream for each such share of the round trip
/// fills 10 Gbit/s.
const ROUND_TRIP_FOR_A_STREAM: Duration = Duration::from_micros(2500);
/// A lost packet and a lost repeat of it are answered after about this many round trips.
const ROUND_TRIPS_TO_RECOVER: u32 = 4;

/// A socket buffer size, or NCCL's -1 for "leave it to the kernel".
#[derive(Clone, Copy)]
pub struct BufferSize(pub Option<usize>);

type SomeBufferSize = Bytes<0, { 1 << 30 }>;

impl Value for BufferSize {
    fn parse(text: &str) -> Option<Self> {
        let size = Option::<SomeBufferSize>::parse(if text == "-1" { "auto" } else { text })?;
        Some(Self(size.map(|bytes| bytes.0).filter(|&bytes| bytes > 0)))
    }

    fn expected() -> String {
        Option::<SomeBufferSize>::expected()
    }
}

settings! {
    pub struct Settings {
        /// The interfaces to use. Unset, Weft takes the first group that has any: `ib*`; those on
        /// the subnet of `NCCL_COMM_ID`; ordinary ones and link-local cables; other link-local ones;
        /// container bridges; loopback. A list after `^` leaves the last three for last too.
        interfaces: Option<NameFilter> = ("NCCL_SOCKET_IFNAME", ""),
        /// `AF_INET` or `AF_INET6` allows only that family. Otherwise both are tried, IPv4 first.
        family: Option<String> = ("NCCL_SOCKET_FAMILY", ""),
        /// Each socket's send buffer. Setting it turns the kernel's own sizing off.
        send_buffer: BufferSize = ("NCCL_SOCKET_SNDBUF", "auto"),
        /// Each socket's receive buffer. Setting it turns the kernel's own sizing off.
        receive_buffer: BufferSize = ("NCCL_SOCKET_RCVBUF", "auto"),
        /// The ports to listen on. Each process takes one for each device, or up to two with verbs.
        /// NCCL's own bootstrap and proxy ports are outside a plugin's control.
        ports: Option<PortRange> = ("WEFT_TCP_PORTS", "auto"),
        /// The address that peers should dial, for a host behind NAT or a relay that forwards the
        /// same port numbers.
        advertise: Option<IpAddr> = ("WEFT_TCP_ADVERTISE", "auto"),
        /// The threads that move large messages, shared by all connections. `auto` follows the
        /// cores that this rank may use; with one, the calling thread moves everything.
        workers: Option<Count<0, 64>> = ("WEFT_TCP_WORKERS", "auto"),
        /// The data streams that a link opens while large messages flow. `auto` is two for each
        /// worker, from 1 to 8, or one for each 2.5 ms of the round trip if that is more. More help
        /// on paths with a limit for each flow.
        /// Near the limit on descriptors, fewer or none are opened.
        streams: Option<Count<0, MAX_STREAMS>> = ("WEFT_TCP_STREAMS", "auto"),
        /// The size of the pieces into which a large message is cut.
        chunk: Option<Bytes<4096, { 1 << 30 }>> = ("WEFT_TCP_CHUNK", "auto"),
        /// Messages up to this size are copied and sent at once, with no wait for the receiver.
        /// `auto` is 16 KiB, and 32 KiB where a put would gain nothing from rails or compression.
        eager_limit: Option<Bytes<0, 65536>> = ("WEFT_TCP_EAGER_LIMIT", "auto"),
        /// Pieces up to this size are copied to the control socket, by the calling thread. `auto`
        /// is 32 KiB, or 16 KiB while pieces come often enough to keep the workers awake.
        inline_limit: Option<Bytes<0, { 1 << 30 }>> = ("WEFT_TCP_INLINE_LIMIT", "auto"),
        /// Streams hand the kernel references to a message's pages instead of a copy. They copy
        /// with a key, where the kernel or the memory does not allow that, on a round trip of 2 ms or more, and
        /// on a path where Weft could not tell when the pages are free again, such as from a
        /// container's veth to another host.
        zero_copy: bool = ("WEFT_TCP_ZERO_COPY", "on"),
        /// Compresses tensors over TCP, without loss. `auto` does so while the network and not the
        /// CPU limits a link, and never with a key. `on` does so whenever the data shrinks.
        compression: Option<bool> = ("WEFT_COMPRESSION", "auto"),
        /// Sends a CRC-32C with every payload and note over TCP. Bytes that fail it are sent again.
        /// With a key, authentication takes its place.
        checksum: bool = ("WEFT_CHECKSUM", "on"),
        /// The congestion control algorithm. `auto` keeps the system's, except that on a round trip
        /// under 2 ms it replaces BBR, whose pacing delays every burst, with CUBIC.
        congestion: Option<String> = ("WEFT_TCP_CONGESTION", "auto"),
        /// How long an idle worker polls before it sleeps. While the network is the limit, it polls for an
        /// eighth of that, or leaves the work to the calling thread.
        spin: Duration = ("WEFT_TCP_SPIN", "200us"),
        /// How long the peer's kernel may acknowledge nothing before its path counts as dead and
        /// traffic moves to another. Four round trips are added, and an idle link waits about 4 s
        /// more, or 10 s on a long path. Raise it on paths that stall for longer.
        patience: Duration = ("WEFT_TCP_PATIENCE", "1.2s"),
    }
}

impl Settings {
    pub fn longest_eager(&self) -> usize {
        self.eager_limit.map_or(32 << 10, |bytes| bytes.0)
    }

    /// Fails now, and not at the first connect, if the kernel refuses a setting.
    pub fn try_out(&self) -> Result<()> {
        let Some(name) = &self.congestion else { return Ok(()) };
        self.prepare(&Socket::new(Domain::IPV4, Type::STREAM, None)?).map_err(|cause| {
            let allowed = fs::read_to_string("/proc/sys/net/ipv4/tcp_allowed_congestion_control");
            let allowed = allowed.unwrap_or_default().trim().replace(' ', ", ");
            error!(Usage, "WEFT_TCP_CONGESTION={name} is refused ({cause}): expected auto, or one of {allowed}")
        })
    }

    /// How many streams a link opens, where a short path would get `usual`.
    pub fn streams_for(&self, round_trip: Duration, usual: usize) -> usize {
        if self.streams.is_some() || usual == 0 {
            return usual;
        }
        let to_fill = round_trip.as_micros() / ROUND_TRIP_FOR_A_STREAM.as_micros();
        usual.max(to_fill.min(MAX_STREAMS as u128) as usize)
    }

    pub fn patience_for(&self, round_trip: Duration) -> Duration {
        self.patience + ROUND_TRIPS_TO_RECOVER * round_trip
    }

    /// How many keepalives in a row may go unanswered, one each second.
    pub fn keepalive_probes_for(&self, round_trip: Duration) -> u32 {
        let extra = if round_trip < LONG_PATH { EXTRA_PROBES } else { EXTRA_PROBES_ON_A_LONG_PATH };
        (self.patience_for(round_trip).as_secs() + extra).min(i8::MAX as u64) as u32
    }

    /// Gives a connected socket the algorithm for its link's least `round_trip`. That is the system's
    /// on a long path, where BBR's tolerance of loss matters more than its pacing.
    ///
    /// A socket's own first round trips may have met a queue, so they do not tell.
    pub fn suit_path(&self, socket: &Socket, round_trip: Duration) {
        if self.congestion.is_some() {
            return;
        }
        if round_trip < LONG_PATH {
            replace_bbr(socket);
        } else if let Ok(system) =
            Socket::new(Domain::IPV4, Type::STREAM, None).and_then(|new| new.tcp_congestion())
        {
            // A socket that cannot change still works.
            let _ = socket.set_tcp_congestion(&system);
        }
    }

    /// Applies what every socket of ours has, before it connects or listens.
    pub fn prepare(&self, socket: &Socket) -> std::io::Result<()> {
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        match &self.congestion {
            Some(name) => socket.set_tcp_congestion(name.to_ascii_lowercase().as_bytes())?,
            None => replace_bbr(socket),
        }
        self.send_buffer.0.map_or(Ok(()), |bytes| socket.set_send_buffer_size(bytes))?;
        self.receive_buffer.0.map_or(Ok(()), |bytes| socket.set_recv_buffer_size(bytes))
    }
}

fn replace_bbr(socket: &Socket) {
    if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        // Where it is not allowed, BBR stays.
        let _ = socket.set_tcp_congestion(b"cubic");
    }
}
