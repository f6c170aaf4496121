//! One listener a device, shared by all peers. Each caller's handshake says whose link it is.

use crate::corruption;
use crate::endpoints::LocalEndpoints;
use crate::host::Host;
use crate::ids::{EndpointsId, PeerId};
use crate::peer::{Accepted, Arrival, Mailbox, Peer, Receiving, Role};
use crate::poller::{Interest, Poller, Source};
use crate::rails::dialer::read_handshake;
use crate::rails::topology::Candidate;
use crate::serviced::Serviced;
use crate::throttle::Topic;
use crate::tokens::Tokens;
use crate::wire::handshake::{Handshake, Hello, ListenAddress};
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;
use weft_core::fabric::{Address, Fabric, Link, Posted, Tuning};
use weft_core::{AcceptQueue, Context, DeviceId, Result, error, info, random_bytes, warn};

/// With more links than this in their handshake, the oldest is dropped. A real peer dials again.
const MAX_CALLERS: usize = 512;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

struct Caller<L> {
    link: L,
    device: DeviceId,
    /// It has its answer, and stays open only so that the answer arrives.
    is_answered: bool,
}

pub struct Acceptor<F: Fabric> {
    callers: AcceptQueue<Caller<F::Link>, Duration>,
    router: Router<F>,
    listeners: Vec<Option<(F::Listener, Address)>>,
    is_armed: bool,
}

/// Finds the peer of a link, or makes one.
struct Router<F: Fabric> {
    peers: HashMap<(PeerId, Role), Weak<Mailbox<F::Link>>>,
    /// One for each set of devices that has been listened on.
    endpoints: Vec<Arc<LocalEndpoints>>,
    tokens: Arc<Tokens<Accepted<F>>>,
}

/// There is a listener or a caller that the poller does not watch.
fn disarm<F: Fabric>(is_armed: &mut bool, host: &Host<F>) {
    host.wakeups.request_fast_poll(host.now());
    if std::mem::take(is_armed) {
        host.wakeups.notify();
    }
}

impl<F: Fabric> Acceptor<F> {
    pub fn new(devices: usize, tokens: Arc<Tokens<Accepted<F>>>) -> Self {
        Self {
            callers: AcceptQueue::new(MAX_CALLERS, HANDSHAKE_DEADLINE),
            router: Router { peers: HashMap::new(), endpoints: Vec::new(), tokens },
            listeners: (0..devices).map(|_| None).collect(),
            is_armed: false,
        }
    }

    /// Listens on the devices that a connection on `chosen` may use. One that works is enough.
    pub fn listen(&mut self, host: &Host<F>, chosen: &[DeviceId]) -> Result<Arc<LocalEndpoints>> {
        let (mut candidates, mut addresses, mut first_failure) = (Vec::new(), Vec::new(), None);
        for candidate in host.candidates(chosen) {
            let Candidate { device, transport, near, plane, .. } = candidate;
            match self.address_of(host, device) {
                Ok(address) => {
                    candidates.push(candidate);
                    addresses.push(ListenAddress { address, transport, near, plane });
                }
                Err(error) if candidates.is_empty() => _ = first_failure.get_or_insert(error),
                Err(error) => info!("{error}; going on without it"),
            }
        }
        if let Some(error) = first_failure {
            let Some(other) = candidates.first() else { return Err(error) };
            if host.may_warn(Topic::Trouble) {
                warn!("{error}; new connections use {} instead", host.device_name(other.device));
            }
        }
        self.router.name_endpoints(candidates, addresses, host.tuning)
    }

    fn address_of(&mut self, host: &Host<F>, device: DeviceId) -> Result<Address> {
        if let Some((_, address)) = &self.listeners[device] {
            return Ok(address.clone());
        }
        let opened = host.fabric.listen(device);
        let opened = opened.context(|| format!("cannot listen on {}", host.device_name(device)))?;
        disarm(&mut self.is_armed, host);
        Ok(self.listeners[device].insert(opened).1.clone())
    }

    /// Lets the other end of `peer` reach it.
    pub fn add_peer(&mut self, peer: &mut impl Peer<Fabric = F>) {
        self.router.add_peer(peer);
    }

    pub fn has_receiving_peers(&self) -> bool {
        let mut peers = self.router.peers.keys();
        peers.any(|&(peer, role)| {
            role == Role::Receiver && self.router.mailbox(peer, role).is_some()
        })
    }

    pub fn forget_ended_peers(&mut self) {
        self.router.peers.retain(|_, mailbox| mailbox.strong_count() > 0);
    }

    pub fn close(&mut self) {
        self.callers.clear();
        self.listeners.fill_with(|| None);
        self.router.endpoints.clear();
    }

    pub fn arm(&mut self, host: &Host<F>, poller: &Poller) {
        self.is_armed = self.callers.is_empty();
        for (listener, _) in self.listeners.iter_mut().flatten() {
            let readiness = host.fabric.arm_listener(listener);
            self.is_armed &= poller.arm(readiness, Interest::Input, Source::Listener);
        }
    }

    /// Whether the poller will report all that needs the next [`poll`](Self::poll).
    pub fn is_armed(&self) -> bool {
        self.is_armed
    }

    /// Takes new links and answers their handshakes. `opened` gets each new peer. After serving
    /// all, it fails if the listener of a device that `matters` has.
    pub fn poll(
        &mut self,
        host: &Arc<Host<F>>,
        matters: impl Fn(DeviceId) -> bool,
        mut opened: impl FnMut(Arc<dyn Serviced>),
    ) -> Result<()> {
        let accepted = self.accept(host, matters);
        self.callers.advance_each(|mut caller| match read_handshake(&mut caller.link) {
            Ok(None) => Some(caller),
            Ok(Some(handshake)) if !caller.is_answered => {
                let answered = self.router.answer(host, caller, handshake, &mut opened);
                answered.inspect_err(|error| info!("dropped a caller: {error}")).ok().flatten()
            }
            Ok(Some(_)) => None,
            Err(error) => {
                if let Some(cause) = corruption::found_by(&caller.link, Some(&error)) {
                    let name = host.device_name(caller.device);
                    let loss = format!("lost the path from {name} to a caller: {cause}");
                    corruption::report(host, caller.device, &loss);
                }
                None
            }
        });
        self.callers.expire(host.now());
        self.is_armed &= accepted.is_ok();
        accepted
    }

    fn accept(&mut self, host: &Host<F>, matters: impl Fn(DeviceId) -> bool) -> Result<()> {
        let mut outcome = Ok(());
        for (device, listener) in self.listeners.iter_mut().enumerate() {
            let Some((listener, _)) = listener else { continue };
            // The bound leaves every new link at least one poll before it can be pushed out.
            for _ in 0..MAX_CALLERS / 16 {
                match host.fabric.poll_accept(listener) {
                    Ok(Some(link)) => {
                        self.callers.push(Caller { link, device, is_answered: false }, host.now());
                        disarm(&mut self.is_armed, host);
                    }
                    Err(error) if matters(device) => {
                        outcome = Err(error)
                            .context(|| format!("cannot accept on {}", host.device_name(device)));
                        break;
                    }
                    Ok(None) | Err(_) => break,
                }
            }
        }
        outcome
    }
}

impl<F: Fabric> Router<F> {
    /// NCCL spreads channels over devices that are equally near. Their connections can share links,
    /// so one set has one id whichever of its devices comes first.
    fn name_endpoints(
        &mut self,
        candidates: Vec<Candidate>,
        addresses: Vec<ListenAddress>,
        tuning: Tuning,
    ) -> Result<Arc<LocalEndpoints>> {
        let is_same_set = |known: &&Arc<LocalEndpoints>| {
            known.candidates.len() == candidates.len()
                && candidates.iter().all(|it| known.candidates.contains(it))
        };
        if let Some(known) = self.endpoints.iter().find(is_same_set) {
            return Ok(Arc::new(LocalEndpoints { id: known.id, candidates, addresses, tuning }));
        }
        let id = EndpointsId(u64::from_le_bytes(random_bytes()?));
        let endpoints = Arc::new(LocalEndpoints { id, candidates, addresses, tuning });
        self.endpoints.push(Arc::clone(&endpoints));
        Ok(endpoints)
    }

    fn add_peer(&mut self, peer: &mut impl Peer<Fabric = F>) {
        let common = peer.common();
        self.peers.insert((common.remote.id, common.remote.role), Arc::downgrade(&common.mailbox));
    }

    fn mailbox(&self, peer: PeerId, role: Role) -> Option<Arc<Mailbox<F::Link>>> {
        self.peers.get(&(peer, role))?.upgrade().filter(|mailbox| mailbox.is_open())
    }

    /// Returns the caller, unless a peer has taken its link.
    fn answer(
        &mut self,
        host: &Arc<Host<F>>,
        mut caller: Caller<F::Link>,
        handshake: Handshake,
        opened: &mut impl FnMut(Arc<dyn Serviced>),
    ) -> Result<Option<Caller<F::Link>>> {
        let unknown = || Handshake::Unknown { name: host.name.clone() };
        match handshake {
            Handshake::Hello(hello) => {
                if let Some(mailbox) = self.mailbox(hello.peer, Role::Receiver) {
                    mailbox.deliver(|welcome| caller.welcome(welcome, &hello))?;
                    host.wakeups.wake(mailbox.key);
                    return Ok(None);
                }
                if let Some(endpoints) = self.endpoints_for(&hello) {
                    let endpoints = endpoints.towards(host, &hello.sender.addresses);
                    let info = Receiving::info(host, &endpoints);
                    let welcome = Handshake::Welcome { opened: true, info: info.clone() };
                    let link = caller.welcome(&welcome, &hello)?;
                    let peer = Receiving::open(host, &self.tokens, (endpoints, info), hello, link);
                    peer.with(|peer| self.add_peer(peer));
                    opened(peer);
                    return Ok(None);
                }
                caller.send(&unknown())?;
            }
            Handshake::Probe { peer, generations } => match self.mailbox(peer, Role::Sender) {
                Some(mailbox) => {
                    mailbox.deliver(|it| caller.send(it).map(|()| Arrival::Probe(generations)))?;
                    host.wakeups.wake(mailbox.key);
                }
                None => caller.send(&unknown())?,
            },
            Handshake::Welcome { .. } | Handshake::Unknown { .. } => return Ok(None),
        }
        Ok(Some(Caller { is_answered: true, ..caller }))
    }

    /// The listener of the hello's token may have gone while those of later connections wait, so the
    /// id of the endpoints is enough to open a peer. Each flow still needs a whole token.
    fn endpoints_for(&self, hello: &Hello) -> Option<Arc<LocalEndpoints>> {
        let same_set = || self.endpoints.iter().find(|it| it.id == hello.token.endpoints).cloned();
        self.tokens.endpoints(hello.token).or_else(same_set)
    }
}

impl<L: Link> Caller<L> {
    fn send(&mut self, handshake: &Handshake) -> Result<()> {
        match self.link.tell(&handshake.encode())? {
            Posted::Yes => self.link.push().map(drop),
            Posted::Busy => Err(error!(System, "its link had no room for a first note")),
        }
    }

    fn welcome(mut self, welcome: &Handshake, hello: &Hello) -> Result<Arrival<L>> {
        self.send(welcome)?;
        let Self { link, device, .. } = self;
        Ok(Arrival::Link { link, device, rail: hello.rail, generation: hello.generation })
    }
}
