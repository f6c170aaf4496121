//! The data streams of a link that was accepted.

use super::receiving::ReceivingStream;
use super::{Acceptance, Arrival, Arrivals, StreamShared, log_failure_to_open};
use crate::lending::Revocation;
use crate::pool::{Driver, EventFlags, Pools};
use crate::preamble::{LinkId, MAX_STREAMS};
use crate::socket::{self, Connected};
use crate::stall::STREAM_KEEPALIVE;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use weft_core::Result;

/// A stream and what moves it. Dropping it fences the stream and closes the socket.
struct Member {
    stream: Arc<ReceivingStream>,
    socket: Arc<Connected>,
    driver: Driver,
}

impl Drop for Member {
    fn drop(&mut self) {
        self.stream.finish();
        self.stream.fence();
        if let Driver::Workers(pool) = &self.driver {
            pool.poller.remove(&self.socket);
        }
    }
}

/// Dropping them ends all their access to the caller's memory, and turns later streams away.
pub struct InboundStreams {
    link: LinkId,
    members: Vec<Member>,
    arrivals: Arc<Arrivals>,
    shared: Arc<StreamShared>,
    pools: Arc<Pools>,
    keepalive_probes: u32,
}

impl InboundStreams {
    pub fn new(
        link: LinkId,
        arrivals: Arc<Arrivals>,
        shared: Arc<StreamShared>,
        pools: Arc<Pools>,
        keepalive_probes: u32,
    ) -> Self {
        Self { link, members: Vec::new(), arrivals, shared, pools, keepalive_probes }
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty() && self.arrivals.is_empty()
    }

    /// Takes new streams, and does a worker's part where there is none. `may_have_frames` says
    /// that a read may find something.
    #[inline]
    pub fn drive(&mut self, may_have_frames: bool) {
        if !self.arrivals.is_empty() {
            self.accept_arrivals();
        }
        if may_have_frames {
            let mut workers = None;
            for member in &self.members {
                match &member.driver {
                    Driver::Caller(_) => member.stream.take_turn(false, |_| Ok(())),
                    Driver::Workers(pool) => workers = Some(pool),
                }
            }
            workers.inspect(|pool| pool.help());
        }
    }

    pub fn set_keepalive_probes(&mut self, probes: u32) -> Result<()> {
        self.keepalive_probes = probes;
        for member in &self.members {
            socket::keep_alive(&member.socket, STREAM_KEEPALIVE, probes)?;
        }
        Ok(())
    }

    /// Closes the streams that the sender has ended.
    pub fn tend(&mut self) {
        self.drive(true);
        self.members.retain(|member| !member.stream.is_finished());
    }

    #[cold]
    fn accept_arrivals(&mut self) {
        for arrival in self.arrivals.take() {
            if self.members.len() >= MAX_STREAMS {
                break;
            }
            match self.accept(arrival) {
                Ok(member) => self.members.push(member),
                Err(cause) => log_failure_to_open(&cause),
            }
        }
    }

    fn accept(&self, Arrival { socket, mut wire, streams, page }: Arrival) -> Result<Member> {
        socket::keep_alive(&socket, STREAM_KEEPALIVE, self.keepalive_probes)?;
        let page = page.and_then(|location| Revocation::find(self.link.0, location));
        let acceptance = if page.is_some() { Acceptance::WithPage } else { Acceptance::Plain };
        let driver = self.pools.driver(streams)?;
        self.shared.reserve();
        wire.send_whole(socket.as_raw_fd(), &[acceptance as u8])?;
        let (socket, shared) = (Arc::new(socket), Arc::clone(&self.shared));
        let stream = ReceivingStream::new(Arc::clone(&socket), wire, page, shared);
        let member = Member { stream: stream.into(), socket, driver };
        if let Driver::Workers(pool) = &member.driver {
            pool.poller.add(&member.socket, EventFlags::IN, Arc::clone(&member.stream) as _)?;
        }
        Ok(member)
    }
}

impl Drop for InboundStreams {
    fn drop(&mut self) {
        // All stop before the first is waited for.
        self.members.iter().for_each(|member| member.stream.finish());
    }
}
