//! Opens a link. The end that dials sends an offer over the out-of-band channel, the other answers
//! with its own, and the link counts as open once a heartbeat has crossed it.

use crate::link::VerbsLink;
use crate::port::Port;
use crate::side::{self, Call, Door, Line, Side};
use crate::wire::{self, ListenerAddress, Offer, ServiceClass};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use weft_core::fabric::{Address, Link};
use weft_core::{ErrorKind, Qos, Result, error};

/// The most threads that connect queue pairs for one port at once.
const MAX_BUILDERS: usize = 16;
/// With more callers than this waiting, the oldest is dropped. A real peer dials again.
const MAX_CALLERS: usize = 512;
const CALLER_DEADLINE: Duration = Duration::from_secs(10);

/// The right to one short-lived thread. Connecting a RoCE queue pair to a dead address blocks for
/// a second, which must not hold up the rails that work.
struct Builder(Arc<Port>);

impl Builder {
    fn hire(port: &Arc<Port>) -> Option<Self> {
        let builder = Self(Arc::clone(port));
        (port.builders.fetch_add(1, Relaxed) < MAX_BUILDERS).then_some(builder)
    }

    fn build(
        self,
        results: mpsc::Sender<Result<VerbsLink>>,
        work: impl FnOnce(&Arc<Port>) -> Result<VerbsLink> + Send + 'static,
    ) -> Result<()> {
        // If nobody waits any more, the link is dropped here.
        weft_core::spawn("weft-connect", move || _ = results.send(work(&self.0))).map(drop)
    }
}

impl Drop for Builder {
    fn drop(&mut self) {
        self.0.builders.fetch_sub(1, Relaxed);
    }
}

/// Accepts links on one port.
pub struct Listener {
    port: Arc<Port>,
    doors: Vec<Door>,
    callers: VecDeque<(Line, Instant)>,
    built: (mpsc::Sender<Result<VerbsLink>>, mpsc::Receiver<Result<VerbsLink>>),
}

impl Listener {
    pub(crate) fn open(side: &Side, port: &Arc<Port>) -> Result<(Self, Address)> {
        let (doors, oob) = side.listen(port)?;
        let address = ListenerAddress { gid: port.entry().gid, oob }.encode()?;
        let (port, callers) = (Arc::clone(port), VecDeque::new());
        Ok((Self { port, doors, callers, built: mpsc::channel() }, address))
    }

    pub(crate) fn poll(&mut self, side: &Side) -> Result<Option<VerbsLink>> {
        self.port.draining.reap();
        for door in &mut self.doors {
            for _ in 0..MAX_CALLERS / 8 {
                let Some(line) = side.accept(door)? else { break };
                if self.callers.len() == MAX_CALLERS {
                    self.callers.pop_front();
                }
                self.callers.push_back((line, Instant::now()));
            }
        }
        for _ in 0..self.callers.len() {
            let Some(builder) = Builder::hire(&self.port) else { break };
            let Some((mut line, since)) = self.callers.pop_front() else { break };
            match side::hear(&mut line) {
                Ok(Some(note)) => {
                    builder.build(self.built.0.clone(), move |port| answer(port, line, &note))?
                }
                Ok(None) if since.elapsed() < CALLER_DEADLINE => {
                    self.callers.push_back((line, since))
                }
                _ => {}
            }
        }
        // A fault of the caller's or of the path is the caller's to report.
        let is_ours = |built: &Result<_>| !matches!(built, Err(e) if e.kind() == ErrorKind::Remote);
        self.built.1.try_iter().find(is_ours).transpose()
    }
}

impl Drop for Listener {
    /// The engine has no connection left, so nothing else would see its last notes out.
    fn drop(&mut self) {
        self.port.draining.finish();
    }
}

fn answer(port: &Arc<Port>, mut line: Line, note: &[u8]) -> Result<VerbsLink> {
    let opened = Offer::decode(note).and_then(|theirs| {
        // A port that is down is a fault of the path, and must not fail whoever accepts on it.
        port.local().map_err(|cause| error!(Remote, "{cause}"))?;
        let mut link = VerbsLink::receiving(port, &theirs)?;
        link.connect(&theirs).map(|()| link)
    });
    let reply = match &opened {
        Ok(link) => link.offer().encode(),
        Err(cause) => wire::refusal(&cause.to_string()),
    };
    let said = side::say(&mut line, &reply);
    opened.and_then(|link| said.map(|()| link.watching(line)))
}

enum Stage {
    Calling(Call),
    Offered(Box<(Line, VerbsLink)>),
    Connecting(mpsc::Receiver<Result<VerbsLink>>),
    Proving(Box<VerbsLink>),
}

/// A link being opened.
pub struct Dial {
    port: Arc<Port>,
    service: ServiceClass,
    started: Instant,
    /// `None` after the end, good or bad.
    stage: Option<Stage>,
}

impl Dial {
    pub(crate) fn start(
        side: &Side,
        port: &Arc<Port>,
        peer: ListenerAddress,
        qos: Qos,
    ) -> Result<Self> {
        let (settings, asked) = (&port.settings, qos.traffic_class.map(|class| class as u8));
        let data_class = settings.traffic_class.byte().or(asked).unwrap_or(0);
        let service = ServiceClass {
            level: settings.service_level.byte().or(asked).unwrap_or(0) & 0xf,
            data_class,
            control_class: settings.control_class.byte().unwrap_or(data_class),
        };
        let stage = Some(Stage::Calling(Call::new(side, port, peer.oob)));
        Ok(Self { port: Arc::clone(port), service, started: Instant::now(), stage })
    }

    pub(crate) fn awaits_peer(&self) -> bool {
        matches!(self.stage, Some(Stage::Offered(_)))
    }

    pub(crate) fn poll(&mut self, side: &Side) -> Result<Option<VerbsLink>> {
        let stage = self.stage.take().ok_or_else(|| error!(Internal, "a dial outlived its end"))?;
        self.stage = Some(match stage {
            Stage::Calling(mut call) => match call.poll(side)? {
                Some(mut line) => {
                    let link = VerbsLink::sending(&self.port, self.service)?;
                    side::say(&mut line, &link.offer().encode())?;
                    Stage::Offered(Box::new((line, link)))
                }
                None => Stage::Calling(call),
            },
            Stage::Offered(offered) => self.hear_answer(offered)?,
            Stage::Connecting(built) => match built.try_recv() {
                Ok(link) => Stage::Proving(Box::new(link?)),
                Err(mpsc::TryRecvError::Empty) => Stage::Connecting(built),
                Err(_) => {
                    return Err(error!(Internal, "a panic ended a dial; please report this bug"));
                }
            },
            // The out-of-band channel may work where RDMA does not, and the engine takes an open
            // link for proof that the path is alive.
            Stage::Proving(mut link) => {
                link.poll(&mut |_| {})?;
                if link.has_heard() {
                    return Ok(Some(*link));
                }
                link.tend(self.started.elapsed())?;
                Stage::Proving(link)
            }
        });
        Ok(None)
    }

    fn hear_answer(&self, mut offered: Box<(Line, VerbsLink)>) -> Result<Stage> {
        let Some(builder) = Builder::hire(&self.port) else { return Ok(Stage::Offered(offered)) };
        let Some(note) = side::hear(&mut offered.0)? else {
            return offered.0.tend(self.started.elapsed()).map(|()| Stage::Offered(offered));
        };
        let (theirs, (line, mut link), (done, built)) =
            (Offer::decode(&note)?, *offered, mpsc::channel());
        builder.build(done, move |_| {
            link.connect(&theirs).and_then(|()| link.send_mtu_probe()).map(|()| link.watching(line))
        })?;
        Ok(Stage::Connecting(built))
    }
}
