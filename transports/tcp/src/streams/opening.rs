//! Data streams from their connect until the receiving link accepts them.

use super::{Acceptance, log_failure_to_open};
use crate::connector::Connector;
use crate::lending::{Proof, Revocation};
use crate::preamble::{LinkId, Preamble};
use crate::socket::{self, Connected};
use crate::stall::STREAM_KEEPALIVE;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::time::{Duration, Instant};
use weft_core::{Result, descriptors_are_scarce, error};

/// The sockets are looked at no more often than this, and ever more rarely while they wait.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

struct Call {
    socket: Connected,
    has_sent_preamble: bool,
}

impl Call {
    fn poll(&mut self, preamble: Preamble) -> Result<Option<Acceptance>> {
        if !self.has_sent_preamble {
            self.has_sent_preamble = preamble.send(&self.socket)?;
            return Ok(None);
        }
        let mut answer = [0];
        match (&*self.socket).read(&mut answer) {
            Ok(len) => match Acceptance::decode(answer[0]).filter(|_| len > 0) {
                Some(acceptance) => Ok(Some(acceptance)),
                None => {
                    Err(error!(Remote, "the peer turned it away, perhaps for want of descriptors"))
                }
            },
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(cause) => Err(cause.into()),
        }
    }
}

/// Streams that were dialled together. They have no deadline, since the peer may be stopped.
pub struct Opening {
    calls: Vec<Call>,
    preamble: Preamble,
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
        let mut calls = Vec::new();
        while calls.len() < wanted && !descriptors_are_scarce() {
            let socket = connector.connect()?;
            socket::keep_alive(&socket, STREAM_KEEPALIVE, keepalive_probes)?;
            calls.push(Call { socket, has_sent_preamble: false });
        }
        let first = calls.first().ok_or_else(|| error!(System, "descriptors are scarce"))?;
        let (proof, page_file, page) = if !connector.settings.zero_copy {
            (Proof::None, None, None)
        } else if connector.leaves_through_a_nic(&first.socket) {
            (Proof::Nic, None, None)
        } else if let Ok((page, file, location)) = Revocation::create(link.0) {
            (Proof::SharedPage(page), Some(file), Some(location))
        } else {
            (Proof::None, None, None)
        };
        let preamble = Preamble::Stream { link, streams: calls.len() as u8, page };
        let now = Instant::now();
        Ok((Self { calls, preamble, _page_file: page_file, began: now, next_look: now }, proof))
    }

    /// How many streams are neither accepted nor lost yet.
    pub fn pending(&self) -> usize {
        self.calls.len()
    }

    /// The streams that the peer has accepted since the last call.
    pub fn poll(&mut self) -> Vec<(Connected, Acceptance)> {
        let (now, mut accepted) = (Instant::now(), Vec::new());
        if now < self.next_look {
            return accepted;
        }
        self.next_look = now + ((now - self.began) / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        for index in (0..self.calls.len()).rev() {
            let Some(outcome) = self.calls[index].poll(self.preamble).transpose() else { continue };
            let Call { socket, .. } = self.calls.swap_remove(index);
            match outcome {
                Ok(acceptance) => accepted.push((socket, acceptance)),
                Err(cause) => log_failure_to_open(&cause),
            }
        }
        accepted
    }
}
