//! Makes the kernel drop packets that wait for a neighbour's hardware address.
//!
//! An interface that loses its carrier forgets those addresses. TCP's next packets then wait while
//! ARP or NDP asks again, 3 s by default, and keep any lent pages for as long. Flushing that queue
//! takes a privilege. But it is bounded and drops its oldest, so newer packets can displace them.

use crate::socket::has_packets_out;
use socket2::{Domain, Socket, Type};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

/// The queue holds `unres_qlen_bytes`, 208 KiB by default, and even an empty datagram counts for
/// more than half a KiB.
const MOST_DATAGRAMS: usize = 512;
const DISCARD_PORT: u16 = 9;

/// What chooses a connection's neighbour. A reset socket no longer knows it.
pub struct Flow {
    source: SocketAddr,
    destination: SocketAddr,
    device: Option<Vec<u8>>,
}

impl Flow {
    pub fn of(socket: &Socket) -> Option<Self> {
        Some(Self {
            source: socket.local_addr().ok()?.as_socket()?,
            destination: socket.peer_addr().ok()?.as_socket()?,
            device: socket.device().ok()?,
        })
    }

    /// Queues empty datagrams behind the packets of `socket`, until those are gone. If the link
    /// returns in time to carry them, they end at the neighbour.
    pub fn displace(mut self, socket: &Socket) -> io::Result<()> {
        let filler = Socket::new(Domain::for_address(self.source), Type::DGRAM, None)?;
        filler.set_nonblocking(true)?;
        filler.set_send_buffer_size(MOST_DATAGRAMS << 10)?;
        match self.source {
            SocketAddr::V4(_) => filler.set_ttl_v4(1)?,
            SocketAddr::V6(_) => filler.set_unicast_hops_v6(1)?,
        }
        if let Some(device) = &self.device {
            filler.bind_device(Some(device))?;
        }
        self.source.set_port(0);
        self.destination.set_port(DISCARD_PORT);
        filler.bind(&self.source.into())?;
        filler.connect(&self.destination.into())?;
        for _ in 0..MOST_DATAGRAMS {
            filler.send(&[])?;
            // A datagram that has left at once shows that nothing waits for this neighbour.
            if !has_packets_out(socket.as_raw_fd()) || !has_packets_out(filler.as_raw_fd()) {
                break;
            }
        }
        Ok(())
    }
}
