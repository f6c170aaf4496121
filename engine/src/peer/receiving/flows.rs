//! How the flows of a receiving peer open, fail and close.

use super::events::{PendingEvent, out_of_place};
use super::{Accepted, Receiving};
use crate::flow::{Inbound, ReceiveFlow, Urgency};
use crate::ids::{FlowId, FlowKey, RailId, RailSet, Token};
use crate::peer::common::{reuse_event_list, send_best_effort};
use crate::peer::direction::{Peer, closed_here};
use crate::peer::health::Loss;
use crate::wire::record::{Oversize, Record};
use std::sync::Arc;
use weft_core::fabric::Fabric;
use weft_core::{Error, Result};

impl<F: Fabric> Receiving<F> {
    /// Follows a poll of `rail`, whose outcome was `polled`.
    #[cold]
    pub(super) fn handle_pending_events(&mut self, rail: RailId, polled: Result<()>) {
        self.deferring_fences(|peer| peer.apply_pending_events(rail, polled));
    }

    fn apply_pending_events(&mut self, rail: RailId, polled: Result<()>) {
        let had_flows = self.protocol.flows.summary().live > 0;
        let mut events = std::mem::take(&mut self.protocol.pending);
        for event in events.drain(..) {
            match event {
                _ if self.common.has_ended => return,
                PendingEvent::Open(id, token) => self.handle_open(id, token),
                PendingEvent::Close(id, oversize) => self.handle_close(id, oversize),
                PendingEvent::Fault(key, fault) => self.handle_fault(key, fault),
                PendingEvent::Activated => self.common.wake(),
                PendingEvent::Recover(recover) if polled.is_ok() => self.begin_epoch(recover, rail),
                PendingEvent::Recover(_) => {}
                PendingEvent::Fence => self.lose(rail, Loss::Fenced),
                PendingEvent::Dead(rails) => self.count_fenced_links(rails),
                PendingEvent::Shutdown => self.end_with(&self.common.remote.closed()),
                PendingEvent::ProtocolError(cause) => self.handle_protocol_error(&cause),
            }
        }
        reuse_event_list(events, &mut self.protocol.pending);
        if had_flows && self.protocol.flows.summary().live == 0 {
            self.shut_down();
        }
        if let Err(error) = polled {
            self.lose(rail, Loss::Failed(error));
        }
    }

    fn handle_open(&mut self, id: FlowId, token: Token) {
        if self.protocol.key_of(id).is_none() && token.endpoints == self.common.endpoints.id {
            Arc::clone(&self.tokens).redeem(token, || self.add_flow(id));
        }
        let Some(key) = self.protocol.key_of(id) else { return self.release(id) };
        let flow = &mut self.protocol.flows[key].flow;
        if flow.is_open_in_epoch() {
            return self.handle_protocol_error(&out_of_place());
        }
        flow.handle_open();
        self.protocol.unopened -= 1;
        self.protocol.schedule(key, Urgency::Now);
    }

    fn add_flow(&mut self, id: FlowId) -> Accepted<F> {
        let (protocol, host) = (&mut self.protocol, &self.common.host);
        let messages = Inbound::new(self.eager_limit, host.first_sequence);
        let flow = protocol.flows.insert(ReceiveFlow::new(id, messages), host.now());
        protocol.with_news.reserve(flow);
        protocol.keys.resize(protocol.keys.len().max(usize::from(id.0) + 1), None);
        protocol.keys[usize::from(id.0)] = Some(flow);
        protocol.unopened += 1;
        self.common.wake();
        Accepted { peer: self.this.upgrade().expect("its caller holds it"), flow }
    }

    /// The sender has fenced whatever puts it had made, so the flow's slots can simply be withdrawn.
    fn handle_close(&mut self, id: FlowId, oversize: Option<Oversize>) {
        let key = self.protocol.key_of(id);
        let key = key.filter(|&key| self.protocol.flows[key].flow.is_open_in_epoch());
        let Some(key) = key else { return self.handle_protocol_error(&out_of_place()) };
        let remote = &self.common.remote;
        let error = oversize.map_or_else(|| remote.closed(), |it| remote.oversize(it));
        self.protocol.flows.mark_failed(key, &error);
        self.protocol.flows[key].flow.handle_close();
        self.protocol.keys[usize::from(id.0)] = None;
        self.finish_slots(key);
        // Only a visit removes the flow and counts it as closed.
        self.protocol.flows.activate(key, self.common.host.now());
        self.common.wake();
        self.release(id);
    }

    fn release(&mut self, id: FlowId) {
        // An honest sender has at most one question out for each id.
        if self.protocol.released.len() >= FlowId::COUNT {
            return self.handle_protocol_error(&out_of_place());
        }
        self.protocol.released.push_back(id);
        self.protocol.urgency = Urgency::Now;
    }

    fn finish_slots(&mut self, key: FlowKey) {
        let protocol = &mut self.protocol;
        protocol.flows[key].flow.messages.take_slots().for_each(|slot| protocol.slots.finish(slot));
    }

    #[cold]
    pub(super) fn abort_flow(&mut self, key: FlowKey, error: &Error, oversize: Option<Oversize>) {
        self.protocol.flows.mark_failed(key, error);
        self.protocol.flows[key].flow.stop(oversize);
        self.protocol.schedule(key, Urgency::Now);
        self.common.request_fast_poll();
        self.deferring_fences(|peer| peer.unfenced.push(key));
    }

    /// Does `work`, and then fences the flows that it aborted. The links are read in between, since
    /// they may hold other flows' messages that a killed sender cannot repeat. That must wait for
    /// the outermost call, or it would overtake the events of a poll that are still being handled.
    fn deferring_fences(&mut self, work: impl FnOnce(&mut Self)) {
        if std::mem::replace(&mut self.defers_fences, true) {
            return work(self);
        }
        work(self);
        if !self.unfenced.is_empty() {
            self.drain_rails();
        }
        self.defers_fences = false;
        std::mem::take(&mut self.unfenced).into_iter().for_each(|key| self.fence_flow(key));
    }

    /// The sender may be putting into any buffer that a link has exposed, and only dropping that
    /// link stops it.
    fn fence_flow(&mut self, key: FlowKey) {
        if self.protocol.flows.summary().live == 0 {
            return self.shut_down();
        }
        // Sends that did arrive should finish, so whatever is owed goes first.
        self.report(true);
        let flow = &self.protocol.flows[key].flow;
        let slots = flow.messages.open_buffers().filter_map(|posted| posted.slot);
        let exposed = slots.map(|slot| self.protocol.slots.get(slot).exposed);
        let rails = exposed.fold(flow.flushes.rails_in_use(), RailSet::or).and(self.joined);
        for rail in rails {
            send_best_effort(self.link(rail), [Record::Fence]);
            self.retire(rail, &Loss::Fenced);
        }
        self.finish_slots(key);
        self.recycle_slots();
        self.report_losses();
    }

    /// No flow is left.
    fn shut_down(&mut self) {
        self.report(!self.common.has_ended);
        if let Some(control) = self.control {
            send_best_effort(self.link(control), [Record::Shutdown]);
        }
        self.end_with(&closed_here());
    }

    #[cold]
    pub(super) fn end_with(&mut self, error: &Error) {
        if std::mem::replace(&mut self.common.has_ended, true) {
            return;
        }
        self.probes.clear();
        self.confirm_losses();
        self.joined.for_each(|rail| self.drop_link(rail));
        for key in self.protocol.flows.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.protocol.flows.mark_failed(key, error);
            self.protocol.flows[key].flow.stop(None);
        }
        self.common.mailbox.close();
        self.common.wake();
    }
}
