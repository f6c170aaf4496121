//! Opens the control socket of a link, by the first of its [ways](crate::ways) that works.

use crate::Tcp;
use crate::address::Offer;
use crate::connector::Connector;
use crate::preamble::{Greeting, LinkId, Preamble};
use crate::socket::Connected;
use crate::ways::{Kind, Way};
use crate::wire::Wire;
use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use weft_core::{DeviceId, Error, ErrorKind, Result, error, lock, random_bytes};

/// A way that has not answered in this time is joined by the next.
const HEAD_START: Duration = Duration::from_millis(200);
/// Many ways get less each, so that all have started after about this long.
const ALL_STARTED: Duration = Duration::from_secs(1);
/// Pinning fails silently where replies come back through another interface. After this long with
/// no answer on a path that never worked pinned, the routing table gets a try.
const PINNED_TRIAL: Duration = Duration::from_millis(1200);

/// A dead path is dialled far more often than this, so one that is not has been given up.
const FORGET_AFTER: Duration = Duration::from_secs(300);

/// What is known about the way from one device to one listener.
struct Path {
    /// Alive while it has links by ways that were not meant, and while it has others.
    users: [Weak<()>; 2],
    last_worked: Option<Way>,
    worked_pinned: bool,
    /// When it was last dialled, or last seen with a link.
    used: Instant,
}

/// Held by each link, so that its [`Path`] knows that it is in use.
pub struct PathUser {
    _count: Arc<()>,
}

type Key = (DeviceId, SocketAddr);

#[derive(Default)]
pub struct Paths(Mutex<HashMap<Key, Path>>);

/// The entry of a path that is being dialled. Unused ones go before the table would grow.
fn visit(paths: &mut HashMap<Key, Path>, key: Key, now: Instant) -> &mut Path {
    if paths.len() == paths.capacity() {
        paths.retain(|_, path| {
            if path.users.iter().any(|users| users.strong_count() > 0) {
                path.used = now;
            }
            now < path.used + FORGET_AFTER
        });
    }
    let new =
        || Path { users: Default::default(), last_worked: None, worked_pinned: false, used: now };
    let path = paths.entry(key).or_insert_with(new);
    path.used = now;
    path
}

/// A control socket, and the way by which it was opened.
pub struct Dialled {
    pub control: Connected,
    pub wire: Wire,
    pub link: LinkId,
    pub connector: Connector,
    pub path: PathUser,
}

/// A control socket that is connecting.
struct Attempt {
    way: Way,
    control: Connected,
    connector: Connector,
}

/// A link whose control socket is connecting.
pub struct Dial {
    key: Key,
    link: LinkId,
    greeting: Greeting,
    untried: VecDeque<Way>,
    /// In the order in which they began.
    attempts: Vec<Attempt>,
    began: Instant,
    head_start: Duration,
    next_attempt: Instant,
    last_attempt: Instant,
    /// The address that worked last, or else the best. Only its refusal says that the listener is
    /// gone, since another may lead to a firewall or to the wrong host.
    trusted: Option<IpAddr>,
    has_worked: bool,
    failure: Option<Error>,
}

impl Dial {
    pub fn start(tcp: &Tcp, device: DeviceId, offer: &Offer) -> Result<Self> {
        let mut ways = tcp.addressing.ways(&tcp.addressing.devices()[device], offer);
        let (key, now) = ((device, offer.first()), Instant::now());
        let mut paths = lock(&tcp.paths.0);
        let path = visit(&mut paths, key, now);
        if path.worked_pinned {
            ways.retain(|way| way.kind.is_meant());
        }
        // A way that was only a last resort stays first no longer than it has links.
        let is_preferred = |way: &Way| match way.kind {
            Kind::Direct | Kind::Routed | Kind::Cable => true,
            Kind::Guess => false,
            Kind::Fallback | Kind::Detour => path.users[0].strong_count() > 0,
        };
        let (last_worked, preferred) = (path.last_worked, path.last_worked.filter(is_preferred));
        drop(paths);
        ways.sort_by_key(|&way| Some(way) != preferred);
        let link = LinkId(u128::from_le_bytes(random_bytes()?));
        let mut dial = Self {
            key,
            link,
            greeting: Greeting::new(Preamble::Control { link }, tcp.key.as_ref())?,
            head_start: HEAD_START.min(ALL_STARTED / ways.len().max(1) as u32),
            untried: ways.into(),
            attempts: Vec::new(),
            began: now,
            next_attempt: now,
            last_attempt: now,
            trusted: last_worked.map(|way| way.peer),
            has_worked: last_worked.is_some(),
            failure: None,
        };
        dial.start_attempts(tcp, now);
        if dial.attempts.is_empty() {
            return Err(dial.failure.unwrap_or_else(|| error!(Remote, "no route leads there")));
        }
        Ok(dial)
    }

    pub fn poll(&mut self, tcp: &Tcp) -> Result<Option<Dialled>> {
        // It is read first, so that a thread that was held up gives up on no answer that has come.
        let now = Instant::now();
        let mut index = 0;
        while let Some(Attempt { control, .. }) = self.attempts.get(index) {
            match self.greeting.send(control) {
                Ok(None) => index += 1,
                Ok(Some(wire)) => return Ok(Some(self.finish(tcp, index, wire))),
                Err(cause) => {
                    let way = self.attempts.remove(index).way;
                    self.record_failure(way, cause);
                }
            }
        }
        if !(self.has_worked && self.is_refused()) {
            self.start_attempts(tcp, now);
            if !self.is_hopeless(now) {
                return Ok(None);
            }
        }
        self.failure.take().map_or(Ok(None), Err)
    }

    fn start_attempts(&mut self, tcp: &Tcp, now: Instant) {
        while let Some(&way) = self.untried.front() {
            let awaits_meant = self.attempts.iter().any(|it| it.way.kind < Kind::Guess);
            if !way.kind.is_meant() && awaits_meant && now < self.began + PINNED_TRIAL {
                self.next_attempt = self.next_attempt.max(now);
                return;
            }
            if self.attempts.is_empty() {
                self.next_attempt = now;
            } else if now < self.next_attempt {
                return;
            }
            self.untried.pop_front();
            let connector = Connector::new(tcp, self.key.0, way, self.key.1.port());
            match connector.connect() {
                Ok(control) => {
                    if way.kind != Kind::Guess {
                        self.trusted.get_or_insert(way.peer);
                    }
                    self.attempts.push(Attempt { way, control, connector });
                    self.next_attempt += self.head_start;
                    self.last_attempt = now;
                }
                Err(cause) => self.record_failure(way, cause.into()),
            }
        }
    }

    /// Neither a guess nor any way after a refusal is worth the wait for its timeout.
    fn is_hopeless(&self, now: Instant) -> bool {
        let is_long_shot = |it: &Attempt| self.is_refused() || it.way.kind == Kind::Guess;
        let has_waited = self.attempts.is_empty() || now > self.last_attempt + HEAD_START;
        self.untried.is_empty() && has_waited && self.attempts.iter().all(is_long_shot)
    }

    fn is_refused(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.kind() == ErrorKind::Refused)
    }

    fn record_failure(&mut self, way: Way, cause: Error) {
        // An error is not the silence of misdirected replies: the NIC or its subnet has failed.
        if way.kind == Kind::Direct {
            self.untried.retain(|other| other.kind.is_meant() || other.peer != way.peer);
        }
        if cause.kind() != ErrorKind::Refused {
            self.failure.get_or_insert(cause);
        } else if self.trusted.is_none_or(|trusted| trusted == way.peer) {
            self.failure = Some(cause);
        } else {
            self.failure.get_or_insert_with(|| error!(Remote, "{}: {cause}", way.peer));
        }
    }

    fn finish(&mut self, tcp: &Tcp, index: usize, wire: Wire) -> Dialled {
        let Attempt { way, control, connector } = self.attempts.swap_remove(index);
        self.attempts.clear();
        self.untried.clear();
        self.failure = None;
        tcp.addressing.check_dialled(&tcp.addressing.devices()[self.key.0], way, &control);
        let mut paths = lock(&tcp.paths.0);
        let path = visit(&mut paths, self.key, Instant::now());
        path.last_worked = Some(way);
        path.worked_pinned |= way.is_pinned;
        let users = &mut path.users[usize::from(way.kind.is_meant())];
        let count = users.upgrade().unwrap_or_default();
        *users = Arc::downgrade(&count);
        Dialled { control, wire, link: self.link, connector, path: PathUser { _count: count } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_that_were_given_up_are_forgotten() {
        let (mut paths, start) = (HashMap::new(), Instant::now());
        let to = |port| (0, SocketAddr::from(([127, 0, 0, 1], port)));
        visit(&mut paths, to(0), start).worked_pinned = true;
        for port in 1..10_000 {
            let now = start + FORGET_AFTER / 10 * port.into();
            visit(&mut paths, to(port), now);
            assert!(visit(&mut paths, to(0), now).worked_pinned && paths.len() < 100);
        }
    }
}
