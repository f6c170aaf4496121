//! Opens a link. The end that dials sends an offer over an out-of-band channel, the other answers
//! with its own, and the link counts as open once a heartbeat has crossed it.

use crate::link::{DrainingQps, VerbsLink};
use crate::port::Port;
use crate::wire::{self, ListenerAddress, Offer, ServiceClass};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Instant;
use weft_core::fabric::{Address, Link};
use weft_core::{DeviceId, ErrorKind, Qos, Result, error};
use weft_oob::{Channel, Network, RacingDial};

/// The most threads that connect queue pairs for one port at once.
const MAX_CONNECT_THREADS: usize = 16;
/// A port listens on this many interfaces, so that losing one does not put it out of reach.
const LISTENING_INTERFACES: usize = 2;

/// A port, with what its listeners and dials share.
pub struct Connector {
    pub port: Arc<Port>,
    draining: Arc<DrainingQps>,
    connect_threads: AtomicUsize,
}

impl Connector {
    pub fn new(port: Port) -> Self {
        Self { port: Arc::new(port), draining: Arc::default(), connect_threads: 0.into() }
    }

    /// The out-of-band interfaces, starting with the port's own, which works whenever it does.
    fn interfaces(&self, oob: &Network) -> Vec<DeviceId> {
        let own = self.port.interface().and_then(|name| oob.find_interface(&name));
        let others = (0..oob.interfaces().len()).filter(|&interface| Some(interface) != own);
        own.into_iter().chain(others).collect()
    }

    /// Opens the end of a link that the offer in `request` asks for, and replies. It may block.
    fn answer(&self, mut channel: Channel, request: &[u8]) -> Result<VerbsLink> {
        let opened = Offer::decode(request).and_then(|theirs| {
            // A port that is down is a fault of the path, and must not fail whoever accepts on it.
            self.port.local().map_err(|cause| error!(Remote, "{cause}"))?;
            let mut link = VerbsLink::receiving(&self.port, &self.draining, &theirs)?;
            link.connect(&theirs)?;
            Ok(link)
        });
        let reply = match &opened {
            Ok(link) => link.offer().encode(),
            Err(cause) => wire::refusal(&cause.to_string()),
        };
        let replied = channel.send_first(&reply);
        let link = opened?;
        replied?;
        Ok(link.with_oob(channel))
    }
}

/// The right to one short-lived thread. Connecting a RoCE queue pair to a dead address blocks for
/// a second, which must not hold up the rails that work.
struct ConnectPermit(Arc<Connector>);

impl ConnectPermit {
    fn try_acquire(connector: &Arc<Connector>) -> Option<Self> {
        // Dropping the permit takes the count down again, also when it is not granted.
        let permit = Self(Arc::clone(connector));
        (connector.connect_threads.fetch_add(1, Relaxed) < MAX_CONNECT_THREADS).then_some(permit)
    }

    fn spawn(
        self,
        results: mpsc::Sender<Result<VerbsLink>>,
        connect: impl FnOnce(&Connector) -> Result<VerbsLink> + Send + 'static,
    ) -> Result<()> {
        // If nobody waits any more, the link is dropped here.
        weft_core::spawn("weft-connect", move || _ = results.send(connect(&self.0))).map(drop)
    }
}

impl Drop for ConnectPermit {
    fn drop(&mut self) {
        self.0.connect_threads.fetch_sub(1, Relaxed);
    }
}

/// Accepts links on one port.
pub struct Listener {
    connector: Arc<Connector>,
    oob: weft_oob::Listener,
    started: Instant,
    /// The connect threads' results, and the way for them to send those.
    results: mpsc::Receiver<Result<VerbsLink>>,
    result_sender: mpsc::Sender<Result<VerbsLink>>,
}

impl Listener {
    pub(crate) fn open(network: &Network, connector: &Arc<Connector>) -> Result<(Self, Address)> {
        let mut interfaces = connector.interfaces(network);
        interfaces.truncate(LISTENING_INTERFACES);
        let (oob, addresses) = weft_oob::Listener::open(network, &interfaces)?;
        let address = ListenerAddress { gid: connector.port.entry().gid, oob: addresses };
        let (result_sender, results) = mpsc::channel();
        let connector = Arc::clone(connector);
        let listener = Self { connector, oob, started: Instant::now(), results, result_sender };
        Ok((listener, address.encode()?))
    }

    pub(crate) fn poll(&mut self, network: &Network) -> Result<Option<VerbsLink>> {
        let now = self.started.elapsed();
        self.connector.draining.reap();
        self.oob.accept(network, now)?;
        while let Some(permit) = ConnectPermit::try_acquire(&self.connector)
            && let Some((channel, request)) = self.oob.next_request(now)
        {
            let answer = move |connector: &Connector| connector.answer(channel, &request);
            permit.spawn(self.result_sender.clone(), answer)?;
        }
        // A fault of the caller's or of the path is the caller's to report.
        let is_remote_fault = |result: &Result<_>| {
            result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Remote)
        };
        self.results.try_iter().find(|result| !is_remote_fault(result)).transpose()
    }
}

impl Drop for Listener {
    /// The engine has no connection left, so no later call would drain its last notes.
    fn drop(&mut self) {
        self.connector.draining.finish();
    }
}

enum DialState {
    OpeningChannel(RacingDial),
    AwaitingAnswer(Box<(Channel, VerbsLink)>),
    ConnectingQps(mpsc::Receiver<Result<VerbsLink>>),
    /// The out-of-band channel may work where RDMA does not, and the engine takes an open link for
    /// proof that the path is alive.
    ProbingPath(Box<VerbsLink>),
}

/// A link being opened.
pub struct Dial {
    connector: Arc<Connector>,
    service: ServiceClass,
    started: Instant,
    /// `None` after the end, good or bad.
    state: Option<DialState>,
}

impl Dial {
    pub(crate) fn start(
        network: &Network,
        connector: &Arc<Connector>,
        peer: ListenerAddress,
        qos: Qos,
    ) -> Self {
        // A port may dial again and again with no listener to do this.
        connector.draining.reap();
        let settings = &connector.port.settings;
        let asked = qos.traffic_class.map(|class| class as u8);
        let data_class = settings.traffic_class.byte().or(asked).unwrap_or(0);
        let service = ServiceClass {
            level: settings.service_level.byte().or(asked).unwrap_or(0) & 0xf,
            data_class,
            control_class: settings.control_class.byte().unwrap_or(data_class),
        };
        let dial = RacingDial::new(network, connector.interfaces(network), peer.oob);
        let state = Some(DialState::OpeningChannel(dial));
        Self { connector: Arc::clone(connector), service, started: Instant::now(), state }
    }

    pub(crate) fn awaits_peer(&self) -> bool {
        matches!(self.state, Some(DialState::AwaitingAnswer(_)))
    }

    pub(crate) fn poll(&mut self, network: &Network) -> Result<Option<VerbsLink>> {
        let state = self.state.take().ok_or_else(|| error!(Internal, "a dial outlived its end"))?;
        self.state = Some(match state {
            DialState::OpeningChannel(mut dial) => {
                match dial.poll(network, self.started.elapsed())? {
                    Some(channel) => self.send_offer(channel)?,
                    None => DialState::OpeningChannel(dial),
                }
            }
            DialState::AwaitingAnswer(offered) => self.poll_answer(offered)?,
            DialState::ConnectingQps(result) => match result.try_recv() {
                Ok(link) => DialState::ProbingPath(Box::new(link?)),
                Err(mpsc::TryRecvError::Empty) => DialState::ConnectingQps(result),
                Err(mpsc::TryRecvError::Disconnected) => {
                    return Err(error!(Internal, "a panic ended a dial; please report this bug"));
                }
            },
            DialState::ProbingPath(mut link) => {
                link.poll(&mut |_| {})?;
                if link.has_heard() {
                    return Ok(Some(*link));
                }
                link.tend(self.started.elapsed())?;
                DialState::ProbingPath(link)
            }
        });
        Ok(None)
    }

    fn send_offer(&self, mut channel: Channel) -> Result<DialState> {
        let Connector { port, draining, .. } = &*self.connector;
        let link = VerbsLink::sending(port, draining, self.service)?;
        channel.send_first(&link.offer().encode())?;
        Ok(DialState::AwaitingAnswer(Box::new((channel, link))))
    }

    fn poll_answer(&self, mut offered: Box<(Channel, VerbsLink)>) -> Result<DialState> {
        let Some(permit) = ConnectPermit::try_acquire(&self.connector) else {
            return Ok(DialState::AwaitingAnswer(offered));
        };
        let (channel, _) = &mut *offered;
        let Some(answer) = channel.receive_first()? else {
            channel.check_host(self.started.elapsed())?;
            return Ok(DialState::AwaitingAnswer(offered));
        };
        let theirs = Offer::decode(&answer)?;
        let (channel, mut link) = *offered;
        let (result_sender, result) = mpsc::channel();
        permit.spawn(result_sender, move |_| {
            link.connect(&theirs)?;
            link.send_mtu_probe()?;
            Ok(link.with_oob(channel))
        })?;
        Ok(DialState::ConnectingQps(result))
    }
}
