//! Opens a link: the two ends exchange a [`ConnectMessage`] on an out-of-band channel, and then the
//! dialling end tests the real path with a ping.

use crate::frame::LinkId;
use crate::link::MuxLink;
use crate::provider::{Endpoint, Plan};
use crate::shared::EndpointRef;
use std::time::Duration;
use weft_core::fabric::{Address, Fabric, NOTE_BYTES};
use weft_core::wire::{Reader, Writer};
use weft_core::{DeviceId, Result, error, lock, random_bytes};
use weft_oob::{Channel, Network};

const VERSION: u8 = 4;

type Secret = [u8; 8];

/// A listener's [`Address`].
pub struct ListenerAddress {
    /// The libraries trust the addresses that they are given, so a caller must show this first.
    pub secret: Secret,
    /// Where it accepts out-of-band channels.
    pub oob: Address,
}

impl ListenerAddress {
    pub fn decode(address: &Address) -> Result<Self> {
        let mut reader = Reader::new(address.bytes());
        Ok(Self { secret: reader.get()?, oob: Address::new(reader.rest())? })
    }
}

/// The request for a link, and the reply. A reply with no address is a refusal.
pub struct ConnectMessage<'a> {
    secret: Secret,
    compat_id: &'a [u8],
    link: LinkId,
    address: &'a [u8],
}

impl<'a> ConnectMessage<'a> {
    fn new(secret: Secret, plan: &'a Plan, link: LinkId, address: &'a [u8]) -> Self {
        Self { secret, compat_id: plan.compat_id.as_bytes(), link, address }
    }

    fn send(&self, channel: &mut Channel<impl Fabric>) -> Result<()> {
        let mut bytes = [0; NOTE_BYTES];
        let writer = &mut Writer::new(&mut bytes);
        self.link.write(writer.put(VERSION).put(self.secret).counted(self.compat_id));
        if self.address.len() > writer.room() {
            let len = self.address.len();
            return Err(error!(Usage, "the endpoint's address is too long, at {len} bytes"));
        }
        channel.send_first(writer.bytes(self.address).written())
    }

    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes);
        if reader.get::<u8>()? != VERSION {
            return Err(error!(Remote, "the peer runs another release of Weft; install the same"));
        }
        let (secret, compat_id) = (reader.get()?, reader.counted()?);
        Ok(Self { secret, compat_id, link: LinkId::read(&mut reader)?, address: reader.rest() })
    }
}

/// Accepts links on the endpoint `E`, whose out-of-band channels cross the fabric `F`.
pub struct Listener<E: Endpoint, F: Fabric> {
    shared: EndpointRef<E>,
    oob: weft_oob::Listener<F>,
    secret: Secret,
}

impl<E: Endpoint, F: Fabric> Listener<E, F> {
    pub(crate) fn open(
        shared: EndpointRef<E>,
        network: &Network<F>,
        interface: DeviceId,
    ) -> Result<(Self, Address)> {
        let (oob, addresses) = weft_oob::Listener::open(network, &[interface])?;
        let secret: Secret = random_bytes()?;
        let address = Address::new(&[&secret[..], addresses[0].bytes()].concat())?;
        Ok((Self { shared, oob, secret }, address))
    }

    pub(crate) fn poll(
        &mut self,
        network: &Network<F>,
        plan: &Plan,
    ) -> Result<Option<MuxLink<E, F>>> {
        let mut shared = lock(&self.shared);
        let (is_ready, now) = (shared.poll_ready(), shared.endpoint.now());
        drop(shared);
        self.oob.accept(network, now)?;
        while is_ready && let Some((channel, request)) = self.oob.next_request(now) {
            match self.answer(channel, &request, plan) {
                Ok(None) => {}
                Ok(link) => return Ok(link),
                // One caller's trouble, or this device's, must not fail an accept that another
                // rail can serve. The caller dials again.
                Err(error) => weft_core::info!("dropped a caller: {error}"),
            }
        }
        Ok(None)
    }

    /// Returns `None` if it refuses the request.
    fn answer(
        &self,
        mut channel: Channel<F>,
        request: &[u8],
        plan: &Plan,
    ) -> Result<Option<MuxLink<E, F>>> {
        let is_acceptable = |request: &ConnectMessage<'_>| {
            request.secret == self.secret && request.compat_id == plan.compat_id.as_bytes()
        };
        let Some(request) = ConnectMessage::read(request).ok().filter(is_acceptable) else {
            let refusal = ConnectMessage::new(Secret::default(), plan, LinkId::default(), &[]);
            let _ = refusal.send(&mut channel);
            return Ok(None);
        };
        let (mut link, address, id) =
            MuxLink::new(&self.shared, lock(&self.shared), channel, plan, true)?;
        link.join(request.address, request.link)?;
        ConnectMessage::new(self.secret, plan, id, &address).send(link.oob())?;
        Ok(Some(link))
    }
}

enum DialState<E: Endpoint, F: Fabric> {
    OpeningChannel(F::Dial),
    /// The endpoint is being reopened.
    AwaitingEndpoint(Channel<F>),
    AwaitingReply(MuxLink<E, F>),
    AwaitingPong {
        link: MuxLink<E, F>,
        /// Since when nothing has come from the peer, and its count of transfers and reports then.
        since: Duration,
        transfers: u64,
    },
}

/// A link being opened.
pub struct Dial<E: Endpoint, F: Fabric> {
    shared: EndpointRef<E>,
    secret: Secret,
    /// `None` once it has ended.
    state: Option<DialState<E, F>>,
}

impl<E: Endpoint, F: Fabric> Dial<E, F> {
    pub(crate) fn new(shared: EndpointRef<E>, oob: F::Dial, secret: Secret) -> Self {
        Self { shared, secret, state: Some(DialState::OpeningChannel(oob)) }
    }

    pub(crate) fn awaits_peer(&self) -> bool {
        matches!(self.state, Some(DialState::AwaitingReply(_)))
    }

    pub(crate) fn poll(
        &mut self,
        network: &Network<F>,
        plan: &Plan,
    ) -> Result<Option<MuxLink<E, F>>> {
        let state = self.state.take().ok_or_else(|| error!(Internal, "the dial has ended"))?;
        let now = lock(&self.shared).endpoint.now();
        self.state = Some(match state {
            DialState::OpeningChannel(mut dial) => match network.poll_dial(&mut dial)? {
                None => DialState::OpeningChannel(dial),
                Some(channel) => self.send_request(channel, plan)?,
            },
            DialState::AwaitingEndpoint(channel) => self.send_request(channel, plan)?,
            DialState::AwaitingReply(mut link) => match link.oob().receive_first()? {
                None => {
                    link.oob().check_host(now)?;
                    DialState::AwaitingReply(link)
                }
                Some(reply) => {
                    let reply = ConnectMessage::read(&reply)?;
                    self.check_reply(&reply, plan)?;
                    link.join(reply.address, reply.link)?;
                    link.ping();
                    DialState::AwaitingPong { link, since: now, transfers: 0 }
                }
            },
            DialState::AwaitingPong { mut link, since, transfers } => {
                let activity = link.poll_activity()?;
                if activity.frames > 0 {
                    return Ok(Some(link));
                }
                // This fails if the peer has hung up.
                link.oob().receive_first()?;
                // The ping may be queued behind other links' puts. If those only hide a blocked
                // connection, the links that make them find that out, and end this dial too.
                let latest = activity.transfers + activity.reports;
                let since = if latest == transfers { since } else { now };
                let patience = plan.patience + activity.grace;
                if now > since + patience {
                    link.replace_connection();
                    return Err(error!(
                        Remote,
                        "the peer answers over TCP, but was not heard for {patience:.1?}"
                    ));
                }
                DialState::AwaitingPong { link, since, transfers: latest }
            }
        });
        Ok(None)
    }

    fn send_request(&self, channel: Channel<F>, plan: &Plan) -> Result<DialState<E, F>> {
        let mut shared = lock(&self.shared);
        if !shared.poll_ready() {
            return Ok(DialState::AwaitingEndpoint(channel));
        }
        let (mut link, address, id) = MuxLink::new(&self.shared, shared, channel, plan, false)?;
        ConnectMessage::new(self.secret, plan, id, &address).send(link.oob())?;
        Ok(DialState::AwaitingReply(link))
    }

    fn check_reply(&self, reply: &ConnectMessage<'_>, plan: &Plan) -> Result<()> {
        if reply.compat_id != plan.compat_id.as_bytes() {
            let (ours, theirs) = (&plan.compat_id, reply.compat_id.escape_ascii());
            return Err(error!(
                Refused,
                "this host uses {ours} and the peer uses {theirs}; give both the same settings"
            ));
        }
        if reply.secret != self.secret {
            return Err(error!(Refused, "another listener has taken its port"));
        }
        Ok(())
    }
}
