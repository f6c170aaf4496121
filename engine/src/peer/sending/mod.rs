//! The sending end of a peer. It dials every link and leads every recovery.

mod carriers;
mod events;
mod flows;
mod judging;
mod long_path;
mod medium;
mod probing;
mod recovery;
mod symptoms;
mod transmit;

pub use flows::Opening;

use super::common::Common;
use super::direction::Peer;
use super::flow_table::FlowTable;
use super::health::Loss;
use super::leaving::Undelivered;
use super::mailbox::Arrival;
use super::remote::{Remote, Role};
use super::tally::RailTally;
use crate::buffer::UserBuffer;
use crate::endpoints::LocalEndpoints;
use crate::flow::{Activity, Admission, EagerLimits, Fault, FlowEnd, SendFlow};
use crate::host::Host;
use crate::ids::{FlowKey, PeerId, RailId, RailSet, Token};
use crate::rails::dialer::Dialer;
use crate::rails::quality::{Measurement, Standing, Trial};
use crate::status::RailView;
use crate::wire::handle::HandleInfo;
use crate::wire::record::Oversize;
use events::{Phase, Protocol};
use judging::Judge;
use long_path::LongPath;
use std::sync::Arc;
use std::time::Duration;
use weft_core::fabric::{Fabric, Link};
use weft_core::transport::{MAX_GROUP, Request};
use weft_core::{Error, Qos, Result, error};

/// A rail's last link was fenced, so only the next dial can show whether its path was sound.
#[derive(Clone, Copy)]
enum Doubt {
    /// The dial gets its usual time.
    Slight,
    /// The link had stopped answering. The path is lost unless the call is taken `within` this time.
    Silent { within: Duration },
}

struct Rail<F: Fabric> {
    link: Option<F::Link>,
    dialer: Dialer<F>,
    standing: Standing,
    /// Both are of its current link.
    trial: Option<Trial>,
    last_trial: Option<Measurement>,
    tally: RailTally,
    doubt: Option<Doubt>,
    /// Its last link was closed because a better rail had taken over.
    is_dismissed: bool,
    /// Since its last link, the user has been told that it is now down rather than sick.
    is_reported_dead: bool,
    /// Its last link was lost because bytes changed on it, and it has had no other since.
    has_corrupted: bool,
}

impl<F: Fabric> Rail<F> {
    #[inline(always)]
    fn live_link(&mut self) -> &mut F::Link {
        self.link.as_mut().expect("a live rail has a link")
    }
}

pub struct Sending<F: Fabric> {
    rails: Vec<Rail<F>>,
    /// The rails that have a link, and those of them that take pieces.
    live: RailSet,
    carrying: RailSet,
    /// The one of those that takes the notes, and for how many ticks another has been far better.
    control: Option<RailId>,
    ticks_outpaced: u32,
    /// Since when some rail other than a fallback has been admitted, or none has.
    served_since: Option<Duration>,
    unserved_since: Option<Duration>,
    /// When the receiver was first seen to be in step.
    running_since: Option<Duration>,
    /// What the user was last told.
    is_on_fallback: bool,
    judge: Judge,
    /// Those whose link was fenced since the receiver last confirmed an epoch.
    fenced: RailSet,
    /// Those whose fenced link has been counted as lost, of which the receiver has yet to be told.
    untold_losses: RailSet,
    protocol: Protocol,
    /// That of the first connection, until the receiver has answered.
    token: Token,
    qos: Qos,
    /// Final once the receiver has answered.
    eager_limits: EagerLimits,
    common: Common<F>,
    /// It comes last, so that its copies outlive every link.
    long_path: LongPath,
}

impl<F: Fabric> Sending<F> {
    pub fn new(
        host: &Arc<Host<F>>,
        endpoints: Arc<LocalEndpoints>,
        id: PeerId,
        handle: &HandleInfo,
        qos: Qos,
    ) -> Result<Self> {
        let address = endpoints.describe(host, &handle.addresses);
        let remote = Remote { id, role: Role::Sender, name: None, address };
        let info = endpoints.info(host);
        let mut peer = Self {
            rails: Vec::new(),
            live: RailSet::EMPTY,
            carrying: RailSet::EMPTY,
            control: None,
            ticks_outpaced: 0,
            served_since: None,
            unserved_since: None,
            running_since: None,
            is_on_fallback: false,
            judge: Judge::default(),
            fenced: RailSet::EMPTY,
            untold_losses: RailSet::EMPTY,
            protocol: Protocol::new(endpoints.tuning),
            token: handle.token,
            qos,
            eager_limits: EagerLimits::new(info.eager_limit, &endpoints.tuning),
            common: Common::new(host, remote, endpoints, info),
            long_path: LongPath::default(),
        };
        peer.plan_rails(&handle.addresses);
        if peer.rails.is_empty() {
            return Err(error!(
                Usage,
                "{} has no path to {}; choose devices of the same kind on both hosts",
                host.device_name(peer.common.endpoints.chosen()),
                peer.common.remote.address
            ));
        }
        Ok(peer)
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        key: FlowKey,
        message: &UserBuffer,
        tag: i32,
    ) -> Result<Option<Request>> {
        let entry = &mut self.protocol.flows[key];
        self.common.check(&entry.failure)?;
        // A small message is the commonest call, and skips the queues if they are empty.
        if entry.flow.has_only_eager_work()
            && let Some(control) = self.control
            && let Some(request) = entry.flow.messages.admit_uncredited(message, tag)
        {
            entry.flow.is_declined = false;
            // Notes that wait show that the link is busy, which only the next poll can change.
            let is_dispatched =
                if self.protocol.with_notes.is_empty() && self.protocol.note.is_empty() {
                    self.rails[control.index()].dispatch_eager(&mut entry.flow.messages)
                } else {
                    Ok(false)
                };
            match is_dispatched {
                Ok(true) => {}
                Ok(false) => self.protocol.await_dispatch(key),
                Err(error) => self.lose(control, Loss::Failed(error)),
            }
            return Ok(Some(request));
        }
        self.offer(key, message, tag)
    }

    #[inline(never)]
    fn offer(&mut self, key: FlowKey, message: &UserBuffer, tag: i32) -> Result<Option<Request>> {
        if !self.protocol.flows[key].flow.has_tables() {
            self.allocate_tables(key);
        }
        if self.long_path.is_long() {
            self.notice_full_link();
        } else if message.len() <= self.eager_limits.medium
            && let Some(request) = self.offer_medium(key, message, tag)
        {
            return Ok(Some(request));
        }
        // The first attempt does not poll, so that a small message costs one system call.
        let mut request = self.admit(key, message, tag)?;
        if request.is_none() {
            self.progress(false);
            request = self.admit(key, message, tag)?;
        }
        let flow = &mut self.protocol.flows[key].flow;
        if request.is_none() && self.protocol.sizes.tuning.defers_sends && flow.is_running() {
            request = flow.messages.defer(message, tag);
        }
        flow.is_declined = request.is_none();
        Ok(request)
    }

    #[inline]
    fn admit(&mut self, key: FlowKey, message: &UserBuffer, tag: i32) -> Result<Option<Request>> {
        let entry = &mut self.protocol.flows[key];
        self.common.check(&entry.failure)?;
        if !entry.flow.is_running() {
            return Ok(None);
        }
        let in_parts = self.long_path.is_long().then(|| self.admit_in_parts(key, message, tag));
        let entry = &mut self.protocol.flows[key];
        let messages = &mut entry.flow.messages;
        let admission = match in_parts {
            Some(Ok(Some(request))) => Ok(Admission::Taken(request)),
            Some(Err(oversize)) => Err(oversize),
            Some(Ok(None)) | None => messages.admit(message, tag, &self.protocol.sizes),
        };
        match admission {
            Ok(Admission::Taken(request)) => {
                self.protocol.schedule(key);
                self.transmit();
                return Ok(Some(request));
            }
            Ok(Admission::NoCredit) => {
                entry.flow.request_credits();
                self.protocol.schedule(key);
            }
            Ok(Admission::Full) => {}
            Err(oversize) => self.handle_fault(key, Fault::Oversize(oversize)),
        }
        self.common.check(&self.protocol.flows[key].failure).map(|()| None)
    }

    #[inline(always)]
    fn rail(&mut self, rail: RailId) -> &mut Rail<F> {
        &mut self.rails[rail.index()]
    }

    /// Whether the peer's host holds every note that the control link has taken.
    fn has_delivered_notes(&self) -> bool {
        let link = self.control.and_then(|rail| self.rails[rail.index()].link.as_ref());
        link.is_some_and(Link::is_delivered)
    }

    /// Polls the links that owe something, or `all`, and sends what can be sent.
    #[inline(never)]
    fn progress(&mut self, all: bool) {
        for rail in self.live {
            let is_control = Some(rail) == self.control;
            let (protocol, clock) = (&mut self.protocol, &self.common.host.clock);
            let is_wanted = all || is_control || protocol.reads[rail] > 0;
            let Some(link) = self.rails[rail.index()].link.as_mut().filter(|_| is_wanted) else {
                continue;
            };
            let polled = link
                .poll(&mut |event| protocol.handle_event(event, rail, is_control, || clock.now()));
            if !self.protocol.pending.is_empty() {
                self.handle_pending_events(rail);
            }
            if let Err(error) = polled {
                self.lose(rail, Loss::Failed(error));
            }
        }
        self.transmit();
    }

    #[inline(always)]
    fn finish(&mut self, key: FlowKey, request: Request) -> Result<Option<usize>> {
        if !self.common.poll_closing_links() {
            return Ok(None);
        }
        let entry = &mut self.protocol.flows[key];
        Ok(entry.flow.messages.finish(request)?.inspect(|&len| entry.count_message(len)))
    }
}

impl<F: Fabric> Peer for Sending<F> {
    type Fabric = F;
    type Flow = SendFlow;

    #[inline(always)]
    fn parts(&mut self) -> (&mut Common<F>, &mut FlowTable<SendFlow>) {
        (&mut self.common, &mut self.protocol.flows)
    }

    fn tick(&mut self, now: Duration, is_periodic: bool) {
        for arrival in self.common.mailbox.take() {
            if let Arrival::Probe(generations) = arrival {
                self.handle_receiver_lost(generations);
            }
        }
        // Polling comes first, so that a `Shutdown` is read before the closed link counts as lost.
        self.progress(true);
        if is_periodic {
            for rail in self.live {
                let link = self.rail(rail).link.as_mut().filter(|link| !link.is_quiet());
                if let Some(Err(error)) = link.map(|link| link.tend(now)) {
                    self.lose(rail, Loss::Failed(error));
                }
            }
            self.rails.iter_mut().for_each(|rail| rail.tally.confirm_overdue_loss(now));
            self.protocol.request_settled();
        }
        self.redial(now);
        self.judge_rails(now, is_periodic);
        self.review_long_path();
        self.transmit();
    }

    #[inline(always)]
    fn test(
        &mut self,
        key: FlowKey,
        request: Request,
        sizes: &mut [usize; MAX_GROUP],
    ) -> Result<Option<usize>> {
        let mut len = self.finish(key, request)?;
        if len.is_none() {
            self.progress(false);
            len = self.finish(key, request)?;
            if len.is_none() && self.long_path.is_long() {
                len = self.detach(key, request);
            }
        }
        let Some(len) = len else { return self.check_pending(key, request).map(|()| None) };
        sizes[0] = len;
        Ok(Some(1))
    }

    fn abort(&mut self, key: FlowKey, error: &Error, oversize: Option<Oversize>) {
        let rails = self.protocol.flows[key].flow.messages.rails_in_use();
        self.fail_flow(key, error, oversize, rails);
    }

    fn close(&mut self, key: FlowKey) {
        self.close_flow(key);
    }

    fn end(&mut self, error: &Error) {
        self.end_with(error);
    }

    fn prepare_to_leave(&mut self, key: FlowKey) {
        self.protocol.flows[key].flow.begin_leaving();
        self.protocol.schedule(key);
        self.transmit();
    }

    fn undelivered(&self, key: FlowKey) -> Undelivered {
        let flow = &self.protocol.flows[key].flow;
        if !flow.owes_messages() {
            Undelivered::Nothing
        } else if flow.has_told_all()
            && flow.messages.detached_in_flight() == 0
            && self.has_delivered_notes()
        {
            Undelivered::on_host(self.protocol.flows.has_several())
        } else {
            Undelivered::Data
        }
    }

    fn is_waiting(flow: &SendFlow) -> bool {
        flow.unfinished().requests > 0 || flow.is_declined || !flow.is_accepted()
    }

    fn is_transferring(flow: &SendFlow) -> bool {
        flow.activity() == Activity::Moving
    }

    fn is_at_rest(&self) -> bool {
        let is_content = |rail: &Rail<F>| {
            rail.link.is_some() || (!rail.dialer.route.near && rail.dialer.is_resting())
        };
        self.protocol.phase == Phase::Running
            && self.protocol.unanswered_opens == 0
            && self.protocol.has_no_notes()
            && self.untold_losses.is_empty()
            && self.rails.iter().all(is_content)
            && self.has_judged_rails()
    }

    fn rails(&self) -> impl Iterator<Item = RailView<'_, F::Link>> {
        let is_known = |rail: &Rail<F>| rail.dialer.proven || rail.standing.symptom.is_some();
        let known = RailSet::ALL.zip(&self.rails).filter(move |(_, rail)| is_known(rail));
        let now = self.common.host.now();
        known.map(move |(id, rail)| RailView {
            rail: id,
            device: rail.dialer.route.device,
            counters: rail.tally.counters,
            link: rail.link.as_ref(),
            is_missed: !rail.tally.is_in_doubt() && !rail.is_dismissed,
            symptom: rail.shown_symptom(now),
        })
    }

    fn links(&mut self) -> impl Iterator<Item = &mut F::Link> {
        self.rails.iter_mut().filter_map(|rail| rail.link.as_mut())
    }
}
