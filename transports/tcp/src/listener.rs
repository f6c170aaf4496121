//! One port that takes every link of a device. Any number of handshakes proceed side by side, so
//! a stranger delays nobody.

use crate::interfaces::Interface;
use crate::lending::{Location, Proof, Revocation};
use crate::link::Sockets;
use crate::preamble::Preamble;
use crate::probe::Probe;
use crate::settings::Settings;
use crate::socket::{self, Connected};
use socket2::{Domain, Socket};
use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use weft_core::CloseOnFork;
use weft_core::{Result, error, info};

/// Past any of these limits the oldest is dropped. A real peer dials again.
const MAX_SILENT: usize = 256;
const MAX_INCOMPLETE: usize = 256;
const MAX_IDLE_PROBES: usize = 256;
const DEADLINE: Duration = Duration::from_secs(10);
/// The sockets taken in one poll, so that a flood cannot hold up the caller.
const ACCEPT_BATCH: usize = 64;

/// A socket whose preamble has not all come.
struct Silent {
    socket: Connected,
    preamble: [u8; Preamble::LEN],
    filled: usize,
    since: Instant,
}

/// A link with sockets still to come.
struct Incomplete {
    link: u128,
    probe: u64,
    page: Option<Location>,
    sockets: Vec<Option<Connected>>,
    since: Instant,
}

/// Accepts links on one interface.
pub struct Listener {
    sockets: Vec<CloseOnFork<Socket>>,
    silent: VecDeque<Silent>,
    incomplete: VecDeque<Incomplete>,
    /// Each probe, and when a link last held it.
    probes: HashMap<u64, (Arc<Probe>, Instant)>,
    polled: Vec<libc::pollfd>,
    swept: Instant,
    probes_when_swept: usize,
    strangers: u64,
}

impl Listener {
    pub fn open(interface: &Interface, settings: &Settings) -> Result<(Self, SocketAddr)> {
        let mut ports = settings.ports.map_or(0..=0, |range| range.first..=range.last);
        let in_use =
            |outcome: &io::Result<_>| matches!(outcome, Err(e) if e.kind() == ErrorKind::AddrInUse);
        let attempt = ports
            .by_ref()
            .map(|port| listen(interface, settings, port, false))
            .find(|o| !in_use(o));
        let socket = attempt.ok_or_else(|| match settings.ports {
            Some(range) => error!(System, "every port of WEFT_TCP_PORTS={}-{} is taken; allow one for each rank and interface", range.first, range.last),
            None => error!(System, "no port is free; widen net.ipv4.ip_local_port_range or set WEFT_TCP_PORTS"),
        })??;
        let address = socket.local_addr()?.as_socket().expect("the socket is an IP socket");
        let mut sockets = vec![socket];
        if interface.shares_subnet {
            // A pinned caller needs its replies through this interface, and a pinned listener
            // refuses all other callers, so the port gets one socket of each kind. The first was
            // bound without sharing, which keeps other processes off the port.
            sockets[0].set_reuse_port(true)?;
            match listen(interface, settings, address.port(), true) {
                Ok(pinned) => sockets.push(pinned),
                Err(error) => {
                    info!("replies from {} follow the routing table: {error}", interface.name)
                }
            }
        }
        let listener = Self {
            sockets,
            silent: VecDeque::new(),
            incomplete: VecDeque::new(),
            probes: HashMap::new(),
            polled: Vec::new(),
            swept: Instant::now(),
            probes_when_swept: 0,
            strangers: 0,
        };
        Ok((listener, address))
    }

    /// The sockets of a link, once they have all come.
    pub fn poll(&mut self, settings: &Settings) -> Result<Option<Sockets>> {
        if let Some(link) = self.take_complete() {
            return Ok(Some(link));
        }
        self.sweep();
        let waiting = self.sockets.iter().chain(self.silent.iter().map(|silent| &silent.socket));
        self.polled.clear();
        self.polled.extend(waiting.map(|s| libc::pollfd {
            fd: s.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        }));
        // SAFETY: the pointer and count describe `polled`.
        if unsafe { libc::poll(self.polled.as_mut_ptr(), self.polled.len() as _, 0) } <= 0 {
            return Ok(None);
        }
        for index in self.sockets.len()..self.polled.len() {
            let silent = self.silent.pop_front().expect("each was polled");
            match self.polled[index].revents {
                0 => self.silent.push_back(silent),
                _ => self.hear(silent, settings),
            }
        }
        for index in 0..self.sockets.len() {
            if self.polled[index].revents != 0 {
                self.accept(index, settings)?;
            }
        }
        Ok(self.take_complete())
    }

    fn accept(&mut self, index: usize, settings: &Settings) -> Result<()> {
        for _ in 0..ACCEPT_BATCH {
            let accept = || self.sockets[index].accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
            match CloseOnFork::open(|| accept().map(|(socket, _)| socket)) {
                // It inherits the listener's options.
                Ok(socket) => {
                    self.hear(
                        Silent { socket, preamble: [0; _], filled: 0, since: Instant::now() },
                        settings,
                    );
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    // A stranger's descriptor is better spent on the next caller.
                    self.silent.pop_front().ok_or(error)?;
                    self.count_stranger();
                }
                // The caller went away, or its network did.
                Err(_) => self.count_stranger(),
            }
        }
        Ok(())
    }

    fn hear(&mut self, mut silent: Silent, settings: &Settings) {
        match (&*silent.socket).read(&mut silent.preamble[silent.filled..]) {
            Ok(len @ 1..) => silent.filled += len,
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => return self.count_stranger(),
        }
        if silent.filled < Preamble::LEN
            && Preamble::may_begin_with(&silent.preamble[..silent.filled])
        {
            if self.silent.len() >= MAX_SILENT {
                self.silent.pop_front();
                self.count_stranger();
            }
            return self.silent.push_back(silent);
        }
        match Preamble::decode(&silent.preamble) {
            Some(Preamble::Probe { probe: id }) => {
                let probe = Arc::new(Probe::new(id, silent.socket, true, settings.patience));
                self.probes.entry(id).or_insert((probe, Instant::now()));
            }
            Some(Preamble::Member { probe, link, position, sockets, page }) => {
                let known = self.incomplete.iter().rposition(|incomplete| incomplete.link == link);
                if known.is_none() {
                    if self.incomplete.len() >= MAX_INCOMPLETE {
                        self.incomplete.pop_front();
                    }
                    let sockets = (0..sockets).map(|_| None).collect();
                    self.incomplete.push_back(Incomplete {
                        link,
                        probe,
                        page,
                        sockets,
                        since: Instant::now(),
                    });
                }
                let index = known.unwrap_or(self.incomplete.len() - 1);
                match self.incomplete[index].sockets.get_mut(usize::from(position)) {
                    Some(place @ None) => *place = Some(silent.socket),
                    _ => self.count_stranger(),
                }
            }
            None => self.count_stranger(),
        }
    }

    fn take_complete(&mut self) -> Option<Sockets> {
        let complete = |link: &Incomplete| {
            link.sockets.iter().all(Option::is_some) && self.probes.contains_key(&link.probe)
        };
        let link = self.incomplete.remove(self.incomplete.iter().position(complete)?)?;
        let mut sockets = link.sockets.into_iter().flatten();
        let probe = Arc::clone(&self.probes[&link.probe].0);
        let page = link.page.and_then(|location| Revocation::find(link.link, location));
        let proof = page.map_or(Proof::None, Proof::SharedPage);
        let (control, streams) = (sockets.next()?, sockets.collect());
        Some(Sockets { control, streams, probe, proof, page_file: None })
    }

    /// Drops what has outstayed its deadline, and the probes too many that no link uses.
    fn sweep(&mut self) {
        let now = Instant::now();
        let flooded = self.probes.len() >= self.probes_when_swept + ACCEPT_BATCH;
        if now < self.swept + Duration::from_millis(100) && !flooded {
            return;
        }
        self.swept = now;
        while self.silent.pop_front_if(|silent| now > silent.since + DEADLINE).is_some() {
            self.count_stranger();
        }
        self.incomplete.retain(|incomplete| now <= incomplete.since + DEADLINE);
        self.probes.retain(|id, (probe, held)| {
            if Arc::strong_count(probe) > 1 || self.incomplete.iter().any(|link| link.probe == *id)
            {
                *held = now;
                return true;
            }
            now <= *held + DEADLINE && probe.is_reusable()
        });
        if self.probes.len() > MAX_IDLE_PROBES {
            let idle = self.probes.iter().filter(|(_, (_, held))| *held < now);
            let mut idle: Vec<_> = idle.map(|(&id, &(_, held))| (held, id)).collect();
            idle.sort_unstable();
            idle.iter().rev().skip(MAX_IDLE_PROBES).for_each(|(_, id)| _ = self.probes.remove(id));
        }
        self.probes_when_swept = self.probes.len();
    }

    fn count_stranger(&mut self) {
        self.strangers += 1;
        if self.strangers.is_power_of_two() {
            info!("connections from strangers dropped so far on one port: {}", self.strangers);
        }
    }
}

fn listen(
    interface: &Interface,
    settings: &Settings,
    port: u16,
    pinned: bool,
) -> io::Result<CloseOnFork<Socket>> {
    let address = interface.scoped(interface.subnet().address, port);
    let socket = socket::open(Domain::from(i32::from(address.family())))?;
    settings.prepare(&socket)?;
    // An interface that has lost its address is then used again as soon as that is back.
    socket.set_freebind_v4(true)?;
    // A port in a narrow range must be usable while an earlier job's connections wind down.
    socket.set_reuse_address(port != 0)?;
    if pinned {
        socket.set_reuse_port(true)?;
        socket.bind_device(Some(interface.kernel_name().as_bytes()))?;
    }
    socket.bind(&address)?;
    // The kernel lowers this to net.core.somaxconn.
    socket.listen(i32::MAX)?;
    Ok(socket)
}
