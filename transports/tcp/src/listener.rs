//! One port that takes every link of a device, and the sockets that join those links later. Any
//! number of handshakes proceed side by side, so a stranger delays nobody.

use crate::addressing::{Addressing, Binding};
use crate::preamble::{Greeting, LinkId, Preamble, Verdict};
use crate::settings::Settings;
use crate::socket::{self, Connected, next_ready, token};
use crate::streams::{Arrival, Arrivals};
use crate::wire::Wire;
use rustix::event::{Timespec, epoll};
use socket2::{Domain, Socket};
use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use weft_core::{AcceptQueue, CloseOnFork, Result, descriptors_are_scarce, error, info, warn};
use weft_encryption::{Key, Refusal};

/// Past either limit the oldest is dropped. A real peer dials again.
const MAX_SILENT: usize = 256;
const MAX_PROBES: usize = 256;
const SILENT_DEADLINE: Duration = Duration::from_secs(10);
/// A link needs a probe connection only while this process does not read, and opens another if
/// it outlasts this one.
const PROBE_DEADLINE: Duration = Duration::from_secs(600);
/// The sockets served in one poll, so that a flood cannot hold up the caller.
const POLL_BATCH: usize = 64;
/// How long callers are left in the backlog when the process has no descriptor for them.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// The kernel finds a port that is free on one address, and the device's others need it too.
const RANDOM_PORT_TRIES: usize = 8;

/// A socket whose greeting has not all come.
struct Silent {
    socket: Connected,
    greeting: [u8; Greeting::LEN],
    filled: usize,
}

impl Silent {
    /// `None` while more is to come.
    fn read_greeting(&mut self, key: Option<&Key>) -> Option<Verdict> {
        match (&*self.socket).read(&mut self.greeting[self.filled..]) {
            Ok(len @ 1..) => self.filled += len,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return Some(Verdict::Stranger),
        }
        if self.filled == Greeting::LEN {
            return Some(Greeting::answer(&self.greeting, key, &self.socket));
        }
        (!Greeting::may_begin_with(&self.greeting[..self.filled])).then_some(Verdict::Stranger)
    }
}

/// The accepted end of a [probe connection](crate::path_watch). The kernel does the answering.
struct Probe {
    socket: Connected,
    link: Weak<Arrivals>,
}

impl Probe {
    /// Discards the peer's pings. Returns whether the connection is still open.
    fn drain(&self) -> bool {
        match (&*self.socket).read(&mut [0; 1024]) {
            Ok(len) => len > 0,
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        }
    }
}

/// The control socket of a new link.
pub struct Accepted {
    pub control: Connected,
    pub wire: Wire,
    pub link: LinkId,
    /// The listener puts the link's streams here for as long as the link keeps it.
    pub arrivals: Arc<Arrivals>,
}

/// Accepts links on the addresses of one device.
pub struct Listener {
    /// Watches `listening`, `silent` and `probes`. An event's data is the socket's descriptor.
    epoll: CloseOnFork<OwnedFd>,
    listening: Vec<CloseOnFork<Socket>>,
    /// While it is set, `listening` is not watched.
    paused_until: Option<Instant>,
    silent: AcceptQueue<Silent>,
    probes: AcceptQueue<Probe>,
    links: HashMap<LinkId, Weak<Arrivals>>,
    key: Option<Key>,
    strangers: u64,
    refusals: u64,
}

impl Listener {
    /// Returns the port too. Of `bindings`, it keeps the first and all others that it could bind.
    pub fn open(
        addressing: &Addressing,
        bindings: &mut Vec<Binding<'_>>,
        settings: &Settings,
        key: Option<Key>,
    ) -> Result<(Self, u16)> {
        let (mut sockets, port) = listen_on_a_free_port(bindings, settings)?;
        for (index, binding) in bindings.iter().enumerate() {
            if addressing.needs_pinned_replies(binding) {
                // A pinned caller needs its replies through this interface, and a pinned listener
                // refuses all other callers, so the port gets one socket of each kind. The first was
                // bound without sharing, which keeps other processes off the port.
                sockets[index].set_reuse_port(true)?;
                match listen(binding, settings, port, true) {
                    Ok(pinned) => sockets.push(pinned),
                    Err(error) => {
                        let name = &binding.interface.name;
                        info!("replies from {name} follow the routing table: {error}");
                    }
                }
            }
        }
        let listener = Self {
            epoll: CloseOnFork::open(|| Ok(epoll::create(epoll::CreateFlags::CLOEXEC)?))?,
            listening: sockets,
            paused_until: None,
            silent: AcceptQueue::new(MAX_SILENT, SILENT_DEADLINE),
            probes: AcceptQueue::new(MAX_PROBES, PROBE_DEADLINE),
            links: HashMap::new(),
            key,
            strangers: 0,
            refusals: 0,
        };
        listener.listening.iter().try_for_each(|socket| listener.watch(socket))?;
        Ok((listener, port))
    }

    /// It is readable while [`poll`](Self::poll) has work.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Serves the sockets that are ready, until one of them opens a link.
    pub fn poll(&mut self) -> Result<Option<Accepted>> {
        let now = Instant::now();
        self.run_timers(now)?;
        for _ in 0..POLL_BATCH {
            let Some(ready) = next_ready(&self.epoll, Some(&Timespec::default())) else { break };
            if let Some(accepted) = self.serve(ready as RawFd, now)? {
                return Ok(Some(accepted));
            }
        }
        Ok(None)
    }

    fn run_timers(&mut self, now: Instant) -> io::Result<()> {
        for _ in 0..self.silent.expire(now) {
            self.count_stranger();
        }
        self.probes.expire(now);
        self.probes.advance_each(|probe| (probe.link.strong_count() > 0).then_some(probe));
        if self.paused_until.take_if(|until| now >= *until).is_some() {
            self.set_listening_events(epoll::EventFlags::IN)?;
        }
        Ok(())
    }

    fn watch(&self, socket: &Socket) -> io::Result<()> {
        Ok(epoll::add(&*self.epoll, socket, token(socket), epoll::EventFlags::IN)?)
    }

    fn set_listening_events(&self, events: epoll::EventFlags) -> io::Result<()> {
        for socket in &self.listening {
            epoll::modify(&*self.epoll, &**socket, token(socket), events)?;
        }
        Ok(())
    }

    fn serve(&mut self, ready: RawFd, now: Instant) -> Result<Option<Accepted>> {
        if let Some(index) = self.listening.iter().position(|socket| socket.as_raw_fd() == ready) {
            return self.accept(index, now);
        }
        let is_ready = |silent: &mut Silent| silent.socket.as_raw_fd() == ready;
        // It is read in its place, so that a trickle of bytes cannot move its deadline.
        let key = self.key.as_ref();
        let verdict =
            self.silent.iter_mut().find_map(|it| is_ready(it).then(|| it.read_greeting(key)));
        if let Some(verdict) = verdict.flatten()
            && let Some(Silent { socket, .. }) = self.silent.take_first(is_ready)
        {
            epoll::delete(&*self.epoll, &*socket).map_err(io::Error::from)?;
            return Ok(self.dispatch(socket, verdict, now));
        }
        self.probes.take_first(|probe| probe.socket.as_raw_fd() == ready && !probe.drain());
        Ok(None)
    }

    fn accept(&mut self, index: usize, now: Instant) -> Result<Option<Accepted>> {
        let accept = || self.listening[index].accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        match CloseOnFork::open(|| accept().map(|(socket, _)| socket)) {
            // It inherits the listener's options.
            Ok(socket) => {
                let mut silent = Silent { socket, greeting: [0; _], filled: 0 };
                if let Some(verdict) = silent.read_greeting(self.key.as_ref()) {
                    return Ok(self.dispatch(silent.socket, verdict, now));
                }
                if self.watch(&silent.socket).is_err() || self.silent.push(silent, now).is_some() {
                    self.count_stranger();
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                // A stranger's descriptor is better spent on the next caller.
                if self.silent.pop_oldest().is_none() {
                    // The caller stays in the backlog, and would keep the engine's thread awake.
                    self.paused_until = Some(now + ACCEPT_PAUSE);
                    self.set_listening_events(epoll::EventFlags::empty())?;
                    return Err(error.into());
                }
                self.count_stranger();
            }
            // The caller went away, or its network did.
            Err(_) => self.count_stranger(),
        }
        Ok(None)
    }

    /// Puts `socket` to the use that its preamble names. A stranger has none.
    fn dispatch(&mut self, socket: Connected, verdict: Verdict, now: Instant) -> Option<Accepted> {
        let open_link = |link| self.links.get(&link).and_then(Weak::upgrade);
        match verdict {
            Verdict::Admitted(Preamble::Control { link }, wire) if open_link(link).is_none() => {
                return Some(Accepted {
                    control: socket,
                    wire,
                    link,
                    arrivals: self.register(link),
                });
            }
            Verdict::Admitted(Preamble::Stream { link, streams, page }, wire) => {
                // One that waited in the backlog may have been given up, and its link be quiet.
                if let Some(arrivals) = open_link(link)
                    && !socket::has_read_to_end(&socket)
                    && !descriptors_are_scarce()
                {
                    arrivals.add(Arrival { socket, wire, streams: streams.into(), page });
                }
            }
            Verdict::Admitted(Preamble::Probe { link }, _) => {
                if let Some(arrivals) = open_link(link)
                    && self.watch(&socket).is_ok()
                {
                    self.probes.push(Probe { socket, link: Arc::downgrade(&arrivals) }, now);
                }
            }
            Verdict::Refused(refusal) => self.warn_of_refusal(&socket, refusal),
            Verdict::Admitted(Preamble::Control { .. }, _) | Verdict::Stranger => {
                self.count_stranger()
            }
        }
        None
    }

    fn register(&mut self, link: LinkId) -> Arc<Arrivals> {
        // Closed links go before the table would grow.
        if self.links.len() == self.links.capacity() {
            self.links.retain(|_, arrivals| arrivals.strong_count() > 0);
        }
        let arrivals = Arc::default();
        self.links.insert(link, Arc::downgrade(&arrivals));
        arrivals
    }

    /// Anyone can cause a refusal, so this warns ever more rarely.
    fn warn_of_refusal(&mut self, socket: &Socket, refusal: Refusal) {
        self.refusals += 1;
        if self.refusals == 100u64.pow(self.refusals.ilog(100)) {
            let address = socket.peer_addr().ok().and_then(|address| address.as_socket());
            let caller = address.map_or("a host that has left".into(), |it| it.ip().to_string());
            warn!("refused a call from {caller}: {}", refusal.for_listener());
        }
    }

    fn count_stranger(&mut self) {
        self.strangers += 1;
        if self.strangers.is_power_of_two() {
            info!("connections from strangers dropped so far on one port: {}", self.strangers);
        }
    }
}

/// One socket for each of the `bindings` that it keeps, and their port.
fn listen_on_a_free_port(
    bindings: &mut Vec<Binding<'_>>,
    settings: &Settings,
) -> Result<(Vec<CloseOnFork<Socket>>, u16)> {
    let ports: Vec<_> = match settings.ports {
        Some(range) => (range.first..=range.last).collect(),
        None => vec![0; RANDOM_PORT_TRIES],
    };
    // A port that is free on every address is best, and one that is free on the first will do.
    for needs_all in [true, false] {
        'ports: for &port in &ports {
            let first = match listen(&bindings[0], settings, port, false) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => continue,
                outcome => outcome?,
            };
            let port = first.local_addr()?.as_socket().expect("it is an IP socket").port();
            let (mut sockets, mut bound) = (vec![first], vec![bindings[0]]);
            for binding in &bindings[1..] {
                match listen(binding, settings, port, false) {
                    Ok(socket) => {
                        sockets.push(socket);
                        bound.push(*binding);
                    }
                    Err(error) if error.kind() == ErrorKind::AddrInUse && needs_all => {
                        continue 'ports;
                    }
                    Err(error) => info!("not listening on {}: {error}", binding.ip),
                }
            }
            *bindings = bound;
            return Ok((sockets, port));
        }
    }
    Err(match settings.ports {
        Some(range) => error!(
            System,
            "every port of WEFT_TCP_PORTS={}-{} is taken; allow one for each rank and interface",
            range.first,
            range.last
        ),
        None => error!(
            System,
            "no port is free; widen net.ipv4.ip_local_port_range or set WEFT_TCP_PORTS"
        ),
    })
}

fn listen(
    &Binding { ip, interface, .. }: &Binding<'_>,
    settings: &Settings,
    port: u16,
    pinned: bool,
) -> io::Result<CloseOnFork<Socket>> {
    let address = interface.scoped(ip, port);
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
