//! Opens a link: the two ends exchange cards on the side channel, and then the dialling end
//! proves the real path with a ping.

use crate::frame::Name;
use crate::link::{MuxLink, Side, say};
use crate::{Plan, Port, SharedHub};
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use weft_core::fabric::{Address, Event, Fabric, Link, NOTE_BYTES};
use weft_core::wire::{Reader, Writer};
use weft_core::{DeviceId, Result, error, random_bytes};
use weft_tcp::Tcp;

const VERSION: u8 = 1;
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

    fn show(&self, side: &mut Side) -> Result<()> {
        let mut note = [0; NOTE_BYTES];
        let writer = &mut Writer::new(&mut note);
        self.name.write(writer.put(VERSION).put(self.secret).counted(self.dialect));
        if self.address.len() > writer.room() {
            let len = self.address.len();
            return Err(error!(Usage, "the endpoint's address is too long, at {len} bytes"));
        }
        say(side, writer.bytes(self.address).written())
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
fn first_note(side: &mut Side) -> Result<Option<Vec<u8>>> {
    let mut first = None;
    let polled = side.poll(&mut |event| {
        if let Event::Note(note) = event {
            first.get_or_insert_with(|| note.to_vec());
        }
    });
    first.map_or(polled.map(|()| None), |note| Ok(Some(note)))
}

pub struct Listener<P: Port> {
    hub: SharedHub<P>,
    side: <Tcp as Fabric>::Listener,
    secret: Secret,
    callers: VecDeque<(Side, Instant)>,
}

impl<P: Port> Listener<P> {
    pub(crate) fn open(
        hub: SharedHub<P>,
        tcp: &Tcp,
        interface: DeviceId,
    ) -> Result<(Self, Address)> {
        let ((side, address), secret) = (tcp.listen(interface)?, random_bytes()?);
        let door = Address::new(&[&secret[..], address.bytes()].concat())?;
        Ok((Self { hub, side, secret, callers: VecDeque::new() }, door))
    }

    pub(crate) fn poll(&mut self, tcp: &Tcp, plan: &Plan) -> Result<Option<MuxLink<P>>> {
        for _ in 0..MAX_CALLERS / 16 {
            let Some(side) = tcp.poll_accept(&mut self.side)? else { break };
            if self.callers.len() == MAX_CALLERS {
                self.callers.pop_front();
            }
            self.callers.push_back((side, Instant::now()));
        }
        for _ in 0..self.callers.len() {
            let Some((mut side, since)) = self.callers.pop_front() else { break };
            match first_note(&mut side) {
                Ok(None) if since.elapsed() < CARD_DEADLINE => {
                    self.callers.push_back((side, since))
                }
                Ok(Some(note)) => {
                    if let Some(link) = self.answer(side, &note, plan)? {
                        return Ok(Some(link));
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn answer(&self, mut side: Side, note: &[u8], plan: &Plan) -> Result<Option<MuxLink<P>>> {
        let welcome =
            |card: &Card<'_>| card.secret == self.secret && card.dialect == plan.dialect.as_bytes();
        let Some(card) = Card::read(note).ok().filter(welcome) else {
            let _ = Card::new(Secret::default(), plan, Name::default(), &[]).show(&mut side);
            return Ok(None);
        };
        let (mut link, address, name) = MuxLink::new(&self.hub, side, plan, true)?;
        // A caller that cannot be reached, or has given up, is no fault of the listener's.
        if let Err(error) = link.join(card.address, card.name) {
            weft_core::warn!("dropped a caller: {error}");
            return Ok(None);
        }
        let shown = Card::new(self.secret, plan, name, &address).show(link.side());
        Ok(shown.is_ok().then_some(link))
    }
}

enum Stage<P: Port> {
    Calling(<Tcp as Fabric>::Dial),
    CardShown(MuxLink<P>),
    Pinged(MuxLink<P>),
}

pub struct Dial<P: Port> {
    hub: SharedHub<P>,
    secret: Secret,
    /// `None` once it has ended.
    stage: Option<Stage<P>>,
}

impl<P: Port> Dial<P> {
    pub(crate) fn new(hub: SharedHub<P>, side: <Tcp as Fabric>::Dial, secret: Secret) -> Self {
        Self { hub, secret, stage: Some(Stage::Calling(side)) }
    }

    pub(crate) fn poll(&mut self, tcp: &Tcp, plan: &Plan) -> Result<Option<MuxLink<P>>> {
        let stage = self.stage.take().ok_or_else(|| error!(Internal, "the dial has ended"))?;
        self.stage = Some(match stage {
            Stage::Calling(mut dial) => match tcp.poll_dial(&mut dial)? {
                None => Stage::Calling(dial),
                Some(side) => {
                    let (mut link, address, name) = MuxLink::new(&self.hub, side, plan, false)?;
                    Card::new(self.secret, plan, name, &address).show(link.side())?;
                    Stage::CardShown(link)
                }
            },
            Stage::CardShown(mut link) => match first_note(link.side())? {
                None => Stage::CardShown(link),
                Some(note) => {
                    let card = Card::read(&note)?;
                    self.check(&card, plan)?;
                    link.join(card.address, card.name)?;
                    link.ping();
                    Stage::Pinged(link)
                }
            },
            Stage::Pinged(mut link) => {
                if link.poll_heard()? {
                    return Ok(Some(link));
                }
                first_note(link.side())?;
                Stage::Pinged(link)
            }
        });
        Ok(None)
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
