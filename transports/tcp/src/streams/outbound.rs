//! The data streams of a link that was dialled, from their opening to their close.

use super::opening::{Opened, Opening};
use super::sending::SendingStream;
use super::width::Width;
use super::{Acceptance, IDLE_TIME, StreamShared, log_failure_to_open};
use crate::checksum::crc32c;
use crate::connector::Connector;
use crate::encoder::{Encoder, Encoding};
use crate::lending::{Proof, Retraction};
use crate::pool::{Driver, EventFlags, Pools};
use crate::preamble::{LinkId, MAX_STREAMS};
use crate::put::Outgoing;
use crate::settings::Settings;
use crate::socket::{self, Connected, ConnectionState, Pace, SendStatus};
use crate::splice;
use crate::stall::{STREAM_KEEPALIVE, SendWatch};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, slice};
use weft_core::fabric::LONG_PATH;
use weft_core::{Result, error};

/// On a long path, one of several streams takes no more puts while it has this many bytes unsent.
/// Its buffer would take megabytes, which a stream that has yet to find its rate would hold up.
const MOST_UNSENT: u32 = 128 << 10;
/// Only a timeout shows that the last packet of a burst was lost, or its acknowledgement. On a short
/// path Linux delays an acknowledgement by at most 40 ms, so a silence of this length is a loss.
const LEAST_TIMEOUT: Duration = Duration::from_millis(60);

/// A stream that the peer has accepted.
struct Member {
    stream: Arc<SendingStream>,
    socket: Arc<Connected>,
    watch: SendWatch,
    /// It has lost a packet on a short path, and was given [`LEAST_TIMEOUT`].
    expects_loss: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// A put was offered since the last `tend`, or is not yet acknowledged and reported.
    Busy,
    Idle {
        since: Duration,
    },
    /// The end frames are written. The streams stay until the peer has closed them, so that an
    /// abort can still void the lent pages that it has not read.
    Ending,
}

/// Dropping them ends all their access to the caller's memory.
pub struct OutboundStreams {
    /// In the order of their positions.
    members: Vec<Member>,
    opening: Option<Opening>,
    phase: Phase,
    /// On a short path all streams take puts.
    width: Option<Width>,
    /// A put was offered since the last `tend`.
    was_wanted: bool,
    /// The puts queued since the last [`start`](Self::start).
    unstarted: usize,
    /// The queue may hold a put that is worth summing early.
    has_unsummed: bool,
    /// The caller's last turn left a put unfinished.
    unfinished: bool,
    proof: Proof,
    driver: Driver,
    shared: Arc<StreamShared>,
    encoding: Arc<Encoding>,
    settings: Arc<Settings>,
    /// The least of the link.
    round_trip: Duration,
}

impl OutboundStreams {
    /// Starts opening up to the `usual` number of streams, or more if the `round_trip` is long.
    pub fn open(
        connector: &Connector,
        link: LinkId,
        usual: usize,
        round_trip: Duration,
        pools: &Pools,
        shared: &Arc<StreamShared>,
        encoding: &Arc<Encoding>,
    ) -> Result<Self> {
        let wanted = connector.settings.streams_for(round_trip, usual);
        let probes = connector.settings.keepalive_probes_for(round_trip);
        let (opening, proof) = Opening::start(connector, link, wanted, probes)?;
        let width = (round_trip >= LONG_PATH).then(|| Width::new(opening.pending(), round_trip));
        shared.use_streams(width.as_ref().map_or(opening.pending(), |width| width.streams));
        Ok(Self {
            members: Vec::with_capacity(opening.pending()),
            driver: pools.driver(opening.pending())?,
            opening: Some(opening),
            phase: Phase::Busy,
            width,
            was_wanted: true,
            unstarted: 0,
            has_unsummed: false,
            unfinished: false,
            proof,
            shared: Arc::clone(shared),
            encoding: Arc::clone(encoding),
            settings: Arc::clone(&connector.settings),
            round_trip,
        })
    }

    /// Notes that a put wants a stream, and returns whether one is open for it.
    #[inline]
    pub fn request(&mut self) -> bool {
        self.was_wanted = true;
        !self.members.is_empty() && self.phase != Phase::Ending
    }

    /// Queues `put` if there is room. [`request`](Self::request) has just returned true.
    ///
    /// # Safety
    /// Its source must stay valid and unchanged until it is reported sent and has landed, or until
    /// the streams are dropped.
    pub unsafe fn add(&mut self, put: Outgoing) -> bool {
        let fits = self.shared.enqueue(put);
        self.unstarted += usize::from(fits);
        self.has_unsummed |=
            matches!(self.driver, Driver::Workers(_)) && self.encoding.is_worth_summing_early(&put);
        fits
    }

    /// Wakes an idle stream for each new put. The rest go to whichever stream finishes first.
    #[inline]
    pub fn start(&mut self) -> Result<()> {
        if self.unstarted == 0 {
            return Ok(());
        }
        let Driver::Workers(pool) = &self.driver else {
            self.write();
            return Ok(());
        };
        for _ in 0..std::mem::take(&mut self.unstarted) {
            let Some(position) = self.shared.take_idle_stream() else { break };
            let Member { stream, socket, .. } = &self.members[position];
            stream.expect_turn();
            if !pool.poller.handoff.offer(|| Arc::clone(stream) as _) {
                pool.poller.arm(socket, EventFlags::OUT)?;
            }
        }
        Ok(())
    }

    /// Advances the opening, does a worker's part if there is none, and reports the lent puts that
    /// are free.
    #[inline]
    pub fn drive(&mut self) {
        if self.opening.is_some() {
            self.advance_opening();
        }
        if self.unfinished {
            self.write();
        }
        if let Driver::Workers(pool) = &self.driver
            && self.shared.has_unreported_puts()
        {
            pool.help();
        }
        self.members.iter().for_each(|member| member.stream.poll_lent());
        if self.has_unsummed {
            self.sum_a_waiting_put();
        }
    }

    /// Puts wait only while the workers are busy, and then the caller has nothing to do but poll.
    fn sum_a_waiting_put(&mut self) {
        let put = self.shared.unsummed_put(|put| self.encoding.is_worth_summing_early(put));
        self.has_unsummed = put.is_some();
        let Some(Outgoing { source, header, op, .. }) = put else { return };
        // SAFETY: a source stays valid and unchanged until its put is reported sent. Only a poll
        // does that, and not before this returns.
        let bytes = unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance(source), header.len as usize)
        };
        self.shared.set_checksum(op, crc32c(bytes));
    }

    #[cold]
    fn advance_opening(&mut self) {
        let Some(opening) = &mut self.opening else { return };
        let accepted = opening.poll();
        self.opening.take_if(|opening| opening.pending() == 0);
        for opened in accepted {
            if let Err(cause) = self.admit(opened) {
                log_failure_to_open(&cause);
            }
        }
    }

    fn admit(&mut self, Opened { socket, wire, acceptance }: Opened) -> Result<()> {
        self.settings.suit_path(&socket, self.round_trip);
        if self.width.as_ref().is_some_and(|width| width.streams > 1) {
            socket.set_tcp_notsent_lowat(MOST_UNSENT)?;
        }
        let may_lend = self.proof.allows_lending(acceptance == Acceptance::WithPage);
        let (socket, position) = (Arc::new(socket), self.members.len());
        let (encoder, shared) =
            (Encoder::new(Arc::clone(&self.encoding)), Arc::clone(&self.shared));
        let stream =
            SendingStream::new(Arc::clone(&socket), wire, encoder, position, may_lend, shared);
        let stream = Arc::new(stream);
        if let Driver::Workers(pool) = &self.driver {
            pool.poller.add(&socket, EventFlags::empty(), Arc::clone(&stream) as _)?;
        }
        self.members.push(Member {
            stream,
            socket,
            watch: SendWatch::default(),
            expects_loss: false,
        });
        self.shared.reserve();
        self.shared.add_idle_stream(position);
        Ok(())
    }

    fn write(&mut self) {
        let (Driver::Caller(pipe), [member]) = (&self.driver, &self.members[..]) else { return };
        self.unstarted = 0;
        // Lending pages to a full socket is wasted work.
        if self.unfinished && !socket::is_writable(&member.socket) {
            return;
        }
        self.unfinished = false;
        let rearm = |_: &Connected| {
            self.unfinished = true;
            Ok(())
        };
        // Copying beats waiting for another thread's pipe.
        let mut pipe = pipe.try_lock();
        splice::without_sigpipe(|| {
            member.stream.take_turn(pipe.as_deref_mut().unwrap_or(&mut None), rearm)
        });
    }

    /// Whether the peer has accepted none of the streams, and never will.
    pub fn were_refused(&self) -> bool {
        self.members.is_empty() && self.opening.is_none()
    }

    /// Fails if a stream is lost, and ends the streams when they are idle. Returns whether they
    /// have ended and can be dropped.
    pub fn tend(&mut self, now: Duration) -> Result<bool> {
        self.shared.fit_queue_to_rate();
        if self.phase != Phase::Ending && std::mem::take(&mut self.was_wanted) {
            self.phase = Phase::Busy;
        }
        match self.phase {
            Phase::Busy => {
                self.fit_width(now)?;
                // This comes first, since a put is reported only after it has been written.
                let is_reported = !self.shared.has_unreported_puts();
                if self.check_members(now)? && is_reported {
                    self.phase = Phase::Idle { since: now };
                }
            }
            Phase::Idle { since } if now >= since + IDLE_TIME => self.write_end_frames()?,
            Phase::Idle { .. } => {}
            Phase::Ending => return self.check_members(now),
        }
        Ok(false)
    }

    /// The path had seemed long.
    pub fn handle_short_path(&mut self, round_trip: Duration) -> Result<()> {
        (self.round_trip, self.width) = (round_trip, None);
        self.shared.use_streams(MAX_STREAMS);
        let probes = self.settings.keepalive_probes_for(round_trip);
        for Member { socket, .. } in &self.members {
            socket::keep_alive(socket, STREAM_KEEPALIVE, probes)?;
            self.settings.suit_path(socket, round_trip);
            // Zero is the system's default. A socket that cannot change still works.
            let _ = socket.set_tcp_notsent_lowat(0);
        }
        Ok(())
    }

    fn fit_width(&mut self, now: Duration) -> Result<()> {
        let acknowledged = self.width.is_some().then(|| self.acknowledged_bytes());
        let Some((width, acknowledged)) = self.width.as_mut().zip(acknowledged) else {
            return Ok(());
        };
        let (before, has_queued_puts) = (width.streams, self.shared.has_queued_puts());
        let paces = self.members.iter().take(before).map(|member| Pace::of(&member.socket));
        let backlogged = paces.filter(|pace| pace.has_backlog || has_queued_puts);
        width.look(now, acknowledged, backlogged.map(|pace| pace.round_trip).max());
        if width.streams != before {
            self.shared.use_streams(width.streams);
            // Puts that are waiting can go to the streams that have come into use.
            self.unstarted += width.streams;
            self.start()?;
        }
        Ok(())
    }

    /// Whether the peer's kernel has acknowledged everything, or while the streams are ending,
    /// whether the peer has closed them all.
    fn check_members(&mut self, now: Duration) -> Result<bool> {
        let (mut is_done, patience) = (true, self.settings.patience_for(self.round_trip));
        for Member { socket, watch, expects_loss, .. } in &mut self.members {
            let status = SendStatus::of(socket);
            if status.has_retransmitted && !*expects_loss && self.round_trip < LONG_PATH {
                *expects_loss = true;
                // A socket that cannot change still works.
                let _ = socket::set_least_timeout(socket, LEAST_TIMEOUT);
            }
            match (status.state, self.phase) {
                // The peer has read the end frame, or else has dropped the link, as the control
                // socket will say. Every put was acknowledged before that frame was written.
                (ConnectionState::ClosedByPeer | ConnectionState::Ended, Phase::Ending)
                    if socket::has_read_to_end(socket) =>
                {
                    continue;
                }
                // Nobody waits on a stream that has taken its last put, so this would go unseen.
                (ConnectionState::Ended, _) => return Err(error!(Remote, "a stream was reset")),
                (ConnectionState::ClosedByPeer, _) => self.shared.handle_unexpected_close(),
                (ConnectionState::Open, _) => {}
            }
            watch.check(&status, now, patience)?;
            is_done &= status.unacknowledged == 0 && self.phase != Phase::Ending;
        }
        Ok(is_done)
    }

    fn write_end_frames(&mut self) -> Result<()> {
        self.phase = Phase::Ending;
        self.opening = None;
        // No worker has a put to write, and the peer has acknowledged the last.
        self.members.iter().try_for_each(|member| member.stream.write_end_frame())
    }

    /// See [`socket::queued_for_network`].
    pub fn queued_for_network(&self) -> u64 {
        self.members.iter().map(|member| member.stream.queued_for_network()).sum()
    }

    pub fn acknowledged_bytes(&self) -> u64 {
        self.members.iter().map(|member| socket::acknowledged_bytes(&member.socket)).sum()
    }

    pub fn retransmits(&self) -> u64 {
        self.members.iter().map(|member| socket::retransmits(member.socket.as_raw_fd())).sum()
    }

    /// Fences the workers, resets the streams, and starts taking lent pages back.
    pub fn close(&mut self) -> Retraction {
        self.members.iter().for_each(|member| member.stream.finish());
        let mut retraction = Retraction::begin();
        for Member { stream, socket, .. } in self.members.drain(..) {
            let has_lent_pages = stream.fence();
            if let Driver::Workers(pool) = &self.driver {
                pool.poller.remove(&socket);
            }
            if has_lent_pages {
                retraction.add(Arc::into_inner(socket).expect("a fenced stream has no socket"));
            } else {
                socket::reset(&socket);
            }
        }
        // Even a put that TCP has acknowledged may lie unread at a peer on this kernel.
        self.proof.revoke();
        retraction
    }
}

impl Drop for OutboundStreams {
    fn drop(&mut self) {
        drop(self.close());
    }
}
