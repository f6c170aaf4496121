//! Opens a link: the two ends exchange cards on the side channel, and then the dialling end
//! proves the real path with a ping.

use crate::frame::Name;
use crate::link::{MuxLink, say};
use crate::{Plan, Port, SharedHub};
use std::collections::VecDeque;
use std::time::Duration;
use weft_core::fabric::{Address, Event, Fabric, Link, NOTE_BYTES};
use weft_core::wire::{Reader, Writer};
use weft_core::{DeviceId, Result, error, lock, random_bytes};

const VERSION: u8 = 3;
/// With more side channels than this waiting to show a card, the oldest is dropped.
const MAX_CALLERS: usize = 512;
const CARD_DEADLINE: Duration = Duration::from_secs(10);

type Secret = [u8; 8];

/// A listener's [`Address`].
pub struct Door {
    /// The libraries trust the addresses that they are given, so a caller must show this first.
    pub secret: Secret,
    pub side: Address,
}

impl Door {
    pub fn decode(address: &Address) -> Result<Self> {
        let mut reader = Reader::new(address.bytes());
        Ok(Self { secret: reader.get()?, side: Address::new(reader.rest())? })
    }
}

/// What each end tells the other. A card with no address is a refusal.
pub struct Card<'a> {
    secret: Secret,
    dialect: &'a [u8],
    name: Name,
    address: &'a [u8],
}

impl<'a> Card<'a> {
    fn new(secret: Secret, plan: &'a Plan, name: Name, address: &'a [u8]) -> Self {
        Self { secret, dialect: plan.dialect.as_bytes(), name, address }
    }

    fn show(&self, side: &mut impl Link) -> Result<()> {
        let mut note = [0; NOTE_BYTES];
        let writer = &mut Writer::new(&mut note);
        self.name.write(writer.put(VERSION).put(self.secret).counted(self.dialect));
        if self.address.len() > writer.room() {
            let len = self.address.len();
            return Err(error!(Usage, "the endpoint's address is too long, at {len} bytes"));
        }
        // A new link has room for its first note.
        say(side, writer.bytes(self.address).written()).map(drop)
    }

    pub fn read(note: &'a [u8]) -> Result<Self> {
        let mut reader = Reader::new(note);
        if reader.get::<u8>()? != VERSION {
            return Err(error!(Remote, "the peer runs another release of Weft; install the same"));
        }
        let (secret, dialect) = (reader.get()?, reader.counted()?);
        Ok(Self { secret, dialect, name: Name::read(&mut reader)?, address: reader.rest() })
    }
}

/// The first note on a side channel, even if the channel has closed since.
fn first_note(side: &mut impl Link) -> Result<Option<Vec<u8>>> {
    let mut first = None;
    let polled = side.poll(&mut |event| {
        if let Event::Note(note) = event {
            first.get_or_insert_with(|| note.to_vec());
        }
    });
    first.map_or(polled.map(|()| None), |note| Ok(Some(note)))
}

/// Accepts links on the port `P`, whose side channels are links of the fabric `S`.
pub struct Listener<P: Port, S: Fabric> {
    hub: SharedHub<P>,
    side: S::Listener,
    secret: Secret,
    callers: VecDeque<(S::Link, Duration)>,
}

impl<P: Port, S: Fabric> Listener<P, S> {
    pub(crate) fn open(
        hub: SharedHub<P>,
        side: &S,
        interface: DeviceId,
    ) -> Result<(Self, Address)> {
        let ((side, address), secret) = (side.listen(interface)?, random_bytes()?);
        let door = Address::new(&[&secret[..], address.bytes()].concat())?;
        Ok((Self { hub, side, secret, callers: VecDeque::new() }, door))
    }

    pub(crate) fn poll(&mut self, side: &S, plan: &Plan) -> Result<Option<MuxLink<P, S::Link>>> {
        let mut hub = lock(&self.hub);
        let (is_ready, now) = (hub.poll_ready(), hub.port.now());
        drop(hub);
        for _ in 0..MAX_CALLERS / 16 {
            let Some(caller) = side.poll_accept(&mut self.side)? else { break };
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
        mut side: S::Link,
        note: &[u8],
        plan: &Plan,
    ) -> Result<Option<MuxLink<P, S::Link>>> {
        let welcome =
            |card: &Card<'_>| card.secret == self.secret && card.dialect == plan.dialect.as_bytes();
        let Some(card) = Card::read(note).ok().filter(welcome) else {
            let _ = Card::new(Secret::default(), plan, Name::default(), &[]).show(&mut side);
            return Ok(None);
        };
        let (mut link, address, name) = MuxLink::new(&self.hub, lock(&self.hub), side, plan, true)?;
        link.join(card.address, card.name)?;
        Card::new(self.secret, plan, name, &address).show(link.side()).map(|()| Some(link))
    }
}

enum Stage<P: Port, S: Fabric> {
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

pub struct Dial<P: Port, S: Fabric> {
    hub: SharedHub<P>,
    secret: Secret,
    /// `None` once it has ended.
    stage: Option<Stage<P, S>>,
}

impl<P: Port, S: Fabric> Dial<P, S> {
    pub(crate) fn new(hub: SharedHub<P>, side: S::Dial, secret: Secret) -> Self {
        Self { hub, secret, stage: Some(Stage::Calling(side)) }
    }

    pub(crate) fn awaits_peer(&self) -> bool {
        matches!(self.stage, Some(Stage::CardShown(_)))
    }

    pub(crate) fn poll(&mut self, side: &S, plan: &Plan) -> Result<Option<MuxLink<P, S::Link>>> {
        let stage = self.stage.take().ok_or_else(|| error!(Internal, "the dial has ended"))?;
        let now = lock(&self.hub).port.now();
        self.stage = Some(match stage {
            Stage::Calling(mut dial) => match side.poll_dial(&mut dial)? {
                None => Stage::Calling(dial),
                Some(side) => self.show_card(side, plan)?,
            },
            Stage::Connected(side) => self.show_card(side, plan)?,
            Stage::CardShown(mut link) => match first_note(link.side())? {
                None => link.side().tend(now).map(|()| Stage::CardShown(link))?,
                Some(note) => {
                    let card = Card::read(&note)?;
                    self.check(&card, plan)?;
                    link.join(card.address, card.name)?;
                    link.ping();
                    Stage::Pinged { link, since: now, transfers: 0 }
                }
            },
            Stage::Pinged { mut link, since, transfers } => {
                let signs = link.poll_signs()?;
                if signs.frames > 0 {
                    return Ok(Some(link));
                }
                first_note(link.side())?;
                // The ping may be queued behind other links' puts. If those only hide a blocked
                // flow, the links that make them find that out, and end this dial too.
                let latest = signs.transfers + signs.reports;
                let since = if latest == transfers { since } else { now };
                let patience = plan.patience + signs.grace;
                if now > since + patience {
                    link.replace_flow();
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

    fn show_card(&self, side: S::Link, plan: &Plan) -> Result<Stage<P, S>> {
        let mut hub = lock(&self.hub);
        if !hub.poll_ready() {
            return Ok(Stage::Connected(side));
        }
        let (mut link, address, name) = MuxLink::new(&self.hub, hub, side, plan, false)?;
        Card::new(self.secret, plan, name, &address).show(link.side())?;
        Ok(Stage::CardShown(link))
    }

    fn check(&self, card: &Card<'_>, plan: &Plan) -> Result<()> {
        if card.dialect != plan.dialect.as_bytes() {
            let (ours, theirs) = (&plan.dialect, card.dialect.escape_ascii());
            return Err(error!(
                Refused,
                "this host uses {ours} and the peer uses {theirs}; give both the same settings"
            ));
        }
        if card.secret != self.secret {
            return Err(error!(Refused, "another listener has taken its port"));
        }
        Ok(())
    }
}
