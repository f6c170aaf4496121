//! The receiving end of a peer. It takes the links that the sender dials, and follows its epochs.

mod echoes;
mod events;
mod flows;
mod flushing;
mod notes;
mod recovery;
mod slots;

use super::common::Common;
use super::direction::Peer;
use super::flow_table::{Entry, FlowTable};
use super::health::Loss;
use super::leaving::Undelivered;
use super::mailbox::Arrival;
use super::remote::{Remote, Role};
use super::shared::Shared;
use super::tally::RailTally;
use crate::buffer::UserBuffer;
use crate::endpoints::LocalEndpoints;
use crate::flow::{FlowEnd, Flushes, ReceiveFlow, Urgency};
use crate::host::Host;
use crate::ids::{FlowKey, PerRail, RailId, RailSet};
use crate::rails::dialer::Dialer;
use crate::status::RailView;
use crate::tokens::Tokens;
use crate::wire::handshake::{Hello, ListenAddress, PeerInfo};
use crate::wire::record::{Generations, Oversize, Recovered};
use events::Protocol;
use std::sync::{Arc, Weak};
use std::time::Duration;
use weft_core::fabric::{Event, Fabric, Link, NOTE_BYTES, SLOTS, Target};
use weft_core::transport::{MAX_GROUP, Request};
use weft_core::{ByteQueue, DeviceId, Error, Result};

/// As many polls read more than a link holds. An honest sender runs out of window and credits sooner.
const MOST_POLLS: usize = 16_384;

/// A flow that a sender has opened, for its listener to take.
pub struct Accepted<F: Fabric> {
    pub peer: Arc<Shared<Receiving<F>>>,
    pub flow: FlowKey,
}

struct Joined<L> {
    link: L,
    device: DeviceId,
    /// What the link returned for each exposed slot, for when it is credited again.
    targets: Box<[Target; SLOTS]>,
}

pub struct Receiving<F: Fabric> {
    links: PerRail<Option<Joined<F::Link>>>,
    /// Each rail's latest device.
    devices: PerRail<Option<DeviceId>>,
    /// The generation of each rail's link, or the least that a new one may have.
    generations: Generations,
    /// The rails that have a link, and those that the sender uses in this epoch.
    joined: RailSet,
    in_epoch: RailSet,
    /// The rails that had a link when the sender was last heard to begin an epoch.
    last_working: RailSet,
    /// The sender counts on a link that this end has lost.
    is_link_missing: bool,
    /// The rails whose last dead link was dropped on purpose.
    fenced: RailSet,
    /// The aborted flows whose buffers a link may still write. It is empty between calls.
    unfenced: Vec<FlowKey>,
    /// A call further up the stack will fence them.
    defers_fences: bool,
    control: Option<RailId>,
    protocol: Protocol,
    /// A note that the control link has not taken.
    note: ByteQueue,
    gathering_since: Option<Duration>,
    unsent_recovered: Option<Recovered>,
    eager_limit: usize,
    sender_addresses: Vec<ListenAddress>,
    /// While there is no link, these ask whether the sender still exists.
    probes: Vec<Dialer<F>>,
    tokens: Arc<Tokens<Accepted<F>>>,
    this: Weak<Shared<Self>>,
    common: Common<F>,
}

impl<F: Fabric> Receiving<F> {
    /// What a receiver on `endpoints` says of itself.
    pub fn info(host: &Host<F>, endpoints: &LocalEndpoints) -> PeerInfo {
        let mut info = endpoints.info(host);
        if host.fabric.devices()[endpoints.chosen()].reaches_gpu() {
            // The CPU cannot copy into GPU memory, and the sender cannot know which a buffer is.
            info.eager_limit = 0;
        }
        info
    }

    /// For a sender whose `hello` came on `first_link`, and was answered with `info`.
    pub fn open(
        host: &Arc<Host<F>>,
        tokens: &Arc<Tokens<Accepted<F>>>,
        (endpoints, info): (Arc<LocalEndpoints>, PeerInfo),
        hello: Hello,
        first_link: Arrival<F::Link>,
    ) -> Arc<Shared<Self>> {
        let remote = Remote {
            id: hello.peer,
            role: Role::Receiver,
            name: Some(hello.sender.name),
            address: endpoints.describe(host, &hello.sender.addresses),
        };
        Arc::new_cyclic(|this| {
            let mut peer = Self {
                links: PerRail::default(),
                devices: PerRail::default(),
                generations: Generations::default(),
                joined: RailSet::EMPTY,
                in_epoch: RailSet::only(hello.rail),
                last_working: RailSet::only(hello.rail),
                is_link_missing: false,
                fenced: RailSet::EMPTY,
                unfenced: Vec::new(),
                defers_fences: false,
                control: Some(hello.rail),
                protocol: Protocol::new(),
                note: ByteQueue::new(NOTE_BYTES),
                gathering_since: None,
                unsent_recovered: None,
                eager_limit: info.eager_limit.min(hello.sender.eager_limit),
                sender_addresses: hello.sender.addresses,
                probes: Vec::new(),
                tokens: Arc::clone(tokens),
                this: Weak::clone(this),
                common: Common::new(host, remote, endpoints, info),
            };
            peer.admit(first_link);
            Shared::new(peer)
        })
    }

    /// Posts one receive of a group of buffers, each with its tag.
    #[inline(always)]
    pub fn receive(
        &mut self,
        key: FlowKey,
        group: &[(UserBuffer, i32)],
    ) -> Result<Option<Request>> {
        let mut entry = &mut self.protocol.flows[key];
        // What a departed sender did send is still delivered.
        if !entry.flow.messages.holds_messages() {
            self.common.check(&entry.failure)?;
        }
        if !entry.flow.has_tables() {
            self.allocate_tables(key);
            entry = &mut self.protocol.flows[key];
        }
        let messages = &mut entry.flow.messages;
        let has_credits_out = messages.has_credits_out();
        let Some(request) = messages.begin(group.len()) else { return Ok(None) };
        let mut added = Ok(());
        for &(memory, tag) in group {
            added = added.and(messages.add(request, memory, tag));
        }
        if let Err(fault) = added {
            self.handle_fault(key, fault);
        } else if messages.posting_makes_news() {
            let (urgency, owes_much) = (messages.urgency(), messages.owes_much());
            if urgency != Urgency::None {
                self.protocol.schedule(key, urgency);
            }
            // Credits for a run of receives share one note, which the first `test` sends.
            if !has_credits_out {
                self.report(owes_much);
            }
        }
        Ok(Some(request))
    }

    #[inline]
    fn live(&self) -> RailSet {
        self.joined.and(self.in_epoch)
    }

    #[inline]
    fn link(&mut self, rail: RailId) -> &mut F::Link {
        &mut self.links[rail].as_mut().expect("a joined rail has a link").link
    }

    /// Polls the links that may bring something, and sends what is owed.
    #[inline(always)]
    fn progress(&mut self) {
        let awaits_only_notes = self.protocol.slots.are_all_free() && self.joined == self.in_epoch;
        match self.control {
            Some(control) if awaits_only_notes => self.poll_rail(control, true),
            _ => self.poll_every_rail(),
        }
        self.report(false);
    }

    #[inline(never)]
    fn poll_every_rail(&mut self) {
        for rail in self.joined {
            self.poll_rail(rail, Some(rail) == self.control);
        }
    }

    /// One poll need not report all that a link holds, and a link that is then dropped would take
    /// the last messages of a departed sender with it.
    fn drain_rails(&mut self) {
        for _ in 0..MOST_POLLS {
            let before = self.intake();
            self.poll_every_rail();
            if self.intake() == before {
                return;
            }
        }
    }

    /// It changes with each poll that takes data from a link, be that only part of a put.
    fn intake(&self) -> (u64, u64) {
        let delivered = self.protocol.tallies.0.iter().map(|tally| tally.counters.bytes);
        let read = self.links.0.iter().flatten().map(|joined| joined.link.bytes_read());
        (delivered.sum(), read.sum())
    }

    #[inline(always)]
    fn poll_rail(&mut self, rail: RailId, is_control: bool) {
        let (protocol, Some(joined)) = (&mut self.protocol, &mut self.links[rail]) else { return };
        let clock = &self.common.host.clock;
        // Only a closure that is an argument can take an attribute.
        let polled = joined.link.poll(&mut std::convert::identity(
            #[inline(always)]
            move |event: Event<'_>| protocol.handle_event(event, rail, is_control, || clock.now()),
        ));
        if polled.is_err() || !self.protocol.pending.is_empty() {
            self.handle_pending_events(rail, polled);
        }
        if self.protocol.slots.has_finished() || !self.protocol.slots.requests.is_empty() {
            self.recycle_slots();
        }
    }

    /// Withdraws the slots that are finished, which must come before their buffers are reported
    /// done, and gives them to buffers that wait.
    #[inline(never)]
    fn recycle_slots(&mut self) {
        while let Some((slot, rails)) = self.protocol.slots.free_next() {
            rails.for_each(|rail| self.link(rail).withdraw(slot.0));
        }
        if !self.protocol.slots.requests.is_empty() {
            self.protocol.grant_slots();
        }
    }
}

#[inline(always)]
fn finish(
    entry: &mut Entry<ReceiveFlow>,
    request: Request,
    sizes: &mut [usize; MAX_GROUP],
) -> Result<Option<usize>> {
    let count = entry.flow.messages.finish(request, sizes)?;
    if let Some(count) = count {
        entry.count_message(sizes[0]);
        if count > 1 {
            sizes[1..count].iter().for_each(|&len| entry.count_message(len));
        }
    }
    Ok(count)
}

impl<F: Fabric> Peer for Receiving<F> {
    type Fabric = F;
    type Flow = ReceiveFlow;

    #[inline(always)]
    fn parts(&mut self) -> (&mut Common<F>, &mut FlowTable<ReceiveFlow>) {
        (&mut self.common, &mut self.protocol.flows)
    }

    fn tick(&mut self, now: Duration, is_periodic: bool) {
        self.collect_arrivals();
        self.drain_rails();
        if is_periodic {
            for rail in self.joined {
                let joined = self.links[rail].as_mut().filter(|it| !it.link.is_quiet());
                if let Some(Err(error)) = joined.map(|it| it.link.tend(now)) {
                    self.lose(rail, Loss::Failed(error));
                }
            }
            self.report_losses();
            self.protocol.tallies.0.iter_mut().for_each(|tally| tally.confirm_overdue_loss(now));
            self.protocol.schedule_acknowledgements();
        }
        let has_news = is_periodic && !self.protocol.with_news.is_empty();
        self.report(has_news || self.protocol.urgency != Urgency::None);
        self.send_echoes(now);
        if self.joined.is_empty() && !self.common.has_ended {
            self.probe_sender(now);
        }
    }

    #[inline(always)]
    fn test(
        &mut self,
        key: FlowKey,
        request: Request,
        sizes: &mut [usize; MAX_GROUP],
    ) -> Result<Option<usize>> {
        if Flushes::owns(request) {
            return Ok(self.test_flush(key, request)?.then_some(0));
        }
        let may_finish = self.common.poll_closing_links();
        let entry = &mut self.protocol.flows[key];
        if may_finish && let Some(count) = finish(entry, request, sizes)? {
            return Ok(Some(count));
        }
        // The sender may be waiting for a credit, so that goes before the poll.
        if entry.flow.messages.has_credits_out() {
            self.report(false);
        }
        self.progress();
        if !self.common.poll_closing_links() {
            return Ok(None);
        }
        let entry = &mut self.protocol.flows[key];
        match finish(entry, request, sizes)? {
            None => self.common.check(&entry.failure).map(|()| None),
            done => Ok(done),
        }
    }

    fn abort(&mut self, key: FlowKey, error: &Error, oversize: Option<Oversize>) {
        self.abort_flow(key, error, oversize);
    }

    fn close(&mut self, key: FlowKey) {
        self.protocol.flows[key].flow.stop(None);
        self.protocol.schedule(key, Urgency::Now);
        self.report(true);
    }

    fn end(&mut self, error: &Error) {
        self.end_with(error);
    }

    fn prepare_to_leave(&mut self, key: FlowKey) {
        self.protocol.flows[key].flow.begin_leaving();
        self.protocol.schedule_acknowledgements();
        self.report(!self.protocol.with_news.is_empty());
    }

    fn undelivered(&self, key: FlowKey) -> Undelivered {
        let flow = &self.protocol.flows[key].flow;
        let control = self.control.and_then(|rail| self.links[rail].as_ref());
        match control {
            _ if !flow.owes_dones() => Undelivered::Nothing,
            Some(Joined { link, .. }) if !self.is_link_missing && flow.is_open_in_epoch() => {
                if self.protocol.urgency == Urgency::None && link.is_delivered() {
                    Undelivered::on_host(self.protocol.flows.has_several())
                } else {
                    Undelivered::DonesOnLink
                }
            }
            _ => Undelivered::Data,
        }
    }

    fn is_waiting(flow: &ReceiveFlow) -> bool {
        flow.unfinished().requests > 0
    }

    fn is_transferring(flow: &ReceiveFlow) -> bool {
        flow.messages.slots_held() > 0 || !flow.flushes.is_empty()
    }

    fn is_at_rest(&self) -> bool {
        let is_whole =
            self.control.is_some() && self.joined == self.in_epoch && !self.is_link_missing;
        let has_flows = self.protocol.flows.summary().live > 0;
        is_whole
            && has_flows
            && !self.protocol.tallies.0.iter().any(RailTally::is_in_doubt)
            && self.protocol.unopened == 0
            && self.protocol.echoes.is_at_rest()
            && self.protocol.urgency == Urgency::None
    }

    fn rails(&self) -> impl Iterator<Item = RailView<'_, F::Link>> {
        RailSet::ALL.filter_map(|rail| {
            let (device, tally) = (self.devices[rail]?, &self.protocol.tallies[rail]);
            let link = self.links[rail].as_ref().map(|joined| &joined.link);
            Some(RailView {
                rail,
                device,
                counters: tally.counters,
                link,
                is_missed: !tally.is_in_doubt()
                    && !self.fenced.contains(rail)
                    && !tally.is_excused(),
                symptom: None,
            })
        })
    }

    fn links(&mut self) -> impl Iterator<Item = &mut F::Link> {
        self.links.0.iter_mut().flatten().map(|joined| &mut joined.link)
    }
}
