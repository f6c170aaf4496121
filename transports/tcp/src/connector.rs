//! Opens the sockets of one link, all by the same way.

use crate::Tcp;
use crate::interfaces::Interface;
use crate::route;
use crate::settings::Settings;
use crate::socket::{self, Connected};
use crate::ways::Way;
use socket2::{SockAddr, Socket};
use std::io;
use std::sync::Arc;
use weft_core::DeviceId;
use weft_encryption::Key;

/// A [`Way`] in the terms of socket calls.
pub struct Target {
    pub peer: SockAddr,
    source: Option<SockAddr>,
    /// The interface that it is pinned to.
    pin: Option<String>,
}

impl Target {
    pub fn new(interface: &Interface, way: Way, port: u16) -> Self {
        Self {
            peer: interface.scoped(way.peer, port),
            source: way.source.map(|source| interface.scoped(source, 0)),
            pin: way.is_pinned.then(|| interface.kernel_name().into()),
        }
    }

    pub fn bind(&self, socket: &Socket) -> io::Result<()> {
        if let Some(interface) = &self.pin {
            match socket.bind_device(Some(interface.as_bytes())) {
                // Before Linux 5.7 this takes a privilege. The source address still guides policy
                // routes.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                other => other?,
            }
        }
        if let Some(source) = &self.source {
            // One local port may serve many peers. If that is refused, `bind` takes a port of its own.
            let _ = socket::set_option(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            socket.bind(source)?;
        }
        Ok(())
    }
}

pub struct Connector {
    pub settings: Arc<Settings>,
    pub key: Option<Key>,
    target: Target,
    /// The index of every interface that is a NIC.
    nics: Arc<[u32]>,
}

impl Connector {
    pub fn new(tcp: &Tcp, device: DeviceId, way: Way, port: u16) -> Self {
        Self {
            settings: Arc::clone(&tcp.settings),
            key: tcp.key.clone(),
            target: Target::new(&tcp.addressing.devices()[device], way, port),
            nics: Arc::clone(&tcp.nics),
        }
    }

    /// A socket that has started to connect to the peer's listener.
    pub fn connect(&self) -> io::Result<Connected> {
        let socket = socket::open(self.target.peer.domain())?;
        self.settings.prepare(&socket)?;
        self.target.bind(&socket)?;
        match socket.connect(&self.target.peer) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    }

    pub fn leaves_through_a_nic(&self, socket: &Socket) -> bool {
        let pinned = socket.device_index_v4().ok().flatten().map(u32::from);
        let routed = || {
            let source = socket.local_addr().ok()?.as_socket()?;
            route::outgoing_interface(source.ip(), self.target.peer.as_socket()?.ip())
        };
        !self.nics.is_empty() && pinned.or_else(routed).is_some_and(|it| self.nics.contains(&it))
    }
}
