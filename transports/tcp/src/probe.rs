//! Tells a dead path from a late peer.
//!
//! A data socket cannot: keepalive never fires while it holds unsent bytes, and a user timeout
//! fails a peer that has merely stopped reading. So both ends write a byte now and then on a
//! connection that carries nothing else, and watch for the other *kernel's* acknowledgement.

use crate::preamble::Preamble;
use crate::socket::{Connected, unacknowledged};
use std::io::{ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use weft_core::{Error, Result, error, lock};

const BEAT: Duration = Duration::from_millis(190);
/// Every link to the peer asks, and one look in this time serves them all.
const LOOK: Duration = Duration::from_millis(40);
/// An older attempt to connect has backed off too far to be worth sharing.
const STALE_ATTEMPT: Duration = Duration::from_secs(2);

enum Health {
    Connecting,
    Alive,
    /// The peer closed it. Its links get a while to deliver their last bytes and close too.
    Closed,
    Dead(Error),
}

struct State {
    health: Health,
    /// When the attempt began, the last byte was written, or the close was seen.
    since: Instant,
    looked: Instant,
}

pub struct Probe {
    pub id: u64,
    socket: Connected,
    patience: Duration,
    state: Mutex<State>,
}

impl Probe {
    pub fn new(id: u64, socket: Connected, connected: bool, patience: Duration) -> Self {
        let (now, health) =
            (Instant::now(), if connected { Health::Alive } else { Health::Connecting });
        Self { id, socket, patience, state: Mutex::new(State { health, since: now, looked: now }) }
    }

    /// Whether a new link may rely on it.
    pub fn is_reusable(&self) -> bool {
        let mut state = lock(&self.state);
        self.look(&mut state);
        match state.health {
            Health::Connecting => state.since.elapsed() < STALE_ATTEMPT,
            Health::Alive => true,
            Health::Closed | Health::Dead(_) => false,
        }
    }

    /// Whether it has connected.
    pub fn poll_connect(&self) -> Result<bool> {
        let mut state = lock(&self.state);
        if matches!(state.health, Health::Connecting) {
            match (Preamble::Probe { probe: self.id }).send(&self.socket) {
                Ok(false) => return Ok(false),
                Ok(true) => (state.health, state.since) = (Health::Alive, Instant::now()),
                Err(cause) => state.health = Health::Dead(cause),
            }
        }
        state.verdict().map(|()| true)
    }

    /// Fails once the path is dead.
    pub fn check(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if state.looked.elapsed() >= LOOK {
            self.look(&mut state);
        }
        state.verdict()
    }

    fn look(&self, state: &mut State) {
        state.looked = Instant::now();
        let waited = state.looked.duration_since(state.since);
        let is_answered = || unacknowledged(self.socket.as_raw_fd()) == 0;
        match state.health {
            Health::Alive if !self.drain() => {
                (state.health, state.since) = (Health::Closed, state.looked)
            }
            Health::Alive if waited > self.patience && !is_answered() => {
                let cause = error!(Remote, "the peer's host has not answered for {waited:.1?}");
                state.health = Health::Dead(cause);
            }
            Health::Alive if waited >= BEAT && is_answered() => {
                // A failure shows in the next look.
                let _ = self.socket.send_with_flags(&[0], libc::MSG_NOSIGNAL);
                state.since = state.looked;
            }
            Health::Closed if waited > self.patience => {
                state.health = Health::Dead(error!(Remote, "the probe connection was closed"));
            }
            _ => {}
        }
    }

    /// Discards the peer's beats. Returns whether the connection is still open.
    fn drain(&self) -> bool {
        match (&*self.socket).read(&mut [0; 1024]) {
            Ok(len) => len > 0,
            Err(error) => matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
    }
}

impl State {
    fn verdict(&self) -> Result<()> {
        match &self.health {
            Health::Dead(cause) => Err(cause.clone()),
            _ => Ok(()),
        }
    }
}
