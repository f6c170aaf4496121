//! Opens a link: the two ends exchange cards on the out-of-band channel, and then the dialling end
//! proves the real path with a ping.

use crate::frame::LinkId;
use crate::link::{MuxLink, say};
use crate::{Endpoint, EndpointRef, Plan};
use std::collections::VecDeque;
use std::time::Duration;
use weft_core::fabric::{Address, Event, Fabric, Link, NOTE_BYTES};
use weft_core::wire::{Reader, Writer};
use weft_core::{DeviceId, Result, error, lock, random_bytes};

const VERSION: u8 = 3;
/// With more out-of-band channels than this waiting to show a card, the oldest is dropped.
const MAX_CALLERS: usize = 512;
const CARD_DEADLINE: Duration = Duration::from_secs(10);

type Secret = [u8; 8];

/// A listener's [`Address`].
pub struct ListenerAddress {
    /// The libraries trust the addresses that they are given, so a caller must show this first.
    pub secret: Secret,
    pub oob: Address,
}

impl ListenerAddress {
    pub fn decode(address: &Address) -> Result<Self> {
        let mut reader = Reader::new(address.bytes());
        Ok(Self { secret: reader.get()?, oob: Address::new(reader.rest())? })
    }
}

/// What each end tells the other. A card with no address is a refusal.
pub struct ConnectMessage<'a> {
    secret: Secret,
    compat_id: &'a [u8],
    name: LinkId,
    address: &'a [u8],
}

impl<'a> ConnectMessage<'a> {
    fn new(secret: Secret, plan: &'a Plan, name: LinkId, address: &'a [u8]) -> Self {
        Self { secret, compat_id: plan.compat_id.as_bytes(), name, address }
    }

    fn show(&self, oob: &mut impl Link) -> Result<()> {
        let mut note = [0; NOTE_BYTES];
        let writer = &mut Writer::new(&mut note);
        self.name.write(writer.put(VERSION).put(self.secret).counted(self.compat_id));
        if self.address.len() > writer.room() {
            let len = self.address.len();
            return Err(error!(Usage, "the endpoint's address is too long, at {len} bytes"));
        }
        // A new link has room for its first note.
        say(oob, writer.bytes(self.address).written()).map(drop)
    }

    pub fn read(note: &'a [u8]) -> Result<Self> {
        let mut reader = Reader::new(note);
        if reader.get::<u8>()? != VERSION {
            return Err(error!(Remote, "the peer runs another release of Weft; install the same"));
        }
        let (secret, compat_id) = (reader.get()?, reader.counted()?);
        Ok(Self { secret, compat_id, name: LinkId::read(&mut reader)?, address: reader.rest() })
    }
}

/// The first note on an out-of-band channel, even if the channel has closed since.
fn first_note(oob: &mut impl Link) -> Result<Option<Vec<u8>>> {
    let mut first = None;
    let polled = oob.poll(&mut |event| {
        if let Event::Note(note) = event {
            first.get_or_insert_with(|| note.to_vec());
        }
    });
    first.map_or(polled.map(|()| None), |note| Ok(Some(note)))
}

/// Accepts links on the endpoint `P`, whose out-of-band channels are links of the fabric `S`.
pub struct Listener<P: Endpoint, S: Fabric> {
    shared: EndpointRef<P>,
    oob: S::Listener,
    secret: Secret,
    callers: VecDeque<(S::Link, Duration)>,
}

impl<P: Endpoint, S: Fabric> Listener<P, S> {
    pub(crate) fn open(
        shared: EndpointRef<P>,
        oob: &S,
        interface: DeviceId,
    ) -> Result<(Self, Address)> {
        let ((oob, address), secret) = (oob.listen(interface)?, random_bytes()?);
        let listener = Address::new(&[&secret[..], address.bytes()].concat())?;
        Ok((Self { shared, oob, secret, callers: VecDeque::new() }, listener))
    }

    pub(crate) fn poll(&mut self, oob: &S, plan: &Plan) -> Result<Option<MuxLink<P, S::Link>>> {
        let mut shared = lock(&self.shared);
        let (is_ready, now) = (shared.poll_ready(), shared.endpoint.now());
        drop(shared);
        for _ in 0..MAX_CALLERS / 16 {
            let Some(caller) = oob.poll_accept(&mut self.oob)? else { break };
            if self.callers.len() == MAX_CALLERS {
                self.callers.pop_front();
            }
            self.callers.push_back((caller, now));
        }
        for _ in 0..if is_ready { self.callers.len() } else { 0 } {
            let Some((mut caller, since)) = self.callers.pop_front() else { break };
            match first_note(&mut caller) {
                Ok(None) if now < since + CARD_DEADLINE => self.callers.push_back((caller, since)),
                // One caller's trouble, or this device's, must not fail an accept that another
                // rail can serve. The caller dials again.
                Ok(Some(note)) => match self.answer(caller, &note, plan) {
                    Ok(None) => {}
                    Ok(link) => return Ok(link),
                    Err(error) => weft_core::info!("dropped a caller: {error}"),
                },
                _ => {}
            }
        }
        Ok(None)
    }

    fn answer(
        &self,
        mut oob: S::Link,
        note: &[u8],
        plan: &Plan,
    ) -> Result<Option<MuxLink<P, S::Link>>> {
        let welcome = |message: &ConnectMessage<'_>| {
            message.secret == self.secret && message.compat_id == plan.compat_id.as_bytes()
        };
        let Some(message) = ConnectMessage::read(note).ok().filter(welcome) else {
            let _ =
                ConnectMessage::new(Secret::default(), plan, LinkId::default(), &[]).show(&mut oob);
            return Ok(None);
        };
        let (mut link, address, name) =
            MuxLink::new(&self.shared, lock(&self.shared), oob, plan, true)?;
        link.join(message.address, message.name)?;
        ConnectMessage::new(self.secret, plan, name, &address).show(link.oob()).map(|()| Some(link))
    }
}

enum Stage<P: Endpoint, S: Fabric> {
    Calling(S::Dial),
    /// The endpoint is being reopened.
    Connected(S::Link),
    CardShown(MuxLink<P, S::Link>),
    Pinged {
        link: MuxLink<P, S::Link>,
        /// Since when nothing has come from the peer, and its count of transfers and reports then.
        since: Duration,
        transfers: u64,
    },
}

pub struct Dial<P: Endpoint, S: Fabric> {
    shared: EndpointRef<P>,
    secret: Secret,
    /// `None` once it has ended.
    stage: Option<Stage<P, S>>,
}

impl<P: Endpoint, S: Fabric> Dial<P, S> {
    pub(crate) fn new(shared: EndpointRef<P>, oob: S::Dial, secret: Secret) -> Self {
        Self { shared, secret, stage: Some(Stage::Calling(oob)) }
    }

    pub(crate) fn awaits_peer(&self) -> bool {
        matches!(self.stage, Some(Stage::CardShown(_)))
    }

    pub(crate) fn poll(&mut self, oob: &S, plan: &Plan) -> Result<Option<MuxLink<P, S::Link>>> {
        let stage = self.stage.take().ok_or_else(|| error!(Internal, "the dial has ended"))?;
        let now = lock(&self.shared).endpoint.now();
        self.stage = Some(match stage {
            Stage::Calling(mut dial) => match oob.poll_dial(&mut dial)? {
                None => Stage::Calling(dial),
                Some(oob) => self.show_card(oob, plan)?,
            },
            Stage::Connected(oob) => self.show_card(oob, plan)?,
            Stage::CardShown(mut link) => match first_note(link.oob())? {
                None => link.oob().tend(now).map(|()| Stage::CardShown(link))?,
                Some(note) => {
                    let message = ConnectMessage::read(&note)?;
                    self.check(&message, plan)?;
                    link.join(message.address, message.name)?;
                    link.ping();
                    Stage::Pinged { link, since: now, transfers: 0 }
                }
            },
            Stage::Pinged { mut link, since, transfers } => {
                let activity = link.poll_activity()?;
                if activity.frames > 0 {
                    return Ok(Some(link));
                }
                first_note(link.oob())?;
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
                Stage::Pinged { link, since, transfers: latest }
            }
        });
        Ok(None)
    }

    fn show_card(&self, oob: S::Link, plan: &Plan) -> Result<Stage<P, S>> {
        let mut shared = lock(&self.shared);
        if !shared.poll_ready() {
            return Ok(Stage::Connected(oob));
        }
        let (mut link, address, name) = MuxLink::new(&self.shared, shared, oob, plan, false)?;
        ConnectMessage::new(self.secret, plan, name, &address).show(link.oob())?;
        Ok(Stage::CardShown(link))
    }

    fn check(&self, message: &ConnectMessage<'_>, plan: &Plan) -> Result<()> {
        if message.compat_id != plan.compat_id.as_bytes() {
            let (ours, theirs) = (&plan.compat_id, message.compat_id.escape_ascii());
            return Err(error!(
                Refused,
                "this host uses {ours} and the peer uses {theirs}; give both the same settings"
            ));
        }
        if message.secret != self.secret {
            return Err(error!(Refused, "another listener has taken its port"));
        }
        Ok(())
    }
}
