//! The out-of-band channel: a TCP link on which two ends swap their queue pairs' numbers.
//!
//! It is the TCP transport, so it follows the same settings and shrugs off the same strangers. It
//! also tells a dead process, whose host refuses a call, from a dead path, which is silent. It
//! stays open as long as its link: a dead process's forked child keeps the queue pairs answering,
//! and then only the end of this channel shows the death.

use crate::port::Port;
use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use weft_core::fabric::{Address, Event, Fabric, Link, Posted, Reach};
use weft_core::{
    Context, DeviceId, Env, Error, ErrorKind, Qos, Report, Result, Verdict, error, lock,
};
use weft_tcp::Tcp;

pub type Line = <Tcp as Fabric>::Link;
pub type Door = <Tcp as Fabric>::Listener;

/// An address that has not answered in this time is joined by the next.
const HEAD_START: Duration = Duration::from_millis(200);
/// After a link's out-of-band channel ends, the peer's last notes get this long to arrive.
const CLOSE_GRACE: Duration = Duration::from_millis(150);

/// Beyond this many peers, [`Side::answered_at`] starts afresh.
const REMEMBERED_PEERS: usize = 1 << 16;

pub struct Side {
    tcp: Tcp,
    /// By a listener's first address, the other one at which it last answered.
    answered_at: Mutex<HashMap<Address, Address>>,
}

impl Side {
    pub fn open(env: &Env, report: &mut Report) -> Result<Self> {
        let bare = ["WEFT_TCP_WORKERS", "WEFT_TCP_STREAMS", "WEFT_TCP_EAGER_LIMIT"];
        let env = bare.iter().fold(env.clone(), |env, setting| env.with(setting, 0));
        let mut findings = Report::default();
        let tcp = Tcp::open(&env, &mut findings).context(|| "verbs opens its links over TCP")?;
        for warning in findings.findings().iter().filter(|f| f.verdict == Verdict::Warning) {
            report.add(warning.verdict, &warning.subject, &warning.reason).remedy =
                warning.remedy.clone();
        }
        let names: Vec<_> = tcp.devices().iter().map(|device| device.name.as_str()).collect();
        report.add(Verdict::Note, "verbs", format!("links are opened over {}", names.join(", ")));
        Ok(Self { tcp, answered_at: Mutex::default() })
    }

    /// The interfaces, starting with the port's own, which works whenever the port does.
    fn interfaces(&self, port: &Port) -> Vec<DeviceId> {
        let (own, devices) = (port.interface(), self.tcp.devices());
        let mut all: Vec<_> = (0..devices.len()).collect();
        all.sort_by_key(|&device| Some(&devices[device].name) != own.as_ref());
        all
    }

    /// Listens on two interfaces, so that losing one does not put `port` out of reach.
    pub fn listen(&self, port: &Port) -> Result<(Vec<Door>, Vec<Address>)> {
        let mut opened = self.interfaces(port).into_iter().take(2).map(|i| self.tcp.listen(i));
        match (opened.next().expect("a fabric has a device"), opened.next()) {
            (Err(error), None | Some(Err(_))) => Err(error),
            (first, second) => Ok(first.into_iter().chain(second.into_iter().flatten()).unzip()),
        }
    }

    fn on_answer(&self, first: &Address, answered: Address) {
        let mut answered_at = lock(&self.answered_at);
        if answered_at.len() == REMEMBERED_PEERS {
            answered_at.clear();
        }
        if answered == *first {
            answered_at.remove(first);
        } else {
            answered_at.insert(first.clone(), answered);
        }
    }

    pub fn accept(&self, door: &mut Door) -> Result<Option<Line>> {
        self.tcp.poll_accept(door)
    }

    pub fn describe(&self, address: &Address) -> String {
        self.tcp.describe(address)
    }
}

/// A call to whichever of a listener's addresses answers first.
pub struct Call {
    interfaces: Vec<DeviceId>,
    first: Address,
    /// The address that worked last. Only its refusal says that the peer is gone, since a firewall
    /// may refuse every call to another.
    trusted: Address,
    untried: std::vec::IntoIter<Address>,
    ringing: Vec<(<Tcp as Fabric>::Dial, Address)>,
    latest: Instant,
    failure: Option<Error>,
}

impl Call {
    pub fn new(side: &Side, port: &Port, addresses: Vec<Address>) -> Self {
        let first = addresses[0].clone();
        Self {
            interfaces: side.interfaces(port),
            trusted: lock(&side.answered_at).get(&first).unwrap_or(&first).clone(),
            first,
            untried: addresses.into_iter(),
            ringing: Vec::new(),
            latest: Instant::now(),
            failure: None,
        }
    }

    pub fn poll(&mut self, side: &Side) -> Result<Option<Line>> {
        if (self.ringing.is_empty() || self.latest.elapsed() > HEAD_START)
            && let Some(address) = self.untried.next()
        {
            let is_direct = |&interface: &_| side.tcp.reach(interface, &address) == Reach::Direct;
            let interface = self.interfaces.iter().copied().find(is_direct).unwrap_or(0);
            self.latest = Instant::now();
            match side.tcp.dial(interface, &address, Qos::default()) {
                Ok(dial) => self.ringing.push((dial, address)),
                Err(cause) => self.fail(side, &address, cause),
            }
        }
        for index in (0..self.ringing.len()).rev() {
            match side.tcp.poll_dial(&mut self.ringing[index].0) {
                Ok(None) => {}
                Ok(line) => {
                    side.on_answer(&self.first, self.ringing.remove(index).1);
                    return Ok(line);
                }
                Err(cause) => {
                    let (_, address) = self.ringing.remove(index);
                    self.fail(side, &address, cause);
                }
            }
        }
        // A refusal need not wait for an address that stays silent.
        let has_waited = self.is_refused() && self.latest.elapsed() > HEAD_START;
        let is_over = self.untried.len() == 0 && (self.ringing.is_empty() || has_waited);
        self.failure.take_if(|_| is_over).map_or(Ok(None), Err)
    }

    fn is_refused(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.kind() == ErrorKind::Refused)
    }

    fn fail(&mut self, side: &Side, address: &Address, mut cause: Error) {
        if cause.kind() == ErrorKind::Refused && *address != self.trusted {
            cause = error!(Remote, "{cause}");
        }
        if !self.is_refused() {
            self.failure = Err::<(), _>(cause).context(|| side.describe(address)).err();
        }
    }
}

pub fn say(line: &mut Line, note: &[u8]) -> Result<()> {
    // A new socket has room for it, unless the other end has reset it.
    match line.tell(note)? == Posted::Yes && line.push()? {
        true => Ok(()),
        false => Err(error!(Remote, "the side channel was reset")),
    }
}

/// The out-of-band channel of an open link.
#[derive(Default)]
pub struct Watch {
    line: Option<Line>,
    ended_at: Option<Duration>,
}

impl Watch {
    pub fn new(line: Line) -> Self {
        Self { line: Some(line), ended_at: None }
    }

    /// Fails a while after the channel has ended. Its silence means nothing, since it may take
    /// another path than the link.
    pub fn check(&mut self, now: Duration) -> Result<()> {
        if self.line.take_if(|line| line.poll(&mut |_| {}).is_err()).is_some() {
            self.ended_at = Some(now);
        }
        if self.ended_at.is_some_and(|ended| now > ended + CLOSE_GRACE) {
            return Err(error!(Remote, "the peer has exited, or has dropped the link"));
        }
        Ok(())
    }
}

/// The one note that the other end sends, once it has come. That end may have hung up since.
pub fn hear(line: &mut Line) -> Result<Option<Vec<u8>>> {
    let mut heard = None;
    let polled = line.poll(&mut |event| {
        if let Event::Note(note) = event {
            heard = Some(note.to_vec());
        }
    });
    if heard.is_none() {
        polled.context(|| "the side channel failed")?;
    }
    Ok(heard)
}
