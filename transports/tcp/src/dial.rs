//! Opens the control socket of a link, pinned to its interface if that works.

use crate::Tcp;
use crate::connector::Connector;
use crate::preamble::{LinkId, Preamble};
use crate::socket::Connected;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use weft_core::{DeviceId, Result, lock, random_bytes};

/// Pinning fails silently where replies come back through another interface. After this long with
/// no answer on a path that never worked pinned, the routing table gets a try.
const PINNED_TRIAL: Duration = Duration::from_millis(1200);

/// A dead path is dialled far more often than this, so one that is not has been given up.
const FORGET_AFTER: Duration = Duration::from_secs(300);

/// What is known about the way from one device to one listener.
struct Path {
    /// Alive while it has unpinned links or dials, and while it has pinned ones.
    users: [Weak<()>; 2],
    worked_pinned: bool,
    /// When it was last dialled, or last seen with a link.
    used: Instant,
}

/// Held by each link and dial, so that its [`Path`] knows that it is in use.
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
    let new = || Path { users: Default::default(), worked_pinned: false, used: now };
    let path = paths.entry(key).or_insert_with(new);
    path.used = now;
    path
}

/// A control socket, and the way by which it was opened.
pub struct Dialled {
    pub control: Connected,
    pub link: LinkId,
    pub connector: Connector,
    pub path: PathUser,
}

/// A link whose control socket is connecting.
pub struct Dial {
    device: DeviceId,
    peer: SocketAddr,
    since: Instant,
    /// `None` once it has connected.
    attempt: Option<Dialled>,
}

impl Dial {
    pub fn start(tcp: &Tcp, device: DeviceId, peer: SocketAddr) -> Result<Self> {
        // Traffic to this host's own addresses never reaches an interface.
        let direct = tcp.interfaces[device].subnet().contains(peer.ip())
            && !tcp.own_addresses.contains(&peer.ip());
        let fell_back = lock(&tcp.paths.0)
            .get(&(device, peer))
            .is_some_and(|path| path.users[0].strong_count() > 0);
        Self::attempt(tcp, device, peer, direct && !fell_back)
    }

    fn attempt(tcp: &Tcp, device: DeviceId, peer: SocketAddr, is_pinned: bool) -> Result<Self> {
        let connector = Connector::new(tcp, device, peer, is_pinned);
        let control = connector.connect()?;
        let link = LinkId(u128::from_le_bytes(random_bytes()?));
        let since = Instant::now();
        let mut paths = lock(&tcp.paths.0);
        let users = &mut visit(&mut paths, (device, peer), since).users[usize::from(is_pinned)];
        let count = users.upgrade().unwrap_or_default();
        *users = Arc::downgrade(&count);
        let attempt = Dialled { control, link, connector, path: PathUser { _count: count } };
        Ok(Self { device, peer, since, attempt: Some(attempt) })
    }

    pub fn poll(&mut self, tcp: &Tcp) -> Result<Option<Dialled>> {
        let Some(Dialled { control, link, connector, .. }) = &self.attempt else { return Ok(None) };
        let (key, is_pinned) = ((self.device, self.peer), connector.is_pinned());
        if (Preamble::Control { link: *link }).send(control)? {
            visit(&mut lock(&tcp.paths.0), key, Instant::now()).worked_pinned |= is_pinned;
            return Ok(self.attempt.take());
        }
        let worked = || lock(&tcp.paths.0).get(&key).is_some_and(|path| path.worked_pinned);
        if is_pinned && self.since.elapsed() > PINNED_TRIAL && !worked() {
            *self = Self::attempt(tcp, self.device, self.peer, false)?;
        }
        Ok(None)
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
