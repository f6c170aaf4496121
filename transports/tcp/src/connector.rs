//! Opens the sockets of one link, all by the same way.

use crate::Tcp;
use crate::route;
use crate::settings::Settings;
use crate::socket::{self, Connected};
use socket2::{SockAddr, Socket};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use weft_core::DeviceId;

/// A pinned socket leaves through its own interface even where several share a subnet, and fails
/// when that interface does instead of wandering off along the default route.
struct Pin {
    interface: String,
    source: SockAddr,
}

pub struct Connector {
    pub settings: Arc<Settings>,
    peer: SockAddr,
    pin: Option<Pin>,
    /// The index of every interface that is a NIC.
    nics: Arc<[u32]>,
}

impl Connector {
    pub fn new(tcp: &Tcp, device: DeviceId, peer: SocketAddr, is_pinned: bool) -> Self {
        let interface = &tcp.interfaces[device];
        Self {
            settings: Arc::clone(&tcp.settings),
            peer: interface.scoped(peer.ip(), peer.port()),
            pin: is_pinned.then(|| Pin {
                interface: interface.kernel_name().into(),
                source: interface.scoped(interface.subnet().address, 0),
            }),
            nics: Arc::clone(&tcp.nics),
        }
    }

    pub fn is_pinned(&self) -> bool {
        self.pin.is_some()
    }

    /// A socket that has started to connect to the peer's listener.
    pub fn connect(&self) -> io::Result<Connected> {
        let socket = socket::open(self.peer.domain())?;
        self.settings.prepare(&socket)?;
        if let Some(Pin { interface, source }) = &self.pin {
            match socket.bind_device(Some(interface.as_bytes())) {
                // Before Linux 5.7 this takes a privilege. The source address still guides policy
                // routes.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                other => other?,
            }
            choose_port_at_connect(&socket);
            socket.bind(source)?;
        }
        match socket.connect(&self.peer) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    }

    pub fn leaves_through_a_nic(&self, socket: &Socket) -> bool {
        let pinned = socket.device_index_v4().ok().flatten().map(u32::from);
        let routed = || {
            let source = socket.local_addr().ok()?.as_socket()?;
            route::outgoing_interface(source.ip(), self.peer.as_socket()?.ip())
        };
        !self.nics.is_empty() && pinned.or_else(routed).is_some_and(|it| self.nics.contains(&it))
    }
}

/// Lets one local port serve many peers. If it is refused, `bind` takes a port of its own.
fn choose_port_at_connect(socket: &Socket) {
    let on: libc::c_int = 1;
    // SAFETY: the pointer and length describe `on`.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_IP,
            libc::IP_BIND_ADDRESS_NO_PORT,
            (&raw const on).cast(),
            size_of_val(&on) as _,
        );
    }
}
