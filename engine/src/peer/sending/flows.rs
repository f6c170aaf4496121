//! How the flows of a sending peer open, fail and close.

use super::Sending;
use super::events::PendingEvent;
use crate::flow::{FlowEnd, SendEvent, SendFlow};
use crate::ids::{FlowId, FlowKey, RailId, RailSet, Token};
use crate::peer::common::{Common, reuse_event_list, send_best_effort};
use crate::peer::direction::{Peer, closed_here};
use crate::peer::health::{Loss, warn_of_late_process};
use crate::throttle::Topic;
use crate::wire::record::{FlowRecord, Oversize, Record};
use weft_core::fabric::Fabric;
use weft_core::transport::Request;
use weft_core::{Error, Result, warn};

/// How far a connect has got.
pub enum Opening {
    Pending,
    Accepted,
    /// The peer ended or timed out before the receiver answered. That may be for reasons older than
    /// this flow, so the listener may well take a new peer.
    PeerEnded(Error),
    Failed(Error),
}

impl<F: Fabric> Sending<F> {
    /// Adds a flow to the listener of `token`, unless this peer can take no more.
    pub fn open_flow(&mut self, token: Token) -> Option<FlowKey> {
        let protocol = &mut self.protocol;
        let key = protocol.flows.next_key();
        if self.common.has_ended || key.index() >= FlowId::COUNT {
            return None;
        }
        let mut flow = SendFlow::new(FlowId(key.0 as u16), token, self.common.host.first_sequence);
        flow.messages.set_eager_limits(self.eager_limits);
        protocol.flows.insert(flow, self.common.host.now());
        for queue in
            [&mut protocol.with_notes, &mut protocol.with_pieces, &mut protocol.undispatched]
        {
            queue.reserve(key);
        }
        protocol.unanswered_opens += 1;
        protocol.schedule(key);
        self.common.request_fast_poll();
        self.transmit();
        Some(key)
    }

    pub fn poll_open(&mut self, key: FlowKey) -> Opening {
        if !self.protocol.flows[key].flow.is_accepted() {
            if !self.common.remote.is_established() {
                self.redial(self.common.host.now());
            }
            self.progress(false);
        }
        let Common { host, remote, health, .. } = &self.common;
        let may_be_stale = remote.is_established() || health.has_timed_out(host);
        let entry = &self.protocol.flows[key];
        match entry.failure.clone() {
            _ if entry.flow.is_accepted() => Opening::Accepted,
            None => Opening::Pending,
            Some(error) if may_be_stale && !entry.flow.is_released() => Opening::PeerEnded(error),
            Some(error) => Opening::Failed(error),
        }
    }

    /// Fails as a flow with this error would, which may abort the process.
    pub fn report(&self, error: Error) -> Result<()> {
        self.common.check(&Some(error))
    }

    /// Says that a connect has waited long, if the reason is not that the peer has no link.
    pub fn warn_of_late_answer(&self) {
        if !self.live.is_empty() {
            warn_of_late_process(&self.common.host, &self.common.remote);
        }
    }

    /// Fails if `request`, which is not done, never will be.
    pub(super) fn check_pending(&mut self, key: FlowKey, request: Request) -> Result<()> {
        let entry = &self.protocol.flows[key];
        let must_wait = entry.failure.is_none()
            || !self.common.poll_closing_links()
            || entry.flow.messages.is_delivered(request);
        if must_wait { Ok(()) } else { self.common.check(&entry.failure) }
    }

    #[cold]
    pub(super) fn handle_pending_events(&mut self, rail: RailId) {
        let mut events = std::mem::take(&mut self.protocol.pending);
        for event in events.drain(..) {
            match event {
                PendingEvent::Flow(key, event) => self.handle_flow_event(key, event),
                PendingEvent::Activated => self.common.wake(),
                PendingEvent::Recovered(fenced) => self.handle_recovered(fenced),
                PendingEvent::Lost(generations) => self.handle_receiver_lost(generations),
                PendingEvent::Corrupt(rail, generation) => self.handle_corrupt(rail, generation),
                PendingEvent::Fence => self.lose(rail, Loss::Fenced),
                PendingEvent::Shutdown => self.end_with(&self.common.remote.closed()),
                PendingEvent::ProtocolError(cause) => self.handle_protocol_error(&cause),
            }
        }
        reuse_event_list(events, &mut self.protocol.pending);
    }

    fn handle_flow_event(&mut self, key: FlowKey, event: SendEvent) {
        let (remote, flow) = (&self.common.remote, &self.protocol.flows[key].flow);
        let (error, oversize) = match event {
            SendEvent::Oversize(oversize) => (remote.oversize(oversize), Some(oversize)),
            SendEvent::Released if !flow.is_accepted() => (remote.has_no_listener(), None),
            SendEvent::Closed | SendEvent::Released => (remote.closed(), None),
        };
        // A send that the receiver has acknowledged still completes, so its link may stay.
        self.fail_flow(key, &error, oversize, flow.messages.rails_writing());
    }

    pub(super) fn close_flow(&mut self, key: FlowKey) {
        if !self.protocol.flows[key].flow.is_accepted() {
            return self.abort(key, &closed_here(), None);
        }
        self.protocol.flows[key].flow.close();
        self.protocol.schedule(key);
        self.transmit();
    }

    /// Fails a flow, and drops the links of `rails`. The receiver hears of it in the next epoch,
    /// when it has dropped them too, so no put can land in a slot that it has given to another flow.
    #[cold]
    pub(super) fn fail_flow(
        &mut self,
        key: FlowKey,
        error: &Error,
        oversize: Option<Oversize>,
        rails: RailSet,
    ) {
        self.note_arrivals(key);
        self.mark_failed(key, error, oversize);
        if self.protocol.flows.summary().live == 0 {
            return self.shut_down(key, oversize);
        }
        for rail in rails.and(self.live) {
            self.fence(rail);
        }
        self.protocol.schedule(key);
        self.common.request_fast_poll();
    }

    /// Before the control link goes, asks it whether the messages of a flow have arrived.
    pub(super) fn note_arrivals(&mut self, key: FlowKey) {
        let flow = &self.protocol.flows[key].flow;
        if flow.doubtful_sends() > 0 && flow.has_told_all() && self.has_delivered_notes() {
            let flow = &mut self.protocol.flows[key].flow;
            flow.handle_arrival(flow.messages.unacknowledged().end);
        }
    }

    fn mark_failed(&mut self, key: FlowKey, error: &Error, oversize: Option<Oversize>) {
        let is_new = self.protocol.flows.mark_failed(key, error);
        let flow = &mut self.protocol.flows[key].flow;
        flow.stop(oversize);
        let sends = flow.doubtful_sends();
        if is_new && sends > 0 && self.common.host.may_warn(Topic::Undelivered) {
            let remote = &self.common.remote;
            warn!("{remote} may not have received the last {sends} completed sends: {error}");
        }
    }

    /// `last` was the only flow left.
    fn shut_down(&mut self, last: FlowKey, oversize: Option<Oversize>) {
        let flow = &self.protocol.flows[last].flow;
        // The flow's puts may still land, so its `Close` is safe only in one note with `Shutdown`.
        let close = Record::Flow(flow.messages.id(), FlowRecord::Close(oversize));
        let close = Some(close).filter(|_| oversize.is_some() && flow.is_running());
        if let Some(control) = self.control {
            let records = close.into_iter().chain([Record::Shutdown]);
            send_best_effort(self.rail(control).live_link(), records);
        }
        self.end_with(&closed_here());
    }

    #[cold]
    pub(super) fn end_with(&mut self, error: &Error) {
        if std::mem::replace(&mut self.common.has_ended, true) {
            return;
        }
        self.live.for_each(|rail| self.drop_link(rail));
        for rail in &mut self.rails {
            rail.dialer.give_up();
            rail.tally.confirm_loss();
        }
        self.begin_epoch();
        for key in self.protocol.flows.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.mark_failed(key, error, None);
        }
        self.common.mailbox.close();
        self.common.wake();
    }
}
