//! An open link: a control queue pair and some lanes, which share one completion queue.

mod control;
mod draining;
mod flush;
mod lanes;
mod path;
mod pinned;
mod receives;
mod work;

pub use control::EAGER_LIMIT;
pub use draining::DrainingQps;
pub use flush::flush_port;

use crate::key::Key;
use crate::port::Port;
use crate::queue::{CompletionQueue, QueuePair, Shape};
use crate::settings::MAX_LANES;
use crate::sys::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR, ibv_wc};
use crate::wire::{Offer, ServiceClass};
use control::Control;
use flush::Flusher;
use lanes::{ReceivingLane, SendingLane};
use path::{Path, flow_label};
use pinned::Pinned;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Arc;
use std::time::Duration;
use weft_core::fabric::{Event, Link, Posted, Put, Span, Target};
use weft_core::{Liveness, LivenessAction, Result, error};
use weft_oob::{Channel, HangUpDetector};
use work::{Id, kind};

/// The completions taken in one call.
const POLL_BATCH: usize = 32;
/// A lane may finish no put for this many times the patience. A put takes longer than a heartbeat.
const LANE_PATIENCE: u32 = 3;
/// A link that is quiet gets a heartbeat this often. Each also makes the peer's NIC ask again for
/// one that was lost, long before the sender's NIC would repeat it.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(150);

/// A link over reliable queue pairs.
pub struct VerbsLink {
    /// One of these two is empty.
    sending: Vec<SendingLane>,
    receiving: Vec<ReceivingLane>,
    flusher: Flusher,
    control: ManuallyDrop<Control>,
    completions: Arc<CompletionQueue>,
    next_lane: usize,
    /// Some lane holds puts that it has not posted, or some flush is done without a read.
    is_holding: bool,
    skipped_flushes: Vec<u32>,
    /// Some work has completed since the last check of the heartbeat.
    heard: bool,
    /// [`Control::peer_activity`] at that check.
    peer_activity: u32,
    has_failed: bool,
    liveness: Liveness,
    /// `None` until the handshake is done.
    oob: Option<HangUpDetector>,
    /// Takes the control queue pair when the link is dropped.
    draining: Arc<DrainingQps>,
    path: Path,
}

impl VerbsLink {
    /// The end that dials, and puts.
    pub(crate) fn sending(
        port: &Arc<Port>,
        draining: &Arc<DrainingQps>,
        service: ServiceClass,
    ) -> Result<Self> {
        let lanes = port.settings.lanes.0.min(MAX_LANES);
        let (mut link, mut memory) = Self::bare(port, draining, service, lanes)?;
        for index in 0..lanes as u8 {
            link.sending.push(SendingLane::new(port, &link.completions, &mut memory, index)?);
        }
        // A bond gives its two ports to new queue pairs in turn. With an even number a link, every
        // link's only lane would get the same one.
        if lanes == 1 && port.nic.name.contains("bond") {
            QueuePair::new(port, &link.completions, Shape { sends: 1, ..Shape::default() })?;
        }
        Ok(link)
    }

    /// The end that answers `peer`.
    pub(crate) fn receiving(
        port: &Arc<Port>,
        draining: &Arc<DrainingQps>,
        peer: &Offer,
    ) -> Result<Self> {
        let (mut link, mut memory) = Self::bare(port, draining, peer.service, peer.lanes.len())?;
        for index in 0..peer.lanes.len() as u8 {
            link.receiving.push(ReceivingLane::new(port, &link.completions, &mut memory, index)?);
        }
        Ok(link)
    }

    /// A link with room for `lanes` lanes, and the memory that is left for them.
    fn bare(
        port: &Arc<Port>,
        draining: &Arc<DrainingQps>,
        service: ServiceClass,
        lanes: usize,
    ) -> Result<(Self, Pinned)> {
        let path = Path::new(port, service)?;
        let mut memory = Pinned::new(port, Control::BYTES + Flusher::BYTES + lanes * lanes::BYTES)?;
        let entries = Control::COMPLETIONS + Flusher::DEPTH + lanes as u32 * lanes::DEPTH;
        let completions = CompletionQueue::new(&port.nic, entries)?;
        let link = Self {
            sending: Vec::new(),
            receiving: Vec::new(),
            control: ManuallyDrop::new(Control::new(port, &completions, &mut memory)?),
            flusher: Flusher::new(&mut memory),
            completions,
            next_lane: 0,
            is_holding: false,
            skipped_flushes: Vec::new(),
            heard: false,
            peer_activity: 0,
            has_failed: false,
            liveness: Liveness::new(HEARTBEAT_INTERVAL, 2 * HEARTBEAT_INTERVAL),
            oob: None,
            draining: Arc::clone(draining),
            path,
        };
        Ok((link, memory))
    }

    /// Gives it the out-of-band channel on which it was opened. A dead process's forked child keeps
    /// the queue pairs answering, and then only the end of this channel shows the death.
    pub(crate) fn with_oob(mut self, channel: Channel) -> Self {
        self.oob = Some(HangUpDetector::new(channel));
        self
    }

    fn lanes(&self) -> impl Iterator<Item = &QueuePair> {
        let receiving = self.receiving.iter().map(|lane| &lane.pair);
        self.sending.iter().map(|lane| &lane.pair).chain(receiving)
    }

    pub(crate) fn offer(&self) -> Offer {
        Offer {
            port_address: self.path.local.port_address,
            service: self.path.service,
            first_packet: self.path.first_packet,
            ece: self.control.pair.ece(),
            grants: self.control.grants(),
            control: self.control.pair.number(),
            lanes: self.lanes().map(QueuePair::number).collect(),
        }
    }

    /// Points the queue pairs at the peer's. It may block: see [`QueuePair::connect`].
    pub(crate) fn connect(&mut self, peer: &Offer) -> Result<()> {
        (self.path.remote, self.control.peer_grants) = (peer.port_address, peer.grants);
        let path = &self.path;
        if !path.local.port_address.gid.suits(peer.port_address.gid) {
            return Err(path.mismatch());
        }
        if peer.lanes.len() != self.lanes().count() {
            return Err(error!(Remote, "the peer answered with {} queue pairs", peer.lanes.len()));
        }
        let connect = |pair: &QueuePair, number, class, label| {
            let destination = path.to_peer(peer, number, class, label);
            pair.connect(&path.port, &destination).map_err(|cause| path.unconnected(cause))
        };
        for (index, (pair, &number)) in self.lanes().zip(&peer.lanes).enumerate() {
            let label = flow_label(pair.number(), number);
            connect(pair, number, path.service.data_class, label)?;
            if index == 0 {
                // Heartbeats take the first lane's route, so that they fail when it does.
                connect(&self.control.pair, peer.control, path.service.control_class, label)?;
            }
        }
        Ok(())
    }

    /// Sends a heartbeat that a switch with too small an MTU drops, as it would payload.
    pub(crate) fn send_mtu_probe(&mut self) -> Result<()> {
        self.control.send_heartbeat(true)
    }

    /// Whether a poll has seen the peer's NIC answer, since the last `tend`.
    pub(crate) fn has_heard(&self) -> bool {
        self.heard
    }

    fn has_stalled_lane(&mut self, now: Duration, limit: Duration) -> bool {
        let activity = self.control.peer_activity();
        let peer_has_run = std::mem::replace(&mut self.peer_activity, activity) != activity;
        self.sending.iter_mut().any(|lane| lane.check_stalled(now, limit, peer_has_run))
    }

    #[inline(never)]
    fn start_puts(&mut self) -> Result<()> {
        self.sending.iter_mut().try_for_each(SendingLane::start)
    }

    /// Handles a success that is not a note.
    #[inline(never)]
    fn on_work(&mut self, completion: &ibv_wc, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        let Id { kind, lane, number } = Id::of(completion);
        match kind {
            kind::CONTROL_SEND => self.control.on_sent(number)?,
            kind::LANDING => sink(self.receiving[usize::from(lane)].on_landed(number, completion)?),
            kind::PUT => self.sending[usize::from(lane)].on_sent(number, sink),
            _ => {
                self.flusher.on_flushed();
                sink(Event::Flushed(number));
            }
        }
        Ok(())
    }

    /// Reports the notes that are still queued behind `failed`, and then the failure. An error
    /// fails the rest of its queue pair's work with `IBV_WC_WR_FLUSH_ERR`, in no fixed order, so
    /// the cause is the completion with another status.
    #[cold]
    fn fail(&mut self, failed: &[ibv_wc], sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        let (mut queued, mut space) = (failed.to_vec(), [MaybeUninit::uninit(); POLL_BATCH]);
        while let Ok(more @ [_, ..]) = self.completions.poll(&mut space) {
            queued.extend(more);
        }
        for note in
            queued.iter().filter(|c| c.status == IBV_WC_SUCCESS && Id::of(c).kind == kind::NOTE)
        {
            let _ = self.control.on_note(note, &mut |event| sink(event));
        }
        let is_cause = |c: &&ibv_wc| !matches!(c.status, IBV_WC_SUCCESS | IBV_WC_WR_FLUSH_ERR);
        self.has_failed = true;
        Err(self.path.failure(queued.iter().find(is_cause).unwrap_or(&failed[0])))
    }

    #[cold]
    fn release_held(&mut self, sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        self.is_holding = false;
        self.skipped_flushes.drain(..).for_each(|op| sink(Event::Flushed(op)));
        self.start_puts()
    }
}

// SAFETY: the caller's memory is named only in the work of the lanes and the flusher, and dropping
// the link destroys their queue pairs, after which the device does none of it. A NIC writes each
// aligned 128-byte line in one PCIe transaction, as NCCL's own verbs transport relies on.
unsafe impl Link for VerbsLink {
    type Key = Key;

    #[inline(always)]
    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        self.control.tell(note)
    }

    #[inline]
    unsafe fn expose(&mut self, _: u8, buffer: Span<'_, Key>) -> Result<Target> {
        Ok(Target {
            address: buffer.address.expose_provenance() as u64,
            key: buffer.key.remote.into(),
        })
    }

    #[inline]
    unsafe fn put(&mut self, put: Put<'_, Key>) -> Result<Posted> {
        // SAFETY: `put` requires the source to stay registered until it is sent or the link is
        // dropped.
        let posted = unsafe { self.sending[self.next_lane].add(&put) }?;
        self.next_lane =
            if self.next_lane + 1 == self.sending.len() { 0 } else { self.next_lane + 1 };
        self.is_holding = true;
        Ok(posted)
    }

    unsafe fn flush(&mut self, op: u32, last: Span<'_, Key>) -> Result<Posted> {
        if self.path.port.settings.skip_flush.0 == Some(true) {
            if self.skipped_flushes.len() == Flusher::DEPTH as usize {
                return Ok(Posted::Busy);
            }
            self.skipped_flushes.push(op);
            self.is_holding = true;
            return Ok(Posted::Yes);
        }
        // SAFETY: `flush` requires `last` to stay registered until it is flushed or the link is
        // dropped.
        unsafe { self.flusher.start((&self.path, &self.completions), op, last) }
    }

    #[inline]
    fn push(&mut self) -> Result<bool> {
        if self.is_holding {
            self.is_holding = !self.skipped_flushes.is_empty();
            self.start_puts()?;
        }
        Ok(true)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        if self.is_holding {
            self.release_held(sink)?;
        }
        let mut space = [MaybeUninit::uninit(); POLL_BATCH];
        loop {
            self.control.prefetch();
            let completions = self.completions.poll(&mut space)?;
            if completions.is_empty() {
                return self.control.on_idle();
            }
            for (index, completion) in completions.iter().enumerate() {
                if completion.status != IBV_WC_SUCCESS {
                    return self.fail(&completions[index..], sink);
                }
                self.heard = true;
                match Id::of(completion).kind {
                    kind::NOTE => self.control.on_note(completion, sink)?,
                    _ => self.on_work(completion, sink)?,
                }
            }
            // The engine's windows bound what the peer can send before this call returns.
            if completions.len() < POLL_BATCH {
                return Ok(());
            }
        }
    }

    fn tend(&mut self, now: Duration) -> Result<()> {
        let (heard, patience) =
            (std::mem::take(&mut self.heard), self.path.port.settings.patience());
        let health = self.path.check_port().and_then(|()| {
            if let Some(oob) = &mut self.oob {
                oob.check(now)?;
            }
            // Each lane may be routed differently, and heartbeats take only the first one's route.
            if self.has_stalled_lane(now, LANE_PATIENCE * patience) {
                return Err(self.path.stalled_lane());
            }
            match self.liveness.check(now, heard, patience) {
                LivenessAction::Wait => Ok(()),
                LivenessAction::Probe => {
                    let has_puts = self.sending.iter().any(SendingLane::has_puts);
                    self.control.send_heartbeat(has_puts)
                }
                LivenessAction::GiveUp(_) => Err(self.path.silence()),
            }
        });
        health.inspect_err(|_| self.has_failed = true)
    }

    fn is_delivered(&self) -> bool {
        self.control.is_delivered()
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let control = unsafe { ManuallyDrop::take(&mut self.control) };
        if !self.has_failed {
            self.draining.drain(control);
        }
    }
}
