//! What the acceptor and the service thread reach of a peer without its lock.

use crate::ids::{Generation, RailId};
use crate::poller::PeerKey;
use crate::wire::handshake::{Handshake, PeerInfo};
use crate::wire::record::Generations;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use weft_core::{DeviceId, Result, lock};

pub enum Arrival<L> {
    Link {
        link: L,
        device: DeviceId,
        rail: RailId,
        generation: Generation,
    },
    /// The receiver has no link left.
    Probe(Generations),
}

pub struct Mailbox<L> {
    pub key: PeerKey,
    /// What this end says of itself.
    pub info: PeerInfo,
    /// For a visit that finds the peer's lock taken.
    pub wants_fast_ticks: AtomicBool,
    /// `None` once the peer has ended.
    arrivals: Mutex<Option<Vec<Arrival<L>>>>,
}

impl<L> Mailbox<L> {
    pub fn new(key: PeerKey, info: PeerInfo) -> Self {
        Self { key, info, wants_fast_ticks: true.into(), arrivals: Some(Vec::new()).into() }
    }

    pub fn is_open(&self) -> bool {
        lock(&self.arrivals).is_some()
    }

    /// Adds what `answer` returns, unless the peer has ended. `answer` gets the welcome to send.
    /// The sender may name a link as soon as it is welcomed, so the peer cannot look in between.
    pub fn deliver(&self, answer: impl FnOnce(&Handshake) -> Result<Arrival<L>>) -> Result<()> {
        if let Some(arrivals) = &mut *lock(&self.arrivals) {
            arrivals.push(answer(&Handshake::Welcome { opened: false, info: self.info.clone() })?);
        }
        Ok(())
    }

    pub fn take(&self) -> Vec<Arrival<L>> {
        lock(&self.arrivals).as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn close(&self) {
        let unread = lock(&self.arrivals).take();
        drop(unread);
    }
}
