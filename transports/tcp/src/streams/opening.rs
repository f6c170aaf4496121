//! Data streams from their connect until the receiving link accepts them.

use super::{Acceptance, log_failure_to_open};
use crate::connector::Connector;
use crate::lending::{Proof, Revocation};
use crate::preamble::{Greeting, LinkId, Preamble};
use crate::socket::{self, Connected};
use crate::stall::STREAM_KEEPALIVE;
use crate::wire::{Wire, iovec_into};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use weft_core::{Result, descriptors_are_scarce, error};

/// The sockets are looked at no more often than this, and ever more rarely while they wait.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

struct Call {
    socket: Connected,
    greeting: Greeting,
    /// `None` until the greeting is sent.
    wire: Option<Wire>,
}

impl Call {
    fn poll(&mut self) -> Result<Option<Acceptance>> {
        let Some(wire) = &mut self.wire else {
            self.wire = self.greeting.send(&self.socket)?;
            return Ok(None);
        };
        let (socket, mut answer) = (self.socket.as_raw_fd(), [0]);
        // SAFETY: the vector is `answer`.
        let received = unsafe { wire.receive(socket, &[iovec_into(&mut answer)]) }?;
        if received.len == 0 && !received.is_closed {
            return Ok(None);
        }
        let refused = || error!(Remote, "the peer turned it away, perhaps for want of descriptors");
        Acceptance::decode(answer[0]).map(Some).ok_or_else(refused)
    }
}

/// A stream that the peer has accepted.
pub struct Opened {
    pub socket: Connected,
    pub wire: Wire,
    pub acceptance: Acceptance,
}

/// Streams that were dialled together. They have no deadline, since the peer may be stopped.
pub struct Opening {
    calls: Vec<Call>,
    /// The peer finds the shared page through it.
    _page_file: Option<File>,
    began: Instant,
    next_look: Instant,
}

impl Opening {
    /// Dials up to `wanted` streams, as descriptors allow. Also says how they can lend pages.
    pub fn start(
        connector: &Connector,
        link: LinkId,
        wanted: usize,
        keepalive_probes: u32,
    ) -> Result<(Self, Proof)> {
        let mut sockets = Vec::new();
        while sockets.len() < wanted && !descriptors_are_scarce() {
            let socket = connector.connect()?;
            socket::keep_alive(&socket, STREAM_KEEPALIVE, keepalive_probes)?;
            sockets.push(socket);
        }
        let first = sockets.first().ok_or_else(|| error!(System, "descriptors are scarce"))?;
        let key = connector.key.as_ref();
        let (proof, page_file, page) = if !connector.settings.zero_copy || key.is_some() {
            (Proof::None, None, None)
        } else if connector.leaves_through_a_nic(first) {
            (Proof::Nic, None, None)
        } else if let Ok((page, file, location)) = Revocation::create(link.0) {
            (Proof::SharedPage(page), Some(file), Some(location))
        } else {
            (Proof::None, None, None)
        };
        let preamble = Preamble::Stream { link, streams: sockets.len() as u8, page };
        let call =
            |socket| Ok(Call { socket, greeting: Greeting::new(preamble, key)?, wire: None });
        let calls = sockets.into_iter().map(call).collect::<Result<_>>()?;
        let now = Instant::now();
        Ok((Self { calls, _page_file: page_file, began: now, next_look: now }, proof))
    }

    /// How many streams are neither accepted nor lost yet.
    pub fn pending(&self) -> usize {
        self.calls.len()
    }

    /// The streams that the peer has accepted since the last call.
    pub fn poll(&mut self) -> Vec<Opened> {
        let (now, mut accepted) = (Instant::now(), Vec::new());
        if now < self.next_look {
            return accepted;
        }
        self.next_look = now + ((now - self.began) / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        for index in (0..self.calls.len()).rev() {
            let Some(outcome) = self.calls[index].poll().transpose() else { continue };
            let Call { socket, wire, .. } = self.calls.swap_remove(index);
            match outcome {
                Ok(acceptance) => {
                    accepted.extend(wire.map(|wire| Opened { socket, wire, acceptance }))
                }
                Err(cause) => log_failure_to_open(&cause),
            }
        }
        accepted
    }
}
